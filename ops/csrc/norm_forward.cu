// y = act(scale·x + shift + addend) and its relatives, in one pass over each tensor.
//
// Inputs and outputs are each up to four tensors side by side, so a concatenation, a shuffle or a
// split costs no pass of its own. A thread writes one byte of the mask for its 8 channels.
#include "norm_act.cuh"

namespace zoo {

struct ForwardParams {
  RowsIn x[kParts];
  RowsOut y[kParts];
  RowsIn addend;
  const float* affine;
  const float* addend_affine;
  const float* keep;  // Stochastic depth: each image's factor on the term that is not the addend.
  uint8_t* mask;
  int64_t rows;
  int pixels;                         // Of one image.
  AnyActivation activations[kParts];  // One for each input.
  bool activate_first;                // act(scale·x + shift) + addend
  int planes;                         // The channel count, for the planar form.
  int groups;                         // Of the shuffle, for the permuted form.
  int widths[kParts];
  int splits[kParts];
};

template <typename T, Form F, bool Adds>
__global__ void __launch_bounds__(kThreads, 2) forward_kernel(const ForwardParams p) {
  constexpr int kUnroll = kRowUnroll<T>;
  const int channel = first_channel(), channels = total_channels(p.x);
  const auto x = column<T>(p.x, channel), addend = column<T>(p.addend, channel);
  const auto y = column<T>(p.y, channel);
  const PermutationOf<T, F> permutation(p.widths, p.splits, p.groups);
  const unsigned rows = p.rows, height = blockDim.y * kUnroll;
  prefetch_step<kUnroll, Adds>(x, addend, blockIdx.y * height + threadIdx.y, rows);
  await_inputs();
  const Coefficient<F> scales(p.affine, kScale, channels, p.planes);
  const Coefficient<F> shifts(p.affine, kShift, channels, p.planes);
  const float* second = Adds ? p.addend_affine : nullptr;
  const Coefficient<F> addend_scales(second, kScale, channels, p.planes, 1.f);
  const Coefficient<F> addend_shifts(second, kShift, channels, p.planes);

  const int kind = activation_of(p.activations, p.x);
  walk_rows<kUnroll>(rows, [&](unsigned first) {
    Vector<T> values[kUnroll], addends[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      values[u] = x.load_or_zero(first + u * blockDim.y, rows);
      if (Adds) addends[u] = addend.load_or_zero(first + u * blockDim.y, rows);
    }
    if (F == Form::kPermuted) {
      prefetch_step<kUnroll, Adds>(x, addend, first + gridDim.y * height, rows);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      const auto scale = scales.at(row, p.planes), shift = shifts.at(row, p.planes);
      const auto scale2 = addend_scales.at(row, p.planes), shift2 = addend_shifts.at(row, p.planes);
      float results[kLanes];
      unsigned mask = 0;
      const float keep = keep_of<F>(p, row);
      with_activation<F == Form::kGeneral>(kind, [&](auto activate) {
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          float value = fmaf(values[u][k], scale[k], shift[k]);
          const float extra = Adds ? fmaf(addends[u][k], scale2[k], shift2[k]) : 0.f;
          if (Adds && !p.activate_first) value = fmaf(value, keep, extra);
          if (Activate(kind).open(value)) mask |= 1 << k;
          value = activate(value);
          results[k] = Adds && p.activate_first ? fmaf(value, keep, extra) : value;
        }
      });
      values[u] = Vector<T>::round(results);
      if (p.mask && x.data && row < rows)
        p.mask[uint64_t{row} * (channels / kLanes) + channel / kLanes] = mask;
    }
    if constexpr (F == Form::kPermuted) permutation.to_outputs(values);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      if (y.data && row < rows) y.store(row, values[u]);
    }
  });
}

template <typename T>
void norm_forward(const ForwardParams& p, const Context& context) {
  const int channels = greater(total_channels(p.x), total_channels(p.y));
  Tiling tiling = tile_rows(channels, p.rows, kRowUnroll<T>, context, p.groups ? kThreads : 64);
  auto kernel = forward_kernel<T, Form::kPermuted, false>;
  if (p.groups) {
    // Its set-up is long, so each block takes many rows.
    tiling.grid.y = lesser<int>(tiling.grid.y, 2 * context.multiprocessors);
  } else {
    bool general = p.keep;
    for (const int kind : p.activations) general |= !is_masked(kind);
    with_flag(p.addend.data, [&](auto adds) {
      constexpr bool kAdds = decltype(adds)::value;
      kernel = p.planes ? forward_kernel<T, Form::kPlanes, kAdds>
                        : forward_kernel<T, Form::kRows, kAdds>;
      if (general) kernel = forward_kernel<T, Form::kGeneral, kAdds>;
    });
  }
  launch(kernel, tiling.grid, tiling.block, context, p);
}

ZOO_KERNEL(norm_forward, ForwardParams)

}  // namespace zoo
