/* Running a JSON graph one node at a time. A value between nodes lives until its last reader. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "byoc_graph.h"

enum { EXTERNAL = -1 };

typedef struct {
    const byoc_node_kernel *kernel;
    void *prepared;
} Binding;

typedef struct {
    byoc_arena *arena;
    const byoc_graph *graph;
    Binding *bindings; /* For each node. */
    int32_t *last_use; /* For each value, a node. An input, a constant or a result is EXTERNAL. */
    size_t axes;       /* Of all values together. */
} Interpreter;

const byoc_tensor *byoc_operand(const byoc_step *step, int32_t position) {
    const int32_t number = position < step->node->input_count ? step->node->inputs[position] : -1;
    return number < 0 ? NULL : &step->values[number];
}

const byoc_tensor *byoc_capture(const byoc_step *step, const char *name) {
    const byoc_graph *body = step->node->body;
    for (int32_t i = 0; body && i < body->input_count; i++) {
        if (strcmp(body->values[body->inputs[i]].name, name) == 0) return byoc_operand(step, i);
    }
    return NULL;
}

/* Makes the tensors of one call, followed by their shapes. */
static byoc_tensor *tensors_of(const Interpreter *self, void **buffers, const int64_t *dims) {
    const byoc_graph *graph = self->graph;
    const size_t count = (size_t)graph->value_count;
    byoc_tensor *values = malloc(count * sizeof *values + self->axes * sizeof(int64_t));
    if (!values) return NULL;
    int64_t *extent = (int64_t *)(values + count);
    for (size_t i = 0; i < count; i++) {
        values[i] = graph->values[i].tensor;
        values[i].shape = extent;
        const byoc_json *size = byoc_json_item(graph->values[i].shape, 0);
        for (; size; size = size->next) *extent++ = byoc_graph_size(graph, size, dims);
    }
    for (int32_t i = 0; i < graph->input_count; i++) values[graph->inputs[i]].data = *buffers++;
    for (int32_t i = 0; i < graph->result_count; i++) values[graph->results[i]].data = *buffers++;
    return values;
}

static void free_if_dead(const Interpreter *self, byoc_tensor *values, int32_t number, int32_t at) {
    if (number < 0 || self->last_use[number] == EXTERNAL || self->last_use[number] > at) return;
    free(values[number].data);
    values[number].data = NULL;
}

static int32_t run(void **buffers, const int64_t *dims, byoc_context *context) {
    const Interpreter *self = context->module;
    const byoc_graph *graph = self->graph;
    byoc_tensor *values = tensors_of(self, buffers, dims);
    if (!values) return BYOC_NO_MEMORY;
    int32_t status = 0;
    for (int32_t n = 0; n < graph->node_count && status == 0; n++) {
        const byoc_node *node = &graph->nodes[n];
        byoc_tensor *outputs = &values[node->first_output];
        for (int32_t i = 0; i < node->output_count; i++) {
            if (self->last_use[node->first_output + i] == EXTERNAL) continue;
            outputs[i].data = malloc((size_t)byoc_bytes(&outputs[i]) + 1); /* never of 0 bytes */
            if (!outputs[i].data) status = BYOC_NO_MEMORY;
        }
        void *prepared = self->bindings[n].prepared;
        const byoc_step step = {graph, node, values, outputs, prepared, dims, context};
        if (status == 0) status = self->bindings[n].kernel->run(&step);
        for (int32_t i = 0; i < node->input_count; i++) {
            free_if_dead(self, values, node->inputs[i], n);
        }
    }
    for (int32_t i = 0; i < graph->value_count; i++) free_if_dead(self, values, i, INT32_MAX);
    free(values);
    return status;
}

static void find_last_uses(Interpreter *self) {
    const byoc_graph *graph = self->graph;
    for (int32_t n = 0; n < graph->node_count; n++) {
        for (int32_t i = 0; i < graph->nodes[n].input_count; i++) {
            if (graph->nodes[n].inputs[i] >= 0) self->last_use[graph->nodes[n].inputs[i]] = n;
        }
    }
    for (int32_t i = 0; i < graph->value_count; i++) {
        if (graph->values[i].name) self->last_use[i] = EXTERNAL;
    }
    for (int32_t i = 0; i < graph->result_count; i++) self->last_use[graph->results[i]] = EXTERNAL;
}

/* Finds a node's kernel, and lets it prepare. Returns what went wrong, if anything did. */
static const char *bind_node(Binding *binding, const byoc_node_kernel *kernel, byoc_step *step) {
    while (kernel->name && strcmp(kernel->name, step->node->name) != 0) kernel++;
    if (!kernel->name) return "there is no kernel called";
    if (kernel->prepare && kernel->prepare(step) != 0) return "cannot prepare the kernel";
    *binding = (Binding){kernel, step->prepared};
    return NULL;
}

static void close_interpreter(void *state) {
    Interpreter *self = state;
    for (int32_t n = 0; self->bindings && n < self->graph->node_count; n++) {
        const Binding binding = self->bindings[n];
        if (binding.kernel && binding.kernel->release) binding.kernel->release(binding.prepared);
    }
    byoc_arena_free(self->arena);
    free(self);
}

static int32_t out_of_memory(byoc_module *module) {
    snprintf(module->error, sizeof module->error, "out of memory");
    return BYOC_NO_MEMORY;
}

int32_t byoc_graph_load(byoc_module *module, const byoc_node_kernel *kernels) {
    Interpreter *self = calloc(1, sizeof *self);
    if (!self) return out_of_memory(module);
    module->state = self;
    module->close = close_interpreter;
    const byoc_graph *graph = self->graph = byoc_graph_read(&self->arena, module);
    if (!graph) return 1;

    const size_t count = (size_t)graph->value_count;
    byoc_tensor *values = byoc_arena_allocate(&self->arena, count * sizeof *values);
    self->last_use = byoc_arena_allocate(&self->arena, count * sizeof *self->last_use);
    self->bindings = byoc_arena_allocate(&self->arena, (size_t)graph->node_count * sizeof(Binding));
    if (!values || !self->last_use || !self->bindings) return out_of_memory(module);
    find_last_uses(self);
    for (size_t i = 0; i < count; i++) {
        values[i] = graph->values[i].tensor;
        self->axes += (size_t)values[i].ndim;
    }
    for (int32_t n = 0; n < graph->node_count; n++) {
        const byoc_node *node = &graph->nodes[n];
        byoc_step step = {graph, node, values, &values[node->first_output], NULL, NULL, NULL};
        const char *fault = bind_node(&self->bindings[n], kernels, &step);
        if (fault) {
            snprintf(module->error, sizeof module->error, "%s '%s'", fault, node->name);
            return 1;
        }
    }
    module->kernels[0] = run;
    return 0;
}
