// Atomic functions, fences, and loads and stores with cache hints.
#pragma once

namespace rtcore_cpu {

// CUDA's atomics are relaxed, but a lock made of them with no fence usually works there, so these order.
constexpr int atomic_order = __ATOMIC_ACQ_REL;

template <class Value, class Change>
RTCORE_INLINE Value atomic_update(Value* address, Change change) {
    Value seen, wanted;
    __atomic_load(address, &seen, __ATOMIC_RELAXED);
    do {
        wanted = change(seen);
    } while (!__atomic_compare_exchange(address, &seen, &wanted, true, atomic_order, __ATOMIC_RELAXED));
    return seen;
}

// An operation that changed nothing may be polling for another thread of the block.
template <class Value>
RTCORE_INLINE Value polled(Value seen, bool unchanged) {
    if (unchanged) pause();
    return seen;
}

template <class Value>
RTCORE_INLINE Value atomic_exchange(Value* address, Value value) {
    Value seen;
    __atomic_exchange(address, &value, &seen, atomic_order);
    return polled(seen, seen == value);
}

template <class Value>
RTCORE_INLINE Value atomic_compare_and_swap(Value* address, Value expected, Value value) {
    bool swapped = __atomic_compare_exchange_n(address, &expected, value, false, atomic_order, __ATOMIC_ACQUIRE);
    return polled(expected, !swapped || expected == value);
}

}  // namespace rtcore_cpu

#define RTCORE_ATOMIC(name, Value, result)                                                             \
    RTCORE_OVERLOAD Value name(Value* address, Value value) {                                          \
        using namespace rtcore_cpu;                                                                    \
        return result;                                                                                 \
    }                                                                                                  \
    RTCORE_OVERLOAD Value name##_block(Value* address, Value value) { return name(address, value); }   \
    RTCORE_OVERLOAD Value name##_system(Value* address, Value value) { return name(address, value); }

#define RTCORE_ATOMIC_UPDATE(name, Value, change) \
    RTCORE_ATOMIC(name, Value, atomic_update(address, [=](Value old) -> Value { return change; }))

#define RTCORE_ATOMIC_CAS(name, Value)                                          \
    RTCORE_OVERLOAD Value name(Value* address, Value expected, Value value) {   \
        return rtcore_cpu::atomic_compare_and_swap(address, expected, value);   \
    }

#define RTCORE_INTEGER_ATOMICS(Value)                                                                   \
    RTCORE_ATOMIC(atomicAdd, Value, polled(__atomic_fetch_add(address, value, atomic_order), !value))   \
    RTCORE_ATOMIC(atomicSub, Value, polled(__atomic_fetch_sub(address, value, atomic_order), !value))   \
    RTCORE_ATOMIC(atomicOr, Value, polled(__atomic_fetch_or(address, value, atomic_order), !value))     \
    RTCORE_ATOMIC(atomicXor, Value, polled(__atomic_fetch_xor(address, value, atomic_order), !value))   \
    RTCORE_ATOMIC(atomicAnd, Value, polled(__atomic_fetch_and(address, value, atomic_order), !~value))  \
    RTCORE_ATOMIC(atomicExch, Value, atomic_exchange(address, value))                                   \
    RTCORE_ATOMIC(atomicMin, Value,                                                                     \
                  polled(atomic_update(address, [=](Value old) { return value < old ? value : old; }), !value)) \
    RTCORE_ATOMIC(atomicMax, Value,                                                                     \
                  polled(atomic_update(address, [=](Value old) { return value > old ? value : old; }), !value)) \
    RTCORE_ATOMIC_CAS(atomicCAS, Value)                                                                 \
    RTCORE_ATOMIC_CAS(atomicCAS_block, Value)                                                           \
    RTCORE_ATOMIC_CAS(atomicCAS_system, Value)

RTCORE_INTEGER_ATOMICS(int)
RTCORE_INTEGER_ATOMICS(unsigned)
RTCORE_INTEGER_ATOMICS(long long)
RTCORE_INTEGER_ATOMICS(unsigned long long)
RTCORE_ATOMIC_CAS(atomicCAS, unsigned short)
RTCORE_ATOMIC_UPDATE(atomicInc, unsigned, old >= value ? 0 : old + 1)
RTCORE_ATOMIC_UPDATE(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
RTCORE_ATOMIC_UPDATE(atomicAdd, float, old + value)
RTCORE_ATOMIC_UPDATE(atomicAdd, double, old + value)
RTCORE_ATOMIC(atomicExch, float, atomic_exchange(address, value))

#undef RTCORE_INTEGER_ATOMICS
#undef RTCORE_ATOMIC_CAS
#undef RTCORE_ATOMIC_UPDATE
#undef RTCORE_ATOMIC

// A block's threads share one host thread, so among them only the compiler could reorder.
RTCORE_INLINE void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
RTCORE_INLINE void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
RTCORE_INLINE void __threadfence_system() { __threadfence(); }

#define RTCORE_LOAD(name, before)                    \
    template <class Value>                           \
    RTCORE_INLINE Value name(const Value* address) { \
        before;                                      \
        return *address;                             \
    }
#define RTCORE_STORE(name)                                                           \
    template <class Value>                                                           \
    RTCORE_INLINE void name(Value* address, rtcore_cpu::Exactly<Value> value) { *address = value; }

RTCORE_LOAD(__ldg, )
RTCORE_LOAD(__ldca, )
RTCORE_LOAD(__ldcs, )
RTCORE_LOAD(__ldlu, )
// These two are used to see what another block has written, so the value is not kept in a register.
RTCORE_LOAD(__ldcg, __threadfence_block())
RTCORE_LOAD(__ldcv, (rtcore_cpu::pause(), __threadfence_block()))
RTCORE_STORE(__stwb)
RTCORE_STORE(__stcg)
RTCORE_STORE(__stcs)
RTCORE_STORE(__stwt)
#undef RTCORE_LOAD
#undef RTCORE_STORE
