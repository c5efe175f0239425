// Softmax cross-entropy with a block for each row of logits.
//
// Forward reads the logits once, keeping a running maximum. Backward reads them again and writes
// their gradient: three passes in all, in the logits' own dtype.
#include <cfloat>
#include <cmath>

#include "vector.cuh"

using namespace zoo;

struct TokenLoss {
  const void* logits;
  const int64_t* targets;
  float* losses;
  float* log_sums;
  // Backward only.
  const float* saved_log_sums;
  const float* grad;
  void* grad_logits;
  int64_t rows;
  int columns;
  int classes;
};

namespace {

constexpr int kThreads = 256;
constexpr int64_t kNoTarget = -1;

// A sum of exponentials, as exp(peak) * scaled.
struct ExpSum {
  float peak = -FLT_MAX, scaled = 0.f;

  __device__ void merge(float other_peak, float other_scaled) {
    const float top = fmaxf(peak, other_peak);
    scaled = scaled * expf(peak - top) + other_scaled * expf(other_peak - top);
    peak = top;
  }

  __device__ void merge_lanes(int lanes) {
    for (int bit = 1; bit < lanes; bit *= 2) {
      merge(__shfl_xor_sync(~0u, peak, bit), __shfl_xor_sync(~0u, scaled, bit));
    }
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) forward_kernel(const TokenLoss p) {
  constexpr int kWarps = kThreads / 32;
  __shared__ float peaks[kWarps], sums[kWarps];
  await_inputs();
  const T* logits = static_cast<const T*>(p.logits) + int64_t{blockIdx.x} * p.columns;

  ExpSum sum;
#pragma unroll 4
  for (int column = threadIdx.x * N; column < p.classes; column += kThreads * N) {
    const auto loaded = Vector<T, N>::load(logits + column);
    float values[N], peak = sum.peak;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      values[k] = column + k < p.classes ? loaded[k] : -INFINITY;
      peak = fmaxf(peak, values[k]);
    }
    sum.scaled *= exp_for<T>(sum.peak - peak);
    sum.peak = peak;
#pragma unroll
    for (int k = 0; k < N; ++k) sum.scaled += exp_for<T>(values[k] - peak);
  }

  sum.merge_lanes(32);
  if (threadIdx.x % 32 == 0)
    peaks[threadIdx.x / 32] = sum.peak, sums[threadIdx.x / 32] = sum.scaled;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  sum = {peaks[threadIdx.x % kWarps], sums[threadIdx.x % kWarps]};
  sum.merge_lanes(kWarps);
  if (threadIdx.x > 0) return;

  const int64_t target = p.targets[blockIdx.x];
  const bool valid = 0 <= target && target < p.classes;
  const float chosen = valid ? static_cast<float>(logits[target]) : NAN;
  const float log_scaled = logf(sum.scaled);
  p.log_sums[blockIdx.x] = sum.peak + log_scaled;
  p.losses[blockIdx.x] = target == kNoTarget ? 0.f : sum.peak - chosen + log_scaled;
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) backward_kernel(const TokenLoss p) {
  await_inputs();
  const int64_t row = int64_t{blockIdx.x} * p.columns, target = p.targets[blockIdx.x];
  const T* logits = static_cast<const T*>(p.logits) + row;
  T* grad_logits = static_cast<T*>(p.grad_logits) + row;
  const int hot = target;
  const float log_sum = p.saved_log_sums[blockIdx.x];
  const float grad = target == kNoTarget ? 0.f : p.grad[blockIdx.x];

#pragma unroll 1
  for (int column = threadIdx.x * N; column < p.columns; column += kThreads * N) {
    const auto loaded = Vector<T, N>::load(logits + column);
    float values[N];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const float share = exp_for<T>(loaded[k] - log_sum) - (column + k == hot ? 1.f : 0.f);
      values[k] = column + k < p.classes ? share * grad : 0.f;
    }
    Vector<T, N>::round(values).store(grad_logits + column);
  }
}

template <typename T>
void token_loss_forward(const TokenLoss& p, const Context& context) {
  with_vector<8>(p.columns % 8 == 0, [&](auto width) {
    launch(forward_kernel<T, decltype(width)::value>, p.rows, kThreads, context, p);
  });
}

template <typename T>
void token_loss_backward(const TokenLoss& p, const Context& context) {
  with_vector<8>(p.columns % 8 == 0, [&](auto width) {
    launch(backward_kernel<T, decltype(width)::value>, p.rows, kThreads, context, p);
  });
}

}  // namespace

ZOO_KERNEL(token_loss_forward, TokenLoss)
ZOO_KERNEL(token_loss_backward, TokenLoss)
