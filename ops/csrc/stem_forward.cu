// y = max_pool(conv(image)) and the convolution's moments, in one pass. stem.cuh maps the threads.
//
// The norm that follows is monotonic, so the pool can go before it: it takes the smallest values of
// a channel whose scale is negative. A norm that is fixed is applied while storing.
#include "stem.cuh"

namespace zoo {

struct StemParams {
  StridedIn x;
  StridedIn weight;
  RowsOut y;
  void* lines;  // (strips of all images, lines, slots): the image, for the backward pass.
  int* taps;
  const float* signs;  // Of the norm's scales, one for each filter.
  const float* affine;
  double* sums;
  int64_t images;
  int input_size[kParts];
  int size[kParts];  // Of the convolution's result.
  int output_size[kParts];
  int padding[kParts];
  MaskedActivation activation;
  int inputs;
  int filters;
  int taps_across;
  int stride;
  int groups;
  int strips;
  int steps;
  int slots;
  int early;  // Step i takes the rows from 2·i − early on. It is 1 under a pool with no padding.
  int blocks;
  bool pools;
};

template <typename G>
constexpr int kLines = (G::kLead + 1) * G::kFresh;

// A thread's slot of a step's fresh lines, on its way from the image.
template <typename T, int K, int S>
class Incoming {
  using G = Stem<T, K, S>;

 public:
  __device__ __forceinline__ void fetch(const StemParams& p, const Strip& strip, int step) {
    if (p.x.dtype == DType::kFloat32) {
      fetch_as<uint32_t>(p, strip, step);
    } else {
      fetch_as<uint16_t>(p, strip, step);
    }
  }

  __device__ __forceinline__ Vector<T> slot(const StemParams& p, int line) const {
    Vector<T> slot;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint32_t low = bits_[line][2 * w], high = bits_[line][2 * w + 1];
      const auto rounded = Pack<T, 2>::round({bit_cast<float>(low), bit_cast<float>(high)});
      slot.word[w] = p.x.dtype == DType::kFloat32 ? rounded.word[0] : low | high << 16;
    }
    return slot;
  }

 private:
  // Nothing looks at the bits yet, which would wait for them.
  template <typename Bits>
  __device__ __forceinline__ void fetch_as(const StemParams& p, const Strip& strip, int step) {
    const int top = (2 * step - p.early) * S - p.padding[0] + G::kRead - G::kFresh;
    const int left = (strip.left + int(threadIdx.x)) * S - p.padding[1];
    const Bits* line =
        static_cast<const Bits*>(p.x.data) + index_of(p.x, strip.image, 0, top, left);
    const int across = p.x.stride[3], deep = p.x.stride[1];
#pragma unroll
    for (int i = 0; i < G::kFresh; ++i, line += p.x.stride[2]) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const bool inside = unsigned(top + i) < p.input_size[0] && threadIdx.x < p.slots &&
                            unsigned(left + k / 4) < p.input_size[1] && k % 4 < kColours &&
                            k % 4 < p.inputs;
        bits_[i][k] = inside ? line[k / 4 * across + k % 4 * deep] : 0;
      }
    }
  }

  static constexpr int kColours = 3;
  uint32_t bits_[G::kFresh][kLanes];
};

template <typename T, int K, int S>
__global__ void ZOO_STEM_BOUNDS(K == 7 ? 3 : 4) stem_kernel(const StemParams p) {
  if (!has_mma()) return __trap();
  using G = Stem<T, K, S>;
  await_inputs();
  const G stem(p);
  const int pitch = G::pitch(p.groups), pixels_a_turn = share_of(kStemThreads / 2, p.groups);
  const auto ring = reinterpret_cast<uint4*>(dynamic_shared_memory());
  // The result's last three rows.
  const auto row_at = [&](int row) {
    return reinterpret_cast<T*>(ring + kLines<G> * kSlots) + (row + 3) % 3 * kStripWidth * pitch;
  };
  const auto sign = [&](int filter) {
    return p.signs && filter < p.filters && p.signs[filter] < 0.f ? 0x8000u : 0u;
  };
  // Outside the products, a thread keeps 8 channels.
  const int channel = (threadIdx.x & (2 * p.groups - 1)) * kLanes;
  const int first_pixel = share_of(threadIdx.x / 2, p.groups);
  const auto y = column<T>(p.y, channel);
  const uint32_t flips[2] = {sign(stem.filter(0)) * 0x10001u, sign(stem.filter(1)) * 0x10001u};
  uint32_t signs = 0;
#pragma unroll
  for (int k = 0; k < kLanes; ++k) signs |= sign(channel + k) << (k % 2 * 16) >> k / 2;
  Moments moments[2];
  int count = 0;

  const auto convolve = [&](const Strip& strip, int step, bool counted) {
    const int top = 2 * step - p.early;
    for (int unit = stem.turn() * kUnit; unit < strip.width; unit += stem.turns() * kUnit) {
      typename G::Sums sums = {};
      stem.template convolve<kLines<G>>(sums, ring, step, unit);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        Pack<T, 2> pairs[4];
        uint32_t words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const float* pair = sums[row][w / 2] + w % 2 * 2;
          pairs[w] = Pack<T, 2>::round({pair[0], pair[1]});
          words[w] = pairs[w].word[0] ^ flips[w % 2];
        }
        stem.store_unit(row_at(top + row), unit, words);
        if (!counted || unsigned(top + row) >= p.size[0]) continue;
        if (count == 0) moments[0].origin = pairs[0][0], moments[1].origin = pairs[1][0];
        const auto add = [&](int limit) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (limit < kUnit && stem.column(i) + i % 2 >= limit) continue;
            moments[0].add(pairs[i / 2 * 2][i % 2]), moments[1].add(pairs[i / 2 * 2 + 1][i % 2]);
            ++count;
          }
        };
        // Whole units have no branch.
        unit + kUnit <= strip.owned ? add(kUnit) : add(strip.owned - unit);
      }
    }
  };

  const auto store = [&](unsigned pixel, Vector<T> values) {
    if (p.affine) {
      const auto scale = coefficients(p.affine, kScale, p.y.channels, channel);
      const auto shift = coefficients(p.affine, kShift, p.y.channels, channel);
      float results[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        results[k] = Activate(p.activation)(fmaf(values[k], scale[k], shift[k]));
      }
      values = Vector<T>::round(results);
    }
    y.store(pixel, values);
  };

  const auto copy_rows = [&](const Strip& strip, int step) {
    for (int row = 2 * step; row < min(2 * step + 2, p.size[0]); ++row) {
      const unsigned first = (unsigned(strip.image) * p.size[0] + row) * p.size[1] + strip.left;
      const T* from = row_at(row) + channel;
#pragma unroll 2
      for (int x = first_pixel; x < strip.width; x += pixels_a_turn) {
        store(first + x, Vector<T>::load(from + x * pitch));
      }
    }
  };

  const auto pool_row = [&](const Strip& strip, int step) {
    const int row = step - p.early, margin = 1 - p.early, top = 2 * row - margin;
    if (unsigned(row) >= p.output_size[0]) return;
    const int begin = strip.index ? strip.left / 2 + margin : 0;
    const bool last = strip.index + 1 == p.strips;
    const int end = last ? p.output_size[1] : (strip.left + strip.owned) / 2 + margin;
    for (int x = begin + first_pixel; x < end; x += pixels_a_turn) {
      const int left = 2 * x - margin - strip.left;
      Vector<T> values[9], best;
      uint32_t places[9], taps = 0;
      // A tap in the padding repeats its nearest pixel.
#pragma unroll
      for (int i = 0; i < 9; ++i) {
        const int iy = min(max(top + i / 3, 0), p.size[0] - 1);
        const int ix = min(max(left + i % 3, 0), strip.width - 1);
        values[i] = Vector<T>::load(row_at(iy) + ix * pitch + channel);
        places[i] = ((iy - top) * 3 + ix - left) * 0x10001u;
        const auto larger = [](auto a, auto b) { return __hmax2_nan(a, b); };
        best = i ? by_pairs(best, values[i], larger) : values[i];
      }
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        // The first of equals stays, as in torch.
        uint32_t chosen = places[8];
#pragma unroll
        for (int i = 7; i >= 0; --i) {
          const uint32_t other =
              __hne2_mask(bit_cast<Pair<T>>(values[i].word[w]), bit_cast<Pair<T>>(best.word[w]));
          chosen = (chosen & other) | (places[i] & ~other);
        }
        best.word[w] ^= signs << w & 0x80008000u;
        taps |= chosen << 4 * w;
      }
      const unsigned pixel =
          (unsigned(strip.image) * p.output_size[0] + row) * p.output_size[1] + x;
      store(pixel, best);
      if (p.taps) p.taps[uint64_t{pixel} * tap_words(p.groups) + channel / kLanes] = taps;
    }
  };

  walk_strips(p, [&](const Strip& strip, int begin, int end) {
    // A pool needs the row above too.
    const int first_convolved = begin - (p.pools && begin > 0);
    const int64_t first_line = strip.number * (p.steps + G::kLead) * G::kFresh;
    Incoming<T, K, S> incoming;
    incoming.fetch(p, strip, first_convolved - G::kLead);
    for (int step = first_convolved - G::kLead; step < end; ++step) {
      const int line = (step + G::kLead) * G::kFresh;
      if (threadIdx.x < p.slots) {
#pragma unroll
        for (int i = 0; i < G::kFresh; ++i) {
          const Vector<T> slot = incoming.slot(p, i);
          slot.store(reinterpret_cast<T*>(ring + (line % kLines<G> + i) * kSlots + threadIdx.x));
          const int64_t place = (first_line + line + i) * p.slots + threadIdx.x;
          if (p.lines && (step >= begin || begin == 0)) {
            slot.store(static_cast<T*>(p.lines) + place * kLanes);
          }
        }
      }
      if (step + 1 < end) incoming.fetch(p, strip, step + 1);
      if (step < first_convolved) continue;
      __syncthreads();
      convolve(strip, step, p.sums && step >= begin);
      __syncthreads();
      if (step >= begin && y.data) p.pools ? pool_row(strip, step) : copy_rows(strip, step);
    }
  });
  if (!p.sums) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stem.store_sum(p.sums, p.y.channels, 0, half, moments[half].first(count));
    stem.store_sum(p.sums, p.y.channels, 1, half, moments[half].second(count));
  }
}

template <typename T>
void stem_forward(const StemParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    with_filter(p, [&](auto size, auto stride) {
      constexpr int K = decltype(size)::value, S = decltype(stride)::value;
      using G = Stem<T, K, S>;
      const int bytes = kLines<G> * kSlots * 16 + 3 * kStripWidth * G::pitch(p.groups) * sizeof(T);
      launch_with_memory(stem_kernel<T, K, S>, p.blocks, kStemThreads, bytes, context, p);
    });
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(stem_forward, StemParams)

}  // namespace zoo
