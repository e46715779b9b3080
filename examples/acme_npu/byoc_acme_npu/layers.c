/* What the NPU computes. Each layer first turns the NPU's addresses into the simulation's. */
#include <stddef.h>

#include "acme.h"

#define ADD_HEADROOM (1 << 20)

static int64_t clamp(int64_t x, int64_t low, int64_t high) {
    return x < low ? low : x > high ? high : x;
}

/* Rounds twice, as TensorFlow Lite does: the product's halves up, and then the shift's from 0. */
static int64_t rescaled(int64_t x, acme_factor factor) {
    const int left = factor.shift > 0 ? factor.shift : 0, right = left - factor.shift;
    const int64_t word = clamp(x * (INT64_C(1) << left), INT32_MIN, INT32_MAX);
    const int64_t high = (word * factor.multiplier + (1 << 30)) >> 31;
    const int64_t half = (INT64_C(1) << right) / 2;
    return high < 0 ? -((half - high) >> right) : (high + half) >> right;
}

static int8_t quantised(int64_t sum, acme_factor factor, acme_levels y) {
    return (int8_t)clamp(rescaled(sum, factor) + y.zero, y.low, y.high);
}

/* One filter on the channels of its group, at one position. Padding adds nothing. */
static int32_t window(const acme_conv_layer *l, const int8_t *x, const int8_t *w, int row,
    int column) {
    const acme_axis r = l->rows, c = l->columns;
    const int depth = l->channels / l->groups;
    int32_t sum = 0;
    for (int i = 0; i < r.taps; i++) {
        for (int j = 0; j < c.taps; j++, w += depth) {
            const int p = row * r.stride + i * r.dilation - r.pad;
            const int q = column * c.stride + j * c.dilation - c.pad;
            if (p < 0 || p >= r.size || q < 0 || q >= c.size) continue;
            const int8_t *pixel = x + (p * c.size + q) * l->channels;
            for (int k = 0; k < depth; k++) sum += (pixel[k] - l->x_zero) * w[k];
        }
    }
    return sum;
}

int32_t acme_conv(void *npu, const acme_conv_layer *l, int8_t *y, const int8_t *x, const int8_t *w,
    const int32_t *factors, const int32_t *bias) {
    const int64_t filters = l->filters, depth = l->channels / l->groups;
    const int64_t image = l->rows.size * l->columns.size * l->channels;
    const int64_t filter = l->rows.taps * l->columns.taps * depth;
    const int positions = l->rows.positions * l->columns.positions;
    int32_t status = acme_enqueue(npu);
    y = acme_operand(npu, y, l->batch * positions * filters, &status);
    x = acme_operand(npu, x, l->batch * image, &status);
    w = acme_operand(npu, w, filters * filter, &status);
    factors = acme_operand(npu, factors, filters * 8, &status);
    if (bias != NULL) bias = acme_operand(npu, bias, filters * 4, &status);
    if (status != ACME_OK) return status;

    for (int64_t n = 0; n < l->batch; n++) {
        for (int at = 0; at < positions; at++) {
            const int row = at / l->columns.positions, column = at % l->columns.positions;
            for (int64_t f = 0; f < filters; f++) {
                const int8_t *group = x + n * image + f / (filters / l->groups) * depth;
                const int64_t sum = window(l, group, w + f * filter, row, column);
                const acme_factor factor = {factors[2 * f], factors[2 * f + 1]};
                *y++ = quantised(sum + (bias ? bias[f] : 0), factor, l->y);
            }
        }
    }
    return ACME_OK;
}

int32_t acme_add(void *npu, const acme_add_layer *l, int8_t *y, const int8_t *a, const int8_t *b) {
    int32_t status = acme_enqueue(npu);
    y = acme_operand(npu, y, l->count, &status);
    a = acme_operand(npu, a, l->count, &status);
    b = acme_operand(npu, b, l->count, &status);
    if (status != ACME_OK) return status;

    for (int64_t i = 0; i < l->count; i++) {
        const int64_t sum = rescaled((a[i] - l->a_zero) * ADD_HEADROOM, l->a_factor)
            + rescaled((b[i] - l->b_zero) * ADD_HEADROOM, l->b_factor);
        y[i] = quantised(sum, l->y_factor, l->y);
    }
    return ACME_OK;
}
