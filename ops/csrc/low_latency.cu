// y = activation(scale·conv(x) + shift + addend) for few pixels, in one launch that writes y once.
//
// A block keeps `Width` filters in shared memory, and rounds them there if they are float32. A warp
// takes `Height` pixels and every `splits`-th chunk of 32 terms. It loads x from the cache straight
// into the tensor cores' registers: a thread holds 8 adjacent terms, of a pixel and of a filter
// alike, since their order in a sum is free. The warps' sums meet in shared memory, where a thread
// adds up 8 channels of a pixel in a fixed order.
//
// With `taps`, the convolution is a 1×1 of a depthwise 3×3's result, which each thread computes for
// the terms that it holds.
#include "matrix.cuh"

namespace zoo {

struct LowLatencyParams {
  RowsIn x;
  RowsIn addend;
  RowsOut y;
  StridedIn weight;  // (filters, size[0], size[1], x.channels), dense, in float32 or the dtype of x
  const float* scale;
  const float* shift;
  const float* taps;  // (depthwise_filters, 3, 3). The size, stride and padding are then theirs.
  const float* depthwise_affine;
  int depthwise_filters;
  MaskedActivation depthwise_activation;
  AnyActivation activation;
  int rows;
  int filters;
  int sides[kParts];  // The height and width of x, and then of y.
  int size[kParts];
  int stride[kParts];
  int padding[kParts];
  int tile[kParts];  // A warp's pixels and filters, a block's warps, and the splits of the depth.
  bool early;        // Whether the weights may be read while the kernel before still runs.
};

constexpr int kChunk = 32, kQuads = kChunk / 4, kMostThreads = 256, kTaps = 9;
constexpr int kCacheLine = 128;
// The percentage of a multiprocessor's memory that is shared memory, and not cache. A block starts
// beside one of the kernel before only if both leave room, whatever their own needs.
constexpr int kCarveout = 71;

// Reads past the multiprocessor's own cache, which is left to x.
template <typename Value>
__device__ __forceinline__ Value load_once(const Value* at) {
#ifdef __CUDA_ARCH__
  return __ldcg(at);
#else
  return *at;
#endif
}

// Divides numbers whose product with the divisor has 32 bits. The divisor is at least 2.
struct Divisor {
  unsigned value, inverse;

  explicit Divisor(unsigned value) : value(value), inverse(0xffffffffu / value + 1) {}
  __device__ __forceinline__ int divide(unsigned n) const { return uint64_t{n} * inverse >> 32; }
};

// Where 8 terms lie in a window. Bit i of `lines` stands for its row i, and bit 16 + i for its
// column i. Bit 15 is outside every map.
struct alignas(8) Place {
  unsigned offset;
  unsigned lines;
};

// The sizes that follow from the parameters, and the offsets in shared memory, in bytes. The sums
// take the place of all that comes before `factors`. conv/low_latency_tiles.py counts these bytes
// too.
struct Layout {
  int depth, chunks, height;
  Divisor quads, channels;
  int table, factors, addends, bytes;

  explicit Layout(const LowLatencyParams& p)
      : depth(p.x.channels * (p.taps ? 1 : p.size[0] * p.size[1])),
        chunks(ceil_div(depth, kChunk)),
        height(p.tile[0] * p.tile[2] / p.tile[3]),
        quads(chunks * kQuads),
        channels(p.x.channels),
        table(p.tile[1] * pitch() * 8),
        factors(greater(table + (chunks + 1) * kChunk * (p.taps ? 4 * kTaps : 1),
                        p.tile[0] * p.tile[2] * (p.tile[1] + 4) * 4)),
        addends(factors + 2 * p.tile[1] * 4),
        bytes(addends + (p.addend.data ? height * p.tile[1] * 2 : 0)) {}

  // Of the pairs of filters, in quads. Two neighbours share no bank.
  __host__ __device__ int pitch() const { return quads.value + 1; }
};

// The blocks that share some filters each ask for a part of them.
template <int Width>
__device__ __forceinline__ void prefetch_filters(const LowLatencyParams& p, const Layout& layout) {
  const int first = blockIdx.y * Width;
  const int64_t length = layout.depth * (p.weight.dtype == DType::kFloat32 ? 4 : 2);
  const char* from = static_cast<const char*>(p.weight.data) + first * length;
  const int lines = lesser(Width, p.filters - first) * length / kCacheLine;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < lines; i += gridDim.x * blockDim.x) {
    prefetch(from + i * kCacheLine);
  }
}

// A quad is 4 terms of 2 filters, in the order of the tensor cores' registers. Zeros stand for what
// lies past the last filter or term.
template <typename T, int Width, typename Source>
__device__ __forceinline__ void stage_filters(const LowLatencyParams& p, const Layout& layout,
                                              Vector<T>* to) {
  using Four = std::conditional_t<sizeof(Source) == 4, uint4, uint2>;
  constexpr int kAtOnce = 9;
  const int first = blockIdx.y * Width, quads = Width / 2 * layout.quads.value;
  const unsigned length = layout.depth / 4;
#pragma unroll 1
  for (int start = threadIdx.x; start < quads; start += kAtOnce * blockDim.x) {
    Four loaded[kAtOnce][2] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int quad = start + i * blockDim.x, pair = layout.quads.divide(quad);
      const unsigned along = quad - pair * layout.quads.value;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int filter = first + 2 * pair + j;
        const Four* from = static_cast<const Four*>(p.weight.data) + (filter * length + along);
        if (quad < quads && along < length && filter < p.filters) loaded[i][j] = load_once(from);
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int quad = start + i * blockDim.x;
      Vector<T> both;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const auto four = bit_cast<Pack<Source, 4>>(loaded[i][j]);
        const auto words = sizeof(Source) == 4
                               ? Pack<T, 4>::round({four[0], four[1], four[2], four[3]})
                               : Pack<T, 4>{four.word[0], four.word[1]};
        both.word[j] = words.word[0], both.word[2 + j] = words.word[1];
      }
      if (quad < quads) to[quad + layout.quads.divide(quad)] = both;
    }
  }
}

__device__ __forceinline__ Place place_of_tap(const LowLatencyParams& p, int y, int x) {
  return {(y * p.sides[1] + x) * unsigned(p.x.pitch), 1u << y | 0x10000u << x};
}

// One more chunk, of nothing, follows the last.
__device__ __forceinline__ void list_terms(const LowLatencyParams& p, const Layout& layout,
                                           Place* table) {
  for (int k = threadIdx.x * kLanes; k < (layout.chunks + 1) * kChunk; k += blockDim.x * kLanes) {
    const unsigned tap = layout.channels.divide(k);
    Place place = {0, ~0u};
    if (k < layout.depth) place = place_of_tap(p, tap / p.size[1], tap % p.size[1]);
    place.offset += k - tap * p.x.channels;
    table[k / kLanes] = place;
  }
}

// They become (9, terms).
__device__ __forceinline__ void stage_taps(const LowLatencyParams& p, const Layout& layout,
                                           float* to) {
  const int terms = layout.chunks * kChunk;
#pragma unroll 2
  for (int c = threadIdx.x; c < terms; c += blockDim.x) {
    float taps[kTaps] = {};
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      if (c < p.depthwise_filters) taps[t] = load_once(p.taps + c * kTaps + t);
    }
#pragma unroll
    for (int t = 0; t < kTaps; ++t) to[t * terms + c] = taps[t];
  }
}

// The window of x that one of the result's pixels reads.
template <typename T>
struct Window {
  const T* corner = nullptr;
  unsigned outside = ~0u;  // As `lines`.

  Window() = default;
  __device__ __forceinline__ Window(const LowLatencyParams& p, int row) {
    const auto [image, y, x] = pixel_at(row, p.sides[2], p.sides[3]);
    const int top = y * p.stride[0] - p.padding[0], left = x * p.stride[1] - p.padding[1];
    const auto below = [](int count) { return (1u << min(max(count, 0), 15)) - 1; };
    const auto inside = [&](int first, int side) { return below(side - first) & ~below(-first); };
    corner = static_cast<const T*>(p.x.data) +
             ((int(image) * p.sides[0] + top) * p.sides[1] + left) * p.x.pitch;
    if (row < p.rows) outside = ~(inside(top, p.sides[0]) | inside(left, p.sides[1]) << 16);
  }

  __device__ __forceinline__ Vector<T> load(Place terms) const {
    const T* from = corner + terms.offset;
    return outside & terms.lines ? Vector<T>{} : Vector<T>::load(from);
  }
};

// The depthwise result's 8 channels from `channel` on, for each of a thread's pixels.
template <typename T, int Rows>
__device__ __forceinline__ void depthwise_terms(const LowLatencyParams& p, const float* taps,
                                                int terms, int channel,
                                                const Window<T> (&windows)[Rows],
                                                Vector<T> (&results)[Rows]) {
  const bool inside = channel < p.x.channels;
  Vector<T> xs[kTaps][Rows];
#pragma unroll
  for (int t = 0; t < kTaps; ++t) {
    const Place tap = place_of_tap(p, t / 3, t % 3);
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      xs[t][i] = windows[i].load({tap.offset + channel, inside ? tap.lines : ~0u});
    }
  }
  const float* affine = inside ? p.depthwise_affine : nullptr;
  const auto scale = coefficients(affine, kScale, p.x.channels, channel, 1.f);
  const auto shift = coefficients(affine, kShift, p.x.channels, channel);
  float sums[Rows][kLanes] = {};
#pragma unroll
  for (int t = 0; t < kTaps; ++t) {
    const auto tap = Vector<float>::load(taps + t * terms + channel);
#pragma unroll
    for (int i = 0; i < Rows * kLanes; ++i) {
      float& sum = sums[i / kLanes][i % kLanes];
      sum = fmaf(xs[t][i / kLanes][i % kLanes], tap[i % kLanes], sum);
    }
  }
  const Clamp<T> activate(p.depthwise_activation);
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) sums[i][k] = fmaf(sums[i][k], scale[k], shift[k]);
    results[i] = activate(Vector<T>::round(sums[i]));
  }
}

template <typename T, int Height, int Width, bool Depthwise>
__global__ void __launch_bounds__(kMostThreads, 2)
    low_latency_kernel(const __grid_constant__ LowLatencyParams p,
                       const __grid_constant__ Layout layout) {
  if (!has_mma()) return __trap();
  constexpr int kRows = Height / 8, kColumns = Width / kLanes, kSumPitch = Width + 4;
  constexpr int kSquares = Width / 16;
  // So many chunks of x are on their way at once.
  constexpr int kAhead = (Height * Width > 1024 ? 8 : Height * Width > 512 ? 12 : 16) / kRows;
  char* memory = dynamic_shared_memory();
  const auto filters = reinterpret_cast<Vector<T>*>(memory);
  const auto table = reinterpret_cast<Place*>(memory + layout.table);
  const auto taps = reinterpret_cast<float*>(memory + layout.table);
  const auto addends = reinterpret_cast<T*>(memory + layout.addends);
  const auto factors = reinterpret_cast<Vector<float>(*)[kColumns]>(memory + layout.factors);
  const auto sums = reinterpret_cast<float*>(memory);
  // The exchange tells the compiler that a warp's branches do not diverge.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);
  const int group = threadIdx.x % kWarp / 4, part = threadIdx.x % 4;
  const int splits = p.tile[3], split = warp % splits, own_top = warp / splits * Height;
  const int top = blockIdx.x * layout.height, height = lesser(layout.height, p.rows - top);

  prefetch_filters<Width>(p, layout);
  if (!Depthwise) list_terms(p, layout, table);
  Window<T> windows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) windows[i] = Window<T>(p, top + own_top + 8 * i + group);
  if (!p.early) await_inputs();
  if (p.weight.dtype == DType::kFloat32) {
    stage_filters<T, Width, float>(p, layout, filters);
  } else {
    stage_filters<T, Width, T>(p, layout, filters);
  }
  if (Depthwise) stage_taps(p, layout, taps);
  __syncthreads();
  if (p.early) await_inputs();

  const int chunks = own_top < height ? layout.chunks : 0;
  Vector<T> xs[Depthwise ? 1 : kAhead][kRows];
  const auto fetch = [&](Vector<T>(&x)[kRows], int chunk) {
    const Place terms = table[min(chunk, layout.chunks) * 4 + part];
#pragma unroll
    for (int i = 0; i < kRows; ++i) x[i] = windows[i].load(terms);
  };
  if constexpr (!Depthwise) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(xs[i], split + i * splits);
  }

  // All that the last step reads is asked for now, by the thread that will use it.
  const int column_start = threadIdx.x % kColumns * kLanes, row_step = blockDim.x / kColumns;
  const int channel = blockIdx.y * Width + column_start;
  const int first_row = channel < p.y.channels ? threadIdx.x / kColumns : height;
  const auto addend = column<T>(p.addend, channel);
#pragma unroll 1
  for (int row = addend.data ? first_row : height; row < height; row += row_step) {
    copy_async(addends + row * Width + column_start,
               addend.data + int64_t{top + row} * addend.pitch, true);
  }
  if (threadIdx.x < 2 * Width / 4) {
    const int which = threadIdx.x / (Width / 4), at = threadIdx.x % (Width / 4) * 4;
    const float* from = which == 0 ? p.scale : p.shift;
    const bool inside = from && blockIdx.y * Width + at < p.y.channels;
    copy_async(reinterpret_cast<float*>(factors[which]) + at, from + blockIdx.y * Width + at,
               inside);
  }
  commit_copies();

  // The filters are a product's rows, and the pixels its columns.
  float products[kSquares][kRows][4] = {};
  const auto multiply = [&](const Vector<T>(&x)[kRows], int chunk) {
    const Vector<T>* from = filters + group * layout.pitch() + chunk * kQuads + 2 * part;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int j = 0; j < kSquares; ++j) {
        const Vector<T> quad = from[j * 8 * layout.pitch() + k];
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          multiply_add<T>(products[j][i], quad.word, x[i].word[2 * k], x[i].word[2 * k + 1]);
        }
      }
    }
  };
#pragma unroll 1
  for (int chunk = split; chunk < chunks;) {
    if constexpr (Depthwise) {
      depthwise_terms<T>(p, taps, chunks * kChunk, chunk * kChunk + part * kLanes, windows, xs[0]);
      multiply(xs[0], chunk);
      chunk += splits;
    } else {
#pragma unroll
      for (int i = 0; i < kAhead; ++i, chunk += splits) {
        if (chunk >= chunks) break;
        multiply(xs[i], chunk);
        fetch(xs[i], chunk + kAhead * splits);
      }
    }
  }

  __syncthreads();
  float* own = sums + (split * layout.height + own_top + 2 * part) * kSumPitch + 2 * group;
#pragma unroll
  for (int n = 0; n < kSquares * kRows * 2; ++n) {
    const int j = n / 2 / kRows, i = n / 2 % kRows, odd = n % 2;
    const auto pair = Pack<float, 2>::round({products[j][i][odd], products[j][i][2 + odd]});
    pair.store(own + (8 * i + odd) * kSumPitch + 16 * j);
  }
  wait_group<0>();
  __syncthreads();

  const auto y = column<T>(p.y, channel);
  const int own_column = threadIdx.x % kColumns;
  const auto scale = factors[0][own_column], shift = factors[1][own_column];
#pragma unroll 1
  for (int row = first_row; row < height; row += row_step) {
    float values[kLanes] = {};
#pragma unroll 4
    for (int i = 0; i < splits; ++i) {
      const auto terms =
          Vector<float>::load(sums + (i * layout.height + row) * kSumPitch + column_start);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) values[k] += terms[k];
    }
    Vector<T> added = {};
    if (addend.data) added = Vector<T>::load(addends + row * Width + column_start);
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      values[k] = fmaf(values[k], p.scale ? scale[k] : 1.f, shift[k]) + added[k];
    }
    with_activation(p.activation, [&](auto activate) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) values[k] = activate(values[k]);
    });
    y.store(top + row, Vector<T>::round(values));
  }
}

template <typename T, int Height, int Width, bool Depthwise = false>
void launch_if_chosen(const LowLatencyParams& p, const Context& context) {
  if (p.tile[0] != Height || p.tile[1] != Width || Depthwise != (p.taps != nullptr)) return;
  refusal = nullptr;
  const Layout layout(p);
  const auto kernel = low_latency_kernel<T, Height, Width, Depthwise>;
  const dim3 grid(ceil_div(p.rows, layout.height), ceil_div(p.y.channels, Width));
  cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kCarveout);
  launch_with_memory(kernel, grid, p.tile[2] * kWarp, layout.bytes, context, p, layout);
}

template <typename T>
void low_latency(const LowLatencyParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    refusal = "there is no such tile";
    launch_if_chosen<T, 16, 16>(p, context);
    launch_if_chosen<T, 16, 32>(p, context);
    launch_if_chosen<T, 16, 64>(p, context);
    launch_if_chosen<T, 32, 16>(p, context);
    launch_if_chosen<T, 32, 32>(p, context);
    launch_if_chosen<T, 32, 64>(p, context);
    launch_if_chosen<T, 8, 32, true>(p, context);
    launch_if_chosen<T, 8, 64, true>(p, context);
    launch_if_chosen<T, 16, 32, true>(p, context);
    launch_if_chosen<T, 16, 64, true>(p, context);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(low_latency, LowLatencyParams)

}  // namespace zoo
