/* Recursive descent over a copy of the text, in which strings are unescaped in place. */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "byoc_json.h"

#include <locale.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 64 };

struct byoc_arena {
    byoc_arena *earlier;
    long double memory[]; /* The type with the strictest alignment. */
};

void *byoc_arena_allocate(byoc_arena **arena, size_t nbytes) {
    byoc_arena *block = calloc(1, sizeof *block + nbytes);
    if (!block) return NULL;
    block->earlier = *arena;
    *arena = block;
    return block->memory;
}

void byoc_arena_free(byoc_arena *arena) {
    while (arena) {
        byoc_arena *earlier = arena->earlier;
        free(arena);
        arena = earlier;
    }
}

typedef struct {
    byoc_arena **arena;
    char *at;
} Parser;

static void skip_space(Parser *parser) { parser->at += strspn(parser->at, " \t\r\n"); }

static bool takes(Parser *parser, const char *token) {
    skip_space(parser);
    if (strncmp(parser->at, token, strlen(token)) != 0) return false;
    parser->at += strlen(token);
    return true;
}

/* Reads the four digits of a \u escape. Returns -1 if they are not there. */
static long code_unit(Parser *parser) {
    char digits[5] = "";
    if (strspn(parser->at, "0123456789abcdefABCDEF") < 4) return -1;
    memcpy(digits, parser->at, 4);
    parser->at += 4;
    return strtol(digits, NULL, 16);
}

/* Reads a \u escape, or a surrogate pair of them, and writes it as UTF-8. Returns where it ends. */
static char *unicode_escape(Parser *parser, char *to) {
    long point = code_unit(parser);
    if ((point & ~0x3FF) == 0xD800) {
        const long low = takes(parser, "\\u") ? code_unit(parser) : -1;
        point = (low & ~0x3FF) == 0xDC00 ? 0x10000 + ((point & 0x3FF) << 10) + (low & 0x3FF) : -1;
    }
    if (point < 0) return NULL;
    int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *to++ = (char)(tail ? (0x780 >> tail & 0xF0) | point >> 6 * tail : point);
    while (tail--) *to++ = (char)(0x80 | (point >> 6 * tail & 0x3F));
    return to;
}

/* Reads a string, from after its opening quote. */
static const char *string(Parser *parser) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    char *const start = parser->at;
    for (char *to = start; to && *parser->at;) {
        const char c = *parser->at++;
        if (c == '"') {
            *to = '\0';
            return start;
        }
        if (c != '\\') {
            *to++ = c;
            continue;
        }
        const char escape = *parser->at++, *letter = memchr(letters, escape, sizeof letters - 1);
        if (letter) *to++ = meanings[letter - letters];
        else to = escape == 'u' ? unicode_escape(parser, to) : NULL;
    }
    return NULL;
}

static bool number(Parser *parser, byoc_json *json) {
    const char *start = parser->at;
    json->number = strtod(start, &parser->at);
    json->integer = -0x1p63 <= json->number && json->number < 0x1p63 ? (int64_t)json->number : 0;
    return parser->at != start;
}

static byoc_json *value(Parser *parser, int depth);

/* Reads an array or an object, from after its opening bracket. */
static bool items(Parser *parser, byoc_json *json, const char *closer, int depth) {
    if (takes(parser, closer)) return true;
    byoc_json **link = &json->first;
    do {
        const char *key = NULL;
        if (json->kind == BYOC_JSON_OBJECT) {
            key = takes(parser, "\"") ? string(parser) : NULL;
            if (!key || !takes(parser, ":")) return false;
        }
        if (!(*link = value(parser, depth + 1))) return false;
        (*link)->key = key;
        link = &(*link)->next;
        json->count++;
    } while (takes(parser, ","));
    return takes(parser, closer);
}

static byoc_json *value(Parser *parser, int depth) {
    byoc_json *json = depth < MAX_DEPTH ? byoc_arena_allocate(parser->arena, sizeof *json) : NULL;
    if (!json) return NULL;
    bool is_whole = true;
    if (takes(parser, "{")) {
        json->kind = BYOC_JSON_OBJECT;
        is_whole = items(parser, json, "}", depth);
    } else if (takes(parser, "[")) {
        json->kind = BYOC_JSON_ARRAY;
        is_whole = items(parser, json, "]", depth);
    } else if (takes(parser, "\"")) {
        json->kind = BYOC_JSON_STRING;
        is_whole = (json->text = string(parser)) != NULL;
    } else if (takes(parser, "true")) {
        *json = (byoc_json){.kind = BYOC_JSON_BOOL, .number = 1, .integer = 1};
    } else if (takes(parser, "false")) {
        json->kind = BYOC_JSON_BOOL;
    } else if (!takes(parser, "null")) {
        json->kind = BYOC_JSON_NUMBER;
        is_whole = number(parser, json);
    }
    return is_whole ? json : NULL;
}

byoc_json *byoc_json_parse(byoc_arena **arena, const char *text, size_t nbytes) {
    char *copy = byoc_arena_allocate(arena, nbytes + 1);
    /* In the program's own locale, strtod may want a decimal comma. */
    const locale_t plain = copy ? newlocale(LC_ALL_MASK, "C", (locale_t)0) : (locale_t)0;
    if (!plain) return NULL;
    const locale_t before = uselocale(plain);
    Parser parser = {arena, memcpy(copy, text, nbytes)};
    byoc_json *json = value(&parser, 0);
    freelocale(uselocale(before));
    if (json) skip_space(&parser);
    return parser.at == copy + nbytes ? json : NULL;
}

const byoc_json *byoc_json_member(const byoc_json *object, const char *key) {
    const byoc_json *member = object && object->kind == BYOC_JSON_OBJECT ? object->first : NULL;
    while (member && strcmp(member->key, key) != 0) member = member->next;
    return member;
}

const byoc_json *byoc_json_item(const byoc_json *array, int32_t position) {
    const byoc_json *item = array ? array->first : NULL;
    while (item && position-- != 0) item = item->next;
    return item;
}
