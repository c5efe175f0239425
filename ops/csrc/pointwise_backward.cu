// The whole backward pass of pointwise_forward.cu, in one pass.
//
// A block keeps `Width` of the input's channels and all of the output's, which are at most `Depth`.
// That part of the weight stays in shared memory, and its gradient in the registers. The block
// takes every gridDim.y-th tile of `Height` pixels, through a ring of stages:
//
//   dz = scale·dy + slope·y + offset      a = activation(scale·x + shift)
//   dx = activation′ · (dz · weight + addend)      weight_sums += dzᵀ · a
//
// It also takes the sums of dx and dx·(x − mean), which the input's norm needs. With `Groups`, the
// products are those of group_matrix.cuh.
#include "group_matrix.cuh"
#include "warpgroup.cuh"

namespace zoo {

struct PointwiseBackwardParams {
  RowsIn dy;
  RowsIn y;  // Left out where dy is dz. With no `dx_terms`, a ReLU's result, which masks dy.
  StridedIn dx_terms;  // Of the output's norm.
  RowsIn x;
  RowsIn settled;  // The activation's result, if the forward pass stored it.
  RowsIn addend;   // It may be dx itself.
  RowsOut dx;
  const void* weight;   // (dy.channels, dx.channels)
  const float* affine;  // Of the input's norm.
  double* sums;
  float* weight_sums;  // (partials, dy.channels, dx.channels)
  int64_t rows;
  MaskedActivation activation;
  int partials;
  int tile[kParts];  // Pixels, output channels, input channels and threads.
  bool reads_early;  // Whether only `dx_terms` and `addend` must wait for the kernel before.
};

// More gain nothing.
constexpr int kStages = 2;

template <typename T, int Height, int Depth, int Width, int Threads, bool Groups>
struct BackwardTiles {
  using Input = Tile<T, Height, Width, Threads, Groups>;
  using Output = Tile<T, Height, Depth, Threads, Groups>;
  using Weight = Tile<T, Depth, Width, Threads, Groups>;
  struct Coefficients {
    float dy_scale[Depth], slope[Depth], offset[Depth], scale[Width], shift[Width], mean[Width];
  };
  Coefficients* table;
  Weight weight;
  Input dx, inputs;
  Output dys, ys;

  __device__ __forceinline__ BackwardTiles()
      : table(reinterpret_cast<Coefficients*>(dynamic_shared_memory())),
        weight{tile_memory<T, Groups>(sizeof(Coefficients))},
        dx{weight[1].data},
        inputs(dx[1]),
        dys{inputs[kStages].data},
        ys(dys[kStages]) {}

  static int bytes(const PointwiseBackwardParams& p) {
    const int stage = Input::kSize + (p.y.data ? 2 : 1) * Output::kSize;
    const int size = Weight::kSize + Input::kSize + kStages * stage;
    return greater<int>(sizeof(Coefficients) + Groups * kPatternBytes + size * sizeof(T),
                        sums_bytes(Threads));
  }

  __device__ __forceinline__ void load_dx_terms(const PointwiseBackwardParams& p) const {
    const auto dx_terms = static_cast<const float*>(p.dx_terms.data);
    for (int c = threadIdx.x; dx_terms && c < Depth; c += Threads) {
      const auto at = [&](int row) {
        return c < p.dy.channels ? dx_terms[index_of(p.dx_terms, row, c, 0, 0)] : 0.f;
      };
      table->dy_scale[c] = at(kGradientScale);
      table->slope[c] = at(kSlope), table->offset[c] = at(kOffset);
    }
  }

  __device__ __forceinline__ void load_affine(const PointwiseBackwardParams& p, int left) const {
    for (int c = threadIdx.x; p.affine && c < Width; c += Threads) {
      const auto at = [&](int row) {
        return left + c < p.dx.channels ? p.affine[row * p.dx.channels + left + c] : 0.f;
      };
      table->scale[c] = at(kScale), table->shift[c] = at(kShift), table->mean[c] = at(kMean);
    }
  }

  // Turns dy into dz, in place. Rows from `height` on stay zero.
  __device__ __forceinline__ void apply_dx_terms(int stage, unsigned height) const {
    const auto scale = Vector<float>::load(table->dy_scale + Output::channel());
    const auto slope = Vector<float>::load(table->slope + Output::channel());
    const auto offset = Vector<float>::load(table->offset + Output::channel());
    rewrite_dy(stage, height, [&](const Vector<T>& dy, const Vector<T>& y) {
      float values[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        values[k] = fmaf(dy[k], scale[k], fmaf(y[k], slope[k], offset[k]));
      }
      return Vector<T>::round(values);
    });
  }

  __device__ __forceinline__ void apply_mask(int stage, unsigned height) const {
    const Clamp<T> relu(kRelu);
    rewrite_dy(stage, height, [&](const auto& dy, const auto& y) { return relu.gradient(dy, y); });
  }

  template <typename Formula>
  __device__ __forceinline__ void rewrite_dy(int stage, unsigned height, Formula formula) const {
    constexpr int kBatch = lesser(Output::kPieces, 1024 / Threads);
#pragma unroll
    for (int first = 0; first < Output::kPieces; first += kBatch) {
      Vector<T> dy[kBatch], y[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        dy[i] = dys[stage].load(first + i), y[i] = ys[stage].load(first + i);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Vector<T> dz = formula(dy[i], y[i]);
        if (Output::row(first + i) < height) dys[stage].store(first + i, dz);
      }
    }
  }
};

// Small weights leave the registers for two blocks.
constexpr int blocks_of(int depth, int width, int threads) {
  return depth * width <= 8192 && threads <= 256 ? 2 : 1;
}

// Two groups can't share the smallest weight's gradient.
__host__ __device__ constexpr bool suits_groups(int depth, int width) {
  return depth * width > 64 * 64;
}

template <typename T, int Height, int Depth, int Width, int Threads, bool Groups>
__global__ void __launch_bounds__(Threads, blocks_of(Depth, Width, Threads))
    pointwise_backward_kernel(const PointwiseBackwardParams p) {
  if (!has_mma() || Groups != (has_warpgroups() && suits_groups(Depth, Width))) return __trap();
  using Tiles = BackwardTiles<T, Height, Depth, Width, Threads, Groups>;
  using Input = typename Tiles::Input;
  const Tiles tiles;
  const unsigned rows = p.rows, count = ceil_div(rows, unsigned{Height});
  const int inputs = p.dx.channels, outputs = p.dy.channels, left = blockIdx.x * Width;
  const int channel = left + Input::channel();
  const Clamp<T> activate(p.activation);
  // The pieces of the tensors that no product reads wait in registers.
  Vector<T> xs[Input::kPieces] = {}, addends[Input::kPieces] = {};

  // A gradient wider than dx was written just before, from the first pixel on, and its end is still
  // in the L2 cache.
  const auto top_of = [&](unsigned tile) {
    return (outputs > inputs ? count - 1 - tile : tile) * Height;
  };
  const auto fetch = [&](unsigned tile, int stage) {
    if (tile < count) {
      tiles.dys[stage].fetch(p.dy, rows, top_of(tile), 0);
      if (p.y.data) tiles.ys[stage].fetch(p.y, rows, top_of(tile), 0);
      tiles.inputs[stage].fetch(p.settled.data ? p.settled : p.x, rows, top_of(tile), left);
    }
    commit_copies();
  };

  const auto load_pieces = [&](Vector<T>(&pieces)[Input::kPieces], const RowsIn& from,
                               unsigned tile) {
    const auto source = column<T>(from, channel);
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) {
      pieces[i] = source.load_or_zero(top_of(tile) + Input::row(i), rows);
    }
  };

  const auto normalise_input = [&](const Input& input) {
    const auto scale = Vector<float>::load(tiles.table->scale + Input::channel());
    const auto shift = Vector<float>::load(tiles.table->shift + Input::channel());
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) xs[i] = input.load(i);
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) {
      float values[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) values[k] = fmaf(xs[i][k], scale[k], shift[k]);
      input.store(i, activate(Vector<T>::round(values)));
    }
  };

  float sums[kLanes] = {}, products[kLanes] = {};
  const auto store_dx = [&](const Input& input, unsigned top) {
    const auto dx = column<T>(p.dx, channel);
    Vector<T> gs[Input::kPieces], results[Input::kPieces];
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) gs[i] = tiles.dx.load(i), results[i] = input.load(i);
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) {
      const auto sum = by_pairs(gs[i], addends[i], [](auto a, auto b) { return __hadd2(a, b); });
      gs[i] = activate.gradient(sum, results[i]);
      if (dx.data && top + Input::row(i) < rows) dx.store(top + Input::row(i), gs[i]);
    }
    if (!p.sums) return;
    const auto mean = Vector<float>::load(tiles.table->mean + Input::channel());
#pragma unroll
    for (int i = 0; i < Input::kPieces; ++i) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        sums[k] += gs[i][k];
        products[k] = fmaf(gs[i][k], xs[i][k] - mean[k], products[k]);
      }
    }
  };

  if (!p.reads_early) await_inputs();
  tiles.weight.fetch({p.weight, inputs, inputs}, outputs, 0, left);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(blockIdx.y + stage * gridDim.y, stage);
  tiles.load_affine(p, left);
  if (p.reads_early) await_inputs();
  tiles.load_dx_terms(p);
  __syncthreads();

  AccumulatorOf<T, Depth, Width, Threads, Groups> dw;
  int stage = 0;
  for (unsigned tile = blockIdx.y; tile < count; tile += gridDim.y) {
    const Input input = tiles.inputs[stage];
    const unsigned top = top_of(tile);
    if (p.addend.data) load_pieces(addends, p.addend, tile);
    if (p.settled.data && p.sums) load_pieces(xs, p.x, tile);
    wait_group<kStages - 1>();
    if (p.dx_terms.data) {
      tiles.apply_dx_terms(stage, rows - top);
    } else if (p.y.data) {
      tiles.apply_mask(stage, rows - top);
    }
    if (p.affine && !p.settled.data) normalise_input(input);
    if (Groups) publish_copies();
    __syncthreads();

    AccumulatorOf<T, Height, Width, Threads, Groups> dx;
    if constexpr (Groups) {
      dx.template add_product<Depth, false, true>(tiles.dys[stage], tiles.weight);
      dw.template add_product<Height, true, true>(tiles.dys[stage], input);
      dx.template finish<1>();
      dx.round_into(tiles.dx);
      dw.finish();
    } else {
      if (left + dx.left() < inputs) {
        dx.template add_product<Depth, false, true>(tiles.dys[stage], tiles.weight, outputs);
      }
      dx.round_into(tiles.dx);
      if (dw.top() < outputs && left + dw.left() < inputs) {
        dw.template add_product<Height, true, true>(tiles.dys[stage], input);
      }
    }
    __syncthreads();

    store_dx(input, top);
    fetch(tile + kStages * gridDim.y, stage);
    if (++stage == kStages) stage = 0;
  }

  float* partial = p.weight_sums + int64_t{blockIdx.y} * outputs * inputs + left;
  dw.store(partial, inputs, outputs, inputs - left);
  if (!p.sums) return;
  store_tile_sums<Input>(
      p.sums, inputs, [&](int k) { return sums[k]; }, [&](int k) { return products[k]; });
}

template <typename T, int Height, int Depth, int Width, int Threads>
void launch_if_chosen(const PointwiseBackwardParams& p, const Context& context) {
  const int tile[kParts] = {Height, Depth, Width, Threads};
  if (memcmp(tile, p.tile, sizeof(tile))) return;
  refusal = nullptr;
  with_flag(context.major == 9, [&](auto hopper) {
    constexpr bool kGroups = decltype(hopper)::value && suits_groups(Depth, Width);
    launch_with_memory(pointwise_backward_kernel<T, Height, Depth, Width, Threads, kGroups>,
                       dim3(ceil_div(p.dx.channels, Width), p.partials), Threads,
                       BackwardTiles<T, Height, Depth, Width, Threads, kGroups>::bytes(p), context,
                       p);
  });
}

template <typename T>
void pointwise_backward(const PointwiseBackwardParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    refusal = "there is no such tile";
    launch_if_chosen<T, 64, 64, 64, 256>(p, context);
    launch_if_chosen<T, 32, 64, 256, 256>(p, context);
    launch_if_chosen<T, 64, 128, 128, 256>(p, context);
    launch_if_chosen<T, 32, 128, 256, 256>(p, context);
    launch_if_chosen<T, 64, 256, 64, 256>(p, context);
    launch_if_chosen<T, 32, 256, 128, 256>(p, context);
    launch_if_chosen<T, 32, 512, 64, 256>(p, context);
    // For cards with less shared memory.
    launch_if_chosen<T, 32, 128, 128, 256>(p, context);
    launch_if_chosen<T, 32, 256, 64, 256>(p, context);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(pointwise_backward, PointwiseBackwardParams)

}  // namespace zoo
