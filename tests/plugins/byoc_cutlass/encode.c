/* Runs an encoder on 2 x 13 ids, with tensors on the host and then on the GPU, and prints each
 * result or error as a line. */
#include <stdio.h>

#include "net.h"

int cuDevicePrimaryCtxRetain(void **context, int gpu);
int cuCtxPushCurrent_v2(void *context);
int cuMemAlloc_v2(void **address, uint64_t nbytes);
int cuMemcpyAsync(void *target, const void *source, uint64_t nbytes, void *stream);
int cuStreamSynchronize(void *stream);

enum { BATCH = 2, LENGTH = 13, WIDTH = 24 };
static int64_t ids[BATCH * LENGTH];
static float result[BATCH * LENGTH * WIDTH];

static void run(byoc_model *model, byoc_tensor input, byoc_tensor output) {
    if (net_run(model, &input, &output, NULL)) {
        puts(net_error());
        return;
    }
    if (output.data != result) {
        cuMemcpyAsync(result, output.data, sizeof result, NULL);
        cuStreamSynchronize(NULL);
    }
    for (int i = 0; i < BATCH * LENGTH * WIDTH; i++) printf("%.9g ", (double)result[i]);
    puts("");
}

int main(int argc, char **argv) {
    byoc_model *model;
    if (argc != 2 || net_open(argv[1], 1, &model)) return fputs(net_error(), stderr), 1;
    int64_t shape[] = {BATCH, LENGTH, WIDTH}, strides[] = {1, BATCH};
    byoc_tensor input = {ids, {BYOC_CPU, 0}, 2, {BYOC_INT, 64, 1}, shape, NULL, 0};
    byoc_tensor output = {result, {BYOC_CPU, 0}, 3, {BYOC_FLOAT, 32, 1}, shape, NULL, 0};
    for (int turn = 0; turn < 4; turn++) {
        for (int i = 0; i < BATCH * LENGTH; i++) ids[i] = turn == 2 ? 50 : i + turn;
        run(model, input, output);
    }

    void *context;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxPushCurrent_v2(context);
    cuMemAlloc_v2(&input.data, sizeof ids);
    cuMemAlloc_v2(&output.data, sizeof result);
    input.device.device_type = output.device.device_type = BYOC_CUDA;
    for (int i = 0; i < BATCH * LENGTH; i++) ids[i] = i + 4;
    cuMemcpyAsync(input.data, ids, sizeof ids, NULL);
    run(model, input, output);
    output.device.device_id = 1;
    run(model, input, output);
    input.strides = strides;
    run(model, input, output);
    net_close(model);
    return 0;
}
