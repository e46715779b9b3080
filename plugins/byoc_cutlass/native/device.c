/* The `cuda` device, as device.py explains it. A function that fails leaves its reason in `reason`.
 *
 * Its stream waits for CUDA's default stream, and so for the work on a caller's tensors there.
 */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

typedef struct Kernel {
    struct Kernel *next;
    void *module;
    const char *messages; /* One after another, each with its null. */
    int64_t header[];
} Kernel;

/* Launches that have come before. From the second time on, they have their words and a graph. */
typedef struct Sequence {
    struct Sequence *next;
    uint64_t checksum;
    size_t nbytes;
    int64_t *words;
    void *graph;
} Sequence;

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
typedef struct {
    Handle handle;
    EACH_FUNCTION(DECLARE)
    int number, capability;
    void *context, *stream;
    byoc_kernel *launcher;
    Kernel *kernels;
    Sequence *sequences; /* The latest first. */
} Gpu;

static _Thread_local char reason[512];

static const char *explain(int32_t status) { return (void)status, reason; }

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return 1;
}

static int checked(const Gpu *gpu, const char *function, int status) {
    const char *name = NULL;
    if (status == 0) return 0;
    gpu->cuGetErrorName(status, &name);
    const int length = (int)strcspn(function, "_");
    return name ? fail("%.*s failed: %s", length, function, name)
                : fail("%.*s failed: status %d", length, function, status);
}

#define CU(function, ...) checked(gpu, #function, gpu->function(__VA_ARGS__))

static int enter(const Gpu *gpu) { return CU(cuCtxPushCurrent_v2, gpu->context); }

static int leave(const Gpu *gpu, int status) {
    void *context;
    gpu->cuCtxPopCurrent_v2(&context);
    return status;
}

#define IN_CONTEXT(work) (enter(gpu) || leave(gpu, work))

static void forget(const Gpu *gpu, Sequence **link) {
    Sequence *sequence = *link;
    if (sequence->graph) gpu->cuGraphExecDestroy(sequence->graph);
    *link = sequence->next;
    free(sequence->words);
    free(sequence);
}

static int64_t after(const int64_t *queue, int64_t record) {
    return record + RECORD_POINTERS + 3 * queue[record + RECORD_COUNT];
}

static int make_graph(const Gpu *gpu, Sequence *sequence) {
    const int64_t *queue = gpu->handle.queue;
    void *graph, *node = NULL;
    if (CU(cuGraphCreate, &graph, 0)) return 1;
    int status = 0;
    for (int64_t at = QUEUE_RECORDS; !status && at < queue[QUEUE_END]; at = after(queue, at)) {
        const void *before = node, *dependencies = node ? &before : NULL;
        status = CU(cuGraphAddKernelNode_v2, &node, graph, dependencies, node ? 1 : 0, queue + at);
    }
    status = status || CU(cuGraphInstantiateWithFlags, &sequence->graph, graph, 0);
    gpu->cuGraphDestroy(graph);
    return status;
}

/* Finds the queue's graph. There is none the first time: its sizes may never come again. */
static int find_graph(Gpu *gpu, void **graph) {
    const int64_t *words = gpu->handle.queue + QUEUE_RECORDS;
    const int64_t count = gpu->handle.queue[QUEUE_END] - QUEUE_RECORDS;
    const size_t nbytes = (size_t)count * sizeof *words;
    uint64_t checksum = 0;
    for (int64_t i = 0; i < count; i++) checksum = checksum * 0x100000001b3 + (uint64_t)words[i];
    Sequence **link = &gpu->sequences;
    for (int kept = 1; *link && (*link)->checksum != checksum; kept++) {
        if (kept == KEPT_SEQUENCES) forget(gpu, link);
        else link = &(*link)->next;
    }
    const bool is_new = !*link;
    Sequence *sequence = is_new ? calloc(1, sizeof *sequence) : *link;
    if (!sequence) return fail("out of memory");
    if (!is_new) *link = sequence->next;
    sequence->checksum = checksum;
    sequence->next = gpu->sequences;
    gpu->sequences = sequence;
    if (!is_new && !sequence->words) {
        if (!(sequence->words = malloc(nbytes))) return fail("out of memory");
        memcpy(sequence->words, words, sequence->nbytes = nbytes);
        if (make_graph(gpu, sequence)) return forget(gpu, &gpu->sequences), 1;
    }
    const bool is_same = sequence->nbytes == nbytes && memcmp(sequence->words, words, nbytes) == 0;
    if (is_same) *graph = sequence->graph;
    return 0;
}

/* Sends the queue to the driver, as a graph if there is one for it. */
static int flush(Gpu *gpu) {
    int64_t *queue = gpu->handle.queue;
    void *graph = NULL;
    const bool is_empty = queue[QUEUE_END] == QUEUE_RECORDS;
    const bool has_several = !is_empty && after(queue, QUEUE_RECORDS) < queue[QUEUE_END];
    int status = HAS_GRAPHS && has_several && !queue[QUEUE_ERROR] && find_graph(gpu, &graph);
    if (graph) status = CU(cuGraphLaunch, graph, gpu->stream);
    else if (!status && !is_empty) gpu->launcher(NULL, NULL, &(byoc_context){.device = gpu});
    status = status || checked(gpu, "cuLaunchKernelEx", (int)queue[QUEUE_ERROR]);
    queue[QUEUE_END] = QUEUE_RECORDS;
    queue[QUEUE_ERROR] = 0;
    return status;
}

static int32_t allocate(void *handle, void **address, int64_t nbytes) {
    const Gpu *gpu = handle;
    return IN_CONTEXT(CU(cuMemAlloc_v2, address, (uint64_t)nbytes));
}

static int32_t free_memory(void *handle, void *address) {
    const Gpu *gpu = handle;
    return IN_CONTEXT(CU(cuMemFree_v2, (uintptr_t)address));
}

static int32_t transfer(void *handle, void *target, const void *source, int64_t nbytes) {
    const Gpu *gpu = handle;
    const uint64_t to = (uintptr_t)target, from = (uintptr_t)source;
    return IN_CONTEXT(CU(cuMemcpyAsync, to, from, (uint64_t)nbytes, gpu->stream));
}

static int32_t copy(void *handle, void *target, const void *source, const byoc_rows *rows) {
    const Gpu *gpu = handle;
    if (rows->number == 1) return transfer(handle, target, source, rows->nbytes);
    const int64_t words[COPY3D_WORDS] = {
        [COPY3D_SOURCE_TYPE] = CU_MEMORYTYPE_DEVICE,
        [COPY3D_SOURCE] = (intptr_t)source,
        [COPY3D_SOURCE_PITCH] = rows->source_pitch,
        [COPY3D_SOURCE_HEIGHT] = rows->number,
        [COPY3D_TARGET_TYPE] = CU_MEMORYTYPE_DEVICE,
        [COPY3D_TARGET] = (intptr_t)target,
        [COPY3D_TARGET_PITCH] = rows->target_pitch,
        [COPY3D_TARGET_HEIGHT] = rows->number,
        [COPY3D_WIDTH] = rows->nbytes,
        [COPY3D_HEIGHT] = rows->number,
        [COPY3D_DEPTH] = 1,
    };
    return IN_CONTEXT(CU(cuMemcpy3DAsync_v2, words, gpu->stream));
}

/* A check that failed in a kernel is the likely cause of any other fault, so it is told instead. */
static int32_t synchronise(void *handle) {
    Gpu *gpu = handle;
    int status = IN_CONTEXT(flush(gpu) || CU(cuStreamSynchronize, gpu->stream));
    for (const Kernel *kernel = gpu->kernels; kernel; kernel = kernel->next) {
        volatile int32_t *word = (int32_t *)kernel->header[HEADER_STATUS];
        if (!word || !*word) continue;
        const char *message = kernel->messages;
        const bool is_known = 0 < *word && *word <= kernel->header[HEADER_MESSAGES];
        for (int32_t n = 1; is_known && n < *word; n++) message += strlen(message) + 1;
        status = is_known ? fail("%s", message) : fail("status %d", *word);
        *word = 0;
    }
    return status;
}

/* Until it has been waited for, the driver may still read `source`. */
static int32_t upload(void *handle, void *target, const void *source, int64_t nbytes) {
    return transfer(handle, target, source, nbytes) || synchronise(handle);
}

/* The context is current for a whole run, in which the launcher may call the driver too. */
static int32_t activate(void *handle) { return enter(handle); }
static int32_t open_region(void *handle) { return (void)handle, 0; }
static int32_t close_region(void *handle) { return flush(handle); }
static int32_t deactivate(void *handle) { return leave(handle, synchronise(handle)); }

static int load_code(Gpu *gpu, Kernel *kernel, const char *cubin) {
    int64_t *header = kernel->header;
    const char *ptx = cubin + header[HEADER_CUBIN_BYTES], *entry = ptx + strlen(ptx) + 1;
    const int wanted = (int)header[HEADER_CAPABILITY], shared = (int)header[HEADER_SHARED_BYTES];
    kernel->messages = entry + strlen(entry) + 1;
    if (gpu->capability < wanted) {
        return fail(
            "the model was built for sm_%d, and the GPU is only sm_%d", wanted, gpu->capability);
    }
    const bool runs_cubin = gpu->capability / 10 == wanted / 10 && gpu->capability != ORIN;
    void *function, *status = NULL;
    if (CU(cuModuleLoadData, &kernel->module, runs_cubin ? cubin : ptx)
        || CU(cuModuleGetFunction, &function, kernel->module, entry)
        || CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        || (header[HEADER_MESSAGES]
            && CU(cuMemHostAlloc, &status, sizeof(int32_t), CU_MEMHOSTALLOC_DEVICEMAP))) {
        return 1;
    }
    if (status) *(int32_t *)status = 0;
    header[HEADER_FUNCTION] = (intptr_t)function;
    header[HEADER_STATUS] = (intptr_t)status;
    return 0;
}

static int32_t load(byoc_module *module) {
    Gpu *gpu = module->device;
    const int64_t *header = module->data;
    const int64_t count = HEADER_LIMITS + 1 + header[HEADER_SCALARS] + header[HEADER_BUFFERS];
    Kernel *kernel = calloc(1, sizeof *kernel + (size_t)count * sizeof *header);
    if (kernel) {
        memcpy(kernel->header, header, (size_t)count * sizeof *header);
        kernel->next = gpu->kernels;
        gpu->kernels = kernel;
        gpu->launcher = module->kernels[0] = module->launcher;
        module->state = kernel->header;
    }
    const char *cubin = (const char *)(header + count);
    const int status = kernel ? IN_CONTEXT(load_code(gpu, kernel, cubin)) : fail("out of memory");
    if (status) snprintf(module->error, sizeof module->error, "%.255s", reason);
    return status;
}

/* The driver's library stays open: it has threads of its own. */
static int32_t release(void *handle) {
    Gpu *gpu = handle;
    if (gpu->context) gpu->cuCtxPushCurrent_v2(gpu->context);
    while (gpu->sequences) forget(gpu, &gpu->sequences);
    for (Kernel *kernel; (kernel = gpu->kernels); free(kernel)) {
        if (kernel->module) gpu->cuModuleUnload(kernel->module);
        const void *status = (void *)kernel->header[HEADER_STATUS];
        if (status) gpu->cuMemFreeHost(status);
        gpu->kernels = kernel->next;
    }
    if (gpu->stream) gpu->cuStreamDestroy_v2(gpu->stream);
    if (gpu->context) leave(gpu, 0), gpu->cuDevicePrimaryCtxRelease_v2(gpu->number);
    free(gpu);
    return 0;
}

static int open_library(Gpu *gpu) {
    void *library = dlopen(LIBRARY, RTLD_NOW);
#define FIND(name, ...) &&(*(void **)&gpu->name = dlsym(library, #name))
    if (library EACH_FUNCTION(FIND)) return 0;
    return fail("the model needs a GPU, and cannot use CUDA's driver: %s", dlerror());
}

static int start(Gpu *gpu) {
    int version, count, major, minor;
    if (open_library(gpu) || CU(cuInit, 0) || CU(cuDriverGetVersion, &version)) return 1;
    if (version < OLDEST_DRIVER) {
        return fail("the driver is for CUDA %d.%d, not 13", version / 1000, version % 1000 / 10);
    }
    if (CU(cuDeviceGetCount, &count)) return 1;
    if (ORDINAL < 0 || ORDINAL >= count) {
        return fail("the driver has %d GPUs, so none has the ordinal %d", count, ORDINAL);
    }
    if (CU(cuDeviceGet, &gpu->number, ORDINAL)) return 1;
    const int number = gpu->number;
    if (CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, number)
        || CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, number)
        || CU(cuDevicePrimaryCtxRetain, &gpu->context, number)
        || IN_CONTEXT(CU(cuStreamCreate, &gpu->stream, CU_STREAM_DEFAULT))) {
        return 1;
    }
    gpu->capability = 10 * major + minor;
    gpu->handle.load = load;
    gpu->handle.queue[QUEUE_END] = QUEUE_RECORDS;
    gpu->handle.queue[QUEUE_LAUNCH] = (intptr_t)gpu->cuLaunchKernelEx;
    gpu->handle.queue[QUEUE_STREAM] = (intptr_t)gpu->stream;
    return 0;
}

int32_t cuda_start(byoc_driver *driver) {
    Gpu *gpu = calloc(1, sizeof *gpu);
    *driver = (byoc_driver){
        {gpu, allocate, free_memory, upload, transfer, synchronise, activate, open_region,
            close_region, deactivate},
        release, explain, copy, BYOC_CUDA, ORDINAL};
    if (!gpu) return fail("out of memory");
    return start(gpu) ? (release(gpu), 1) : 0;
}
