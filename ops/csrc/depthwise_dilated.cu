// The dilated 3×3 depthwise convolution at stride 1, with the norms on both sides, and the fields
// and results of depthwise_forward.cu and depthwise_backward.cu.
//
// A thread keeps 4 channels, and takes one pixel at a time: x indexes channels and y pixels. With
// taps so far apart no window is worth keeping, and on a small map most of them lie outside and are
// skipped. The blocks sweep the tensors together, so each way makes one pass over memory, and a
// pixel's other readers find it in the caches.
#include "depthwise.cuh"

namespace zoo {

struct DilatedParams {
  RowsIn x;
  RowsOut z;
  const float* weight;  // (filters, 3, 3)
  const float* affine;
  const float* output_affine;
  double* sums;
  AnyActivation activation;
  AnyActivation output_activation;
  int images;
  int height;
  int width;
  int filters;
  int dilation;
  int lanes;  // A block's threads along the channels: up to 32.
  int partials;
};

struct DilatedBackwardParams {
  RowsIn dy;
  RowsIn z;  // Left out where dz doesn't depend on it.
  RowsIn x;
  RowsOut dx;
  const float* weight;
  const float* affine;
  const float* output_affine;
  const float* output_dx_terms;
  double* sums;
  double* weight_sums;  // (partials, channels, 3, 3)
  AnyActivation activation;
  AnyActivation output_activation;
  int images;
  int height;
  int width;
  int filters;
  int dilation;
  int lanes;
  int partials;
  bool scale_dx;  // Otherwise dx is the gradient of the first norm's output.
};

// conv/depthwise.py knows the channels, and that two blocks fit on a multiprocessor.
constexpr int kChannels = 4, kTaps = 9, kForwardThreads = 256, kBackwardThreads = 192;

// The pixels that the filter reaches from one.
struct Reach {
  unsigned row, down, across;
  bool lines[3], columns[3];

  __device__ __forceinline__ bool holds(int tap) const {
    return lines[tap / 3] && columns[tap % 3];
  }

  // Zeros stand for what is outside the map, or has no tensor.
  template <typename T>
  __device__ __forceinline__ void load(Pack<T, kChannels> (&to)[kTaps],
                                       Column<const T> from) const {
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const unsigned at = row + (t / 3 - 1) * down + (t % 3 - 1) * across;
      to[t] = {};
      if (from.data && holds(t)) to[t] = to[t].load(from.data + uint64_t{at} * from.pitch);
    }
  }
};

// Calls `body(reach)` for each of this thread's pixels.
template <typename Params, typename Body>
__device__ __forceinline__ void walk_reaches(const Params& p, Body body) {
  const unsigned height = p.height, width = p.width, d = p.dilation;
  const unsigned rows = p.images * height * width, step = gridDim.y * blockDim.y;
  for (unsigned row = blockIdx.y * blockDim.y + threadIdx.y; row < rows; row += step) {
    const Pixel at = pixel_at(row, height, width);
    body(Reach{row,
               d * width,
               d,
               {at.y >= d, true, at.y + d < height},
               {at.x >= d, true, at.x + d < width}});
  }
}

template <typename T>
__global__ void __launch_bounds__(kForwardThreads, 2) dilated_kernel(const DilatedParams p) {
  constexpr int N = kChannels;
  using Lane = Pack<T, N>;
  await_inputs();
  const int channels = p.x.channels, channel = (blockIdx.x * blockDim.x + threadIdx.x) * N;
  const auto z = column<T>(p.z, channel);
  const Coefficients<N> scale(p.affine, kScale, channels, channel, 1.f);
  const Coefficients<N> shift(p.affine, kShift, channels, channel);
  const Coefficients<N> gain(p.output_affine, kScale, channels, channel, 1.f);
  const Coefficients<N> lift(p.output_affine, kShift, channels, channel);
  float taps[kTaps][N];
  load_filters(taps, p.weight, channel, p.filters);
  Moments moments[N];
  int count = 0;

  const auto convolve = [&](const Reach& reach) {
    Lane x[kTaps];
    reach.load(x, column<T>(p.x, channel));
    float sums[N] = {};
    with_activation(p.activation, [&](auto activate) {
#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        if (!reach.holds(t)) continue;
#pragma unroll
        for (int k = 0; k < N; ++k) {
          sums[k] = fmaf(activate(fmaf(x[t][k], scale[k], shift[k])), taps[t][k], sums[k]);
        }
      }
    });
    with_activation(p.output_activation, [&](auto activate) {
#pragma unroll
      for (int k = 0; k < N; ++k) sums[k] = activate(fmaf(sums[k], gain[k], lift[k]));
    });
    const Lane result = Lane::round(sums);
    result.store(z.data + uint64_t{reach.row} * z.pitch);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (count == 0) moments[k].origin = result[k];
      moments[k].add(result[k]);
    }
    ++count;
  };
  if (z.data) walk_reaches(p, convolve);
  if (p.sums) {
    store_sums<N>(
        p.sums, channels, [&](int k) { return moments[k].first(count); },
        [&](int k) { return moments[k].second(count); });
  }
}

// It forms dz at each pixel that an input reaches, which gives that input's dx and its terms of dw.
template <typename T>
__global__ void __launch_bounds__(kBackwardThreads, sizeof(T) == 2 ? 2 : 1)
    dilated_backward_kernel(const DilatedBackwardParams p) {
  constexpr int N = kChannels;
  using Lane = Pack<T, N>;
  await_inputs();
  const int channels = p.x.channels, channel = (blockIdx.x * blockDim.x + threadIdx.x) * N;
  const auto inputs = column<T>(p.x, channel);
  const auto dx = column<T>(p.dx, channel);
  const Coefficients<N> scale(p.affine, kScale, channels, channel, 1.f);
  const Coefficients<N> shift(p.affine, kShift, channels, channel);
  const Coefficients<N> mean(p.affine, kMean, channels, channel);
  const Coefficients<N> gain(p.output_dx_terms ? p.output_dx_terms : p.output_affine,
                             p.output_dx_terms ? int{kGradientScale} : int{kScale}, channels,
                             channel, 1.f);
  const Coefficients<N> lift(p.output_affine, kShift, channels, channel);
  const Coefficients<N> slope(p.output_dx_terms, kSlope, channels, channel);
  const Coefficients<N> offset(p.output_dx_terms, kOffset, channels, channel);
  float tap_sums[kTaps][N] = {}, sums[N] = {}, products[N] = {};
  // The registers have no room for the filters.
  __shared__ Pack<float, N> filters[kTaps][kWarp];
  if (threadIdx.y == 0) {
    float taps[kTaps][N];
    load_filters(taps, p.weight, channel, p.filters);
#pragma unroll
    for (int t = 0; t < kTaps; ++t) filters[t][threadIdx.x] = Pack<float, N>::round(taps[t]);
  }
  __syncthreads();

  const auto differentiate = [&](const Reach& reach) {
    const Lane x = Lane::load(inputs.data + uint64_t{reach.row} * inputs.pitch);
    Lane dy[kTaps], z[kTaps];
    reach.load(dy, column<T>(p.dy, channel));
    reach.load(z, column<T>(p.z, channel));
    float active[N], gradients[N] = {};
    with_activation(p.activation, [&](auto activate) {
#pragma unroll
      for (int k = 0; k < N; ++k) active[k] = activate(fmaf(x[k], scale[k], shift[k]));
    });
    with_activation(p.output_activation, [&](auto activate) {
#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        if (!reach.holds(t)) continue;
        const int tap = kTaps - 1 - t;
        const auto weights = filters[tap][threadIdx.x];
#pragma unroll
        for (int k = 0; k < N; ++k) {
          const float g = activate.gradient(dy[t][k], fmaf(z[t][k], gain[k], lift[k]));
          const float dz = fmaf(g, gain[k], fmaf(z[t][k], slope[k], offset[k]));
          gradients[k] = fmaf(dz, weights[k], gradients[k]);
          tap_sums[tap][k] = fmaf(dz, active[k], tap_sums[tap][k]);
        }
      }
    });
    with_activation(p.activation, [&](auto activate) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float g = activate.gradient(gradients[k], fmaf(x[k], scale[k], shift[k]));
        sums[k] += g;
        products[k] = fmaf(g, x[k] - mean[k], products[k]);
        gradients[k] = p.scale_dx ? g * scale[k] : g;
      }
    });
    Lane::round(gradients).store(dx.data + uint64_t{reach.row} * dx.pitch);
  };
  if (dx.data) walk_reaches(p, differentiate);
  if (p.sums) {
    store_sums<N>(
        p.sums, channels, [&](int k) { return sums[k]; }, [&](int k) { return products[k]; });
  }
  const int begin = blockIdx.x * blockDim.x * N;
  sum_over_block<N * kTaps>(p.weight_sums + (int64_t{blockIdx.y} * channels + begin) * kTaps,
                            (channels - begin) * kTaps,
                            [&](int i) { return tap_sums[i % kTaps][i / kTaps]; });
}

template <typename Params>
void launch_dilated(void (*kernel)(Params), int threads, const Params& p, const Context& context) {
  const dim3 grid(ceil_div(p.x.channels, p.lanes * kChannels), p.partials);
  launch(kernel, grid, dim3(p.lanes, threads / p.lanes), context, p);
}

template <typename T>
void depthwise_dilated(const DilatedParams& p, const Context& context) {
  launch_dilated(dilated_kernel<T>, kForwardThreads, p, context);
}

template <typename T>
void depthwise_dilated_backward(const DilatedBackwardParams& p, const Context& context) {
  launch_dilated(dilated_backward_kernel<T>, kBackwardThreads, p, context);
}

ZOO_KERNEL(depthwise_dilated, DilatedParams)
ZOO_KERNEL(depthwise_dilated_backward, DilatedBackwardParams)

}  // namespace zoo
