// Instructions that the threads of a warp execute together. The first operand of a shuffle or of
// a warp's barrier is the mask of its members.
#pragma once

#include "arithmetic.h"
#include "memory.h"

enum Shuffle { FROM_BELOW, FROM_ABOVE, BUTTERFLY, FROM_LANE };

// Operands: members, the result, whether the source is in range, the value, the lane, the segments.
template <Shuffle mode>
void shuffle(Warp& warp, const Instruction& in) {
    Register values = warp.operand(in, 3);
    EACH_LANE(bit, warp.active) {
        int lane = bit, b = warp.operand(in, 4).low[lane] & 31, c = warp.operand(in, 5).low[lane];
        int segment = c >> 8 & 31, first = lane & segment, limit = first | (c & 31 & ~segment);
        int source = mode == FROM_BELOW   ? lane - b
                     : mode == FROM_ABOVE ? lane + b
                     : mode == BUTTERFLY  ? lane ^ b
                                          : first | (b & ~segment);
        bool is_in_range = mode == FROM_BELOW ? source >= limit : source <= limit;
        if (!is_in_range) source = lane;
        bool is_defined = (warp.active & warp.operand(in, 0).low[lane]) >> source & 1;
        warp.operand(in, 1).low[lane] = is_defined ? values.low[source] : ~0u;
        warp.operand(in, 2).low[lane] = is_in_range;
    }
}

inline void warp_barrier(Warp& warp, const Instruction&) { warp.last_barrier = ++warp.block.clock; }

// Operands: the address of a row, then a result for each of `count` matrices of 8x8 halves.
template <bool is_transposed>
void load_matrices(Warp& warp, const Instruction& in) {
    u16 rows[WARP][8];
    for (int lane = 0; lane < 8 * in.count; ++lane) {
        u64 address = address_in(in.space, warp.operand(in, 0), lane, in.offset);
        memcpy(rows[lane], read(warp, lane, address, sizeof rows[lane]), sizeof rows[lane]);
    }
    for (int matrix = 0; matrix < in.count; ++matrix) {
        auto at = [&](int i, int j) -> u32 {
            return is_transposed ? rows[8 * matrix + j][i] : rows[8 * matrix + i][j];
        };
        EVERY_LANE(lane) {
            int i = lane / 4, j = lane % 4 * 2;
            warp.operand(in, 1 + matrix).low[lane] = at(i, j) | at(i, j + 1) << 16;
        }
    }
}

// D = A B + C, for 16xK and Kx8, with sums in float32. A register of A or B holds PACKED elements:
// two float16 or bfloat16, or one tf32, whose last 13 bits the hardware ignores.
template <int K, int PACKED, bool is_bfloat16 = false>
void multiply_matrices(Warp& warp, const Instruction& in) {
    constexpr int STEP = 4 * PACKED, A = 4, B = A + 2 * K / STEP, C = B + K / STEP;
    auto element = [&](int operand, int lane, int i) {
        u32 bits = warp.operand(in, operand).low[lane];
        if (is_bfloat16) return bit_cast<f32>(bits >> 16 * i << 16);
        return PACKED == 2 ? from_half(bits >> 16 * i) : bit_cast<f32>(bits & ~0x1FFFu);
    };
    f32 a[16][K], b[K][8], sums[16][8];
    EVERY_LANE(lane) {
        int group = lane / 4, member = lane % 4;
        for (int step = 0; step < K / STEP; ++step) {
            for (int i = 0; i < PACKED; ++i) {
                int k = STEP * step + PACKED * member + i;
                a[group][k] = element(A + 2 * step, lane, i);
                a[group + 8][k] = element(A + 2 * step + 1, lane, i);
                b[k][group] = element(B + step, lane, i);
            }
        }
        for (int i = 0; i < 4; ++i)
            sums[group + i / 2 * 8][2 * member + i % 2] = get<f32>(warp.operand(in, C + i), lane);
    }
    for (int k = 0; k < K; ++k)
        for (int m = 0; m < 16; ++m)
            for (int n = 0; n < 8; ++n) sums[m][n] += a[m][k] * b[k][n];
    for (int i = 0; i < 4; ++i)
        EVERY_LANE(lane) set(warp.operand(in, i), lane, sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
}

inline void define_collectives() {
    define("shfl", ".up", shuffle<FROM_BELOW>);
    define("shfl", ".down", shuffle<FROM_ABOVE>);
    define("shfl", ".bfly", shuffle<BUTTERFLY>);
    define("shfl", ".idx", shuffle<FROM_LANE>);
    define("bar.warp", "", warp_barrier);
    define("ldmatrix", "", load_matrices<false>);
    define("ldmatrix", ".trans", load_matrices<true>);
    define("mma.m16n8k16", ".f16", multiply_matrices<16, 2>);
    define("mma.m16n8k16", ".bf16", multiply_matrices<16, 2, true>);
    define("mma.m16n8k8", ".f16", multiply_matrices<8, 2>);
    define("mma.m16n8k8", ".tf32", multiply_matrices<8, 1>);
    define("mma.m16n8k4", ".tf32", multiply_matrices<4, 1>);
}
