/* Uses the library of test_callers.py's model in every way that its header allows, and in some that
 * it does not. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>

#include "checks.h"

enum { ROWS = 96, COLUMNS = 64, OUTPUTS = 3, CALLERS = 3 };

static float x[ROWS][COLUMNS];
static int64_t indices[] = {2, 0}, x_shape[] = {ROWS, COLUMNS}, indices_shape[] = {2};
static byoc_tensor inputs[2], expected[OUTPUTS];
static byoc_model *model;

static int run_and_compare(byoc_model *on, const byoc_tensor *given) {
    byoc_tensor outputs[OUTPUTS] = {{0}};
    const int status = net_run(on, given, outputs, NULL);
    for (int i = 0; i < OUTPUTS; i++) {
        const size_t nbytes = (size_t)byoc_bytes(&expected[i]);
        CHECK(status ? !outputs[i].data : !memcmp(outputs[i].data, expected[i].data, nbytes));
    }
    net_release(on, outputs);
    CHECK(!outputs[0].data && !outputs[0].shape && !outputs[0].ndim);
    return status;
}

static void take_any_layout(void) {
    static float transposed[COLUMNS][ROWS];
    static char unaligned[sizeof x + 1];
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < COLUMNS; i++) transposed[i][row] = x[row][i];
    }
    memcpy(unaligned + 1, x, sizeof x);
    byoc_tensor given[] = {inputs[0], tensor((int64_t[]){0, 2}, INT64, 1, indices_shape)};
    given[1].strides = (int64_t[]){-1};
    given[1].byte_offset = sizeof(int64_t);
    given[0].strides = (int64_t[]){COLUMNS, 1};
    CHECK(run_and_compare(model, given) == 0);
    given[0].data = transposed;
    given[0].strides = (int64_t[]){1, ROWS};
    CHECK(run_and_compare(model, given) == 0);
    given[0] = tensor(unaligned + 1, FLOAT32, 2, x_shape);
    CHECK(run_and_compare(model, given) == 0);
}

static void write_into_own_memory(void) {
    static float y[ROWS][COLUMNS];
    byoc_tensor outputs[OUTPUTS] = {tensor(y, FLOAT32, 2, x_shape)};
    CHECK(net_run(model, inputs, outputs, NULL) == 0 && !memcmp(y, expected[0].data, sizeof y));
    net_release(model, outputs);
    CHECK(outputs[0].data == y && !outputs[1].data);

    outputs[0].shape = (int64_t[]){ROWS - 1, COLUMNS};
    REFUSES(net_run(model, inputs, outputs, NULL), BYOC_INPUT_ERROR,
        "the output 'y' must be float32[96, 64], but is float32[95, 64]");
    outputs[0].strides = (int64_t[]){1, ROWS};
    REFUSES(net_run(model, inputs, outputs, NULL), BYOC_INPUT_ERROR, "'y' must be dense");
    outputs[0] = inputs[0];
    REFUSES(net_run(model, inputs, outputs, NULL), BYOC_INPUT_ERROR, "'y' overlaps the input 'x'");
    byoc_tensor reversed[] = {tensor(y[ROWS - 1], FLOAT32, 2, x_shape), inputs[1]};
    reversed[0].strides = (int64_t[]){-COLUMNS, 1};
    outputs[0] = tensor(y, FLOAT32, 2, x_shape);
    REFUSES(net_run(model, reversed, outputs, NULL), BYOC_INPUT_ERROR, "overlaps the input 'x'");
    outputs[1] = tensor(y[ROWS - 2], FLOAT32, 2, expected[1].shape);
    REFUSES(net_run(model, inputs, outputs, NULL), BYOC_INPUT_ERROR, "overlaps the output 'y'");
}

static void pass_bad_inputs(void) {
    byoc_tensor given[] = {inputs[0], tensor((int64_t[]){0, ROWS}, INT64, 1, indices_shape)};
    REFUSES(run_and_compare(model, given), BYOC_RUN_ERROR, "Gather 'pick': ");
    given[0].device.device_type = 2;
    REFUSES(run_and_compare(model, given), BYOC_INPUT_ERROR, "'x' must be on the CPU");
    given[0] = tensor(NULL, FLOAT32, 2, x_shape);
    REFUSES(run_and_compare(model, given), BYOC_INPUT_ERROR, "the input 'x' has no data");
    given[0] = tensor(x, FLOAT32, 2, NULL);
    REFUSES(run_and_compare(model, given), BYOC_INPUT_ERROR, "its shape is null");
    given[0].shape = (int64_t[]){-1, COLUMNS};
    REFUSES(run_and_compare(model, given), BYOC_INPUT_ERROR, "but is float32[-1, 64]");
    given[0].shape = (int64_t[]){INT64_MAX, COLUMNS};
    REFUSES(run_and_compare(model, given), BYOC_INPUT_ERROR, "and the limit is");
    REFUSES(run_and_compare(model, NULL), BYOC_OPTION_ERROR, "inputs is null");
    REFUSES(net_run(NULL, inputs, expected, NULL), BYOC_OPTION_ERROR, "model is null");
    CHECK(run_and_compare(model, inputs) == 0);
}

static void *run_often(void *unused) {
    for (int i = 0; i < 5; i++) CHECK(run_and_compare(model, inputs) == 0 && !*net_error());
    return unused;
}

static void overlap_runs(void) {
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) CHECK(!pthread_create(&callers[i], NULL, run_often, NULL));
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
}

/* Fails the first allocation of an open and a run, then the second, until none is left to fail. */
static long fail_each_allocation(const char *weights) {
    for (long position = 0;; position++) {
        byoc_model *other = NULL;
        allocations_left = position;
        int status = net_open(weights, 1, &other);
        if (status == 0) status = run_and_compare(other, inputs);
        const int has_failed = allocations_left < 0;
        allocations_left = -1;
        CHECK(has_failed == (status != 0));
        CHECK(!status || strstr(net_error(), "allocate") || strstr(net_error(), "memory")
            || strstr(net_error(), "cannot prepare"));
        if (other) CHECK(run_and_compare(other, inputs) == 0);
        net_close(other);
        if (!has_failed) return position;
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    for (int i = 0; i < ROWS * COLUMNS; i++) x[i / COLUMNS][i % COLUMNS] = (float)(i % 7 - 3) / 4;
    inputs[0] = tensor(x, FLOAT32, 2, x_shape);
    inputs[1] = tensor(indices, INT64, 1, indices_shape);
    REFUSES(net_open(argv[1], -1, &model), BYOC_OPTION_ERROR, "threads must be from 0 to");
    CHECK(net_open(argv[1], 3, &model) == 0 && net_run(model, inputs, expected, NULL) == 0);
    take_any_layout();
    write_into_own_memory();
    pass_bad_inputs();
    overlap_runs();
    CHECK(fail_each_allocation(argv[1]) > OUTPUTS);
    for (int i = 0; i < OUTPUTS; i++) {
        const float *values = expected[i].data;
        printf("%.7g\n", values[byoc_elements(&expected[i]) - 1]);
    }
    net_close(model); /* which frees `expected` */
    return 0;
}
