// Squeeze-and-excite's passes over the maps: y = a·gate, where a = act(scale·x + shift) and the
// gate is a function of each image's mean of a.
//
// Threads take their data as segments.cuh says. Forward, `squeeze` reads x, and
// `excite` reads x and writes y. Backward, `excite_sums` reads dy and x, and `excite_backward`
// reads both again and writes dx. The norm's sums depend on the gradient of the mean, which is
// known only after the first of those. They are linear in it, so that pass sums their terms for
// each image, and `excite_totals` combines them.
#include "activation.cuh"
#include "segments.cuh"

namespace zoo {

struct ExciteParams {
  RowsIn x;
  RowsIn dy;
  RowsOut result;
  const float* affine;
  const float* dx_terms;
  const float* gate;           // (images, channels)
  const float* gate_slope;     // The gate's derivative.
  const float* mean_gradient;  // (images, channels)
  float* terms;                // (segments, 1 or kTerms, images, channels)
  AnyActivation activation;
  int images;
  int pixels;  // Of one image.
  int segments;
};

struct ExciteTotalsParams {
  const float* terms;
  const float* gate;
  const float* mean_gradient;
  double* sums;  // (partials, 2, channels)
  int images;
  int pixels;
  int channels;
  int partials;
};

// With d for the activation's derivative and c for x − mean: the gradient of the gate's input, and
// the sums of dy·d, dy·d·c, d and d·c.
enum Term { kGateGradient, kDy, kDyCentred, kOpen, kOpenCentred, kTerms };

template <typename T>
struct Excited : Segment<ExciteParams> {
  // Calls `body(activate, row, x, dy)` for each of this thread's rows.
  template <bool ReadsDy, typename Body>
  __device__ __forceinline__ void walk(Body body) const {
    constexpr int kUnroll = (ReadsDy ? 6 : 8) / sizeof(T);
    if (!inside) return;
    const auto x = column<T>(p.x, channel), dy = column<T>(p.dy, channel);
    with_activation(p.activation, [&](auto activate) {
      Vector<T> xs[kUnroll], dys[kUnroll] = {};
      each_row<kUnroll>(
          [&](int u, unsigned row) {
            xs[u] = x.load(row);
            if (ReadsDy) dys[u] = dy.load(row);
          },
          [&](int u, unsigned row) { body(activate, row, xs[u], dys[u]); });
    });
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    squeeze_kernel(const __grid_constant__ ExciteParams p) {
  walk_segments(p, true, [&](const Segment<ExciteParams>& segment) {
    const Excited<T> at{segment};
    const auto scale = at.by_channel(p.affine, kScale), shift = at.by_channel(p.affine, kShift);
    float sums[kLanes] = {};
    at.template walk<false>([&](auto activate, unsigned, const Vector<T>& x, const Vector<T>&) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) sums[k] += activate(fmaf(x[k], scale[k], shift[k]));
    });
    const float share = 1.f / p.pixels;
    at.store_term(p.terms, 0, 1, [&](int k) { return sums[k] * share; });
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    excite_kernel(const __grid_constant__ ExciteParams p) {
  walk_segments(p, false, [&](const Segment<ExciteParams>& segment) {
    const Excited<T> at{segment};
    const auto scale = at.by_channel(p.affine, kScale), shift = at.by_channel(p.affine, kShift);
    const auto gate = at.by_image(p.gate);
    const auto y = column<T>(p.result, at.channel);
    at.template walk<false>([&](auto activate, unsigned row, const Vector<T>& x, const Vector<T>&) {
      float results[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        results[k] = activate(fmaf(x[k], scale[k], shift[k])) * gate[k];
      }
      y.store(row, Vector<T>::round(results));
    });
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    excite_sums_kernel(const __grid_constant__ ExciteParams p) {
  walk_segments(p, true, [&](const Segment<ExciteParams>& segment) {
    const Excited<T> at{segment};
    const auto scale = at.by_channel(p.affine, kScale), shift = at.by_channel(p.affine, kShift);
    const auto mean = at.by_channel(p.affine, kMean);
    float sums[kTerms][kLanes] = {};
    at.template walk<true>([&](auto activate, unsigned, const Vector<T>& x, const Vector<T>& dy) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const float value = fmaf(x[k], scale[k], shift[k]), open = activate.gradient(1.f, value);
        const float centred = (x[k] - mean[k]) * open;
        sums[kGateGradient][k] = fmaf(dy[k], activate(value), sums[kGateGradient][k]);
        sums[kDy][k] = fmaf(dy[k], open, sums[kDy][k]);
        sums[kDyCentred][k] = fmaf(dy[k], centred, sums[kDyCentred][k]);
        sums[kOpen][k] += open;
        sums[kOpenCentred][k] += centred;
      }
    });
    const auto gate_slope = at.by_image(p.gate_slope);
#pragma unroll
    for (int term = kTerms - 1; term >= 0; --term) {
      at.store_term(p.terms, term, kTerms, [&](int k) {
        return term == kGateGradient ? sums[term][k] * gate_slope[k] : sums[term][k];
      });
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    excite_backward_kernel(const __grid_constant__ ExciteParams p) {
  walk_segments(p, false, [&](const Segment<ExciteParams>& segment) {
    const Excited<T> at{segment};
    const auto scale = at.by_channel(p.affine, kScale), shift = at.by_channel(p.affine, kShift);
    const auto slope = at.by_channel(p.dx_terms, kSlope),
               offset = at.by_channel(p.dx_terms, kOffset);
    const auto gate = at.by_image(p.gate), mean_gradient = at.by_image(p.mean_gradient);
    const auto dx = column<T>(p.result, at.channel);
    const float share = 1.f / p.pixels;
    at.template walk<true>(
        [&](auto activate, unsigned row, const Vector<T>& x, const Vector<T>& dy) {
          float results[kLanes];
#pragma unroll
          for (int k = 0; k < kLanes; ++k) {
            const float da = fmaf(dy[k], gate[k], mean_gradient[k] * share);
            const float g = activate.gradient(da, fmaf(x[k], scale[k], shift[k]));
            results[k] = fmaf(g, scale[k], fmaf(x[k], slope[k], offset[k]));
          }
          dx.store(row, Vector<T>::round(results));
        });
  });
}

// A thread takes one channel of one share of the images.
__global__ void __launch_bounds__(kThreads) excite_totals_kernel(const ExciteTotalsParams p) {
  await_inputs();
  const int channel = blockIdx.x * kThreads + threadIdx.x;
  if (channel >= p.channels) return;
  const int64_t plane = int64_t{p.images} * p.channels;
  double sum = 0, product = 0;
#pragma unroll 4
  for (int image = blockIdx.y; image < p.images; image += gridDim.y) {
    const int64_t at = int64_t{image} * p.channels + channel;
    const float *terms = p.terms + at, gate = p.gate[at], lift = p.mean_gradient[at] / p.pixels;
    sum += fmaf(gate, terms[kDy * plane], lift * terms[kOpen * plane]);
    product += fmaf(gate, terms[kDyCentred * plane], lift * terms[kOpenCentred * plane]);
  }
  p.sums[int64_t{blockIdx.y} * 2 * p.channels + channel] = sum;
  p.sums[(int64_t{blockIdx.y} * 2 + 1) * p.channels + channel] = product;
}

template <typename T>
void squeeze(const ExciteParams& p, const Context& context) {
  launch_segments(squeeze_kernel<T>, p, context);
}

template <typename T>
void excite(const ExciteParams& p, const Context& context) {
  launch_segments(excite_kernel<T>, p, context);
}

template <typename T>
void excite_sums(const ExciteParams& p, const Context& context) {
  launch_segments(excite_sums_kernel<T>, p, context);
}

template <typename T>
void excite_backward(const ExciteParams& p, const Context& context) {
  launch_segments(excite_backward_kernel<T>, p, context);
}

template <typename>
void excite_totals(const ExciteTotalsParams& p, const Context& context) {
  launch(excite_totals_kernel, dim3(ceil_div(p.channels, kThreads), p.partials), kThreads, context,
         p);
}

ZOO_KERNEL(squeeze, ExciteParams)
ZOO_KERNEL(excite, ExciteParams)
ZOO_KERNEL(excite_sums, ExciteParams)
ZOO_KERNEL(excite_backward, ExciteParams)
ZOO_KERNEL(excite_totals, ExciteTotalsParams)

}  // namespace zoo
