// Violations and leaks, and what becomes of the process at fork and at exit.
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "memory.h"

namespace simcuda {
namespace {

constexpr int failing_exit_status = 70;
constexpr size_t most_kept = 100;

struct Violations {
    std::string lines;
    size_t count = 0;
    std::string ledger;  // this process's file, for as long as it has violations that nobody took
};
Violations& violations() { return immortal<Violations>(); }

// scripts/simulate reads the ledger, so neither _exit nor an ignored exit status hides a violation.
void write_to_ledger(const std::string& line) {
    const char* folder = getenv("SIMCUDA_LEDGER");
    if (!folder || !*folder) return;
    std::string& path = violations().ledger;
    if (path.empty()) path = format("%s/%d-%lx", folder, getpid(), now_ns());
    if (FILE* file = fopen(path.c_str(), "ae")) {
        fputs(line.c_str(), file);
        fclose(file);
    }
}

void report_leaks() {
    auto counts = live_handles();
    counts.merge(live_allocations());
    std::string leaks;
    for (auto& [kind, count] : counts)
        leaks += format("%s%lu %s", leaks.empty() ? "" : ", ", count, kind.c_str());
    if (!leaks.empty()) violation("leaked at exit: " + leaks);
}

void at_exit(int status, void*) {
    std::lock_guard lock(driver_mutex());
    process().exiting = true;
    if (!process().forked) stop_workers();
    // Nothing can be released after a fault or a fork.
    if (settings().check_leaks && !process().fault && !process().forked) report_leaks();
    if (violations().count == 0) return;
    fprintf(stderr, "simcuda: exiting with %zu violation(s):\n%s", violations().count,
            violations().lines.c_str());
    if (status != 0) return;
    fflush(nullptr);
    _exit(failing_exit_status);
}

void after_fork_in_child() {
    if (process().initialized) process().forked = true;
    violations() = {};
    driver_mutex().unlock();
}

__attribute__((constructor)) void install_hooks() {
    on_exit(at_exit, nullptr);
    pthread_atfork([] { driver_mutex().lock(); }, [] { driver_mutex().unlock(); }, after_fork_in_child);
}

}  // namespace

std::string format(const char* pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    char* text = nullptr;
    const int length = vasprintf(&text, pattern, arguments);
    va_end(arguments);
    if (length < 0) throw std::bad_alloc();
    std::string result(text, length);
    free(text);
    return result;
}

void violation(const std::string& message) {
    if (++violations().count > most_kept) return;
    std::string line = message;
    std::replace(line.begin(), line.end(), '\n', ' ');
    line += '\n';
    violations().lines += line;
    fprintf(stderr, "simcuda: VIOLATION: %s", line.c_str());
    write_to_ledger(line);
}

void violate(CUresult status, const std::string& message) {
    violation(format("%s: %s", this_thread().call, message.c_str()));
    fail(status);
}

void not_simulated(const std::string& what) { violate(CUDA_ERROR_NOT_SUPPORTED, what + " is not simulated"); }

std::string take_violations() {
    Violations taken = std::move(violations());
    violations() = {};
    if (!taken.ledger.empty()) unlink(taken.ledger.c_str());
    return taken.lines;
}

}  // namespace simcuda
