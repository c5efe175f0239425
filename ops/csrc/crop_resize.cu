// Antialiased bilinear crop, resize, flip and normalisation of uint8 pictures.
//
// A block takes consecutive pixels of one output image, and a thread one pixel's three channels.
// One pass: neighbouring threads' windows overlap, so each source byte leaves memory about once.
#include "common.cuh"

namespace zoo {

constexpr int kThreads = 256;

// One row of `crops`.
struct Crop {
  int64_t offset, height, width, pixel_stride, channel_stride;
  int64_t top, left, rows, columns;
  int64_t flips;  // 1 swaps left and right, and 2 top and bottom

  // The table is on the device, where the host can't check it without waiting for the stream.
  __device__ bool lies_within(int64_t bytes) const {
    // No field has a bit from the 24th up, so the products below can't overflow.
    constexpr int64_t kLimit = 1 << 24;
    const uint64_t sizes = height | width | rows | columns;
    if (sizes >= kLimit || height == 0 || width == 0 || rows == 0 || columns == 0) return false;
    if (top < -kLimit || top > kLimit || left < -kLimit || left > kLimit) return false;
    if (offset < 0 || offset >= bytes || channel_stride < 0 || channel_stride > bytes) return false;
    if (pixel_stride < 0 || pixel_stride > 1024) return false;
    return offset + (height * width - 1) * pixel_stride + 2 * channel_stride < bytes;
  }
};

// The triangle filter of one output position along one axis, in the box's coordinates.
struct Window {
  float centre, sharpness, total;
  int begin, end;

  // The box starts at `origin` of a picture of `extent`. Taps outside the picture are black: they
  // count in the total weight, and are then left out of [begin, end).
  __device__ Window(int position, int size, int length, int origin, int extent) {
    const float ratio = static_cast<float>(length) / size;
    const float support = greater(ratio, 1.f);
    centre = ratio * (position + 0.5f);
    sharpness = 1.f / support;
    begin = greater(static_cast<int>(centre - support + 0.5f), 0);
    end = lesser(static_cast<int>(centre + support + 0.5f), length);
    total = 0.f;
    for (int tap = begin; tap < end; ++tap) total += weight(tap);
    begin = greater(begin, -origin);
    end = lesser(end, extent - origin);
  }

  __device__ float weight(int tap) const {
    return greater(1.f - fabsf((tap + 0.5f - centre) * sharpness), 0.f);
  }
};

struct CropResizeParams {
  const uint8_t* pixels;
  const int64_t* crops;
  const float* scale;
  const float* bias;
  void* out;
  int64_t bytes;
  int64_t images;
  int height;
  int width;
  bool bgr;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    crop_resize_kernel(const CropResizeParams p, const int blocks_per_image) {
  await_inputs();
  const int64_t image = blockIdx.x / blocks_per_image;
  const int pixel = blockIdx.x % blocks_per_image * kThreads + threadIdx.x;
  if (pixel >= p.height * p.width) return;
  T* out = static_cast<T*>(p.out) + (image * p.height * p.width + pixel) * 3;
  const Crop crop = reinterpret_cast<const Crop*>(p.crops)[image];
  if (!crop.lies_within(p.bytes)) {
    out[0] = out[1] = out[2] = static_cast<T>(bit_cast<float>(0x7fc00000));
    return;
  }

  const int x = crop.flips & 1 ? p.width - 1 - pixel % p.width : pixel % p.width;
  const int y = crop.flips & 2 ? p.height - 1 - pixel / p.width : pixel / p.width;
  const Window down(y, p.height, crop.rows, crop.top, crop.height);
  const Window across(x, p.width, crop.columns, crop.left, crop.width);
  const int64_t next_channel = p.bgr ? -crop.channel_stride : crop.channel_stride;
  const uint8_t* picture = p.pixels + crop.offset + (p.bgr ? 2 * crop.channel_stride : 0);
  float sum[3] = {};
  for (int i = down.begin; i < down.end; ++i) {
    int64_t at = ((crop.top + i) * crop.width + crop.left + across.begin) * crop.pixel_stride;
    const float row_weight = down.weight(i);
    for (int j = across.begin; j < across.end; ++j, at += crop.pixel_stride) {
      const float weight = row_weight * across.weight(j);
#pragma unroll
      for (int c = 0; c < 3; ++c) sum[c] += weight * picture[at + c * next_channel];
    }
  }
  const float inverse_total = 1.f / (down.total * across.total);
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    out[c] = static_cast<T>(sum[c] * inverse_total * p.scale[c] + p.bias[c]);
  }
}

template <typename T>
void crop_resize(const CropResizeParams& p, const Context& context) {
  const int blocks_per_image = ceil_div(p.height * p.width, kThreads);
  launch(crop_resize_kernel<T>, dim3(p.images * blocks_per_image), dim3(kThreads), context, p,
         blocks_per_image);
}

ZOO_KERNEL(crop_resize, CropResizeParams)

}  // namespace zoo
