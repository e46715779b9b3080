/* Reading a JSON graph, and evaluating its symbolic sizes. */
#include "byoc_graph.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GRAPH_VERSION = 1 };

#define EACH(item, list) for (byoc_json *item = list ? list->first : NULL; item; item = item->next)

/* Sizes. The grammar is that of the IR's text:
 *
 *     sum     = product {("+" | "-") product}
 *     product = factor {("*" | "//") factor}
 *     factor  = integer | symbol | "-" factor | "(" sum ")" | ("min" | "max") "(" sum "," sum ")"
 */

typedef struct {
    const char *at;
    const byoc_json *symbols;
    const int64_t *dims;
} Evaluator;

static bool takes(Evaluator *evaluator, const char *token) {
    evaluator->at += strspn(evaluator->at, " ");
    if (strncmp(evaluator->at, token, strlen(token)) != 0) return false;
    evaluator->at += strlen(token);
    return true;
}

/* Reads a symbol. One may be the start of another, so the longest wins. */
static int64_t symbol(Evaluator *evaluator) {
    size_t longest = 0;
    int64_t value = 0;
    const int64_t *dim = evaluator->dims;
    EACH(each, evaluator->symbols) {
        const size_t length = each->text ? strlen(each->text) : 0;
        if (length > longest && strncmp(evaluator->at, each->text, length) == 0) {
            longest = length;
            value = *dim;
        }
        dim++;
    }
    evaluator->at += longest;
    return value;
}

static int64_t sum(Evaluator *evaluator, const char *closer);

static int64_t factor(Evaluator *evaluator) {
    if (takes(evaluator, "-")) return -factor(evaluator);
    if (takes(evaluator, "(")) return sum(evaluator, ")");
    const bool is_min = takes(evaluator, "min(");
    if (is_min || takes(evaluator, "max(")) {
        const int64_t a = sum(evaluator, ","), b = sum(evaluator, ")");
        return (a < b) == is_min ? a : b;
    }
    if (*evaluator->at < '0' || *evaluator->at > '9') return symbol(evaluator);
    char *end;
    const int64_t value = strtoll(evaluator->at, &end, 10);
    evaluator->at = end;
    return value;
}

static int64_t floor_divide(int64_t a, int64_t b) {
    return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t product(Evaluator *evaluator) {
    for (int64_t value = factor(evaluator);;) {
        if (takes(evaluator, "*")) value *= factor(evaluator);
        else if (takes(evaluator, "//")) value = floor_divide(value, factor(evaluator));
        else return value;
    }
}

static int64_t sum(Evaluator *evaluator, const char *closer) {
    for (int64_t value = product(evaluator);;) {
        if (takes(evaluator, "+")) value += product(evaluator);
        else if (takes(evaluator, "-")) value -= product(evaluator);
        else return takes(evaluator, closer) ? value : 0;
    }
}

static const char *text_of(const byoc_json *object, const char *key) {
    const byoc_json *member = byoc_json_member(object, key);
    return member && member->text ? member->text : "";
}

int64_t byoc_graph_size(const byoc_graph *graph, const byoc_json *size, const int64_t *dims) {
    if (size->kind == BYOC_JSON_NUMBER) return size->integer;
    Evaluator evaluator = {size->text ? size->text : text_of(size, "text"), graph->sizes, dims};
    return sum(&evaluator, "");
}

/* The graph. Each function here returns false or null once it has set the module's error. */

typedef struct {
    byoc_arena **arena;
    byoc_module *module;
    const byoc_json *sizes;
} Reader;

static bool refuse(Reader *reader, const char *why, const char *name) {
    snprintf(reader->module->error, sizeof reader->module->error, "a JSON graph %s%s", why, name);
    return false;
}

static void *allocate(Reader *reader, int32_t count, size_t size) {
    void *memory = byoc_arena_allocate(reader->arena, (size_t)count * size);
    if (!memory) refuse(reader, "does not fit in memory", "");
    return memory;
}

static int32_t count_of(const byoc_json *list) { return list ? list->count : 0; }

static bool read_dtype(Reader *reader, const char *text, byoc_dtype *dtype) {
    static const char *const kinds[] = {"int", "uint", "float"}; /* in the order of their codes */
    *dtype = (byoc_dtype){BYOC_BOOL, 8, 1};
    for (uint8_t code = 0; code < sizeof kinds / sizeof *kinds; code++) {
        if (strncmp(text, kinds[code], strlen(kinds[code])) == 0) {
            *dtype = (byoc_dtype){code, (uint8_t)atoi(text + strlen(kinds[code])), 1};
            return true;
        }
    }
    return strcmp(text, "bool") == 0 || refuse(reader, "has the unknown element type ", text);
}

/* Appends a value to the graph. */
static bool read_value(Reader *reader, const byoc_json *json, byoc_graph *graph, const char *name) {
    byoc_value *value = &graph->values[graph->value_count++];
    byoc_tensor *tensor = &value->tensor;
    value->name = name;
    value->shape = byoc_json_member(json, "shape");
    tensor->device.device_type = BYOC_CPU;
    if (!(tensor->shape = allocate(reader, count_of(value->shape), sizeof(int64_t)))) return false;
    EACH(size, value->shape) tensor->shape[tensor->ndim++] = size->text ? -1 : size->integer;
    return read_dtype(reader, text_of(json, "dtype"), &tensor->dtype);
}

static bool bind_constant(Reader *reader, byoc_value *value) {
    for (int32_t i = 0; i < reader->module->constant_count; i++) {
        if (strcmp(reader->module->constants[i].name, value->name) == 0) {
            value->tensor = reader->module->constants[i].tensor;
            return true;
        }
    }
    return refuse(reader, "needs the missing constant ", value->name);
}

/* Reads the numbers of values that the graph has defined so far. */
static int32_t *read_numbers(Reader *reader, const byoc_json *list, const byoc_graph *graph) {
    int32_t *numbers = allocate(reader, count_of(list), sizeof *numbers), *to = numbers;
    if (!numbers) return NULL;
    EACH(number, list) {
        if (number->kind == BYOC_JSON_NULL && strcmp(list->key, "inputs") == 0) {
            *to++ = -1;
        } else if (0 <= number->integer && number->integer < graph->value_count) {
            *to++ = (int32_t)number->integer;
        } else {
            refuse(reader, "reads a value before it is defined", "");
            return NULL;
        }
    }
    return numbers;
}

/* Turns each number that JSON lacks, and that is therefore spelt as an object, into a number. */
static void read_spelled_numbers(const byoc_json *list) {
    EACH(each, list) {
        const char *kind = text_of(each, "kind"), *text = text_of(each, "text");
        if (strcmp(kind, "float") == 0 || strcmp(kind, "int") == 0) {
            each->kind = BYOC_JSON_NUMBER;
            each->number = strtod(text, NULL);
            each->integer = (int64_t)strtoull(text, NULL, 10);
        } else if (each->kind == BYOC_JSON_ARRAY) {
            read_spelled_numbers(each);
        }
    }
}

static byoc_graph *read_graph(Reader *reader, const byoc_json *json);

/* Appends a kernel's node to the graph, and its outputs. */
static bool read_node(Reader *reader, const byoc_json *json, byoc_graph *graph) {
    const byoc_json *inputs = byoc_json_member(json, "inputs");
    const byoc_json *outputs = byoc_json_member(json, "outputs");
    const byoc_json *body = byoc_json_member(json, "body");
    byoc_node *node = &graph->nodes[graph->node_count++];
    *node = (byoc_node){
        .name = text_of(json, "name"),
        .input_count = count_of(inputs),
        .output_count = count_of(outputs),
        .inputs = read_numbers(reader, inputs, graph),
        .first_output = graph->value_count,
        .attributes = byoc_json_member(json, "attributes"),
    };
    read_spelled_numbers(node->attributes);
    if (!node->inputs || (body && !(node->body = read_graph(reader, body)))) return false;
    EACH(output, outputs) {
        if (!read_value(reader, output, graph, NULL)) return false;
    }
    return true;
}

static bool read_entry(Reader *reader, const byoc_json *json, byoc_graph *graph) {
    const char *kind = text_of(json, "kind");
    if (strcmp(kind, "kernel") == 0) return read_node(reader, json, graph);
    const int32_t number = graph->value_count;
    if (!read_value(reader, json, graph, text_of(json, "name"))) return false;
    if (strcmp(kind, "const") == 0) return bind_constant(reader, &graph->values[number]);
    graph->inputs[graph->input_count++] = number;
    return strcmp(kind, "input") == 0 || refuse(reader, "has a node of the unknown kind ", kind);
}

static byoc_graph *read_graph(Reader *reader, const byoc_json *json) {
    const byoc_json *entries = byoc_json_member(json, "nodes");
    const byoc_json *results = byoc_json_member(json, "results");
    int32_t most_values = count_of(entries);
    EACH(entry, entries) most_values += count_of(byoc_json_member(entry, "outputs"));
    byoc_graph *graph = allocate(reader, 1, sizeof *graph);
    if (!graph) return NULL;
    graph->sizes = reader->sizes;
    graph->values = allocate(reader, most_values, sizeof *graph->values);
    graph->nodes = allocate(reader, count_of(entries), sizeof *graph->nodes);
    graph->inputs = allocate(reader, count_of(entries), sizeof *graph->inputs);
    if (!graph->values || !graph->nodes || !graph->inputs) return NULL;
    EACH(entry, entries) {
        if (!read_entry(reader, entry, graph)) return NULL;
    }
    graph->result_count = count_of(results);
    graph->results = read_numbers(reader, results, graph);
    return graph->results ? graph : NULL;
}

const byoc_graph *byoc_graph_read(byoc_arena **arena, byoc_module *module) {
    const byoc_json *region = byoc_json_parse(arena, module->data, (size_t)module->nbytes);
    const byoc_json *version = byoc_json_member(region, "version");
    const byoc_json *graph = byoc_json_member(region, "graph");
    Reader reader = {arena, module, byoc_json_member(region, "sizes")};
    if (version && version->integer != GRAPH_VERSION) {
        refuse(&reader, "has a format version that this runtime does not read", "");
    } else if (!version || !graph) {
        refuse(&reader, "is malformed, or does not fit in memory", "");
    } else {
        return read_graph(&reader, graph);
    }
    return NULL;
}

const byoc_node *byoc_part(const byoc_node *node, const char *op) {
    const byoc_node *parts = node->body ? node->body->nodes : node;
    for (int32_t i = 0; i < (node->body ? node->body->node_count : 1); i++) {
        if (strcmp(parts[i].name, op) == 0) return &parts[i];
    }
    return NULL;
}
