/* A CUDA driver with no device. It is enough for the real ncu to launch a job, and follow its processes. */

static int succeed(void) { return 0; }
static void *table[512];

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuInit(unsigned flags) { return 100; }
int cuDeviceGetCount(int *count) { return 3; }
int cuProfilerStart(void) { return 3; }
int cuProfilerStop(void) { return 3; }

int cuGetExportTable(const void **found, const void *id) {
    for (int i = 0; i < 512; i++) table[i] = succeed;
    *found = table;
    return 0;
}
