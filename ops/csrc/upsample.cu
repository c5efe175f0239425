// Nearest and bilinear resampling, with the index rules of torch's CUDA kernels.
//
// Forward, a thread takes 8 channels of one output, and may add a normalised map to it. Backward,
// it takes 8 channels of one input and gathers from the outputs that read it, with no atomics. Each
// way makes one pass over memory.
#include "window.cuh"

namespace zoo {

struct UpsampleParams {
  RowsIn source;  // x, or dy in the backward pass.
  RowsOut target;
  RowsIn addend;
  const float* affine;  // The addend's.
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  float steps[kParts];  // From one output to the next, in inputs. Zero has the sizes give it.
  bool linear;
  bool centres;  // Whether the pixels' centres are mapped. Otherwise the first pixels coincide.
  bool backward;
};

// The outputs from `begin` on, and before `end`.
struct Readers {
  int begin, end;
};

template <bool Linear>
struct Resampling {
  int inputs, outputs;
  float step, centre;

  __device__ __forceinline__ Resampling(const UpsampleParams& p, int axis)
      : inputs(p.input_size[axis]),
        outputs(p.output_size[axis]),
        step(p.steps[axis]),
        centre(p.centres ? 0.5f : 0.f) {}

  __device__ __forceinline__ float position(int output) const {
    return fmaxf(fmaf(step, output + centre, Linear ? -centre : 0.f), 0.f);
  }
  // An output lies between the inputs `low` and `high`, and has this share of the second.
  __device__ __forceinline__ int low(int output) const {
    return min(int(position(output)), inputs - 1);
  }
  __device__ __forceinline__ int high(int output) const { return min(low(output) + 1, inputs - 1); }
  __device__ __forceinline__ float share(int output) const {
    return position(output) - low(output);
  }

  __device__ __forceinline__ float weight(int output, int input) const {
    if (!Linear) return 1.f;
    const float second = share(output);
    return (low(output) == input ? 1.f - second : 0.f) + (high(output) == input ? second : 0.f);
  }

  // The first output whose `low` is `input` or more. Rounding may put the estimate off, so `low`
  // itself decides, and both passes agree.
  __device__ __forceinline__ int first_from(int input) const {
    if (input <= 0) return 0;
    if (input >= inputs) return outputs;
    const float estimate = __fdividef(input + (Linear ? centre : 0.f), step) - centre;
    int output = min(int(fminf(ceilf(estimate), outputs)), outputs);
#pragma unroll 1
    while (output > 0 && low(output - 1) >= input) --output;
#pragma unroll 1
    while (output < outputs && low(output) < input) ++output;
    return output;
  }
  __device__ __forceinline__ Readers readers(int input) const {
    return {first_from(input - Linear), first_from(input + 1)};
  }
};

template <typename T, bool Linear, bool Adds>
__global__ void __launch_bounds__(kThreads, Linear&& Adds ? 3 : 4)
    upsample_kernel(const UpsampleParams p) {
  const int channel = first_channel(), channels = p.source.channels;
  await_inputs();
  if (channel >= channels) return;
  const Resampling<Linear> down(p, 0), across(p, 1);
  const auto x = column<T>(p.source, channel), addend = column<T>(p.addend, channel);
  const auto y = column<T>(p.target, channel);
  const auto scale = coefficients(Adds ? p.affine : nullptr, kScale, channels, channel, 1.f);
  const auto shift = coefficients(Adds ? p.affine : nullptr, kShift, channels, channel);
  walk_pixels(p.images, p.output_size, [&](unsigned row, Pixel at) {
    const auto load = [&](int line, int place) {
      return x.load((at.image * down.inputs + line) * across.inputs + place);
    };
    const int top = down.low(at.y), left = across.low(at.x);
    const auto first = load(top, left), extra = Adds ? addend.load(row) : Vector<T>{};
    float results[kLanes];
    if constexpr (Linear) {
      const int bottom = down.high(at.y), right = across.high(at.x);
      const auto second = load(top, right), third = load(bottom, left), last = load(bottom, right);
      const float v = down.share(at.y), u = across.share(at.x);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        results[k] = (1.f - v) * ((1.f - u) * first[k] + u * second[k]) +
                     v * ((1.f - u) * third[k] + u * last[k]);
      }
    }
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      if (!Linear) results[k] = first[k];
      if (Adds) results[k] += fmaf(extra[k], scale[k], shift[k]);
    }
    y.store(row, Linear || Adds ? Vector<T>::round(results) : first);
  });
}

// With `Together`, a block takes one input, and its threads along y share the lines that read it.
template <typename T, bool Linear, bool Together>
__global__ void __launch_bounds__(kThreads, 4) upsample_backward_kernel(const UpsampleParams p) {
  constexpr int kUnroll = Linear || Together ? 4 : 2;
  const Resampling<Linear> down(p, 0), across(p, 1);
  const auto dy = column<T>(p.source, first_channel());
  const auto dx = column<T>(p.target, first_channel());
  await_inputs();
  const auto gather = [&](Pixel at, float (&sums)[kLanes]) {
    const Readers ys = down.readers(at.y), xs = across.readers(at.x);
    const int first = ys.begin + (Together ? threadIdx.y : 0), step = Together ? blockDim.y : 1;
#pragma unroll 1
    for (int left = xs.begin; left < xs.end; left += kUnroll) {
      float weights[kUnroll];
#pragma unroll
      for (int j = 0; j < kUnroll; ++j) weights[j] = across.weight(left + j, at.x);
#pragma unroll(Linear ? 1 : 2)
      for (int y = first; y < ys.end; y += step) {
        const unsigned row = (at.image * down.outputs + y) * across.outputs + left;
        const float line_weight = down.weight(y, at.y);
        Vector<T> values[kUnroll] = {};
#pragma unroll
        for (int j = 0; j < kUnroll; ++j) {
          if (left + j < xs.end) values[j] = dy.load(row + j);
        }
#pragma unroll
        for (int i = 0; i < kUnroll * kLanes; ++i) {
          const int j = i / kLanes, k = i % kLanes;
          sums[k] = fmaf(values[j][k], line_weight * weights[j], sums[k]);
        }
      }
    }
  };
  if constexpr (Together) {
    const int begin = blockIdx.x * blockDim.x * kLanes;
    float sums[kLanes] = {};
    if (dy.data) gather(pixel_at(blockIdx.y, down.inputs, across.inputs), sums);
    sum_over_block<kLanes>(static_cast<T*>(p.target.data) + blockIdx.y * p.target.pitch + begin,
                           p.target.channels - begin, [&](int k) { return sums[k]; });
  } else if (dy.data) {
    walk_pixels(p.images, p.input_size, [&](unsigned row, Pixel at) {
      float sums[kLanes] = {};
      gather(at, sums);
      dx.store(row, Vector<T>::round(sums));
    });
  }
}

template <typename T>
void upsample(const UpsampleParams& given, const Context& context) {
  UpsampleParams p = given;
  const int *from = p.input_size, *to = p.output_size;
  for (int axis = 0; axis < 2; ++axis) {
    float& step = p.steps[axis];
    if (step == 0.f) step = float(from[axis]) / to[axis];
    if (p.linear && !p.centres) step = to[axis] > 1 ? float(from[axis] - 1) / (to[axis] - 1) : 0.f;
    // Whatever the factor was, torch copies what keeps its size.
    if (from[axis] == to[axis] && (!p.linear || from[1 - axis] == to[1 - axis])) step = 1.f;
  }
  const int channels = p.source.channels;
  const int64_t inputs = p.images * from[0] * from[1];
  // Few inputs with many readers each, such as a pooled map, would leave most of the GPU idle.
  const int64_t few = lesser(128 * context.multiprocessors, 65535);
  const bool together = p.backward && to[0] >= 8 * from[0] && inputs * channels <= few * kLanes;
  Tiling tiling =
      tile_pixels(channels, p.images, p.backward ? p.input_size : p.output_size, context);
  if (together) tiling.grid.y = inputs, tiling.block.y = 32;
  with_flag(p.linear, [&](auto linear) {
    with_flag(p.backward ? together : p.addend.data != nullptr, [&](auto option) {
      constexpr bool kLinear = decltype(linear)::value, kOption = decltype(option)::value;
      const auto kernel = p.backward ? upsample_backward_kernel<T, kLinear, kOption>
                                     : upsample_kernel<T, kLinear, kOption>;
      launch(kernel, tiling.grid, tiling.block, context, p);
    });
  });
}

ZOO_KERNEL(upsample, UpsampleParams)

}  // namespace zoo
