// What all templates share. The generator defines `Element`, and the names in capitals.

#include <cutlass/array.h>
#include <cutlass/epilogue/thread/activation.h>
#include <cutlass/numeric_conversion.h>

using Index = long long;

extern __shared__ __align__(128) unsigned char shared_memory[];

template <typename To, typename From, int N>
__device__ cutlass::Array<To, N> converted(cutlass::Array<From, N> const &values) {
  return cutlass::NumericArrayConverter<To, From, N>()(values);
}

// The parameters of an epilogue. Its parts are chosen at launch, so one instance serves a model.
#define EPILOGUE_PARAMETERS \
  int has_bias, int has_residual, int activation, float alpha, float low, float high
#define EPILOGUE(bias, residual) \
  Finish{has_bias ? bias : nullptr, has_residual ? residual : nullptr, activation, alpha, low, high}

// d = activation(alpha * sums + bias + residual)
struct Finish {
  Element *bias;      // one for each column, or null
  Element *residual;  // laid out as d, or null
  int activation;
  float alpha, low, high;

  template <int N>
  __device__ cutlass::Array<Element, N> operator()(
      cutlass::Array<float, N> const &sums, cutlass::Array<Element, N> const &biases,
      cutlass::Array<Element, N> const &residuals) const {
    using namespace cutlass::epilogue::thread;
    auto values = converted<float>(biases), addends = converted<float>(residuals);
    auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = function(values[i]);
    };
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = alpha * sums[i] + values[i] + addends[i];
    if (activation == CLIP) apply([&](float x) { return clamped(x, low, high); });
    if (activation == HARD_SWISH) {
      apply([](float x) { return x * clamped(x * (1 / 6.f) + 0.5f, 0, 1); });
    }
    if (activation == GELU_ERF) apply(GELU<float>());
    if (activation == SILU) apply(SiLu<float>());
    return converted<Element>(values);
  }

  // A NaN stays one.
  __device__ static float clamped(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
  }
};

// Work that gives too few blocks is cut into slices, and takes two launches. In the first, each
// block does one slice of a tile, and saves its threads' registers. In the second, one block for
// each tile merges those. So the order of a sum is fixed, and nothing needs an atomic.
#define SLICE_PARAMETERS int slices, int is_merging
struct Slicing {
  float *partials;
  int slices;
  bool is_merging;
  unsigned tiles, tile, slice;

  __device__ Slicing(float *partials, int slices, int is_merging)
      : partials(partials), slices(slices), is_merging(is_merging),
        tiles(is_merging ? gridDim.x : gridDim.x / slices),
        tile(blockIdx.x % tiles), slice(blockIdx.x / tiles) {}

  __device__ bool is_partial() const { return slices > 1 && !is_merging; }

  // Where this thread's `count` registers for a slice are saved. They lie THREADS apart.
  __device__ float *saved(unsigned of_slice, int count) const {
    return partials + (of_slice * tiles + tile) * (count * THREADS) + threadIdx.x;
  }
};
