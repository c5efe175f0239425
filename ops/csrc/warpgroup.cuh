// Products that four warps start together and wait for later, which only the target sm_90a has.
//
// Their operands in shared memory are pixels of 64 channels, 128 bytes each. The tensor cores
// expect a pixel's 8 pieces in an order that depends on its address, so a product may start at any
// pixel.
#pragma once

#include "matrix.cuh"

namespace zoo {

constexpr int kGroup = 4 * kWarp, kDepth = 64, kPixelBytes = 128, kPatternBytes = 8 * kPixelBytes;

// The CPU emulator brings its own versions of these.
#ifdef __CUDACC__

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ZOO_HOPPER(...) asm volatile(__VA_ARGS__)
__device__ constexpr bool has_warpgroups() { return true; }
#else
#define ZOO_HOPPER(...) __trap()
__device__ constexpr bool has_warpgroups() { return false; }
#endif

__device__ __forceinline__ unsigned shared_address(const void* at) {
  return __cvta_generic_to_shared(at);
}

// Lets the tensor cores see what this thread has copied to shared memory.
__device__ __forceinline__ void publish_copies() {
  ZOO_HOPPER("fence.proxy.async.shared::cta;" :: : "memory");
}

__device__ __forceinline__ void begin_products() {
  ZOO_HOPPER("wgmma.fence.sync.aligned;" :: : "memory");
}

__device__ __forceinline__ void commit_products() {
  ZOO_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory");
}

// Waits for the products, but for those of the last `Pending` commits.
template <int Pending>
__device__ __forceinline__ void wait_for_products() {
  ZOO_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of `c` past the wait before, or the products after.
template <int N>
__device__ __forceinline__ void pin(float (&c)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) ZOO_HOPPER("" : "+f"(c[i])::"memory");
}

#define ZOO_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define ZOO_12(i) ZOO_4(i), ZOO_4(i + 4), ZOO_4(i + 8)
#define ZOO_48(i) ZOO_12(i), ZOO_12(i + 12), ZOO_12(i + 24), ZOO_12(i + 36)
#define ZOO_FOR_TYPE(product)                \
  if constexpr (std::is_same_v<T, __half>) { \
    product("f16.f16");                      \
  } else {                                   \
    product("bf16.bf16");                    \
  }

// c (64×56) = a (64×16) · b + c if it `adds`, over 16 channels of 56 pixels. Each warp has 16 rows
// of a and c, as in `multiply_add`.
template <typename T>
__device__ __forceinline__ void sum_channels(float (&c)[28], const uint32_t (&a)[4], uint64_t b,
                                             bool adds) {
#define ZOO_PRODUCT(types)                                                                       \
  ZOO_HOPPER(                                                                                    \
      "{ .reg .pred p; setp.ne.b32 p, %33, 0; wgmma.mma_async.sync.aligned.m64n56k16.f32." types \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "  \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27}, {%28, %29, %30, %31}, %32, p, 1, 1, 0; "    \
      "}" : ZOO_12(0),                                                                           \
      ZOO_12(12), ZOO_4(24) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)))
  ZOO_FOR_TYPE(ZOO_PRODUCT)
#undef ZOO_PRODUCT
}

// c (64×192) += aᵀ · b, over 16 pixels. b is three sets of 64 channels.
template <typename T>
__device__ __forceinline__ void sum_pixels(float (&c)[96], uint64_t a, uint64_t b){
#define ZOO_PRODUCT(types)                                                                         \
  ZOO_HOPPER(                                                                                      \
      "wgmma.mma_async.sync.aligned.m64n192k16.f32." types                                         \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "    \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, " \
      "%37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, " \
      "%55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, " \
      "%73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, " \
      "%91, %92, %93, %94, %95}, %96, %97, 1, 1, 1, 1, 1;" : ZOO_48(0),                            \
      ZOO_48(48) : "l"(a), "l"(b))
    ZOO_FOR_TYPE(ZOO_PRODUCT)
#undef ZOO_PRODUCT
}

#define ZOO_SUMS_16 ZOO_4(0), ZOO_4(4)
#define ZOO_SUMS_32 ZOO_12(0), ZOO_4(12)
#define ZOO_SUMS_64 ZOO_SUMS_32, ZOO_12(16), ZOO_4(28)
#define ZOO_SUMS_96 ZOO_48(0)
#define ZOO_SUMS_128 ZOO_48(0), ZOO_12(48), ZOO_4(60)
#define ZOO_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ZOO_NAMES_32 ZOO_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ZOO_NAMES_64 \
  ZOO_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ZOO_NAMES_96 \
  ZOO_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define ZOO_NAMES_128 \
  ZOO_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// c (64×2N) += a · b, over 16 terms. An operand's rows hold terms, unless it is transposed.
template <typename T, bool TransposedA, bool TransposedB, int N>
__device__ __forceinline__ void sum_terms(float (&c)[N], uint64_t a, uint64_t b) {
#define ZOO_WIDTH(width, types, operands, flags)                                                  \
  if constexpr (2 * N == width) {                                                                 \
    ZOO_HOPPER("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." types " {" ZOO_NAMES_##width \
               "}, " operands ", 1, 1, 1, " flags ";" : ZOO_SUMS_##width : "l"(a),                \
               "l"(b), "n"(int(TransposedA)), "n"(int(TransposedB)));                             \
  }
#define ZOO_PRODUCT(types)                     \
  ZOO_WIDTH(16, types, "%8, %9", "%10, %11")   \
  ZOO_WIDTH(32, types, "%16, %17", "%18, %19") \
  ZOO_WIDTH(64, types, "%32, %33", "%34, %35") \
  ZOO_WIDTH(96, types, "%48, %49", "%50, %51") \
  ZOO_WIDTH(128, types, "%64, %65", "%66, %67")
  ZOO_FOR_TYPE(ZOO_PRODUCT)
#undef ZOO_PRODUCT
#undef ZOO_WIDTH
}

#endif

// The operand that starts so many bytes into `memory`. Each further set of channels is the same
// one, a pixel later.
__device__ __forceinline__ uint64_t operand(const void* memory, unsigned bytes) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightPixels = kPatternBytes / 16;
  const unsigned start = (shared_address(memory) + bytes) / 16;
  return kSwizzled | kEightPixels << 32 | (start + (kPixelBytes / 16 << 16));
}

// The dynamic shared memory, from where the pieces' pattern starts. That wastes up to one pattern.
__device__ __forceinline__ char* pixel_memory() {
  return dynamic_shared_memory() + -shared_address(dynamic_shared_memory()) % kPatternBytes;
}

// Where one of a pixel's 8 pieces lies in that.
__device__ __forceinline__ unsigned piece_at(unsigned pixel, int number) {
  return pixel * kPixelBytes + (number ^ pixel % 8) * 16;
}

}  // namespace zoo
