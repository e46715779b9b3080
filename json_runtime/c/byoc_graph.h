/* byoc's JSON graph in C: a reader, and an interpreter that calls one function for each node. */
#ifndef BYOC_GRAPH_H
#define BYOC_GRAPH_H

#include "byoc_json.h"
#include "byoc_module.h"

typedef struct byoc_graph byoc_graph;

/* A value: an input, a constant, or an output of a node. */
typedef struct {
    const char *name;       /* Null for an output. In a body, an input has its capture's name. */
    const byoc_json *shape; /* For `byoc_graph_size`. */
    byoc_tensor tensor;     /* An open size is -1. Only a constant has data. */
} byoc_value;

/* One op, or all the ops that one rule matched. */
typedef struct {
    const char *name; /* That of the op or of the rule. */
    int32_t input_count, output_count;
    int32_t *inputs;             /* Numbers of values, and -1 for an omitted operand. */
    int32_t first_output;        /* The number of a value, which the other outputs follow. */
    const byoc_json *attributes; /* An infinity, a NaN or a large integer has become a number. */
    byoc_graph *body;            /* The ops of a rule, or else null. */
} byoc_node;

struct byoc_graph {
    int32_t value_count, node_count, input_count, result_count;
    byoc_value *values;
    byoc_node *nodes;          /* Each comes after those whose values it reads. */
    int32_t *inputs, *results; /* Numbers of values. A call's buffers are these, in this order. */
    const byoc_json *sizes;    /* The symbols. A call's dims are their values. */
};

/* Reads a module that `to_json` made, and binds its constants. If that fails it sets
 * `module->error` and returns null. Either way the caller frees the arena. */
const byoc_graph *byoc_graph_read(byoc_arena **arena, byoc_module *module);

/* Evaluates an extent or an integer attribute, symbolic or not, for a call's dims. */
int64_t byoc_graph_size(const byoc_graph *graph, const byoc_json *size, const int64_t *dims);

/* Finds the first of a node's ops that has this name, or returns null. */
const byoc_node *byoc_part(const byoc_node *node, const char *op);

/* One node, as its kernel gets it. */
typedef struct {
    const byoc_graph *graph;
    const byoc_node *node;
    const byoc_tensor *values;  /* All of the graph's, by number. */
    const byoc_tensor *outputs; /* The node's, for the kernel to fill. */
    void *prepared;
    const int64_t *dims;
    byoc_context *context;
} byoc_step;

/* These find an op's operand by its position and a rule's by its capture, or return null. */
const byoc_tensor *byoc_operand(const byoc_step *step, int32_t position);
const byoc_tensor *byoc_capture(const byoc_step *step, const char *name);

/* The status for a failed allocation, and so the first of the module's messages. */
enum { BYOC_NO_MEMORY = 1 };

/* The functions for the nodes of one name. */
typedef struct {
    const char *name;
    int32_t (*run)(const byoc_step *step);
    /* Optional. It is called at load, when only constants have data, and may set `prepared`. */
    int32_t (*prepare)(byoc_step *step);
    /* Optional. It is called on `prepared` at close. */
    void (*release)(void *prepared);
} byoc_node_kernel;

/* Does all the work of a runtime's entry, for a module on the host. The last row of `kernels` has
 * no name. Runs may overlap if the kernels allow it. */
int32_t byoc_graph_load(byoc_module *module, const byoc_node_kernel *kernels);

#endif
