// Batch norm's per-channel work: the moments of a batch, and the coefficients of both passes.
//
// `moments_kernel` reads its input once, and leaves each block's partial sums. The coefficient
// kernels add those in a fixed order: a block takes 8 channels, with 32 threads to a channel.
#include "rows.cuh"

namespace zoo {

struct MomentsParams {
  RowsIn x[kParts];
  RowsOut copy;
  double* sums;
  int64_t rows;
  int partials;
  int sum_channels;  // Of a wider table, which is filled from `start` on.
  int start;
};

// Norm i covers the channels from starts[i] on. Other channels pass through unchanged.
struct CoefficientsParams {
  const double* sums[kParts];  // (partials, 2, sum_channels), with the norm's from sum_starts on.
  int partials[kParts];
  int sum_channels[kParts];
  int sum_starts[kParts];
  float* affine;
  const float* weights[kParts];
  const float* biases[kParts];
  float* running_means[kParts];
  float* running_vars[kParts];
  int64_t* batch_counts[kParts];
  int starts[kParts];
  int widths[kParts];
  bool training[kParts];
  double momenta[kParts];  // Negative for the mean over batch_counts, which the caller advances.
  double eps[kParts];
  int64_t rows;
  int channels;
};

struct DxTermsParams {
  const double* sums;  // Of dy and of dy·(x − mean).
  const float* affine;
  StridedIn onto;  // Another such table, whose slope and offset are added.
  float* dx_terms;
  int starts[kParts];
  int widths[kParts];
  bool training[kParts];
  int64_t rows;
  int channels;
  int partials;
};

struct TotalsParams {
  const double* sums;
  float* totals;  // (2, channels)
  int channels;
  int partials;
};

constexpr int kSlices = kThreads / kLanes;
// With no such bound, the compiler saves registers by waiting for one load after another.
constexpr int kSummingBlocks = 3;

template <typename T, bool Copies>
__global__ void __launch_bounds__(kThreads, 2) moments_kernel(const MomentsParams p) {
  constexpr int kUnroll = 16 / sizeof(T);
  await_inputs();
  const auto x = column<T>(p.x, first_channel());
  const auto copy = column<T>(p.copy, first_channel());
  Moments moments[kLanes];
  int count = 0;
  if (x.data) {
    const unsigned rows = p.rows;
    walk_rows<kUnroll, true>(rows, [&](unsigned first) {
      Vector<T> values[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) values[u] = x.load_or_zero(first + u * blockDim.y, rows);
      if (count == 0) {
#pragma unroll
        for (int k = 0; k < kLanes; ++k) moments[k].origin = values[0][k];
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + u * blockDim.y >= rows) break;
        ++count;
        if (Copies) copy.store(first + u * blockDim.y, values[u]);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) moments[k].add(values[u][k]);
      }
    });
  }
  store_sums<kLanes>(
      p.sums + p.start, total_channels(p.x), [&](int k) { return moments[k].first(count); },
      [&](int k) { return moments[k].second(count); }, p.sum_channels);
}

__device__ __forceinline__ double2 plus(double2 a, double2 b) { return {a.x + b.x, a.y + b.y}; }

// Both totals of this thread's channel. They are right where threadIdx.y is 0. The whole step waits
// for them, so all of a thread's terms are in flight at once.
__device__ __forceinline__ double2 add_partials(const double* sums, int partials, int channels,
                                                int channel) {
  constexpr int kInFlight = 9, kWarps = kThreads / kWarp, kRows = kWarp / kLanes;
  __shared__ double2 warps[kWarps][kLanes];
  double2 total = {0, 0};
  int partial = threadIdx.y;
  if (channel >= channels) partials = 0;
#pragma unroll 1
  do {
    const double* from = sums + int64_t{partial} * 2 * channels + channel;
    double2 terms[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, partial += kSlices, from += kSlices * 2 * channels) {
      if (partial < partials) terms[i] = {from[0], from[channels]};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) total = plus(total, terms[i]);
  } while (partial < partials);
#pragma unroll
  for (int bit = kLanes; bit < kWarp; bit *= 2) {
    total = plus(total, {__shfl_xor_sync(~0u, total.x, bit), __shfl_xor_sync(~0u, total.y, bit)});
  }
  if (threadIdx.y % kRows == 0) warps[threadIdx.y / kRows][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0) return total;
#pragma unroll
  for (int i = 1; i < kWarps; ++i) total = plus(total, warps[i][threadIdx.x]);
  return total;
}

// Has a value ready here, and keeps what follows from it from moving before here.
template <typename Number>
__device__ __forceinline__ void pin(Number& value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Number) == 8) {
    asm volatile("" : "+d"(value));
  } else {
    asm volatile("" : "+f"(value));
  }
#endif
}

template <typename Params>
__device__ __forceinline__ int norm_of(const Params& p, int channel) {
  int found = -1;
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    if (channel >= p.starts[i] && channel < p.starts[i] + p.widths[i]) found = i;
  }
  return found;
}

__global__ void __launch_bounds__(kThreads, kSummingBlocks)
    coefficients_kernel(const __grid_constant__ CoefficientsParams p) {
  const int channel = blockIdx.x * kLanes + threadIdx.x, i = norm_of(p, channel);
  const int c = i < 0 ? 0 : channel - p.starts[i];
  const bool owner = i >= 0 && threadIdx.y == 0, tracked = owner && p.running_means[i];
  // The whole step waits for this kernel, so all that can goes before its own wait.
  if (owner && p.weights[i]) prefetch(p.weights[i] + c);
  if (owner && p.biases[i]) prefetch(p.biases[i] + c);
  if (tracked) prefetch(p.running_means[i] + c), prefetch(p.running_vars[i] + c);
  if (tracked && p.batch_counts[i]) prefetch(p.batch_counts[i]);
  double per_row = 1.0 / p.rows, unbiased = double(p.rows) / (p.rows - 1);
  pin(per_row), pin(unbiased);
  await_inputs();
  // These loads go first, so that they wait alongside those of the sums.
  const float weight = owner && p.weights[i] ? p.weights[i][c] : 1.f;
  float bias = owner && p.biases[i] ? p.biases[i][c] : 0.f;
  float old_mean = tracked ? p.running_means[i][c] : 0.f;
  float old_variance = tracked ? p.running_vars[i][c] : 0.f;
  const int64_t count = tracked && p.batch_counts[i] ? *p.batch_counts[i] : 0;
  const int n = max(i, 0);
  const double2 total =
      add_partials(p.sums[n], i < 0 ? 0 : p.partials[n], p.sum_channels[n], p.sum_starts[n] + c);
  if (threadIdx.y != 0 || channel >= p.channels) return;

  pin(bias), pin(old_mean), pin(old_variance);
  const bool training = owner && p.training[i];
  double mean = old_mean, variance = old_variance;
  if (training) {
    mean = total.x * per_row;
    variance = greater(total.y * per_row - mean * mean, 0.0);
  }
  if (training && tracked) {
    const double share = p.momenta[i] < 0 ? 1.0 / count : p.momenta[i];
    p.running_means[i][c] = (1 - share) * old_mean + share * mean;
    p.running_vars[i][c] = (1 - share) * old_variance + share * variance * unbiased;
    if (c == 0 && p.momenta[i] >= 0 && p.batch_counts[i]) *p.batch_counts[i] = count + 1;
  }
  const float inverse = training || tracked ? 1.f / sqrtf(variance + p.eps[i]) : 1.f;
  const float scale = weight * inverse;
  p.affine[kScale * p.channels + channel] = scale;
  p.affine[kShift * p.channels + channel] = bias - mean * scale;
  p.affine[kMean * p.channels + channel] = mean;
  p.affine[kInverseDeviation * p.channels + channel] = inverse;
}

__global__ void __launch_bounds__(kThreads, kSummingBlocks)
    dx_terms_kernel(const __grid_constant__ DxTermsParams p) {
  const int channel = blockIdx.x * kLanes + threadIdx.x, i = norm_of(p, channel);
  const float* affine = p.affine + min(channel, p.channels - 1);
  if (threadIdx.y <= kInverseDeviation) prefetch(affine + threadIdx.y * p.channels);
  double per_row = 1.0 / p.rows;
  pin(per_row);
  await_inputs();
  const double scale = affine[kScale * p.channels], mean = affine[kMean * p.channels];
  const double inverse = affine[kInverseDeviation * p.channels];
  const auto earlier = [&](int row) {
    return p.onto.data && channel < p.channels ? read(p.onto, index_of(p.onto, row, channel, 0, 0))
                                               : 0.f;
  };
  const float earlier_slope = earlier(kSlope), earlier_offset = earlier(kOffset);
  const double2 total = add_partials(p.sums, p.partials, p.channels, channel);
  if (threadIdx.y != 0 || channel >= p.channels) return;

  const bool training = i >= 0 && p.training[i];
  const double share = scale * per_row;
  const float slope = training ? -share * inverse * inverse * total.y : 0.0;
  p.dx_terms[kWeightGradient * p.channels + channel] = total.y * inverse;
  p.dx_terms[kBiasGradient * p.channels + channel] = total.x;
  p.dx_terms[kSlope * p.channels + channel] = earlier_slope + slope;
  const double offset = training ? -share * total.x - slope * mean : 0.0;
  p.dx_terms[kOffset * p.channels + channel] = earlier_offset + offset;
  p.dx_terms[kGradientScale * p.channels + channel] = scale;
}

__global__ void __launch_bounds__(kThreads, kSummingBlocks) totals_kernel(const TotalsParams p) {
  await_inputs();
  const int channel = blockIdx.x * kLanes + threadIdx.x;
  const double2 total = add_partials(p.sums, p.partials, p.channels, channel);
  if (threadIdx.y != 0 || channel >= p.channels) return;
  p.totals[channel] = total.x;
  p.totals[p.channels + channel] = total.y;
}

template <typename T>
void norm_moments(const MomentsParams& p, const Context& context) {
  const Tiling tiling = tile(total_channels(p.x), kReductionColumns, p.partials);
  const auto kernel = p.copy.data ? moments_kernel<T, true> : moments_kernel<T, false>;
  launch(kernel, tiling.grid, tiling.block, context, p);
}

template <typename>
void norm_coefficients(const CoefficientsParams& p, const Context& context) {
  launch(coefficients_kernel, ceil_div(p.channels, kLanes), dim3(kLanes, kSlices), context, p);
}

template <typename>
void norm_dx_terms(const DxTermsParams& p, const Context& context) {
  launch(dx_terms_kernel, ceil_div(p.channels, kLanes), dim3(kLanes, kSlices), context, p);
}

template <typename>
void partial_totals(const TotalsParams& p, const Context& context) {
  launch(totals_kernel, ceil_div(p.channels, kLanes), dim3(kLanes, kSlices), context, p);
}

ZOO_KERNEL(norm_moments, MomentsParams)
ZOO_KERNEL(norm_coefficients, CoefficientsParams)
ZOO_KERNEL(norm_dx_terms, DxTermsParams)
ZOO_KERNEL(partial_totals, TotalsParams)

}  // namespace zoo
