/* Generates token ids with a language model that was exported as a library.
 *
 *     byoc export-lib model.onnx --state 'past_key_values.*=present.*' --name net -o net
 *     cc examples/generate.c -Inet net/libnet.a -pthread -lm -o generate
 *     ./generate net/net.weights COUNT ID...
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

enum { MOST_INPUTS = 3, MOST_TOKENS = 8192 };

static int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], positions[MOST_TOKENS];

static void die(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

/* Runs the model on the ids from `seen` up to `end`, and returns the likeliest next one. */
static int64_t next_token(byoc_model *model, byoc_state *state, int64_t seen, int64_t end) {
    const byoc_signature *signature = net_signature();
    int64_t of_new[] = {1, end - seen}, of_all[] = {1, end};
    byoc_tensor inputs[MOST_INPUTS], logits = {0};
    for (int i = 0; i < signature->input_count; i++) {
        const char *name = signature->inputs[i].name;
        byoc_tensor input = {.device = {BYOC_CPU, 0}, .ndim = 2, .dtype = {BYOC_INT, 64, 1}};
        int is_mask = strcmp(name, "attention_mask") == 0;
        input.data = is_mask ? mask : (strcmp(name, "input_ids") == 0 ? ids : positions) + seen;
        input.shape = is_mask ? of_all : of_new;
        inputs[i] = input;
    }
    if (net_run(model, inputs, &logits, state)) die(net_error());
    if (logits.ndim != 3 || logits.dtype.bits != 32) die("the logits must be float32, of rank 3");

    int64_t words = logits.shape[2], best = 0;
    const float *last = (const float *)logits.data + (logits.shape[1] - 1) * words;
    for (int64_t word = 1; word < words; word++) {
        if (last[word] > last[best]) best = word;
    }
    net_release(model, &logits);
    return best;
}

int main(int argc, char **argv) {
    if (argc < 4) die("usage: generate WEIGHTS COUNT ID...");
    int64_t end = argc - 3, count = atoll(argv[2]);
    if (count < 0 || count > MOST_TOKENS - end) die("that is too many tokens");
    if (net_signature()->input_count > MOST_INPUTS || net_signature()->output_count != 1) {
        die("the model must be exported with its cache as state");
    }
    for (int64_t i = 0; i < end + count; i++) {
        ids[i] = i < end ? atoll(argv[3 + i]) : 0;
        mask[i] = 1;
        positions[i] = i;
    }

    byoc_model *model;
    byoc_state *state;
    if (net_open(argv[1], 0, &model) || net_state_new(model, NULL, &state)) die(net_error());
    for (int64_t seen = 0; count > 0; count--, seen = end++) {
        ids[end] = next_token(model, state, seen, end);
        printf("%lld\n", (long long)ids[end]);
        fflush(stdout);
    }
    net_close(model);
    return 0;
}
