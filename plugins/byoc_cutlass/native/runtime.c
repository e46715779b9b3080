/* The `cuda` runtime. The device has the driver, and so does the loading. */
#include "gpu.h"

int32_t cuda_load(byoc_module *module) { return ((Handle *)module->device)->load(module); }
