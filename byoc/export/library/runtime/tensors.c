/* Checking the tensors that a caller passes, and making them dense. */
#include <string.h>

#include "internal.h"

enum { MOST_AXES_SHOWN = 64 };

bool is_blank(const byoc_tensor *tensor) {
    return !tensor->data && !tensor->shape && tensor->ndim == 0 && tensor->dtype.bits == 0;
}

/* Its first element. An empty tensor need have no data, but a port must not be null. */
char *start_of(const byoc_tensor *tensor) {
    static int64_t nothing;
    return tensor->data ? (char *)tensor->data + tensor->byte_offset : (char *)&nothing;
}

/* The size of a dense tensor. It saturates, far above what can be allocated. */
int64_t bytes_of(byoc_dtype dtype, int32_t ndim, const int64_t *shape) {
    const int64_t most = INT64_MAX / 4;
    int64_t nbytes = dtype.bits / 8;
    for (int32_t axis = 0; axis < ndim; axis++) {
        if (__builtin_mul_overflow(nbytes, shape[axis], &nbytes) || nbytes > most) nbytes = most;
    }
    return nbytes;
}

/* Whether its memory is what a kernel expects: row-major and aligned. */
bool is_dense(const byoc_tensor *tensor) {
    if (bytes_of(tensor->dtype, tensor->ndim, tensor->shape) == 0) return true;
    uint64_t stride = 1;
    for (int32_t axis = tensor->ndim - 1; tensor->strides && axis >= 0; axis--) {
        if (tensor->shape[axis] > 1 && (uint64_t)tensor->strides[axis] != stride) return false;
        stride *= (uint64_t)tensor->shape[axis];
    }
    return (uintptr_t)start_of(tensor) % (tensor->dtype.bits / 8u) == 0;
}

typedef struct {
    uintptr_t begin, end;
} Bounds;

/* From a tensor's lowest byte to just past its highest. One with no elements has none. */
static Bounds bounds_of(const byoc_tensor *tensor) {
    const uintptr_t start = (uintptr_t)start_of(tensor), size = tensor->dtype.bits / 8u;
    const int64_t nbytes = bytes_of(tensor->dtype, tensor->ndim, tensor->shape);
    if (nbytes == 0) return (Bounds){0, 0};
    if (!tensor->strides) return (Bounds){start, start + (uintptr_t)nbytes};
    Bounds bounds = {start, start + size};
    for (int32_t axis = 0; axis < tensor->ndim; axis++) {
        const int64_t stride = tensor->strides[axis];
        const uintptr_t reach = (uintptr_t)stride * (uintptr_t)(tensor->shape[axis] - 1) * size;
        if (stride < 0) bounds.begin += reach;
        else bounds.end += reach;
    }
    return bounds;
}

bool overlap(const byoc_tensor *a, const byoc_tensor *b) {
    const Bounds first = bounds_of(a), second = bounds_of(b);
    return first.begin < second.end && second.begin < first.end;
}

static char *gather(char *target, const char *source, const byoc_tensor *tensor, int32_t axis) {
    const int64_t size = tensor->dtype.bits / 8;
    if (axis == tensor->ndim) return mempcpy(target, source, (size_t)size);
    if (axis == tensor->ndim - 1 && tensor->strides[axis] == 1) {
        return mempcpy(target, source, (size_t)(size * tensor->shape[axis]));
    }
    for (int64_t i = 0; i < tensor->shape[axis]; i++) {
        target = gather(target, source + i * tensor->strides[axis] * size, tensor, axis + 1);
    }
    return target;
}

void copy_densely(char *target, const byoc_tensor *source) {
    const int64_t nbytes = bytes_of(source->dtype, source->ndim, source->shape);
    if (source->strides && nbytes > 0) gather(target, start_of(source), source, 0);
    else memcpy(target, start_of(source), (size_t)nbytes);
}

static bool fits(const byoc_tensor *tensor, const byoc_port *port) {
    if (tensor->ndim != port->ndim) return false;
    for (int32_t axis = 0; axis < port->ndim; axis++) {
        const int64_t extent = tensor->shape[axis], fixed = port->shape[axis];
        if (extent < 0 || (fixed >= 0 && extent != fixed)) return false;
    }
    return memcmp(&tensor->dtype, &port->dtype, sizeof port->dtype) == 0;
}

/* Checks the element type, the rank and the fixed sizes. The Program checks the open ones. */
int check_tensor(const byoc_tensor *tensor, const byoc_port *port, const char *label) {
    if (is_blank(tensor)) {
        return fail(BYOC_INPUT_ERROR, "%s is missing: it must be %s", label, port->type);
    }
    const bool is_readable = 0 <= tensor->ndim && tensor->ndim <= MOST_AXES_SHOWN
        && (tensor->shape || tensor->ndim == 0);
    if (!is_readable || !fits(tensor, port)) {
        fail(BYOC_INPUT_ERROR, "%s must be %s, but ", label, port->type);
        if (is_readable) say("is "), say_type(tensor);
        else if (tensor->shape) say("has %d axes", tensor->ndim);
        else say("its shape is null");
        return BYOC_INPUT_ERROR;
    }
    const int32_t device = tensor->device.device_type;
    if (device != BYOC_CPU && device != 0) {
        return fail(BYOC_INPUT_ERROR, "%s must be on the CPU, not device type %d, number %d", label,
            device, tensor->device.device_id);
    }
    if (!tensor->data && bytes_of(tensor->dtype, tensor->ndim, tensor->shape) > 0) {
        return fail(BYOC_INPUT_ERROR, "%s has no data", label);
    }
    return 0;
}

int check_dense(const byoc_tensor *tensor, const byoc_port *port, const char *label) {
    const int status = check_tensor(tensor, port, label);
    if (status || is_dense(tensor)) return status;
    return fail(BYOC_INPUT_ERROR, "%s must be dense, row-major and aligned", label);
}

/* Checks the caller's memory for a result, whose whole shape is now known. */
int check_shape(const byoc_tensor *tensor, const int64_t *shape, const char *label) {
    const byoc_tensor result = {
        .ndim = tensor->ndim, .dtype = tensor->dtype, .shape = (int64_t *)shape};
    const size_t shape_bytes = (size_t)tensor->ndim * sizeof *shape;
    if (shape_bytes == 0 || memcmp(tensor->shape, shape, shape_bytes) == 0) return 0;
    fail(BYOC_INPUT_ERROR, "%s must be ", label);
    say_type(&result);
    say(", but is ");
    say_type(tensor);
    return BYOC_INPUT_ERROR;
}
