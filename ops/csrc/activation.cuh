// The activations that the kernels fuse. Python reads the table below.
//
// A functor gives `f(x)` and `f.gradient(dy, x)`, both from the activation's input. NaN gets
// through each, so that loss scaling sees it.
#pragma once

#include "common.cuh"

namespace zoo {

// A row gives the constant, the name in Python, the functor, and whether the derivative is 0 or 1.
// LeakyReLU has torch's default slope, and those of Darknet and of the GANs.
#define ZOO_ACTIVATIONS(ROW)                     \
  ROW(kNoActivation, NONE, Identity{}, true)     \
  ROW(kRelu, RELU, Activate(kRelu), true)        \
  ROW(kRelu6, RELU6, Activate(kRelu6), true)     \
  ROW(kSilu, SILU, Silu{}, false)                \
  ROW(kHardswish, HARDSWISH, Hardswish{}, false) \
  ROW(kGelu, GELU, Gelu{}, false)                \
  ROW(kTanhGelu, TANH_GELU, TanhGelu{}, false)   \
  ROW(kLeaky001, LEAKY_001, Leaky{0.01f}, false) \
  ROW(kLeaky01, LEAKY_01, Leaky{0.1f}, false)    \
  ROW(kLeaky02, LEAKY_02, Leaky{0.2f}, false)

#define ZOO_CONSTANT(constant, name, functor, masked) constant,
enum Activation { ZOO_ACTIVATIONS(ZOO_CONSTANT) };

// Types for a launcher's fields. The binding refuses any other row, and any other number.
using AnyActivation = int;
using MaskedActivation = int;

__host__ __device__ constexpr bool is_masked(int kind) {
#define ZOO_MASKED(constant, name, functor, masked) (masked && kind == constant) ||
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

// These take one instruction each, and lose about a bit of fp32.
__device__ __forceinline__ float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

__device__ __forceinline__ float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return 1.f / x;
#endif
}

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float logistic(float x) {
  return reciprocal(1.f + power_of_two(x * -kLog2E));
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

// x·Φ(x). The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is
// within 7.5e-8, and shares its exponential with the derivative.
struct Gelu {
  __device__ __forceinline__ float operator()(float x) const { return x * cumulative(x); }
  __device__ __forceinline__ float gradient(float dy, float x) const {
    return dy * fmaf(x, density(x), cumulative(x));
  }

 private:
  __device__ __forceinline__ static float density(float x) {
    return 0.398942280f * power_of_two(x * x * (-kLog2E / 2));
  }
  __device__ __forceinline__ static float cumulative(float x) {
    const float t = reciprocal(fmaf(fabsf(x), 0.2316419f, 1.f));
    const float cubic = fmaf(fmaf(t, 1.330274429f, -1.821255978f), t, 1.781477937f);
    const float tail = density(x) * t * fmaf(fmaf(cubic, t, -0.356563782f), t, 0.319381530f);
    return x < 0.f ? tail : 1.f - tail;
  }
};

// x·(1 + tanh(u))/2, which is x·logistic(2u).
struct TanhGelu {
  __device__ __forceinline__ float operator()(float x) const { return x * logistic(argument(x)); }
  __device__ __forceinline__ float gradient(float dy, float x) const {
    // logistic(±2u), without taking one from the other.
    const float odds = power_of_two(fabsf(argument(x)) * -kLog2E);
    const float high = reciprocal(1.f + odds), low = odds * high;
    return dy * fmaf(x * high * low, fmaf(x * x, 3 * kCubic, kLinear), x < 0.f ? low : high);
  }

 private:
  static constexpr float kLinear = 1.595769122f, kCubic = 0.044715f * kLinear;
  __device__ __forceinline__ static float argument(float x) {
    return x * fmaf(x * x, kCubic, kLinear);
  }
};

struct Leaky {
  float slope;

  __device__ __forceinline__ float operator()(float x) const { return gradient(x, x); }
  __device__ __forceinline__ float gradient(float dy, float x) const {
    return x > 0.f ? dy : dy * slope;
  }
};

// The Leaky rows share one branch, to keep the kernels short.
template <typename Functor>
__device__ __forceinline__ float slope_of(Functor functor) {
  if constexpr (std::is_same_v<Functor, Leaky>) return functor.slope;
  return 0.f;
}

// Calls `body` with the functor of `kind`. It is one branch, so `body` should hold a whole loop.
// Without `Any`, the kind is a masked one, and there is no branch.
template <bool Any = true, typename Body>
__device__ __forceinline__ void with_activation(int kind, Body body) {
  if constexpr (Any) {
    if (kind == kNoActivation) return body(Identity{});
    if (!is_masked(kind)) {
#define ZOO_BRANCH(constant, name, functor, masked)                     \
  if constexpr (!masked && !std::is_same_v<decltype(functor), Leaky>) { \
    if (kind == constant) return body(functor);                         \
  }
      ZOO_ACTIVATIONS(ZOO_BRANCH)
#define ZOO_SLOPE(constant, name, functor, masked) kind == constant ? slope_of(functor):
      return body(Leaky{ZOO_ACTIVATIONS(ZOO_SLOPE) 0.f});
    }
  }
  body(Activate(kind));
}

}  // namespace zoo
