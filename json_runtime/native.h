/* The binary interface of byoc's native kernels. A status of 0 is success. */
#ifndef BYOC_NATIVE_H
#define BYOC_NATIVE_H

#include <stdint.h>

typedef struct byoc_context byoc_context;
typedef int32_t byoc_kernel(void **buffers, const int64_t *dims, byoc_context *context);
typedef int32_t byoc_task(void *closure, int64_t begin, int64_t end);

struct byoc_context {
    int32_t version;
    int32_t threads;
    int32_t (*parallel_for)(byoc_context *context, byoc_task *task, void *closure, int64_t count);
    void *pool;
    int64_t failed_call;
    void *device; /* The handle of the region's device. Null on the host. */
    void *module; /* What the kernel's runtime keeps for its module, or null. From version 3. */
};

/* A device's driver. An address on the device is a pointer that the host never follows. */
typedef struct {
    void *handle;
    int32_t (*allocate)(void *handle, void **address, int64_t nbytes);
    int32_t (*free)(void *handle, void *address);
    int32_t (*upload)(void *handle, void *address, const void *source, int64_t nbytes);
    int32_t (*download)(void *handle, void *target, const void *address, int64_t nbytes);
    int32_t (*synchronise)(void *handle);
    int32_t (*activate)(void *handle);
    int32_t (*open)(void *handle);
    int32_t (*close)(void *handle);
    int32_t (*deactivate)(void *handle);
} byoc_device;

/* One row of a table of calls. */
typedef struct {
    byoc_kernel *kernel;
    void **buffers;
    const int64_t *dims;
} byoc_call;

#endif
