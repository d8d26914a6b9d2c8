// The toolkit's own <cuda/std/...> headers are used as they are. They take the compiler for NVRTC, so
// this supplies what they expect of it.
#pragma once

namespace rtcore_cpu {

template <class Type>
Type&& value_of() noexcept;

template <class Type>
constexpr bool is_void = __is_same(const volatile Type, const volatile void);

template <class To>
void accept(To);
template <class From, class To, class = To (*)(), class = decltype(accept<To>(value_of<From>()))>
constexpr bool is_convertible(int) { return true; }
template <class From, class To>
constexpr bool is_convertible(...) { return is_void<From> && is_void<To>; }

template <class Type>
struct Element {
    using type = Type;
};
template <class Type, size_t Count>
struct Element<Type[Count]> : Element<Type> {};
template <class Type>
struct Element<Type&> : Element<Type*> {};
template <class Type>
struct Element<Type&&> : Element<Type*> {};

enum class Destruction { none, may_throw, never_throws };
template <class Type, bool NeverThrows = noexcept(value_of<Type&>().~Type())>
constexpr Destruction destruction_of(int) { return NeverThrows ? Destruction::never_throws : Destruction::may_throw; }
template <class Type>
constexpr Destruction destruction_of(...) { return Destruction::none; }
template <class Type>
constexpr Destruction destruction = destruction_of<typename Element<Type>::type>(0);

}  // namespace rtcore_cpu

#if !__has_builtin(__is_convertible_to)
#define __is_convertible_to(...) (::rtcore_cpu::is_convertible<__VA_ARGS__>(0))
#endif
#if !__has_builtin(__is_destructible)
#define __is_destructible(...) (::rtcore_cpu::destruction<__VA_ARGS__> != ::rtcore_cpu::Destruction::none)
#endif
#if !__has_builtin(__is_nothrow_destructible)
#define __is_nothrow_destructible(...) \
    (::rtcore_cpu::destruction<__VA_ARGS__> == ::rtcore_cpu::Destruction::never_throws)
#endif
#if !__has_builtin(__is_trivially_destructible)
#define __is_trivially_destructible(...) (__is_destructible(__VA_ARGS__) && __has_trivial_destructor(__VA_ARGS__))
#endif

// The CPU has no address spaces. A kernel that really calls one of these is refused when it is linked.
extern "C" {
unsigned __isGlobal(const void*), __isShared(const void*), __isConstant(const void*), __isLocal(const void*);
unsigned __isGridConstant(const void*);
size_t __cvta_generic_to_global(const void*), __cvta_generic_to_shared(const void*);
size_t __cvta_generic_to_constant(const void*), __cvta_generic_to_local(const void*);
void *__cvta_global_to_generic(size_t), *__cvta_shared_to_generic(size_t);
void *__cvta_constant_to_generic(size_t), *__cvta_local_to_generic(size_t);
}
