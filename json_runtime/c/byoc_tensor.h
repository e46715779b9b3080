#ifndef BYOC_TENSOR_H
#define BYOC_TENSOR_H

#include <stdint.h>

enum { BYOC_CPU = 1, BYOC_CUDA = 2 };
enum { BYOC_INT = 0, BYOC_UINT = 1, BYOC_FLOAT = 2, BYOC_BOOL = 6 };

/* An element type: float32 is {BYOC_FLOAT, 32, 1}, and a bool has 8 bits. */
typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} byoc_dtype;

/* A tensor, laid out as DLPack's DLTensor, so that a cast converts them. */
typedef struct {
    void *data;
    struct {
        int32_t device_type, device_id;
    } device;
    int32_t ndim;
    byoc_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* In elements. Null means dense and row-major. */
    uint64_t byte_offset;
} byoc_tensor;

static inline int64_t byoc_elements(const byoc_tensor *tensor) {
    uint64_t count = 1;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) count *= (uint64_t)tensor->shape[axis];
    return (int64_t)count;
}

static inline int64_t byoc_bytes(const byoc_tensor *tensor) {
    return byoc_elements(tensor) * (tensor->dtype.bits / 8);
}

#endif
