// An embedding lookup with word dropout, locked dropout and the cast, and a block for each token.
//
// In backward, the block of a word's first occurrence sums the gradients of all of them. Its warps
// share out the tokens and their sums are added in a fixed order, so nothing is atomic or sorted.
#include <cmath>

#include "hashed_mask.cuh"

using namespace zoo;

struct EmbedTokens {
  const int64_t* tokens;
  const int64_t* seed;
  const float* weight;
  void* out;
  // Backward only. The weight's gradient is added to.
  const void* grad;
  float* grad_weight;
  int64_t word_threshold;
  int64_t dropout_threshold;
  float scale;
  int64_t words;
  int count;
  int batch;
  int width;
};

namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
// In backward, a lane sums this many columns, and further ones go to other blocks.
constexpr int kColumns = 16, kChunk = 32 * kColumns;

// Row 0 of the mask drops words, and the next rows drop each sequence's columns.
struct Masks {
  int64_t seed;

  __device__ explicit Masks(const EmbedTokens& p) : seed(p.seed ? *p.seed : 0) {}

  __device__ float word_scale(const EmbedTokens& p, int64_t word) const {
    return MaskRow(seed, 0).keeps(word, p.word_threshold) ? p.scale : 0.f;
  }

  __device__ MaskRow columns(const EmbedTokens& p, int position) const {
    return MaskRow(seed, 1 + position % p.batch);
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) forward_kernel(const EmbedTokens p) {
  await_inputs();
  const int64_t word = p.tokens[blockIdx.x];
  const Masks masks(p);
  const float scale = masks.word_scale(p, word);
  const MaskRow mask = masks.columns(p, blockIdx.x);
  T* out = static_cast<T*>(p.out) + int64_t{blockIdx.x} * p.width;
  for (int column = threadIdx.x; column < p.width; column += kThreads) {
    const float value = 0 <= word && word < p.words ? p.weight[word * p.width + column] : NAN;
    out[column] = static_cast<T>(value * (mask.keeps(column, p.dropout_threshold) ? scale : 0.f));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) backward_kernel(const EmbedTokens p) {
  __shared__ float warp_sums[kWarps][kChunk];
  await_inputs();
  const int own = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t word = p.tokens[own];
  bool skipped = word < 0 || word >= p.words;
  for (int i = threadIdx.x; i < own && !skipped; i += kThreads) skipped = p.tokens[i] == word;
  if (__syncthreads_or(skipped)) return;

  const Masks masks(p);
  const int chunk = blockIdx.y * kChunk;
  float sums[kColumns] = {};
  for (int first = own + 32 * warp; first < p.count; first += kThreads) {
    unsigned matches = __ballot_sync(~0u, first + lane < p.count && p.tokens[first + lane] == word);
    for (; matches; matches &= matches - 1) {
      const int position = first + __ffs(matches) - 1;
      const T* grad = static_cast<const T*>(p.grad) + int64_t{position} * p.width;
      T loaded[kColumns];
#pragma unroll
      for (int k = 0; k < kColumns; ++k)
        loaded[k] = grad[lesser(chunk + 32 * k + lane, p.width - 1)];
      const MaskRow mask = masks.columns(p, position);
#pragma unroll
      for (int k = 0; k < kColumns; ++k) {
        const float kept = mask.keeps(chunk + 32 * k + lane, p.dropout_threshold);
        sums[k] += static_cast<float>(loaded[k]) * kept;
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kColumns; ++k) warp_sums[warp][32 * k + lane] = sums[k];
  __syncthreads();

  const float scale = masks.word_scale(p, word);
  for (int column = threadIdx.x; column < lesser(kChunk, p.width - chunk); column += kThreads) {
    float sum = 0.f;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += warp_sums[w][column];
    p.grad_weight[word * p.width + chunk + column] += sum * scale;
  }
}

template <typename T>
void embed_tokens_forward(const EmbedTokens& p, const Context& context) {
  launch(forward_kernel<T>, p.count, kThreads, context, p);
}

template <typename T>
void embed_tokens_backward(const EmbedTokens& p, const Context& context) {
  launch(backward_kernel<T>, dim3(p.count, ceil_div(p.width, kChunk)), kThreads, context, p);
}

}  // namespace

ZOO_KERNEL(embed_tokens_forward, EmbedTokens)
ZOO_KERNEL(embed_tokens_backward, EmbedTokens)
