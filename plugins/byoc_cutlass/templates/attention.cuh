// Attention with an online softmax, as in FlashAttention-2 (Dao, 2023). No score leaves registers.
//
//   each block takes ROWS queries of the heads that share one key head, and each warp 16 of those
//     for each tile of KEYS keys that any of them sees:
//       scores = q k, while the values are copied in
//       rescale the totals and the sums to the new largest score
//       sums += exp(scores - largest) v, while the next keys are copied in
//
// Heads are padded with zeros to HEAD elements. A thread holds the tensor cores' share of each
// 16x8 piece of scores or sums in any precision: rows `g` and `g + 8`, columns `2t` and `2t + 1`.

#include <cutlass/arch/memory_sm80.h>
#include <cutlass/arch/mma.h>
#include <cutlass/layout/matrix.h>

using Piece = cutlass::Array<float, 4>;
using Layout = cutlass::layout::RowMajor;
template <int K, typename Factor>
using Mma = cutlass::arch::Mma<cutlass::gemm::GemmShape<16, 8, K>, 32, Factor, Layout, Factor,
                               cutlass::layout::ColumnMajor, float, Layout,
                               cutlass::arch::OpMultiplyAdd>;

constexpr int WIDE = 16 / sizeof(Element);
using Row = Element[HEAD + WIDE];  // the padding puts neighbouring rows in different banks
struct Shared {
  Row q[ROWS], k[KEYS], v[KEYS];
};
extern "C" __device__ int const shared_bytes = sizeof(Shared);

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)
#define LANE int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4

// The two products of a warp: scores += q k, and sums += weights v.
template <bool is_half, bool uses_tensor_cores>
struct Products;

template <>
struct Products<true, true> {
  template <typename T>
  using Halves = cutlass::Array<T, 8>;

  // Loads four 8x8 matrices, of which each lane names one row.
  template <typename Order, typename T>
  __device__ static Halves<T> matrices(T const *row) {
    cutlass::Array<unsigned, 4> words;
    cutlass::arch::ldsm<Order, 4>(words, row);
    return reinterpret_cast<Halves<T> &>(words);
  }

  template <typename T>
  __device__ static void two_pieces(Piece *sums, Halves<T> const &a, Halves<T> const &b) {
    auto halves = reinterpret_cast<cutlass::Array<T, 4> const *>(&b);
    UNROLLED(i, 2) Mma<16, T>()(sums[i], a, halves[i], sums[i]);
  }

  template <typename R>
  __device__ static void scores(Piece *scores, R const *q, R const *k) {
    LANE;
    UNROLLED(d, HEAD / 16) {
      auto a = matrices<Layout>(&q[lane % 16][16 * d + lane / 16 * 8]);
      UNROLLED(n, KEYS / 16) {
        auto b = matrices<Layout>(&k[16 * n + lane / 16 * 8 + lane % 8][16 * d + lane / 8 % 2 * 8]);
        two_pieces(scores + 2 * n, a, b);
      }
    }
  }

  template <typename T, int N>
  __device__ static void sums(Piece *sums, Piece const *weights, T const (*v)[N]) {
    LANE;
    UNROLLED(n, KEYS / 16) {
      cutlass::Array<float, 8> both;
      UNROLLED(i, 8) both[i] = weights[2 * n + i / 4][i % 4];
      Halves<T> a = converted<T>(both);
      UNROLLED(d, HEAD / 16) {
        auto row = &v[16 * n + lane % 16][16 * d + lane / 16 * 8];
        two_pieces(sums + 2 * d, a, matrices<cutlass::layout::ColumnMajor>(row));
      }
    }
  }
};

template <>
struct Products<false, true> {
  using Tf32 = cutlass::tfloat32_t;

  template <typename... Floats>
  __device__ static cutlass::Array<Tf32, sizeof...(Floats)> rounded(Floats... values) {
    cutlass::NumericConverter<Tf32, float, cutlass::FloatRoundStyle::round_half_ulp_truncate> round;
    cutlass::Array<Tf32, sizeof...(Floats)> result;
    int i = 0;
    ((result[i++] = round(values)), ...);
    return result;
  }

  template <typename R>
  __device__ static void scores(Piece *scores, R const *q, R const *k) {
    LANE;
    UNROLLED(step, HEAD / 8) {
      int d = 8 * step + t;
      auto a = rounded(q[g][d], q[g + 8][d], q[g][d + 4], q[g + 8][d + 4]);
      UNROLLED(n, KEYS / 8) {
        Mma<8, Tf32>()(scores[n], a, rounded(k[8 * n + g][d], k[8 * n + g][d + 4]), scores[n]);
      }
    }
  }

  // A sum may take its keys in any order. In this one, each thread has the weights that it needs.
  template <typename R>
  __device__ static void sums(Piece *sums, Piece const *weights, R const *v) {
    LANE;
    UNROLLED(n, KEYS / 8) {
      auto a = rounded(weights[n][0], weights[n][2], weights[n][1], weights[n][3]);
      R const *pair = v + 8 * n + 2 * t;
      UNROLLED(d, HEAD / 8) {
        Mma<8, Tf32>()(sums[d], a, rounded(pair[0][8 * d + g], pair[1][8 * d + g]), sums[d]);
      }
    }
  }
};

template <>
struct Products<false, false> {
  template <typename R>
  __device__ static void scores(Piece *scores, R const *q, R const *k) {
    LANE;
    for (int d = 0; d < HEAD; d += 4) {
      auto at = [&](R const &row) { return *reinterpret_cast<float4 const *>(row + d); };
      float4 rows[] = {at(q[g]), at(q[g + 8])};
      UNROLLED(n, KEYS / 8) UNROLLED(i, 4) {
        float4 a = rows[i / 2], b = at(k[8 * n + 2 * t + i % 2]);
        scores[n][i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, scores[n][i]))));
      }
    }
  }

  template <typename R>
  __device__ static void sums(Piece *sums, Piece const *weights, R const *v) {
    LANE;
    UNROLLED(n, KEYS / 8) {
#pragma unroll 1
      for (int owner = 0; owner < 4; ++owner) UNROLLED(j, 2) {
        float upper = __shfl_sync(~0u, weights[n][j], 4 * g + owner);
        float lower = __shfl_sync(~0u, weights[n][2 + j], 4 * g + owner);
        UNROLLED(d, HEAD / 8) {
          float2 b = *reinterpret_cast<float2 const *>(&v[8 * n + 2 * owner + j][8 * d + 2 * t]);
          UNROLLED(i, 4) sums[d][i] = fmaf(i / 2 ? lower : upper, i % 2 ? b.y : b.x, sums[d][i]);
        }
      }
    }
  }
};

// Starts to copy `count` rows, of which the first `used` exist and have `length` elements. The
// rest become zeros. It moves 16 bytes at a time if every row starts and ends on such a boundary.
template <int count, typename Locate>
__device__ void copy_in(Row *rows, int used, int length, bool is_aligned, Locate start_of) {
  if (is_aligned) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count * HEAD / WIDE; i += THREADS) {
      int row = i / (HEAD / WIDE), column = i % (HEAD / WIDE) * WIDE;
      bool exists = row < used && column < length;
      cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(
          &rows[row][column], start_of(exists ? row : 0) + (exists ? column : 0), exists);
    }
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < count * HEAD; i += THREADS) {
      int row = i / HEAD, column = i % HEAD;
      rows[row][column] = row < used && column < length ? start_of(row)[column] : Element(0);
    }
  }
  cutlass::arch::cp_async_fence();
}

__device__ void wait_for_copies() {
  cutlass::arch::cp_async_wait<0>();
  __syncthreads();
}

// Combines a value across the four threads that share a row.
template <typename Combine>
__device__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

#define MINUS_INFINITY __int_as_float(0xff800000)

// A thread's share of two rows. Its totals and sums are of exp(score - largest).
struct Softmax {
  float largest[2] = {MINUS_INFINITY, MINUS_INFINITY}, totals[2] = {};
  Piece sums[HEAD / 8];

  __device__ Softmax() { UNROLLED(d, HEAD / 8) sums[d].clear(); }

  // While a row has seen no key, every weight is 0, and not the NaN of -inf - -inf.
  __device__ float weight(int row, float score) const {
    return __expf(score - (largest[row] == MINUS_INFINITY ? 0 : largest[row]));
  }

  __device__ void raise(int row, float score) {
    float before = largest[row];
    largest[row] = fmaxf(before, score);
    float factor = weight(row, before);
    totals[row] *= factor;
    UNROLLED(d, HEAD / 8) UNROLLED(j, 2) sums[d][2 * row + j] *= factor;
  }

  __device__ void save(float *to) const {
    UNROLLED(row, 2) to[row * THREADS] = largest[row], to[(2 + row) * THREADS] = totals[row];
    UNROLLED(i, HEAD / 2) to[(4 + i) * THREADS] = sums[i / 4][i % 4];
  }

  __device__ void merge(float const *from) {
    float factors[2];
    UNROLLED(row, 2) {
      raise(row, from[row * THREADS]);
      factors[row] = weight(row, from[row * THREADS]);
      totals[row] += factors[row] * from[(2 + row) * THREADS];
    }
    UNROLLED(i, HEAD / 2) sums[i / 4][i % 4] += factors[i % 4 / 2] * from[(4 + i) * THREADS];
  }
};

// Without the second bound, ptxas may spill a few registers to fit one more block.
extern "C" __global__ void __launch_bounds__(THREADS, 2) ENTRY(
    Element *q, Element *k, Element *v, float *mask, Index *lengths, Element *y, float *partials,
    Index q_batch, Index q_head, Index q_row, Index k_batch, Index k_head, Index k_row,
    Index v_batch, Index v_head, Index v_row, Index y_batch, Index y_head, Index y_row,
    Index mask_batch, Index mask_head, Index mask_row, Index mask_key,
    int key_heads, int group, int queries, int keys, int depth, int width,
    int has_mask, int has_lengths, int is_causal, int window, int nan_to_zero, float scale,
    SLICE_PARAMETERS) {
  using Warp = Products<sizeof(Element) == 2, USES_TENSOR_CORES>;
  Shared &shared = *reinterpret_cast<Shared *>(shared_memory);
  LANE, warp_row = threadIdx.x / 32 * 16;

  // Row `r` is query `r / group` of one of the group's heads. Late queries see most, and go first.
  Slicing slicing(partials, slices, is_merging);
  int rows = queries * group, bands = (rows + ROWS - 1) / ROWS;
  int first_row = (bands - 1 - slicing.tile % bands) * ROWS, used = min(ROWS, rows - first_row);
  int key_head = slicing.tile / bands % key_heads, batch = slicing.tile / bands / key_heads;
  auto query_of = [&](int row) { return (first_row + row) / group; };
  auto offset_of = [&](int row, Index of_batch, Index of_head, Index of_row) {
    int head = key_head * group + (first_row + row) % group;
    return batch * of_batch + head * of_head + query_of(row) * of_row;
  };
  int own_rows[] = {warp_row + g, warp_row + g + 8};
  bool is_busy = warp_row < used;

  // A query sees the keys from `begin_for` up to `end_for`.
  Index length = has_lengths ? lengths[batch] : keys;
  auto place_of = [&](int row) { return max(length, Index(queries)) - queries + query_of(row); };
  auto clamped = [&](Index key) { return int(max(0ll, min(key, Index(keys)))); };
  auto begin_for = [&](int row) { return window ? clamped(place_of(row) + 1 - window) : 0; };
  auto end_for = [&](int row) {
    return clamped(is_causal ? min(length, place_of(row) + 1) : length);
  };

  Softmax softmax;
  if (is_merging) {
    for (int slice = 0; is_busy && slice < slices; ++slice) {
      softmax.merge(slicing.saved(slice, SAVED));
    }
  } else {
    int begin = begin_for(0), end = end_for(used - 1);
    int each = ((max(end - begin, 0) + KEYS - 1) / KEYS + slices - 1) / slices * KEYS;
    begin = int(min(begin + Index(slicing.slice) * each, Index(end)));
    end = begin + min(each, end - begin);
    int begins[2], ends[2];
    float const *masks[2];
    UNROLLED(i, 2) {
      int row = min(own_rows[i], used - 1);
      begins[i] = begin_for(row), ends[i] = min(end_for(row), end);
      masks[i] = mask + offset_of(row, mask_batch, mask_head, mask_row);
    }

    bool is_aligned = (q_batch | q_head | q_row | k_batch | k_head | k_row | depth) % WIDE == 0;
    bool are_values_aligned = (v_batch | v_head | v_row | width) % WIDE == 0;
    k += batch * k_batch + key_head * k_head;
    v += batch * v_batch + key_head * v_head;
    auto copy_keys = [&](int key) {
      if (key >= end) return;
      auto start_of = [&](int row) { return k + (key + row) * k_row; };
      copy_in<KEYS>(shared.k, end - key, depth, is_aligned, start_of);
    };
    auto start_of_query = [&](int row) { return q + offset_of(row, q_batch, q_head, q_row); };
    if (begin < end) copy_in<ROWS>(shared.q, used, depth, is_aligned, start_of_query);
    copy_keys(begin);

    for (int key = begin; key < end; key += KEYS) {
      wait_for_copies();
      auto start_of = [&](int row) { return v + (key + row) * v_row; };
      copy_in<KEYS>(shared.v, end - key, width, are_values_aligned, start_of);
      Piece scores[KEYS / 8];
      if (is_busy) {
        UNROLLED(n, KEYS / 8) scores[n].clear();
        Warp::scores(scores, shared.q + warp_row, shared.k);
        UNROLLED(row, 2) {
          float largest = MINUS_INFINITY;
          UNROLLED(n, KEYS / 8) UNROLLED(j, 2) {
            int at = key + 8 * n + 2 * t + j;
            bool is_seen = begins[row] <= at && at < ends[row];
            float bias = is_seen && has_mask ? masks[row][at * mask_key] : 0;
            float &score = scores[n][2 * row + j];
            score = is_seen ? fmaf(score, scale, bias) : MINUS_INFINITY;
            largest = fmaxf(largest, score);
          }
          softmax.raise(row, across_row(largest, [](float a, float b) { return fmaxf(a, b); }));
          UNROLLED(n, KEYS / 8) UNROLLED(j, 2) {
            float &score = scores[n][2 * row + j];
            softmax.totals[row] += score = softmax.weight(row, score);
          }
        }
      }
      wait_for_copies();
      copy_keys(key + KEYS);
      if (is_busy) Warp::sums(softmax.sums, scores, shared.v);
    }
  }

  if (!is_busy) return;
  if (slicing.is_partial()) return softmax.save(slicing.saved(slicing.slice, SAVED));
  float totals[2];
  UNROLLED(i, 2) totals[i] = across_row(softmax.totals[i], [](float a, float b) { return a + b; });
  UNROLLED(i, 2) {
    if (own_rows[i] >= used) break;
    Element *to = y + offset_of(own_rows[i], y_batch, y_head, y_row);
    bool is_zero = keys == 0 || (nan_to_zero && !(totals[i] > 0));
    float factor = 1 / totals[i];
    UNROLLED(d, HEAD / 8) UNROLLED(j, 2) {
      int column = 8 * d + 2 * t + j;
      if (column < width) to[column] = Element(is_zero ? 0 : softmax.sums[d][2 * i + j] * factor);
    }
  }
}
