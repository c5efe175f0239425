// The `Accumulator` of matrix.cuh, for groups of four warps and swizzled tiles.
//
// The tensor cores then read the tiles themselves, once for a group, while its warps go on.
#pragma once

#include "warpgroup.cuh"

namespace zoo {

// A Height×Width float32 matrix. A group's products are 64 rows high and may be narrow, so it holds
// its rectangle transposed, and a tile can have fewer than 64 pixels.
template <typename T, int Height, int Width, int Threads>
class GroupAccumulator {
  static constexpr int kAcross = lesser(Threads / kGroup, Width / 64), kWide = Width / kAcross;
  static constexpr int kHigh = Height * kAcross * kGroup / Threads, kRun = lesser(kHigh, 128);
  static constexpr int kRuns = kHigh / kRun, kParts = kWide / 64 * kRuns;
  static_assert(kHigh % 16 == 0 && kWide % 64 == 0);

 public:
  // Starts to add a·b. The tiles must have been published, and stay as they are until `finish`.
  template <int Depth, bool TransposedA, bool TransposedB, typename A, typename B>
  __device__ __forceinline__ void add_product(const A& a, const B& b) {
    static_assert(!TransposedA || kRun % 64 == 0);
    // The compiler must know that a warp's threads agree on the group.
    const int group = __shfl_sync(~0u, threadIdx.x / kGroup, 0);
    const unsigned first_a = shared_address(a.data) / 16 + offset<TransposedA, A>(top_of(group), 0);
    const unsigned first_b =
        shared_address(b.data) / 16 + offset<TransposedB, B>(left_of(group), 0);
    pin_all();
    begin_products();
#pragma unroll
    for (int k = 0; k < Depth; k += 16) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        sum_terms<T, TransposedB, TransposedA>(
            values_[i], operand_at<B>(first_b + offset<TransposedB, B>(i / kRuns * 64, k)),
            operand_at<A>(first_a + offset<TransposedA, A>(i % kRuns * kRun, k)));
      }
    }
    commit_products();
  }

  // Waits for its products, after which `Later` others were started.
  template <int Later = 0>
  __device__ __forceinline__ void finish() {
    wait_for_products<Later>();
    pin_all();
  }

  // Stores the corner of `height` by `width`.
  __device__ __forceinline__ void store(float* to, int pitch, int height, int width) const {
    const int row = top_of(threadIdx.x / kGroup) + threadIdx.x % 4 * 2;
    const int column = warp_left() + threadIdx.x % kWarp / 4;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
#pragma unroll
      for (int j = 0; j < kRun / 2; ++j) {
        const int y = row + i % kRuns * kRun + j / 4 * 8 + j % 2;
        const int x = column + i / kRuns * 64 + j / 2 % 2 * 8;
        if (y < height && x < width) to[y * pitch + x] = values_[i][j];
      }
    }
  }

  __device__ __forceinline__ void round_into(
      const Tile<T, Height, Width, Threads, true>& tile) const {
    const int lane = threadIdx.x % kWarp;
    const int row = top_of(threadIdx.x / kGroup) + lane / 16 * 8 + lane % 8;
    T* corner = tile.at(row, warp_left() + (lane & 8));
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
#pragma unroll
      for (int j = 0; j < kRun; j += 16) {
        const float* c = values_[i] + j / 2;
        const auto square = Vector<T>::round({c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]});
        store_transposed(corner + (i / kRuns * Height + i % kRuns * kRun + j) * 64, square.word);
      }
    }
  }

 private:
  __device__ __forceinline__ static int top_of(unsigned group) { return group / kAcross * kHigh; }
  __device__ __forceinline__ static int left_of(unsigned group) { return group % kAcross * kWide; }
  __device__ __forceinline__ static int warp_left() {
    return left_of(threadIdx.x / kGroup) + threadIdx.x % kGroup / kWarp * 16;
  }

  // Where term `k` of a row of the operand lies, in units of 16 bytes.
  template <bool Transposed, typename Layout>
  __device__ __forceinline__ static unsigned offset(unsigned row, unsigned k) {
    const unsigned line = Transposed ? k : row, column = Transposed ? row : k;
    return (column / 64 * Layout::kHeight + line) * (kPixelBytes / 16) + column % 64 / kLanes;
  }

  template <typename Layout>
  __device__ __forceinline__ static uint64_t operand_at(unsigned start) {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightPixels = kPatternBytes / 16;
    return kSwizzled | kEightPixels << 32 | (start + (Layout::kHeight * kPixelBytes / 16 << 16));
  }

  __device__ __forceinline__ void pin_all() {
#pragma unroll
    for (auto& part : values_) pin(part);
  }

  float values_[kParts][kRun / 2] = {};
};

template <typename T, int Height, int Width, int Threads, bool Groups>
using AccumulatorOf = std::conditional_t<Groups, GroupAccumulator<T, Height, Width, Threads>,
                                         Accumulator<T, Height, Width, Threads>>;

// The dynamic shared memory from `bytes` on, or from where a swizzled tile may start after that.
template <typename T, bool Swizzled>
__device__ __forceinline__ T* tile_memory(int bytes = 0) {
  char* first = dynamic_shared_memory() + bytes;
  return reinterpret_cast<T*>(first + (Swizzled ? -shared_address(first) % kPatternBytes : 0));
}

}  // namespace zoo
