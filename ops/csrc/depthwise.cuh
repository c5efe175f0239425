// What both passes of the depthwise convolution share. It is K×K, with stride S and padding K / 2.
//
// A thread keeps one or two channels and a strip of 7 output columns, and walks down the rows with
// its taps and a window of rows in registers. The rows ahead are on their way to its warp's ring in
// shared memory meanwhile. The batch is walked as one tall image, which is cut into equal ranges:
// every thread has the same work, whatever the shape, and no warp waits for another until the sums
// at the end. x indexes channels and y (range, strip) pairs, in block and grid alike.
#pragma once

#include "activation.cuh"
#include "matrix.cuh"

namespace zoo {

constexpr int kColumns = 7;

template <typename T, int K, int S>
struct Stencil {
  static constexpr int kPadding = K / 2, kTaps = K * K;
  // As many as the registers hold. conv/depthwise.py knows this too.
  static constexpr int kChannels = K == 3 && sizeof(T) == 2 ? 2 : 1;
  using Lane = Vector<T, kChannels>;

  __device__ __forceinline__ static int channel() {
    return (blockIdx.x * blockDim.x + threadIdx.x) * kChannels;
  }
};

// A row of the tall image. `Lead` rows of padding, from y = −Lead on, come before each image.
template <int Lead>
struct Line {
  int image, y;

  __device__ __forceinline__ Line next(int height) const {
    return y + 1 < height ? Line{image, y + 1} : Line{image + 1, -Lead};
  }
};

// Calls `body(left, line, steps)` for this thread's ranges: the strip's first output column, and
// the lines to walk. The first `WarmUp` of them only fill the window, and may lie in image −1.
// All threads take the same steps. One that has no work takes them after the last image.
template <int Lead, int WarmUp, typename Body>
__device__ __forceinline__ void walk_ranges(int images, int height, int width, bool idle,
                                            Body body) {
  const unsigned strips = ceil_div(width, kColumns), walkers = gridDim.y * blockDim.y;
  const unsigned ranges = max(walkers / strips, 1u), period = height + Lead;
  const int64_t lines = int64_t{images} * period, length = ceil_div(lines, ranges);
  for (unsigned first = 0; first < ranges * strips; first += walkers) {
    const unsigned task = first + blockIdx.y * blockDim.y + threadIdx.y;
    const int64_t begin = task / strips * length, top = begin - WarmUp + 2 * period;
    Line<Lead> line{int(top / period) - 2, int(top % period) - Lead};
    if (idle || begin >= lines) line.image = images;
    body(int(task % strips) * kColumns, line, int(length) + WarmUp);
  }
}

// W adjacent pixels of one row. The first `Before` may lie left of the map. Any may lie right of
// it, but most strips have only their last `After` there, and take a path with fewer tests.
template <int W, int Before = 0, int After = 0>
struct Strip {
  static constexpr int kPixels = W;
  int left, count;

  __device__ __forceinline__ Strip(int left, int width) : left(left), count(width - left) {}

  // Calls `body(j, held)` for each pixel, where `held` says that it is in the map.
  template <typename Body>
  __device__ __forceinline__ void each(Body body) const {
    if (count >= W - After) {
#pragma unroll
      for (int j = 0; j < W; ++j) body(j, j < Before ? left >= 0 : j < W - After || j < count);
    } else {
#pragma unroll
      for (int j = 0; j < W; ++j) body(j, j < Before ? left >= 0 : j < count);
    }
  }

  // Calls `body(j, address)` for each pixel in the map. `row` is that of the line's first pixel.
  template <typename T, typename Body>
  __device__ __forceinline__ void write(const RowsOut& rows, unsigned row, int channel,
                                        Body body) const {
    const unsigned pitch = rows.pitch;
    T* at = static_cast<T*>(rows.data) + channel + uint64_t{row + left} * pitch;
    each([&](int j, bool held) {
      if (held) body(j, at);
      at = ahead(at, pitch);
    });
  }

  template <int N>
  __device__ __forceinline__ void zero_outside(float (&values)[W][N]) const {
    each([&](int j, bool held) {
#pragma unroll
      for (int k = 0; k < N; ++k) values[j][k] = held ? values[j][k] : 0.f;
    });
  }
};

// A thread's view of some pixels in its warp's ring.
template <typename T, int N>
struct Staged {
  using Lane = Vector<T, N>;
  // So many neighbours share 16 bytes of each pixel, and take turns to copy them. The pitch puts
  // their copies in different banks.
  static constexpr int kGroup = 16 / sizeof(Lane), kPitch = 40 * sizeof(Lane);
  char* first;

  __device__ __forceinline__ Lane operator[](int pixel) const {
    return *reinterpret_cast<const Lane*>(first + pixel * kPitch);
  }
  __device__ __forceinline__ Staged from(int pixel) const { return {first + pixel * kPitch}; }

  // Starts the copy of a strip. Zeros stand for what is outside the map, or has no tensor.
  template <typename Strip>
  __device__ __forceinline__ void fetch(const Strip& strip, const RowsIn& rows, unsigned row,
                                        int channel) const {
    const int turn = threadIdx.x % kGroup;
    // The first pixel's row may be negative, so the unsigned product is that of a later one.
    const T* from =
        static_cast<const T*>(rows.data) + (channel - turn * N) - 2 * kGroup * rows.pitch;
    from += uint64_t{row + strip.left + turn + kGroup} * unsigned(rows.pitch);
    char* to = first + turn * (kPitch - sizeof(Lane));
    const int count = rows.data ? strip.count - turn : 0;
#pragma unroll
    for (int j = 0; j < Strip::kPixels; j += kGroup) {
      from += kGroup * rows.pitch;
      const bool inside = j < count && (j > 0 || strip.left + turn >= 0);
      if (j + turn < Strip::kPixels || j + kGroup <= Strip::kPixels)
        copy_async(to + j * kPitch, from, inside);
    }
  }
};

// Each warp's ring holds `Stages` lines of `Pixels`. A block has up to `Threads`.
template <typename T, int N, int Pixels, int Stages, int Threads>
struct Ring {
  using Stage = Staged<T, N>;
  static constexpr int kThreads = Threads, kBytes = Pixels * Stage::kPitch;

  // Calls `fetch(stage, line, step)` for each line, and `body` likewise once that has arrived.
  // `body` also sees the steps before the first, with lines of no image.
  template <typename Line, typename Fetch, typename Body>
  __device__ __forceinline__ static void walk(Line line, int steps, int height, Fetch fetch,
                                              Body body) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    char* mine = dynamic_shared_memory() + thread / 32 * Stages * kBytes;
    mine += thread % 32 * sizeof(typename Stage::Lane);
    Line wanted = line;
#pragma unroll 1
    for (int step = 1 - Stages, offset = 0; step < steps; ++step) {
      wait_group<Stages - 2>();
      __syncwarp();
      if (step + Stages <= steps) fetch(Stage{mine + offset}, wanted, step + Stages - 1);
      commit_copies();
      wanted = wanted.next(height);
      offset = offset == (Stages - 1) * kBytes ? 0 : offset + kBytes;
      body(Stage{mine + offset}, Line{step < 0 ? -1 : line.image, line.y}, step);
      if (step >= 0) line = line.next(height);
    }
  }

  // The rings' memory then serves the sums over the block.
  template <int Count, typename Term>
  __device__ __forceinline__ static auto terms() {
    return reinterpret_cast<Term(*)[Threads + 1]>(dynamic_shared_memory());
  }

  // One block for each multiprocessor, with as many warps as its shared memory has rings for.
  template <typename Params>
  static void launch(void (*kernel)(Params), const Params& p, int term_bytes,
                     const Context& context) {
    int most;
    cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device);
    const int warps = lesser(Threads / 32, most / (Stages * kBytes));
    const dim3 grid(ceil_div(p.x.channels, p.lanes * N), p.partials);
    const int bytes = greater(warps * Stages * kBytes, term_bytes * (Threads + 1));
    launch_with_memory(kernel, grid, dim3(p.lanes, warps * 32 / p.lanes), bytes, context, p);
  }
};

// Moves a window's rows up by `Steps`.
template <int Steps, int H, int W, int N>
__device__ __forceinline__ void slide(float (&window)[H][W][N]) {
#pragma unroll
  for (int i = 0; i < (H - Steps) * W * N; ++i) {
    window[i / (W * N)][i / N % W][i % N] = window[i / (W * N) + Steps][i / N % W][i % N];
  }
}

template <int W, int N>
__device__ __forceinline__ void clear(float (&row)[W][N]) {
#pragma unroll
  for (int i = 0; i < W * N; ++i) row[i / N][i % N] = 0.f;
}

// Channels past the filters are padding.
template <int Taps, int N>
__device__ __forceinline__ void load_filters(float (&taps)[Taps][N], const float* weight,
                                             int channel, int filters) {
#pragma unroll
  for (int i = 0; i < Taps * N; ++i) {
    taps[i % Taps][i / Taps] = channel + i / Taps < filters ? weight[channel * Taps + i] : 0.f;
  }
}

// N channels of one row of a coefficient table, or `missing` where there is no table.
template <int N>
struct Coefficients {
  float values[N];

  __device__ __forceinline__ Coefficients(const float* table, int row, int channels, int channel,
                                          float missing = 0.f) {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      values[k] = table && channel < channels ? table[row * channels + channel + k] : missing;
    }
  }
  __device__ __forceinline__ float operator[](int k) const { return values[k]; }
};

// Calls `body` with the size and the stride, as std::integral_constant.
template <typename Params, typename Body>
void with_stencil(const Params& p, Body body) {
  with_flag(p.size == 3, [&](auto small) {
    with_flag(p.stride == 1, [&](auto dense) {
      body(std::integral_constant<int, decltype(small)::value ? 3 : 5>{},
           std::integral_constant<int, decltype(dense)::value ? 1 : 2>{});
    });
  });
}

}  // namespace zoo
