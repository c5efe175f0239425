// For kernels whose coefficients or sums belong to one image. A block takes one segment of one
// image's rows, and a thread 8 channels. `Params` has `x`, `images`, `pixels` and `segments`.
#pragma once

#include "rows.cuh"

namespace zoo {

// The block's share of the rows, and this thread's column.
template <typename Params>
struct Segment {
  const Params& p;
  int image, index, channel;
  bool inside;

  __device__ __forceinline__ Vector<float> by_channel(const float* table, int64_t row) const {
    return coefficients(inside && table ? table + row * p.x.channels : nullptr, 0, 0, channel);
  }
  // From one plane of a (planes, images, channels) table.
  __device__ __forceinline__ Vector<float> by_image(const float* table, int plane = 0) const {
    return by_channel(table, int64_t{plane} * p.images + image);
  }

  __device__ __forceinline__ unsigned length() const { return ceil_div(p.pixels, p.segments); }
  __device__ __forceinline__ unsigned begin() const {
    return unsigned(image) * p.pixels + index * length();
  }

  // Calls `load(u, row)` for kUnroll of this thread's rows, and then `use(u, row)` for them.
  template <int kUnroll, typename Load, typename Use>
  __device__ __forceinline__ void each_row(Load load, Use use) const {
    const unsigned end =
        unsigned(image) * p.pixels + min((index + 1) * length(), unsigned(p.pixels));
#pragma unroll 1
    for (unsigned first = begin() + threadIdx.y; first < end; first += kUnroll * blockDim.y) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) load(u, min(first + u * blockDim.y, end - 1));
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + u * blockDim.y < end) use(u, first + u * blockDim.y);
      }
    }
  }

  // Sums `value(k)` over the block, into a (segments, terms, images, channels) table.
  template <typename Sum, typename Value>
  __device__ __forceinline__ void store_term(Sum* table, int term, int terms, Value value) const {
    const int first = blockIdx.x * blockDim.x * kLanes, channels = p.x.channels;
    const int64_t row = (int64_t{index} * terms + term) * p.images + image;
    sum_over_block<kLanes>(table + row * channels + first, channels - first, value);
  }
};

// `backwards` starts at the end, where the kernel before left its data in the L2 cache.
template <typename Params, typename Body>
__device__ __forceinline__ void walk_segments(const Params& p, bool backwards, Body body) {
  await_inputs();
  const int count = p.images * p.segments, channel = first_channel();
  for (int step = blockIdx.y; step < count; step += gridDim.y) {
    const int at = backwards ? count - 1 - step : step;
    body(Segment<Params>{p, at / p.segments, at % p.segments, channel, channel < p.x.channels});
  }
}

template <typename Params>
void launch_segments(void (*kernel)(Params), const Params& p, const Context& context) {
  // On a small map, wider blocks leave each thread enough rows to be worth its sums.
  const int widest = p.pixels <= 64 ? 64 : p.pixels <= 256 ? 32 : kReductionColumns;
  const Tiling tiling = tile(p.x.channels, widest, lesser(p.images * p.segments, 65535));
  launch(kernel, tiling.grid, tiling.block, context, p);
}

}  // namespace zoo
