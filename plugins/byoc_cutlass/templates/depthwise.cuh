// A 2-D convolution with one filter for each channel. Every tensor has its channels last, the
// filters too. A thread takes ALIGNMENT channels of PIXELS neighbours, which share each weight.

using Channels = cutlass::AlignedArray<Element, ALIGNMENT>;
using Sums = cutlass::Array<float, ALIGNMENT>;

__device__ cutlass::Array<Element, ALIGNMENT> load(Element const *from, int offset, bool is_there) {
  Channels values;
  values.clear();
  if (is_there) values = *reinterpret_cast<Channels const *>(from + offset);
  return values;
}

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(
    Element *x, Element *w, Element *bias, Element *residual, Element *d,
    int batch, int height, int width, int channels,
    int filter_height, int filter_width, int rows, int columns,
    int top, int left, int stride_y, int stride_x, int dilation_y, int dilation_x,
    EPILOGUE_PARAMETERS) {
  unsigned rest = blockIdx.x * THREADS + threadIdx.x;
  auto next_index = [&](unsigned extent) {
    unsigned index = rest % extent;
    rest /= extent;
    return int(index);
  };
  int channel = next_index(channels / ALIGNMENT) * ALIGNMENT;
  int column = next_index((columns + PIXELS - 1) / PIXELS) * PIXELS;
  int row = next_index(rows), image = rest;
  if (image >= batch) return;

  Sums sums[PIXELS];
#pragma unroll
  for (int p = 0; p < PIXELS; ++p) sums[p].clear();
  for (int r = 0; r < filter_height; ++r) {
    int y = row * stride_y + r * dilation_y - top;
    for (int s = 0; s < filter_width; ++s) {
      Sums weights = converted<float>(load(w, (r * filter_width + s) * channels + channel, true));
#pragma unroll
      for (int p = 0; p < PIXELS; ++p) {
        int at = (column + p) * stride_x + s * dilation_x - left;
        bool is_inside = 0 <= y && y < height && 0 <= at && at < width;
        int pixel = is_inside ? (image * height + y) * width + at : 0;
        Sums values = converted<float>(load(x, pixel * channels + channel, is_inside));
#pragma unroll
        for (int i = 0; i < ALIGNMENT; ++i) sums[p][i] += values[i] * weights[i];
      }
    }
  }

  Finish finish = EPILOGUE(bias, residual);
  auto biases = load(finish.bias, channel, finish.bias);
#pragma unroll
  for (int p = 0; p < PIXELS; ++p) {
    if (column + p >= columns) break;
    int offset = ((image * rows + row) * columns + column + p) * channels + channel;
    Channels result;
    static_cast<Channels::Array &>(result) =
        finish(sums[p], biases, load(finish.residual, offset, finish.residual));
    *reinterpret_cast<Channels *>(d + offset) = result;
  }
}
