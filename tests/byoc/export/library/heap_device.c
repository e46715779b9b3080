/* A device on the heap, so that a sanitizer watches its memory. Calls out of order fail. */
#include <stdlib.h>
#include <string.h>

#include "byoc_module.h"

enum { IDLE, ACTIVE, OPEN };
enum { FULL = 1, WRONG_ORDER };

static int32_t go(int *state, int from, int to) {
    if (*state != from) return WRONG_ORDER;
    *state = to;
    return 0;
}

static int32_t activate(void *state) { return go(state, IDLE, ACTIVE); }
static int32_t open(void *state) { return go(state, ACTIVE, OPEN); }
static int32_t close(void *state) { return go(state, OPEN, ACTIVE); }
static int32_t deactivate(void *state) { return go(state, ACTIVE, IDLE); }
static int32_t synchronise(void *state) { return 0; }

static int32_t allocate(void *state, void **address, int64_t nbytes) {
    if (nbytes == 0) abort();
    return posix_memalign(address, 64, (size_t)nbytes) ? FULL : 0;
}

static int32_t deallocate(void *state, void *address) {
    free(address);
    return 0;
}

static int32_t copy(void *state, void *target, const void *source, int64_t nbytes) {
    if (nbytes == 0) abort();
    memcpy(target, source, (size_t)nbytes);
    return 0;
}

static int32_t release(void *state) {
    if (*(int *)state != IDLE) abort();
    return deallocate(NULL, state);
}

static const char *explain(int32_t status) {
    return status == FULL ? "cannot allocate memory" : "wrong order";
}

int32_t start(byoc_driver *driver) {
    void *state = calloc(1, sizeof(int));
    *driver = (byoc_driver){
        {state, allocate, deallocate, copy, copy, synchronise, activate, open, close, deactivate},
        release,
        explain,
    };
    return state ? 0 : FULL;
}
