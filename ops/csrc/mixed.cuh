// Under autocast a norm's result is float32, and convolutions read it in 16 bits. So a value may
// lie in memory in the call's dtype, as dense float32 rows, or in both. Its gradient is the sum of
// those of its forms.
#pragma once

#include "rows.cuh"

namespace zoo {

template <typename T, bool Wide>
struct MixedVector {
  Vector<T> narrow;
  Vector<float> wide;

  __device__ __forceinline__ float operator[](int k) const {
    return Wide ? narrow[k] + wide[k] : narrow[k];
  }
};

// Without `Wide`, there are no float32 rows.
template <typename T, typename Float, bool Wide>
struct MixedColumn {
  using Element = std::remove_const_t<T>;
  Column<T> narrow;
  Column<Float> wide;

  __device__ __forceinline__ bool exists() const { return narrow.data || (Wide && wide.data); }

  // For a value that has just one form.
  __device__ __forceinline__ auto widest() const {
    if constexpr (Wide) {
      return wide;
    } else {
      return narrow;
    }
  }

  __device__ __forceinline__ MixedVector<Element, Wide> load(unsigned row) const {
    return {narrow.data ? narrow.load(row) : Vector<Element>{},
            Wide && wide.data ? wide.load(row) : Vector<float>{}};
  }

  __device__ __forceinline__ void store(unsigned row, const float (&values)[kLanes]) const {
    if (narrow.data) narrow.store(row, Vector<Element>::round(values));
    if (Wide && wide.data) wide.store(row, Vector<float>::round(values));
  }
};

template <typename T, bool Wide, typename Void, typename Float>
__device__ __forceinline__ auto mixed_column(const Rows<Void>& narrow, Float* wide, int channels,
                                             int channel) {
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
  Float* own = wide && channel < channels ? wide + channel : nullptr;
  return MixedColumn<Element, Float, Wide>{column<T>(narrow, channel), {own, unsigned(channels)}};
}

// Calls `body` with the flag `Wide`. A float32 call has no second form, and needs no such kernel.
template <typename T, typename Body>
void with_wide(bool wide, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    body(std::false_type{});
  } else {
    with_flag(wide, body);
  }
}

}  // namespace zoo
