// z = conv(act(scale·x + shift)), which reads x and writes z once. depthwise.cuh maps the threads.
//
// While storing, it takes z's moments, or applies a second norm that is fixed, and its activation.
#include "depthwise.cuh"

namespace zoo {

struct DepthwiseParams {
  RowsIn x;
  RowsOut z;
  const float* weight;  // (filters, size, size)
  const float* affine;
  const float* output_affine;
  double* sums;
  AnyActivation activation;
  AnyActivation output_activation;
  int images;
  int height;
  int width;
  int filters;
  int size;
  int stride;
  int lanes;  // A block's threads along the channels.
  int partials;
  bool reads_early;  // Whether only `affine` must wait for the kernel before.
};

// A line brings the S lowest rows of its windows.
template <typename T, int K, int S>
using ForwardRing =
    Ring<T, Stencil<T, K, S>::kChannels, S*((kColumns - 1) * S + K), S == 1 ? 4 : 2, 384>;

template <typename T, int K, int S>
__global__ void __launch_bounds__(ForwardRing<T, K, S>::kThreads, 1)
    depthwise_kernel(const DepthwiseParams p) {
  using G = Stencil<T, K, S>;
  using R = ForwardRing<T, K, S>;
  using Lane = typename G::Lane;
  constexpr int N = G::kChannels, W = kColumns, kPadding = G::kPadding;
  constexpr int kSpan = (W - 1) * S + K, kLead = ceil_div(kPadding, S), kWarmUp = (K - 1) / S;
  if (!p.reads_early) await_inputs();
  const int channels = p.x.channels, channel = G::channel();
  const int output_height = ceil_div(p.height, S), output_width = ceil_div(p.width, S);
  Coefficients<N> scale(p.reads_early ? nullptr : p.affine, kScale, channels, channel, 1.f);
  Coefficients<N> shift(p.reads_early ? nullptr : p.affine, kShift, channels, channel);
  const Coefficients<N> gain(p.output_affine, kScale, channels, channel, 1.f);
  const Coefficients<N> lift(p.output_affine, kShift, channels, channel);
  float taps[G::kTaps][N];
  load_filters(taps, p.weight, channel, p.filters);
#pragma unroll
  for (int i = 0; i < G::kTaps * N; ++i) taps[i / N][i % N] *= gain[i % N];
  Moments moments[N];
  int count = 0;

  const auto walk = [&](int left, Line<kLead> line, int steps) {
    const Strip<kSpan, kPadding, kPadding + 1 - S> inputs(left * S - kPadding, p.width);
    const Strip<W> outputs(left, output_width);
    float window[K][kSpan][N] = {};
    const auto input_y = [&](Line<kLead> at, int d) -> unsigned {
      return at.y * S + kPadding - (S - 1) + d;
    };
    const auto fetch = [&](typename R::Stage stage, Line<kLead> at, int) {
      if (unsigned(at.image) >= p.images) return;
#pragma unroll
      for (int d = 0; d < S; ++d) {
        const unsigned y = input_y(at, d), row = (unsigned(at.image) * p.height + y) * p.width;
        if (y < p.height) stage.from(d * kSpan).fetch(inputs, p.x, row, channel);
      }
    };
    const auto convolve = [&](Line<kLead> at) {
      float sums[W][N];
#pragma unroll
      for (int i = 0; i < W * N; ++i) {
        const int c = i / N, k = i % N;
        sums[c][k] = lift[k];
#pragma unroll
        for (int t = 0; t < G::kTaps; ++t) {
          sums[c][k] = fmaf(window[t / K][c * S + t % K][k], taps[t][k], sums[c][k]);
        }
      }
      with_activation(p.output_activation, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < W * N; ++i) sums[i / N][i % N] = activate(sums[i / N][i % N]);
      });
      const unsigned row = (unsigned(at.image) * output_height + at.y) * output_width;
      if (count == 0) {
#pragma unroll
        for (int k = 0; k < N; ++k) moments[k].origin = sums[0][k];
      }
      outputs.template write<T>(p.z, row, channel, [&](int c, T* z) {
        const Lane result = Lane::round(sums[c]);
        result.store(z);
#pragma unroll
        for (int k = 0; k < N; ++k) moments[k].add(result[k]);
      });
      count += min(W, outputs.count);
    };
    const auto take = [&](typename R::Stage stage, Line<kLead> at, int step) {
      if (p.reads_early && step == -1) {
        await_inputs();
        scale = {p.affine, kScale, channels, channel, 1.f};
        shift = {p.affine, kShift, channels, channel};
      }
      const bool real = unsigned(at.image) < p.images;
#pragma unroll
      for (int d = 0; d < S; ++d) {
        auto& row = window[K - S + d];
        if (!real || input_y(at, d) >= p.height) {
          clear(row);
          continue;
        }
        with_activation(p.activation, [&](auto activate) {
#pragma unroll
          for (int i = 0; i < kSpan * N; ++i) {
            const int j = i / N, k = i % N;
            row[j][k] = activate(fmaf(stage[d * kSpan + j][k], scale[k], shift[k]));
          }
        });
        inputs.zero_outside(row);
      }
      if (real && step >= kWarmUp && at.y >= 0) convolve(at);
      slide<S>(window);
    };
    R::walk(line, steps, output_height, fetch, take);
  };
  walk_ranges<kLead, kWarmUp>(p.images, output_height, output_width, channel >= channels, walk);
  if (p.sums) {
    store_sums<N, R>(
        p.sums, channels, [&](int k) { return moments[k].first(count); },
        [&](int k) { return moments[k].second(count); });
  }
}

template <typename T>
void depthwise(const DepthwiseParams& p, const Context& context) {
  with_stencil(p, [&](auto size, auto stride) {
    constexpr int K = decltype(size)::value, S = decltype(stride)::value;
    ForwardRing<T, K, S>::launch(depthwise_kernel<T, K, S>, p, 2 * sizeof(double), context);
  });
}

ZOO_KERNEL(depthwise, DepthwiseParams)

}  // namespace zoo
