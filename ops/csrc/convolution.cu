// The rearrangements that hand cuDNN and cuBLAS better shapes. Each makes one pass over its data.
//
// `pack_kernel` has a block for each filter of the dense (O, H, W, I) weight, and a thread for each
// tap. It runs backwards to hand the dense gradient back. `space_to_depth_kernel` has a thread for
// 8 channels of one output pixel.
#include "window.cuh"

namespace zoo {

// Weights stand one above the other. Each is (filters, inputs / groups, size[0], size[1]).
struct PackParams {
  StridedIn weights[kParts];
  StridedOut weight_gradients[kParts];
  StridedIn packed_gradient;
  void* packed;
  void* bias;
  const float* affine;  // Folds a norm: its scale into the weight, and its shift into `bias`.
  int filters[kParts];
  int size[kParts];
  int packed_shape[kParts];
  int inputs;
  int groups;
  int shuffle;  // The groups of a channel shuffle that the input should first go through.
  int block;    // The side of the input's space-to-depth blocks.
};

struct SpaceToDepthParams {
  StridedIn x;
  RowsOut y;
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  int padding[kParts];
  int channels;
  int block;
};

// A channel of a space-to-depth tensor, as a channel of the image and an offset in the block.
struct Depth {
  int channel, y, x;

  __device__ __forceinline__ Depth(unsigned depth = 0, unsigned channels = 1, unsigned block = 1)
      : channel(depth % channels), y(depth / channels / block), x(depth / channels % block) {}
};

template <typename T, bool Backward>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackParams p) {
  const int row = blockIdx.x, rows = p.packed_shape[0];
  const unsigned depth = p.packed_shape[1], width = p.packed_shape[3];
  const unsigned taps = depth * p.packed_shape[2] * width;
  int part = 0, filter = row;
  for (; part < kParts && filter >= p.filters[part]; ++part) filter -= p.filters[part];
  const int group_size = p.inputs / p.groups;
  const int group = part < kParts ? filter / (p.filters[part] / p.groups) : 0;
  await_inputs();
  const float scale = p.affine ? p.affine[kScale * rows + row] : 1.f;
  if (!Backward && p.bias && blockIdx.y == 0 && threadIdx.x == 0) {
    static_cast<T*>(p.bias)[row] = p.affine[kShift * rows + row];
  }
  for (unsigned tap = blockIdx.y * blockDim.x + threadIdx.x; tap < taps;
       tap += gridDim.y * blockDim.x) {
    const Pixel at = pixel_at(tap, width, depth);  // Its fields are (y, x, channel) here.
    const Depth source(at.x, p.inputs, p.block);
    const int y = at.image * p.block + source.y, x = at.y * p.block + source.x;
    const int run = p.inputs / p.shuffle;
    const int input = source.channel % run * p.shuffle + source.channel / run - group * group_size;
    const bool used = part < kParts && source.y < p.block && y < p.size[0] && x < p.size[1] &&
                      input >= 0 && input < group_size;
    if constexpr (Backward) {
      if (!used) continue;
      const StridedOut& to = p.weight_gradients[part];
      const float value =
          read(p.packed_gradient, index_of(p.packed_gradient, row, at.x, at.image, at.y));
      write(to, index_of(to, filter, input, y, x), value * scale);
    } else {
      float value = 0.f;
      if (used)
        value = read(p.weights[part], index_of(p.weights[part], filter, input, y, x)) * scale;
      static_cast<T*>(p.packed)[int64_t{row} * taps + tap] = value;
    }
  }
}

template <typename T, typename In>
__global__ void __launch_bounds__(kThreads) space_to_depth_kernel(const SpaceToDepthParams p) {
  await_inputs();
  const auto y = column<T>(p.y, first_channel());
  if (!y.data) return;
  Depth sources[kLanes];
  int64_t offsets[kLanes];
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    sources[k] = Depth(first_channel() + k, p.channels, p.block);
    offsets[k] = index_of(p.x, 0, sources[k].channel, sources[k].y, sources[k].x);
  }
  walk_pixels(p.images, p.output_size, [&](unsigned row, Pixel at) {
    const int top = at.y * p.block - p.padding[0], left = at.x * p.block - p.padding[1];
    const In* x = static_cast<const In*>(p.x.data) + index_of(p.x, at.image, 0, top, left);
    float values[kLanes];
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const bool inside = sources[k].y < p.block &&
                          unsigned(top + sources[k].y) < p.input_size[0] &&
                          unsigned(left + sources[k].x) < p.input_size[1];
      values[k] = inside ? float(x[offsets[k]]) : 0.f;
    }
    y.store(row, Vector<T>::round(values));
  });
}

template <typename T>
void pack_weights(const PackParams& p, const Context& context) {
  const int taps = p.packed_shape[1] * p.packed_shape[2] * p.packed_shape[3];
  const int threads = lesser(kThreads, ceil_div(taps, 32) * 32);
  const dim3 grid(p.packed_shape[0], lesser(ceil_div(taps, 2 * threads), 1024));
  launch(p.packed ? pack_kernel<T, false> : pack_kernel<T, true>, grid, threads, context, p);
}

template <typename T>
void space_to_depth(const SpaceToDepthParams& p, const Context& context) {
  const Tiling tiling = tile_pixels(p.y.channels, p.images, p.output_size, context);
  const auto kernel =
      p.x.dtype == DType::kFloat32 ? space_to_depth_kernel<T, float> : space_to_depth_kernel<T, T>;
  launch(kernel, tiling.grid, tiling.block, context, p);
}

ZOO_KERNEL(pack_weights, PackParams)
ZOO_KERNEL(space_to_depth, SpaceToDepthParams)

}  // namespace zoo
