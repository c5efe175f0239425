// GroupNorm's small steps, between the passes of image_norm.cu. The norm's input is x + lift, where
// `lift` is the bias of the convolution that gave x.
//
// A warp takes one group of one image. Its lanes share the group's channels and, where those are
// few, the segments too. All sums are in fp64, in a fixed order.
#include "rows.cuh"

namespace zoo {

// After the rows of `Affine`: by how much a channel's own mean exceeds its group's.
constexpr int kExcess = kInverseDeviation + 1;

enum ImageGradient { kOfWeight, kOfBias, kOfLift };

// With no `sums`, the mean is taken for 0 and the deviation for 1.
struct GroupCoefficientsParams {
  const double* sums;  // (segments, 2, images, channels), of x and x².
  const float* weight;
  const float* bias;
  const float* lift;
  float* affine;  // (5, images, channels)
  double eps;
  int images;
  int pixels;
  int segments;
  int channels;
  int width;  // The channels without their padding.
  int groups;
};

// With no `dx_terms`, the coefficients did not depend on x.
struct GroupDxTermsParams {
  const float* sums;  // (segments, 2, images, channels), of g and g·(x − mean).
  const float* affine;
  float* dx_terms;   // (2, images, channels): dx = scale·g + slope·(x − mean) + offset.
  float* gradients;  // (rows of `ImageGradient`, images, channels)
  int images;
  int pixels;
  int segments;
  int channels;
  int width;
  int groups;
};

constexpr int kWarps = kThreads / kWarp;

// Over the lanes that differ only in the bits from `low` up to `high`.
__device__ __forceinline__ double2 sum_lanes(double2 pair, int low, int high) {
  for (int bit = low; bit < high; bit *= 2) {
    pair.x += __shfl_xor_sync(~0u, pair.x, bit), pair.y += __shfl_xor_sync(~0u, pair.y, bit);
  }
  return pair;
}

template <typename Params>
struct Group {
  const Params& p;
  int image, first, size;
  int span = 1;  // The lanes that have channels of their own.

  __device__ __forceinline__ Group(const Params& params) : p(params), size(p.width / p.groups) {
    const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.y;
    image = index / p.groups, first = index % p.groups * size;
    while (span < lesser(size, kWarp)) span *= 2;
  }

  __device__ __forceinline__ int64_t at(int plane, int channel) const {
    return (int64_t{plane} * p.images + image) * p.channels + channel;
  }

  // Calls `body(channel, sums)` in one lane for each channel.
  template <typename Body>
  __device__ __forceinline__ void each_channel(Body body) const {
    for (int start = 0; start < size; start += span) {
      const int own = start + threadIdx.x % span;
      double2 sums = {0, 0};
      if (p.sums && own < size) {
#pragma unroll 4
        for (int segment = threadIdx.x / span; segment < p.segments; segment += kWarp / span) {
          sums.x += p.sums[at(2 * segment, first + own)];
          sums.y += p.sums[at(2 * segment + 1, first + own)];
        }
      }
      sums = sum_lanes(sums, span, kWarp);
      if (threadIdx.x < span && own < size) body(first + own, sums);
    }
  }

  // The mean of `term(channel, sums)` over the group's elements, in the lanes that have channels.
  template <typename Term>
  __device__ __forceinline__ double2 mean(Term term) const {
    double2 total = {0, 0};
    each_channel([&](int channel, double2 sums) {
      const double2 pair = term(channel, sums);
      total.x += pair.x, total.y += pair.y;
    });
    total = sum_lanes(total, 1, span);
    const double share = 1 / (double(size) * p.pixels);
    return {total.x * share, total.y * share};
  }

  __device__ __forceinline__ void clear_padding(float* table, int planes) const {
    const int channel = p.width + threadIdx.x;
    if (first == 0 && channel < p.channels) {
      for (int plane = 0; plane < planes; ++plane) table[at(plane, channel)] = 0.f;
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    group_coefficients_kernel(const __grid_constant__ GroupCoefficientsParams p) {
  const Group group(p);
  await_inputs();
  if (group.image >= p.images) return;
  const auto lift_of = [&](int channel) -> double { return p.lift ? p.lift[channel] : 0.f; };
  double mean = 0, inverse = 1;
  if (p.sums) {
    const double2 moments = group.mean([&](int channel, double2 sums) -> double2 {
      const double lift = lift_of(channel);
      return {sums.x + lift * p.pixels, sums.y + lift * (2 * sums.x + lift * p.pixels)};
    });
    mean = moments.x, inverse = 1 / sqrt(greater(moments.y - mean * mean, 0.0) + p.eps);
  }
  group.each_channel([&](int channel, double2 sums) {
    const float scale = inverse * (p.weight ? p.weight[channel] : 1.f);
    const double centre = mean - lift_of(channel);
    p.affine[group.at(kScale, channel)] = scale;
    p.affine[group.at(kShift, channel)] = (p.bias ? p.bias[channel] : 0.f) - centre * scale;
    p.affine[group.at(kMean, channel)] = centre;
    p.affine[group.at(kInverseDeviation, channel)] = inverse;
    p.affine[group.at(kExcess, channel)] = sums.x / p.pixels - centre;
  });
  group.clear_padding(p.affine, kExcess + 1);
}

__global__ void __launch_bounds__(kThreads)
    group_dx_terms_kernel(const __grid_constant__ GroupDxTermsParams p) {
  const Group group(p);
  await_inputs();
  if (group.image >= p.images) return;
  const double inverse = p.affine[group.at(kInverseDeviation, group.first)];
  const auto scale_of = [&](int channel) -> double { return p.affine[group.at(kScale, channel)]; };
  double slope = 0, offset = 0;
  if (p.dx_terms) {
    const double2 means = group.mean([&](int channel, double2 sums) -> double2 {
      return {scale_of(channel) * sums.x, scale_of(channel) * sums.y};
    });
    offset = -means.x, slope = -means.y * inverse * inverse;
    group.clear_padding(p.dx_terms, 2);
  }
  group.each_channel([&](int channel, double2 sums) {
    const double shared = slope * p.affine[group.at(kExcess, channel)] + offset;
    p.gradients[group.at(kOfWeight, channel)] = sums.y * inverse;
    p.gradients[group.at(kOfBias, channel)] = sums.x;
    p.gradients[group.at(kOfLift, channel)] = scale_of(channel) * sums.x + shared * p.pixels;
    if (p.dx_terms) p.dx_terms[group.at(0, channel)] = slope;
    if (p.dx_terms) p.dx_terms[group.at(1, channel)] = offset;
  });
  group.clear_padding(p.gradients, kOfLift + 1);
}

template <typename Params>
void launch_groups(void (*kernel)(Params), const Params& p, const Context& context) {
  launch(kernel, ceil_div(int64_t{p.images} * p.groups, kWarps), dim3(kWarp, kWarps), context, p);
}

template <typename>
void group_coefficients(const GroupCoefficientsParams& p, const Context& context) {
  launch_groups(group_coefficients_kernel, p, context);
}

template <typename>
void group_dx_terms(const GroupDxTermsParams& p, const Context& context) {
  launch_groups(group_dx_terms_kernel, p, context);
}

ZOO_KERNEL(group_coefficients, GroupCoefficientsParams)
ZOO_KERNEL(group_dx_terms, GroupDxTermsParams)

}  // namespace zoo
