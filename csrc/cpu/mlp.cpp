// G independent MLPs on one input: the classifier heads, and with G = 1 an encoder or decoder.
#include <optional>
#include <stdexcept>

#include "cpu/batch_panels.h"
#include "cpu/cpu.h"
#include "cpu/tiles.h"

namespace lv {
namespace {

bool reads(const MlpInput& p, Index group, Index line) {
  return !p.mask || p.mask.as<std::uint8_t>()[group * p.mask.stride[0] + line * p.mask.stride[1]];
}

// Few classes are faster as one-hot codes. Columns are held as T, and so must be exact in a float.
Lookup lookup_for(const MlpInput& p) {
  const Index inputs = p.network.inputs(0);
  const Lookup lookup{inputs - p.x.size[1], Index(p.counts.size())};
  const bool pays = lookup.codes > kLookupCost * lookup.lines;
  return pays && p.x.size[1] > 0 && inputs < 1 << 24 ? lookup : Lookup{};
}

// Fills input panels. One-hot codes exist only there.
template <class T>
class Input {
 public:
  explicit Input(const MlpInput& p)
      : p_(p),
        width_(p.x.size[1]),
        looks_up_(lookup_for(p).lines > 0),
        x_(View(p.x), width_),
        classes_(View(p.classes), p.counts.size()) {}

  bool reads(Index group, Index line) const { return lv::reads(p_, group, line); }

  void read(const Item<T>& item, Part part) const {
    const Range lines = part.of(width_, kLanes<T>);
    x_.read(item.rows, lines, item.input + lines.begin * kBlock);
    for (Index line = lines.begin; p_.mask && line < lines.end; ++line) {
      if (!reads(item.group, line)) std::fill_n(item.input + line * kBlock, kBlock, 0);
    }
    if (part.index + 1 < part.count) return;
    for (Index c = 0, first = width_; c < Index(p_.counts.size()); first += p_.counts[c++]) {
      alignas(64) T index[kBlock];
      classes_.read(item.rows, {c, c + 1}, index);
      if (looks_up_) {
        for (Index r = 0; r < item.rows.size(); ++r) {
          const T label = index[r];
          const bool is_class = label >= 0 && label < T(p_.counts[c]) && label == T(Index(label));
          item.input[(width_ + c) * kBlock + r] = is_class ? T(first) + label : T(NAN);
        }
        continue;
      }
      T* code = item.input + first * kBlock;
      for (Index r = 0; r < item.rows.size(); r += kLanes<T>) {
        const Vec<T> label = load(index + r);
        Vec<T> off = splat<Vec<T>>(T(NAN));  // unless the label is a class
        for (Index k = 0; k < p_.counts[c]; ++k) off = label == T(k) ? Vec<T>{} : off;
        for (Index k = 0; k < p_.counts[c]; ++k) {
          store(code + k * kBlock + r, label == T(k) ? splat<Vec<T>>(1) : off);
        }
      }
    }
  }

 private:
  const MlpInput& p_;
  const Index width_;
  const bool looks_up_;
  const Rows<T> x_, classes_;
};

// Linear heads are one wider layer, whose weights are zero where the mask is.
template <class T>
class Merged {
 public:
  static bool suits(const MlpInput& p) {
    return p.network.depth() == 1 && p.network.weights[0].ndim == 3;
  }

  explicit Merged(const MlpInput& p) : in(p), heads_(p) {
    const Tensor &weight = p.network.weights[0], &bias = p.network.biases[0];
    const Index units = bias.numel(), width = p.x.size[1];
    values_.resize(units * (width + 1));
    T *const weights = values_.data(), *const biases = weights + units * width;
    read(View(weight), 0, units * width, weights), read(View(bias), 0, units, biases);
    apply_mask(weights);
    in.mask = {};
    in.network.weights[0] = {weights, dtype_of<T>, 2, {units, width}, {width, 1}};
    in.network.biases[0] = {biases, dtype_of<T>, 1, {units}, {1}};
  }

  void apply_mask(T* weights) const {
    const Index each = heads_.network.outputs(0), width = heads_.x.size[1];
    for (Index unit = 0; heads_.mask && weights && unit < heads_.network.groups() * each; ++unit) {
      for (Index i = 0; i < width; ++i)
        weights[unit * width + i] *= T(reads(heads_, unit / each, i));
    }
  }

  MlpInput in;

 private:
  const MlpInput& heads_;
  std::vector<T> values_;
};

// `saved` holds either Item::hidden or, if it has no room for that, Item::kept (saved.h).
template <class T>
struct Saved {
  Saved(const Tensor& saved, const Layers<T>& net, Index rows) : blocks(ceil_div(rows, kBlock)) {
    const bool has_room = saved.numel() >= net.groups * blocks * net.hidden_lines * kBlock;
    (has_room ? hidden : kept) = saved.as<T>();
    step = (has_room ? net.hidden_lines : net.kept_lines) * kBlock;
  }
  // Null if `panels` is.
  T* at(T* panels, Index group, Index block) const {
    return panels ? panels + (group * blocks + block) * step : nullptr;
  }

  T *hidden = nullptr, *kept = nullptr;
  Index blocks, step;
};

template <class T>
void forward(const MlpForward& p, int threads) {
  if (Merged<T>::suits(p.in)) return forward<T>({Merged<T>(p.in).in, p.out, p.saved}, threads);
  const Layers<T> net(p.in.network, bool(p.saved), lookup_for(p.in));
  const Schedule<T> schedule(net, p.in.x.size[0], threads, 1);
  const Input<T> input(p.in);
  const int last = net.depth() - 1;
  const Index width = net.layers[last].out, inputs = net.input_lines;
  const Rows<T> out(View(p.out), net.groups * width);
  const Saved<T> saved(p.saved, net, p.in.x.size[0]);
  const Index step = (inputs + net.delta_lines + (saved.hidden ? 0 : net.hidden_lines)) * kBlock;
  T* const scratch = static_cast<T*>(workspace(sizeof(T) * step * schedule.slots()));
  prefer_huge_pages(p.out);
  prefer_huge_pages(p.saved);
  parallel(schedule.threads(), [&](Team team) {
    const Index items = net.groups * schedule.blocks();
    schedule.stages(team, items, last + 2, [&](Index i, Index slot, int stage, Part part) {
      const Index group = i % net.groups, block = i / net.groups;
      T *own = scratch + slot * step, *deltas = own + inputs * kBlock;
      T* hidden =
          saved.hidden ? saved.at(saved.hidden, group, block) : deltas + net.delta_lines * kBlock;
      Item<T> item{group, block, schedule.rows(block), own, deltas, hidden, nullptr, nullptr};
      item.kept = saved.at(saved.kept, group, block);
      if (stage == 0) return input.read(item, part);
      const Range lines = part.of(net.layers[stage - 1].out);
      net.forward(item, stage - 1, lines);
      if (stage <= last) return;
      out.write(item.rows, {group * width + lines.begin, group * width + lines.end},
                net.output(item, last) + lines.begin * kBlock);
    });
  });
}

template <class T>
class BackwardJob : public Input<T> {
 public:
  static constexpr int stages = 1;
  static constexpr Index lines = 0;

  // With `has_input`, the items' input panels are filled already.
  BackwardJob(const MlpBackward& p, const Layers<T>& net, bool has_input = false)
      : Input<T>(p.in),
        saved(p.saved, net, p.in.x.size[0]),
        net_(net),
        needs_input_(net.layers[0].grad_weight && !has_input),
        grad_out_(View(p.grad_out), net.groups * net.layers.back().out),
        grad_x_(View(p.grad_x), p.in.x.size[1]) {}

  const Saved<T> saved;

  void prepare(Range, T*) const {}
  void start(const Item<T>& item, int, Part part) const {
    if (needs_input_) this->read(item, part);
    const int last = net_.depth() - 1;
    for (int l = 0; saved.kept && l <= last; ++l) {
      net_.restore(item, saved.at(saved.kept, item.group, item.block), l,
                   part.of(net_.layers[l].out, kLanes<T>));
    }
    const Index width = net_.layers[last].out, column = item.group * width;
    const Range mine = part.of(width, kLanes<T>);
    grad_out_.read(item.rows, {column + mine.begin, column + mine.end},
                   net_.delta(item, last) + mine.begin * kBlock);
    net_.undo_activation(item, last, mine);
  }
  void finish(const Item<T>& item, Range some) const {
    grad_x_.write(item.rows, some, item.grad_input + some.begin * kBlock);
  }

 private:
  const Layers<T>& net_;
  const bool needs_input_;
  const Rows<T> grad_out_, grad_x_;
};

// An update reads its schedule now.
template <class T>
void set_gradients(Layers<T>& net, const MlpBackward& p, const Adam* update) {
  for (int l = 0; l < net.depth(); ++l) {
    net.layers[l].grad_weight = p.grad_weights[l].as<T>();
    net.layers[l].grad_bias = p.grad_biases[l].as<T>();
    if (update) net.layers[l].update = AdamUpdate<T>(*update, l);
  }
}

template <class T>
void backward(const MlpBackward& p, const Adam* update, int threads) {
  if (Merged<T>::suits(p.in)) {
    const Merged<T> merged(p.in);
    backward<T>({merged.in, p.saved, p.grad_out, p.grad_x, p.grad_weights, p.grad_biases}, nullptr,
                threads);
    return merged.apply_mask(p.grad_weights[0].as<T>());
  }
  Layers<T> net(p.in.network, true, lookup_for(p.in));
  if (!p.saved && net.hidden_lines > 0 && p.in.x.size[0] > 0) {
    throw std::invalid_argument("mlp_backward: saved must be given on the CPU");
  }
  set_gradients(net, p, update);
  prefer_huge_pages(p.grad_x);
  const Schedule<T> schedule(net, p.in.x.size[0], threads, 2);
  BackwardJob<T> job(p, net);
  BackwardPass(net, schedule, job, job.saved.hidden, p.grad_x ? p.in.x.size[1] : 0).run();
}

template <class T>
class PhasedMlp : public PhasedNetwork {
 public:
  explicit PhasedMlp(const MlpForward& p)
      : forward_(p),
        net_(p.in.network, true, lookup_for(p.in)),
        panels_(net_, p.in.x.size[0], p.saved.as<T>(), p.in.x.size[1], 0),
        input_(p.in),
        out_(View(p.out), net_.layers.back().out) {}

  bool take_backward(const Kernel& kernel, const Adam* update) override {
    const auto* const p = std::get_if<MlpBackward>(&kernel);
    if (!p || backward_ || p->saved.data != forward_.saved.data ||
        p->in.x.data != forward_.in.x.data ||
        p->in.network.weights[0].data != forward_.in.network.weights[0].data) {
      return false;
    }
    backward_ = p, update_ = update, job_.emplace(*p, net_, true);
    return true;
  }
  double nanoseconds() const override { return panels_.nanoseconds(); }

  void begin_step() override {
    if (backward_) set_gradients(net_, *backward_, update_);
  }
  void forward(Range rows) override {
    const Item<T> item = panels_.item(0, rows);
    input_.read(item, Part{});
    for (int l = 0; l < net_.depth(); ++l) net_.forward(item, l, {0, net_.layers[l].out});
    out_.write(rows, {0, net_.layers.back().out}, net_.output(item, net_.depth() - 1));
  }
  void backward(Range rows) override { panels_.backward(*job_, rows, bool(backward_->grad_x)); }
  void sum_gradients(Team team) override { panels_.sum_gradients(team); }

 private:
  const MlpForward& forward_;
  const MlpBackward* backward_ = nullptr;
  const Adam* update_ = nullptr;
  Layers<T> net_;
  const BatchPanels<T> panels_;
  const Input<T> input_;
  const Rows<T> out_;
  std::optional<BackwardJob<T>> job_;
};

template <class T>
std::unique_ptr<PhasedNetwork> phased(const MlpForward& p) {
  if (p.in.network.weights[0].ndim > 2 || p.in.mask || !is_read_in_place<T>(p.in.network))
    return nullptr;
  if (Saved<T>(p.saved, Layers<T>(p.in.network, true), p.in.x.size[0]).kept) return nullptr;
  return std::make_unique<PhasedMlp<T>>(p);
}

}  // namespace

std::unique_ptr<PhasedNetwork> phased_network(const MlpForward& p) {
  return (p.in.x.is_double() ? phased<double> : phased<float>)(p);
}

void launch(const MlpForward& p, int threads) {
  (p.in.x.is_double() ? forward<double> : forward<float>)(p, threads);
}

void launch(const MlpBackward& p, int threads) {
  (p.in.x.is_double() ? backward<double> : backward<float>)(p, nullptr, threads);
}

void launch(const MlpBackward& p, const Adam& update, int threads) {
  const Tensor& x = p.in.x;
  const bool one_chunk = x.size[0] > 0 && x.size[0] <= kChunk * kBlock;
  (x.is_double() ? backward<double> : backward<float>)(p, one_chunk ? &update : nullptr, threads);
  if (!one_chunk) launch(update, threads);
}

}  // namespace lv
