// Max pooling, alone or as max(relu(scale·x + shift)), with a one-byte index for each output.
//
// Forward, a thread takes 8 channels of one output. The affine map and the ReLU are monotonic, so
// it finds the largest raw x, or the smallest where the scale is negative, and maps only that.
// Backward, a thread takes 8 channels of one input and gathers from the windows that hold it, with
// no atomics. Each way makes one pass over the large tensor.
#include "window.cuh"

namespace zoo {

struct MaxPoolParams {
  RowsIn x;
  RowsOut y;
  RowsOut chosen;  // The raw x of each output, for the norm's sums.
  uint8_t* taps;
  uint8_t* mask;
  const float* affine;
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  int kernel[kParts];
  int stride[kParts];
  int padding[kParts];
};

struct MaxUnpoolParams {
  RowsIn dy;
  RowsIn x;
  RowsOut dx;
  const uint8_t* taps;
  const float* affine;
  const float* slopes;
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  int kernel[kParts];
  int stride[kParts];
  int padding[kParts];
};

constexpr unsigned kClosedTap = 0xff, kNoTap = 0xfe;
using Taps = Pack<uint8_t, kLanes>;

// All ones in each element of the word where `value` displaces `best`: if it is larger, or NaN.
template <typename T>
__device__ __forceinline__ uint32_t displaces(uint32_t value, uint32_t best) {
  if constexpr (std::is_same_v<T, float>) {
    const float v = bit_cast<float>(value);
    return v > bit_cast<float>(best) || v != v ? ~0u : 0u;
  } else {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const Pair v = bit_cast<Pair>(value);
    return __hgt2_mask(v, bit_cast<Pair>(best)) | __hneu2_mask(v, v);
  }
}

template <typename T, int K, int S, bool Normed>
__global__ void __launch_bounds__(kThreads, 3) max_pool_kernel(const MaxPoolParams p) {
  constexpr int kWords = Vector<T>::kWords, kPerWord = kLanes / kWords;
  await_inputs();
  const int channel = first_channel(), channels = p.x.channels;
  if (channel >= channels) return;
  const Axis<K, S> down(p, 0), across(p, 1);
  const auto x = column<T>(p.x, channel);
  const auto y = column<T>(p.y, channel), chosen = column<T>(p.chosen, channel);
  const auto scale = coefficients(Normed ? p.affine : nullptr, kScale, channels, channel);
  const auto shift = coefficients(Normed ? p.affine : nullptr, kShift, channels, channel);
  float zeros[kLanes];
#pragma unroll
  for (int k = 0; k < kLanes; ++k) zeros[k] = scale[k] < 0.f ? -0.f : 0.f;
  const Vector<T> signs = Normed ? Vector<T>::round(zeros) : Vector<T>{};

  walk_pixels(p.images, p.output_size, [&](unsigned row, Pixel at) {
    const int top = down.start(at.y), left = across.start(at.x);
    Vector<T> best, where;
    // A tap in the padding repeats its nearest pixel, so no load waits on a branch.
#pragma unroll
    for (int i = 0; i < down.size; ++i) {
#pragma unroll
      for (int j = 0; j < across.size; ++j) {
        const int iy = down.nearest_input(top + i), ix = across.nearest_input(left + j);
        const auto values = x.load((at.image * down.inputs + iy) * across.inputs + ix);
        const uint32_t tap = ((iy - top) * across.size + ix - left) * 0x10001u;
#pragma unroll
        for (int w = 0; w < kWords; ++w) {
          const uint32_t value = values.word[w] ^ signs.word[w];
          if (i == 0 && j == 0) {
            best.word[w] = value, where.word[w] = tap;
          } else {
            const uint32_t wins = displaces<T>(value, best.word[w]);
            best.word[w] = (value & wins) | (best.word[w] & ~wins);
            where.word[w] = (tap & wins) | (where.word[w] & ~wins);
          }
        }
      }
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) best.word[w] ^= signs.word[w];
    Taps taps = {};
    float results[kLanes];
    unsigned mask = 0;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const float value = fmaf(best[k], scale[k], shift[k]);
      const bool closed = Normed && value <= 0.f;
      const unsigned tap = where.word[k / kPerWord] >> (k % kPerWord * 16) & 0xff;
      results[k] = closed ? 0.f : value;
      mask |= closed ? 0 : 1 << k;
      taps.word[k / 4] |= (closed ? kClosedTap : tap) << (k % 4 * 8);
    }
    y.store(row, Normed ? Vector<T>::round(results) : best);
    if (p.taps) taps.store(p.taps + uint64_t{row} * channels + channel);
    if (Normed && p.mask) p.mask[(uint64_t{row} * channels + channel) / kLanes] = mask;
    if (Normed && chosen.data) chosen.store(row, best);
  });
}

template <typename T, int K, int S, bool Sloped>
__global__ void __launch_bounds__(kThreads, 3) max_unpool_kernel(const MaxUnpoolParams p) {
  await_inputs();
  const int channel = first_channel(), channels = p.dy.channels;
  if (channel >= channels) return;
  const Axis<K, S> down(p, 0), across(p, 1);
  const auto dy = column<T>(p.dy, channel), x = column<T>(p.x, channel);
  const auto dx = column<T>(p.dx, channel);
  const auto scale = coefficients(p.affine, kScale, channels, channel, 1.f);
  const auto slope = coefficients(Sloped ? p.slopes : nullptr, kSlope, channels, channel);
  const auto offset = coefficients(Sloped ? p.slopes : nullptr, kOffset, channels, channel);

  walk_pixels(p.images, p.input_size, [&](unsigned row, Pixel at) {
    const Vector<T> values = Sloped ? x.load(row) : Vector<T>{};
    float sums[kLanes] = {};
#pragma unroll
    for (int i = 0; i < down.overlap(); ++i) {
#pragma unroll
      for (int j = 0; j < across.overlap(); ++j) {
        const int oy = down.last_window(at.y) - i, ox = across.last_window(at.x) - j;
        const unsigned window =
            (at.image * down.outputs + down.nearest_output(oy)) * across.outputs +
            across.nearest_output(ox);
        const auto gradients = dy.load(window);
        const auto taps = Taps::load(p.taps + uint64_t{window} * channels + channel);
        const unsigned tap = (at.y - down.start(oy)) * across.size + at.x - across.start(ox);
        const uint32_t mine =
            (down.holds(oy, at.y) && across.holds(ox, at.x) ? tap : kNoTap) * 0x01010101u;
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          if (((taps.word[k / 4] ^ mine) & 0xffu << (k % 4 * 8)) == 0) sums[k] += gradients[k];
        }
      }
    }
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      sums[k] *= scale[k];
      if (Sloped) sums[k] += fmaf(values[k], slope[k], offset[k]);
    }
    dx.store(row, Vector<T>::round(sums));
  });
}

template <typename T>
void max_pool(const MaxPoolParams& p, const Context& context) {
  const Tiling tiling = tile_pixels(p.x.channels, p.images, p.output_size, context);
  with_shape(p, [&](auto shape) {
    constexpr int K = decltype(shape)::kSize, S = decltype(shape)::kStride;
    const auto kernel = p.affine ? max_pool_kernel<T, K, S, true> : max_pool_kernel<T, K, S, false>;
    launch(kernel, tiling.grid, tiling.block, context, p);
  });
}

template <typename T>
void max_unpool(const MaxUnpoolParams& p, const Context& context) {
  const Tiling tiling = tile_pixels(p.dy.channels, p.images, p.input_size, context);
  with_shape(p, [&](auto shape) {
    constexpr int K = decltype(shape)::kSize, S = decltype(shape)::kStride;
    const auto kernel =
        p.slopes ? max_unpool_kernel<T, K, S, true> : max_unpool_kernel<T, K, S, false>;
    launch(kernel, tiling.grid, tiling.block, context, p);
  });
}

ZOO_KERNEL(max_pool, MaxPoolParams)
ZOO_KERNEL(max_unpool, MaxUnpoolParams)

}  // namespace zoo
