// LayerNorm over the channels of each pixel, in one pass forward and one backward.
//
// A thread keeps 8 channels, and a block spans the whole row. Its width is a power of two up to a
// warp, or whole warps, so that a row is summed by shuffles. The variance is taken about the mean.
//
// A call in 16 bits may have x in float32, and then dx too.
#include "mixed.cuh"

namespace zoo {

struct LayerNormParams {
  RowsIn x;
  RowsOut y;
  const float* wide_x;
  float* wide_y;
  const float* weight;
  const float* bias;
  float* statistics;  // (rows, 2): the mean and the inverse deviation.
  int64_t rows;
  int width;  // The channels without their padding.
  float eps;
};

struct LayerNormBackwardParams {
  RowsIn x;
  RowsIn dy;
  RowsOut dx;
  const float* wide_x;
  const float* wide_dy;
  float* wide_dx;
  const float* weight;
  const float* statistics;
  double* sums;  // (partials, 2, channels), of the weight's and the bias's gradients.
  int64_t rows;
  int width;
  int partials;
};

__host__ __device__ constexpr int padded(int width) { return ceil_div(width, kLanes) * kLanes; }

// Each value becomes its sum over threadIdx.x. Every thread of the block must call it.
template <int N>
__device__ __forceinline__ void sum_over_row(float (&values)[N]) {
  for (int bit = 1; bit < lesser<int>(blockDim.x, kWarp); bit *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(~0u, values[i], bit);
  }
  if (blockDim.x <= kWarp) return;
  __shared__ float totals[kThreads / kWarp][N];
  const int warps = blockDim.x / kWarp, first = threadIdx.y * warps;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (threadIdx.x % kWarp == 0) totals[first + threadIdx.x / kWarp][i] = values[i];
    values[i] = 0.f;
  }
  __syncthreads();
  for (int warp = first; warp < first + warps; ++warp) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += totals[warp][i];
  }
}

// This thread's part of a parameter, with zeros past the width.
__device__ __forceinline__ Vector<float> parameter(const float* all, int width, float missing) {
  float values[kLanes];
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    const int channel = first_channel() + k;
    values[k] = channel >= width ? 0.f : all ? all[channel] : missing;
  }
  return Vector<float>::round(values);
}

template <typename T, bool WideX>
__global__ void __launch_bounds__(kThreads, 3) layer_norm_kernel(const LayerNormParams p) {
  using X = std::conditional_t<WideX, float, T>;
  constexpr int kUnroll = 8 / sizeof(X);
  const int channel = first_channel(), channels = padded(p.width);
  const auto x = mixed_column<T, WideX>(p.x, p.wide_x, channels, channel).widest();
  const auto y = mixed_column<T, true>(p.y, p.wide_y, channels, channel);
  await_inputs();
  const auto weight = parameter(p.weight, p.width, 1.f), bias = parameter(p.bias, p.width, 0.f);
  const float share = 1.f / p.width;
  const unsigned rows = p.rows;
  walk_rows<kUnroll>(rows, [&](unsigned first) {
    Vector<X> xs[kUnroll];
    float means[kUnroll] = {}, squares[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) xs[u] = x.load_or_zero(first + u * blockDim.y, rows);
#pragma unroll
    for (int i = 0; i < kUnroll * kLanes; ++i) means[i / kLanes] += xs[i / kLanes][i % kLanes];
    sum_over_row(means);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      means[u] *= share;
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const float centred = xs[u][k] - means[u];
        if (channel + k < p.width) squares[u] = fmaf(centred, centred, squares[u]);
      }
    }
    sum_over_row(squares);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      if (row >= rows) break;
      const float inverse = rsqrtf(fmaf(squares[u], share, p.eps));
      float results[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        results[k] = fmaf((xs[u][k] - means[u]) * inverse, weight[k], bias[k]);
      }
      y.store(row, results);
      if (p.statistics && channel == 0) {
        Vector<float, 2>::round({means[u], inverse}).store(p.statistics + uint64_t{row} * 2);
      }
    }
  });
}

template <typename T, bool Wide, bool WideX>
__global__ void __launch_bounds__(kThreads, 2)
    layer_norm_backward_kernel(const LayerNormBackwardParams p) {
  using X = std::conditional_t<WideX, float, T>;
  constexpr int kUnroll = Wide ? 2 : 8 / sizeof(T);
  const int channel = first_channel(), channels = padded(p.width);
  const auto x = mixed_column<T, WideX>(p.x, p.wide_x, channels, channel).widest();
  const auto dx = mixed_column<T, WideX>(p.dx, p.wide_dx, channels, channel).widest();
  const auto dy = mixed_column<T, Wide>(p.dy, p.wide_dy, channels, channel);
  await_inputs();
  const auto weight = parameter(p.weight, p.width, 1.f);
  const float share = 1.f / p.width;
  float weight_sums[kLanes] = {}, bias_sums[kLanes] = {};
  const unsigned rows = p.rows;
  walk_rows<kUnroll, true>(rows, [&](unsigned first) {
    Vector<X> xs[kUnroll];
    MixedVector<T, Wide> dys[kUnroll] = {};
    Vector<float, 2> statistics[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      xs[u] = x.load_or_zero(row, rows);
      if (row >= rows) continue;
      dys[u] = dy.load(row);
      statistics[u] = Vector<float, 2>::load(p.statistics + uint64_t{row} * 2);
    }
    const auto normalised = [&](int u, int k) {
      return (xs[u][k] - statistics[u][0]) * statistics[u][1];
    };
    float sums[2 * kUnroll] = {};  // For each row, of g and g·normalised, where g = weight·dy.
#pragma unroll
    for (int i = 0; i < kUnroll * kLanes; ++i) {
      const int u = i / kLanes, k = i % kLanes;
      const float product = dys[u][k] * normalised(u, k);
      weight_sums[k] += product, bias_sums[k] += dys[u][k];
      sums[2 * u] = fmaf(dys[u][k], weight[k], sums[2 * u]);
      sums[2 * u + 1] = fmaf(product, weight[k], sums[2 * u + 1]);
    }
    sum_over_row(sums);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      if (!dx.data || row >= rows) break;
      float results[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const float shared = share * fmaf(normalised(u, k), sums[2 * u + 1], sums[2 * u]);
        const float result = statistics[u][1] * fmaf(dys[u][k], weight[k], -shared);
        results[k] = channel + k < p.width ? result : 0.f;
      }
      dx.store(row, Vector<X>::round(results));
    }
  });
  store_sums<kLanes>(
      p.sums, channels, [&](int k) { return weight_sums[k]; }, [&](int k) { return bias_sums[k]; });
}

inline dim3 whole_rows(int channels) {
  const int columns = ceil_div(channels, kLanes);
  int width = 1;
  while (width < columns) width += lesser(width, kWarp);
  return dim3(width, kThreads / width);
}

template <typename T>
void layer_norm(const LayerNormParams& p, const Context& context) {
  const dim3 block = whole_rows(p.width);
  const int64_t steps = ceil_div(p.rows, block.y * 8 / (p.wide_x ? sizeof(float) : sizeof(T)));
  const int64_t each = ceil_div(steps, 12 * context.multiprocessors);
  with_wide<T>(p.wide_x, [&](auto wide) {
    launch(layer_norm_kernel<T, decltype(wide)::value>, dim3(1, ceil_div(steps, each)), block,
           context, p);
  });
}

template <typename T>
void layer_norm_backward(const LayerNormBackwardParams& p, const Context& context) {
  with_wide<T>(p.wide_dy || p.wide_x, [&](auto wide) {
    constexpr bool kWide = decltype(wide)::value;
    const auto kernel = p.wide_x ? layer_norm_backward_kernel<T, kWide, kWide>
                                 : layer_norm_backward_kernel<T, kWide, false>;
    launch(kernel, dim3(1, p.partials), whole_rows(p.width), context, p);
  });
}

ZOO_KERNEL(layer_norm, LayerNormParams)
ZOO_KERNEL(layer_norm_backward, LayerNormBackwardParams)

}  // namespace zoo
