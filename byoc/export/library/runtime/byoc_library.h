#ifndef BYOC_LIBRARY_H
#define BYOC_LIBRARY_H

typedef struct byoc_model byoc_model;
typedef struct byoc_state byoc_state;

/* The errors, named after those of Python. */
enum {
    BYOC_INPUT_ERROR = 1,    /* A tensor or a state does not suit the model. */
    BYOC_RUN_ERROR = 2,      /* A kernel, a device or an allocation failed. */
    BYOC_ARTIFACT_ERROR = 3, /* The weights, the CPU or a runtime will not do. */
    BYOC_OPTION_ERROR = 4    /* Any other argument is wrong. */
};

/* An input, an output or a state. */
typedef struct {
    const char *name;
    const char *type; /* As messages spell it: "float32[batch, 4]". */
    byoc_dtype dtype;
    int32_t ndim;
    const int64_t *shape; /* An open size is -1. */
    int32_t is_optional;  /* Whether it is an input with a default value. */
} byoc_port;

typedef struct {
    int32_t input_count, output_count, state_count;
    const byoc_port *inputs, *outputs, *states;
} byoc_signature;

#endif
