// The two small linear layers of squeeze-and-excite, in fp32, with one launch for a layer's pass.
//
// They are bound by latency, so the tiles are small: a block takes 16×16 results. Its threads form
// 16 groups that share the sum's terms, and a thread takes 4×4 results.
#include "activation.cuh"
#include "vector.cuh"

namespace zoo {

// y = f(x·weightᵀ + bias), where f is the gate if there is one, and else the activation.
struct LinearParams {
  const float* x;       // (rows, inputs)
  const float* weight;  // (outputs, inputs)
  const float* bias;
  float* y;      // (rows, outputs)
  float* slope;  // The derivative of f.
  int rows;
  int inputs;
  int outputs;
  AnyActivation activation;
  int gate;
};

struct LinearBackwardParams {
  const float* dy;  // The gradient of f's input.
  const float* x;
  const float* weight;
  const float* slope;  // Of the layer before, which dx goes through.
  float* dx;
  float* weight_gradient;
  float* bias_gradient;
  int rows;
  int inputs;
  int outputs;
};

// As in image/excite.py.
enum Gate { kNoGate, kSigmoid, kHardsigmoid };

constexpr int kSide = 16, kBlock = kSide * kSide, kDepth = 256;

// Element (i, k) of a factor, where the sum runs over k. With no data, it is 1.
struct Factor {
  const float* data;
  int count, stride, depth_stride;

  // A stage is kSide × kDepth elements. Neighbouring threads take those that are so in memory.
  __device__ __forceinline__ int2 place(int round) const {
    const int t = threadIdx.x;
    return depth_stride == 1 ? int2{round, t} : int2{t % kSide, round * kSide + t / kSide};
  }
  __device__ __forceinline__ void fetch(float (&values)[kSide], int first, int top,
                                        int depth) const {
    const int i = first + place(0).x, k = top + place(0).y;
    const bool along = depth_stride == 1;
    const int left = along ? count - i : ceil_div(depth - k, kSide);
    const int rounds = data && i < count && k < depth ? left : 0;
    const float* from = data + int64_t{i} * stride + int64_t{k} * depth_stride;
#pragma unroll
    for (int round = 0; round < kSide; ++round) {
      values[round] = round < rounds ? *from : 1.f;
      from = ahead(from, along ? stride : kSide * depth_stride);
    }
  }
};

// Calls `finish(i, j, sum)` for this thread's element of tile number `tile` of a·bᵀ.
template <typename Finish>
__device__ __forceinline__ void multiply(const Factor& a, const Factor& b, int depth, int tile,
                                         Finish finish) {
  __shared__ Pack<float, 4> stages[2][kDepth][kSide / 4 + 1];
  const auto element = [&](int which, int2 at) -> float& {
    return reinterpret_cast<float*>(stages[which][at.y])[at.x];
  };
  const int across = ceil_div(b.count, kSide);
  const int first_i = tile / across * kSide, first_j = tile % across * kSide;
  const int group = threadIdx.x / kSide, down = threadIdx.x / 4 % 4, right = threadIdx.x % 4;
  float sums[4][4] = {}, next_a[kSide], next_b[kSide];
  a.fetch(next_a, first_i, 0, depth);
  b.fetch(next_b, first_j, 0, depth);
  for (int top = 0; top < depth; top += kDepth) {
#pragma unroll
    for (int round = 0; round < kSide; ++round) {
      element(0, a.place(round)) = next_a[round];
      element(1, b.place(round)) = next_b[round];
    }
    __syncthreads();
    if (top + kDepth < depth) {
      a.fetch(next_a, first_i, top + kDepth, depth);
      b.fetch(next_b, first_j, top + kDepth, depth);
    }
#pragma unroll 4
    for (int k = group; k < min(kDepth, depth - top); k += kSide) {
      const auto left = stages[0][k][down], upper = stages[1][k][right];
#pragma unroll
      for (int n = 0; n < 16; ++n) sums[n / 4][n % 4] += left[n / 4] * upper[n % 4];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    stages[0][group * kSide + down * 4 + i][right] = Pack<float, 4>::round(sums[i]);
  }
  __syncthreads();
  const int i = threadIdx.x / kSide, j = threadIdx.x % kSide;
  float total = 0.f;
#pragma unroll
  for (int g = 0; g < kSide; ++g) total += element(0, {j, g * kSide + i});
  if (first_i + i < a.count && first_j + j < b.count) finish(first_i + i, first_j + j, total);
}

__host__ __device__ inline int tiles(int height, int width) {
  return ceil_div(height, kSide) * ceil_div(width, kSide);
}

__global__ void __launch_bounds__(kBlock, 2) linear_kernel(const LinearParams p) {
  await_inputs();
  const Factor x{p.x, p.rows, p.inputs, 1}, weight{p.weight, p.outputs, p.inputs, 1};
  multiply(x, weight, p.inputs, blockIdx.x, [&](int row, int output, float sum) {
    sum += p.bias ? p.bias[output] : 0.f;
    float y, slope;
    if (p.gate == kSigmoid) {
      y = logistic(sum), slope = y * logistic(-sum);
    } else if (p.gate == kHardsigmoid) {
      y = Activate(kRelu6)(sum + 3.f) / 6, slope = sum > -3.f && sum < 3.f ? 1.f / 6 : 0.f;
    } else {
      with_activation(p.activation, [&](auto f) { y = f(sum), slope = f.gradient(1.f, sum); });
    }
    p.y[int64_t{row} * p.outputs + output] = y;
    p.slope[int64_t{row} * p.outputs + output] = slope;
  });
}

// The first blocks take dx, the next the weight's gradient, and the last the bias's.
__global__ void __launch_bounds__(kBlock, 2) linear_backward_kernel(const LinearBackwardParams p) {
  await_inputs();
  Factor a{p.dy, p.rows, p.outputs, 1}, b{p.weight, p.inputs, 1, p.inputs};
  int tile = blockIdx.x, depth = p.outputs;
  float* out = p.dx;
  const float* slope = p.slope;
  if (tile >= tiles(p.rows, p.inputs)) {
    tile -= tiles(p.rows, p.inputs);
    a = {p.dy, p.outputs, 1, p.outputs}, b.data = p.x;
    depth = p.rows, out = p.weight_gradient, slope = nullptr;
    if (tile >= tiles(p.outputs, p.inputs)) {
      tile -= tiles(p.outputs, p.inputs);
      b = {nullptr, 1, 0, 0}, out = p.bias_gradient;
    }
  }
  multiply(a, b, depth, tile, [&](int i, int j, float sum) {
    const int64_t at = int64_t{i} * b.count + j;
    out[at] = slope ? sum * slope[at] : sum;
  });
}

template <typename>
void excite_linear(const LinearParams& p, const Context& context) {
  launch(linear_kernel, tiles(p.rows, p.outputs), kBlock, context, p);
}

template <typename>
void excite_linear_backward(const LinearBackwardParams& p, const Context& context) {
  const int blocks = tiles(p.rows, p.inputs) + tiles(p.outputs, p.inputs) + tiles(p.outputs, 1);
  launch(linear_backward_kernel, blocks, kBlock, context, p);
}

ZOO_KERNEL(excite_linear, LinearParams)
ZOO_KERNEL(excite_linear_backward, LinearBackwardParams)

}  // namespace zoo
