// Locked dropout with the two activation penalties, and a thread for each element.
//
// Each direction makes one pass, in which a step's neighbours come from the cache. Forward leaves
// one partial sum of the penalty for each block.
#include "hashed_mask.cuh"

using namespace zoo;

struct PenalisedDropout {
  const void* x;
  const int64_t* seed;
  void* dropped;
  float* partial_penalties;
  // Backward only.
  const void* grad_dropped;
  const float* grad_penalty;
  void* grad_x;
  int64_t threshold;
  float scale;
  // The penalties' weights, each over the number of terms in its mean.
  float activation;
  float slowness;
  int64_t count;
  int64_t step_size;
  int64_t width;
};

namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

// An element with its dropout factor, and its change from each neighbour in time that exists.
struct Element {
  float value, factor, since_previous, until_next;
};

template <typename T>
__device__ Element read(const PenalisedDropout& p, int64_t i) {
  const T* x = static_cast<const T*>(p.x);
  const float value = static_cast<float>(x[i]);
  const float previous = static_cast<float>(x[i >= p.step_size ? i - p.step_size : i]);
  const float next = static_cast<float>(x[i + p.step_size < p.count ? i + p.step_size : i]);
  const int64_t channel = i % p.step_size;
  const bool kept = MaskRow(*p.seed, channel / p.width).keeps(channel % p.width, p.threshold);
  return {value, kept ? p.scale : 0.f, value - previous, next - value};
}

template <typename T>
__global__ void __launch_bounds__(kThreads) forward_kernel(const PenalisedDropout p) {
  __shared__ float warp_sums[kWarps];
  await_inputs();
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  float sum = 0.f;
  if (i < p.count) {
    const Element e = read<T>(p, i);
    const float dropped = e.value * e.factor;
    static_cast<T*>(p.dropped)[i] = static_cast<T>(dropped);
    sum = p.activation * dropped * dropped + p.slowness * e.until_next * e.until_next;
  }
  for (int bit = 1; bit < 32; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int w = 1; w < kWarps; ++w) sum += warp_sums[w];
  p.partial_penalties[blockIdx.x] = sum;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) backward_kernel(const PenalisedDropout p) {
  await_inputs();
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= p.count) return;
  const float grad = static_cast<float>(static_cast<const T*>(p.grad_dropped)[i]);
  const Element e = read<T>(p, i);
  const float slope =
      p.activation * e.value * e.factor * e.factor + p.slowness * (e.since_previous - e.until_next);
  static_cast<T*>(p.grad_x)[i] = static_cast<T>(grad * e.factor + 2.f * *p.grad_penalty * slope);
}

template <typename T>
void penalised_dropout_forward(const PenalisedDropout& p, const Context& context) {
  launch(forward_kernel<T>, ceil_div(p.count, kThreads), kThreads, context, p);
}

template <typename T>
void penalised_dropout_backward(const PenalisedDropout& p, const Context& context) {
  launch(backward_kernel<T>, ceil_div(p.count, kThreads), kThreads, context, p);
}

}  // namespace

ZOO_KERNEL(penalised_dropout_forward, PenalisedDropout)
ZOO_KERNEL(penalised_dropout_backward, PenalisedDropout)
