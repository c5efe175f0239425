// Stands in for CUDA's header, so that g++ can build the kernels and a CPU can run them.
//
// Blocks run one after another, in order. A block's threads are coroutines that switch at barriers
// and warp exchanges. This finds wrong indexing and arithmetic; races need a GPU.
#pragma once

// Keeps out the real declarations of the functions that are defined below.
#define __CUDA_RUNTIME_API_H__
#include <cuda.h>
#include <driver_types.h>
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>
#include <vector_functions.h>
#include <vector_types.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __forceinline__
#define __forceinline__ inline

using std::max;
using std::min;

static uint3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;

namespace emulator {

constexpr int kMaxThreads = 1024, kStackBytes = 1 << 16, kSharedBytes = 227 << 10;

struct Barrier {
  int members, arrived, round;
};

static jmp_buf scheduler, threads[kMaxThreads];
static bool finished[kMaxThreads];
static Barrier block_barrier, warp_barriers[kMaxThreads / 32];
static uint64_t mailbox[kMaxThreads];
static int current, created;
static long progress;
static std::function<void()> body;
static cudaError_t error;
alignas(16) static char shared_memory[kSharedBytes];
static size_t shared_bytes;
// Of the card that is emulated.
static int capability, most_shared_bytes;

static void yield() {
  if (!_setjmp(threads[current])) _longjmp(scheduler, 1);
}

static void release_if_full(Barrier& barrier) {
  ++progress;
  if (barrier.arrived == barrier.members) barrier.arrived = 0, ++barrier.round;
}

static void wait(Barrier& barrier) {
  const int round = barrier.round;
  ++barrier.arrived;
  release_if_full(barrier);
  while (barrier.round == round) yield();
}

static void thread_main() {
  for (;;) {
    yield();
    body();
    finished[current] = true;
    for (Barrier* barrier : {&block_barrier, &warp_barriers[current / 32]}) {
      --barrier->members;
      release_if_full(*barrier);
    }
  }
}

static void create_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  current = created++;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(unsigned thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
               thread / (blockDim.x * blockDim.y)};
  if (!_setjmp(scheduler)) _longjmp(threads[current], 1);
}

static void run_block(int size) {
  while (created < size) create_thread();
  std::fill(finished, finished + size, false);
  memset(shared_memory, 0xff, shared_bytes);  // NaN in every floating type.
  block_barrier = {size};
  for (int first = 0; first < size; first += 32)
    warp_barriers[first / 32] = {min(32, size - first)};
  // The order alternates, so that a missing barrier has a chance to show in either direction.
  static bool backwards;
  backwards = !backwards;
  while (block_barrier.members > 0) {
    const long before = progress;
    for (int i = 0; i < size; ++i) {
      const int thread = backwards ? size - 1 - i : i;
      if (!finished[thread]) resume(thread);
    }
    if (progress == before) fputs("The block's threads wait for each other.\n", stderr), abort();
  }
}

template <typename T>
T exchange(T value, int lane) {
  memcpy(&mailbox[current], &value, sizeof(T));
  wait(warp_barriers[current / 32]);
  memcpy(&value, &mailbox[current / 32 * 32 + lane], sizeof(T));
  wait(warp_barriers[current / 32]);
  return value;
}

}  // namespace emulator

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  const int size = blockDim.x * blockDim.y * blockDim.z;
  emulator::shared_bytes = config->dynamicSmemBytes;
  if (size < 1 || size > emulator::kMaxThreads || gridDim.y > 65535 || gridDim.z > 65535 ||
      emulator::shared_bytes > emulator::most_shared_bytes) {
    return emulator::error = cudaErrorInvalidConfiguration;
  }
  emulator::body = [&] { kernel(args...); };
  for (unsigned z = 0; z < gridDim.z; ++z) {
    for (unsigned y = 0; y < gridDim.y; ++y) {
      for (unsigned x = 0; x < gridDim.x; ++x) blockIdx = {x, y, z}, emulator::run_block(size);
    }
  }
  return cudaSuccess;
}

static cudaError_t cudaGetLastError() {
  const cudaError_t error = emulator::error;
  emulator::error = cudaSuccess;
  return error;
}
static const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "the kernel trapped" : "invalid configuration";
}
// The number of a device says what card it is: 86099 is an sm_86 with 99 KB for a block.
static cudaError_t cudaSetDevice(int number) {
  emulator::capability = number / 1000, emulator::most_shared_bytes = number % 1000 << 10;
  return cudaSuccess;
}
static cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
static cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = emulator::most_shared_bytes, cudaSuccess;
}
template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
  return cudaSuccess;
}
static cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return memset(to, value, bytes), cudaSuccess;
}

static void __syncthreads() { emulator::wait(emulator::block_barrier); }
static void __syncwarp() { emulator::wait(emulator::warp_barriers[emulator::current / 32]); }
static void __threadfence() {}
static void __trap() { emulator::error = cudaErrorLaunchFailure; }

static int __syncthreads_or(int predicate) {
  static bool any;
  any = false;
  __syncthreads();
  any |= predicate != 0;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

static unsigned __ballot_sync(unsigned, int predicate) {
  emulator::mailbox[emulator::current] = predicate != 0;
  __syncwarp();
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) {
    votes |= emulator::mailbox[emulator::current / 32 * 32 + lane] << lane;
  }
  __syncwarp();
  return votes;
}

template <typename T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  return emulator::exchange(value, emulator::current % 32 / width * width + source % width);
}
template <typename T>
T __shfl_xor_sync(unsigned, T value, int bits, int = 32) {
  return emulator::exchange(value, emulator::current % 32 ^ bits);
}
template <typename T>
T __shfl_up_sync(unsigned, T value, int by, int width = 32) {
  const int lane = emulator::current % 32;
  return emulator::exchange(value, lane % width >= by ? lane - by : lane);
}
template <typename T>
T __shfl_down_sync(unsigned, T value, int by, int width = 32) {
  const int lane = emulator::current % 32;
  return emulator::exchange(value, lane % width + by < width ? lane + by : lane);
}

template <typename T>
T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}
template <typename T>
T __ldg(const T* address) {
  return *address;
}

#define __ffs __builtin_ffs
#define __expf expf
#define __logf logf
static float __fdividef(float a, float b) { return a / b; }
static float __frcp_rn(float x) { return 1.f / x; }
static float rsqrtf(float x) { return 1.f / sqrtf(x); }

// The instructions of matrix.cuh, with the layouts that the PTX manual gives them.
namespace emulator {

struct Copy {
  void* to;
  const void* from;
  long group;
};

static std::vector<Copy> copies[kMaxThreads];
static long commits[kMaxThreads];

static void require_shared(const void* address) {
  const size_t offset = static_cast<const char*>(address) - shared_memory;
  if (offset % 16 || offset >= shared_bytes) fputs("A bad shared address.\n", stderr), abort();
}

}  // namespace emulator

static int architecture() { return emulator::capability; }
static char* dynamic_shared_memory() { return emulator::shared_memory; }

// A copy spoils its target at once, and arrives as late as it may.
static void copy_async(void* to, const void* from, bool inside) {
  using namespace emulator;
  static const uint4 zeros = {};
  require_shared(to);
  if (inside && uintptr_t(from) % 16) fputs("A misaligned copy.\n", stderr), abort();
  memset(to, 0xff, 16);
  copies[current].push_back({to, inside ? from : &zeros, commits[current]});
}

static void commit_copies() { ++emulator::commits[emulator::current]; }

template <int Pending>
void wait_group() {
  auto& copies = emulator::copies[emulator::current];
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < emulator::commits[emulator::current] - Pending;
       ++copy) {
    memcpy(copy->to, copy->from, 16);
  }
  copies.erase(copies.begin(), copy);
}

template <bool Transposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  using namespace emulator;
  require_shared(row);
  mailbox[current] = uintptr_t(row);
  __syncwarp();
  const int group = current % 32 / 4, pair = current % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto rows = reinterpret_cast<const uint16_t**>(mailbox + current / 32 * 32 + 8 * matrix);
    const auto at = [&](int i, int j) -> uint32_t { return Transposed ? rows[j][i] : rows[i][j]; };
    to[matrix] = at(group, pair) | at(group, pair + 1) << 16;
  }
  __syncwarp();
}

static void store_transposed(void* row, const uint32_t (&from)[4]) {
  if (architecture() < 90) return __trap();
  using namespace emulator;
  require_shared(row);
  mailbox[current] = uintptr_t(row);
  __syncwarp();
  const int group = current % 32 / 4, pair = current % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto rows = reinterpret_cast<uint16_t**>(mailbox + current / 32 * 32 + 8 * matrix);
    rows[pair][group] = from[matrix], rows[pair + 1][group] = from[matrix] >> 16;
  }
  __syncwarp();
}

template <typename T>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static float lefts[emulator::kMaxThreads / 32][16][16], rights[emulator::kMaxThreads / 32][8][16];
  const int warp = emulator::current / 32, group = emulator::current % 32 / 4;
  const int pair = emulator::current % 4 * 2;
  const auto unpack = [](float* to, uint32_t word) {
    T halves[2];
    memcpy(halves, &word, 4);
    to[0] = halves[0], to[1] = halves[1];
  };
  for (int i = 0; i < 4; ++i) unpack(&lefts[warp][group + i % 2 * 8][pair + i / 2 * 8], a[i]);
  unpack(&rights[warp][group][pair], b0), unpack(&rights[warp][group][pair + 8], b1);
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const float *row = lefts[warp][group + i / 2 * 8], *column = rights[warp][pair + i % 2];
    float sum = 0;
    for (int k = 0; k < 16; ++k) sum += row[k] * column[k];
    c[i] += sum;
  }
  __syncwarp();
}

// The instructions of warpgroup.cuh. A product is done at once.
static unsigned shared_address(const void* at) {
  return static_cast<const char*>(at) - emulator::shared_memory;
}
static bool has_warpgroups() { return architecture() == 90; }
static void publish_copies() {}
static void begin_products() {}
static void commit_products() {}
template <int Pending>
void wait_for_products() {}
template <int N>
void pin(float (&)[N]) {}

namespace emulator {

// One value of an operand in shared memory, whose descriptor has the 128-byte swizzle.
template <typename T>
float element(uint64_t operand, int pixel, int channel) {
  const auto field = [&](int bit) { return unsigned(operand >> bit & 0x3fff) * 16; };
  unsigned at = field(0) + channel / 64 * field(16) + pixel / 8 * field(32);
  at += pixel % 8 * 128 + channel % 64 * 2;
  at ^= (at >> 7 & 7) << 4;
  require_shared(shared_memory + at / 16 * 16);
  return *reinterpret_cast<const T*>(shared_memory + at);
}

// A warp's 16 rows of c += a·b. `fill_a` writes this thread's share of those rows of a.
template <int N, typename A, typename B>
void warp_product(float (&c)[N], A fill_a, B b) {
  static float lefts[kMaxThreads / 32][16][16], rights[kMaxThreads / 32][2 * N][16];
  const int warp = current / 32, lane = current % 32;
  fill_a(lefts[warp]);
  for (int i = lane; i < 2 * N * 16; i += 32) rights[warp][i / 16][i % 16] = b(i / 16, i % 16);
  __syncwarp();
  for (int i = 0; i < N; ++i) {
    const float* row = lefts[warp][lane / 4 + i % 4 / 2 * 8];
    const float* column = rights[warp][i / 4 * 8 + lane % 4 * 2 + i % 2];
    float sum = 0;
    for (int k = 0; k < 16; ++k) sum += row[k] * column[k];
    c[i] += sum;
  }
  __syncwarp();
}

}  // namespace emulator

template <typename T>
void sum_channels(float (&c)[28], const uint32_t (&a)[4], uint64_t b, bool adds) {
  using namespace emulator;
  if (!adds) std::fill(c, c + 28, 0.f);
  const int group = current % 32 / 4, pair = current % 4 * 2;
  const auto fill = [&](auto& rows) {
    T halves[8];
    memcpy(halves, a, sizeof(halves));
    for (int i = 0; i < 8; ++i) rows[group + i / 2 % 2 * 8][pair + i / 4 * 8 + i % 2] = halves[i];
  };
  warp_product(c, fill, [&](int pixel, int k) { return element<T>(b, pixel, k); });
}

template <typename T>
void sum_pixels(float (&c)[96], uint64_t a, uint64_t b) {
  using namespace emulator;
  const auto fill = [&](auto& rows) {
    for (int i = current % 32; i < 256; i += 32) {
      rows[i / 16][i % 16] = element<T>(a, i % 16, current / 32 % 4 * 16 + i / 16);
    }
  };
  warp_product(c, fill, [&](int channel, int k) { return element<T>(b, k, channel); });
}

template <typename T, bool TransposedA, bool TransposedB, int N>
void sum_terms(float (&c)[N], uint64_t a, uint64_t b) {
  using namespace emulator;
  const auto fill = [&](auto& rows) {
    for (int i = current % 32; i < 256; i += 32) {
      const int m = current / 32 % 4 * 16 + i / 16, k = i % 16;
      rows[i / 16][k] = TransposedA ? element<T>(a, k, m) : element<T>(a, m, k);
    }
  };
  warp_product(c, fill, [&](int n, int k) {
    return TransposedB ? element<T>(b, k, n) : element<T>(b, n, k);
  });
}

// The instructions of pipeline.cuh.
template <int Threads>
void sync_some() {
  static emulator::Barrier barrier = {Threads};
  emulator::wait(barrier);
}

namespace emulator {

// A barrier in shared memory. Its copies arrive only when a thread waits for them.
struct Rounds {
  int members, missing, bytes, parity;
  std::vector<std::function<void()>> copies;

  void count(int arrivals, int more_bytes) {
    ++progress, missing -= arrivals, bytes += more_bytes;
    if (missing < 0) fputs("A barrier has too many arrivals.\n", stderr), abort();
    if (missing == 0 && bytes == 0) missing = members, parity ^= 1;
  }
};

static std::map<const uint64_t*, Rounds> rounds;

// What a CUtensorMap holds here. Its elements have 16 bits, and its rows the 128-byte swizzle.
struct Map {
  const char* data;
  int64_t sizes[4], strides[4];
  int rows, lower[2], upper[2], steps[2];

  Map(int rank, const void* data, const cuuint64_t* sizes, const cuuint64_t* strides, int rows)
      : data(static_cast<const char*>(data)), sizes{1, 1, 1, 1}, strides{2}, rows(rows) {
    std::copy(sizes, sizes + rank, this->sizes);
    std::copy(strides, strides + rank - 1, this->strides + 1);
  }

  CUresult encode(CUtensorMap* to, bool supported) const {
    static_assert(sizeof(Map) <= sizeof(CUtensorMap));
    memcpy(to, this, sizeof(Map));
    const bool aligned = (uintptr_t(data) | strides[1] | strides[2] | strides[3]) % 16 == 0;
    return supported && aligned && rows <= 256 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }

  // 64 elements from these coordinates on.
  void copy_row(char* to, int64_t a, int64_t b, int64_t c, int64_t d) const {
    const bool inside = b >= 0 && b < sizes[1] && c >= 0 && c < sizes[2] && d < sizes[3];
    for (int i = 0; i < 64; ++i) {
      unsigned at = shared_address(to) + 2 * i;
      at ^= (at >> 7 & 7) << 4;
      const char* from = data + 2 * (a + i) + b * strides[1] + c * strides[2] + d * strides[3];
      memcpy(shared_memory + at, inside && a + i < sizes[0] ? from : "\0", 2);
    }
  }
};

static CUresult encode_tiled(CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank, void* data,
                             const cuuint64_t* sizes, const cuuint64_t* strides,
                             const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                             CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                             CUtensorMapFloatOOBfill) {
  const bool usual =
      type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  const Map map(rank, data, sizes, strides, box[2]);
  return map.encode(to, usual && rank == 3 && box[0] == 64 && box[1] == 1);
}

static CUresult encode_im2col(CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank,
                              void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                              const int* lower, const int* upper, cuuint32_t channels,
                              cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave,
                              CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                              CUtensorMapFloatOOBfill) {
  bool usual = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  Map map(rank, data, sizes, strides, pixels);
  for (int i = 0; i < 2; ++i) {
    map.lower[i] = lower[i], map.upper[i] = upper[i], map.steps[i] = steps[i + 1];
    usual &= lower[i] == int8_t(lower[i]) && upper[i] == int8_t(upper[i]);
    usual &= lower[i] < map.sizes[i + 1] + upper[i];
  }
  return map.encode(to, usual && rank == 4 && channels == 64);
}

// A copy spoils its target at once, and arrives as late as it may.
template <typename Fill>
void copy_rows(void* to, const CUtensorMap* given, uint64_t* barrier, Fill fill) {
  const Map& map = *reinterpret_cast<const Map*>(given);
  char* first = static_cast<char*>(to);
  const int bytes = map.rows * 128;
  require_shared(first), require_shared(first + bytes - 16);
  if (shared_address(to) % 1024) fputs("A misaligned tile.\n", stderr), abort();
  memset(to, 0xff, bytes);
  rounds.at(barrier).copies.push_back([=]() mutable {
    for (int row = 0; row < map.rows; ++row) fill(map, first + row * 128, row);
    rounds.at(barrier).count(0, -bytes);
  });
}

}  // namespace emulator

static void* driver_function(const char* name) {
  if (!strcmp(name, "cuTensorMapEncodeTiled")) return (void*)emulator::encode_tiled;
  return strcmp(name, "cuTensorMapEncodeIm2col") ? nullptr : (void*)emulator::encode_im2col;
}

static void start_barrier(uint64_t* barrier, int arrivals) {
  emulator::rounds[barrier] = {arrivals, arrivals};
}
static void arrive(uint64_t* barrier) { emulator::rounds.at(barrier).count(1, 0); }
static void arrive_and_expect(uint64_t* barrier, int bytes) {
  emulator::rounds.at(barrier).count(1, bytes);
}

static void wait_for_round(uint64_t* barrier, int parity) {
  for (auto& rounds = emulator::rounds.at(barrier); rounds.parity == parity; emulator::yield()) {
    for (auto& copy : rounds.copies) copy();
    rounds.copies.clear();
  }
  ++emulator::progress;
}

static void copy_box(void* to, const CUtensorMap* given, uint64_t* barrier, int a, int b, int c) {
  emulator::copy_rows(to, given, barrier, [=](const emulator::Map& map, char* row, int index) {
    map.copy_row(row, a, b, c + index, 0);
  });
}

// The corners go through the bounding box line by line, and then through the next image's.
template <typename Pixel>
void copy_tap(void* to, const CUtensorMap* given, uint64_t* barrier, int channel, Pixel at,
              uint16_t down, uint16_t across) {
  emulator::copy_rows(to, given, barrier, [=](const emulator::Map& map, char* row, int) mutable {
    map.copy_row(row, channel, at.x + across, at.y + down, at.image);
    if ((at.x += map.steps[0]) < map.sizes[1] + map.upper[0]) return;
    at.x = map.lower[0];
    if ((at.y += map.steps[1]) >= map.sizes[2] + map.upper[1]) at.y = map.lower[1], ++at.image;
  });
}

static void prefetch_run(const void*, int) {}
static void prefetch_map(const CUtensorMap*) {}
