/* Starts an NPU of ACME_KILOBYTES for the library that `byoc export-lib` writes. */
#include <stdlib.h>

#include "acme.h"
#include "byoc_module.h"

static int32_t release(void *npu) {
    const int32_t status = acme_stop(npu);
    free(npu);
    return status;
}

int32_t acme_start_driver(byoc_driver *driver) {
    const int64_t nbytes = (int64_t)ACME_KILOBYTES * 1024;
    void *npu = malloc((size_t)nbytes);
    *driver = (byoc_driver){ACME_DRIVER(npu), release, acme_explain};
    const int32_t status = npu ? acme_start(npu, nbytes) : ACME_FULL;
    if (status != ACME_OK) free(npu);
    return status;
}
