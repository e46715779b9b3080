/* The NPU's power states and its private memory. Each misuse gets a status of its own. */
#include <stdbool.h>
#include <string.h>

#include "acme.h"

/* The NPU's addresses start here, where the host has no memory. */
#define BASE ((uintptr_t)0x2C << (8 * sizeof(uintptr_t) - 8))
#define REGISTER_BYTES 8192
#define ALIGNMENT 64
#define MOST_BLOCKS 500

typedef enum { IDLE, ACTIVE, OPEN } State;

typedef struct {
    int64_t begin, end;
} Block;

typedef struct {
    State state;
    int count, layers;
    int64_t capacity;
    Block blocks[MOST_BLOCKS]; /* What is allocated, by address. */
} Npu;

const char *acme_explain(int32_t status) {
    switch (status) {
    case ACME_OK: return "no fault";
    case ACME_WRONG_ORDER: return "wrong order: it must be activate, open, close, deactivate";
    case ACME_HOST_POINTER: return "a host pointer, or memory that the NPU has not allocated";
    case ACME_DEVICE_POINTER: return "an address on the NPU, where one on the host is needed";
    case ACME_FULL: return "the NPU's memory is full";
    case ACME_LEAK: return "a leak: some of the NPU's memory was never freed";
    case ACME_QUEUE_FULL: return "too many layers in one region";
    default: return "an unknown status";
    }
}

static int32_t go(Npu *npu, State from, State to) {
    if (npu->state != from) return ACME_WRONG_ORDER;
    npu->state = to;
    npu->layers = 0;
    return ACME_OK;
}

int32_t acme_activate(void *npu) { return go(npu, IDLE, ACTIVE); }
int32_t acme_open(void *npu) { return go(npu, ACTIVE, OPEN); }
int32_t acme_close(void *npu) { return go(npu, OPEN, ACTIVE); }
int32_t acme_deactivate(void *npu) { return go(npu, ACTIVE, IDLE); }

/* Real hardware would wait here for its queue to drain. */
int32_t acme_synchronise(void *npu) {
    (void)npu;
    return ACME_OK;
}

/* Takes the first gap that is large enough. */
int32_t acme_allocate(void *handle, void **address, int64_t nbytes) {
    Npu *npu = handle;
    int64_t begin = 0;
    int i = 0;
    for (; i < npu->count && npu->blocks[i].begin - begin < nbytes; i++)
        begin = (npu->blocks[i].end + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (npu->count == MOST_BLOCKS || nbytes > npu->capacity - begin) return ACME_FULL;
    memmove(&npu->blocks[i + 1], &npu->blocks[i], (size_t)(npu->count++ - i) * sizeof(Block));
    npu->blocks[i] = (Block){begin, begin + nbytes};
    *address = (void *)(BASE + (uintptr_t)begin);
    return ACME_OK;
}

static int64_t offset_of(const void *address) { return (int64_t)((uintptr_t)address - BASE); }

int32_t acme_free(void *handle, void *address) {
    Npu *npu = handle;
    for (int i = 0; i < npu->count; i++) {
        if (npu->blocks[i].begin != offset_of(address)) continue;
        memmove(&npu->blocks[i], &npu->blocks[i + 1], (size_t)(--npu->count - i) * sizeof(Block));
        return ACME_OK;
    }
    return ACME_HOST_POINTER;
}

/* NULL, unless all of the bytes lie in one block. */
static void *mapped(Npu *npu, const void *address, int64_t nbytes) {
    const int64_t offset = offset_of(address);
    for (int i = 0; i < npu->count; i++) {
        if (npu->blocks[i].begin <= offset && nbytes <= npu->blocks[i].end - offset)
            return (char *)npu + REGISTER_BYTES + offset;
    }
    return NULL;
}

static bool is_on_npu(const Npu *npu, const void *address) {
    return 0 <= offset_of(address) && offset_of(address) < npu->capacity;
}

int32_t acme_upload(void *npu, void *address, const void *source, int64_t nbytes) {
    void *target = mapped(npu, address, nbytes);
    if (target == NULL) return ACME_HOST_POINTER;
    if (is_on_npu(npu, source)) return ACME_DEVICE_POINTER;
    memcpy(target, source, (size_t)nbytes);
    return ACME_OK;
}

int32_t acme_download(void *npu, void *target, const void *address, int64_t nbytes) {
    const void *source = mapped(npu, address, nbytes);
    if (source == NULL) return ACME_HOST_POINTER;
    if (is_on_npu(npu, target)) return ACME_DEVICE_POINTER;
    memcpy(target, source, (size_t)nbytes);
    return ACME_OK;
}

int32_t acme_enqueue(void *handle) {
    Npu *npu = handle;
    if (npu->state != OPEN) return ACME_WRONG_ORDER;
    return npu->layers++ < ACME_MOST_LAYERS ? ACME_OK : ACME_QUEUE_FULL;
}

void *acme_operand(void *npu, const void *address, int64_t nbytes, int32_t *status) {
    void *bytes = mapped(npu, address, nbytes);
    if (bytes == NULL && nbytes > 0) *status = ACME_HOST_POINTER;
    return bytes;
}

int32_t acme_start(void *handle, int64_t nbytes) {
    Npu *npu = handle;
    if (nbytes < REGISTER_BYTES) return ACME_FULL;
    npu->state = IDLE;
    npu->count = 0;
    npu->capacity = nbytes - REGISTER_BYTES;
    return ACME_OK;
}

int32_t acme_stop(void *handle) {
    const Npu *npu = handle;
    return npu->state != IDLE ? ACME_WRONG_ORDER : npu->count > 0 ? ACME_LEAK : ACME_OK;
}
