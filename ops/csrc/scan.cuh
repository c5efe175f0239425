// The scan `state = (1 - rate) * state + input` over (steps, batch, width) tensors, in fp32.
//
// A block owns a strip of channels and walks time a tile at a time. Its threads form lanes along
// the channels, each one vector wide, and rows along time, each a few steps long. For every tile:
//   1. Each thread loads its steps into registers and composes them into one step.
//   2. One thread for each channel walks those composed steps, and notes each row's first state.
//   3. Each thread replays its steps from that state, and stores the results.
// So every tensor crosses memory once.
//
// Where the strips are too few to fill the GPU, time is also cut into segments. A first launch
// composes each segment into one step, and reads only what `rate` and `input` depend on. In the
// second, a block starts by walking the segments before its own. No block waits for another, and
// the order of the arithmetic depends on the launch's shape alone.
//
// A Pass says what is scanned. Backward passes are the same scan in the other direction.
//   kWidth, kSteps                   the channels and steps that a thread holds
//   Pass(params, sequence, channel)
//   load(t)                          the step's raw inputs
//   prepare(loaded, t)               a struct with `rate`, `input` and whatever `store` needs
//   store(step, t, before, after)    given the state on either side of the step
#pragma once

#include "vector.cuh"

namespace zoo {

constexpr int kScanThreads = 512;
constexpr int kScanVector = 4;

// Working with the rate, not with 1 - rate, keeps the digits of a rate near zero.
__device__ __forceinline__ float advance(float state, float rate, float input) {
  return fmaf(-rate, state, state) + input;
}

// Any number of consecutive steps, as one.
struct alignas(8) Span {
  float rate = 0.f, input = 0.f;

  __device__ __forceinline__ Span then(const Span& next) const {
    return {advance(rate, next.rate, next.rate), advance(input, next.rate, next.input)};
  }
};

// N adjacent channels of one sequence, through time.
template <typename T, int N>
class Track {
 public:
  template <typename Void>
  __device__ __forceinline__ Track(const Strided<Void>& tensor, int64_t sequence, int64_t channel)
      : first_(static_cast<T*>(const_cast<void*>(tensor.data)) + sequence * tensor.stride[1] +
               channel),
        stride_(tensor.stride[0]) {}

  __device__ __forceinline__ Vector<T, N> load(int t, int64_t shift = 0) const {
    return Vector<T, N>::load(first_ + t * stride_ + shift);
  }

  __device__ __forceinline__ void store(int t, const float (&values)[N], int64_t shift = 0) const {
    Vector<T, N>::round(values).store(first_ + t * stride_ + shift);
  }

 private:
  T* first_;
  int64_t stride_;
};

// What a backward pass needs of the forward one: the state before each step.
template <typename T, int N>
class History {
 public:
  template <typename Params>
  __device__ __forceinline__ History(const Params& p, int64_t sequence, int64_t channel)
      : states_(p.states, sequence, channel),
        initial_(p.initial ? p.initial + sequence * p.width + channel : nullptr),
        first_(p.reverse ? p.steps - 1 : 0),
        back_(p.reverse ? 1 : -1) {}

  __device__ __forceinline__ Vector<T, N> load(int t) const {
    return states_.load(t == first_ ? t : t + back_);
  }

  __device__ __forceinline__ void before(const Vector<T, N>& loaded, int t,
                                         float (&state)[N]) const {
#pragma unroll
    for (int k = 0; k < N; ++k) state[k] = loaded[k];
    if (t == first_) {
#pragma unroll
      for (int k = 0; k < N; ++k) state[k] = initial_ ? initial_[k] : 0.f;
    }
  }

 private:
  Track<T, N> states_;
  const float* initial_;
  int first_, back_;
};

// One run of the scan. `start` and `end` are (batch, width) states, and either may be null.
struct Sweep {
  const float* start;
  float* end;
  bool descending;
};

template <typename Pass, bool kSummarise, typename Params>
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(const __grid_constant__ Params p, const Sweep sweep, const int segment_steps) {
  constexpr int kWidth = Pass::kWidth, kSteps = Pass::kSteps;
  using Floats = Vector<float, kWidth>;
  __shared__ Floats row_rates[kScanThreads], row_inputs[kScanThreads], row_states[kScanThreads];
  await_inputs();

  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int strip = blockDim.x * kWidth, tile_steps = blockDim.y * kSteps;
  const int64_t channels = p.batch * p.width, strip_start = int64_t{blockIdx.x} * strip;
  const int begin = blockIdx.y * segment_steps;
  const int end = begin + lesser(segment_steps, p.steps - begin);
  const int tiles = ceil_div(end - begin, tile_steps);

  // Threads past an edge load from the edge and store nothing, so no load hides behind a branch.
  const int64_t own = strip_start + threadIdx.x * kWidth;
  const int64_t loaded_channel = lesser(own, channels - kWidth);
  const Pass pass(p, loaded_channel / p.width, loaded_channel % p.width);
  const auto time_of = [&](int position) {
    position = lesser(position, end - 1);
    return sweep.descending ? p.steps - 1 - position : position;
  };

  const int64_t walked = strip_start + thread;
  const bool walks = thread < strip && walked < channels;
  Span* const summaries = reinterpret_cast<Span*>(p.summaries) + walked;
  Span summary;
  float state = 0.f;
  if (walks && !kSummarise) {
    if (sweep.start) state = sweep.start[walked];
#pragma unroll 8
    for (int segment = 0; segment < blockIdx.y; ++segment) {
      const Span span = summaries[segment * channels];
      state = advance(state, span.rate, span.input);
    }
  }

  for (int tile = 0; tile < tiles; ++tile) {
    // The summary runs back to front, which leaves in the cache what the second launch reads first.
    const int first =
        begin + (kSummarise ? tiles - 1 - tile : tile) * tile_steps + threadIdx.y * kSteps;
    typename Pass::Loaded loaded[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) loaded[i] = pass.load(time_of(first + i));

    typename Pass::Step steps[kSteps];
    float rate[kWidth] = {}, input[kWidth] = {};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      steps[i] = pass.prepare(loaded[i], time_of(first + i));
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        const Span next = first + i < end ? Span{steps[i].rate[k], steps[i].input[k]} : Span{};
        const Span span = i == 0 ? next : Span{rate[k], input[k]}.then(next);
        rate[k] = span.rate, input[k] = span.input;
      }
    }
    row_rates[thread] = Floats::round(rate);
    row_inputs[thread] = Floats::round(input);
    __syncthreads();

    if (walks) {
      Span whole;
#pragma unroll 8
      for (int row = 0; row < blockDim.y; ++row) {
        const int slot = row * strip + thread;
        const Span span = {reinterpret_cast<const float*>(row_rates)[slot],
                           reinterpret_cast<const float*>(row_inputs)[slot]};
        if constexpr (kSummarise) {
          whole = whole.then(span);
        } else {
          reinterpret_cast<float*>(row_states)[slot] = state;
          state = advance(state, span.rate, span.input);
        }
      }
      summary = whole.then(summary);
    }
    __syncthreads();

    if (!kSummarise && own < channels) {
      const Floats row_state = row_states[thread];
      float before[kWidth], after[kWidth];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          before[k] = i == 0 ? row_state[k] : after[k];
          after[k] = advance(before[k], steps[i].rate[k], steps[i].input[k]);
        }
        if (first + i < end) pass.store(steps[i], time_of(first + i), before, after);
      }
    }
  }

  if (walks && kSummarise) summaries[blockIdx.y * channels] = summary;
  if (walks && !kSummarise && sweep.end && end == p.steps) sweep.end[walked] = state;
}

template <typename Pass, typename Params>
void scan(const Params& p, const Sweep& sweep, const Context& context) {
  // The lanes are counted in full vectors. Narrower threads cover the same strip in fewer rows.
  constexpr int kSpread = kScanVector / Pass::kWidth;
  const dim3 block(p.lanes * kSpread, p.rows / kSpread);
  const int tile_steps = block.y * Pass::kSteps;
  const int segment_steps = ceil_div(ceil_div(p.steps, p.segments), tile_steps) * tile_steps;
  const unsigned strips = ceil_div(p.batch * p.width, p.lanes * kScanVector);
  const unsigned segments = ceil_div(p.steps, segment_steps);
  launch(scan_kernel<Pass, true, Params>, dim3(strips, segments - 1), block, context, p, sweep,
         segment_steps);
  launch(scan_kernel<Pass, false, Params>, dim3(strips, segments), block, context, p, sweep,
         segment_steps);
}

// Whether whole, aligned vectors cover the rows of these tensors. Absent ones are zero, and pass.
template <typename T, typename Params, typename... Tensors>
bool fits_vectors(const Params& p, const Tensors&... tensors) {
  const auto fits = [&](const auto& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data) % (kScanVector * sizeof(T)) == 0 &&
           tensor.stride[0] % kScanVector == 0 &&
           (p.batch == 1 || tensor.stride[1] % kScanVector == 0);
  };
  return p.width % kScanVector == 0 && (fits(tensors) && ...);
}

}  // namespace zoo
