// Dropout masks computed from a seed, a row and a column. hashed_mask.py gives the same bits.
#pragma once

#include "common.cuh"

namespace zoo {

class MaskRow {
 public:
  __device__ __forceinline__ MaskRow(int64_t seed, int64_t row) : key_(mix(seed + row)) {}

  __device__ __forceinline__ bool keeps(int64_t column, int64_t threshold) const {
    return mix(key_ + static_cast<uint32_t>(column)) >= threshold;
  }

 private:
  __device__ __forceinline__ static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
  }

  uint32_t key_;
};

}  // namespace zoo
