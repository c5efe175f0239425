// The backward pass of depthwise_forward.cu, which reads dy, z and x and writes dx once.
//
// The window holds dz, which is formed from dy and z through the second norm and its activation.
// One sweep over the strip's own inputs then gives dx, dw and the first norm's sums.
#include "depthwise.cuh"

namespace zoo {

struct DepthwiseBackwardParams {
  RowsIn dy;
  RowsIn z;  // Left out where dz doesn't depend on it.
  RowsIn x;
  RowsOut dx;
  const float* weight;
  const float* affine;
  const float* output_affine;
  const float* output_dx_terms;
  double* sums;
  double* weight_sums;  // (partials, channels, size, size)
  AnyActivation activation;
  AnyActivation output_activation;
  int images;
  int height;
  int width;
  int filters;
  int size;
  int stride;
  int lanes;
  int partials;
  bool scale_dx;     // Otherwise dx is the gradient of the first norm's output.
  bool reads_early;  // Whether only `output_dx_terms` must wait for the kernel before.
};

// An input at offset d from its output's centre meets tap i of the output (d + padding − i) / S
// further. So a strip needs dz of so many outputs before and after it.
template <int K, int S>
struct Halo {
  static constexpr int kBefore = K / 2 / S, kAfter = (K / 2 + S - 1) / S;
  static constexpr int kSpan = kBefore + kColumns + kAfter;
};

// A line brings the window's lowest row of dy and of z, and its own S rows of x.
template <typename T, int K, int S>
using BackwardRing = Ring<T, Stencil<T, K, S>::kChannels, 2 * Halo<K, S>::kSpan + S * S * kColumns,
                          2, S == 1 ? 384 : 256>;

template <typename T, int K, int S>
__global__ void __launch_bounds__(BackwardRing<T, K, S>::kThreads, 1)
    depthwise_backward_kernel(const DepthwiseBackwardParams p) {
  using G = Stencil<T, K, S>;
  using R = BackwardRing<T, K, S>;
  using Lane = typename G::Lane;
  constexpr int N = G::kChannels, kPadding = G::kPadding, kInputs = kColumns * S;
  constexpr int kBefore = Halo<K, S>::kBefore, kAfter = Halo<K, S>::kAfter;
  constexpr int kWarmUp = kBefore + kAfter, kSpan = Halo<K, S>::kSpan;
  if (!p.reads_early) await_inputs();
  const int channels = p.x.channels, channel = G::channel();
  const int output_height = ceil_div(p.height, S), output_width = ceil_div(p.width, S);
  const Coefficients<N> scale(p.affine, kScale, channels, channel, 1.f);
  const Coefficients<N> shift(p.affine, kShift, channels, channel);
  const Coefficients<N> mean(p.affine, kMean, channels, channel);
  const float* dx_terms = p.reads_early ? nullptr : p.output_dx_terms;
  Coefficients<N> gain(dx_terms ? dx_terms : p.output_affine,
                       dx_terms ? int{kGradientScale} : int{kScale}, channels, channel, 1.f);
  const Coefficients<N> lift(p.output_affine, kShift, channels, channel);
  Coefficients<N> slope(dx_terms, kSlope, channels, channel);
  Coefficients<N> offset(dx_terms, kOffset, channels, channel);
  float taps[G::kTaps][N], tap_sums[G::kTaps][N] = {}, sums[N] = {}, products[N] = {};
  load_filters(taps, p.weight, channel, p.filters);

  const auto walk = [&](int left, Line<kAfter> line, int steps) {
    const Strip<kSpan, kBefore, kAfter> outputs(left - kBefore, output_width);
    const Strip<kInputs> inputs(left * S, p.width);
    float window[kWarmUp + 1][kSpan][N] = {};
    const auto input_row = [&](Line<kAfter> at, int d) {
      return (unsigned(at.image) * p.height + at.y * S + d) * p.width;
    };
    const auto fetch = [&](typename R::Stage stage, Line<kAfter> at, int step) {
      if (unsigned(at.image) >= p.images) return;
      if (at.y + kAfter < output_height) {
        const unsigned row = (unsigned(at.image) * output_height + at.y + kAfter) * output_width;
        stage.fetch(outputs, p.dy, row, channel);
        stage.from(kSpan).fetch(outputs, p.z, row, channel);
      }
#pragma unroll
      for (int d = 0; d < S; ++d) {
        if (step < kWarmUp || unsigned(at.y * S + d) >= p.height) continue;
        stage.from(2 * kSpan + d * kInputs).fetch(inputs, p.x, input_row(at, d), channel);
      }
    };
    const auto sweep = [&](typename R::Stage stage, Line<kAfter> at) {
#pragma unroll
      for (int d = 0; d < S; ++d) {
        if (d > 0 && at.y * S + d >= p.height) break;
        // Calls `body(c, k, tap, dz)` for each pair of an input and an output that meet.
        const auto each_tap = [&](auto body) {
#pragma unroll
          for (int t = 0; t < G::kTaps; ++t) {
#pragma unroll
            for (int i = 0; i < kInputs * N; ++i) {
              const int c = i / N, below = d + kPadding - t / K, beside = c + kPadding - t % K;
              if (below % S || beside % S) continue;
              body(c, i % N, t, window[below / S + kBefore][beside / S + kBefore][i % N]);
            }
          }
        };
        float gradients[kInputs][N] = {}, active[kInputs][N];
        each_tap([&](int c, int k, int t, float dz) {
          gradients[c][k] = fmaf(dz, taps[t][k], gradients[c][k]);
        });
        inputs.zero_outside(gradients);
        const auto x = stage.from(2 * kSpan + d * kInputs);
        Lane results[kInputs];
        with_activation(p.activation, [&](auto activate) {
#pragma unroll
          for (int c = 0; c < kInputs; ++c) {
#pragma unroll
            for (int k = 0; k < N; ++k) {
              const float value = fmaf(x[c][k], scale[k], shift[k]);
              const float g = activate.gradient(gradients[c][k], value);
              active[c][k] = activate(value);
              sums[k] += g;
              products[k] = fmaf(g, x[c][k] - mean[k], products[k]);
              gradients[c][k] = p.scale_dx ? g * scale[k] : g;
            }
            results[c] = Lane::round(gradients[c]);
          }
        });
        inputs.template write<T>(p.dx, input_row(at, d), channel,
                                 [&](int c, T* dx) { results[c].store(dx); });
        inputs.zero_outside(active);
        each_tap([&](int c, int k, int t, float dz) {
          tap_sums[t][k] = fmaf(dz, active[c][k], tap_sums[t][k]);
        });
      }
    };
    const auto take = [&](typename R::Stage stage, Line<kAfter> at, int step) {
      if (p.reads_early && step == -1) {
        await_inputs();
        gain = {p.output_dx_terms, kGradientScale, channels, channel};
        slope = {p.output_dx_terms, kSlope, channels, channel};
        offset = {p.output_dx_terms, kOffset, channels, channel};
      }
      const bool real = unsigned(at.image) < p.images;
      if (real && at.y + kAfter < output_height) {
        const auto dy = stage, z = stage.from(kSpan);
        with_activation(p.output_activation, [&](auto activate) {
#pragma unroll
          for (int i = 0; i < kSpan * N; ++i) {
            const int j = i / N, k = i % N;
            const float g = activate.gradient(dy[j][k], fmaf(z[j][k], gain[k], lift[k]));
            window[kWarmUp][j][k] = fmaf(g, gain[k], fmaf(z[j][k], slope[k], offset[k]));
          }
        });
        outputs.zero_outside(window[kWarmUp]);
      } else {
        clear(window[kWarmUp]);
      }
      if (real && step >= kWarmUp && at.y >= 0) sweep(stage, at);
      slide<1>(window);
    };
    R::walk(line, steps, output_height, fetch, take);
  };
  walk_ranges<kAfter, kWarmUp>(p.images, output_height, output_width, channel >= channels, walk);
  if (p.sums) {
    store_sums<N, R>(
        p.sums, channels, [&](int k) { return sums[k]; }, [&](int k) { return products[k]; });
  }
  // A thread's filters lie side by side in the weight, so one reduction takes all their taps.
  const int begin = blockIdx.x * blockDim.x * N;
  sum_over_block<N * G::kTaps, R>(
      p.weight_sums + (int64_t{blockIdx.y} * channels + begin) * G::kTaps,
      (channels - begin) * G::kTaps, [&](int i) { return tap_sums[i % G::kTaps][i / G::kTaps]; });
}

template <typename T>
void depthwise_backward(const DepthwiseBackwardParams& p, const Context& context) {
  with_stencil(p, [&](auto size, auto stride) {
    constexpr int K = decltype(size)::value, S = decltype(stride)::value;
    constexpr int kTermBytes = Stencil<T, K, S>::kChannels * K * K * sizeof(float);
    BackwardRing<T, K, S>::launch(depthwise_backward_kernel<T, K, S>, p, kTermBytes, context);
  });
}

ZOO_KERNEL(depthwise_backward, DepthwiseBackwardParams)

}  // namespace zoo
