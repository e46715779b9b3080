/* What the runtime knows of the device. */
#include "byoc_module.h"
#include "generated.h"

/* The start of the device's handle. The launcher finds its queue there. */
typedef struct {
    int64_t queue[QUEUE_WORDS];
    byoc_runtime_entry *load;
} Handle;
