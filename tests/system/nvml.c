/* Stands in for NVIDIA's library, under the real Python binding. It has two GPUs, and the file named by
   FAKE_NVML_USERS lists who is on them, as lines of "GPU PID". */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, INSUFFICIENT_SIZE = 7 };
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; } Pci;
typedef struct { unsigned pid; unsigned long long memory; unsigned instance, compute; } Process;

static long index_of(void *gpu) { return (long)gpu - 1; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = (void *)(index + 1L); return OK; }
int nvmlDeviceGetMinorNumber(void *gpu, unsigned *minor) { *minor = 200 + index_of(gpu); return OK; }

int nvmlDeviceGetName(void *gpu, char *name, unsigned size) {
    snprintf(name, size, index_of(gpu) ? "NVIDIA L4" : "NVIDIA A100-SXM4-80GB");
    return OK;
}

int nvmlDeviceGetUUID(void *gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", index_of(gpu));
    return OK;
}

int nvmlDeviceGetPciInfo_v3(void *gpu, Pci *pci) {
    snprintf(pci->address, sizeof pci->address, "00000000:F%ld:00.0", index_of(gpu));
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *gpu, unsigned *count, Process *processes) {
    FILE *file = fopen(getenv("FAKE_NVML_USERS"), "r");
    unsigned room = *count, on, pid;
    for (*count = 0; file && fscanf(file, "%u %u", &on, &pid) == 2;)
        if (on == index_of(gpu) && ++*count <= room) processes[*count - 1] = (Process){.pid = pid};
    if (file) fclose(file);
    return *count > room ? INSUFFICIENT_SIZE : OK;
}
