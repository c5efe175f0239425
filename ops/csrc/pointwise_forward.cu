// y = activation(scale·x + shift + addend) · weightᵀ and the moments of y, in one pass.
//
// A block keeps `Width` of y's channels, and takes every gridDim.y-th tile of `Height` pixels. The
// input arrives in chunks of 64 channels, through a ring of stages in shared memory, where each
// thread finishes the pieces that it copied. A weight with no more chunks than stages stays there.
// With `Groups`, the products are those of group_matrix.cuh, and run while the next chunk is
// finished.
#include "group_matrix.cuh"
#include "warpgroup.cuh"

namespace zoo {

struct PointwiseParams {
  RowsIn x;
  RowsIn addend;
  RowsOut settled;  // The activation's result, for another reader.
  RowsOut y;
  const void* weight;  // (y.channels, x.channels)
  const float* affine;
  const float* addend_affine;  // Of a norm before the sum.
  double* sums;
  int64_t rows;
  MaskedActivation activation;
  int partials;
  int stages;
  int tile[kParts];  // Pixels, output channels, threads, and blocks to a multiprocessor.
  bool reads_early;  // Whether only the coefficients must wait for the kernel before.
};

constexpr int kChunk = 64;

template <typename T, int Height, int Width, int Threads, bool Groups>
struct ForwardTiles {
  using Input = Tile<T, Height, kChunk, Threads, Groups>;
  using Weight = Tile<T, Width, kChunk, Threads, Groups>;
  using Output = Tile<T, Height, Width, Threads, Groups>;
  Output output;
  Input inputs;
  Weight weights;
  Input addends;

  __device__ __forceinline__ explicit ForwardTiles(const PointwiseParams& p)
      : output{tile_memory<T, Groups>()},
        inputs{output[1].data},
        weights{inputs[p.stages].data},
        addends{weights[lesser(p.stages, ceil_div(p.x.channels, kChunk))].data} {}

  static int bytes(const PointwiseParams& p) {
    const int inputs = p.stages * (p.addend.data ? 2 : 1);
    const int weights = lesser(p.stages, ceil_div(p.x.channels, kChunk));
    const int size = Output::kSize + inputs * Input::kSize + weights * Weight::kSize;
    return greater<int>(Groups * kPatternBytes + size * sizeof(T), sums_bytes(Threads));
  }
};

// A block's way through its chunks. It starts with the last pixels, which the kernel before left in
// the L2 cache. A sum's main term comes from this same kernel, so it is read `ascending`.
template <int Height>
struct Cursor {
  int tile, mirror, chunk = 0, stage = 0;

  __device__ __forceinline__ Cursor(unsigned rows, bool ascending)
      : tile(int((rows - 1) / Height) - int(blockIdx.y)),
        mirror(ascending ? (rows - 1) / Height : 0) {}
  __device__ __forceinline__ unsigned top() const { return unsigned(abs(tile - mirror)) * Height; }
  __device__ __forceinline__ void advance(int chunks, int stages) {
    if (++chunk == chunks) chunk = 0, tile -= gridDim.y;
    if (++stage == stages) stage = 0;
  }
};

template <typename T, int Height, int Width, int Threads, int Blocks, bool Groups>
__global__ void __launch_bounds__(Threads, Blocks) pointwise_kernel(const PointwiseParams p) {
  if (!has_mma() || Groups != has_warpgroups()) return __trap();
  using Tiles = ForwardTiles<T, Height, Width, Threads, Groups>;
  using Input = typename Tiles::Input;
  using Output = typename Tiles::Output;
  const Tiles tiles(p);
  const unsigned rows = p.rows;
  const int chunks = ceil_div(p.x.channels, kChunk), left = blockIdx.x * Width;
  const bool resident = chunks <= p.stages;
  const RowsIn weight = {p.weight, p.x.channels, p.x.channels};
  const auto y = column<T>(p.y, left + Output::channel());
  const Clamp<T> activate(p.activation);
  Cursor<Height> ahead(rows, p.addend.data != nullptr), now = ahead;
  const int first_tile = now.tile;

  const auto fetch = [&] {
    if (ahead.tile >= 0) {
      const int first = ahead.chunk * kChunk;
      tiles.inputs[ahead.stage].fetch(p.x, rows, ahead.top(), first);
      if (p.addend.data) tiles.addends[ahead.stage].fetch(p.addend, rows, ahead.top(), first);
      if (!resident || ahead.tile == first_tile) {
        tiles.weights[ahead.stage].fetch(weight, p.y.channels, left, first);
      }
      ahead.advance(chunks, p.stages);
    }
    commit_copies();
  };

  const auto finish_input = [&](bool adds) {
    const int channel = now.chunk * kChunk + Input::channel();
    const bool inside = channel < p.x.channels;
    const float* affine = p.affine + (inside ? channel : 0);
    const auto scale = Vector<float>::load(affine + kScale * p.x.channels);
    const auto shift = Vector<float>::load(affine + kShift * p.x.channels);
    const float* second = adds && inside ? p.addend_affine : nullptr;
    const auto addend_scale = coefficients(second, kScale, p.x.channels, channel, 1.f);
    const auto addend_shift = coefficients(second, kShift, p.x.channels, channel);
    const auto settled = column<T>(p.settled, blockIdx.x == 0 ? channel : -1);
    const Input input = tiles.inputs[now.stage];
    wait_for_copies(p.stages - 2);
    if (!inside) return;
    Vector<T> xs[Input::kPieces], addends[Input::kPieces];
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) {
      xs[i] = input.load(i);
      if (adds) addends[i] = tiles.addends[now.stage].load(i);
    }
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) {
      float values[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const float normed = fmaf(xs[i][k], scale[k], adds ? shift[k] + addend_shift[k] : shift[k]);
        values[k] = adds ? fmaf(addends[i][k], addend_scale[k], normed) : normed;
      }
      const auto result = activate(Vector<T>::round(values));
      input.store(i, result);
      const unsigned row = now.top() + Input::row(i);
      if (adds && settled.data && row < rows) settled.store(row, result);
    }
  };

  if (!p.reads_early) await_inputs();
#pragma unroll 1
  for (int i = 1; i < p.stages; ++i) fetch();
  if (p.reads_early) await_inputs();
  Moments moments[kLanes];
  int count = 0;
  while (now.tile >= 0) {
    const unsigned top = now.top();
    AccumulatorOf<T, Height, Width, Threads, Groups> product;
    do {
      if (p.addend.data) {
        finish_input(true);
      } else if (p.affine) {
        finish_input(false);
      } else {
        wait_for_copies(p.stages - 2);
      }
      if (Groups) publish_copies();
      product.finish();
      __syncthreads();
      const Input input = tiles.inputs[now.stage];
      const auto filters = tiles.weights[resident ? now.chunk : now.stage];
      if constexpr (Groups) {
        product.template add_product<kChunk, false, false>(input, filters);
        fetch();
      } else {
        fetch();
        if (left + product.left() < p.y.channels) {
          product.template add_product<kChunk, false, false>(input, filters);
        }
      }
      now.advance(chunks, p.stages);
    } while (now.chunk > 0);

    product.finish();
    product.round_into(tiles.output);
    __syncthreads();
    if (!y.data) continue;
    if (count == 0) {
      const auto first = tiles.output.load(0);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) moments[k].origin = first[k];
    }
    Vector<T> results[Output::kPieces];
#pragma unroll
    for (int i = 0; i < Output::kPieces; ++i) results[i] = tiles.output.load(i);
#pragma unroll
    for (int i = 0; i < Output::kPieces; ++i) {
      if (top + Output::row(i) >= rows) break;
      y.store(top + Output::row(i), results[i]);
      ++count;
#pragma unroll
      for (int k = 0; k < kLanes; ++k) moments[k].add(results[i][k]);
    }
  }
  if (!p.sums) return;
  store_tile_sums<Output>(
      p.sums, p.y.channels, [&](int k) { return moments[k].first(count); },
      [&](int k) { return moments[k].second(count); });
}

template <typename T, int Height, int Width, int Threads, int Blocks>
void launch_if_chosen(const PointwiseParams& p, const Context& context) {
  const int tile[kParts] = {Height, Width, Threads, Blocks};
  if (memcmp(tile, p.tile, sizeof(tile))) return;
  refusal = nullptr;
  with_flag(context.major == 9, [&](auto hopper) {
    constexpr bool kGroups = decltype(hopper)::value;
    launch_with_memory(pointwise_kernel<T, Height, Width, Threads, Blocks, kGroups>,
                       dim3(ceil_div(p.y.channels, Width), p.partials), Threads,
                       ForwardTiles<T, Height, Width, Threads, kGroups>::bytes(p), context, p);
  });
}

template <typename T>
void pointwise_forward(const PointwiseParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    refusal = "there is no such tile";
    launch_if_chosen<T, 128, 64, 256, 2>(p, context);
    launch_if_chosen<T, 64, 128, 256, 2>(p, context);
    launch_if_chosen<T, 128, 128, 256, 1>(p, context);
    launch_if_chosen<T, 128, 256, 256, 1>(p, context);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(pointwise_forward, PointwiseParams)

}  // namespace zoo
