// Instructions in which each thread works on its own registers.
#pragma once

#include <cmath>
#include <limits>

#include "machine.h"

inline f32 from_half(u16 bits) {
    u32 magnitude = u32(bits & 0x7FFF) << 13, sign = u32(bits & 0x8000) << 16;
    u32 finite = bit_cast<u32>(bit_cast<f32>(magnitude) * 0x1p112f);
    return bit_cast<f32>(sign | ((bits & 0x7C00) == 0x7C00 ? magnitude | 0x7F800000 : finite));
}

inline u16 to_bfloat16(f32 value) {
    u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline u16 to_half(f64 value) {
    if (std::isnan(value)) return 0x7FFF;
    u16 sign = std::signbit(value) ? 0x8000 : 0;
    f64 magnitude = std::min(std::fabs(value), 65536.0);  // which has the bits of infinity
    int exponent = std::ilogb(std::max(magnitude, 0x1p-14));
    return sign | (((exponent + 14) << 10) + int(std::rint(std::ldexp(magnitude, 10 - exponent))));
}

template <class T>
T saturated(f64 value) {
    using Limits = std::numeric_limits<T>;
    if (std::isnan(value)) return sizeof(T) == 8 ? T(1ull << 63) : 0;
    if (value <= f64(Limits::min())) return Limits::min();
    return value >= f64(Limits::max()) ? Limits::max() : T(value);
}

template <class T>
bool precedes(T a, T b) {
    return a < b || (a == b && std::signbit(a));
}

// It must not trap, as idle threads compute too. PTX leaves the result of dividing by 0 open.
template <class T>
T quotient(T a, T b) {
    return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b);
}

template <class T>
T bit_field(T value, u32 start, u32 length) {
    constexpr u32 bits = 8 * sizeof(T);
    start &= 0xFF, length &= 0xFF;
    if (length == 0) return 0;
    if (start >= bits) return value < 0 ? -1 : 0;
    length = std::min(length, bits - start);
    return T(value << (bits - start - length)) >> (bits - length);
}

template <class T>
T with_bit_field(T field, T value, u32 start, u32 length) {
    constexpr u32 bits = 8 * sizeof(T);
    start &= 0xFF, length &= 0xFF;
    if (start >= bits) return value;
    T mask = (length >= bits ? ~T(0) : (T(1) << length) - 1) << start;
    return (value & ~mask) | (field << start & mask);
}

// It rounds by adding `bias` to the bits that it drops.
inline u32 to_tf32(u32 bits, u32 bias) {
    return (bits & 0x7F800000) == 0x7F800000 ? bits : (bits + bias) & ~0x1FFFu;
}

inline u32 permuted_bytes(u64 bytes, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i, selectors >>= 4) {
        s8 byte = s8(bytes >> 8 * (selectors & 7));
        result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
}

__attribute__((noinline)) inline void commit(Register& to, const Register& from, Lanes lanes,
                                             bool is_wide) {
    if (lanes == ALL_LANES) {
        memcpy(to.low, from.low, sizeof to.low);
        if (is_wide) memcpy(to.high, from.high, sizeof to.high);
        return;
    }
    EACH_LANE(lane, lanes) {
        to.low[lane] = from.low[lane];
        if (is_wide) to.high[lane] = from.high[lane];
    }
}

// Defines the instruction `name` + `type` as an expression of its operands a, b, c and d, which
// are of the type T. All lanes compute, as that vectorises, and the active ones keep the result.
#define OP(name, Result, ...)                                                           \
    define(name, type, [](Warp& warp, const Instruction& in) {                          \
        const Register &A = warp.operand(in, 1), &B = warp.operand(in, 2),              \
                       &C = warp.operand(in, 3), &D = warp.operand(in, 4);              \
        Register result;                                                                \
        _Pragma("GCC unroll 1") EVERY_LANE(lane) {                                      \
            [[maybe_unused]] T a = get<T>(A, lane), b = get<T>(B, lane),                \
                               c = get<T>(C, lane), d = get<T>(D, lane);                \
            set<Result>(result, lane, __VA_ARGS__);                                     \
        }                                                                               \
        commit(warp.operand(in, 0), result, warp.active, sizeof(Result) == 8);          \
    })

template <class T>
void define_ordered(const char* type) {
    OP("eq", u32, a == b);
    OP("lt", u32, a < b);
    OP("le", u32, a <= b);
}

template <class T>
void define_real(const char* type) {
    define_ordered<T>(type);
    OP("nan", u32, a != a || b != b);
    OP("add", T, a + b);
    OP("sub", T, a - b);
    OP("mul", T, a * b);
    OP("div", T, a / b);
    OP("fma", T, std::fma(a, b, c));
    OP("neg", T, -a);
    OP("abs", T, std::fabs(a));
    OP("min", T, precedes(a, b) || b != b ? a : b);
    OP("max", T, precedes(b, a) || b != b ? a : b);
    OP("min.NaN", T, precedes(a, b) || a != a ? a : b);
    OP("max.NaN", T, precedes(b, a) || a != a ? a : b);
    OP("copysign", T, std::copysign(b, a));
    OP("rcp", T, 1 / a);
    OP("sqrt", T, std::sqrt(a));
    OP("rsqrt", T, 1 / std::sqrt(a));
    OP("ex2", T, std::exp2(a));
    OP("lg2", T, std::log2(a));
    OP("sin", T, std::sin(a));
    OP("cos", T, std::cos(a));
    OP("tanh", T, std::tanh(a));
    OP("rint", T, std::rint(a));
    OP("saturate", T, a > 0 ? std::min(a, T(1)) : 0);
    OP("flush", T, std::fabs(a) < std::numeric_limits<T>::min() ? std::copysign(T(0), a) : a);
    OP("widen", f64, a);
}

// What does not depend on the sign.
template <class T>
void define_bits(const char* type) {
    constexpr u32 bits = 8 * sizeof(T);
    OP("mov", T, a);
    OP("selp", T, u32(c) ? a : b);
    OP("add", T, a + b);
    OP("sub", T, a - b);
    OP("neg", T, -a);
    OP("mul.lo", T, a * b);
    OP("mad.lo", T, a * b + c);
    OP("and", T, a & b);
    OP("or", T, a | b);
    OP("xor", T, a ^ b);
    OP("not", T, ~a);
    OP("shl", T, u32(b) < bits ? a << u32(b) : 0);
    OP("bfi", T, with_bit_field(a, b, c, d));
    OP("clz", u32, a ? __builtin_clzll(a) - (64 - bits) : bits);
    OP("popc", u32, __builtin_popcountll(a));
}

template <class T, class Double>
void define_integer(const char* type) {
    constexpr u32 bits = 8 * sizeof(T);
    define_ordered<T>(type);
    OP("mul.hi", T, Double(a) * b >> bits);
    OP("div", T, quotient(a, b));
    OP("rem", T, a - quotient(a, b) * b);
    OP("abs", T, a < 0 ? -a : a);
    OP("min", T, std::min(a, b));
    OP("max", T, std::max(a, b));
    OP("shr", T, u32(b) < bits ? a >> u32(b) : a < 0 ? -1 : 0);
    OP("bfe", T, bit_field(a, b, c));
}

// A conversion goes through 64 bits: `widen` from its source, then `from.` that to its target.
template <class Integer>
void define_conversions(const char* type) {
    {
        using T = Integer;
        OP("widen", s64, a);
    }
    using T = f64;
    OP("from.f64", s64, saturated<Integer>(a));
}

inline void define_arithmetic() {
    define_real<f32>(".f32");
    define_real<f64>(".f64");
    define_bits<u32>(".b32");
    define_bits<u64>(".b64");
    define_integer<s32, s64>(".s32");
    define_integer<u32, u64>(".u32");
    define_integer<s64, __int128>(".s64");
    define_integer<u64, unsigned __int128>(".u64");
    define_conversions<s8>(".s8");
    define_conversions<u8>(".u8");
    define_conversions<s16>(".s16");
    define_conversions<u16>(".u16");
    define_conversions<s32>(".s32");
    define_conversions<u32>(".u32");
    define_conversions<s64>(".s64");
    define_conversions<u64>(".u64");
    const char* type = "";
    {
        using T = s64;
        OP("from.s64.f32", f32, a);
        OP("from.s64.f64", f64, a);
    }
    {
        using T = u64;
        OP("from.u64.f32", f32, a);
        OP("from.u64.f64", f64, a);
    }
    {
        using T = f64;
        OP("from.f64.f64", f64, a);
        OP("from.f64.f32", f32, a);
        OP("from.f64.f16", u32, to_half(a));
        OP("from.f64.bf16", u32, to_bfloat16(a));
    }
    using T = u32;
    OP("widen.f16", f64, from_half(a));
    OP("tf32.rna", u32, to_tf32(a, 0x1000));
    OP("tf32.rn", u32, to_tf32(a, 0xFFF + (a >> 13 & 1)));
    OP("prmt", u32, permuted_bytes(u64(b) << 32 | a, c));
    OP("shf.l", u32, (u64(b) << 32 | a) << std::min(c, 32u) >> 32);
    OP("shf.r", u32, (u64(b) << 32 | a) >> std::min(c, 32u));
}
