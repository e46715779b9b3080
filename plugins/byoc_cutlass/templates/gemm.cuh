// A batch of matrix products. The batch has two axes, such as sequences and heads.

#include <cutlass/gemm/kernel/default_gemm.h>

using Kernel = cutlass::gemm::kernel::DefaultGemm<
    Element, cutlass::layout::RowMajor, OPERAND_ALIGNMENT, Element, LayoutB, OPERAND_ALIGNMENT,
    Element, cutlass::layout::RowMajor, float, Unit, cutlass::arch::Sm80, Tile, Warp, Instruction,
    OutputOp, Swizzle, STAGES, false, cutlass::arch::OpMultiplyAdd>::GemmKernel;

extern "C" __device__ int const shared_bytes = sizeof(Kernel::SharedStorage);

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(
    Element *a, Element *b, Element *bias, Element *residual, Element *d, float *partials,
    Index a_outer, Index a_inner, Index a_stride,
    Index b_outer, Index b_inner, Index b_stride,
    Index d_outer, Index d_inner, Index d_stride,
    int m, int n, int k, int inner_batch, EPILOGUE_PARAMETERS, SLICE_PARAMETERS) {
  using A = Kernel::Mma::IteratorA;
  using B = Kernel::Mma::IteratorB;
  Slicing slicing(partials, slices, is_merging);
  Place place(slicing.tile, m, n);
  int outer = place.batch / inner_batch, inner = place.batch % inner_batch;
  Index d_offset = outer * d_outer + inner * d_inner;
  int each = ((k + Tile::kK - 1) / Tile::kK + slices - 1) / slices * Tile::kK;
  int begin = min(int(slicing.slice) * each, k), end = begin + min(each, k - begin);

  A left(A::Params(cutlass::layout::RowMajor(a_stride)), a + outer * a_outer + inner * a_inner,
         {m, end}, threadIdx.x, {place.corner.row(), begin});
  B right(B::Params(LayoutB(b_stride)), b + outer * b_outer + inner * b_inner,
          {end, n}, threadIdx.x, {begin, place.corner.column()});
  compute_tile<Kernel>(*reinterpret_cast<Kernel::SharedStorage *>(shared_memory),
                       (end - begin + Tile::kK - 1) / Tile::kK, left, right, d + d_offset, d_stride,
                       {m, n}, place.corner, EPILOGUE(bias, residual + d_offset), slicing);
}
