// A plugin's static destructors run in exit(), and crash any of its threads that is still computing.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace pjrt {

static std::atomic<long> work_in_flight{0};
static pid_t working_process = 0;

static void leave_without_destructors(int status, void*) {
    if (work_in_flight == 0) return;
    std::fflush(nullptr);
    _exit(status);
}

// For the very end of the interpreter, so that its handler is the last to be added and the first to run.
static void guard_exit() {
    constexpr int GRACE_MILLISECONDS = 200;
    if (getpid() != working_process) return;
    for (int waited = 0; waited < GRACE_MILLISECONDS && work_in_flight != 0; ++waited) usleep(1000);
    if (work_in_flight != 0) on_exit(leave_without_destructors, nullptr);
}

}  // namespace pjrt
