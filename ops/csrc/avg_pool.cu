// Average pooling, with fixed or adaptive windows.
//
// Forward, a thread takes 8 channels of one output. Backward, it takes 8 channels of one input and
// gathers from the windows that hold it, with no atomics. Each way makes one pass over memory.
#include "window.cuh"

namespace zoo {

struct AvgPoolParams {
  RowsIn source;  // x, or dy in the backward pass.
  RowsOut target;
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  int kernel[kParts];  // Zero for adaptive windows.
  int stride[kParts];
  int padding[kParts];
  bool count_padding;
  bool backward;
  bool sums;  // Without the division. Nearest upsampling is the backward pass of such a pool.
};

// The pixels first + i, for i < count, that a thread reads along one axis.
struct Span {
  int first, count;
};

template <int K, int S>
struct AveragingAxis : Axis<K, S> {
  using Axis<K, S>::size, Axis<K, S>::inputs, Axis<K, S>::outputs;
  bool count_padding, sums;

  __device__ __forceinline__ AveragingAxis(const AvgPoolParams& p, int axis)
      : Axis<K, S>(p, axis), count_padding(p.count_padding), sums(p.sums) {}

  __device__ __forceinline__ static Span adaptive(int at, int from, int to) {
    if (from == 1) return {0, to};
    if (to == 1) return {0, 1};
    const int first = int64_t{at} * to / from;
    return {first, int(ceil_div(int64_t{at + 1} * to, from)) - first};
  }

  __device__ __forceinline__ Span window(int output) const {
    return size ? Span{this->start(output), size} : adaptive(output, outputs, inputs);
  }

  __device__ __forceinline__ Span windows_over(int input) const {
    if (!size) return adaptive(input, inputs, outputs);
    return {this->last_window(input) - this->overlap() + 1, this->overlap()};
  }

  __device__ __forceinline__ float share(int output) const {
    if (sums) return 1.f;
    const Span span = window(output);
    const int margin = count_padding ? this->padding : 0;
    return __fdividef(1.f,
                      min(span.first + span.count, inputs + margin) - max(span.first, -margin));
  }
};

template <typename T, int K, int S, bool Backward>
__global__ void __launch_bounds__(kThreads, 3) avg_pool_kernel(const AvgPoolParams p) {
  constexpr int kUnroll = K ? K : 7;
  await_inputs();
  if (first_channel() >= p.source.channels) return;
  const AveragingAxis<K, S> down(p, 0), across(p, 1);
  const auto from = column<T>(p.source, first_channel());
  const auto to = column<T>(p.target, first_channel());
  const int height = Backward ? down.outputs : down.inputs;
  const int width = Backward ? across.outputs : across.inputs;

  // The weight of the pixel `source` in the result at `target`, along one axis.
  const auto weight = [](const AveragingAxis<K, S>& axis, int source, int target) {
    if (!Backward) return source >= 0 && source < axis.inputs ? 1.f : 0.f;
    return !axis.size || axis.holds(source, target) ? axis.share(source) : 0.f;
  };
  walk_pixels(p.images, Backward ? p.input_size : p.output_size, [&](unsigned row, Pixel at) {
    const Span ys = Backward ? down.windows_over(at.y) : down.window(at.y);
    const Span xs = Backward ? across.windows_over(at.x) : across.window(at.x);
    float sums[kLanes] = {};
#pragma unroll(K ? K : 1)
    for (int i = 0; i < ys.count; ++i) {
      const unsigned line = at.image * height + min(max(ys.first + i, 0), height - 1);
      const float line_weight = weight(down, ys.first + i, at.y);
      float line_sums[kLanes] = {};
#pragma unroll kUnroll
      for (int j = 0; j < xs.count; ++j) {
        const auto values = from.load(line * width + min(max(xs.first + j, 0), width - 1));
        const float w = line_weight * weight(across, xs.first + j, at.x);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          if (w != 0.f) line_sums[k] = fmaf(values[k], w, line_sums[k]);
        }
      }
#pragma unroll
      for (int k = 0; k < kLanes; ++k) sums[k] += line_sums[k];
    }
    const float share = Backward ? 1.f : down.share(at.y) * across.share(at.x);
#pragma unroll
    for (int k = 0; k < kLanes; ++k) sums[k] *= share;
    to.store(row, Vector<T>::round(sums));
  });
}

// The backward pass of 3×3 windows at stride 2. A thread takes the 2×2 inputs in the corner of one
// window, which lie in that and in the three windows before it.
template <typename T>
__global__ void __launch_bounds__(kThreads, 3) corner_spread_kernel(const AvgPoolParams p) {
  await_inputs();
  if (first_channel() >= p.source.channels) return;
  const AveragingAxis<3, 2> down(p, 0), across(p, 1);
  const auto dy = column<T>(p.source, first_channel());
  const auto dx = column<T>(p.target, first_channel());
  const int corners[kParts] = {corners_of(p, 0), corners_of(p, 1)};

  walk_pixels(p.images, corners, [&](unsigned, Pixel at) {
    Vector<T> gradients[4] = {};
    float shares[4] = {};
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int oy = at.y - w / 2, ox = at.x - w % 2;
      if (unsigned(oy) >= down.outputs || unsigned(ox) >= across.outputs) continue;
      gradients[w] = dy.load((at.image * down.outputs + oy) * across.outputs + ox);
      shares[w] = down.share(oy) * across.share(ox);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int iy = down.start(at.y) + i / 2, ix = across.start(at.x) + i % 2;
      if (unsigned(iy) >= down.inputs || unsigned(ix) >= across.inputs) continue;
      float sums[kLanes] = {};
#pragma unroll
      for (int j = 0; j < 4 * kLanes; ++j) {
        const int w = j / kLanes, k = j % kLanes;
        // An input past a window's first, along an axis, lies in no window before it.
        if ((i & w) == 0) sums[k] = fmaf(gradients[w][k], shares[w], sums[k]);
      }
      dx.store((at.image * down.inputs + iy) * across.inputs + ix, Vector<T>::round(sums));
    }
  });
}

// For one window over the whole map. A block takes some columns of one image.
template <typename T, bool Backward>
__global__ void __launch_bounds__(kThreads, 4) whole_map_kernel(const AvgPoolParams p) {
  const auto from = column<T>(p.source, first_channel());
  const auto to = column<T>(p.target, first_channel());
  const unsigned pixels = p.input_size[0] * p.input_size[1];
  const float share = 1.f / pixels;
  await_inputs();
  for (unsigned image = blockIdx.y; image < p.images; image += gridDim.y) {
    float sums[kLanes] = {};
    const auto add = [&](const Vector<T>& values) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) sums[k] = fmaf(values[k], share, sums[k]);
    };
    if constexpr (Backward) {
      if (!from.data) return;
      add(from.load(image));
      for (unsigned i = threadIdx.y; i < pixels; i += blockDim.y) {
        to.store(image * pixels + i, Vector<T>::round(sums));
      }
    } else {
#pragma unroll 7
      for (unsigned i = threadIdx.y; from.data && i < pixels; i += blockDim.y) {
        add(from.load(image * pixels + i));
      }
      const int left = blockIdx.x * blockDim.x * kLanes;
      sum_over_block<kLanes>(static_cast<T*>(p.target.data) + image * p.target.pitch + left,
                             p.target.channels - left, [&](int k) { return sums[k]; });
    }
  }
}

template <typename T>
void avg_pool(const AvgPoolParams& p, const Context& context) {
  // Backward, a large map is better shared among blocks.
  const bool small = p.input_size[0] * p.input_size[1] <= kThreads;
  if (!p.kernel[0] && p.output_size[0] * p.output_size[1] == 1 && (small || !p.backward)) {
    const Tiling tiling = tile(p.source.channels, 32, lesser<int64_t>(p.images, 65535));
    const auto kernel = p.backward ? whole_map_kernel<T, true> : whole_map_kernel<T, false>;
    return launch(kernel, tiling.grid, tiling.block, context, p);
  }
  with_shape(p, [&](auto shape) {
    constexpr int K = decltype(shape)::kSize, S = decltype(shape)::kStride;
    const int channels = p.source.channels;
    if (!p.backward) {
      const Tiling tiling = tile_pixels(channels, p.images, p.output_size, context);
      launch(avg_pool_kernel<T, K, S, false>, tiling.grid, tiling.block, context, p);
    } else if constexpr (K == 3 && S == 2) {
      const int64_t corners = p.images * corners_of(p, 0) * corners_of(p, 1);
      const Tiling tiling = tile_rows(channels, corners, 1, context);
      launch(corner_spread_kernel<T>, tiling.grid, tiling.block, context, p);
    } else {
      const Tiling tiling = tile_pixels(channels, p.images, p.input_size, context);
      launch(avg_pool_kernel<T, K, S, true>, tiling.grid, tiling.block, context, p);
    }
  });
}

ZOO_KERNEL(avg_pool, AvgPoolParams)

}  // namespace zoo
