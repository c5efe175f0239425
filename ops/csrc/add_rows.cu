// y = x + addends, in one pass over each tensor. rows.cuh maps the threads.
//
// x and y are each up to four tensors side by side, so with no addend it copies the parts of a
// concatenation. Any of the tensors may be some channels of a wider one.
#include "rows.cuh"

namespace zoo {

struct AddRowsParams {
  RowsIn x[kParts];
  RowsIn addends[kParts];  // Each is as wide as all of x.
  RowsOut y[kParts];
  int64_t rows;
};

template <typename T, bool Adds>
constexpr int kRowsAtOnce = (Adds ? 4 : 8) / sizeof(T);

template <typename T, bool Adds>
__global__ void __launch_bounds__(kThreads, 3) add_rows_kernel(const AddRowsParams p) {
  constexpr int kUnroll = kRowsAtOnce<T, Adds>;
  const auto x = column<T>(p.x, first_channel());
  const auto y = column<T>(p.y, first_channel());
  const unsigned rows = p.rows;
  await_inputs();
  if (!y.data) return;
  walk_rows<kUnroll>(rows, [&](unsigned first) {
    Vector<T> values[kUnroll], addends[kUnroll][kParts];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const unsigned row = first + u * blockDim.y;
      values[u] = x.load_or_zero(row, rows);
#pragma unroll
      for (int i = 0; Adds && i < kParts; ++i) {
        addends[u][i] = column<T>(p.addends[i], first_channel()).load_or_zero(row, rows);
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if constexpr (Adds) {
        float sums[kLanes];
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          sums[k] = values[u][k];
#pragma unroll
          for (int i = 0; i < kParts; ++i) sums[k] += addends[u][i][k];
        }
        values[u] = Vector<T>::round(sums);
      }
      if (first + u * blockDim.y < rows) y.store(first + u * blockDim.y, values[u]);
    }
  });
}

template <typename T>
void add_rows(const AddRowsParams& p, const Context& context) {
  with_flag(p.addends[0].data, [&](auto adds) {
    constexpr bool kAdds = decltype(adds)::value;
    const Tiling tiling = tile_rows(total_channels(p.y), p.rows, kRowsAtOnce<T, kAdds>, context);
    launch(add_rows_kernel<T, kAdds>, tiling.grid, tiling.block, context, p);
  });
}

ZOO_KERNEL(add_rows, AddRowsParams)

}  // namespace zoo
