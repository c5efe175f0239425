// What a block needs whose warps have different jobs: barriers in shared memory, the copy
// engine that fills tiles behind them, and products of two such tiles. Only sm_90a has them all.
#pragma once

#include <cuda.h>

#include "warpgroup.cuh"

namespace zoo {

// It goes through rounds. One ends when all have arrived, and the bytes that they expect have too.
using Barrier = uint64_t;

// The CPU emulator brings its own versions of these.
#ifdef __CUDACC__

__device__ __forceinline__ void start_barrier(Barrier* barrier, int arrivals) {
  ZOO_HOPPER("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
             "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(Barrier* barrier) {
  ZOO_HOPPER("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ __forceinline__ void arrive_and_expect(Barrier* barrier, int bytes) {
  ZOO_HOPPER(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes) : "memory");
}

// Waits for the end of a round of this parity. A new barrier has just ended an odd one.
__device__ __forceinline__ void wait_for_round(Barrier* barrier, int parity) {
  ZOO_HOPPER(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      "@!p bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity) : "memory");
}

// `__syncthreads` for some of the block's warps, which have so many threads.
template <int Threads>
__device__ __forceinline__ void sync_some() {
  ZOO_HOPPER("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Starts to copy the box at these coordinates, with zeros outside the tensor.
__device__ __forceinline__ void copy_box(void* to, const CUtensorMap* map, Barrier* barrier, int a,
                                         int b, int c) {
  ZOO_HOPPER(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
      "l"(map), "r"(shared_address(barrier)), "r"(a), "r"(b), "r"(c) : "memory");
}

// The same for one tap of a run of windows, the first of which has its corner at `corner`.
__device__ __forceinline__ void copy_tap(void* to, const CUtensorMap* map, Barrier* barrier,
                                         int channel, Pixel corner, int down, int across) {
  ZOO_HOPPER(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared_address(to)),
      "l"(map), "r"(shared_address(barrier)), "r"(channel), "r"(corner.x), "r"(corner.y),
      "r"(corner.image), "h"(uint16_t(across)), "h"(uint16_t(down)) : "memory");
}

// These ask for memory to be brought to the L2 cache. The bytes are whole pieces of 16.
__device__ __forceinline__ void prefetch_run(const void* from, int bytes) {
  ZOO_HOPPER("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap* map) {
  ZOO_HOPPER("prefetch.tensormap [%0];" ::"l"(map));
}

// A function of the driver's, which the libraries don't link, or null.
inline void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return function;
}

#endif

constexpr int kSquareBytes = kDepth * kPixelBytes;

// As `operand`, from an address in units of 16 bytes. Sets of 64 channels are 64 rows apart.
__device__ __forceinline__ uint64_t tile_operand(unsigned start) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightRows = kPatternBytes / 16;
  return kSwizzled | kEightRows << 32 | (start + (kSquareBytes / 16 << 16));
}

// The maps below copy 16-bit values, to rows of `kDepth` in the order of `piece_at`.

// Boxes of `rows` rows and one tap, of a dense (outputs, taps, inputs) weight.
inline bool map_weight(CUtensorMap* map, const void* weight, unsigned outputs, unsigned taps,
                       unsigned inputs, unsigned rows) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {inputs, taps, outputs};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * taps};
  const cuuint32_t box[] = {kDepth, 1, rows}, steps[] = {1, 1, 1};
  return encode &&
         !encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(weight), sizes, strides,
                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// A grid of windows on each image. Their corners start at (first, first), and are `stride` apart.
struct Windows {
  int images, height, width, first, stride;
};

// Runs of `count` of those windows, on images of this height and width.
inline bool map_windows(CUtensorMap* map, const RowsIn& x, int height, int width,
                        const Windows& windows, unsigned count) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(
      driver_function("cuTensorMapEncodeIm2col"));
  const cuuint64_t sizes[] = {unsigned(x.channels), unsigned(width), unsigned(height),
                              unsigned(windows.images)};
  const cuuint64_t pixel = 2 * x.pitch, strides[] = {pixel, pixel * width, pixel * width * height};
  // The corners lie on the image's pixels, moved by this much.
  const int shift[] = {windows.first, windows.first};
  const cuuint32_t steps[] = {1, unsigned(windows.stride), unsigned(windows.stride), 1};
  return encode && !encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(x.data), sizes,
                           strides, shift, shift, kDepth, count, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace zoo
