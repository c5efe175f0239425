// The 7×7 depthwise convolution at stride 1. It is bound by its products, and so it fuses no norm.
//
// A thread keeps one channel and a strip of 7 columns, and walks down a range of the tall image, as
// in depthwise.cuh. The filter's 49 values and 7 rows of the strip stay in registers, so that the
// 13 pixels which it reads of each row feed 343 products. x indexes (strip, channel) pairs, and y
// ranges. Each kernel makes one pass over its tensors.
#include "depthwise.cuh"

namespace zoo {

constexpr int kSize = 7, kTaps = kSize * kSize, kPadding = kSize / 2, kSpan = kColumns + kSize - 1;
// conv/depthwise_7x7.py knows these too.
constexpr int kWarps = 4, kBlocks = 3;

// z = conv(x) + bias + addend. With the filters flipped, it gives the input's gradient.
struct Depthwise7Params {
  RowsIn x;
  RowsIn addend;
  RowsOut z;            // Dense.
  const float* weight;  // (filters, 7, 7)
  const float* bias;
  int images;
  int height;
  int width;
  int channels;
  int filters;
  int ranges;  // A multiple of kWarps.
  int lines;   // Of each range.
  bool flipped;
};

struct Depthwise7WeightParams {
  RowsIn dy;
  RowsIn x;
  double* weight_sums;  // (ranges / kWarps, strips, channels, 7, 7)
  double* bias_sums;    // (ranges / kWarps, strips, channels)
  int images;
  int height;
  int width;
  int channels;
  int ranges;
  int lines;
};

// Through a shuffle, which tells the compiler that all lanes agree, and saves them registers.
__device__ __forceinline__ int warp() { return __shfl_sync(~0u, threadIdx.y, 0); }

// The lines of the batch, as one tall image, that a warp owns. It also walks the lines above and
// below them that its windows reach. A range of whole images has none of those.
struct Range {
  int64_t top;  // The first line that is walked.
  int y;        // Its place in its image.
  int above, owned, steps;

  template <typename Params>
  __device__ __forceinline__ Range(const Params& p, int reach_below) {
    const int64_t begin = int64_t{blockIdx.y * kWarps + warp()} * p.lines;
    owned = greater<int64_t>(lesser<int64_t>(p.lines, int64_t{p.images} * p.height - begin), 0);
    const int depth = begin % p.height, rest = p.height - 1 - (depth + owned - 1) % p.height;
    above = min(depth, kPadding);
    top = begin - above;
    y = depth - above;
    steps = owned ? above + owned + min(rest, reach_below) : 0;
  }

  __device__ __forceinline__ bool owns(int step) const { return unsigned(step - above) < owned; }
};

// Threads past the last strip find all of their own pixels outside the map.
struct Place {
  int channel, left;

  __device__ __forceinline__ explicit Place(int channels)
      : channel((blockIdx.x * kWarp + threadIdx.x) % channels),
        left((blockIdx.x * kWarp + threadIdx.x) / channels * kColumns) {}

  // Of the pixel `across` from the strip's first, in a line of the tall image.
  template <typename T, typename Void>
  __device__ __forceinline__ T* address(const Rows<Void>& rows, int64_t line, int width,
                                        int across = 0) const {
    return static_cast<T*>(rows.data) + (line * width + left + across) * rows.pitch + channel;
  }
};

// Copies a strip and `Margin` pixels on each side to shared memory, a line at each call, with zeros
// outside the map. It does the work of `Staged::fetch` with a pointer that moves along, since here
// every instruction takes the place of a product.
template <typename T, int Margin>
struct Feed {
  using Stage = Staged<T, 1>;
  static constexpr int kGroup = Stage::kGroup, kCopies = ceil_div(kColumns + 2 * Margin, kGroup);
  static constexpr int kBytes = kCopies * kGroup * Stage::kPitch;
  const int turn, x;
  const unsigned pitch, width;
  const T* from;

  __device__ __forceinline__ Feed(const RowsIn& rows, const Place& place, int64_t line, int width)
      : turn(threadIdx.x % kGroup),
        x(place.left - Margin + turn),
        pitch(rows.pitch),
        width(width),
        from(place.address<const T>(rows, line, width, turn - Margin) - turn) {}

  __device__ __forceinline__ static Stage in(char* memory) {
    return {memory + threadIdx.x * sizeof(T)};
  }

  __device__ __forceinline__ void fetch(char* memory) {
    char* to = in(memory).first + turn * (Stage::kPitch - sizeof(T));
#pragma unroll
    for (int j = 0; j < kCopies * kGroup; j += kGroup) {
      const bool wanted = j + turn < kColumns + 2 * Margin && unsigned(x + j) < width;
      copy_async(to + j * Stage::kPitch, from + uint64_t{pitch} * j, wanted);
    }
    from += uint64_t{width} * pitch;
  }
};

// Each warp has a ring of lines: one tensor's strip with its margins, and perhaps another's
// without them.
template <typename T, bool HasOwn>
struct Walk {
  using WideFeed = Feed<T, kPadding>;
  using OwnFeed = Feed<T, 0>;
  static constexpr int kStages = 3, kBytes = WideFeed::kBytes + HasOwn * OwnFeed::kBytes;

  // Calls `body(wide, own, y, step)` for each line of the range, once that has arrived.
  template <typename Params, typename Body>
  __device__ __forceinline__ static void run(const Params& p, const Range& range,
                                             const RowsIn& wide, const RowsIn& own, Body body) {
    WideFeed wide_feed(wide, Place(p.channels), range.top, p.width);
    OwnFeed own_feed(own, Place(p.channels), range.top, p.width);
    char* const ring = dynamic_shared_memory() + warp() * kStages * kBytes;
#pragma unroll 1
    for (int step = 1 - kStages, offset = 0, y = range.y; step < range.steps; ++step) {
      wait_group<kStages - 2>();
      __syncwarp();  // This step's line is there, and every lane has read the one before.
      if (step + kStages <= range.steps) {
        wide_feed.fetch(ring + offset);
        if (HasOwn) own_feed.fetch(ring + offset + WideFeed::kBytes);
      }
      commit_copies();
      offset = offset == (kStages - 1) * kBytes ? 0 : offset + kBytes;
      if (step < 0) continue;
      body(WideFeed::in(ring + offset), OwnFeed::in(ring + offset + WideFeed::kBytes), y, step);
      y = y + 1 < p.height ? y + 1 : 0;
    }
  }

  // The rings' memory then serves the sums over the block.
  template <int Count, typename Term>
  __device__ __forceinline__ static auto terms() {
    return reinterpret_cast<Term(*)[kWarps * kWarp + 1]>(dynamic_shared_memory());
  }

  template <typename Params>
  static void launch(void (*kernel)(Params), const Params& p, int bytes, const Context& context) {
    const int threads = ceil_div(p.width, kColumns) * p.channels;
    launch_with_memory(kernel, dim3(ceil_div(threads, kWarp), p.ranges / kWarps),
                       dim3(kWarp, kWarps), greater(bytes, kWarps * kStages * kBytes), context, p);
  }
};

// The registers hold the sums of the 7 rows that a line adds to, and not a window of inputs. Each
// row's first product moves its sum up, so that sliding costs no instruction.
template <typename T, bool Adds>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocks)
    depthwise_7x7_kernel(const Depthwise7Params p) {
  const Place place(p.channels);
  const Range range(p, kPadding);
  const int channel = place.channel;
  const int64_t stride = int64_t{p.width} * p.channels;
  T* z = place.address<T>(p.z, range.top - kPadding, p.width);
  await_inputs();
  float taps[kTaps];
#pragma unroll
  for (int t = 0; t < kTaps; ++t) {
    taps[t] = channel < p.filters ? p.weight[channel * kTaps + (p.flipped ? kTaps - 1 - t : t)] : 0;
  }
  const float bias = Coefficients<1>(p.bias, 0, p.filters, channel)[0];
  float sums[kSize][kColumns];
  const auto start_image = [&] {
#pragma unroll
    for (int i = 0; i < kSize * kColumns; ++i) sums[i / kColumns][i % kColumns] = bias;
  };
  const auto store = [&](T* to, const float* values) {
    Strip<kColumns>(place.left, p.width).each([&](int c, bool held) {
      if (held) to[unsigned(c * p.channels)] = T(values[c]);
    });
  };

  start_image();
  Walk<T, Adds>::run(p, range, p.x, p.addend, [&](auto wide, auto addend, int y, int step) {
    float x[kSpan];
#pragma unroll
    for (int j = 0; j < kSpan; ++j) x[j] = wide[j][0];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
#pragma unroll
      for (int n = 0; n < kSize * kColumns; ++n) {
        const int j = n / kColumns, c = n % kColumns;
        const float sum = j > 0 ? sums[i][c] : i + 1 < kSize ? sums[i + 1][c] : bias;
        sums[i][c] = fmaf(x[c + j], taps[(kSize - 1 - i) * kSize + j], sum);
      }
    }
#pragma unroll
    for (int c = 0; Adds && c < kColumns; ++c) sums[kPadding][c] += addend[c][0];
    if (y >= kPadding && range.owns(step - kPadding)) store(z, sums[0]);
    z += stride;
    if (y + 1 < p.height) return;
#pragma unroll
    for (int i = 1; i <= kPadding; ++i) {
      if (y + i >= kPadding && range.owns(step + i - kPadding))
        store(z + (i - 1) * stride, sums[i]);
    }
    start_image();
  });
}

// The registers hold the sums of the 49 taps, and the last 4 rows of x and of dy. A pair of rows
// is multiplied at the line that brings the lower of them.
template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocks)
    depthwise_7x7_weight_kernel(const Depthwise7WeightParams p) {
  const Range range(p, 0);
  float xs[kPadding + 1][kSpan][1] = {}, dys[kPadding + 1][kColumns][1] = {};
  float sums[kTaps] = {}, total = 0.f;
  await_inputs();
  Walk<T, true>::run(p, range, p.x, p.dy, [&](auto x, auto dy, int y, int step) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j) xs[kPadding][j][0] = x[j][0];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) dys[kPadding][c][0] = dy[c][0];
    const auto multiply = [&](int x_row, int dy_row) {
#pragma unroll
      for (int n = 0; n < kColumns * kSize; ++n) {
        const int c = n / kSize, j = n % kSize, t = (x_row - dy_row + kPadding) * kSize + j;
        sums[t] = fmaf(dys[dy_row][c][0], xs[x_row][c + j][0], sums[t]);
      }
    };
    if (range.owns(step)) {
      multiply(kPadding, kPadding);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) total += dys[kPadding][c][0];
#pragma unroll
      for (int up = 1; up <= kPadding; ++up) {
        if (y < up) break;
        multiply(kPadding - up, kPadding), multiply(kPadding, kPadding - up);
      }
    }
    slide<1>(xs), slide<1>(dys);
  });
  const int threads = ceil_div(p.width, kColumns) * p.channels, begin = blockIdx.x * kWarp;
  const int64_t first = int64_t{blockIdx.y} * threads + begin;
  const int count = min(kWarp, threads - begin);
  sum_over_block<kTaps, Walk<T, true>>(p.weight_sums + first * kTaps, count * kTaps,
                                       [&](int t) { return sums[t]; });
  sum_over_block<1, Walk<T, true>>(p.bias_sums + first, count, [&](int) { return total; });
}

template <typename T>
void depthwise_7x7(const Depthwise7Params& p, const Context& context) {
  with_flag(p.addend.data, [&](auto adds) {
    constexpr bool kAdds = decltype(adds)::value;
    Walk<T, kAdds>::launch(depthwise_7x7_kernel<T, kAdds>, p, 0, context);
  });
}

template <typename T>
void depthwise_7x7_weight(const Depthwise7WeightParams& p, const Context& context) {
  constexpr int kTermBytes = kTaps * (kWarps * kWarp + 1) * sizeof(float);
  Walk<T, true>::launch(depthwise_7x7_weight_kernel<T>, p, kTermBytes, context);
}

ZOO_KERNEL(depthwise_7x7, Depthwise7Params)
ZOO_KERNEL(depthwise_7x7_weight, Depthwise7WeightParams)

}  // namespace zoo
