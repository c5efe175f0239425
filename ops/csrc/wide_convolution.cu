// A 1×1 or 3×3 convolution or its input's gradient, with the work of the norm that follows in its
// stores. It makes one pass over device memory, and reads the input again from the L2 cache for
// each tap and each column of blocks.
//
// A block keeps `Width` of y's channels, and takes every gridDim.y-th tile of 192 pixels. Its warps
// have three jobs, which go on at the same time:
//
// - One thread has the copy engine fill a ring of stages, each with 64 channels of one tap.
// - Three warpgroups multiply 64 pixels each, and round their results into shared memory.
// - Six warps take the results from there. A thread keeps 8 channels, adds to them, masks them,
//   stores them, and takes the sums that a norm needs.
//
// A gradient at stride 2 is four convolutions, one for each place in a square of four pixels.
// `wide_gelu` has the same copies and products, and other work for the storing warps.
#include "pipeline.cuh"
#include "warpgroup.cuh"

namespace zoo {

struct WideParams {
  RowsIn x;
  RowsOut y;
  const void* weight;   // (y.channels, size, size, x.channels), with those swapped if `backward`.
  const void* bias;     // With it comes a ReLU.
  RowsIn addend;        // It may be y itself.
  RowsIn behind;        // A ReLU's result, which masks y. With `sums`, the input of a norm.
  const uint8_t* mask;  // These two go with that norm.
  const float* affine;
  double* sums;  // The moments of y, or if `backward` the sums of y and y·(behind − mean).
  int images;
  int x_height;
  int x_width;
  int y_height;
  int y_width;
  int size;  // Of the filter. The padding is half of it.
  int stride;
  int tile_width;
  int partials;
  bool backward;
};

constexpr int kHeight = 192, kMultipliers = 3 * kGroup, kStorers = kHeight;
constexpr int kBlock = kMultipliers + kStorers + kWarp;
constexpr int kStages = 4;
constexpr unsigned kNoRow = ~0u;

// The windows on x. Each gives a square of y's pixels, whose side is `places`.
struct Geometry {
  CUtensorMap x, weight;
  Windows windows;
  int places, tiles;
};

template <typename T, int Width>
struct Shared {
  static constexpr int kSquares = ceil_div(Width, kDepth);

  struct Stage {
    char inputs[kHeight * kPixelBytes], weights[kSquares][kSquareBytes];
  };
  // The 16 bytes at its end also keep eight lines out of each other's banks.
  struct Line {
    T values[Width];
    unsigned row, unused[3];
  };

  Stage stages[kStages];
  Line lines[kHeight];
  float biases[Width];
  Barrier filled[kStages], emptied[kStages], rounded, stored;
};

struct Ring {
  int stage = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Calls `body(top, down, across)` for each of the block's tiles and each place in the square. It
// starts with the last pixels, which the kernel before left in the L2 cache.
template <typename Body>
__device__ __forceinline__ void for_each_tile(const Geometry& g, Body body) {
  for (int tile = g.tiles - 1 - blockIdx.y; tile >= 0; tile -= gridDim.y) {
#pragma unroll 1
    for (int place = 0; place < g.places * g.places; ++place) {
      body(unsigned(tile) * kHeight, place / 2, place % 2);
    }
  }
}

// Along one side of the filter, every `places`-th tap from the first reaches a place. In the window
// they start at `offset`, and go backwards in a gradient.
template <bool Backward>
struct Taps {
  int first = 0, count, offset = 0;

  __device__ __forceinline__ Taps(const WideParams& p, const Geometry& g, int place)
      : count(p.size) {
    if (!Backward) return;
    const int halves = g.places - 1;
    first = (place + p.size / 2) & halves;
    count = (p.size - first + halves) >> halves;
    offset = ((place + p.size / 2) >> halves) - g.windows.first;
  }

  __device__ __forceinline__ int at(int i) const { return Backward ? offset - i : i; }
};

// The row of y that a window gives at a place.
__device__ __forceinline__ unsigned row_of(const WideParams& p, const Geometry& g, unsigned window,
                                           int down, int across) {
  if (window >= p.images * g.windows.height * g.windows.width) return kNoRow;
  if (g.places == 1) return window;
  const Pixel at = pixel_at(window, g.windows.height, g.windows.width);
  const int y = 2 * at.y + down, x = 2 * at.x + across;
  return y < p.y_height && x < p.y_width ? (at.image * p.y_height + y) * p.y_width + x : kNoRow;
}

template <bool Backward, typename T, int Width>
__device__ __forceinline__ void copy_stages(const WideParams& p, const Geometry& g,
                                            Shared<T, Width>& shared) {
  using Memory = Shared<T, Width>;
  constexpr int kWeightBytes = Backward ? Memory::kSquares * kSquareBytes : Width * kPixelBytes;
  const int left = blockIdx.x * Width, apart = Backward ? g.places : 1;
  // Where each stage always has the same part of the weight, that is copied once.
  const bool stays = p.size == 1 && kStages % ceil_div(p.x.channels, kDepth) == 0;
  int weights_left = stays ? kStages : INT32_MAX;
  Ring ring;
  for_each_tile(g, [&](unsigned top, int down, int across) {
    Pixel corner = pixel_at(top, g.windows.height, g.windows.width);
    corner.y = g.windows.first + corner.y * g.windows.stride;
    corner.x = g.windows.first + corner.x * g.windows.stride;
    const Taps<Backward> rows(p, g, down), columns(p, g, across);
    const auto copy = [&](int channel, int i, int j) {
      auto& stage = shared.stages[ring.stage];
      Barrier* filled = shared.filled + ring.stage;
      const int tap = (rows.first + i * apart) * p.size + columns.first + j * apart;
      const bool weighs = weights_left-- > 0;
      wait_for_round(shared.emptied + ring.stage, ring.parity ^ 1);
      arrive_and_expect(filled, sizeof(stage.inputs) + weighs * kWeightBytes);
      copy_tap(stage.inputs, &g.x, filled, channel, corner, rows.at(i), columns.at(j));
      ring.advance();
      if (weighs && !Backward) copy_box(stage.weights, &g.weight, filled, channel, tap, left);
#pragma unroll
      for (int k = 0; weighs && Backward && k < Memory::kSquares; ++k) {
        copy_box(stage.weights[k], &g.weight, filled, left + k * kDepth, tap, channel);
      }
    };
#pragma unroll 1
    for (int channel = 0; channel < p.x.channels; channel += kDepth) {
#pragma unroll 1
      for (int i = 0; i < rows.count; ++i) {
#pragma unroll 1
        for (int j = 0; j < columns.count; ++j) copy(channel, i, j);
      }
    }
  });
}

template <bool Backward, typename T, int Width>
__device__ __forceinline__ void multiply(const WideParams& p, const Geometry& g,
                                         Shared<T, Width>& shared, int warp) {
  using Memory = Shared<T, Width>;
  // In units of 16 bytes: from one stage to the next, and from 16 terms to the next.
  constexpr int kStageStep = sizeof(typename Memory::Stage) / 16;
  constexpr int kInputStep = sizeof(T), kWeightStep = Backward ? kPixelBytes : kInputStep;
  const unsigned inputs = (shared_address(shared.stages[0].inputs) + warp / 4 * kSquareBytes) / 16;
  const unsigned weights = shared_address(shared.stages[0].weights) / 16;
  const int lane = threadIdx.x % kWarp;
  Ring ring;
  int parity = 0;
  for_each_tile(g, [&](unsigned top, int down, int across) {
    float sums[Width / 2];
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] = shared.biases[i / 4 * 8 + lane % 4 * 2 + i % 2];
    const int taps = Taps<Backward>(p, g, down).count * Taps<Backward>(p, g, across).count;
#pragma unroll 1
    for (int left = taps * ceil_div(p.x.channels, kDepth); left > 0; --left, ring.advance()) {
      const unsigned a = inputs + ring.stage * kStageStep, b = weights + ring.stage * kStageStep;
      wait_for_round(shared.filled + ring.stage, ring.parity);
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < kDepth / 16; ++k) {
        sum_terms<T, false, Backward>(sums, tile_operand(a + k * kInputStep),
                                      tile_operand(b + k * kWeightStep));
      }
      commit_products();
      // The other two groups keep the tensor cores busy meanwhile.
      wait_for_products<0>();
      pin(sums);
      if (lane == 0) arrive(shared.emptied + ring.stage);
    }

    const unsigned row = row_of(p, g, top + 16 * warp + lane % 16, down, across);
    auto* lines = shared.lines + 16 * warp;
    wait_for_round(&shared.stored, parity ^= 1);
    if (lane < 16) lines[lane].row = row;
#pragma unroll
    for (int i = 0; i < Width / 2; i += 2) {
      T* to = lines[lane / 4 + i % 4 * 4].values + i / 4 * 8 + lane % 4 * 2;
      Pack<T, 2>::round({sums[i], sums[i + 1]}).store(to);
    }
    arrive(&shared.rounded);
  });
}

// What is done with the results besides storing them.
enum class Work { kMoments, kBackwardSums, kClamps };

__device__ __forceinline__ unsigned storer() { return threadIdx.x - kMultipliers; }

// Asks for what the stores of a row will read, while that is still being multiplied.
template <typename T, int Width>
__device__ __forceinline__ void prefetch_row(const WideParams& p, uint64_t row) {
  if (row == kNoRow) return;
  const int left = blockIdx.x * Width, bytes = min(Width, p.y.channels - left) * sizeof(T);
  const auto ask = [&](const RowsIn& rows) {
    if (rows.data) prefetch_run(static_cast<const T*>(rows.data) + row * rows.pitch + left, bytes);
  };
  ask(p.addend), ask(p.behind);
  if (p.mask) prefetch(p.mask + (row * p.y.channels + left) / kLanes);
}

// The values whose bits are set.
template <typename T>
__device__ __forceinline__ Vector<T> masked(Vector<T> values, unsigned mask) {
#pragma unroll
  for (int i = 0; i < values.kWords; ++i) {
    values.word[i] &= (mask * 0x8001 >> 2 * i & 0x10001) * 0xffff;
  }
  return values;
}

template <Work W, typename T, int Width>
__device__ __forceinline__ void store_results(const WideParams& p, const Geometry& g,
                                              Shared<T, Width>& shared) {
  constexpr int kColumns = Width / kLanes, kStep = kStorers / kColumns;
  // So many rows' loads are on their way at once.
  constexpr int kBatch = 4;
  static_assert(kHeight % (kBatch * kStep) == 0);
  const int own = storer() % kColumns * kLanes, channel = blockIdx.x * Width + own;
  const bool works = channel < p.y.channels;
  const auto y = column<T>(p.y, channel);
  const auto addend = column<T>(p.addend, channel), behind = column<T>(p.behind, channel);
  const unsigned mask_pitch = p.y.channels / kLanes;
  Moments moments[kLanes];
  float sums[kLanes] = {}, products[kLanes] = {};
  int count = 0, parity = 1;

  const auto store_batch = [&](int first, const Vector<float>& mean) {
    unsigned rows[kBatch], masks[kBatch];
    Vector<T> values[kBatch], addends[kBatch], behinds[kBatch];
    const auto result = [&](int u) {
      return Vector<T>::load(shared.lines[first + u * kStep].values + own);
    };
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const unsigned row = rows[u] = shared.lines[first + u * kStep].row;
      if (W == Work::kMoments) {
        values[u] = result(u);
        continue;
      }
      addends[u] = addend.load_or_zero(row, kNoRow), behinds[u] = behind.load_or_zero(row, kNoRow);
      if (W == Work::kClamps) continue;
      masks[u] =
          row == kNoRow ? 0 : p.mask[uint64_t{row} * mask_pitch + unsigned(channel) / kLanes];
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const bool real = rows[u] != kNoRow;
      const auto add = [](auto a, auto b) { return __hadd2(a, b); };
      auto v = W == Work::kMoments ? values[u] : by_pairs(result(u), addends[u], add);
      if (W == Work::kBackwardSums) v = masked<T>(v, masks[u]);
      if (W == Work::kClamps && p.behind.data) v = Clamp<T>(kRelu).gradient(v, behinds[u]);
      if (W == Work::kClamps && p.bias) v = Clamp<T>(kRelu)(v);
      if (real) y.store(rows[u], v);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        if (W == Work::kMoments && u == 0 && count == 0) moments[k].origin = v[k];
        if (W == Work::kMoments && real) moments[k].add(v[k]);
        if (W == Work::kBackwardSums) {
          sums[k] += v[k], products[k] = fmaf(v[k], behinds[u][k] - mean[k], products[k]);
        }
      }
      count += real;
    }
  };

  for_each_tile(g, [&](unsigned top, int down, int across) {
    if (W != Work::kMoments) {
      prefetch_row<T, Width>(p, row_of(p, g, top + storer(), down, across));
    }
    const auto mean = coefficients(works ? p.affine : nullptr, kMean, p.y.channels, channel);
    wait_for_round(&shared.rounded, parity ^= 1);
#pragma unroll 1
    for (int first = storer() / kColumns; works && first < kHeight; first += kBatch * kStep) {
      store_batch(first, mean);
    }
    arrive(&shared.stored);
  });
  if (W == Work::kClamps) return;

  // The threads that share a column add their sums in a fixed order, where the lines were.
  const auto terms = reinterpret_cast<double (*)[kStorers + 1]>(shared.lines);
  sync_some<kStorers>();
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    terms[k][storer()] = W == Work::kMoments ? moments[k].first(count) : sums[k];
    terms[kLanes + k][storer()] = W == Work::kMoments ? moments[k].second(count) : products[k];
  }
  sync_some<kStorers>();
  for (int i = storer(); i < 2 * Width; i += kStorers) {
    const int which = i / Width, c = i % Width, target = blockIdx.x * Width + c;
    double total = 0;
#pragma unroll
    for (int j = 0; j < kStep; ++j) {
      total += terms[which * kLanes + c % kLanes][j * kColumns + c / kLanes];
    }
    if (target < p.y.channels) p.sums[(blockIdx.y * 2 + which) * p.y.channels + target] = total;
  }
}

template <typename Memory>
__device__ __forceinline__ void start_barriers(const Geometry& g, Memory& shared) {
  if (threadIdx.x == 0) {
    prefetch_map(&g.x), prefetch_map(&g.weight);
    for (int i = 0; i < kStages; ++i) {
      start_barrier(shared.filled + i, 1);
      start_barrier(shared.emptied + i, kMultipliers / kWarp);
    }
    start_barrier(&shared.rounded, kMultipliers);
    start_barrier(&shared.stored, kStorers);
    publish_copies();
  }
}

template <typename T, int Width>
__global__ void __launch_bounds__(kBlock, 1)
    wide_kernel(const __grid_constant__ WideParams p, const __grid_constant__ Geometry g) {
  if (!has_warpgroups()) return __trap();
  auto& shared = *reinterpret_cast<Shared<T, Width>*>(pixel_memory());
  start_barriers(g, shared);
  await_inputs();
  if (threadIdx.x < Width) {
    const int channel = blockIdx.x * Width + threadIdx.x;
    const T* bias = channel < p.y.channels ? static_cast<const T*>(p.bias) : nullptr;
    shared.biases[threadIdx.x] = bias ? float(bias[channel]) : 0.f;
  }
  __syncthreads();

  // The exchange tells the compiler that a warp's threads stay together.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);
  if (warp < kMultipliers / kWarp) {
    p.backward ? multiply<true>(p, g, shared, warp) : multiply<false>(p, g, shared, warp);
  } else if (warp == kBlock / kWarp - 1) {
    if (threadIdx.x % kWarp) return;
    p.backward ? copy_stages<true>(p, g, shared) : copy_stages<false>(p, g, shared);
  } else if (!p.sums) {
    store_results<Work::kClamps>(p, g, shared);
  } else if (p.backward) {
    store_results<Work::kBackwardSums>(p, g, shared);
  } else {
    store_results<Work::kMoments>(p, g, shared);
  }
}

inline bool describe(const WideParams& p, Geometry& g) {
  g.places = p.backward ? p.stride : 1;
  g.windows = {p.images, ceil_div(p.y_height, g.places), ceil_div(p.y_width, g.places),
               p.backward ? -(p.size / 2 / p.stride) : -(p.size / 2), p.backward ? 1 : p.stride};
  g.tiles = ceil_div(p.images * g.windows.height * g.windows.width, kHeight);
  const int taps = p.size * p.size;
  const bool mapped =
      map_windows(&g.x, p.x, p.x_height, p.x_width, g.windows, kHeight) &&
      (p.backward
           ? map_weight(&g.weight, p.weight, p.x.channels, taps, p.y.channels, kDepth)
           : map_weight(&g.weight, p.weight, p.y.channels, taps, p.x.channels, p.tile_width));
  refusal = mapped ? nullptr : "the driver refused to describe a tensor to the copy engine";
  return mapped;
}

template <typename T, int Width>
void launch_if_chosen(const WideParams& p, const Context& context) {
  if (p.tile_width != Width) return;
  Geometry g = {};
  if (!describe(p, g)) return;
  launch_with_memory(wide_kernel<T, Width>, dim3(ceil_div(p.y.channels, Width), p.partials), kBlock,
                     kPatternBytes + sizeof(Shared<T, Width>), context, p, g);
}

template <typename T>
void wide_convolution(const WideParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    refusal = "there is no such tile";
    launch_if_chosen<T, 96>(p, context);
    launch_if_chosen<T, 128>(p, context);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(wide_convolution, WideParams)

// A 1×1 with a bias and a GELU, which also stores the GELU's derivative. The input's gradient of
// the 1×1 after it then only has to multiply, and takes the sums for that bias. These are kernels
// of their own because `wide_kernel` has no registers to spare.
struct WideGeluParams {
  RowsIn x;
  RowsOut y;
  const void* weight;   // (y.channels, x.channels), with those swapped in a gradient.
  const float* affine;  // Its shift is the bias.
  RowsOut derivative;   // If it is wanted.
  RowsIn behind;        // That derivative, in a gradient.
  double* sums;         // (partials, y.channels), of a gradient.
  int images;
  int height;
  int width;
  int partials;
};

constexpr int kWidth = 128, kColumns = kWidth / kLanes;
constexpr int kRowStep = kStorers / kColumns, kRows = kHeight / kRowStep;

// A storing thread's part of each tile.
template <typename T>
struct Strip {
  int line = storer() / kColumns, own = storer() % kColumns * kLanes;

  // Its row i of the tile at `top` is one of y's if i·kRowStep is less than this.
  __device__ __forceinline__ int reach(const WideGeluParams& p, unsigned top) const {
    return int(lesser<unsigned>(p.images * p.height * p.width - top, kHeight)) - line;
  }

  template <typename Void>
  __device__ __forceinline__ auto start(const Rows<Void>& rows, unsigned top) const {
    const auto all = column<T>(rows, blockIdx.x * kWidth + own);
    return all.data + uint64_t{top + line} * all.pitch;
  }

  __device__ __forceinline__ Vector<T> product(const Shared<T, kWidth>& shared, int i) const {
    return Vector<T>::load(shared.lines[line + i * kRowStep].values + own);
  }
};

template <bool Differentiates, typename T>
__device__ __forceinline__ void store_gelu(const WideGeluParams& p, const Geometry& g,
                                           Shared<T, kWidth>& shared) {
  constexpr int kBatch = 4;
  const Strip<T> strip;
  int parity = 1;
  for_each_tile(g, [&](unsigned top, int, int) {
    const int reach = strip.reach(p, top);
    T *y = strip.start(p.y, top), *derivative = strip.start(p.derivative, top);
    Vector<T> values[kBatch];
    wait_for_round(&shared.rounded, parity ^= 1);
#pragma unroll
    for (int u = 0; u < kBatch; ++u) values[u] = strip.product(shared, u);
#pragma unroll 1
    for (int first = 0; first < kRows; first += kBatch) {
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        float results[kLanes], slopes[kLanes];
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          results[k] = Gelu{}(values[u][k]), slopes[k] = Gelu{}.gradient(1.f, values[u][k]);
        }
        const auto result = Vector<T>::round(results), slope = Vector<T>::round(slopes);
        if (first + kBatch < kRows) values[u] = strip.product(shared, first + kBatch + u);
        const int down = (first + u) * kRowStep;
        T *to = ahead(y, down * p.y.pitch), *beside = ahead(derivative, down * p.derivative.pitch);
        if (down < reach) result.store(to);
        if (Differentiates && down < reach) slope.store(beside);
      }
      // These warps set the pace, so the next tile comes in while they finish this one.
      if (first + 2 * kBatch == kRows) arrive(&shared.stored);
    }
  });
}

template <typename T>
__device__ __forceinline__ void store_gradient(const WideGeluParams& p, const Geometry& g,
                                               Shared<T, kWidth>& shared) {
  const Strip<T> strip;
  float sums[kLanes] = {};
  int parity = 1;
  for_each_tile(g, [&](unsigned top, int, int) {
    const int reach = strip.reach(p, top);
    // They arrive while the tile is being multiplied.
    Vector<T> slopes[kRows] = {};
    const T* derivative = strip.start(p.behind, top);
#pragma unroll
    for (int i = 0; i < kRows; ++i, derivative = ahead(derivative, kRowStep * p.behind.pitch)) {
      if (i * kRowStep < reach) slopes[i] = Vector<T>::load(derivative);
    }
    wait_for_round(&shared.rounded, parity ^= 1);
    T* y = strip.start(p.y, top);
#pragma unroll
    for (int i = 0; i < kRows; ++i, y = ahead(y, kRowStep * p.y.pitch)) {
      const auto times = [](auto a, auto b) { return __hmul2(a, b); };
      const auto v = by_pairs(strip.product(shared, i), slopes[i], times);
      if (i * kRowStep < reach) v.store(y);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) sums[k] += v[k];
    }
    arrive(&shared.stored);
  });

  // The threads that share a column add their sums in a fixed order, where the lines were.
  const auto terms = reinterpret_cast<float (*)[kWidth]>(shared.lines);
  sync_some<kStorers>();
  Vector<float>::round(sums).store(terms[strip.line] + strip.own);
  sync_some<kStorers>();
  if (storer() >= kWidth) return;
  double total = 0;
  for (int line = 0; line < kRowStep; ++line) total += terms[line][storer()];
  p.sums[blockIdx.y * p.y.channels + blockIdx.x * kWidth + storer()] = total;
}

template <typename T, bool Backward>
__global__ void __launch_bounds__(kBlock, 1)
    wide_gelu_kernel(const __grid_constant__ WideGeluParams p,
                     const __grid_constant__ WideParams product,
                     const __grid_constant__ Geometry g) {
  if (!has_warpgroups()) return __trap();
  auto& shared = *reinterpret_cast<Shared<T, kWidth>*>(pixel_memory());
  start_barriers(g, shared);
  await_inputs();
  if (threadIdx.x < kWidth) {
    const int channel = blockIdx.x * kWidth + threadIdx.x;
    shared.biases[threadIdx.x] = Backward ? 0.f : p.affine[kShift * p.y.channels + channel];
  }
  __syncthreads();

  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);
  if (warp < kMultipliers / kWarp) {
    multiply<Backward>(product, g, shared, warp);
  } else if (warp == kBlock / kWarp - 1) {
    if (threadIdx.x % kWarp == 0) copy_stages<Backward>(product, g, shared);
  } else if (Backward) {
    store_gradient(p, g, shared);
  } else if (p.derivative.data) {
    store_gelu<true>(p, g, shared);
  } else {
    store_gelu<false>(p, g, shared);
  }
}

template <typename T>
void wide_gelu(const WideGeluParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    const bool backward = p.behind.data;
    WideParams product = {};
    product.x = p.x, product.y = p.y, product.weight = p.weight, product.images = p.images;
    product.x_height = product.y_height = p.height, product.x_width = product.y_width = p.width;
    product.size = product.stride = 1, product.tile_width = kWidth, product.backward = backward;
    Geometry g = {};
    if (p.y.channels % kWidth) refusal = "the channels are not whole tiles";
    if (refusal || !describe(product, g)) return;
    const auto kernel = backward ? wide_gelu_kernel<T, true> : wide_gelu_kernel<T, false>;
    launch_with_memory(kernel, dim3(p.y.channels / kWidth, p.partials), kBlock,
                       kPatternBytes + sizeof(Shared<T, kWidth>), context, p, product, g);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(wide_gelu, WideGeluParams)

}  // namespace zoo
