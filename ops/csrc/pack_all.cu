// What pack_weights.cu does to one convolution's weights, for those of a whole network in one pass.
//
// A thread takes 8 inputs of one tap of one filter of a dense weight.
#include "batch.cuh"
#include "rows.cuh"

namespace zoo {

struct PackAllParams {
  int64_t table;
  int count;
  bool folds;        // Whether the table's entries are of `FoldedWeight`.
  void* any_target;  // It tells the binding the device and the dtype.
};

// One float32 weight, and its `rows` of a dense one. conv/prepacking.py mirrors it.
struct Weight {
  const float* source;
  void* target;
  int strides[4];
  int filters, rows, inputs, depth, height, width, groups, shuffle;

  __host__ __device__ unsigned vectors() const { return rows * height * width * (depth / kLanes); }
  int pieces() const { return ceil_div(vectors(), kThreads); }
};

// One of any dtype. If it has a norm's `affine`, the scale goes into it and the shift into `bias`.
struct FoldedWeight : Weight {
  const float* affine;
  const float* other;  // Another norm's, whose shift is added.
  void* bias;
  DType dtype;
};

template <bool Folds>
using Weights = std::conditional_t<Folds, Batch<FoldedWeight, 40>, Batch<Weight, 58>>;

// Writes a filter's bias if this thread is its `first`, and returns its scale.
template <typename T>
__device__ __forceinline__ float fold(const FoldedWeight& w, int filter, bool first) {
  if (!w.affine) return 1.f;
  if (first) {
    const int at = kShift * w.rows + filter;
    const T shift = w.other ? w.affine[at] + w.other[at] : w.affine[at];
    static_cast<T*>(w.bias)[filter] = isinf(float(shift)) ? T(NAN) : shift;
  }
  return w.affine[kScale * w.rows + filter];
}

template <typename T, bool Folds>
__global__ void __launch_bounds__(kThreads)
    pack_all_kernel(const __grid_constant__ Weights<Folds> batch) {
  int piece = blockIdx.x;
  const auto& w = batch.find(piece);
  const unsigned vector = piece * kThreads + threadIdx.x, columns = w.depth / kLanes;
  const auto [filter, y, x] = pixel_at(vector / columns, w.height, w.width);
  const int channel = vector % columns * kLanes;
  const float* from = w.source + filter * w.strides[0] + y * w.strides[2] + x * w.strides[3];
  await_inputs();
  if (vector >= w.vectors()) return;
  float values[kLanes] = {};
  bool plain = w.groups * w.shuffle == 1 && w.strides[1] == 1 && channel + kLanes <= w.inputs;
  float scale = 1.f;
  if constexpr (Folds) {
    scale = fold<T>(w, filter, channel + y + x == 0);
    plain = plain && w.dtype == DType::kFloat32;
  }
  const auto scaled = [&](float value) { return Folds ? value * scale : value; };
  const auto element = [&](int offset) {
    if constexpr (Folds) {
      return read({w.source, {}, w.dtype}, from - w.source + offset);
    } else {
      return from[offset];
    }
  };
  if (filter < w.filters && plain && uintptr_t(from) % 16 == 0) {
    const auto loaded = Vector<float>::load(from + channel);
#pragma unroll
    for (int k = 0; k < kLanes; ++k) values[k] = scaled(loaded[k]);
  } else if (filter < w.filters) {
    const int group_size = w.inputs / w.groups, run = w.inputs / w.shuffle;
    const int before = filter / (w.filters / w.groups) * group_size;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const int input = (channel + k) % run * w.shuffle + (channel + k) / run - before;
      const bool used = channel + k < w.inputs && input >= 0 && input < group_size;
      if (used) values[k] = scaled(element(input * w.strides[1]));
    }
  }
  Vector<T>::round(values).store(static_cast<T*>(w.target) + uint64_t{vector} * kLanes);
}

template <typename T>
void pack_all(const PackAllParams& p, const Context& context) {
  with_flag(p.folds, [&](auto folds) {
    constexpr bool kFolds = decltype(folds)::value;
    Weights<kFolds>::for_each(p.table, p.count, [&](const auto& batch, int pieces) {
      launch(pack_all_kernel<T, kFolds>, pieces, kThreads, context, batch);
    });
  });
}

ZOO_KERNEL(pack_all, PackAllParams)

}  // namespace zoo
