// What every kernel shares: the binding's field types, dtype dispatch, launches and vector loads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace zoo {

using bfloat16 = __nv_bfloat16;

// The types from here to ZOO_KERNEL are mirrored in binding.py.
enum class DType : int { kFloat32, kFloat16, kBFloat16, kOther };

struct Context {
  cudaStream_t stream;
  DType dtype;
  int device;
  int multiprocessors;
  int major;  // of the compute capability
};

// The length of every array in a parameter struct. Unused entries are zero.
constexpr int kParts = 4;

// An (N, C, H, W) tensor as N·H·W rows of adjacent channels. `channels` and `pitch` are multiples
// of 8, and `data` is aligned to 16 bytes.
template <typename Void>
struct Rows {
  Void* data;
  int64_t pitch;
  int channels;
};
using RowsIn = Rows<const void>;
using RowsOut = Rows<void>;

// A tensor of up to four dimensions, as it is: any strides, alignment and dtype.
template <typename Void>
struct Strided {
  Void* data;
  int64_t stride[4];
  DType dtype;
};
using StridedIn = Strided<const void>;
using StridedOut = Strided<void>;

// Exports `template <typename T> void name(const Params&, const Context&)`, with T chosen by the
// context's dtype. The export returns null, or the text of a launch error.
#define ZOO_KERNEL(name, Params)                                                    \
  extern "C" const size_t zoo_##name##_size = sizeof(Params);                       \
  extern "C" const char* zoo_##name(const Params* p, const zoo::Context* context) { \
    cudaSetDevice(context->device);                                                 \
    if (context->dtype == zoo::DType::kFloat32) name<float>(*p, *context);          \
    if (context->dtype == zoo::DType::kFloat16) name<__half>(*p, *context);         \
    if (context->dtype == zoo::DType::kBFloat16) name<zoo::bfloat16>(*p, *context); \
    return zoo::last_error();                                                       \
  }

constexpr int kWarp = 32;

// A launcher that has no kernel for its call leaves the reason here.
static thread_local const char* refusal;

static const char* last_error() {
  if (refusal) return std::exchange(refusal, nullptr);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Null if the driver can run what this toolkit built. Each library is one translation unit.
extern "C" const char* zoo_probe() {
  int count;
  const cudaError_t error = cudaGetDeviceCount(&count);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Every kernel calls this first. On sm_90 a kernel is launched while the one before it still runs,
// which hides the launch latency, and may touch memory only once that one has finished.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Asks the L2 cache for an address. That changes no value, so it may come before `await_inputs`.
__device__ __forceinline__ void prefetch(const void* at) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#endif
}

// Launches on the context's stream, with `bytes` of dynamic shared memory. An empty grid is
// skipped.
template <typename... Params, typename... Args>
void launch_with_memory(void (*kernel)(Params...), dim3 grid, dim3 block, int bytes,
                        const Context& context, const Args&... args) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (bytes) {
    // Always the card's limit: graphs and other threads may launch this kernel with other sizes.
    int most;
    cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device);
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
  }
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = block;
  config.dynamicSmemBytes = bytes;
  config.stream = context.stream;
  config.attrs = &early;
  config.numAttrs = context.major >= 9 ? 1 : 0;
  cudaLaunchKernelEx(&config, kernel, args...);
}

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, const Context& context,
            const Args&... args) {
  launch_with_memory(kernel, grid, block, 0, context, args...);
}

// Calls `body` with std::true_type or std::false_type, to turn a flag into a template option.
template <typename Body>
void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <typename A, typename B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <typename T>
__host__ __device__ constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
__host__ __device__ constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Element `index` of a tensor whose floating dtype is known only at run time.
__device__ __forceinline__ float read(const StridedIn& tensor, int64_t index) {
  if (tensor.dtype == DType::kFloat32) return static_cast<const float*>(tensor.data)[index];
  if (tensor.dtype == DType::kFloat16) return static_cast<const __half*>(tensor.data)[index];
  return static_cast<const bfloat16*>(tensor.data)[index];
}

__device__ __forceinline__ void write(const StridedOut& tensor, int64_t index, float value) {
  if (tensor.dtype == DType::kFloat32) static_cast<float*>(tensor.data)[index] = value;
  if (tensor.dtype == DType::kFloat16) static_cast<__half*>(tensor.data)[index] = value;
  if (tensor.dtype == DType::kBFloat16) static_cast<bfloat16*>(tensor.data)[index] = value;
}

template <typename Void>
__device__ __forceinline__ int64_t index_of(const Strided<Void>& tensor, int64_t a, int64_t b,
                                            int64_t c, int64_t d) {
  return a * tensor.stride[0] + b * tensor.stride[1] + c * tensor.stride[2] + d * tensor.stride[3];
}

// N adjacent elements, moved by the widest aligned accesses. They fill whole 32-bit words.
template <typename T, int N>
struct alignas(lesser<size_t>(16, N * sizeof(T))) Pack {
  static constexpr int kWords = N * sizeof(T) / 4;
  uint32_t word[kWords];

  __device__ __forceinline__ static Pack load(const T* from) {
    return *reinterpret_cast<const Pack*>(from);
  }

  __device__ __forceinline__ void store(T* to) const {
    // As a struct, a pair of words sometimes leaves in two stores.
    using Whole = std::conditional_t<kWords == 2, uint64_t, Pack>;
    *reinterpret_cast<Whole*>(to) = bit_cast<Whole>(*this);
  }

  __device__ __forceinline__ static Pack round(const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        pack.word[i] = bit_cast<uint32_t>(values[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        pack.word[i] = bit_cast<uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      } else {
        pack.word[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      }
    }
    return pack;
  }

  // `k` must be a constant after unrolling, or the pack leaves the registers.
  __device__ __forceinline__ float operator[](int k) const {
    if constexpr (std::is_same_v<T, float>) {
      return bit_cast<float>(word[k]);
    } else if constexpr (std::is_same_v<T, __half>) {
      const __half2 pair = bit_cast<__half2>(word[k / 2]);
      return k % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return bit_cast<float>(k % 2 ? word[k / 2] & 0xffff0000u : word[k / 2] << 16);
    }
  }
};

}  // namespace zoo
