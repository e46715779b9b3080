/* What the callers share. They are linked with --wrap, so that any allocation can fail. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define CHECK(condition) \
    if (!(condition)) exit((fprintf(stderr, "line %d, after: %s\n", __LINE__, net_error()), 1))
#define REFUSES(call, error, words) CHECK((call) == (error) && strstr(net_error(), words))

static const byoc_dtype FLOAT32 = {BYOC_FLOAT, 32, 1}, INT64 = {BYOC_INT, 64, 1};

static long allocations_left = -1;
static int is_refused(void) { return allocations_left >= 0 && allocations_left-- == 0; }
void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
int __real_posix_memalign(void **, size_t, size_t);
void *__wrap_malloc(size_t size) { return is_refused() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t n, size_t size) { return is_refused() ? NULL : __real_calloc(n, size); }
int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
    return is_refused() ? 12 : __real_posix_memalign(memory, alignment, size);
}

static byoc_tensor tensor(void *data, byoc_dtype dtype, int32_t ndim, int64_t *shape) {
    return (byoc_tensor){data, {BYOC_CPU, 0}, ndim, dtype, shape, NULL, 0};
}
