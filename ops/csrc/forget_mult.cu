// h[t] = f[t] * x[t] + (1 - f[t]) * h[t - 1], on the threads of scan.cuh.
//
// Forward makes three passes over memory and backward six. Each makes two more where time is cut
// into segments.
#include "scan.cuh"

using namespace zoo;

struct ForgetMult {
  StridedIn f;
  StridedIn x;
  const float* initial;
  StridedOut out;
  // Backward only.
  StridedIn states;
  StridedIn grad;
  StridedOut grad_f;
  StridedOut grad_x;
  float* grad_initial;
  // The scan's shape.
  float* summaries;
  int64_t batch;
  int64_t width;
  int steps;
  int lanes;
  int rows;
  int segments;
  bool reverse;
};

namespace {

template <typename T, int N>
struct Forward {
  static constexpr int kWidth = N, kSteps = 4;
  struct Loaded {
    Vector<T, N> f, x;
  };
  struct Step {
    float rate[N], input[N];
  };

  Track<T, N> f, x, out;

  __device__ Forward(const ForgetMult& p, int64_t sequence, int64_t channel)
      : f(p.f, sequence, channel), x(p.x, sequence, channel), out(p.out, sequence, channel) {}

  __device__ Loaded load(int t) const { return {f.load(t), x.load(t)}; }

  __device__ Step prepare(const Loaded& in, int) const {
    Step step;
#pragma unroll
    for (int k = 0; k < N; ++k) step.rate[k] = in.f[k], step.input[k] = in.f[k] * in.x[k];
    return step;
  }

  __device__ void store(const Step&, int t, const float (&)[N], const float (&h)[N]) const {
    out.store(t, h);
  }
};

// The state is the gradient that reaches h[t] from later steps. Step t adds its own, and passes
// 1 - f[t] of the sum on.
template <typename T, int N>
struct Backward {
  static constexpr int kWidth = N, kSteps = 4;
  struct Loaded {
    Vector<T, N> f, grad, x, previous;
  };
  struct Step {
    float rate[N], input[N], grad[N], change[N];
  };

  Track<T, N> f, x, grad, grad_f, grad_x;
  History<T, N> history;

  __device__ Backward(const ForgetMult& p, int64_t sequence, int64_t channel)
      : f(p.f, sequence, channel),
        x(p.x, sequence, channel),
        grad(p.grad, sequence, channel),
        grad_f(p.grad_f, sequence, channel),
        grad_x(p.grad_x, sequence, channel),
        history(p, sequence, channel) {}

  __device__ Loaded load(int t) const {
    return {f.load(t), grad.load(t), x.load(t), history.load(t)};
  }

  __device__ Step prepare(const Loaded& in, int t) const {
    Step step;
    float previous[N];
    history.before(in.previous, t, previous);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      step.rate[k] = in.f[k];
      step.grad[k] = in.grad[k];
      step.input[k] = fmaf(-in.f[k], in.grad[k], in.grad[k]);
      step.change[k] = in.x[k] - previous[k];
    }
    return step;
  }

  __device__ void store(const Step& step, int t, const float (&later)[N],
                        const float (&)[N]) const {
    float to_f[N], to_x[N];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const float total = later[k] + step.grad[k];
      to_f[k] = total * step.change[k], to_x[k] = total * step.rate[k];
    }
    grad_f.store(t, to_f);
    grad_x.store(t, to_x);
  }
};

template <template <typename, int> typename Pass, typename T, typename... Tensors>
void run(ForgetMult p, const Sweep& sweep, const Context& context, const Tensors&... tensors) {
  // Sequences that lie end to end are one wide sequence, which vectors fit more often.
  if (((tensors.stride[1] == p.width) && ...)) p.width *= p.batch, p.batch = 1;
  with_vector<kScanVector>(fits_vectors<T>(p, tensors...), [&](auto width) {
    scan<Pass<T, decltype(width)::value>>(p, sweep, context);
  });
}

template <typename T>
void forget_mult_forward(const ForgetMult& p, const Context& context) {
  run<Forward, T>(p, {p.initial, nullptr, p.reverse}, context, p.f, p.x, p.out);
}

template <typename T>
void forget_mult_backward(const ForgetMult& p, const Context& context) {
  run<Backward, T>(p, {nullptr, p.grad_initial, !p.reverse}, context, p.f, p.x, p.states, p.grad,
                   p.grad_f, p.grad_x);
}

}  // namespace

ZOO_KERNEL(forget_mult_forward, ForgetMult)
ZOO_KERNEL(forget_mult_backward, ForgetMult)
