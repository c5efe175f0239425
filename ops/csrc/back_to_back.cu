// y = relu([x, other]·[weight, other_weight]ᵀ + bias + addend) and z = relu(y·next_weightᵀ +
// next_bias), in one pass: y is written, and never read.
//
// A block keeps all the weights in shared memory. A warp takes 16 pixels at a time, with no
// barrier, and makes y in chunks of 32 channels. A thread holds 8 adjacent channels of 2 pixels, of
// x, y and z alike, since the order of the terms and of the filters is free. So the activations
// move between memory and the tensor cores' registers directly, and a chunk of y is one of the
// second product's operand as it stands.
#include "matrix.cuh"

namespace zoo {

struct BackToBackParams {
  RowsIn x;
  RowsIn other;  // Its channels, and those of x, are whole chunks.
  RowsIn addend;  // It may be y: a thread reads the elements that it then writes.
  RowsOut y;  // Its channels are pairs of chunks.
  RowsOut z;
  const void* weight;        // (y.channels, x.channels)
  const void* other_weight;  // (y.channels, other.channels)
  const void* next_weight;   // (z.channels, y.channels)
  const void* bias;
  const void* next_bias;
  int64_t rows;
};

constexpr int kChunk = 32, kPixels = 16;
// 32 filters by 32 terms, as four vectors for each lane.
constexpr int kSquare = kChunk * kChunk;

// Starts to copy a (filters, terms) weight. Its square (i, j) goes to `to[i·pitch + j]`.
template <typename T>
__device__ __forceinline__ void stage_squares(T* to, int pitch, const void* weight, int filters,
                                              int terms) {
  const int lane = threadIdx.x % kWarp, across = terms / kChunk;
#pragma unroll 1
  for (int i = threadIdx.x / kWarp; i < filters / 8 * across; i += blockDim.x / kWarp) {
    const int down = i / 4 / across, along = i / 4 % across, quarter = i % 4;
    const int filter = down * kChunk + lane / 8 * kLanes + quarter * 2 + lane / 4 % 2;
    copy_async(to + (down * pitch + along) * kSquare + (quarter * kWarp + lane) * kLanes,
               static_cast<const T*>(weight) + filter * terms + along * kChunk + lane % 4 * kLanes,
               true);
  }
}

// A chunk of a warp's result.
template <typename T>
struct Sums {
  float values[4][4] = {};

  __device__ __forceinline__ void add_product(const Vector<T> (&x)[2], const T* square) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto w = Vector<T>::load(square + (j * kWarp + threadIdx.x % kWarp) * kLanes);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        multiply_add<T>(values[j], {x[0].word[k], x[1].word[k], x[0].word[k + 1], x[1].word[k + 1]},
                        w.word[k], w.word[k + 1]);
      }
    }
  }

  // Of this thread's pixel `i`.
  __device__ __forceinline__ Vector<T> rectified(int i, const Vector<T>& bias,
                                                 const Vector<T>& addend) const {
    float sums[kLanes];
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      sums[k] = Activate(kRelu)(values[k / 2][2 * i + k % 2] + bias[k] + addend[k]);
    }
    return Vector<T>::round(sums);
  }
};

// As many as the registers allow.
constexpr int warps_for(int inputs, int outputs) { return inputs + outputs > 4 ? 12 : 16; }

// `Inputs` counts the chunks of x and `other`, and `Outputs` those of z.
template <typename T, int Inputs, int Outputs>
__global__ void __launch_bounds__(warps_for(Inputs, Outputs) * kWarp, 1)
    back_to_back_kernel(const BackToBackParams p) {
  if (!has_mma()) return __trap();
  const int chunks = p.y.channels / kChunk, own = p.x.channels / kChunk;
  const int lane = threadIdx.x % kWarp, channel = lane % 4 * kLanes;
  T* const first = reinterpret_cast<T*>(dynamic_shared_memory());
  T* const second = first + chunks * Inputs * kSquare;
  T* const biases = second + chunks * Outputs * kSquare;
  await_inputs();
  stage_squares(first, Inputs, p.weight, p.y.channels, p.x.channels);
  stage_squares(first + own * kSquare, Inputs, p.other_weight, p.y.channels, p.other.channels);
  stage_squares(second, chunks, p.next_weight, p.z.channels, p.y.channels);
  for (int c = threadIdx.x * kLanes; c < p.y.channels + p.z.channels; c += blockDim.x * kLanes) {
    const T *bias = static_cast<const T*>(p.bias), *next = static_cast<const T*>(p.next_bias);
    copy_async(biases + c, c < p.y.channels ? bias + c : next + (c - p.y.channels), true);
  }
  commit_copies();
  wait_group<0>();
  __syncthreads();

  const unsigned rows = p.rows, tiles = ceil_div(rows, kPixels), warps = blockDim.x / kWarp;
  const unsigned step = gridDim.x * warps;
#pragma unroll 1
  for (unsigned tile = blockIdx.x * warps + threadIdx.x / kWarp; tile < tiles; tile += step) {
    const unsigned row = tile * kPixels + lane / 4;
    const auto load = [&](Vector<T>(&to)[2], const RowsIn& from, int chunk) {
      const auto source = column<T>(from, chunk * kChunk + channel);
      to[0] = source.load_or_zero(row, rows), to[1] = source.load_or_zero(row + 8, rows);
    };
    const auto store = [&](const RowsOut& to, int chunk, int i, const Vector<T>& value) {
      if (row + 8 * i < rows) column<T>(to, chunk * kChunk + channel).store(row + 8 * i, value);
    };
    Vector<T> xs[Inputs][2], addends[2][2];
#pragma unroll
    for (int k = 0; k < Inputs; ++k) load(xs[k], k < own ? p.x : p.other, k < own ? k : k - own);
    load(addends[0], p.addend, 0), load(addends[1], p.addend, 1);
    Sums<T> zs[Outputs];
#pragma unroll 1
    for (int pair = 0; pair < chunks; pair += 2) {
      Vector<T> ys[2][2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        Sums<T> sums;
#pragma unroll
        for (int k = 0; k < Inputs; ++k) {
          sums.add_product(xs[k], first + ((pair + j) * Inputs + k) * kSquare);
        }
        const auto bias = Vector<T>::load(biases + (pair + j) * kChunk + channel);
#pragma unroll
        for (int i = 0; i < 2; ++i) ys[j][i] = sums.rectified(i, bias, addends[j][i]);
      }
      // Both halves of a cache line move together.
      load(addends[0], p.addend, pair + 2), load(addends[1], p.addend, pair + 3);
#pragma unroll
      for (int i = 0; i < 4; ++i) store(p.y, pair + i % 2, i / 2, ys[i % 2][i / 2]);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
#pragma unroll
        for (int k = 0; k < Outputs; ++k) {
          zs[k].add_product(ys[j], second + (k * chunks + pair + j) * kSquare);
        }
      }
    }
#pragma unroll
    for (int k = 0; k < Outputs; ++k) {
      const auto bias = Vector<T>::load(biases + (chunks + k) * kChunk + channel);
#pragma unroll
      for (int i = 0; i < 2; ++i) store(p.z, k, i, zs[k].rectified(i, bias, {}));
    }
  }
}

template <typename T, int Inputs, int Outputs>
void launch_if_fitting(const BackToBackParams& p, const Context& context) {
  const int inputs = p.x.channels + p.other.channels;
  if (inputs != Inputs * kChunk || p.z.channels != Outputs * kChunk) return;
  refusal = nullptr;
  const int warps = warps_for(Inputs, Outputs);
  const int blocks = lesser<int64_t>(context.multiprocessors, ceil_div(p.rows, warps * kPixels));
  const int size = p.y.channels * (inputs + p.z.channels + 1) + p.z.channels;
  launch_with_memory(back_to_back_kernel<T, Inputs, Outputs>, blocks, warps * kWarp,
                     size * sizeof(T), context, p);
}

template <typename T>
void back_to_back(const BackToBackParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    refusal = "there is no kernel for these widths";
    launch_if_fitting<T, 2, 2>(p, context);
    launch_if_fitting<T, 2, 4>(p, context);
    launch_if_fitting<T, 4, 2>(p, context);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(back_to_back, BackToBackParams)

}  // namespace zoo
