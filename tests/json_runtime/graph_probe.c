/* Reads a JSON graph from the standard input, and prints it at the sizes given as arguments. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "byoc_graph.h"

static int64_t dims[8];

static void show_attribute(const byoc_graph *graph, const byoc_json *json) {
    if (json->kind == BYOC_JSON_NULL) printf(" null");
    else if (json->kind == BYOC_JSON_STRING) printf(" <%s>", json->text);
    else if (json->kind == BYOC_JSON_OBJECT)
        printf(" %" PRId64, byoc_graph_size(graph, json, dims));
    else if (json->kind != BYOC_JSON_ARRAY) printf(" %g/%" PRId64, json->number, json->integer);
    else for (const byoc_json *at = json->first; at; at = at->next) show_attribute(graph, at);
}

static void show(const byoc_graph *graph) {
    for (const byoc_value *v = graph->values; v < graph->values + graph->value_count; v++) {
        printf("%s %d:%d%s", v->name ? v->name : "-", v->tensor.dtype.code, v->tensor.dtype.bits,
            v->tensor.data ? " const" : "");
        for (int axis = 0; axis < v->tensor.ndim; axis++) {
            printf(" %" PRId64, byoc_graph_size(graph, byoc_json_item(v->shape, axis), dims));
        }
        printf("\n");
    }
    for (const byoc_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        printf("%s", node->name);
        for (int i = 0; i < node->input_count; i++) printf(" %d", node->inputs[i]);
        printf(" -> %d%s", node->first_output, byoc_part(node, "Relu") ? " relu" : "");
        for (const byoc_json *at = byoc_json_item(node->attributes, 0); at; at = at->next) {
            printf(" %s", at->key);
            show_attribute(graph, at);
        }
        printf("\n");
        if (node->body) show(node->body);
    }
}

int main(int argc, char **argv) {
    static char text[1 << 16];
    static float top;
    const byoc_constant constant = {"top", {.data = &top, .dtype = {BYOC_FLOAT, 32, 1}}};
    const int64_t nbytes = (int64_t)fread(text, 1, sizeof text, stdin);
    for (int i = 1; i < argc; i++) dims[i - 1] = atoll(argv[i]);
    for (int64_t length = 0; length <= nbytes; length++) { /* no part of a graph is a graph */
        byoc_module module = {text, length, &constant, .constant_count = 1};
        byoc_arena *arena = NULL;
        const byoc_graph *graph = byoc_graph_read(&arena, &module);
        if (graph) show(graph);
        else if (length == nbytes) printf("%s\n", module.error);
        byoc_arena_free(arena);
    }
    return 0;
}
