// The last step before the user's source, after the -D options.

#ifdef NDEBUG
#define assert(condition) static_cast<void>(0)
#else
#define assert(condition) \
    ((condition) ? static_cast<void>(0) : rtcore_cpu::fail_assertion(#condition, __FILE__, __LINE__))
#endif

// NVRTC has none of these, and the source must take the branches that it took there.
#undef __GNUC__
#undef __GNUG__
#undef __clang__
#undef __x86_64__
#undef __aarch64__
#undef __linux__
#undef __unix__
#undef __MMX__
#undef __SSE__
#undef __SSE2__
#undef __ARM_NEON
#undef __FLT16_MAX__
#undef __SIZEOF_FLOAT128__
