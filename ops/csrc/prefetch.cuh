// Asking the L2 cache for memory ahead of its use.
#pragma once

#include "common.cuh"

namespace zoo {

constexpr int kCacheLine = 128;

// It changes no result, so a kernel may call it before `await_inputs()`.
__device__ __forceinline__ void prefetch(const void* at) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#endif
}

}  // namespace zoo
