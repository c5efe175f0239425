// What the image kernels share. They see a tensor as rows of channels. A thread keeps one column,
// of 8 channels, and walks down the rows: x indexes columns, and y rows, in block and grid alike.
// Rows are counted in 32 bits, which the binding checks, and offsets in 64.
#pragma once

#include "vector.cuh"

namespace zoo {

constexpr int kThreads = 256;

// The rows of a norm's (4, C) coefficients: y = scale·x + shift.
enum Affine { kScale, kShift, kMean, kInverseDeviation };
// The rows of its (5, C) gradient coefficients: dx = scale·dy + slope·x + offset.
enum DxTerms { kWeightGradient, kBiasGradient, kSlope, kOffset, kGradientScale };

// Eight channels of one row of such a table, or `missing` where there is no table.
__device__ __forceinline__ Vector<float> coefficients(const float* table, int row, int channels,
                                                      int channel, float missing = 0.f) {
  if (table) return Vector<float>::load(table + int64_t{row} * channels + channel);
  const float m = missing;
  return Vector<float>::round({m, m, m, m, m, m, m, m});
}

struct Tiling {
  dim3 grid, block;
};

// Blocks of at most `widest` columns. `partials` of them share the rows.
inline Tiling tile(int channels, int widest, int partials) {
  const int columns = channels / kLanes, chunks = ceil_div(columns, widest);
  int width = ceil_div(columns, chunks);
  if (chunks > 1) width += width % 2;  // Whole 32-byte sectors.
  return {dim3(ceil_div(columns, width), partials), dim3(width, kThreads / width)};
}

// For a kernel that reduces nothing: several waves of blocks, which balance themselves.
inline Tiling tile_rows(int channels, int64_t rows, int unroll, const Context& context,
                        int widest = 64) {
  Tiling tiling = tile(channels, widest, 0);
  const int64_t most = ceil_div(24 * context.multiprocessors, tiling.grid.x);
  const int64_t steps = ceil_div(rows, tiling.block.y * unroll);
  tiling.grid.y = steps ? ceil_div(steps, ceil_div(steps, most)) : 0;
  return tiling;
}

// A reduction's blocks are narrow, to keep its partial sums few.
constexpr int kReductionColumns = 16;

__device__ __forceinline__ int first_channel() {
  return (blockIdx.x * blockDim.x + threadIdx.x) * kLanes;
}

// Calls `body(first)` for each of this thread's steps, which covers the rows first + u·blockDim.y
// for u < kUnroll. They may lie past the end: all threads of a block take the same steps.
// `Backwards` starts at the end, where the kernel before left its output in the L2 cache.
template <int kUnroll, bool Backwards = false, typename Body>
__device__ __forceinline__ void walk_rows(unsigned rows, Body body) {
  const unsigned height = blockDim.y * kUnroll;
  const unsigned last = (rows - 1) / height * height;
  for (unsigned top = blockIdx.y * height; top < rows; top += gridDim.y * height) {
    body((Backwards ? last - top : top) + threadIdx.y);
  }
}

template <typename T>
struct Column {
  using Value = Vector<std::remove_const_t<T>>;
  T* data;  // Null where there is no such tensor.
  unsigned pitch;

  __device__ __forceinline__ Value load(unsigned row) const {
    return Value::load(data + uint64_t{row} * pitch);
  }
  __device__ __forceinline__ Value load_or_zero(unsigned row, unsigned rows) const {
    return data && row < rows ? load(row) : Value{};
  }
  __device__ __forceinline__ void prefetch(unsigned row, unsigned rows) const {
    if (data && row < rows) zoo::prefetch(data + uint64_t{row} * pitch);
  }
  __device__ __forceinline__ void store(unsigned row, const Value& value) const {
    value.store(data + uint64_t{row} * pitch);
  }
};

// Asks the L2 cache for the rows of one step of `walk_rows`: from `a`, and with `Both` from `b`.
template <int kUnroll, bool Both, typename T>
__device__ __forceinline__ void prefetch_step(const Column<T>& a, const Column<T>& b,
                                              unsigned first, unsigned rows) {
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    a.prefetch(first + u * blockDim.y, rows);
    if (Both) b.prefetch(first + u * blockDim.y, rows);
  }
}

template <typename T, typename Void>
__device__ __forceinline__ auto column(const Rows<Void>& rows, int channel) {
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
  const bool inside = rows.data && channel >= 0 && channel < rows.channels;
  return Column<Element>{inside ? static_cast<Element*>(rows.data) + channel : nullptr,
                         unsigned(rows.pitch)};
}

// The same for tensors that stand side by side, as if concatenated.
template <typename T, typename Void>
__device__ __forceinline__ auto column(const Rows<Void> (&parts)[kParts], int channel) {
  auto found = column<T>(parts[0], channel);
#pragma unroll
  for (int i = 1; i < kParts; ++i) {
    channel -= parts[i - 1].channels;
    if (channel >= 0) found = column<T>(parts[i], channel);
  }
  return found;
}

template <typename Void>
__host__ __device__ int total_channels(const Rows<Void> (&parts)[kParts]) {
  int total = 0;
  for (int i = 0; i < kParts; ++i) total += parts[i].channels;
  return total;
}

struct Pixel {
  unsigned image;
  int y, x;
};

__device__ __forceinline__ Pixel pixel_at(unsigned row, unsigned height, unsigned width) {
  const unsigned line = row / width;
  return {line / height, int(line % height), int(row % width)};
}

// Σx and Σx² of one channel. They are gathered in fp32 about the first value and handed on in
// fp64, so that a mean far from zero costs the variance nothing.
struct Moments {
  float origin = 0.f, sum = 0.f, squares = 0.f;

  __device__ __forceinline__ void add(float x) {
    x -= origin;
    sum += x;
    squares = fmaf(x, x, squares);
  }
  __device__ __forceinline__ double first(int count) const { return double(origin) * count + sum; }
  __device__ __forceinline__ double second(int count) const {
    return squares + origin * (2.0 * sum + double(origin) * count);
  }
};

// Where a block's sums keep their terms, unless the kernel has memory to spare.
struct OwnScratch {
  template <int N, typename Term>
  __device__ __forceinline__ static auto terms() {
    __shared__ Term terms[N][kThreads + 1];
    return terms;
  }
};

// Sums `value(k)`, for N channels a thread, over threadIdx.y in a fixed order. The block's channel
// c goes to out[c] if c < limit. Every thread of the block must call it.
template <int N, typename Scratch = OwnScratch, typename Sum, typename Value>
__device__ __forceinline__ void sum_over_block(Sum* out, int limit, Value value) {
  using Term = std::decay_t<decltype(value(0))>;
  const auto terms = Scratch::template terms<N, Term>();
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < N; ++k) terms[k][thread] = value(k);
  __syncthreads();
  for (int c = thread; c < min(int(blockDim.x) * N, limit); c += blockDim.x * blockDim.y) {
    Term total = 0;
#pragma unroll 8
    for (int y = 0; y < blockDim.y; ++y) total += terms[c % N][y * blockDim.x + c / N];
    out[c] = total;
  }
}

// Writes the block's share of a (partials, 2, channels) table of partial sums. A `pitch` says that
// they are some of the channels of a wider table.
template <int N, typename Scratch = OwnScratch, typename First, typename Second>
__device__ __forceinline__ void store_sums(double* sums, int channels, First first, Second second,
                                           int pitch = 0) {
  const int begin = blockIdx.x * blockDim.x * N;
  pitch = max(pitch, channels);
  sums += int64_t{blockIdx.y} * 2 * pitch + begin;
  sum_over_block<N, Scratch>(sums, channels - begin, first);
  sum_over_block<N, Scratch>(sums + pitch, channels - begin, second);
}

}  // namespace zoo
