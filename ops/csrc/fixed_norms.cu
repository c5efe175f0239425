// What `coefficients_kernel` in norm_statistics.cu gives for a norm that does not train, to the
// same bits, for those of a whole network in one launch. A thread takes one channel.
#include "batch.cuh"
#include "rows.cuh"

namespace zoo {

struct FixedNormsParams {
  int64_t table;
  int count;
  float* any_target;  // It tells the binding the device.
};

// One norm, and its columns of a table of `channels`. image/fixed_norms.py mirrors it.
struct FixedNorm {
  const void *weight, *bias, *mean, *variance;
  float* target;
  double eps;
  int width, channels;
  DType dtype;

  __host__ __device__ int columns() const { return ceil_div(width, kLanes) * kLanes; }
  int pieces() const { return ceil_div(columns(), kThreads); }
};

using FixedNorms = Batch<FixedNorm, 60>;

__global__ void __launch_bounds__(kThreads)
    fixed_norms_kernel(const __grid_constant__ FixedNorms batch) {
  int piece = blockIdx.x;
  const FixedNorm& norm = batch.find(piece);
  const int c = piece * kThreads + threadIdx.x;
  await_inputs();
  if (c >= norm.columns()) return;
  const auto value = [&](const void* data, float otherwise) {
    return data && c < norm.width ? read({data, {}, norm.dtype}, c) : otherwise;
  };
  const double mean = value(norm.mean, 0.f), variance = value(norm.variance, 0.f);
  const float inverse = norm.mean && c < norm.width ? 1.f / sqrtf(variance + norm.eps) : 1.f;
  const float scale = value(norm.weight, 1.f) * inverse;
  norm.target[kScale * norm.channels + c] = scale;
  norm.target[kShift * norm.channels + c] = value(norm.bias, 0.f) - mean * scale;
  norm.target[kMean * norm.channels + c] = mean;
  norm.target[kInverseDeviation * norm.channels + c] = inverse;
}

template <typename>
void fixed_norms(const FixedNormsParams& p, const Context& context) {
  FixedNorms::for_each(p.table, p.count, [&](const FixedNorms& batch, int pieces) {
    launch(fixed_norms_kernel, pieces, kThreads, context, batch);
  });
}

ZOO_KERNEL(fixed_norms, FixedNormsParams)

}  // namespace zoo
