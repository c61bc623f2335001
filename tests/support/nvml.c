/* Stands in for NVML and for two calls of CUDA's driver, under the real Python binding.

   NVML has two GPUs. CUDA sees the second as device 0, the first as device 1, and a MIG instance of
   the first as device 2. Tests set the variables, which are the first GPU's. */

#include <stdint.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TIMEOUT = 10, LOST = 15 };
enum { FIRST = 1, SECOND, MIG, INSTANCE = 7, XID_EVENT = 8 };

typedef uintptr_t Device;
typedef unsigned long long Count;
typedef struct { unsigned version; Count total, reserved, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned version, sensor; int temperature; } Temperature;
typedef struct { Device device; Count type, data; unsigned instance, compute_instance; } Event;

volatile Count status, init_status, hang, calls_hung, old_driver, open_handles;
volatile Count clock_reasons, ecc_corrected, ecc_uncorrected, xid, xid_instance = 0xFFFFFFFF;

static int answer(Device device) {
    if (hang) ++calls_hung;
    while (hang) usleep(1000);
    return device == SECOND ? OK : (int)status;
}

/* For what only a whole GPU has. */
static int board_answer(Device device) { return device == MIG ? INVALID : answer(device); }

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal > 2 ? 101 : OK;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, (int[]){0x22, 0x11, 0x33}[device], 16);
    return OK;
}

const char *nvmlErrorString(int code) { return "An error of the stand-in"; }

int nvmlInitWithFlags(unsigned flags) {
    answer(SECOND);
    open_handles += !init_status;
    return (int)init_status;
}

int nvmlShutdown(void) { return --open_handles, OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Device *device) {
    *device = !strcmp(uuid, "GPU-11111111-1111-1111-1111-111111111111")   ? FIRST
              : !strcmp(uuid, "GPU-22222222-2222-2222-2222-222222222222") ? SECOND
              : !strcmp(uuid, "MIG-33333333-3333-3333-3333-333333333333") ? MIG
                                                                          : 0;
    return *device ? OK : NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device device, Device *board) {
    *board = FIRST;
    return device == MIG ? OK : INVALID;
}

int nvmlDeviceGetGpuInstanceId(Device device, unsigned *id) {
    *id = INSTANCE;
    return device == MIG ? OK : INVALID;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, Memory *memory) {
    if (memory->version != (sizeof(Memory) | 2 << 24)) return INVALID;
    memory->total = (device == MIG ? 11ULL : 81ULL) << 30;
    memory->reserved = 1ULL << 30;
    memory->used = (Count)device << 30;
    memory->free = memory->total - memory->reserved - memory->used;
    return answer(device);
}

int nvmlDeviceGetUtilizationRates(Device device, Utilization *rates) {
    *rates = (Utilization){25 * device, 5};
    return device == MIG ? UNSUPPORTED : answer(device);
}

int nvmlDeviceGetTemperatureV(Device device, Temperature *reading) {
    reading->temperature = 60 + device;
    return old_driver ? 13 /* FUNCTION_NOT_FOUND */ : board_answer(device);
}

int nvmlDeviceGetTemperature(Device device, unsigned sensor, unsigned *celsius) {
    *celsius = 50 + device;
    return board_answer(device);
}

int nvmlDeviceGetPowerUsage(Device device, unsigned *milliwatts) {
    *milliwatts = 100500 * device;
    return board_answer(device);
}

int nvmlDeviceGetEnforcedPowerLimit(Device device, unsigned *milliwatts) {
    *milliwatts = 700000;
    return board_answer(device);
}

int nvmlDeviceGetCurrentClocksEventReasons(Device device, Count *reasons) {
    *reasons = device == FIRST ? clock_reasons : 0;
    return board_answer(device);
}

int nvmlDeviceGetTotalEccErrors(Device device, unsigned uncorrected, unsigned lifetime, Count *n) {
    *n = lifetime ? 999 : device != FIRST ? 0 : uncorrected ? ecc_uncorrected : ecc_corrected;
    return board_answer(device);
}

/* An event set is the place of the one device that is registered in it. */
static Device sets[64];

int nvmlEventSetCreate(Device **set) {
    static int made;
    *set = &sets[__sync_fetch_and_add(&made, 1) % 64];
    return ++open_handles, OK;
}

int nvmlEventSetFree(Device *set) { return --open_handles, OK; }

int nvmlDeviceRegisterEvents(Device device, Count types, Device *set) {
    int result = board_answer(device);
    *set = result == OK && types == XID_EVENT ? device : 0;
    return result;
}

int nvmlEventSetWait_v2(Device *set, Event *event, unsigned milliseconds) {
    if (*set == FIRST && status == LOST) return LOST;
    for (; *set != FIRST || !xid; usleep(1000))
        if (!milliseconds--) return TIMEOUT;
    *event = (Event){FIRST, XID_EVENT, xid, (unsigned)xid_instance, 0};
    xid = 0;
    return OK;
}
