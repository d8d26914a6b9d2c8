#include "machine.h"

#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <system_error>

#include "kernel_abi.h"

namespace rtcore::cpu {
namespace {

// The value on the first "key : value" line of a file; with no key, its first line.
std::string read_field(const char* path, const char* key = "") {
    std::string value;
    std::FILE* file = std::fopen(path, "re");
    if (!file && (errno == EMFILE || errno == ENFILE)) throw std::system_error(errno, std::generic_category(), path);
    if (!file) return value;
    for (char line[512]; std::fgets(line, sizeof line, file);) {
        if (std::strncmp(line, key, std::strlen(key)) != 0) continue;
        const char* start = line + std::strlen(key);
        start += std::strspn(start, " \t:");
        value.assign(start, std::strcspn(start, "\n"));
        break;
    }
    std::fclose(file);
    return value;
}

uint32_t usable_cores() {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
    return std::max(1L, sysconf(_SC_NPROCESSORS_ONLN));
}

uint32_t clock_rate_khz() {
    const std::string peak = read_field("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq");
    if (!peak.empty()) return std::atoi(peak.c_str());
    return std::atoi(read_field("/proc/cpuinfo", "cpu MHz").c_str()) * 1000;
}

}  // namespace

uint64_t total_memory() { return uint64_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

uint64_t available_memory() {
    return std::strtoull(read_field("/proc/meminfo", "MemAvailable").c_str(), nullptr, 10) * 1024;
}

void describe_machine(rt_device_info& info) {
    std::string name = read_field("/proc/cpuinfo", "model name");
    if (utsname system; name.empty() && uname(&system) == 0) name = std::string(system.machine) + " CPU";
    std::snprintf(info.name, sizeof info.name, "%s", name.c_str());
    std::snprintf(info.arch, sizeof info.arch, "cpu");
    info.total_memory = total_memory();
    info.l2_cache_size = std::max(0L, sysconf(_SC_LEVEL2_CACHE_SIZE));
    info.clock_rate_khz = clock_rate_khz();
    info.multiprocessor_count = usable_cores();
    // A GPU's limits, so that a launch that passes here passes there.
    info.max_threads_per_block = info.max_block[0] = info.max_block[1] = 1024;
    info.max_block[2] = 64;
    info.max_grid[0] = INT32_MAX;
    info.max_grid[1] = info.max_grid[2] = 65535;
    info.max_shared_memory_per_block = MAX_SHARED_BYTES;
    info.warp_size = 32;
}

}  // namespace rtcore::cpu
