/* A small JSON parser, and the arena that its trees live in. */
#ifndef BYOC_JSON_H
#define BYOC_JSON_H

#include <stddef.h>
#include <stdint.h>

/* Allocations that are freed together. An empty arena is a null pointer. */
typedef struct byoc_arena byoc_arena;

/* Allocates zeroed memory, or returns null. */
void *byoc_arena_allocate(byoc_arena **arena, size_t nbytes);
void byoc_arena_free(byoc_arena *arena);

typedef enum {
    BYOC_JSON_NULL,
    BYOC_JSON_BOOL,
    BYOC_JSON_NUMBER,
    BYOC_JSON_STRING,
    BYOC_JSON_ARRAY,
    BYOC_JSON_OBJECT
} byoc_json_kind;

typedef struct byoc_json byoc_json;
struct byoc_json {
    byoc_json_kind kind;
    const char *key;         /* Its name, in an object. */
    const char *text;        /* Of a string, in UTF-8. */
    double number;           /* Of a number or a bool. */
    int64_t integer;         /* The same without its fraction. */
    int32_t count;           /* Of an array or an object, */
    byoc_json *first, *next; /* whose items form a list. */
};

/* Parses a text. Returns null if it is malformed, or if memory runs out. */
byoc_json *byoc_json_parse(byoc_arena **arena, const char *text, size_t nbytes);

/* These return null if there is no such member or item, or if their argument is null. */
const byoc_json *byoc_json_member(const byoc_json *object, const char *key);
const byoc_json *byoc_json_item(const byoc_json *array, int32_t position);

#endif
