/* The binary interface of runtimes and devices that are written in C. A status of 0 is success. */
#ifndef BYOC_MODULE_H
#define BYOC_MODULE_H

#include "byoc_native.h"
#include "byoc_tensor.h"

/* A named constant: read-only, dense, on the host, and aligned to 64 bytes. */
typedef struct {
    const char *name;
    byoc_tensor tensor;
} byoc_constant;

/* A module, as its runtime gets it at load. It stays in place, with all that it points to, until
 * `close` has returned. Fields are only ever appended. */
typedef struct {
    const void *data;
    int64_t nbytes;
    const byoc_constant *constants;
    const char *const *symbols;
    int32_t constant_count, symbol_count;
    int32_t threads;
    void *device; /* The handle of the device that it runs on. Null on the host. */

    /* The runtime fills in the rest, which starts as zeros. */
    byoc_kernel **kernels;      /* One for each symbol. */
    void *state;                /* What those find in `context->module`. */
    void (*close)(void *state); /* Called once if it is set, even after a failure to load. */
    char error[256];            /* Why it failed to load. */

    byoc_kernel *launcher; /* Provisional: that of its backend, as the host compiled it, or null. */
} byoc_module;

/* The entry of a runtime: loads one module. */
typedef int32_t byoc_runtime_entry(byoc_module *module);

/* What a copy within a device moves: rows of bytes, which start a pitch apart on each side. */
typedef struct {
    int64_t nbytes, number, target_pitch, source_pitch;
} byoc_rows;

/* A started device. All that follows `device` may be left as zeros. */
typedef struct {
    byoc_device device;
    int32_t (*release)(void *handle); /* Called last, once all of its memory has been freed. */
    const char *(*explain)(int32_t status);
    /* Provisional: as `SharedDevice.copy`, and where a caller's tensor says it is if it is here. */
    int32_t (*copy)(void *handle, void *target, const void *source, const byoc_rows *rows);
    int32_t device_type, device_id;
} byoc_driver;

/* The entry of a device: starts it and fills in `driver`. If it fails, only `explain` is used. */
typedef int32_t byoc_device_entry(byoc_driver *driver);

#endif
