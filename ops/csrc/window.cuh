// A pooling window along one axis.
#pragma once

#include "rows.cuh"

namespace zoo {

// K and S fix the size and the stride at compile time, so that loops unroll. Zero leaves them open.
template <int K, int S>
struct Axis {
  int size, stride, padding, inputs, outputs;

  template <typename Params>
  __device__ __forceinline__ Axis(const Params& p, int axis)
      : size(K ? K : p.kernel[axis]),
        stride(S ? S : p.stride[axis]),
        padding(p.padding[axis]),
        inputs(p.input_size[axis]),
        outputs(p.output_size[axis]) {}

  __device__ __forceinline__ int start(int output) const { return output * stride - padding; }
  __device__ __forceinline__ int nearest_input(int at) const { return min(max(at, 0), inputs - 1); }
  __device__ __forceinline__ int nearest_output(int at) const {
    return min(max(at, 0), outputs - 1);
  }

  // The windows that can hold an input are last_window(input) − i, for i < overlap().
  __device__ __forceinline__ int overlap() const { return ceil_div(size, stride); }
  __device__ __forceinline__ int last_window(int input) const {
    return unsigned(input + padding) / stride;
  }
  __device__ __forceinline__ bool holds(int output, int input) const {
    return output >= 0 && output < outputs && input - start(output) < size;
  }
};

// How many pairs of inputs, each at the start of a window at stride 2, cover an axis.
template <typename Params>
__host__ __device__ int corners_of(const Params& p, int axis) {
  return ceil_div(p.input_size[axis] + p.padding[axis], 2);
}

template <int K, int S>
struct Shape {
  static constexpr int kSize = K, kStride = S;
};

// Calls `body` with the Shape of the zoo's common windows, or with the open one.
template <typename Params, typename Body>
void with_shape(const Params& p, Body body) {
  const bool square = p.kernel[0] == p.kernel[1] && p.stride[0] == p.stride[1];
  if (square && p.kernel[0] == 3 && p.stride[0] == 1) return body(Shape<3, 1>{});
  if (square && p.kernel[0] == 3 && p.stride[0] == 2) return body(Shape<3, 2>{});
  if (square && p.kernel[0] == 2 && p.stride[0] == 2) return body(Shape<2, 2>{});
  body(Shape<0, 0>{});
}

// Calls `body(row, pixel)` for each of this thread's pixels of an (images, size[0], size[1]) map.
// With strips, the pixel is the top one of that many, some of which may lie below the map.
template <int Strip = 1, typename Body>
__device__ __forceinline__ void walk_pixels(int64_t images, const int (&size)[kParts], Body body) {
  const unsigned height = ceil_div(size[0], Strip), strips = images * height * size[1];
  const unsigned step = gridDim.y * blockDim.y;
  for (unsigned strip = blockIdx.y * blockDim.y + threadIdx.y; strip < strips; strip += step) {
    Pixel at = pixel_at(strip, height, size[1]);
    at.y *= Strip;
    body(Strip == 1 ? strip : (at.image * size[0] + at.y) * size[1] + at.x, at);
  }
}

// Narrow, tall blocks, whose neighbouring windows meet in the L1 cache.
inline Tiling tile_pixels(int channels, int64_t images, const int (&size)[kParts],
                          const Context& context, int strip = 1) {
  return tile_rows(channels, images * ceil_div(size[0], strip) * size[1], 1, context, 8);
}

}  // namespace zoo
