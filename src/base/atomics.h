// State that threads share without the GIL.
#pragma once

struct rt_flag {
    int value;
    rt_flag() = default;
    rt_flag(int initial) : value(initial) {}
    operator int() const { return __atomic_load_n(&value, __ATOMIC_RELAXED); }
    void operator=(int wanted) { __atomic_store_n(&value, wanted, __ATOMIC_RELAXED); }
};

// A list that any thread adds to without a lock, and that one thread empties.
struct rt_link {
    rt_link* next;
    void* owner;
};

// Returns whether the list was empty. `link` may be gone as soon as it is in.
inline bool rt_push(rt_link** list, rt_link* link) {
    rt_link* first = __atomic_load_n(list, __ATOMIC_RELAXED);
    do link->next = first;
    while (!__atomic_compare_exchange_n(list, &first, link, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED));
    return first == nullptr;
}

// Empties the list, and returns its links in the order in which they came.
inline rt_link* rt_take_all(rt_link** list) {
    rt_link* oldest = nullptr;
    for (rt_link* link = __atomic_exchange_n(list, nullptr, __ATOMIC_ACQUIRE); link;) {
        rt_link* next = link->next;
        link->next = oldest;
        oldest = link;
        link = next;
    }
    return oldest;
}
