// Comparisons of whole vectors, which choose among equals and NaNs as torch's max pooling does.
#pragma once

#include "vector.cuh"

namespace zoo {

// All ones in each element of the word where `value` displaces `best`: if it is larger, or NaN.
template <typename T>
__device__ __forceinline__ uint32_t displaces(uint32_t value, uint32_t best) {
  if constexpr (std::is_same_v<T, float>) {
    const float v = bit_cast<float>(value);
    return v > bit_cast<float>(best) || v != v ? ~0u : 0u;
  } else {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const Pair v = bit_cast<Pair>(value);
    return __hgt2_mask(v, bit_cast<Pair>(best)) | __hneu2_mask(v, v);
  }
}

// An output's choices, a byte each. One that its activation has closed passes no gradient.
using Taps = Pack<uint8_t, kLanes>;
constexpr unsigned kClosedTap = 0xff;

// The largest values so far, and their taps, which are as wide as the values.
template <typename T>
struct Best {
  Vector<T> values, taps;

  // `step` is added to the other's taps. The first of equals stays, as in torch.
  __device__ __forceinline__ void consider(const Best& other, unsigned step, bool first) {
#pragma unroll
    for (int w = 0; w < Vector<T>::kWords; ++w) {
      const uint32_t value = other.values.word[w], tap = other.taps.word[w] + step * 0x10001u;
      const uint32_t wins = first ? ~0u : displaces<T>(value, values.word[w]);
      values.word[w] = (value & wins) | (values.word[w] & ~wins);
      taps.word[w] = (tap & wins) | (taps.word[w] & ~wins);
    }
  }

  // `open` has a bit for each channel.
  __device__ __forceinline__ Taps narrow_taps(unsigned open) const {
    constexpr int kPerWord = kLanes / Vector<T>::kWords;
    Taps bytes = {};
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const unsigned tap = taps.word[k / kPerWord] >> (k % kPerWord * 16) & 0xff;
      bytes.word[k / 4] |= (open >> k & 1 ? tap : kClosedTap) << (k % 4 * 8);
    }
    return bytes;
  }
};

}  // namespace zoo
