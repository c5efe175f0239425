// Channel shuffle of a dense tensor seen as (outer, channels, inner), in one pass.
//
// `inner` is H·W for NCHW and 1 for channels_last. A thread writes 16 adjacent bytes, which it
// reads in one access where they lie in one channel, and element by element otherwise.
#include "common.cuh"

namespace zoo {

struct ShuffleParams {
  const void* x;
  void* y;
  int64_t elements;
  int64_t inner;
  int channels;
  int groups;
};

constexpr int kShuffleThreads = 256;

template <typename T, typename Index>
__global__ void __launch_bounds__(kShuffleThreads) shuffle_kernel(const ShuffleParams p) {
  constexpr int N = 16 / sizeof(T);
  await_inputs();
  const Index first = (Index{blockIdx.x} * kShuffleThreads + threadIdx.x) * N, inner = p.inner;
  if (first >= p.elements) return;
  const T* x = static_cast<const T*>(p.x);
  T* y = static_cast<T*>(p.y) + first;
  const unsigned run = p.channels / p.groups, channel = first / inner % p.channels;
  Index offset = first % inner, base = first - offset - channel * inner;
  unsigned group = channel % p.groups, place = channel / p.groups;
  const auto source = [&] { return x + base + (group * run + place) * inner + offset; };
  if (inner % N == 0) return Pack<T, N>::load(source()).store(y);

  const int count = lesser<int64_t>(N, p.elements - first);
  T values[N];
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k < count) values[k] = *source();
    if (++offset == inner) offset = 0, ++group;
    if (group == p.groups) group = 0, ++place;
    if (place == run) place = 0, base += p.channels * inner;
  }
  if (count == N) return bit_cast<Pack<T, N>>(values).store(y);
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k < count) y[k] = values[k];
  }
}

template <typename T>
void channel_shuffle(const ShuffleParams& p, const Context& context) {
  const auto kernel =
      p.elements < INT32_MAX ? shuffle_kernel<T, uint32_t> : shuffle_kernel<T, uint64_t>;
  launch(kernel, ceil_div(p.elements, kShuffleThreads * 16 / sizeof(T)), kShuffleThreads, context,
         p);
}

ZOO_KERNEL(channel_shuffle, ShuffleParams)

}  // namespace zoo
