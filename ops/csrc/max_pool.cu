// Max pooling, alone or as max(act(scale·x + shift)), with a one-byte index for each output. The
// input is up to four tensors side by side.
//
// Forward, a thread takes 8 channels of one output. The affine map and the activation are
// monotonic, so it finds the largest raw x, or the smallest where the scale is negative, and maps
// only that. Backward, a thread takes 8 channels of one input and gathers from the windows that
// hold it, with no atomics. Each way makes one pass over the large tensor. At stride 1 a thread
// takes a strip of pixels, one above the other, whose windows share their loads.
#include "maxima.cuh"
#include "norm_act.cuh"
#include "window.cuh"

namespace zoo {

struct MaxPoolParams {
  RowsIn x[kParts];
  RowsOut y;
  RowsOut chosen;  // The raw x of each output, for the norm's sums.
  uint8_t* taps;
  uint8_t* mask;
  const float* affine;
  MaskedActivation activations[kParts];
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  int kernel[kParts];
  int stride[kParts];
  int padding[kParts];
};

struct MaxUnpoolParams {
  RowsIn dy;
  RowsIn x[kParts];  // Empty where no norm's slope applies.
  RowsOut dx[kParts];
  const uint8_t* taps;
  const float* affine;
  const float* dx_terms;
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  int kernel[kParts];
  int stride[kParts];
  int padding[kParts];
};

constexpr unsigned kNoTap = 0xfe;

template <int S>
constexpr int kStrip = S == 1 ? 4 : 1;

template <typename T, int K, int S, bool Pending>
__global__ void __launch_bounds__(kThreads, S == 1 ? 2 : 3) max_pool_kernel(const MaxPoolParams p) {
  constexpr int R = kStrip<S>;
  await_inputs();
  const int channel = first_channel(), channels = p.y.channels;
  if (channel >= channels) return;
  const Axis<K, S> down(p, 0), across(p, 1);
  const auto x = column<T>(p.x, channel);
  const auto y = column<T>(p.y, channel), chosen = column<T>(p.chosen, channel);
  const auto scale = coefficients(Pending ? p.affine : nullptr, kScale, channels, channel);
  const auto shift = coefficients(Pending ? p.affine : nullptr, kShift, channels, channel);
  const Activate activate(activation_of(p.activations, p.x));
  float zeros[kLanes];
#pragma unroll
  for (int k = 0; k < kLanes; ++k) zeros[k] = scale[k] < 0.f ? -0.f : 0.f;
  const Vector<T> signs = Pending ? Vector<T>::round(zeros) : Vector<T>{};

  const auto flip = [&](Vector<T> values) {
#pragma unroll
    for (int w = 0; w < Vector<T>::kWords; ++w) values.word[w] ^= signs.word[w];
    return values;
  };
  const auto finish = [&](unsigned row, const Best<T>& best) {
    const Vector<T> raw = flip(best.values);
    float results[kLanes];
    unsigned mask = 0;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const float value = fmaf(raw[k], scale[k], shift[k]);
      results[k] = activate(value);
      mask |= Pending && !activate.open(value) ? 0 : 1 << k;
    }
    y.store(row, Pending ? Vector<T>::round(results) : raw);
    if (p.taps) best.narrow_taps(mask).store(p.taps + uint64_t{row} * channels + channel);
    if (Pending && p.mask) p.mask[(uint64_t{row} * channels + channel) / kLanes] = mask;
    if (Pending && chosen.data) chosen.store(row, raw);
  };

  walk_pixels<R>(p.images, p.output_size, [&](unsigned row, Pixel at) {
    const int top = down.start(at.y), left = across.start(at.x);
    Best<T> best[R] = {};
    // A tap in the padding repeats its nearest pixel, so no load waits on a branch.
#pragma unroll
    for (int i = 0; i < down.size + R - 1; ++i) {
      const int iy = down.nearest_input(top + i);
      Best<T> line = {};
#pragma unroll
      for (int j = 0; j < across.size; ++j) {
        const int ix = across.nearest_input(left + j);
        const auto values = x.load((at.image * down.inputs + iy) * across.inputs + ix);
        line.consider({flip(values), {}}, ix - left, j == 0);
      }
#pragma unroll
      for (int r = 0; r < R; ++r) {
        if (i >= r && i < r + down.size)
          best[r].consider(line, (iy - top - r) * across.size, i == r);
      }
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (at.y + r < down.outputs) finish(row + r * across.outputs, best[r]);
    }
  });
}

// Adds a window's gradients to those of an input, in the channels that chose it.
template <typename Gradients>
__device__ __forceinline__ void add_chosen(float (&sums)[kLanes], const Gradients& gradients,
                                           const Taps& taps, unsigned tap) {
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    const uint32_t others = taps.word[k / 4] ^ tap * 0x01010101u;
    if ((others & 0xffu << (k % 4 * 8)) == 0) sums[k] += gradients[k];
  }
}

// Takes an input's gradient back through its norm.
template <typename T, bool Sloped>
struct Unpooled {
  Vector<float> scale, slope, offset;

  __device__ __forceinline__ Unpooled(const MaxUnpoolParams& p, int channel)
      : scale(coefficients(p.affine, kScale, p.dy.channels, channel, 1.f)),
        slope(coefficients(Sloped ? p.dx_terms : nullptr, kSlope, p.dy.channels, channel)),
        offset(coefficients(Sloped ? p.dx_terms : nullptr, kOffset, p.dy.channels, channel)) {}

  __device__ __forceinline__ Vector<T> operator()(float (&sums)[kLanes], const Vector<T>& x) const {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      sums[k] *= scale[k];
      if (Sloped) sums[k] += fmaf(x[k], slope[k], offset[k]);
    }
    return Vector<T>::round(sums);
  }
};

template <typename T, int K, int S, bool Sloped>
__global__ void __launch_bounds__(kThreads, S == 1 ? 2 : 3)
    max_unpool_kernel(const MaxUnpoolParams p) {
  constexpr int R = kStrip<S>;
  await_inputs();
  const int channel = first_channel(), channels = p.dy.channels;
  if (channel >= channels) return;
  const Axis<K, S> down(p, 0), across(p, 1);
  const auto dy = column<T>(p.dy, channel), x = column<T>(p.x, channel);
  const auto dx = column<T>(p.dx, channel);
  const Unpooled<T, Sloped> unpooled(p, channel);

  walk_pixels<R>(p.images, p.input_size, [&](unsigned row, Pixel at) {
    Vector<T> values[R] = {};
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (Sloped && x.data && at.y + r < down.inputs) values[r] = x.load(row + r * across.inputs);
    }
    float sums[R][kLanes] = {};
#pragma unroll
    for (int i = 1 - R; i < down.overlap(); ++i) {
#pragma unroll
      for (int j = 0; j < across.overlap(); ++j) {
        const int oy = down.last_window(at.y) - i, ox = across.last_window(at.x) - j;
        const unsigned line = at.image * down.outputs + down.nearest_output(oy);
        const unsigned window = line * across.outputs + across.nearest_output(ox);
        const auto gradients = dy.load(window);
        const auto taps = Taps::load(p.taps + uint64_t{window} * channels + channel);
#pragma unroll
        for (int r = 0; r < R; ++r) {
          if (i + r < 0 || i + r >= down.overlap()) continue;
          const unsigned tap = (at.y + r - down.start(oy)) * across.size + at.x - across.start(ox);
          const bool held = down.holds(oy, at.y + r) && across.holds(ox, at.x);
          add_chosen(sums[r], gradients, taps, held ? tap : kNoTap);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (at.y + r < down.inputs) dx.store(row + r * across.inputs, unpooled(sums[r], values[r]));
    }
  });
}

// For 3×3 windows at stride 2. A thread takes the 2×2 inputs in the corner of one window, which lie
// in that and in the three windows before it.
template <typename T, bool Sloped>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 2 : 1)
    corner_unpool_kernel(const MaxUnpoolParams p) {
  await_inputs();
  const int channel = first_channel(), channels = p.dy.channels;
  if (channel >= channels) return;
  const Axis<3, 2> down(p, 0), across(p, 1);
  const auto dy = column<T>(p.dy, channel), x = column<T>(p.x, channel);
  const auto dx = column<T>(p.dx, channel);
  const Unpooled<T, Sloped> unpooled(p, channel);
  const int corners[kParts] = {corners_of(p, 0), corners_of(p, 1)};

  walk_pixels(p.images, corners, [&](unsigned, Pixel at) {
    Vector<T> values[4] = {}, gradients[4];
    Taps taps[4];
    unsigned rows[4];
    bool inside[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int iy = down.start(at.y) + i / 2, ix = across.start(at.x) + i % 2;
      inside[i] = unsigned(iy) < down.inputs && unsigned(ix) < across.inputs;
      rows[i] = (at.image * down.inputs + iy) * across.inputs + ix;
      if (Sloped && x.data && inside[i]) values[i] = x.load(rows[i]);
      const int oy = at.y - i / 2, ox = at.x - i % 2;
      const unsigned window = (at.image * down.outputs + oy) * across.outputs + ox;
      gradients[i] = {}, taps[i] = {};
      if (unsigned(oy) < down.outputs && unsigned(ox) < across.outputs) {
        gradients[i] = dy.load(window);
        taps[i] = Taps::load(p.taps + uint64_t{window} * channels + channel);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float sums[kLanes] = {};
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const int ty = i / 2 + w / 2 * 2, tx = i % 2 + w % 2 * 2;
        if (ty < 3 && tx < 3) add_chosen(sums, gradients[w], taps[w], ty * 3 + tx);
      }
      if (inside[i]) dx.store(rows[i], unpooled(sums, values[i]));
    }
  });
}

template <typename T>
void max_pool(const MaxPoolParams& p, const Context& context) {
  with_shape(p, [&](auto shape) {
    constexpr int K = decltype(shape)::kSize, S = decltype(shape)::kStride;
    const Tiling tiling = tile_pixels(p.y.channels, p.images, p.output_size, context, kStrip<S>);
    const auto kernel = p.affine ? max_pool_kernel<T, K, S, true> : max_pool_kernel<T, K, S, false>;
    launch(kernel, tiling.grid, tiling.block, context, p);
  });
}

template <typename T>
void max_unpool(const MaxUnpoolParams& p, const Context& context) {
  with_shape(p, [&](auto shape) {
    constexpr int K = decltype(shape)::kSize, S = decltype(shape)::kStride;
    if constexpr (K == 3 && S == 2) {
      const int corners[kParts] = {corners_of(p, 0), corners_of(p, 1)};
      const Tiling tiling = tile_pixels(p.dy.channels, p.images, corners, context);
      const auto kernel =
          p.dx_terms ? corner_unpool_kernel<T, true> : corner_unpool_kernel<T, false>;
      launch(kernel, tiling.grid, tiling.block, context, p);
    } else {
      const Tiling tiling = tile_pixels(p.dy.channels, p.images, p.input_size, context, kStrip<S>);
      const auto kernel =
          p.dx_terms ? max_unpool_kernel<T, K, S, true> : max_unpool_kernel<T, K, S, false>;
      launch(kernel, tiling.grid, tiling.block, context, p);
    }
  });
}

ZOO_KERNEL(max_pool, MaxPoolParams)
ZOO_KERNEL(max_unpool, MaxUnpoolParams)

}  // namespace zoo
