// What both passes of the fused norm and activation share.
#pragma once

#include "activation.cuh"
#include "rows.cuh"

namespace zoo {

enum class Form {
  kRows,      // A channel keeps its place in the row.
  kGeneral,   // The same, with any activation and a factor for each image. The rest take masked
              // ones.
  kPlanes,    // An NCHW tensor: a row is one channel of one image, and has one coefficient.
  kPermuted,  // Channels change places, through shared memory. One block spans the whole row.
};

template <typename T>
constexpr int kRowUnroll = 8 / sizeof(T);

// The activation of the input that holds this thread's column.
__device__ __forceinline__ int activation_of(const int (&activations)[kParts],
                                             const RowsIn (&inputs)[kParts]) {
  int channel = first_channel(), found = kNoActivation;
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    if (channel >= 0) found = activations[i];
    channel -= inputs[i].channels;
  }
  return found;
}

template <Form F, typename Params>
__device__ __forceinline__ float keep_of(const Params& p, unsigned row) {
  return F == Form::kGeneral && p.keep && row < p.rows ? p.keep[row / unsigned(p.pixels)] : 1.f;
}

// One coefficient of a thread's column. In the planar form it changes with the row.
template <Form F>
struct Coefficient {
  const float* table;
  Vector<float> values;

  __device__ __forceinline__ Coefficient(const float* all, int row, int channels, int planes,
                                         float missing = 0.f) {
    const int channel = first_channel();
    const bool by_column = F != Form::kPlanes && channel < channels;
    table = all ? all + row * planes : nullptr;
    values = coefficients(by_column ? all : nullptr, row, channels, channel, missing);
  }

  __device__ __forceinline__ Vector<float> at(unsigned row, unsigned planes) const {
    if (F != Form::kPlanes || !table) return values;
    return coefficients(nullptr, 0, 0, 0, table[row % planes]);
  }
};

// Moves rows between input order and output order. The inputs' true channels, without their
// padding, are concatenated, shuffled as torch does, and split into outputs that are padded again.
template <typename T>
struct Permutation {
  static constexpr int kUnroll = kRowUnroll<T>;
  int places[kLanes];  // Of this thread's input channels in the staged rows, or -1 for padding.

  __device__ __forceinline__ Permutation(const int (&widths)[kParts], const int (&splits)[kParts],
                                         int groups) {
    int channel = first_channel(), total = 0, before = 0, left = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      if (channel >= 0) before = total + channel, left = widths[i] - channel;
      channel -= ceil_div(widths[i], kLanes) * kLanes;
      total += widths[i];
    }
    const int size = total / groups;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const int shuffled = (before + k) % size * groups + (before + k) / size;
      int place = shuffled, end = 0;
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        end += splits[i];
        if (shuffled >= end) place += -splits[i] & (kLanes - 1);
      }
      const int word = place / kPerWord, thread = threadIdx.y * blockDim.x + word / kWords;
      places[k] = k < left ? (word % kWords * kPitch + thread) * kPerWord + place % kPerWord : -1;
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) store(u, {});
  }

  __device__ __forceinline__ void to_outputs(Vector<T> (&rows)[kUnroll]) const {
    __syncthreads();
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        if (places[k] >= 0) element(u, k) = rows[u].word[k / kPerWord] >> (k % kPerWord * 16);
      }
    }
    __syncthreads();
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) rows[u] = load(u);
  }

  __device__ __forceinline__ void to_inputs(Vector<T> (&rows)[kUnroll]) const {
    __syncthreads();
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) store(u, rows[u]);
    __syncthreads();
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      rows[u] = {};
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const uint32_t bits = places[k] >= 0 ? element(u, k) : 0;
        rows[u].word[k / kPerWord] |= bits << (k % kPerWord * 16);
      }
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = Vector<T>::kWords, kPitch = kThreads + 1;

  // The threads' first words lie side by side, then their second, and so on. Whole vectors would
  // put a shuffle's neighbours in the same banks.
  __device__ __forceinline__ static uint32_t* stage(int u) {
    __shared__ Vector<T> rows[kUnroll][kPitch];
    return rows[u][0].word;
  }
  __device__ __forceinline__ Vector<T> load(int u) const {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    Vector<T> row;
#pragma unroll
    for (int w = 0; w < kWords; ++w) row.word[w] = stage(u)[w * kPitch + thread];
    return row;
  }
  __device__ __forceinline__ void store(int u, const Vector<T>& row) const {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
    for (int w = 0; w < kWords; ++w) stage(u)[w * kPitch + thread] = row.word[w];
  }

  using Bits = std::conditional_t<kPerWord == 2, uint16_t, uint32_t>;

  __device__ __forceinline__ Bits& element(int u, int k) const {
    return reinterpret_cast<Bits*>(stage(u))[places[k]];
  }
};

// Stands in for a Permutation in the other forms.
struct NoPermutation {
  template <typename... Ignored>
  __device__ __forceinline__ NoPermutation(const Ignored&...) {}
};

template <typename T, Form F>
using PermutationOf = std::conditional_t<F == Form::kPermuted, Permutation<T>, NoPermutation>;

}  // namespace zoo
