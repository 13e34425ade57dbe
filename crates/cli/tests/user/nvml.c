/* Stands in for NVIDIA's management library, with three GPUs. In the folder that $STAND_IN names,
 * busy-N makes GPU N work, lost-N takes it off the bus, and process-N has a pid that computes on it. */

#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; unsigned long long memory; unsigned instance, compute_instance; } Process;

/* The number in the file; 1 if it has none; 0 if there is no file. */
static unsigned fact(const char *name, size_t gpu) {
    char path[4096];
    unsigned number = 1;
    snprintf(path, sizeof path, "%s/%s-%zu", getenv("STAND_IN"), name, gpu);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    if (fscanf(file, "%u", &number) != 1) number = 1;
    fclose(file);
    return number;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "570.1"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned number, size_t *gpu) { *gpu = number; return fact("lost", number) ? GPU_IS_LOST : SUCCESS; }
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *gpu) { *gpu = uuid[4] - 'a'; return SUCCESS; }
int nvmlDeviceGetUUID(size_t gpu, char *text, unsigned size) { snprintf(text, size, "GPU-%c", (int)('a' + gpu)); return SUCCESS; }
int nvmlDeviceGetName(size_t gpu, char *text, unsigned size) { snprintf(text, size, "Tesla T4"); return SUCCESS; }
int nvmlDeviceGetMinorNumber(size_t gpu, unsigned *minor) { *minor = 200 + gpu; return SUCCESS; }

int nvmlDeviceGetUtilizationRates(size_t gpu, Utilization *rates) {
    rates->gpu = fact("busy", gpu) ? 90 : 0;
    return fact("lost", gpu) ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t gpu, unsigned *count, Process *processes) {
    unsigned pid = fact("process", gpu), room = *count;
    *count = pid != 0;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (pid) processes->pid = pid;
    return SUCCESS;
}
