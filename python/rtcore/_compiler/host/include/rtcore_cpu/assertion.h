// Included after the -D options, which may set NDEBUG.
#undef assert
#ifdef NDEBUG
#define assert(condition) static_cast<void>(0)
#else
#define assert(condition) \
    ((condition) ? static_cast<void>(0) : rtcore_cpu::fail_assertion(#condition, __FILE__, __LINE__))
#endif
