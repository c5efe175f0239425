// A QRNN layer after its projection: activations, zoneout, the scan, the output gate and dropout,
// on the threads of scan.cuh.
//
// Forward reads the gates once, and writes the output and, for training, the cells. Backward reads
// the gates, the cells and the gradient once, and writes the gates' gradient. Masks are computed.
#include "hashed_mask.cuh"
#include "scan.cuh"

using namespace zoo;

struct QrnnPool {
  StridedIn gates;
  const float* initial;
  const int64_t* lengths;
  const int64_t* seed;
  StridedOut out;
  StridedOut cells;
  float* last;
  // Backward only.
  StridedIn states;
  StridedIn grad;
  const float* grad_last;
  StridedOut grad_gates;
  float* grad_initial;
  // The masks. A threshold of zero drops nothing, and a scale multiplies what is kept.
  int64_t zoneout_threshold;
  int64_t dropout_threshold;
  float zoneout_scale;
  float dropout_scale;
  int gate_count;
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

enum Gate { kZ, kF, kO, kI };

// What both directions do with the gates of N channels.
template <typename T, int N, int kGates>
struct Gates {
  // Three steps leave backward's coefficients room in the registers.
  static constexpr int kWidth = N, kSteps = 3;
  static constexpr bool kHasO = kGates > kO, kHasI = kGates > kI;
  struct Raw {
    Vector<T, N> gate[kGates];
  };
  // `forget` and `admit` are the F and I gates after zoneout. Without an I gate, F does both.
  struct Active {
    float z, f, o, i, forget, admit;
  };

  const QrnnPool& p;
  Track<T, N> gates;
  int64_t sequence, channel, seed;
  int length;
  float dropout[N];

  __device__ Gates(const QrnnPool& p, int64_t sequence, int64_t channel)
      : p(p),
        gates(p.gates, sequence, channel),
        sequence(sequence),
        channel(channel),
        seed(p.seed ? *p.seed : 0),
        length(p.lengths ? greater<int64_t>(0, lesser<int64_t>(p.lengths[sequence], p.steps))
                         : p.steps) {
    const MaskRow mask(seed, sequence);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      dropout[k] = mask.keeps(channel + k, p.dropout_threshold) ? p.dropout_scale : 0.f;
    }
  }

  __device__ static float sigmoid(float x) { return __fdividef(1.f, 1.f + exp_for<T>(-x)); }

  __device__ static float tanh(float x) {
    return std::is_same_v<T, float> ? tanhf(x) : fmaf(2.f, sigmoid(2.f * x), -1.f);
  }

  __device__ Raw load_gates(int t) const {
    Raw raw;
#pragma unroll
    for (int g = 0; g < kGates; ++g) raw.gate[g] = gates.load(t, g * p.width);
    return raw;
  }

  // Past a sequence's length the gates may hold anything, and the step changes nothing.
  __device__ void activate(Raw raw, int t, Active (&active)[N]) const {
    float kept[N];
#pragma unroll
    for (int k = 0; k < N; ++k) kept[k] = t < length ? p.zoneout_scale : 0.f;
    if (t >= length) raw = {};
    if (p.zoneout_threshold) {
      // The first rows are the dropout's.
      const MaskRow mask(seed, (t + 1) * p.batch + sequence);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (!mask.keeps(channel + k, p.zoneout_threshold)) kept[k] = 0.f;
      }
    }
#pragma unroll
    for (int k = 0; k < N; ++k) {
      Active& a = active[k];
      a.z = tanh(raw.gate[kZ][k]);
      a.i = a.f = sigmoid(raw.gate[kF][k]);
      a.o = 1.f;
      if constexpr (kHasO) a.o = sigmoid(raw.gate[kO][k]);
      if constexpr (kHasI) a.i = sigmoid(raw.gate[kI][k]);
      a.forget = a.f * kept[k], a.admit = a.i * kept[k];
    }
  }
};

template <typename T, int N, int kGates>
struct Forward : Gates<T, N, kGates> {
  using Base = Gates<T, N, kGates>;
  using Loaded = typename Base::Raw;
  struct Step {
    float rate[N], input[N], shown[N];
  };

  Track<T, N> out, cells;

  __device__ Forward(const QrnnPool& p, int64_t sequence, int64_t channel)
      : Base(p, sequence, channel),
        out(p.out, sequence, channel),
        cells(p.cells, sequence, channel) {}

  __device__ Loaded load(int t) const { return this->load_gates(t); }

  __device__ Step prepare(const Loaded& in, int t) const {
    typename Base::Active active[N];
    this->activate(in, t, active);
    Step step;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      step.rate[k] = active[k].forget;
      step.input[k] = active[k].admit * active[k].z;
      step.shown[k] = active[k].o * this->dropout[k];
    }
    return step;
  }

  __device__ void store(const Step& step, int t, const float (&)[N], const float (&cell)[N]) const {
    float values[N];
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = t < this->length ? step.shown[k] * cell[k] : 0.f;
    out.store(t, values);
    if (this->p.cells.data) cells.store(t, cell);
  }
};

// The state is the gradient that reaches a cell from later steps. With the step's own added, it
// times `slope` is each gate's gradient. Only O's does not pass through the cell.
template <typename T, int N, int kGates>
struct Backward : Gates<T, N, kGates> {
  using Base = Gates<T, N, kGates>;
  struct Loaded {
    typename Base::Raw gates;
    Vector<T, N> grad, previous;
  };
  struct Step {
    float rate[N], input[N], own[N], slope[kGates][N];
  };

  Track<T, N> grad, grad_gates;
  History<T, N> history;

  __device__ Backward(const QrnnPool& p, int64_t sequence, int64_t channel)
      : Base(p, sequence, channel),
        grad(p.grad, sequence, channel),
        grad_gates(p.grad_gates, sequence, channel),
        history(p, sequence, channel) {}

  __device__ Loaded load(int t) const {
    return {this->load_gates(t), grad.load(t), history.load(t)};
  }

  __device__ Step prepare(const Loaded& in, int t) const {
    typename Base::Active active[N];
    this->activate(in.gates, t, active);
    float previous[N];
    history.before(in.previous, t, previous);
    Step step;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const auto& a = active[k];
      step.rate[k] = a.forget;
      step.own[k] = t < this->length ? in.grad[k] * this->dropout[k] * a.o : 0.f;
      step.input[k] = fmaf(-a.forget, step.own[k], step.own[k]);
      step.slope[kZ][k] = a.admit * fmaf(-a.z, a.z, 1.f);
      step.slope[kF][k] = a.forget * (1.f - a.f) * (Base::kHasI ? -previous[k] : a.z - previous[k]);
      if constexpr (Base::kHasO) {
        step.slope[kO][k] = (1.f - a.o) * advance(previous[k], a.forget, a.admit * a.z);
      }
      if constexpr (Base::kHasI) step.slope[kI][k] = a.admit * (1.f - a.i) * a.z;
    }
    return step;
  }

  __device__ void store(const Step& step, int t, const float (&later)[N],
                        const float (&)[N]) const {
#pragma unroll
    for (int g = 0; g < kGates; ++g) {
      float values[N];
#pragma unroll
      for (int k = 0; k < N; ++k) {
        values[k] = step.slope[g][k] * (g == kO ? step.own[k] : step.own[k] + later[k]);
      }
      grad_gates.store(t, values, g * this->p.width);
    }
  }
};

template <template <typename, int, int> typename Pass, typename T>
void run(const QrnnPool& p, const Sweep& sweep, const Context& context) {
  const bool fits = fits_vectors<T>(p, p.gates, p.out, p.cells, p.states, p.grad, p.grad_gates);
  with_vector<kScanVector>(fits, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    if (p.gate_count == 2) scan<Pass<T, kWidth, 2>>(p, sweep, context);
    if (p.gate_count == 3) scan<Pass<T, kWidth, 3>>(p, sweep, context);
    if (p.gate_count == 4) scan<Pass<T, kWidth, 4>>(p, sweep, context);
  });
}

template <typename T>
void qrnn_pool_forward(const QrnnPool& p, const Context& context) {
  run<Forward, T>(p, {p.initial, p.last, p.reverse}, context);
}

template <typename T>
void qrnn_pool_backward(const QrnnPool& p, const Context& context) {
  run<Backward, T>(p, {p.grad_last, p.grad_initial, !p.reverse}, context);
}

}  // namespace

ZOO_KERNEL(qrnn_pool_forward, QrnnPool)
ZOO_KERNEL(qrnn_pool_backward, QrnnPool)
