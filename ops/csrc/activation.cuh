// The activations that the kernels fuse. Python reads the table below.
//
// A functor gives `f(x)` and `f.gradient(dy, x)`, both from the activation's input. NaN gets
// through each, so that loss scaling sees it.
#pragma once

#include "common.cuh"

namespace zoo {

// A row gives the constant, the function's name in torch.nn.functional, the functor, whether the
// derivative is 0 or 1, and whether the order of values is kept.
#define ZOO_ACTIVATIONS(ROW)                       \
  ROW(kNoActivation, none, Identity{}, true, true) \
  ROW(kRelu, relu, Activate(kRelu), true, true)    \
  ROW(kRelu6, relu6, Activate(kRelu6), true, true) \
  ROW(kSilu, silu, Silu{}, false, false)           \
  ROW(kHardswish, hardswish, Hardswish{}, false, false)

#define ZOO_CONSTANT(constant, name, functor, masked, monotonic) constant,
enum Activation { ZOO_ACTIVATIONS(ZOO_CONSTANT) };

// Types for a launcher's fields. The binding refuses any other row, and any other number.
using AnyActivation = int;
using MaskedActivation = int;

__host__ __device__ constexpr bool is_masked(int kind) {
#define ZOO_MASKED(constant, name, functor, masked, monotonic) (masked && kind == constant) ||
  return ZOO_ACTIVATIONS(ZOO_MASKED) false;
}

// Any of the masked activations, which are all clamps. Each thread may have another.
class Activate {
 public:
  __device__ __forceinline__ explicit Activate(int kind) : kind_(kind) {}

  __device__ __forceinline__ float operator()(float x) const {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(kind_ == kNoActivation ? -INFINITY : 0.f));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(kind_ == kRelu6 ? 6.f : INFINITY));
    return x;
#else
    return x <= floor() ? 0.f : x >= ceiling() ? 6.f : x;
#endif
  }
  // Whether the derivative is 1 at x.
  __device__ __forceinline__ bool open(float x) const {
    return !(x <= floor()) & !(x >= ceiling());
  }
  __device__ __forceinline__ float gradient(float dy, float x) const { return open(x) ? dy : 0.f; }

 private:
  // Nothing is beyond NaN.
  __device__ __forceinline__ float floor() const { return kind_ == kNoActivation ? NAN : 0.f; }
  __device__ __forceinline__ float ceiling() const { return kind_ == kRelu6 ? 6.f : NAN; }

  int kind_;
};

struct Identity {
  __device__ __forceinline__ float operator()(float x) const { return x; }
  __device__ __forceinline__ float gradient(float dy, float) const { return dy; }
};

// Four instructions, which lose about two bits of fp32.
__device__ __forceinline__ float logistic(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1.f + x));
  return x;
#else
  return 1.f / (1.f + expf(-x));
#endif
}

struct Silu {
  __device__ __forceinline__ float operator()(float x) const { return x * logistic(x); }
  __device__ __forceinline__ float gradient(float dy, float x) const {
    const float s = logistic(x);
    return dy * fmaf(x * s, 1.f - s, s);
  }
};

struct Hardswish {
  __device__ __forceinline__ float operator()(float x) const {
    return x * fminf(fmaxf(fmaf(x, 1.f / 6, 0.5f), 0.f), 1.f);
  }
  __device__ __forceinline__ float gradient(float dy, float x) const {
    const float between = fmaf(x, 1.f / 3, 0.5f), above = x >= 3.f ? 1.f : between;
    return dy * (x <= -3.f ? 0.f : above);
  }
};

// Calls `body` with the functor of `kind`. It is one branch, so `body` should hold a whole loop.
// Without `Any`, the kind is a masked one, and there is no branch.
template <bool Any = true, typename Body>
__device__ __forceinline__ void with_activation(int kind, Body body) {
  if constexpr (Any) {
#define ZOO_BRANCH(constant, name, functor, masked, monotonic) \
  if constexpr (!masked || constant == kNoActivation) {        \
    if (kind == constant) return body(functor);                \
  }
    ZOO_ACTIVATIONS(ZOO_BRANCH)
  }
  body(Activate(kind));
}

}  // namespace zoo
