// A stand-in for libnvidia-ml.so.1, with the signatures of nvml.h, whose clock the tests set.
#include <cstring>

extern "C" {
unsigned long long reasons = 0;
unsigned megahertz = 2000, base_megahertz = 0;
int init_status = 0, query_status = 0, users = 0;
char bus_id[64];

static bool is_usable(void* device) { return users > 0 && device == bus_id; }

int nvmlInit_v2() {
    users += init_status == 0;
    return init_status;
}
int nvmlShutdown() { return users-- > 0 ? 0 : 1; }
const char* nvmlErrorString(int status) { return status == 3 ? "Not Supported" : "Driver Not Loaded"; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) {
    *device = std::strncpy(bus_id, id, sizeof bus_id - 1);
    return users > 0 ? 0 : 1;
}
int nvmlDeviceGetMaxClockInfo(void* device, int type, unsigned* clock) {
    *clock = 2000;
    return is_usable(device) && type == 1 ? 0 : 2;
}
int nvmlDeviceGetDefaultApplicationsClock(void* device, int type, unsigned* clock) {
    *clock = base_megahertz;
    return !is_usable(device) || type != 1 ? 2 : base_megahertz ? 0 : 3;
}
int nvmlDeviceGetClockInfo(void* device, int type, unsigned* clock) {
    *clock = megahertz;
    return is_usable(device) && type == 1 ? 0 : 2;
}
int nvmlDeviceGetCurrentClocksEventReasons(void* device, unsigned long long* active) {
    *active = reasons;
    return is_usable(device) ? query_status : 2;
}
}
