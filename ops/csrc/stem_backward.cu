// The weight's gradient behind stem_forward.cu, in one pass. stem.cuh maps the threads.
//
// The convolution's result was never stored, so it is computed again, to the same bits. It stays in
// the registers, where it becomes the left operand of the second product:
//
//   g = activation′ · unpool(dy)      dz = scale·g + slope·y + offset      weight_sums += dzᵀ ·
//   image
#include "stem.cuh"

namespace zoo {

struct StemBackwardParams {
  RowsIn dy;
  StridedIn weight;
  StridedIn dx_terms;
  const void* lines;
  const int* taps;
  const float* affine;  // Of a fixed norm that the forward pass applied.
  double* sums;         // Of g and g·(y − mean), for that norm's parameters.
  float* weight_sums;   // (partials, 16·groups, K, K rounded up to 4, 4)
  int64_t images;
  int size[kParts];
  int output_size[kParts];
  MaskedActivation activation;
  int inputs;
  int filters;
  int taps_across;
  int stride;
  int groups;
  int strips;
  int steps;
  int slots;
  int early;
  int blocks;
  bool pools;
};

// The pooled columns whose windows can reach into a strip.
constexpr int kWindows = kStripWidth / 2 + 2;

// Rings in shared memory, each with room for the next step's copies.
template <typename T, int K, int S>
struct StemTiles {
  using G = Stem<T, K, S>;
  static constexpr int kLines = (G::kLead + 2) * G::kFresh;
  const StemBackwardParams& p;

  __host__ __device__ int row_pieces() const { return kStripWidth * G::pitch(p.groups) / kLanes; }
  // A pooled pixel's dy, and then its taps.
  __host__ __device__ int window_pieces() const { return 2 * p.groups + tap_words(p.groups) / 4; }
  int bytes() const {
    const int rest = p.pools ? 2 * row_pieces() + 3 * kWindows * window_pieces() : 4 * row_pieces();
    return (kLines * kSlots + rest) * 16;
  }

  __device__ __forceinline__ uint4* lines() const {
    return reinterpret_cast<uint4*>(dynamic_shared_memory());
  }
  // The gradient of one of a step's two rows.
  __device__ __forceinline__ T* gradients(int step, int row) const {
    const int place = p.pools ? row : step % 2 * 2 + row;
    return reinterpret_cast<T*>(lines() + kLines * kSlots + place * row_pieces());
  }
  // The pooled row that begins in a step, and ends in the next.
  __device__ __forceinline__ uint4* windows(int step) const {
    return lines() + kLines * kSlots + 2 * row_pieces() +
           (step + 3) % 3 * kWindows * window_pieces();
  }

  __device__ __forceinline__ int vector() const { return threadIdx.x & (2 * p.groups - 1); }
  __device__ __forceinline__ int first_pixel() const { return share_of(threadIdx.x / 2, p.groups); }
  __device__ __forceinline__ int pixels_a_turn() const {
    return share_of(kStemThreads / 2, p.groups);
  }

  __device__ __forceinline__ void fetch_lines(const Strip& strip, int step) const {
    const int line = (step + G::kLead) * G::kFresh;
    const int64_t first = strip.number * (p.steps + G::kLead) * G::kFresh + line;
    if (threadIdx.x >= p.slots) return;
#pragma unroll
    for (int i = 0; i < G::kFresh; ++i) {
      copy_async(lines() + (line % kLines + i) * kSlots + threadIdx.x,
                 static_cast<const uint4*>(p.lines) + (first + i) * p.slots + threadIdx.x, true);
    }
  }

  __device__ __forceinline__ void fetch_gradients(const Strip& strip, int step) const {
    const auto dy = column<T>(p.dy, vector() * kLanes);
    for (int row = 0; dy.data && row < min(2, p.size[0] - 2 * step); ++row) {
      const unsigned first = (unsigned(strip.image) * p.size[0] + 2 * step + row) * p.size[1];
      T* to = gradients(step, row) + vector() * kLanes;
      for (int x = first_pixel(); x < strip.width; x += pixels_a_turn()) {
        const T* from = dy.data + uint64_t{first + strip.left + x} * dy.pitch;
        copy_async(to + x * G::pitch(p.groups), from, true);
      }
    }
  }

  // Zeros stand for the windows that the pool doesn't have.
  __device__ __forceinline__ void fetch_windows(const Strip& strip, int step) const {
    const auto dy = column<T>(p.dy, vector() * kLanes);
    const int row = step + 1 - p.early, left = strip.left / 2 - p.early;
    const unsigned first = (unsigned(strip.image) * p.output_size[0] + row) * p.output_size[1];
    for (int x = first_pixel(); dy.data && x < kWindows; x += pixels_a_turn()) {
      const bool inside = unsigned(row) < p.output_size[0] && unsigned(left + x) < p.output_size[1];
      const uint64_t pixel = inside ? first + left + x : 0;
      uint4* to = windows(step) + x * window_pieces();
      copy_async(to + vector(), dy.data + pixel * dy.pitch, inside);
      if (vector() % 4 == 0) {
        const int* taps = p.taps + pixel * tap_words(p.groups) + vector();
        copy_async(to + 2 * p.groups + vector() / 4, taps, inside);
      }
    }
  }

  // A thread takes 2×2 pixels: the middle of one window, and the three that it shares with the
  // windows below and to the right.
  __device__ __forceinline__ void unpool(const Strip& strip, int step) const {
    if (vector() * kLanes >= p.dy.channels) return;
#pragma unroll 1
    for (int x = first_pixel(); 2 * x - p.early < strip.owned; x += pixels_a_turn()) {
      Vector<T> sums[2][2] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int below = i / 2, beside = i % 2;
        const uint4* window = windows(step - 1 + below) + (x + beside) * window_pieces();
        const auto dy = Vector<T>::load(reinterpret_cast<const T*>(window + vector()));
        const uint32_t taps = reinterpret_cast<const uint32_t*>(window + 2 * p.groups)[vector()];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int down = j / 2 + 1 - 2 * below, across = j % 2 + 1 - 2 * beside;
          if (down < 0 || across < 0) continue;
          const auto tap = bit_cast<__half2>(uint32_t(down * 3 + across) * 0x10001u);
          Vector<T> share = dy;
#pragma unroll
          for (int w = 0; w < 4; ++w) {
            share.word[w] &= __heq2_mask(bit_cast<__half2>(taps >> 4 * w & 0xf000fu), tap);
          }
          auto& sum = sums[j / 2][j % 2];
          sum = i == 0 ? share : by_pairs(sum, share, [](auto a, auto b) { return __hadd2(a, b); });
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = 2 * x - p.early + j % 2;
        T* to = gradients(step, j / 2) + column * G::pitch(p.groups) + vector() * kLanes;
        if (unsigned(column) < strip.owned) sums[j / 2][j % 2].store(to);
      }
    }
  }
};

// The norm of one filter.
struct FilterNorm {
  float scale = 1.f, shift = 0.f, mean = 0.f, slope = 0.f, offset = 0.f;

  __device__ __forceinline__ FilterNorm(const StemBackwardParams& p, int filter) {
    if (filter >= p.filters) return;
    const auto affine = [&](int row) { return p.affine[row * p.dy.channels + filter]; };
    const auto dx_terms = [&](int row) {
      return read(p.dx_terms, index_of(p.dx_terms, row, filter, 0, 0));
    };
    if (p.affine) scale = affine(kScale), shift = affine(kShift), mean = affine(kMean);
    if (p.dx_terms.data)
      scale = dx_terms(kGradientScale), slope = dx_terms(kSlope), offset = dx_terms(kOffset);
  }
};

template <typename T, int K, int S, bool Fixed>
__global__ void ZOO_STEM_BOUNDS(K == 7 ? 2 : 4)
    stem_backward_kernel(const __grid_constant__ StemBackwardParams p) {
  if (!has_mma()) return __trap();
  using G = Stem<T, K, S>;
  using Tiles = StemTiles<T, K, S>;
  await_inputs();
  const G stem(p);
  const Tiles tiles{p};
  const FilterNorm norms[2] = {{p, stem.filter(0)}, {p, stem.filter(1)}};
  const Activate activate(p.activation);
  float dw[K][G::kRuns][2][4] = {}, sums[2] = {}, products[2] = {};

  const auto differentiate = [&](const Strip& strip, int step, int unit) {
    typename G::Sums y = {};
    if (Fixed || p.dx_terms.data)
      stem.template convolve<Tiles::kLines>(y, tiles.lines(), step, unit);
    uint32_t dz[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int limit = unsigned(2 * step - p.early + row) < p.size[0] ? strip.owned - unit : 0;
      load_matrices<true>(dz[row], stem.in_row(tiles.gradients(step, row), unit));
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const FilterNorm& norm = norms[w % 2];
        const float* pair = y[row][w / 2] + w % 2 * 2;
        const auto raw = Pack<T, 2>::round({pair[0], pair[1]});
        const auto dy = bit_cast<Pack<T, 2>>(dz[row][w]);
        float values[2];
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const bool inside = stem.column(w) + k < limit;
          if constexpr (Fixed) {
            const bool open = inside && activate.open(fmaf(raw[k], norm.scale, norm.shift));
            const float g = open ? dy[k] : 0.f;
            sums[w % 2] += g, products[w % 2] = fmaf(g, raw[k] - norm.mean, products[w % 2]);
            values[k] = g * norm.scale;
          } else {
            values[k] =
                inside ? fmaf(dy[k], norm.scale, fmaf(raw[k], norm.slope, norm.offset)) : 0.f;
          }
        }
        dz[row][w] = Pack<T, 2>::round(values).word[0];
      }
    }
    const uint4* slot = tiles.lines() + unit + stem.lane % 16 + stem.lane / 16 * (2 / S);
    G::template each_run<Tiles::kLines, true>(
        slot, step, [&](int row, int line, int run, const uint32_t (&b)[4]) {
          multiply_add<T>(dw[line][run][0], dz[row], b[0], b[1]);
          multiply_add<T>(dw[line][run][1], dz[row], b[2], b[3]);
        });
  };

  walk_strips(p, [&](const Strip& strip, int begin, int end) {
    const auto fetch = [&](int step) {
      tiles.fetch_lines(strip, step);
      if (p.pools && step >= begin - 1) tiles.fetch_windows(strip, step);
      if (!p.pools && step >= begin) tiles.fetch_gradients(strip, step);
      commit_copies();
    };
    __syncthreads();
    for (int step = begin - G::kLead - 1; step < end; ++step) {
      if (step >= begin) wait_group<0>(), __syncthreads();
      if (step + 1 < end) fetch(step + 1);
      if (step < begin) continue;
      if (p.pools) tiles.unpool(strip, step), __syncthreads();
#pragma unroll 1
      for (int unit = stem.turn() * kUnit; unit < strip.owned; unit += stem.turns() * kUnit) {
        differentiate(strip, step, unit);
      }
    }
  });

  constexpr int kTerms = K * G::kRuns * 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* terms = p.weight_sums + (stem.partial() * 16 * p.groups + stem.filter(half)) * kTerms;
#pragma unroll
    for (int i = 0; i < kTerms / 8; ++i) {
      const float* pair = dw[i / 2 / G::kRuns][i / 2 % G::kRuns][i % 2] + 2 * half;
      Pack<float, 2>::round({pair[0], pair[1]}).store(terms + 8 * i + stem.lane % 4 * 2);
    }
    if (Fixed && p.sums) {
      stem.store_sum(p.sums, p.dy.channels, 0, half, sums[half]);
      stem.store_sum(p.sums, p.dy.channels, 1, half, products[half]);
    }
  }
}

template <typename T>
void stem_backward(const StemBackwardParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    with_filter(p, [&](auto size, auto stride) {
      constexpr int K = decltype(size)::value, S = decltype(stride)::value;
      const auto kernel =
          p.affine ? stem_backward_kernel<T, K, S, true> : stem_backward_kernel<T, K, S, false>;
      launch_with_memory(kernel, p.blocks, kStemThreads, StemTiles<T, K, S>{p}.bytes(), context, p);
    });
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(stem_backward, StemBackwardParams)

}  // namespace zoo
