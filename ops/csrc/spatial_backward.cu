// The weight's gradient of a 3×3 convolution that keeps the map's size.
//
// It sees the batch as one run of places, with a place of zeros after each line and a line of them
// after each image. A tap is then a fixed distance along that run, for any size of map. A block
// takes 64 outputs, 64 inputs and a stretch of the run, which passes through rings in shared
// memory. Each of its three warpgroups keeps one row of taps in its registers.
#include "warpgroup.cuh"

namespace zoo {

struct SpatialBackwardParams {
  RowsIn dy;
  RowsIn x;
  float* weight_sums;  // (partials, dy.channels, 3, 3, x.channels)
  int images;
  int height;
  int width;
  int partials;
};

constexpr int kBlock = 3 * kGroup, kTerms = 16;
// The places of one step, and the steps whose copies are on their way.
constexpr int kChunk = 96, kAhead = 3;
// The taps reach at most so many chunks further, which limits the width.
constexpr int kMostLead = 5;
// The step before may still be multiplying.
constexpr int kDyRing = (kAhead + 2) * kChunk, kXRing = kDyRing + kMostLead * kChunk;
// The first places of x's ring stand once more after its end, so that no product wraps around.
constexpr int kRepeated = kTerms + 2;

// Copies a tensor's chunks into a ring, one after the other. A thread takes the same piece of every
// 48th place.
template <typename T, int Ring, int Repeated>
class Stream {
  static constexpr int kApart = kBlock / 8;

 public:
  // `first` counts from one image before the batch.
  __device__ __forceinline__ Stream(const SpatialBackwardParams& p, const RowsIn& from, int left,
                                    char* ring, unsigned first)
      : source_(column<T>(from, left + threadIdx.x % 8 * kLanes)),
        ring_(ring),
        at_(pixel_at(first + threadIdx.x / 8, p.height + 1, p.width + 1)),
        step_(pixel_at(kApart, p.height + 1, p.width + 1)) {
    --at_.image;
  }

  __device__ __forceinline__ void fetch(const SpatialBackwardParams& p) {
#pragma unroll
    for (int i = 0; i < kChunk; i += kApart) {
      const bool real = source_.data && at_.image < p.images && at_.y < p.height && at_.x < p.width;
      const unsigned row = (at_.image * p.height + at_.y) * p.width + at_.x;
      const T* from = source_.data + uint64_t{row} * source_.pitch;
      const unsigned place = slot_ + i + threadIdx.x / 8;
      char* to = ring_ + piece_at(threadIdx.x / 8, threadIdx.x % 8) + (slot_ + i) * kPixelBytes;
      copy_async(to, from, real);
      if (i < Repeated && int(place) < Repeated) copy_async(to + Ring * kPixelBytes, from, real);
      at_.image += step_.image, at_.y += step_.y, at_.x += step_.x;
      if (at_.x > p.width) at_.x -= p.width + 1, ++at_.y;
      if (at_.y > p.height) at_.y -= p.height + 1, ++at_.image;
    }
    slot_ = slot_ + kChunk < Ring ? slot_ + kChunk : 0;
  }

 private:
  const Column<const T> source_;
  char* const ring_;
  Pixel at_;
  const Pixel step_;
  unsigned slot_ = 0;
};

// A thread has two outputs, and of each tap in its row two neighbours in every 8 inputs.
__device__ __forceinline__ void store_taps(const SpatialBackwardParams& p,
                                           const float (&sums)[96]) {
  const int inputs = p.x.channels, lane = threadIdx.x % kWarp;
  const int input = blockIdx.x * kDepth + lane % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int output =
        blockIdx.y * kDepth + threadIdx.x % kGroup / kWarp * 16 + lane / 4 + 8 * half;
    if (output >= p.dy.channels) break;
    const int64_t filter = int64_t{blockIdx.z} * p.dy.channels + output;
    float* to = p.weight_sums + (filter * 3 + threadIdx.x / kGroup) * 3 * inputs + input;
#pragma unroll
    for (int j = 0; j < 24; ++j) {
      const auto pair = Pack<float, 2>::round({sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]});
      if (input + j % 8 * 8 < inputs) pair.store(to + j / 8 * inputs + j % 8 * 8);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlock, 1)
    spatial_backward_kernel(const SpatialBackwardParams p) {
  if (!has_warpgroups()) return __trap();
  const unsigned pitch = p.width + 1, image = (p.height + 1) * pitch;
  const uint64_t chunks = ceil_div(p.images * image, kChunk);
  const unsigned begin = chunks * blockIdx.z / gridDim.z;
  const unsigned steps = chunks * (blockIdx.z + 1) / gridDim.z - begin;
  const unsigned first = image + begin * kChunk, lead = ceil_div(2 * pitch + 2, kChunk);
  char *const dys = pixel_memory(), *const xs = dys + kDyRing * kPixelBytes;
  Stream<T, kDyRing, 0> dy(p, p.dy, blockIdx.y * kDepth, dys, first);
  Stream<T, kXRing, kRepeated> x(p, p.x, blockIdx.x * kDepth, xs, first - pitch - 1);
  const auto fetch = [&](unsigned step) {
    if (step < steps) dy.fetch(p), x.fetch(p);
    commit_copies();
  };

  await_inputs();
#pragma unroll 1
  for (int i = 0; i < lead; ++i) x.fetch(p);
#pragma unroll 1
  for (int i = 0; i < kAhead; ++i) fetch(i);
  float sums[96] = {};
  pin(sums);
  // The exchange tells the compiler that a warp's threads agree.
  unsigned dy_place = 0, x_place = __shfl_sync(~0u, threadIdx.x / kGroup, 0) * pitch;
  for (unsigned step = 0; step < steps; ++step) {
    wait_group<kAhead - 1>();
    publish_copies();
    __syncthreads();
    begin_products();
#pragma unroll
    for (int k = 0; k < kChunk; k += kTerms) {
      sum_pixels<T>(sums, operand(dys, (dy_place + k) * kPixelBytes),
                    operand(xs, x_place * kPixelBytes));
      x_place += x_place + kTerms < kXRing ? kTerms : kTerms - kXRing;
    }
    commit_products();
    dy_place = dy_place + kChunk < kDyRing ? dy_place + kChunk : 0;
    fetch(step + kAhead);
    wait_for_products<1>();
  }
  wait_for_products<0>();
  pin(sums);
  store_taps(p, sums);
}

template <typename T>
void spatial_backward(const SpatialBackwardParams& p, const Context& context) {
  if constexpr (sizeof(T) == 2) {
    const dim3 grid(ceil_div(p.x.channels, kDepth), ceil_div(p.dy.channels, kDepth), p.partials);
    // More than `kRepeated`, since memcheck takes an operand's three sets for separate memory.
    const int bytes = kPatternBytes + (kDyRing + kXRing + 3 * kTerms) * kPixelBytes;
    launch_with_memory(spatial_backward_kernel<T>, grid, kBlock, bytes, context, p);
  } else {
    refusal = kNeeds16Bits;
  }
}

ZOO_KERNEL(spatial_backward, SpatialBackwardParams)

}  // namespace zoo
