// Products of 16-bit tiles in shared memory on the tensor cores, and the copies that fill the
// tiles.
//
// The products need sm_80. An instruction that the target lacks traps, which fails the launch.
#pragma once

#include "activation.cuh"
#include "rows.cuh"

namespace zoo {

// The CPU emulator brings its own versions of these.
#ifdef __CUDACC__

// The target's compute capability, such as 90.
__host__ __device__ constexpr int architecture() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ / 10;
#else
  return 0;
#endif
}

__device__ __forceinline__ char* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Starts a copy of 16 bytes to shared memory. Unless `inside`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool inside) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = inside ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, but for those of its last `Pending` commits.
template <int Pending>
__device__ __forceinline__ void wait_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Four 8×8 matrices. Lane l points at row l % 8 of matrix l / 8.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// The reverse of `load_matrices<true>`.
__device__ __forceinline__ void store_transposed(void* row, const uint32_t (&from)[4]) {
#if __CUDA_ARCH__ >= 900
  const unsigned address = __cvta_generic_to_shared(row);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
#else
  __trap();
#endif
}

// c (16×8) += a (16×16) · b (16×8)
template <typename T>
__device__ __forceinline__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define ZOO_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    ZOO_MMA("f16");
  } else {
    ZOO_MMA("bf16");
  }
#undef ZOO_MMA
#else
  __trap();
#endif
}

#endif

constexpr char kNeeds16Bits[] = "the tensor cores take only float16 and bfloat16";

// Where the target lacks `multiply_add`, a kernel traps at once, which keeps its build short.
__device__ __forceinline__ bool has_mma() { return architecture() >= 80; }

// `pending` is at most 3.
__device__ __forceinline__ void wait_for_copies(int pending) {
  if (pending == 0) wait_group<0>();
  if (pending == 1) wait_group<1>();
  if (pending == 2) wait_group<2>();
  if (pending == 3) wait_group<3>();
}

template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// `combine(a, b)` of each pair of 16-bit values. These kernels are bound by their instructions, and
// most of those would otherwise unpack and compare single values.
template <typename T, typename Combine>
__device__ __forceinline__ Pack<T, kLanes> by_pairs(Pack<T, kLanes> a, const Pack<T, kLanes>& b,
                                                    Combine combine) {
#pragma unroll
  for (int i = 0; i < a.kWords; ++i) {
    a.word[i] =
        bit_cast<uint32_t>(combine(bit_cast<Pair<T>>(a.word[i]), bit_cast<Pair<T>>(b.word[i])));
  }
  return a;
}

// A masked activation, on values that have been rounded.
template <typename T>
class Clamp {
 public:
  __device__ __forceinline__ explicit Clamp(int kind)
      : lowest_(both(kind == kNoActivation ? -INFINITY : 0.f)),
        highest_(both(kind == kRelu6 ? 6.f : INFINITY)),
        floor_(both(kind == kNoActivation ? NAN : 0.f)),
        ceiling_(both(kind == kRelu6 ? 6.f : NAN)) {}

  __device__ __forceinline__ Vector<T> operator()(const Vector<T>& x) const {
    return by_pairs(x, x,
                    [&](auto a, auto) { return __hmin2_nan(__hmax2_nan(a, lowest_), highest_); });
  }

  // From the activation's result, `y`.
  __device__ __forceinline__ Vector<T> gradient(const Vector<T>& dy, const Vector<T>& y) const {
    return by_pairs(dy, y, [&](auto g, auto a) {
      return bit_cast<uint32_t>(g) & ~(__hle2_mask(a, floor_) | __hge2_mask(a, ceiling_));
    });
  }

 private:
  __device__ __forceinline__ static Pair<T> both(float x) {
    return bit_cast<Pair<T>>(Pack<T, 2>::round({x, x}));
  }

  Pair<T> lowest_, highest_;
  Pair<T> floor_, ceiling_;  // Nothing is beyond NaN.
};

// A matrix in shared memory. Its rows are 16 bytes too long, so that eight of them share no bank.
// A `Swizzled` one is laid out as warpgroup.cuh needs it, with one set of 64 columns after another.
//
// Outside the products, a thread keeps one column of 8 elements, and its `kPieces` rows of it. It
// can use the pieces that it has copied itself with no barrier.
template <typename T, int Height, int Width, int Threads, bool Swizzled = false>
struct Tile {
  static constexpr int kPitch = Swizzled ? 64 : Width + kLanes;
  static constexpr int kHeight = Height, kSize = Height * (Swizzled ? Width : kPitch);
  static constexpr int kColumns = Width / kLanes, kStep = Threads / kColumns;
  static constexpr int kPieces = Height / kStep;
  static_assert(kStep * kColumns == Threads && kPieces * kStep == Height);

  T* data;

  __device__ __forceinline__ static int channel() { return threadIdx.x % kColumns * kLanes; }
  __device__ __forceinline__ static int row(int i) { return threadIdx.x / kColumns + i * kStep; }
  __device__ __forceinline__ T* at(int row, int column) const {
    if (!Swizzled) return data + row * kPitch + column;
    return data + ((column >> 6) * Height + row) * kPitch + ((column & 63) ^ (row & 7) * kLanes);
  }
  __device__ __forceinline__ Tile operator[](int index) const { return {data + index * kSize}; }
  __device__ __forceinline__ Vector<T> load(int i) const {
    return Vector<T>::load(at(row(i), channel()));
  }
  __device__ __forceinline__ void store(int i, const Vector<T>& value) const {
    value.store(at(row(i), channel()));
  }

  // Starts to copy the part of `from` whose corner is (top, left), with zeros past its edges.
  __device__ __forceinline__ void fetch(const RowsIn& from, unsigned rows, unsigned top,
                                        int left) const {
    const unsigned pitch = from.pitch;
    const T* source =
        static_cast<const T*>(from.data) + uint64_t{top + row(0)} * pitch + left + channel();
    const unsigned limit = left + channel() < from.channels ? rows - top : 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i, source += uint64_t{pitch} * kStep) {
      copy_async(at(row(i), channel()), source, row(i) < limit);
    }
  }
};

// How many of `warps` stand one above the other, for each one's share to be nearest a square.
constexpr int warps_down(int height, int width, int warps) {
  int down = 1;
  for (; warps > 1; warps /= 2) {
    if (height > width) {
      height /= 2, down *= 2;
    } else {
      width /= 2;
    }
  }
  return down;
}

// A Height×Width float32 matrix in a block's registers. Each warp holds a rectangle of it.
template <typename T, int Height, int Width, int Threads>
class Accumulator {
  static constexpr int kDown = warps_down(Height, Width, Threads / kWarp);
  static constexpr int kHigh = Height / kDown, kWide = Width * kDown * kWarp / Threads;
  static_assert(kHigh % 16 == 0 && kWide % 16 == 0);

 public:
  // Adds a·b, over the first `depth` of their `Depth` terms. An operand is stored with the terms
  // along its rows, or down its columns if it is transposed.
  template <int Depth, bool TransposedA, bool TransposedB, typename A, typename B>
  __device__ __forceinline__ void add_product(const A& a, const B& b, int depth = Depth) {
    const int lane = threadIdx.x % kWarp;
    // The four matrices of a 16×16 square, by columns and by rows.
    const int down = lane % 16, across = lane / 16 * 8;
    const int down2 = lane % 8 + across, across2 = lane & 8;
    const T* from_a = TransposedA ? a.at(down2, top() + across2) : a.at(top() + down, across);
    const T* from_b = TransposedB ? b.at(down, left() + across) : b.at(left() + down2, across2);
    const auto add_terms = [&](int first, auto count) {
#pragma unroll
      for (int step = 0; step < decltype(count)::value; step += 16) {
        const int k = first + step;
        uint32_t as[kHigh / 16][4], bs[4];
#pragma unroll
        for (int i = 0; i < kHigh; i += 16) {
          const int offset = TransposedA ? k * A::kPitch + i : i * A::kPitch + k;
          load_matrices<TransposedA>(as[i / 16], from_a + offset);
        }
#pragma unroll
        for (int j = 0; j < kWide; j += 16) {
          const int offset = TransposedB ? k * B::kPitch + j : j * B::kPitch + k;
          load_matrices<TransposedB>(bs, from_b + offset);
#pragma unroll
          for (int i = 0; i < kHigh / 16; ++i) {
            multiply_add<T>(values_[i][j / 8], as[i], bs[0], bs[1]);
            multiply_add<T>(values_[i][j / 8 + 1], as[i], bs[2], bs[3]);
          }
        }
      }
    };
    constexpr int kRun = lesser(Depth, 64);
#pragma unroll 1
    for (int k = 0; k < (Depth == kRun ? Depth : depth); k += kRun) {
      add_terms(k, std::integral_constant<int, kRun>{});
    }
  }

  // Waits for the products, which only a `GroupAccumulator` must.
  template <int Later = 0>
  __device__ __forceinline__ void finish() {}

  // Calls `body(row, column, first, second)` for each of this thread's pairs of neighbours.
  template <typename Body>
  __device__ __forceinline__ void for_each_pair(Body body) const {
    const int row = top() + threadIdx.x % kWarp / 4, column = left() + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kHigh / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kWide / 8; ++j) {
        const auto& c = values_[i / 2][j];
        body(row + 8 * i, column + 8 * j, c[i % 2 * 2], c[i % 2 * 2 + 1]);
      }
    }
  }

  // Stores the corner of `height` by `width`, which is even.
  __device__ __forceinline__ void store(float* to, int pitch, int height, int width) const {
    for_each_pair([&](int row, int column, float first, float second) {
      if (row < height && column < width) {
        Pack<float, 2>::round({first, second}).store(to + row * pitch + column);
      }
    });
  }

  __device__ __forceinline__ void round_into(const Tile<T, Height, Width, Threads>& tile) const {
    for_each_pair([&](int row, int column, float first, float second) {
      Pack<T, 2>::round({first, second}).store(tile.at(row, column));
    });
  }

  // The corner of this warp's rectangle.
  __device__ __forceinline__ static int top() { return threadIdx.x / kWarp % kDown * kHigh; }
  __device__ __forceinline__ static int left() { return threadIdx.x / kWarp / kDown * kWide; }

 private:
  float values_[kHigh / 16][kWide / 8][4] = {};
};

// Adds up two values a channel over the threads that share a column of a tile, in a fixed order,
// and writes the block's share of a (partials, 2, channels) table. It overwrites the shared memory.
template <typename Layout, typename First, typename Second>
__device__ __forceinline__ void store_tile_sums(double* sums, int channels, First first,
                                                Second second) {
  using Term = std::decay_t<decltype(first(0))>;
  constexpr int kWidth = Layout::kColumns * kLanes, kSharers = Layout::kStep * Layout::kColumns;
  const auto terms = reinterpret_cast<Term(*)[kSharers + 1]>(dynamic_shared_memory());
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    terms[k][threadIdx.x] = first(k), terms[kLanes + k][threadIdx.x] = second(k);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * kWidth; i += kSharers) {
    const int which = i / kWidth, c = i % kWidth, channel = blockIdx.x * kWidth + c;
    Term total = 0;
#pragma unroll 8
    for (int y = 0; y < Layout::kStep; ++y) {
      total += terms[which * kLanes + c % kLanes][y * Layout::kColumns + c / kLanes];
    }
    if (channel < channels) sums[(int64_t{blockIdx.y} * 2 + which) * channels + channel] = total;
  }
}

// The shared memory that `store_tile_sums` needs.
constexpr int sums_bytes(int threads) { return 2 * kLanes * (threads + 1) * sizeof(double); }

}  // namespace zoo
