// Norms whose coefficients belong to one image: y = rectify(keep·act(scale·x + shift) + addend).
//
// Threads take their data as segments.cuh says. Forward, `image_moments` reads x, and `image_norm`
// reads x and the addend and writes y. Backward, one pass takes the sums of g and g·(x − mean),
// where g is dy behind both activations, and a second gives dx. Where the coefficients don't depend
// on x, one pass does both. The small steps between the passes are in group_statistics.cu.
//
// A response norm may take gelu(x + gelu_bias) for its input, which each pass then computes again.
// It has no other activation and no addend.
#include "activation.cuh"
#include "mixed.cuh"
#include "segments.cuh"

namespace zoo {

struct ImageMomentsParams {
  RowsIn x;
  const float* gelu_bias;
  double* sums;  // (segments, 2, images, channels)
  int images;
  int pixels;  // Of one image.
  int segments;
};

struct ImageNormParams {
  RowsIn x;
  RowsIn addend;
  RowsOut y;
  const float* wide_addend;
  float* wide_y;
  const float* affine;  // (rows of `Affine`, images, channels)
  const float* gelu_bias;
  const float* keep;  // Stochastic depth's factor for each image.
  uint8_t* mask;
  AnyActivation activation;
  MaskedActivation rectifier;
  int images;
  int pixels;
  int segments;
};

struct ImageNormBackwardParams {
  RowsIn x;
  RowsIn dy;
  RowsOut dx;
  RowsOut addend_gradient;
  const float* wide_dy;
  float* wide_addend_gradient;
  const float* affine;
  const float* dx_terms;  // (2, images, channels): the slope and the offset.
  const float* gelu_bias;
  const float* keep;
  const uint8_t* mask;
  float* sums;  // (segments, 2, images, channels)
  AnyActivation activation;
  int images;
  int pixels;
  int segments;
};

// The norm's input, in one of a thread's channels.
template <bool HasGelu>
struct Input {
  Vector<float> bias;

  template <typename Params>
  __device__ __forceinline__ explicit Input(const Segment<Params>& at)
      : bias(at.by_channel(HasGelu ? at.p.gelu_bias : nullptr, 0)) {}

  __device__ __forceinline__ float operator()(float x, int k) const {
    return HasGelu ? Gelu{}(x + bias[k]) : x;
  }
};

template <typename T, bool HasGelu>
__global__ void __launch_bounds__(kThreads, 2)
    image_moments_kernel(const __grid_constant__ ImageMomentsParams p) {
  walk_segments(p, true, [&](const Segment<ImageMomentsParams>& at) {
    constexpr int kUnroll = 16 / sizeof(T);
    Moments moments[kLanes];
    int count = 0;
    if (at.inside) {
      const auto x = column<T>(p.x, at.channel);
      const Input<HasGelu> input(at);
      Vector<T> xs[kUnroll];
      at.each_row<kUnroll>([&](int u, unsigned row) { xs[u] = x.load(row); },
                           [&](int u, unsigned) {
#pragma unroll
                             for (int k = 0; k < kLanes; ++k) {
                               const float value = input(xs[u][k], k);
                               // A response norm takes no variance.
                               if (!HasGelu && u == 0 && count == 0) moments[k].origin = value;
                               moments[k].add(value);
                             }
                             ++count;
                           });
    }
    at.store_term(p.sums, 0, 2, [&](int k) { return moments[k].first(count); });
    at.store_term(p.sums, 1, 2, [&](int k) { return moments[k].second(count); });
  });
}

// So many rows keep about 128 bytes of each thread's loads under way.
template <typename T, bool Wide>
constexpr int kMixedUnroll = Wide ? 2 : 8 / sizeof(T);

template <typename Params>
__device__ __forceinline__ uint64_t mask_index(const Segment<Params>& at, unsigned row) {
  return uint64_t{row} * (at.p.x.channels / kLanes) + at.channel / kLanes;
}

template <typename T, bool Wide, bool HasGelu>
__global__ void __launch_bounds__(kThreads, 2)
    image_norm_kernel(const __grid_constant__ ImageNormParams p) {
  walk_segments(p, false, [&](const Segment<ImageNormParams>& at) {
    constexpr int kUnroll = kMixedUnroll<T, Wide>;
    if (!at.inside) return;
    const auto x = column<T>(p.x, at.channel);
    const auto addend = mixed_column<T, Wide>(p.addend, p.wide_addend, p.x.channels, at.channel);
    const auto y = mixed_column<T, Wide>(p.y, p.wide_y, p.x.channels, at.channel);
    const auto scale = at.by_image(p.affine, kScale), shift = at.by_image(p.affine, kShift);
    const float keep = p.keep ? p.keep[at.image] : 1.f;
    const Activate rectify(p.rectifier);
    const Input<HasGelu> input(at);
    Vector<T> xs[kUnroll];
    MixedVector<T, Wide> addends[kUnroll];
    const auto load = [&](int u, unsigned row) {
      xs[u] = x.load(row), addends[u] = addend.load(row);
    };
    at.each_row<kUnroll>(load, [&](int u, unsigned row) {
      float values[kLanes];
      const auto apply = [&](auto activate) {
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          values[k] = activate(fmaf(input(xs[u][k], k), scale[k], shift[k]));
        }
      };
      HasGelu ? apply(Identity{}) : with_activation(p.activation, apply);
      if (!HasGelu && addend.exists()) {
        unsigned mask = 0;
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          const float sum = fmaf(values[k], keep, addends[u][k]);
          mask |= rectify.open(sum) << k;
          values[k] = rectify(sum);
        }
        if (p.mask) p.mask[mask_index(at, row)] = mask;
      }
      y.store(row, values);
    });
  });
}

template <typename T, bool Wide>
__global__ void __launch_bounds__(kThreads, 2)
    image_norm_backward_kernel(const __grid_constant__ ImageNormBackwardParams p) {
  // The second pass starts where the first one ended.
  walk_segments(p, !p.dx_terms, [&](const Segment<ImageNormBackwardParams>& at) {
    constexpr int kUnroll = kMixedUnroll<T, Wide>;
    float sums[kLanes] = {}, products[kLanes] = {};
    if (at.inside) {
      const int channels = p.x.channels;
      const auto x = column<T>(p.x, at.channel);
      const auto dx = column<T>(p.dx, at.channel);
      const auto dy = mixed_column<T, Wide>(p.dy, p.wide_dy, channels, at.channel);
      const auto second =
          mixed_column<T, Wide>(p.addend_gradient, p.wide_addend_gradient, channels, at.channel);
      const auto scale = at.by_image(p.affine, kScale), shift = at.by_image(p.affine, kShift);
      const auto mean = at.by_image(p.affine, kMean);
      const auto slope = at.by_image(p.dx_terms, 0), offset = at.by_image(p.dx_terms, 1);
      const float keep = p.keep ? p.keep[at.image] : 1.f;
      Vector<T> xs[kUnroll];
      MixedVector<T, Wide> dys[kUnroll];
      unsigned masks[kUnroll];
      const auto load = [&](int u, unsigned row) {
        xs[u] = x.load(row), dys[u] = dy.load(row);
        masks[u] = p.mask ? p.mask[mask_index(at, row)] : 0xff;
      };
      at.each_row<kUnroll>(load, [&](int u, unsigned row) {
        float g[kLanes];
#pragma unroll
        for (int k = 0; k < kLanes; ++k) g[k] = masks[u] >> k & 1 ? dys[u][k] : 0.f;
        second.store(row, g);
        with_activation(p.activation, [&](auto activate) {
#pragma unroll
          for (int k = 0; k < kLanes; ++k) {
            g[k] = activate.gradient(g[k] * keep, fmaf(xs[u][k], scale[k], shift[k]));
          }
        });
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          const float centred = xs[u][k] - mean[k];
          sums[k] += g[k], products[k] = fmaf(g[k], centred, products[k]);
          g[k] = fmaf(g[k], scale[k], fmaf(centred, slope[k], offset[k]));
        }
        if (dx.data) dx.store(row, Vector<T>::round(g));
      });
    }
    if (p.sums) {
      at.store_term(p.sums, 0, 2, [&](int k) { return sums[k]; });
      at.store_term(p.sums, 1, 2, [&](int k) { return products[k]; });
    }
  });
}

// Its second pass takes dx behind the GELU, and the first of its sums is that of dx.
template <typename T, bool Wide, bool Second>
__global__ void __launch_bounds__(kThreads, 2)
    gelu_response_backward_kernel(const __grid_constant__ ImageNormBackwardParams p) {
  walk_segments(p, !Second, [&](const Segment<ImageNormBackwardParams>& at) {
    constexpr int kUnroll = kMixedUnroll<T, Wide>;
    float sums[kLanes] = {}, products[kLanes] = {};
    if (at.inside) {
      const auto x = column<T>(p.x, at.channel);
      const auto dx = column<T>(p.dx, at.channel);
      const auto dy = mixed_column<T, Wide>(p.dy, p.wide_dy, p.x.channels, at.channel);
      const auto scale = at.by_image(p.affine, kScale), slope = at.by_image(p.dx_terms, 0);
      const Input<true> input(at);
      Vector<T> xs[kUnroll];
      MixedVector<T, Wide> dys[kUnroll];
      const auto load = [&](int u, unsigned row) { xs[u] = x.load(row), dys[u] = dy.load(row); };
      at.each_row<kUnroll>(load, [&](int u, unsigned row) {
        float g[kLanes];
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          const float value = input(xs[u][k], k);
          g[k] = dys[u][k];
          if (Second) {
            g[k] =
                Gelu{}.gradient(fmaf(g[k], scale[k], value * slope[k]), xs[u][k] + input.bias[k]);
          } else {
            products[k] = fmaf(g[k], value, products[k]);
          }
          sums[k] += g[k];
        }
        if (Second && dx.data) dx.store(row, Vector<T>::round(g));
      });
    }
    at.store_term(p.sums, 0, 2, [&](int k) { return sums[k]; });
    if (!Second) at.store_term(p.sums, 1, 2, [&](int k) { return products[k]; });
  });
}

template <typename T>
void image_moments(const ImageMomentsParams& p, const Context& context) {
  launch_segments(p.gelu_bias ? image_moments_kernel<T, true> : image_moments_kernel<T, false>, p,
                  context);
}

template <typename T>
void image_norm(const ImageNormParams& p, const Context& context) {
  with_wide<T>(p.wide_addend || p.wide_y, [&](auto wide) {
    constexpr bool kWide = decltype(wide)::value;
    launch_segments(
        p.gelu_bias ? image_norm_kernel<T, kWide, true> : image_norm_kernel<T, kWide, false>, p,
        context);
  });
}

template <typename T>
void image_norm_backward(const ImageNormBackwardParams& p, const Context& context) {
  with_wide<T>(p.wide_dy || p.wide_addend_gradient, [&](auto wide) {
    constexpr bool kWide = decltype(wide)::value;
    auto kernel = image_norm_backward_kernel<T, kWide>;
    if (p.gelu_bias) {
      kernel = p.dx_terms ? gelu_response_backward_kernel<T, kWide, true>
                          : gelu_response_backward_kernel<T, kWide, false>;
    }
    launch_segments(kernel, p, context);
  });
}

ZOO_KERNEL(image_moments, ImageMomentsParams)
ZOO_KERNEL(image_norm, ImageNormParams)
ZOO_KERNEL(image_norm_backward, ImageNormBackwardParams)

}  // namespace zoo
