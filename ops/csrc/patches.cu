// Cuts a padded image into patches, each of which becomes one pixel of many channels.
//
// A thread writes 8 channels of one patch. It is one pass: the L1 cache serves the overlaps.
#include "patches.cuh"
#include "window.cuh"

namespace zoo {

struct PatchesParams {
  StridedIn x;
  RowsOut y;
  int64_t images;
  int input_size[kParts];
  int output_size[kParts];
  int patch[kParts];
  int stride[kParts];
  int padding[kParts];
  int channels;
};

template <typename T, typename In>
__global__ void __launch_bounds__(kThreads, 3) patches_kernel(const PatchesParams p) {
  const auto y = column<T>(p.y, first_channel());
  Depth sources[kLanes];
  int64_t offsets[kLanes];
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    sources[k] = Depth(first_channel() + k, p.channels, p.patch[1]);
    offsets[k] = index_of(p.x, 0, sources[k].channel, sources[k].y, sources[k].x);
    if (sources[k].y >= p.patch[0]) sources[k].y = INT32_MIN / 2;  // Padding, outside any image.
  }
  await_inputs();
  if (!y.data) return;
  walk_pixels(p.images, p.output_size, [&](unsigned row, Pixel at) {
    const int top = at.y * p.stride[0] - p.padding[0], left = at.x * p.stride[1] - p.padding[1];
    const In* x = static_cast<const In*>(p.x.data) + index_of(p.x, at.image, 0, top, left);
    float values[kLanes];
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const bool inside = unsigned(top + sources[k].y) < p.input_size[0] &&
                          unsigned(left + sources[k].x) < p.input_size[1];
      values[k] = inside ? float(x[offsets[k]]) : 0.f;
    }
    y.store(row, Vector<T>::round(values));
  });
}

template <typename T>
void cut_patches(const PatchesParams& p, const Context& context) {
  const Tiling tiling = tile_pixels(p.y.channels, p.images, p.output_size, context);
  const auto kernel =
      p.x.dtype == DType::kFloat32 ? patches_kernel<T, float> : patches_kernel<T, T>;
  launch(kernel, tiling.grid, tiling.block, context, p);
}

ZOO_KERNEL(cut_patches, PatchesParams)

}  // namespace zoo
