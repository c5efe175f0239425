// A 3×3 convolution of up to 64 channels that keeps the map's size, with the moments of its result
// or a bias, a ReLU and a 2×2 max pool. With the weight transposed and flipped, it gives an input's
// gradient.
//
// A block is one warpgroup, which keeps the weights of 64 outputs in its registers. It walks down
// strips of 56 pixels, two lines a step, through a ring of lines in shared memory. Each tap is then
// a product with a line that starts a pixel sooner or later, so no input is copied nine times. Two
// blocks share a multiprocessor, and one multiplies while the other loads and stores.
#include "maxima.cuh"
#include "warpgroup.cuh"

namespace zoo {

struct SpatialParams {
  RowsIn x;
  RowsOut y;
  const void* weight;  // (y.channels, 3, 3, x.channels), with those two swapped if `backward`.
  const void* bias;    // With it comes a ReLU.
  double* sums;
  uint8_t* taps;  // These two are max_pool.cu's.
  uint8_t* mask;
  int images;
  int height;
  int width;
  int partials;
  bool backward;
  bool pools;
};

constexpr int kStrip = 56, kLinePixels = kStrip + 2, kTaps = 9;
// A step reads four lines, and four more are on their way.
constexpr int kLines = 8;

// One line's results: two channels of a thread, at two neighbours in every 8 pixels.
using Line = float[kStrip / 2];

template <typename T>
struct SpatialTiles {
  using Weight = Tile<T, kDepth, kDepth, kGroup>;
  using Output = Tile<T, 2 * kStrip, kDepth, kGroup>;
  static constexpr int kLineBytes = kLinePixels * kPixelBytes;
  static constexpr int kBytes = kPatternBytes + 4 * kLineBytes + kTaps * Weight::kSize * sizeof(T);

  char* ring;
  Weight weights;  // They pass through the memory of the last four lines and the outputs.
  Output outputs;

  __device__ __forceinline__ SpatialTiles()
      : ring(pixel_memory()),
        weights{reinterpret_cast<T*>(ring + 4 * kLineBytes)},
        outputs{reinterpret_cast<T*>(ring + kLines * kLineBytes)} {}

  // The first pixel in the ring of one of the lines that a step reads.
  __device__ __forceinline__ static unsigned line(unsigned step, int index) {
    return (2 * step + index) % kLines * kLinePixels;
  }
};

// The corner of a step's two lines of results. A strip's last step only brings its last inputs.
struct Step {
  unsigned image;
  int top, left;

  __device__ __forceinline__ Step(const SpatialParams& p, unsigned index) {
    const Pixel at = pixel_at(index, ceil_div(p.width, kStrip), ceil_div(p.height, 2) + 1);
    image = at.image, top = 2 * at.x, left = at.y * kStrip;
  }

  __device__ __forceinline__ void advance(const SpatialParams& p) {
    top = top < p.height ? top + 2 : 0;
    if (top == 0) left += kStrip;
    if (left >= p.width) left = 0, ++image;
  }

  // The pixel so far from the corner, which may lie outside the tensor.
  template <typename T>
  __device__ __forceinline__ T* at(const SpatialParams& p, T* data, int pitch, int down,
                                   int across) const {
    return data +
           (int64_t{image * p.height * p.width} + (top + down) * p.width + left + across) * pitch;
  }
};

// Outside the products, a thread takes the same piece of every 16th pixel of a line.
constexpr int kApart = kGroup / 8, kPieces = 4;

// Starts to copy the line above a step's corner and the next, with zeros around the map.
template <typename T>
__device__ __forceinline__ void fetch_lines(const SpatialParams& p, const SpatialTiles<T>& tiles,
                                            const Step& step, unsigned slot) {
  const int pixel = threadIdx.x / 8, number = threadIdx.x % 8, pitch = p.x.pitch;
  const T* from =
      step.at(p, static_cast<const T*>(p.x.data) + number * kLanes, pitch, -1, pixel - 1);
#pragma unroll
  for (int down = 0; down < 2; ++down, from += int64_t{p.width} * pitch) {
    const bool real = unsigned(step.top + down - 1) < p.height && number * kLanes < p.x.channels;
    const unsigned width = real ? p.width : 0;
    char* to = tiles.ring + piece_at(tiles.line(slot, down) + pixel, number);
#pragma unroll
    for (int i = 0; i < kPieces * kApart; i += kApart) {
      if (i + kApart > kStrip + 2 && pixel + i >= kStrip + 2) break;
      copy_async(to + i * kPixelBytes, from + int64_t{i} * pitch,
                 unsigned(step.left + pixel + i - 1) < width);
    }
  }
}

template <typename T>
__device__ __forceinline__ void fetch_weights(const SpatialParams& p,
                                              const SpatialTiles<T>& tiles) {
  const int first = blockIdx.x * kDepth, length = p.backward ? p.y.channels : p.x.channels;
#pragma unroll 1
  for (int tap = 0; tap < kTaps; ++tap) {
    const RowsIn from = {static_cast<const T*>(p.weight) + tap * length, kTaps * length, length};
    if (p.backward) {
      tiles.weights[kTaps - 1 - tap].fetch(from, p.x.channels, 0, first);
    } else {
      tiles.weights[tap].fetch(from, p.y.channels, first, 0);
    }
  }
}

template <bool Transposed, typename T>
__device__ __forceinline__ void load_weights(uint32_t (&to)[kTaps * 4][4],
                                             const SpatialTiles<T>& tiles) {
  const int lane = threadIdx.x % kWarp, first = threadIdx.x / kWarp * 16;
#pragma unroll
  for (int i = 0; i < kTaps * 4; ++i) {
    const auto tap = tiles.weights[i / 4];
    const int term = i % 4 * 16;
    if (Transposed) {
      load_matrices<true>(to[i], tap.at(term + lane % 8 + lane / 16 * 8, first + (lane & 8)));
    } else {
      load_matrices<false>(to[i], tap.at(first + lane % 16, term + lane / 16 * 8));
    }
  }
}

// What a thread does with its two channels of the results.
template <typename T, bool Sums>
struct Epilogue {
  const int channel = blockIdx.x * kDepth + threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
  float biases[2] = {};
  Moments moments[2];
  int count = 0;

  __device__ __forceinline__ explicit Epilogue(const SpatialParams& p) {
    const T* bias = static_cast<const T*>(p.bias);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      if (!Sums && bias && channel + 8 * c < p.y.channels) biases[c] = bias[channel + 8 * c];
    }
  }

  // Only the first `height` lines and `width` pixels count, unless the step is `Whole`.
  template <bool Whole>
  __device__ __forceinline__ void round_into(const typename SpatialTiles<T>::Output& tile,
                                             const Line (&lines)[2], int height, int width) {
    const int lane = threadIdx.x % kWarp;
    T* row = tile.at(lane / 16 * kStrip + lane % 8, threadIdx.x / kWarp * 16 + (lane & 8));
#pragma unroll
    for (int j = 0; j < kStrip / 8; ++j) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int down = i / 2, c = i % 2;
        const float* values = lines[down] + 4 * j + 2 * c;
        const auto pair = Sums ? Pack<T, 2>::round({values[0], values[1]})
                               : Pack<T, 2>::round({values[0] + biases[c], values[1] + biases[c]});
        words[i] = pair.word[0];
        if (j == 0 && down == 0 && count == 0) moments[c].origin = pair[0];
#pragma unroll
        for (int k = 0; Sums && k < 2; ++k) {
          if (!Whole && (down >= height || 8 * j + lane % 4 * 2 + k >= width)) continue;
          moments[c].add(pair[k]);
          count += c;
        }
      }
      store_transposed(row + 8 * j * tile.kPitch, words);
    }
  }

  __device__ __forceinline__ void store_sums(const SpatialParams& p) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int which = i / 2, c = channel + i % 2 * 8;
      double total = which ? moments[i % 2].second(count) : moments[i % 2].first(count);
      if (count == 0) total = 0;
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
      if (threadIdx.x % 4 == 0 && c < p.y.channels) {
        p.sums[(int64_t{blockIdx.y} * 2 + which) * p.y.channels + c] = total;
      }
    }
  }
};

template <typename T>
__device__ __forceinline__ void store_lines(const SpatialParams& p, const Step& step,
                                            const typename SpatialTiles<T>::Output& tile,
                                            bool rectifies) {
  const int pixel = threadIdx.x / 8, channel = blockIdx.x * kDepth + tile.channel(),
            pitch = p.y.pitch;
  Vector<T> values[2][kPieces];
#pragma unroll
  for (int i = 0; i < 2 * kPieces; ++i) {
    const int down = i / kPieces, across = min(pixel + i % kPieces * kApart, kStrip - 1);
    values[down][i % kPieces] = Vector<T>::load(tile.at(down * kStrip + across, tile.channel()));
  }
  if (rectifies) {
    const Clamp<T> relu(kRelu);
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) values[i % 2][i / 2] = relu(values[i % 2][i / 2]);
  }
  T* to = step.at(p, static_cast<T*>(p.y.data) + channel, pitch, 0, pixel);
#pragma unroll
  for (int down = 0; down < 2; ++down, to += int64_t{p.width} * pitch) {
    const bool real = step.top + down < p.height && channel < p.y.channels;
    const int width = real ? min(p.width - step.left, kStrip) - pixel : 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (i * kApart < width) values[down][i].store(to + int64_t{i * kApart} * pitch);
    }
  }
}

template <typename T>
__device__ __forceinline__ void store_maxima(const SpatialParams& p, const Step& step,
                                             const typename SpatialTiles<T>::Output& tile) {
  const int channel = blockIdx.x * kDepth + tile.channel(), width = p.width / 2;
  const auto y = column<T>(p.y, channel);
  if (!y.data || step.top + 1 >= p.height) return;
  const unsigned line = step.image * (p.height / 2) + step.top / 2;
#pragma unroll
  for (int i = 0; i < kStrip / 2; i += kApart) {
    const int pixel = threadIdx.x / 8 + i;
    if (pixel >= min(width - step.left / 2, kStrip / 2)) break;
    Best<T> best = {};
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const T* at = tile.at(tap / 2 * kStrip + 2 * pixel + tap % 2, tile.channel());
      best.consider({Vector<T>::load(at), {}}, tap, tap == 0);
    }
    const unsigned row = line * width + step.left / 2 + pixel;
    y.store(row, Clamp<T>(kRelu)(best.values));
    if (!p.taps) continue;
    unsigned mask = 0;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) mask |= Activate(kRelu).open(best.values[k]) << k;
    const uint64_t place = uint64_t{row} * p.y.channels + channel;
    best.narrow_taps(mask).store(p.taps + place);
    if (p.mask) p.mask[place / kLanes] = mask;
  }
}

template <typename T, bool Sums>
__global__ void __launch_bounds__(kGroup, 2) spatial_kernel(const SpatialParams p) {
  if (!has_warpgroups()) return __trap();
  const SpatialTiles<T> tiles;
  const unsigned total = p.images * ceil_div(p.width, kStrip) * (ceil_div(p.height, 2) + 1);
  const unsigned begin = uint64_t{total} * blockIdx.y / gridDim.y;
  const unsigned steps = uint64_t{total} * (blockIdx.y + 1) / gridDim.y - begin;
  Step step(p, begin), ahead = step;
  const auto fetch = [&](unsigned i) {
    if (i <= steps && ahead.image < p.images) fetch_lines(p, tiles, ahead, i);
    ahead.advance(p);
    commit_copies();
  };

  await_inputs();
  fetch_weights(p, tiles);
#pragma unroll 1
  for (int i = 0; i < 2; ++i) fetch(i);
  Epilogue<T, Sums> epilogue(p);
  wait_group<0>();
  publish_copies();
  __syncthreads();
  uint32_t weights[kTaps * 4][4];
  p.backward ? load_weights<true>(weights, tiles) : load_weights<false>(weights, tiles);
  __syncthreads();
  fetch(2);

  for (unsigned i = 0; i < steps; ++i, step.advance(p)) {
    fetch(i + 3);
    const int height = p.height - step.top, width = p.width - step.left;
    const auto output = tiles.outputs[i % 2];
    if (height > 0) {
      Line lines[2];
      begin_products();
#pragma unroll
      for (int n = 0; n < 2 * kTaps * 4; ++n) {
        const int down = n % 2, term = n / 2, tap = term / 4;
        const uint64_t line = operand(tiles.ring, tiles.line(i, down + tap / 3) * kPixelBytes);
        const int offset = tap % 3 * kPixelBytes + term % 4 * 16 * sizeof(T);
        sum_channels<T>(lines[down], weights[term], line + offset / 16, term > 0);
      }
      commit_products();
      wait_for_products<0>();
      pin(lines[0]), pin(lines[1]);
      if (!Sums || (height >= 2 && width >= kStrip)) {
        epilogue.template round_into<true>(output, lines, height, width);
      } else {
        epilogue.template round_into<false>(output, lines, height, width);
      }
    }
    wait_group<1>();
    publish_copies();
    __syncthreads();
    if (!Sums && p.pools) {
      store_maxima<T>(p, step, output);
    } else if (height > 0) {
      store_lines<T>(p, step, output, !Sums && p.bias);
    }
  }
  if (Sums) epilogue.store_sums(p);
}

template <typename T>
void spatial_forward(const SpatialParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    launch_with_memory(p.sums ? spatial_kernel<T, true> : spatial_kernel<T, false>,
                       dim3(ceil_div(p.y.channels, kDepth), p.partials), kGroup,
                       SpatialTiles<T>::kBytes, context, p);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(spatial_forward, SpatialParams)

}  // namespace zoo
