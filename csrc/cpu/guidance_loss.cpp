// excitation = mean over rows of sum_t CE(slope * z[t's coordinates] + bias, y[t])
// inhibition = mean over rows of sum_t CE(adversary_t(the rest of z, the other labels), y[t])
//
// Each block goes forward and straight back through an adversary while it is in cache, so no
// activation is ever stored, and autograd's backward only scales what this leaves in `saved`.
#include "math/guidance_loss.h"

#include "cpu/batch_panels.h"
#include "cpu/cpu.h"
#include "cpu/tiles.h"

namespace lv {
namespace {

template <class T>
class Job {
 public:
  using V = Vec<T>;
  struct Shared {
    T *input, *index, *weight, *excited;
  };

  Job(const GuidanceLossForward& p, const Layers<T>& net)
      : stages(net.depth() + 1),
        lines(2 * p.z.size[1] + p.slope.numel() + 2 * net.groups),
        p_(p),
        net_(net),
        layout_(p),
        latent_(p.z.size[1]),
        guided_(p.slope.numel()),
        units_(ceil_div(p.z.size[0], kRowUnit)),
        z_(View(p.z), latent_),
        y_(View(p.y), net.groups),
        weight_(View(p.weight, p.y), net.groups),
        heads_(2 * guided_),
        sums_(units_ * net.groups),
        head_sums_(units_ * 2 * guided_) {
    for (Index count : p.counts) first_.push_back(first_.back() + count - 1);
    read_heads();
  }

  const int stages;
  const Index lines;

  bool reads(Index t, Index line) const { return line < first_[t] || line >= first_[t + 1]; }

  void read_heads() {
    read(View(p_.slope), 0, guided_, heads_.data());
    read(View(p_.bias), 0, guided_, heads_.data() + guided_);
  }

  // Reads some rows of a block, encodes their labels, and does their excitation.
  void prepare(Range rows, T* memory) {
    const Shared shared = panels(memory);
    z_.read(rows, {0, latent_}, shared.input);
    y_.read(rows, {0, net_.groups}, shared.index);
    if (weight_) weight_.read(rows, {0, net_.groups}, shared.weight);
    clear(shared.excited, {guided_, latent_}, rows);
    for_units(rows, [&](Range unit) { excite(unit, panels(memory + unit.begin - rows.begin)); });
  }

  void excite(Range rows, const Shared& shared) {
    const Index unit = rows.begin / kRowUnit;
    for (Index t = 0; t < net_.groups; ++t) {
      const int count = int(p_.counts[t]);
      const T *z = shared.input + first_[t] * kBlock, *slope = heads_.data() + first_[t];
      T *codes = shared.input + (latent_ + first_[t]) * kBlock,
        *grad = shared.excited + first_[t] * kBlock;
      V total{}, zeros{}, minus_ones{};
      for (Index r = 0; r < rows.size(); r += kLanes<T>) {
        const Index at = t * kBlock + r;
        const V label =
            lane_numbers<T>() < T(rows.size() - r) ? load(shared.index + at) : splat<V>(T(NAN));
        zeros = label == T(0) ? splat<V>(1) : zeros;
        minus_ones = label == T(-1) ? splat<V>(1) : minus_ones;
        const V index = class_of(label, count);
        const V weight = (weight_ ? load(shared.weight + at) : splat<V>(1)) / T(p_.z.size[0]);
        store(shared.index + at, index);
        store(shared.weight + at, weight);
        for (int j = 0; j < count - 1; ++j) store(codes + j * kBlock + r, label_code(index, j));
        total += cross_entropy(
            count, index, weight,
            [&](int j)
                LV_LAMBDA { return slope[j] * load(z + j * kBlock + r) + slope[guided_ + j]; },
            [&](int j, V d) LV_LAMBDA { store(grad + j * kBlock + r, d); });
      }
      sums_[unit * net_.groups + t] = {sum_lanes(total), 0, sum_lanes(zeros) > 0,
                                       sum_lanes(minus_ones) > 0};
      for (int j = 0; j < count - 1; ++j) {
        V d_slope{}, d_bias{};
        for_panel<T>({j, j + 1}, rows.size(), [&](Index i) LV_LAMBDA {
          const V d = load(grad + i);
          d_slope += d * load(z + i), d_bias += d;
          store(grad + i, d * slope[j]);
        });
        T* sums = head_sums_.data() + unit * 2 * guided_ + first_[t] + j;
        sums[0] = sum_lanes(d_slope), sums[guided_] = sum_lanes(d_bias);
      }
    }
  }

  // The input, the hidden layers, and then the logits with their loss.
  void start(const Item<T>& item, int stage, Part part) {
    const int l = stage - 1, last = net_.depth() - 1;
    if (l >= 0 && l < last) return net_.forward(item, l, part.of(net_.layers[l].out));
    if (part.index > 0) return;
    const Index t = item.group, own = p_.counts[t] - 1;
    const Shared shared = panels(item.shared);
    if (stage == 0) {
      for_panel<T>({0, latent_ + guided_}, item.rows.size(),
                   [=, to = item.input](Index i)
                       LV_LAMBDA { store(to + i, load(shared.input + i)); });
      for (const Index first : {first_[t], latent_ + first_[t]})
        clear(item.input, {first, first + own}, item.rows);
      return;
    }
    net_.forward(item, last, {0, own});
    T* logits = net_.delta(item, last);
    clear(logits, {own, net_.layers[last].out}, item.rows);
    for_units(item.rows, [&](Range unit) {
      V total{};
      for (Index r = unit.begin - item.rows.begin; r < unit.end - item.rows.begin; r += kLanes<T>) {
        total += cross_entropy(
            int(own + 1), load(shared.index + t * kBlock + r), load(shared.weight + t * kBlock + r),
            [&](int j) LV_LAMBDA { return load(logits + j * kBlock + r); },
            [&](int j, V d) LV_LAMBDA { store(logits + j * kBlock + r, d); });
      }
      sums_[unit.begin / kRowUnit * net_.groups + t].inhibition = sum_lanes(total);
    });
  }

  void finish(const Item<T>& item, Range some) const {
    const Range rows = item.rows;
    const auto emit = [&](const T* panel, Index at) {
      transpose<false>(panel + some.begin * kBlock, kBlock, some.size(), rows.size(),
                       p_.saved.as<T>() + at + rows.begin * latent_ + some.begin, latent_);
    };
    emit(panels(item.shared).excited, layout_.excited);
    emit(item.grad_input, layout_.inhibited);
  }

  // Adds up the units, in order.
  void conclude() const {
    double excitation = 0, inhibition = 0;
    for (Index t = 0; t < net_.groups; ++t) {
      bool zero = false, minus_one = false;
      for (Index unit = 0; unit < units_; ++unit) {
        const Sums& sums = sums_[unit * net_.groups + t];
        excitation += sums.excitation, inhibition += sums.inhibition;
        zero |= sums.zero, minus_one |= sums.minus_one;
      }
      if (zero && minus_one) excitation = inhibition = NAN;
    }
    *p_.excitation.as<T>() = T(excitation);
    *p_.inhibition.as<T>() = T(inhibition);
    *p_.loss.as<T>() = T(p_.excitation_weight * excitation + inhibition);
    for (Index i = 0; p_.saved && i < 2 * guided_; ++i) {
      double sum = 0;
      for (Index unit = 0; unit < units_; ++unit) sum += head_sums_[unit * 2 * guided_ + i];
      p_.saved.as<T>()[layout_.slope + i] = T(sum);
    }
  }

 private:
  struct Sums {
    T excitation, inhibition;
    bool zero, minus_one;  // which of these labels occur
  };

  // Rows are summed a unit at a time, so that it does not matter how threads share a block.
  template <class Body>
  static void for_units(Range rows, Body body) {
    for (Index r = rows.begin; r < rows.end; r += kRowUnit)
      body(Range{r, least(r + kRowUnit, rows.end)});
  }
  static void clear(T* panel, Range lines, Range rows) {
    for_panel<T>(lines, rows.size(), [=](Index i) LV_LAMBDA { store(panel + i, V{}); });
  }

  Shared panels(T* input) const {
    T* index = input + (latent_ + guided_) * kBlock;
    return {input, index, index + net_.groups * kBlock, index + 2 * net_.groups * kBlock};
  }

  const GuidanceLossForward& p_;
  const Layers<T>& net_;
  const GuidanceLayout layout_;
  const Index latent_, guided_, units_;
  const Rows<T> z_, y_, weight_;
  std::vector<Index> first_{0};  // each attribute's first coordinate
  std::vector<T> heads_;         // slopes, then biases
  std::vector<Sums> sums_;
  std::vector<T> head_sums_;
};

// The adversaries, whose gradients go to `saved`.
template <class T>
Layers<T> adversaries_of(const GuidanceLossForward& p) {
  Layers<T> net(p.adversary, true);
  const GuidanceLayout layout(p);
  for (int l = 0; p.saved && l < net.depth(); ++l) {
    net.layers[l].grad_weight = p.saved.as<T>() + layout.weights[l];
    net.layers[l].grad_bias = p.saved.as<T>() + layout.biases[l];
  }
  return net;
}

template <class T>
void forward(const GuidanceLossForward& p, int threads) {
  const Layers<T> net = adversaries_of<T>(p);
  const Schedule<T> schedule(net, p.z.size[0], threads, p.saved ? 3 : 1);
  Job<T> job(p, net);
  BackwardPass<T, Job<T>>(net, schedule, job, nullptr, p.saved ? p.z.size[1] : 0).run();
  job.conclude();
}

// Writes some elements of gradient number `g`.
template <class T>
void scale_gradient(const GuidanceLossBackward& p, std::size_t g, Range elements) {
  const auto upstream = [](const Tensor& grad) { return grad ? *grad.as<T>() : T(0); };
  const GuidanceFactors<T> factors(upstream(p.grad_loss), upstream(p.grad_excitation),
                                   upstream(p.grad_inhibition), T(p.excitation_weight),
                                   T(p.reversal));
  const T *d_excitation = p.saved.as<T>(), *own = d_excitation + p.grads[0].numel();
  for (std::size_t earlier = 0; earlier < g; ++earlier) own += p.grads[earlier].numel();
  Tile<T> grad(View(p.grads[g]));
  const T factor = factors.of(g), excited = factors.excited;
  for (Index start = elements.begin; start < elements.end; start += kTile) {
    const Index n = least(kTile, elements.end - start);
    T* __restrict out = grad.open(start, n);
    for (Index i = 0; i < n; ++i) out[i] = factor * own[start + i];
    for (Index i = 0; i < (g == 0 ? n : 0); ++i) out[i] += excited * d_excitation[start + i];
    grad.flush(start, n);
  }
}

// Writes the gradients from number `first` on.
template <class T>
void backward(const GuidanceLossBackward& p, std::size_t first, int threads) {
  parallel(team_size(threads, 0.15 * p.saved.numel()), [&](Team team) {
    for (std::size_t g = first; g < p.grads.size(); ++g) {
      scale_gradient<T>(p, g, team.share(p.grads[g].numel(), kTile));
    }
  });
}

template <class T>
class PhasedGuidance : public PhasedNetwork {
 public:
  explicit PhasedGuidance(const GuidanceLossForward& p)
      : forward_(p),
        net_(adversaries_of<T>(p)),
        job_(p, net_),
        panels_(net_, p.z.size[0], nullptr, p.z.size[1], job_.lines) {}

  bool take_backward(const Kernel& kernel, const Adam*) override {
    const auto* const p = std::get_if<GuidanceLossBackward>(&kernel);
    if (!p || backward_ || p->saved.data != forward_.saved.data) return false;
    return backward_ = p, true;
  }
  double nanoseconds() const override { return panels_.nanoseconds(); }

  void begin_step() override { job_.read_heads(); }
  void forward(Range rows) override {
    job_.prepare(rows, panels_.item(0, rows).shared);
    panels_.backward(job_, rows, true);
  }
  void backward(Range rows) override {
    const Index latent = backward_->grads[0].numel() / forward_.z.size[0];
    scale_gradient<T>(*backward_, 0, {rows.begin * latent, rows.end * latent});
  }
  void sum_gradients(Team team) override { panels_.sum_gradients(team); }
  void finish_forward() override { job_.conclude(); }
  void finish_backward(int threads) override { lv::backward<T>(*backward_, 1, threads); }

 private:
  const GuidanceLossForward& forward_;
  const GuidanceLossBackward* backward_ = nullptr;
  const Layers<T> net_;
  Job<T> job_;
  const BatchPanels<T> panels_;
};

template <class T>
std::unique_ptr<PhasedNetwork> phased(const GuidanceLossForward& p) {
  if (!p.saved || !is_read_in_place<T>(p.adversary)) return nullptr;
  return std::make_unique<PhasedGuidance<T>>(p);
}

}  // namespace

std::unique_ptr<PhasedNetwork> phased_network(const GuidanceLossForward& p) {
  return (p.z.is_double() ? phased<double> : phased<float>)(p);
}

void launch(const GuidanceLossForward& p, int threads) {
  (p.z.is_double() ? forward<double> : forward<float>)(p, threads);
}

void launch(const GuidanceLossBackward& p, int threads) {
  (p.saved.is_double() ? backward<double> : backward<float>)(p, 0, threads);
}

}  // namespace lv
