// Preloaded by `make jitter`. It sleeps at random while a thread is without the GIL, so that other threads
// get into gaps that they would seldom hit.

#include <dlfcn.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <random>
#include <thread>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

void maybe_sleep() {
    thread_local std::minstd_rand random(Clock::now().time_since_epoch().count());
    // A thread sleeps for at most a third of the time, so that tests with many calls still finish.
    thread_local Clock::time_point paid_for_at;
    if (random() % 6) return;
    const auto began = Clock::now();
    if (began + 20ms < paid_for_at) return;
    const int error = errno;
    const auto longest = random() % 200 == 0 ? 15000us : random() % 12 == 0 ? 1500us : 100us;
    std::this_thread::sleep_for(1us * (random() % longest.count()));
    paid_for_at = std::max(paid_for_at, began) + 3 * (Clock::now() - began);
    errno = error;
}

}  // namespace

extern "C" void* PyEval_SaveThread() {
    static const auto real = reinterpret_cast<void* (*)()>(dlsym(RTLD_NEXT, "PyEval_SaveThread"));
    void* const state = real();
    maybe_sleep();
    return state;
}

extern "C" void PyEval_RestoreThread(void* state) {
    static const auto real = reinterpret_cast<void (*)(void*)>(dlsym(RTLD_NEXT, "PyEval_RestoreThread"));
    maybe_sleep();
    real(state);
}
