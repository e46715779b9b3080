/* Each thread's last failure, and the wording of those that the compiled Program reports. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

static _Thread_local char message[2048];

const char *model_error(void) { return message; }

static void append(const char *format, va_list arguments) {
    const size_t length = strlen(message);
    vsnprintf(message + length, sizeof message - length, format, arguments);
}

int fail(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    message[0] = '\0';
    append(format, arguments);
    va_end(arguments);
    return status;
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(format, arguments);
    va_end(arguments);
}

void say_type(const byoc_tensor *tensor) {
    static const char *const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
    const byoc_dtype dtype = tensor->dtype;
    if (dtype.code < BYOC_BOOL) say("%s%d", kinds[dtype.code], dtype.bits);
    else if (dtype.code == BYOC_BOOL && dtype.bits == 8) say("bool");
    else say("(code %d, %d bits)", dtype.code, dtype.bits);
    if (dtype.lanes != 1) say("x%d", dtype.lanes);
    say("[");
    for (int32_t axis = 0; axis < tensor->ndim; axis++) {
        say("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    }
    say("]");
}

int fail_to_allocate(int64_t nbytes) {
    return fail(BYOC_RUN_ERROR, "cannot allocate %" PRId64 " bytes", nbytes);
}

static const char *line_of(const byoc_model *model, Span strings, int64_t line) {
    const char *text = model->weights + strings.offset;
    while (line-- > 0) text += strlen(text) + 1;
    return text;
}

/* A failure's line is its status as a digit, and then text with slots' numbers between marks. */
int explain_check(const byoc_model *model, const int64_t *frame) {
    const char *text = line_of(model, description.failures, frame[SLOT_FAILURE] - 1);
    const int status = fail(*text++ - '0', "%s", "");
    for (const char *mark; (mark = strchr(text, SLOT_MARK));) {
        char *end;
        say("%.*s%" PRId64, (int)(mark - text), text, frame[strtol(mark + 1, &end, 10)]);
        text = end + 1;
    }
    say("%s", text);
    return status;
}

/* A site's line has the first line of its kernel's messages, their count, and its ONNX nodes. */
int explain_kernel(const byoc_model *model, const int64_t *frame) {
    char *nodes;
    const long first = strtol(line_of(model, description.sites, frame[SLOT_SITE]), &nodes, 10);
    const long count = strtol(nodes, &nodes, 10);
    const int64_t status = frame[SLOT_STATUS];
    fail(BYOC_RUN_ERROR, "%s: ", nodes + 1);
    if (status < 1 || status > count) say("status %" PRId64, status);
    else say("%s", line_of(model, description.messages, first + status - 1));
    return BYOC_RUN_ERROR;
}
