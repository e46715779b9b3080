// A 2-D convolution as an implicit matrix product. Every tensor has its channels last.

#include <cutlass/conv/kernel/default_conv2d_fprop.h>

using Nhwc = cutlass::layout::TensorNHWC;
using Kernel = cutlass::conv::kernel::DefaultConv2dFprop<
    Element, Nhwc, Element, Nhwc, Element, Nhwc, float, Unit, cutlass::arch::Sm80, Tile, Warp,
    Instruction, OutputOp, Swizzle, STAGES, cutlass::arch::OpMultiplyAdd,
    cutlass::conv::IteratorAlgorithm::kOptimized, cutlass::conv::StrideSupport::kStrided,
    OPERAND_ALIGNMENT, OPERAND_ALIGNMENT>::Kernel;
using A = Kernel::Mma::IteratorA;
using B = Kernel::Mma::IteratorB;

// The iterators index their tables at run time, which in a thread's own memory would be a spill.
struct Shared {
  Kernel::SharedStorage tiles;
  A::Params image;
  B::Params filters;
};

extern "C" __device__ int const shared_bytes = sizeof(Shared);

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(
    Element *x, Element *w, Element *bias, Element *residual, Element *d, float *partials,
    int filters, int batch, int height, int width, int channels,
    int filter_height, int filter_width, int rows, int columns,
    int top, int left, int stride_y, int stride_x, int dilation_y, int dilation_x,
    EPILOGUE_PARAMETERS, SLICE_PARAMETERS) {
  Shared &shared = *reinterpret_cast<Shared *>(shared_memory);
  cutlass::conv::Conv2dProblemSize problem(
      batch, height, width, channels, filters, filter_height, filter_width, rows, columns, top,
      left, stride_y, stride_x, dilation_y, dilation_x, cutlass::conv::Mode::kCrossCorrelation,
      slices);
  if (threadIdx.x == 0) {
    shared.image = A::getParams(problem, Nhwc::packed(problem.activation_extent()));
    shared.filters = B::Params(problem, Nhwc::packed(problem.filter_extent()));
  }
  __syncthreads();

  // The slices take the steps along the channels in turn.
  Slicing slicing(partials, slices, is_merging);
  int pixels = batch * rows * columns, channel = slicing.slice * Tile::kK;
  Place place(slicing.tile, pixels, filters);
  A image(shared.image, problem, x, threadIdx.x, {place.corner.row(), channel});
  B weights(shared.filters, problem, w, threadIdx.x, {channel, place.corner.column()});
  int turns = (channels - channel + slices * Tile::kK - 1) / (slices * Tile::kK);
  compute_tile<Kernel>(shared.tiles, filter_height * filter_width * turns, image, weights, d,
                       filters, {pixels, filters}, place.corner, EPILOGUE(bias, residual), slicing);
}
