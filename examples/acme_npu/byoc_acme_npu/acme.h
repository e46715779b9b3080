/* A simulated int8 accelerator. It has no heap and no globals, so it runs in firmware too. */
#ifndef ACME_H
#define ACME_H

#include <stdint.h>

/* What every function that returns an int32_t returns. */
enum {
    ACME_OK, ACME_WRONG_ORDER, ACME_HOST_POINTER, ACME_DEVICE_POINTER, ACME_FULL, ACME_LEAK,
    ACME_QUEUE_FULL
};
const char *acme_explain(int32_t status);

/* Makes an NPU of 8-byte aligned storage. The first 8 kB are its registers, the rest its memory. */
int32_t acme_start(void *npu, int64_t nbytes);
/* Fails if the NPU is still active, or if any of its memory is still allocated. */
int32_t acme_stop(void *npu);

int32_t acme_allocate(void *npu, void **address, int64_t nbytes);
int32_t acme_free(void *npu, void *address);
int32_t acme_upload(void *npu, void *address, const void *source, int64_t nbytes);
int32_t acme_download(void *npu, void *target, const void *address, int64_t nbytes);
int32_t acme_synchronise(void *npu);
int32_t acme_activate(void *npu);
int32_t acme_open(void *npu);
int32_t acme_close(void *npu);
int32_t acme_deactivate(void *npu);

/* Initialises the `byoc_device` that an exported model takes. */
#define ACME_DRIVER(npu) \
    {npu, acme_allocate, acme_free, acme_upload, acme_download, acme_synchronise, \
        acme_activate, acme_open, acme_close, acme_deactivate}

/* So many layers can run between an acme_open and its acme_close. Their tensors are in memory from
   acme_allocate, with the channels last, and their descriptions in the host's. */
#define ACME_MOST_LAYERS 8

/* multiplier / 2^31 * 2^shift */
typedef struct {
    int32_t multiplier, shift;
} acme_factor;

typedef struct {
    int32_t zero, low, high;
} acme_levels;

typedef struct {
    int32_t size, positions, taps, stride, dilation, pad;
} acme_axis;

typedef struct {
    int64_t batch;
    int32_t channels, filters, groups;
    acme_axis rows, columns;
    int32_t x_zero;
    acme_levels y;
} acme_conv_layer;

typedef struct {
    int64_t count;
    int32_t a_zero, b_zero;
    acme_factor a_factor, b_factor, y_factor;
    acme_levels y;
} acme_add_layer;

/* Each filter has a multiplier and a shift in `factors` and, unless that is NULL, a bias. */
int32_t acme_conv(void *npu, const acme_conv_layer *layer, int8_t *y, const int8_t *x,
    const int8_t *w, const int32_t *factors, const int32_t *bias);

/* Each term is shifted left by 20 bits before its factor applies. */
int32_t acme_add(void *npu, const acme_add_layer *layer, int8_t *y, const int8_t *a,
    const int8_t *b);

/* For the layers: takes a place in the queue of the region that is open. */
int32_t acme_enqueue(void *npu);
/* For the layers: where the simulation keeps the bytes at an address. A fault sets `*status`. */
void *acme_operand(void *npu, const void *address, int64_t nbytes, int32_t *status);

#endif
