// Pillow's resize of uint8 pictures, to the bit, for a window of the result.
//
// The first kernel gives a thread one row or column of a window, and works out its filter. In the
// second a block takes consecutive pixels of one window, and a thread one pixel's three channels.
// Pillow filters along one axis, rounds to 8 bits, and filters along the other. A thread does so
// for just the lines that it needs, so there is one pass over memory and no picture in between.
#include "common.cuh"

namespace zoo {

constexpr int kThreads = 256;
// Pillow's weights are fixed-point numbers with this many bits after the point.
constexpr int kFractionBits = 22;
constexpr int kOne = 1 << kFractionBits;

// One row of `windows`. The arrays hold the vertical axis, then the horizontal one.
struct Window {
  int64_t offset, length[2], pixel_stride, channel_stride;
  int64_t resized[2], origin[2];

  // The table is on the device, where the host can't check it without waiting for the stream.
  __device__ bool lies_within(int64_t bytes) const {
    constexpr int64_t kLimit = 1 << 24;
    for (int axis = 0; axis < 2; ++axis) {
      if (length[axis] < 1 || length[axis] >= kLimit) return false;
      if (resized[axis] < 1 || resized[axis] >= kLimit) return false;
      if (origin[axis] < -kLimit || origin[axis] > kLimit) return false;
    }
    if (offset < 0 || offset >= bytes || channel_stride < 0 || channel_stride > bytes) return false;
    if (pixel_stride < 0 || pixel_stride > 1024) return false;
    return offset + (length[0] * length[1] - 1) * pixel_stride + 2 * channel_stride < bytes;
  }

  // Whether it loses rows, and over twice as many as columns.
  __device__ bool is_tall() const {
    return length[0] - resized[0] > greater<int64_t>(2 * (length[1] - resized[1]), 0);
  }
};

struct ResizeParams {
  const uint8_t* pixels;
  const int64_t* windows;
  // (images, 2 + taps, height + width): each filter's first tap, its count, and its weights
  int* filters;
  uint8_t* out;
  int64_t bytes;
  int64_t images;
  int height;
  int width;
  int taps;
  bool cubic;
  bool antialias;
  bool tall_down_first;
};

// The filter of one row or column. Neighbours' entries are adjacent, so that loads coalesce.
struct Filter {
  int* entries;
  int step;

  // The rows' filters come first, then the columns'.
  __device__ Filter(const ResizeParams& p, int64_t image, int line)
      : entries(p.filters + image * (2 + p.taps) * (p.height + p.width) + line),
        step(p.height + p.width) {}
  __device__ int& first() const { return entries[0]; }
  __device__ int& count() const { return entries[step]; }
  __device__ int& weight(int tap) const { return entries[(2 + tap) * int64_t{step}]; }
};

// The triangle, or Keys's cubic with the slope `a` at 1.
__device__ double response(double x, bool cubic, double a) {
  x = fabs(x);
  if (!cubic) return x < 1 ? 1 - x : 0;
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

__device__ int fixed_point(double weight) {
  return static_cast<int>(weight * kOne + (weight < 0 ? -0.5 : 0.5));
}

// Pillow stretches the filter as a picture shrinks, cuts it at the edges, and normalises the rest.
__device__ void make_antialiased(Filter filter, int position, int length, int resized,
                                 const ResizeParams& p) {
  const double ratio = static_cast<double>(length) / resized;
  const double stretch = greater(ratio, 1.0), sharpness = 1 / stretch;
  const double support = (p.cubic ? 2 : 1) * stretch, centre = (position + 0.5) * ratio;
  const int first = greater(static_cast<int>(centre - support + 0.5), 0);
  const int count = lesser(static_cast<int>(centre + support + 0.5), length) - first;
  if (count > p.taps) return;
  const auto weight = [&](int tap) {
    return response((first + tap - centre + 0.5) * sharpness, p.cubic, -0.5);
  };
  double total = 0;
  for (int tap = 0; tap < count; ++tap) total += weight(tap);
  for (int tap = 0; tap < count; ++tap) filter.weight(tap) = fixed_point(weight(tap) / total);
  filter.first() = first;
  filter.count() = count;
}

// torch and OpenCV keep the filter's width, and repeat the edge's pixels outside.
__device__ void make_plain(Filter filter, int position, int length, int resized,
                           const ResizeParams& p) {
  const float centre = static_cast<float>(length) / resized * (position + 0.5f) - 0.5f;
  const int support = p.cubic ? 2 : 1, begin = static_cast<int>(floorf(centre)) - support + 1;
  const auto inside = [&](int at) { return lesser(greater(at, 0), length - 1); };
  const int first = inside(begin), count = inside(begin + 2 * support - 1) - first + 1;
  if (count > p.taps) return;
  for (int tap = 0; tap < count; ++tap) filter.weight(tap) = 0;
  for (int at = begin; at < begin + 2 * support; ++at) {
    filter.weight(inside(at) - first) += fixed_point(response(at - centre, p.cubic, -0.75));
  }
  filter.first() = first;
  filter.count() = count;
}

__global__ void __launch_bounds__(kThreads) resize_filters_kernel(const ResizeParams p) {
  await_inputs();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t image = index / (p.height + p.width);
  if (image >= p.images) return;
  const int line = index % (p.height + p.width), axis = line >= p.height;
  const Filter filter(p, image, line);
  const Window& window = reinterpret_cast<const Window*>(p.windows)[image];
  filter.first() = filter.count() = 0;
  if (!window.lies_within(p.bytes)) return;
  const int position = window.origin[axis] + line - axis * p.height;
  const int length = window.length[axis], resized = window.resized[axis];
  if (position < 0 || position >= resized) return;
  p.antialias ? make_antialiased(filter, position, length, resized, p)
              : make_plain(filter, position, length, resized, p);
}

__device__ __forceinline__ int clamp_level(int level) { return lesser(greater(level, 0), 255); }

__device__ __forceinline__ int round_level(int sum) {
  return clamp_level((sum + kOne / 2) >> kFractionBits);
}

template <bool kAntialias>
__global__ void __launch_bounds__(kThreads)
    resize_kernel(const ResizeParams p, const int blocks_per_image) {
  await_inputs();
  const int64_t image = blockIdx.x / blocks_per_image;
  const int pixel = blockIdx.x % blocks_per_image * kThreads + threadIdx.x;
  if (pixel >= p.height * p.width) return;
  const Window& window = reinterpret_cast<const Window*>(p.windows)[image];
  const int64_t next_pixel = window.pixel_stride, next_row = window.length[1] * next_pixel;
  const int64_t next_channel = window.channel_stride;
  const Filter down(p, image, pixel / p.width), across(p, image, p.height + pixel % p.width);
  const int64_t corner = window.offset + down.first() * next_row + across.first() * next_pixel;
  const bool down_first = p.tall_down_first && window.is_tall();
  const Filter inner = down_first ? down : across, outer = down_first ? across : down;
  const int64_t inner_step = down_first ? next_row : next_pixel;
  const int64_t outer_step = down_first ? next_pixel : next_row;
  const int inner_count = inner.count(), outer_count = outer.count();

  // Without antialiasing, nothing is rounded before the end.
  std::conditional_t<kAntialias, int, float> sum[3] = {};
  for (int i = 0; i < outer_count; ++i) {
    const uint8_t* source = p.pixels + corner + i * outer_step;
    int line[3] = {};
    for (int j = 0; j < inner_count; ++j, source += inner_step) {
      const int weight = inner.weight(j);
#pragma unroll
      for (int c = 0; c < 3; ++c) line[c] += weight * source[c * next_channel];
    }
    const int weight = outer.weight(i);
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      if constexpr (kAntialias) {
        sum[c] += weight * round_level(line[c]);
      } else {
        sum[c] += static_cast<float>(weight) / kOne * (static_cast<float>(line[c]) / kOne);
      }
    }
  }
  uint8_t* out = p.out + (image * p.height * p.width + pixel) * 3;
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    if constexpr (kAntialias) {
      out[c] = round_level(sum[c]);
    } else {
      out[c] = clamp_level(static_cast<int>(rintf(sum[c])));
    }
  }
}

template <typename>
void resize(const ResizeParams& p, const Context& context) {
  launch(resize_filters_kernel, dim3(ceil_div(p.images * (p.height + p.width), kThreads)),
         dim3(kThreads), context, p);
  const int blocks_per_image = ceil_div(p.height * p.width, kThreads);
  launch(p.antialias ? resize_kernel<true> : resize_kernel<false>,
         dim3(p.images * blocks_per_image), dim3(kThreads), context, p, blocks_per_image);
}

ZOO_KERNEL(resize, ResizeParams)

}  // namespace zoo
