// Casts convolution weights into one dense (O, H, W, I) weight, or hands its gradient back.
//
// A block takes one filter of the dense weight, in one pass. A thread takes one tap, or 8 where the
// weights already have the dense order.
#include "patches.cuh"
#include "rows.cuh"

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
  int shuffle;        // The groups of a channel shuffle that the input should first go through.
  int patch[kParts];  // The size of the patches that the input was cut into.
  int copies;         // Of each filter, which give that many outputs side by side.
  int stride;         // Between those outputs.
  int partials;       // If given, the gradient is a sum of that many dense float32 matrices.
};

// Which filter of which weight a block takes. `part` is kParts for padding.
struct Filter {
  int rows, row, copy, part = 0, index;

  __device__ __forceinline__ explicit Filter(const PackParams& p)
      : rows(p.packed_shape[0] / p.copies),
        row(blockIdx.x % rows),
        copy(blockIdx.x / rows),
        index(row) {
    for (; part < kParts && index >= p.filters[part]; ++part) index -= p.filters[part];
  }

  // Which of the filter's own inputs a channel is. It has those in [0, inputs / groups).
  __device__ __forceinline__ int input_of(const PackParams& p, int channel) const {
    const int group = part < kParts ? index / (p.filters[part] / p.groups) : 0;
    const int run = p.inputs / p.shuffle;
    return channel % run * p.shuffle + channel / run - group * (p.inputs / p.groups);
  }

  // Writes the filter's bias, and returns its scale.
  template <typename T>
  __device__ __forceinline__ float fold(const PackParams& p) const {
    if (p.bias && blockIdx.y == 0 && threadIdx.x == 0) {
      // A shift that fp16 can't hold must not become −∞, which the ReLU would turn into a quiet 0.
      const T shift = p.affine[kShift * rows + row];
      static_cast<T*>(p.bias)[blockIdx.x] = isinf(float(shift)) ? T(NAN) : shift;
    }
    return p.affine ? p.affine[kScale * rows + row] : 1.f;
  }
};

__host__ __device__ inline unsigned taps_of(const PackParams& p) {
  return p.packed_shape[1] * p.packed_shape[2] * p.packed_shape[3];
}

template <typename T, bool Backward>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackParams p) {
  const Filter filter(p);
  const bool real = filter.part < kParts;
  const int group_size = p.inputs / p.groups;
  await_inputs();
  const float scale = filter.fold<T>(p);
  const unsigned step = gridDim.y * blockDim.x;
  for (unsigned tap = blockIdx.y * blockDim.x + threadIdx.x; tap < taps_of(p); tap += step) {
    const auto [tap_y, tap_x, depth] = pixel_at(tap, p.packed_shape[3], p.packed_shape[1]);
    const Depth source(depth, p.inputs, p.patch[1]);
    const int y = tap_y * p.patch[0] + source.y;
    const int x = tap_x * p.patch[1] + source.x - filter.copy * p.stride;
    const int input = filter.input_of(p, source.channel);
    const bool used = real && source.y < p.patch[0] && y < p.size[0] && x >= 0 && x < p.size[1] &&
                      input >= 0 && input < group_size;
    float value = 0.f;
    if constexpr (Backward) {
      if (!used) continue;
      for (int copy = 0; copy < p.copies; ++copy) {
        const int row = copy * filter.rows + filter.row, moved = depth + copy * p.stride * p.inputs;
        value += read(p.packed_gradient, index_of(p.packed_gradient, row, moved, tap_y, tap_x));
      }
      const StridedOut& to = p.weight_gradients[filter.part];
      write(to, index_of(to, filter.index, input, y, x), value * scale);
    } else {
      const StridedIn& from = p.weights[real ? filter.part : 0];
      if (used) value = read(from, index_of(from, filter.index, input, y, x)) * scale;
      static_cast<T*>(p.packed)[int64_t{blockIdx.x} * taps_of(p) + tap] = value;
    }
  }
}

// A block takes some taps of one filter, and its rows of threads share the partial sums. The next
// layer's kernel needs whole multiprocessors and waits for it, so all of a sum's terms are in
// flight at once.
constexpr int kPartialThreads = 128, kMostSlices = 16, kInFlight = 9, kQuad = 4;

__global__ void __launch_bounds__(kPartialThreads)
    partials_kernel(const __grid_constant__ PackParams p) {
  const Filter filter(p);
  const int width = blockDim.x * kQuad, left = blockIdx.y * width, tap = left + threadIdx.x * kQuad;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const auto terms = static_cast<const float*>(p.packed_gradient.data);
  __shared__ float slices[kPartialThreads * kQuad];
  await_inputs();
  if (filter.part == kParts) return;
  const float scale = filter.fold<float>(p);
  float sums[kQuad] = {};
  for (int first = threadIdx.y; tap < taps_of(p) && first < p.partials;
       first += kInFlight * blockDim.y) {
    Pack<float, kQuad> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int partial = first + i * blockDim.y;
      const float* from = terms + index_of(p.packed_gradient, partial, filter.row, tap, 0);
      if (partial < p.partials) loaded[i] = Pack<float, kQuad>::load(from);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kQuad; ++i) sums[i % kQuad] += loaded[i / kQuad][i % kQuad];
  }
#pragma unroll
  for (int k = 0; k < kQuad; ++k) slices[thread * kQuad + k] = sums[k];
  __syncthreads();
  const StridedOut& to = p.weight_gradients[filter.part];
  for (int i = thread; i < width && left + i < taps_of(p); i += kPartialThreads) {
    const auto [tap_y, tap_x, channel] = pixel_at(left + i, p.packed_shape[3], p.packed_shape[1]);
    const int input = filter.input_of(p, channel);
    if (channel >= p.inputs || input < 0 || input >= p.inputs / p.groups) continue;
    float total = 0.f;
#pragma unroll 4
    for (int y = 0; y < blockDim.y; ++y) total += slices[y * width + i];
    write(to, index_of(to, filter.index, input, tap_y, tap_x), total * scale);
  }
}

// `Packed` is the dtype of the dense weight, or of its gradient.
template <typename Packed, bool Backward>
__global__ void __launch_bounds__(kThreads) cast_kernel(const __grid_constant__ PackParams p) {
  const Filter filter(p);
  const int64_t first = int64_t{filter.index} * taps_of(p);
  const int64_t packed_first = int64_t{blockIdx.x} * taps_of(p);
  await_inputs();
  const float scale = filter.fold<Packed>(p);
  const auto cast = [&](auto* from, auto* to) {
    const unsigned step = gridDim.y * blockDim.x * kLanes;
    for (unsigned tap = (blockIdx.y * blockDim.x + threadIdx.x) * kLanes; tap < taps_of(p);
         tap += step) {
      const auto source = Vector<std::decay_t<decltype(*from)>>::load(from + tap);
      float values[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) values[k] = source[k] * scale;
      Vector<std::decay_t<decltype(*to)>>::round(values).store(to + tap);
    }
  };
  if constexpr (Backward) {
    cast(static_cast<const Packed*>(p.packed_gradient.data) + packed_first,
         static_cast<float*>(p.weight_gradients[filter.part].data) + first);
  } else {
    cast(static_cast<const float*>(p.weights[filter.part].data) + first,
         static_cast<Packed*>(p.packed) + packed_first);
  }
}

template <typename Void>
bool has_dense_order(const Strided<Void>& weight, const PackParams& p) {
  const int inputs = p.packed_shape[1], height = p.packed_shape[2], width = p.packed_shape[3];
  return reinterpret_cast<uintptr_t>(weight.data) % 16 == 0 && weight.stride[0] == taps_of(p) &&
         weight.stride[1] == 1 && (height == 1 || weight.stride[2] == width * inputs) &&
         (width == 1 || weight.stride[3] == inputs);
}

template <typename Void>
bool needs_only_a_cast(const Strided<Void> (&weights)[kParts], const PackParams& p) {
  int rows = 0;
  for (int i = 0; i < kParts && p.filters[i]; rows += p.filters[i++]) {
    if (weights[i].dtype != DType::kFloat32 || !has_dense_order(weights[i], p)) return false;
  }
  return rows == p.packed_shape[0] && p.inputs == p.packed_shape[1] && p.groups * p.shuffle == 1;
}

template <typename T>
void pack_weights(const PackParams& p, const Context& context) {
  if (p.partials) {
    dim3 block(kPartialThreads, 1);
    while (block.y < kMostSlices && block.y * kInFlight < p.partials) block.x /= 2, block.y *= 2;
    const dim3 grid(p.packed_shape[0], ceil_div(taps_of(p), block.x * kQuad));
    return launch(partials_kernel, grid, block, context, p);
  }
  auto kernel = p.packed ? pack_kernel<T, false> : pack_kernel<T, true>;
  int work = taps_of(p);
  if (p.packed && needs_only_a_cast(p.weights, p)) {
    kernel = cast_kernel<T, false>, work /= kLanes;
  } else if (!p.packed && needs_only_a_cast(p.weight_gradients, p) &&
             has_dense_order(p.packed_gradient, p)) {
    const bool wide = p.packed_gradient.dtype == DType::kFloat32;
    kernel = wide ? cast_kernel<float, true> : cast_kernel<T, true>, work /= kLanes;
  }
  const int threads = lesser(kThreads, ceil_div(work, 32) * 32);
  const dim3 grid(p.packed_shape[0] / (p.packed ? 1 : p.copies),
                  lesser(ceil_div(work, threads), 1024));
  launch(kernel, grid, threads, context, p);
}

ZOO_KERNEL(pack_weights, PackParams)

}  // namespace zoo
