// The backward pass of norm_forward.cu, with the same mapping of threads to data.
//
// With batch statistics it runs twice: once for the sums of g and g·(x − mean), where g is dy
// behind the activation, and once for dx. With fixed statistics one pass gives dx, and the sums if
// wanted.
#include "norm_act.cuh"

namespace zoo {

struct BackwardParams {
  RowsIn dy[kParts];
  RowsIn x[kParts];  // Left out, or empty, where the results don't depend on it.
  RowsOut dx[kParts];
  RowsOut addend_gradient;
  const uint8_t* mask;
  const float* affine;
  const float* addend_affine;
  const float* dx_terms;
  const float* keep;
  double* sums;
  int64_t rows;
  int pixels;
  AnyActivation activations[kParts];  // To differentiate from x, where there is no mask.
  int channels;
  int partials;
  bool x_is_output;  // x is the ReLU's output, and stands in for the mask.
  bool accumulates;  // dx is added to what is there.
  bool unscaled;     // dx is g, for a producer that applies `dx_terms` itself.
  int planes;
  int groups;
  int widths[kParts];
  int splits[kParts];
};

template <typename T, Form F, bool Writes>
constexpr int kBackwardUnroll = kRowUnroll<T> / (F == Form::kGeneral && Writes ? 2 : 1);

template <typename T, Form F, bool Sums, bool Writes, bool Sloped>
__global__ void __launch_bounds__(kThreads, 2) backward_kernel(const BackwardParams p) {
  constexpr int kUnroll = kBackwardUnroll<T, F, Writes>;
  constexpr bool kGeneral = F == Form::kGeneral, kReadsX = Sums || Sloped || kGeneral;
  const int channel = first_channel();
  const auto dy = column<T>(p.dy, channel), x = column<T>(p.x, channel);
  const auto dx = column<T>(p.dx, channel), second = column<T>(p.addend_gradient, channel);
  const uint8_t* mask = p.mask && channel < p.channels ? p.mask + channel / kLanes : nullptr;
  const PermutationOf<T, F> permutation(p.widths, p.splits, p.groups);
  const unsigned rows = p.rows, height = blockDim.y * kUnroll;
  const unsigned top = (Sloped ? blockIdx.y : (rows - 1) / height - blockIdx.y) * height;
  prefetch_step<kUnroll, kReadsX>(dy, x, top + threadIdx.y, rows);
  await_inputs();
  const Coefficient<F> scales(Writes || kGeneral ? p.affine : nullptr, kScale, p.channels, p.planes,
                              1.f);
  const Coefficient<F> second_scales(Sums || Sloped ? nullptr : p.addend_affine, kScale, p.channels,
                                     p.planes, 1.f);
  const auto mean = Coefficient<F>(Sums ? p.affine : nullptr, kMean, p.channels, 0).values;
  const auto slope = Coefficient<F>(Sloped ? p.dx_terms : nullptr, kSlope, p.channels, 0).values;
  const auto offset = Coefficient<F>(Sloped ? p.dx_terms : nullptr, kOffset, p.channels, 0).values;
  const auto shift = Coefficient<F>(kGeneral ? p.affine : nullptr, kShift, p.channels, 0).values;
  const int kind = kGeneral ? activation_of(p.activations, p.x) : kNoActivation;
  float sums[kLanes] = {}, products[kLanes] = {};

  walk_rows<kUnroll, !Sloped>(rows, [&](unsigned first) {
    Vector<T> gradients[kUnroll], values[kUnroll] = {}, earlier[kUnroll];
    unsigned masks[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      gradients[u] = dy.load_or_zero(row, rows);
      if (kReadsX) values[u] = x.load_or_zero(row, rows);
      if (kGeneral && Writes) earlier[u] = dx.load_or_zero(row, p.accumulates ? rows : 0);
      masks[u] = mask && row < rows ? mask[uint64_t{row} * (p.channels / kLanes)] : 0xff;
    }
    if (F == Form::kPermuted) {
      const unsigned next = Sloped ? first + gridDim.y * height : first - gridDim.y * height;
      prefetch_step<kUnroll, kReadsX>(dy, x, next, rows);
    }
    if constexpr (F == Form::kPermuted) permutation.to_inputs(gradients);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      if (row >= rows) break;
      const auto scale = scales.at(row, p.planes), scale2 = second_scales.at(row, p.planes);
      float results[kLanes], second_results[kLanes];
      const float keep = keep_of<F>(p, row);
      with_activation<kGeneral>(kind, [&](auto activate) {
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          bool open = masks[u] >> k & 1;
          if (Sums && Writes && p.x_is_output) open = !(values[u][k] <= 0.f);
          float g = open ? gradients[u][k] : 0.f;
          second_results[k] = g * scale2[k];
          if (kGeneral) g = activate.gradient(g * keep, fmaf(values[u][k], scale[k], shift[k]));
          if (Sums) sums[k] += g, products[k] = fmaf(g, values[u][k] - mean[k], products[k]);
          results[k] = Sums && p.unscaled ? g : g * scale[k];
          if (Sloped) results[k] += fmaf(values[u][k], slope[k], offset[k]);
          if (kGeneral && Writes) results[k] += earlier[u][k];
        }
      });
      if (Writes && dx.data) dx.store(row, Vector<T>::round(results));
      if (Writes && second.data) second.store(row, Vector<T>::round(second_results));
    }
  });
  if constexpr (Sums) {
    store_sums<kLanes>(
        p.sums, p.channels, [&](int k) { return sums[k]; }, [&](int k) { return products[k]; });
  }
}

template <typename T, Form F>
auto choose_kernel(const BackwardParams& p) {
  if (p.dx_terms) return backward_kernel<T, F, false, true, true>;
  if (!p.sums) return backward_kernel<T, F, false, true, false>;
  if (total_channels(p.dx)) return backward_kernel<T, F, true, true, false>;
  return backward_kernel<T, F, true, false, false>;
}

template <typename T>
void norm_backward(const BackwardParams& p, const Context& context) {
  const int channels = greater(p.channels, total_channels(p.dy));
  Tiling tiling = p.sums ? tile(channels, kReductionColumns, p.partials)
                         : tile_rows(channels, p.rows, kRowUnroll<T>, context);
  auto kernel = choose_kernel<T, Form::kRows>(p);
  bool general = p.keep || p.accumulates;
  for (const int kind : p.activations) general |= kind != kNoActivation;
  if (general) kernel = choose_kernel<T, Form::kGeneral>(p);
  if (p.planes) kernel = backward_kernel<T, Form::kPlanes, false, true, false>;
  if (p.groups) {
    kernel = choose_kernel<T, Form::kPermuted>(p);
    tiling = tile(channels, kThreads, p.sums ? p.partials : 2 * context.multiprocessors);
  }
  launch(kernel, tiling.grid, tiling.block, context, p);
}

ZOO_KERNEL(norm_backward, BackwardParams)

}  // namespace zoo
