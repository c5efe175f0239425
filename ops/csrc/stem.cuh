// What both passes of a network's first convolution share. It is K×K with stride S, from up to 3
// channels to up to 64, and may end in a 3×3 max pool of stride 2.
//
// The image is kept in slots of 16 bytes. Slot i holds the pixels i·S and i·S + 1, padded to 4
// channels, so the tensor cores read each filter row's pixels in place, and no patches are cut.
//
// The result is cut into strips of 112 columns, which overlap by 2 under a pool. A block walks down
// a range of the strips, two rows a step. A warp keeps 16 filters in its registers, and takes units
// of 16 columns. conv/stem.py works out the same sizes.
#pragma once

#include "matrix.cuh"

namespace zoo {

constexpr int kStemThreads = 128, kUnit = 16, kStripWidth = 112, kSlots = kStripWidth + 4;

// `count / groups`, for 1, 2 or 4 groups. A division would take as long as a unit's products.
__device__ __forceinline__ int share_of(int count, int groups) { return count >> (groups >> 1); }

// The blocks to a multiprocessor, given those of sm_90. On other cards so many would spill
// registers, and most lack the shared memory for them.
#define ZOO_STEM_BOUNDS(blocks) \
  __launch_bounds__(kStemThreads, architecture() == 90 ? (blocks) : greater(2, (blocks) - 1))

struct Strip {
  int image, index;
  int left;   // Its first column.
  int width;  // Its columns that lie in the result.
  int owned;  // Those that the next strip doesn't have too.
  int64_t number;
};

template <typename T, int K, int S>
class Stem {
 public:
  // Each step brings `kFresh` lines of the image and reads `kRead`, so `kLead` steps go before it.
  static constexpr int kFresh = 2 * S, kRead = S + K, kLead = ceil_div(K - S, kFresh);
  // The products along a filter row, of 4 pixels each.
  static constexpr int kRuns = ceil_div(K, 4);
  // Of a step, by row and by half of the unit.
  using Sums = float[2][2][4];

  const int groups;  // Of 16 filters: 1, 2 or 4.
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;

  template <typename Params>
  __device__ __forceinline__ explicit Stem(const Params& p) : groups(p.groups) {
#pragma unroll
    for (int i = 0; i < K * kRuns * 4; ++i) {
      const int y = i / 4 / kRuns, run = i / 4 % kRuns, word = i % 4;
      const int x = 4 * run + word / 2 * 2 + lane % 4 / 2;
      float values[2];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int input = lane % 2 * 2 + k;
        const bool used = filter(word % 2) < p.filters && x < K && input < p.inputs;
        const auto weight = static_cast<const float*>(p.weight.data);
        values[k] = used ? weight[index_of(p.weight, filter(word % 2), input, y, x)] : 0.f;
      }
      weights_[y][run][word] = Pack<T, 2>::round(values).word[0];
    }
  }

  // A thread's results are of two filters.
  __device__ __forceinline__ int filter(int half) const {
    return (warp & (groups - 1)) * 16 + half * 8 + lane / 4;
  }
  // Warps with the same filters take turns with the units, and each has partial sums of its own.
  __device__ __forceinline__ int turns() const { return share_of(kStemThreads / kWarp, groups); }
  __device__ __forceinline__ int turn() const { return share_of(warp, groups); }
  __device__ __forceinline__ int64_t partial() const { return blockIdx.x * turns() + turn(); }

  // A row of the result in shared memory. Its pixels are 16 bytes too long, as in a `Tile`.
  __host__ __device__ static int pitch(int groups) { return 16 * groups + kLanes; }
  // This lane's part in moving a unit of such a row, whose word w is then of `filter(w % 2)` and of
  // the columns `column(w)` and the next.
  __device__ __forceinline__ T* in_row(T* row, int unit) const {
    const int column = unit + lane % 8 + lane / 16 * 8;
    return row + column * pitch(groups) + (warp & (groups - 1)) * 16 + (lane & 8);
  }
  __device__ __forceinline__ int column(int word) const { return word / 2 * 8 + lane % 4 * 2; }

  __device__ __forceinline__ void store_unit(T* row, int unit, const uint32_t (&words)[4]) const {
    if (architecture() >= 90) return store_transposed(in_row(row, unit), words);
    const auto first = reinterpret_cast<uint16_t*>(row) + unit * pitch(groups);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int w = i / 2, k = i % 2;
      first[(column(w) + k) * pitch(groups) + filter(w % 2)] = words[w] >> 16 * k;
    }
  }

  template <int Lines>
  __device__ __forceinline__ void convolve(Sums& sums, const uint4* ring, int step,
                                           int unit) const {
    const uint4* slot = ring + unit + lane % 8 + lane / 16 * 8 + lane / 8 % 2 * (2 / S);
    each_run<Lines, false>(slot, step, [&](int row, int y, int run, const uint32_t (&b)[4]) {
      multiply_add<T>(sums[row][0], weights_[y][run], b[0], b[1]);
      multiply_add<T>(sums[row][1], weights_[y][run], b[2], b[3]);
    });
  }

  // Calls `body(row, y, run, pixels)` for each of a unit's rows and each run of the filter's row y.
  template <int Lines, bool Transposed, typename Body>
  __device__ __forceinline__ static void each_run(const uint4* slot, int step, Body body) {
    // The ring of `Lines` wraps only between steps' lines.
    const uint4* starts[kLead + 1];
#pragma unroll
    for (int i = 0; i <= kLead; ++i) {
      starts[i] = slot + unsigned(step + i) % (Lines / kFresh) * kFresh * kSlots;
    }
    uint32_t pixels[2][4];
    const auto load = [&](int i) {
      const int line = (kLead + 1) * kFresh - kRead + i / kRuns;
      const uint4* from = starts[line / kFresh] + line % kFresh * kSlots + i % kRuns * 4 / S;
      load_matrices<Transposed>(pixels[i % 2], from);
    };
    load(0);
#pragma unroll
    for (int i = 0; i < kRead * kRuns; ++i) {
      const int line = i / kRuns, run = i % kRuns;
      if (i + 1 < kRead * kRuns) load(i + 1);
      if (line < K) body(0, line, run, pixels[i % 2]);
      if (line >= S) body(1, line - S, run, pixels[i % 2]);
    }
  }

  // Adds up a value over the lanes that share a filter, and writes it to a table of partial sums.
  __device__ __forceinline__ void store_sum(double* sums, int channels, int which, int half,
                                            double value) const {
    value += __shfl_xor_sync(~0u, value, 1);
    value += __shfl_xor_sync(~0u, value, 2);
    if (lane % 4 == 0 && filter(half) < channels) {
      sums[(partial() * 2 + which) * channels + filter(half)] = value;
    }
  }

 private:
  uint32_t weights_[K][kRuns][4];
};

// Calls `body(strip, begin, end)` for this block's steps in each strip.
template <typename Params, typename Body>
__device__ __forceinline__ void walk_strips(const Params& p, Body body) {
  const int64_t total = p.images * p.strips * p.steps, end = total * (blockIdx.x + 1) / gridDim.x;
  const int advance = p.pools ? kStripWidth - 2 : kStripWidth;
  for (int64_t at = total * blockIdx.x / gridDim.x; at < end;) {
    Strip strip;
    strip.number = at / p.steps;
    strip.image = unsigned(strip.number) / p.strips;
    strip.index = unsigned(strip.number) % p.strips;
    strip.left = strip.index * advance;
    strip.width = min(p.size[1] - strip.left, kStripWidth);
    strip.owned = strip.index + 1 < p.strips ? advance : strip.width;
    const int begin = at - strip.number * p.steps,
              count = lesser<int64_t>(p.steps - begin, end - at);
    body(strip, begin, begin + count);
    at += count;
  }
}

// The taps of 8 channels fill a word, and a pixel's words fill whole pieces of 16 bytes.
__host__ __device__ constexpr int tap_words(int groups) { return ceil_div(groups, 2) * 4; }

// Calls `body` with the size and the stride, as std::integral_constant.
template <typename Params, typename Body>
void with_filter(const Params& p, Body body) {
  using std::integral_constant;
  if (p.taps_across == 7) return body(integral_constant<int, 7>{}, integral_constant<int, 2>{});
  if (p.stride == 2) return body(integral_constant<int, 3>{}, integral_constant<int, 2>{});
  body(integral_constant<int, 3>{}, integral_constant<int, 1>{});
}

}  // namespace zoo
