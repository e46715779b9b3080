// What a matrix product and a convolution share: one block's main loop and its epilogue.

#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/epilogue/threadblock/epilogue.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>

using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>;

// It only tells CUTLASS the types, and that the epilogue's loop is too heavy to unroll.
struct OutputOp
    : cutlass::epilogue::thread::LinearCombination<Element, OUTPUT_ALIGNMENT, float, float> {
  static bool const kIsHeavy = true;
  __device__ OutputOp() : LinearCombination(Params()) {}
};

// CUTLASS's epilogue calls this for each slab of the tile. Its own has a single addend.
template <typename Iterator>
struct Addends {
  using Fragment = typename Iterator::Fragment;
  static int const kCount = Fragment::kElements;

  Iterator biases, residuals;
  Finish finish;
  Fragment bias, residual;

  __device__ void load() {
    bias.clear();
    residual.clear();
    biases.load(bias);
    residuals.load(residual);
    ++biases;
    ++residuals;
  }

  __device__ void apply_output_operator(Fragment &output, OutputOp const &,
                                        cutlass::Array<float, kCount> const &sums) {
    output = finish(sums, bias, residual);
  }
};

// The grid has one axis, since the others end at 65535. Blocks that run together take a band of
// eight rows of tiles, column by column, and so share their operands in the L2 cache.
struct Place {
  cutlass::MatrixCoord corner;
  int batch;

  __device__ Place(unsigned number, int m, int n) {
    unsigned const band = 8;
    unsigned rows = (m + Tile::kM - 1) / Tile::kM, columns = (n + Tile::kN - 1) / Tile::kN;
    unsigned tile = number % (rows * columns);
    unsigned first = tile / (band * columns) * band, height = min(band, rows - first);
    unsigned within = tile - first * columns;
    corner = {int(first + within % height) * Tile::kM, int(within / height) * Tile::kN};
    batch = number / (rows * columns);
  }
};

// A kernel's epilogue, with an iterator that sees the result as a matrix, whatever the kernel.
template <typename E>
using MatrixEpilogue = cutlass::epilogue::threadblock::Epilogue<
    typename E::Shape, typename E::WarpMmaOperator, E::kPartitionsK,
    cutlass::epilogue::threadblock::PredicatedTileIterator<
        typename E::OutputTileIterator::ThreadMap, Element>,
    typename E::AccumulatorFragmentIterator, typename E::WarpTileIterator,
    typename E::SharedLoadIterator, OutputOp, typename E::Padding, E::Base::kFragmentsPerIteration>;

template <typename Kernel>
__device__ void compute_tile(typename Kernel::SharedStorage &shared, int steps,
                             typename Kernel::Mma::IteratorA a, typename Kernel::Mma::IteratorB b,
                             Element *d, Index row_stride, cutlass::MatrixCoord extent,
                             cutlass::MatrixCoord corner, Finish finish, Slicing slicing) {
  static_assert(Kernel::kThreadCount == THREADS, "the launch has another number of threads");
  using Epilogue = MatrixEpilogue<typename Kernel::Epilogue>;
  using Iterator = typename Epilogue::OutputTileIterator;
  int thread = threadIdx.x, warp = cutlass::canonical_warp_idx_sync(), lane = thread % 32;

  typename Kernel::Mma::FragmentC sums;
  sums.clear();
  constexpr int count = decltype(sums)::kElements;
  if (slicing.is_merging) {
#pragma unroll 1
    for (int slice = 0; slice < slicing.slices; ++slice) {
      float const *saved = slicing.saved(slice, count);
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] += saved[i * THREADS];
    }
  } else if (steps > 0) {
    typename Kernel::Mma mma(shared.main_loop, thread, warp, lane);
    mma(steps, sums, a, b, sums);
  }
  if (slicing.is_partial()) {
    float *saved = slicing.saved(slicing.slice, count);
#pragma unroll
    for (int i = 0; i < count; ++i) saved[i * THREADS] = sums[i];
    return;
  }

  // An iterator over a null pointer loads nothing.
  auto over = [&](Element *data, Index stride) {
    typename Iterator::Params params{cutlass::layout::RowMajor(stride)};
    return Iterator(params, data, extent, thread, corner);
  };
  Addends<Iterator> addends{over(finish.bias, 0), over(finish.residual, row_stride), finish};
  Epilogue epilogue(shared.epilogue, thread, warp, lane);
  epilogue(OutputOp(), over(d, row_stride), sums, addends);
}
