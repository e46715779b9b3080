/* Steps test_state.py's model. In each call the first allocation fails, then the second, ... */
#include "checks.h"

#define EVENTUALLY(call) \
    for (long position = 0; allocations_left = position, (call) != 0; position++) { \
        CHECK(allocations_left < 0 && strstr(net_error(), "cannot allocate")); \
    } \
    allocations_left = -1

int main(int argc, char **argv) {
    float ones[] = {1, 1, 1, 1, 1, 1, 1, 1}, total[4];
    const byoc_tensor inputs[] = {
        tensor(ones, FLOAT32, 3, (int64_t[]){2, 1, 4}),
        tensor(&(int64_t){0}, INT64, 1, &(int64_t){1})};
    byoc_model *model;
    byoc_state *state, *copy;
    CHECK(argc == 2 && net_open(argv[1], 2, &model) == 0);
    EVENTUALLY(net_state_new(model, NULL, &state));
    for (int step = 0; step < 20; step++) {
        byoc_tensor output = {0};
        EVENTUALLY(net_run(model, inputs, &output, state));
        net_release(model, &output);
    }
    EVENTUALLY(net_state_copy(state, &copy));
    EVENTUALLY(net_state_reset(state));
    net_state_free(state);
    byoc_tensor read = tensor(total, FLOAT32, 1, &(int64_t){4});
    CHECK(net_state_read(copy, 1, &read) == 0);
    REFUSES(net_state_read(copy, 2, &read), BYOC_OPTION_ERROR, "no state at position 2");
    printf("%d rows, total %g\n", (int)net_state_shape(copy, 0)[1], total[0]);
    net_close(model); /* which frees the copy */
    return 0;
}
