// The part of the C++ library that NVRTC has built in, and the hooks that compiled C++ expects.
#pragma once

namespace std {

template <class Element>
class initializer_list {
    const Element* first;
    size_t count;
    constexpr initializer_list(const Element* first, size_t count) : first(first), count(count) {}

public:
    using value_type = Element;
    using size_type = size_t;
    using reference = const Element&;
    using const_reference = const Element&;
    using iterator = const Element*;
    using const_iterator = const Element*;

    constexpr initializer_list() noexcept : first(nullptr), count(0) {}
    constexpr size_t size() const noexcept { return count; }
    constexpr const Element* begin() const noexcept { return first; }
    constexpr const Element* end() const noexcept { return first + count; }
};

template <class Type>
struct remove_reference {
    using type = Type;
};
template <class Type>
struct remove_reference<Type&> : remove_reference<Type> {};
template <class Type>
struct remove_reference<Type&&> : remove_reference<Type> {};

template <class Type>
constexpr typename remove_reference<Type>::type&& move(Type&& value) noexcept {
    return static_cast<typename remove_reference<Type>::type&&>(value);
}
template <class Type>
constexpr Type&& forward(typename remove_reference<Type>::type& value) noexcept {
    return static_cast<Type&&>(value);
}
template <class Type>
constexpr Type&& forward(typename remove_reference<Type>::type&& value) noexcept {
    return static_cast<Type&&>(value);
}

enum class align_val_t : size_t {};

}  // namespace std

inline void* operator new(size_t, void* place) noexcept { return place; }
inline void* operator new[](size_t, void* place) noexcept { return place; }
inline void* operator new(size_t nbytes) { return malloc(nbytes); }
inline void* operator new[](size_t nbytes) { return malloc(nbytes); }
inline void operator delete(void* memory) noexcept { free(memory); }
inline void operator delete[](void* memory) noexcept { free(memory); }
inline void operator delete(void* memory, size_t) noexcept { free(memory); }
inline void operator delete[](void* memory, size_t) noexcept { free(memory); }

extern "C" {

__attribute__((used)) inline void __cxa_pure_virtual() {
    rtcore_cpu::fail(rtcore_cpu::launch_failed, "a pure virtual function was called");
}

// CUDA allows a __shared__ object only an empty destructor. Registering it would pin the module in memory.
__attribute__((used)) inline int __cxa_thread_atexit(void (*)(void*), void*, void*) noexcept { return 0; }

}  // extern "C"
