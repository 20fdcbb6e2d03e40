// The layers of G independent MLPs, applied to one block of rows at a time:
//   forward   h[l] = activation(W[l] h[l - 1] + b[l])
//   backward  delta[l - 1] = W[l]^T delta[l] * activation'
//   weights   dW[l] = sum over rows of delta[l] h[l - 1]^T
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/adam.h"
#include "cpu/lookup.h"
#include "cpu/product.h"
#include "math/activation.h"

namespace lv {

// Weight gradients are summed in registers over a chunk of at most this many blocks.
constexpr Index kChunk = 4;

// The panels of one group's work on one block.
template <class T>
struct Item {
  Index group, block;
  Range rows;
  T *input, *deltas, *hidden, *grad_input;
  T* shared;          // the block's own, for all groups
  T* kept = nullptr;  // if set, forward leaves the activations' inputs there, laid out as deltas
};

// Where a chunk's parameter gradients go: to a copy of them all or, if null, to the real ones.
template <class T>
struct Destination {
  T* copy;
  bool add;
};

// Which share of each layer's features a thread computes.
struct Part {
  Index index = 0, count = 1;
  Range of(Index n, Index unit = kTileRows) const { return share(n, index, count, unit); }
};

template <class T>
class Layers {
 public:
  struct Layer {
    Index in, multiplied, out;  // any inputs beyond `multiplied` are looked up
    const T *weight, *bias;
    Activation activation;
    // The first lines in Item::hidden (-1 if not kept) of the first two, and in Item::deltas.
    Index value, for_backward, delta;
    Index offset;  // of its weights, and then its biases, in a copy of the gradients
    T *grad_weight = nullptr, *grad_bias = nullptr;
    AdamUpdate<T> update{};  // if set, it takes dW, which must be one chunk's, as it is made
  };

  Layers(const Network& net, bool differentiable, Lookup lookup = {})
      : groups(net.groups()),
        input_lines(net.inputs(0) - lookup.codes + lookup.lines),
        slope_(T(net.slope)) {
    layers.reserve(net.depth());
    for (int l = 0; l < net.depth(); ++l) {
      Layer layer{net.inputs(l),
                  net.inputs(l) - (l == 0 ? lookup.codes : 0),
                  net.outputs(l),
                  dense(net.weights[l]),
                  dense(net.biases[l]),
                  net.activations[l],
                  -1,
                  -1,
                  delta_lines,
                  parameters};
      const bool last = l + 1 == net.depth();
      if (const Index arrays = saved_arrays(net.activations, l)) {
        layer.value = layer.for_backward = hidden_lines;
        if (differentiable) layer.for_backward += (arrays - 1) * layer.out;
        hidden_lines = layer.for_backward + layer.out, kept_lines += layer.out;
      }
      if (differentiable || last) delta_lines += layer.out;
      products += (layer.multiplied + (l == 0) * kLookupCost * lookup.lines) * layer.out;
      parameters += groups * (layer.in + 1) * layer.out;
      widest = std::max(widest, layer.out);
      layers.push_back(layer);
    }
  }

  int depth() const { return int(layers.size()); }
  // A linear last layer's output is not needed backward, and shares the panel of its gradient.
  T* output(const Item<T>& item, int l) const {
    if (l < 0) return item.input;
    return layers[l].value < 0 ? delta(item, l) : item.hidden + layers[l].value * kBlock;
  }
  T* delta(const Item<T>& item, int l) const { return item.deltas + layers[l].delta * kBlock; }

  void forward(const Item<T>& item, int l, Range lines) const {
    const Layer& layer = layers[l];
    const Index rows = item.rows.size();
    T* out = output(item, l);
    const Product<T> p{weight(item, l),
                       layer.in,
                       1,
                       kBlock,
                       output(item, l - 1),
                       layer.multiplied,
                       out,
                       kBlock,
                       round_up(rows, kLanes<T>),
                       layer.bias ? layer.bias + item.group * layer.out : nullptr,
                       false};
    const auto finish = [&](Range done) {
      for (Index line = layer.multiplied; l == 0 && line < input_lines; ++line) {
        add_columns(p.a, layer.in, item.input + line * kBlock, rows, done, out);
      }
      if (item.kept && layer.value >= 0)
        copy_lines(out, item.kept + layer.delta * kBlock, done, rows);
      apply_activation(item, l, done);
    };
    // The block's rows decide, so that it does not matter how threads share them.
    const bool has_vectors = (item.rows.end - item.block * kBlock) * 4 > kLanes<T>;
    if (has_vectors || layer.multiplied < 32) return multiply_then(p, lines, finish);
    for (Index r = 0; r < rows; ++r) multiply_column(p, lines, r);
    finish(lines);
  }

  // Fills lines of a layer's part of Item::hidden from what `forward` has kept.
  void restore(const Item<T>& item, const T* kept, int l, Range lines) const {
    if (layers[l].value < 0) return;
    copy_lines(kept + layers[l].delta * kBlock, output(item, l), lines, item.rows.size());
    apply_activation(item, l, lines);
  }

  // Lines of the gradient of layer l's input: delta[l - 1], or Item::grad_input for l = 0.
  void backward(const Item<T>& item, int l, Range lines) const {
    const Layer& layer = layers[l];
    const Product<T> p{weight(item, l),
                       1,
                       layer.in,
                       kBlock * layer.in,
                       delta(item, l),
                       layer.out,
                       l > 0 ? delta(item, l - 1) : item.grad_input,
                       kBlock,
                       round_up(item.rows.size(), kLanes<T>),
                       nullptr,
                       false};
    multiply_then(p, lines, [&](Range done) {
      if (l > 0) undo_activation(item, l - 1, done);
    });
  }

  // Turns lines of delta[l] from the gradient of the activation's output into that of its input.
  void undo_activation(const Item<T>& item, int l, Range lines) const {
    with_activation(layers[l].activation, [&](auto activation) {
      const T* for_backward = item.hidden + layers[l].for_backward * kBlock;
      for_panel<T>(
          lines, item.rows.size(), [=, d = delta(item, l), slope = slope_](Index i) LV_LAMBDA {
            store(d + i, activate_backward(activation, load(d + i), load(for_backward + i), slope));
          });
    });
  }

  // Adds a chunk of one group's items, `step` elements of deltas apart, to rows `lines` of dW[l],
  // in the kBlock columns from `column`. The strip at column 0 also does the bias.
  void accumulate(const Item<T>* items, Index count, Index step, int l, Index column, Range lines,
                  Destination<T> to) const {
    const Layer& layer = layers[l];
    const Index rows = items[count - 1].rows.end - items[0].rows.begin, group = items[0].group;
    const auto [grad_weight, grad_bias] = gradients(layer, to.copy);
    if (column >= layer.multiplied) {
      return scatter(items, count, step, {column, least(column + kBlock, layer.in)}, lines,
                     grad_weight, to.add);
    }
    if (layer.grad_weight) {
      alignas(64) T strip[kChunk * kBlock * kBlock];
      const Index width = least(kBlock, layer.multiplied - column);
      for (Index i = 0; i < count; ++i) {
        transpose<true>(output(items[i], l - 1) + column * kBlock, kBlock, width,
                        items[i].rows.size(), strip + i * kBlock * kBlock, kBlock);
      }
      T* grad = grad_weight + group * layer.out * layer.in + column;
      const Product<T> p{delta(items[0], l), kBlock, 1,       step,  strip, rows, grad,
                         layer.in,           width,  nullptr, to.add};
      layer.update ? multiply_and_update(p, layer, column, lines) : multiply(p, lines);
    }
    if (!layer.grad_bias || column > 0) return;
    const T* first = delta(items[0], l);
    const Index whole = rows / kBlock;
    for (Index line = lines.begin; line < lines.end; ++line) {
      const T* at = first + line * kBlock;
      Vec<T> sum{};
      for (Index i = 0; i < whole; ++i, at += step) {
        LV_UNROLL
        for (Index r = 0; r < kBlock; r += kLanes<T>) sum += load(at + r);
      }
      for (Index r = 0, left = rows % kBlock; r < left; r += kLanes<T>) {
        sum += load_first(at + r, int(least<Index>(kLanes<T>, left - r)));
      }
      T& grad = grad_bias[group * layer.out + line];
      grad = sum_lanes(sum) + (to.add ? grad : 0);
    }
  }

  // Adds this thread's share of a copy to the real gradients.
  void add_copy(Team team, T* copy) const {
    const auto add = [&](T* __restrict to, const T* __restrict from, Index n) {
      const Range mine = team.share(to ? n : 0, kBlock);
      for (Index i = mine.begin; i < mine.end; ++i) to[i] += from[i];
    };
    for (const Layer& layer : layers) {
      const auto [weight, bias] = gradients(layer, copy);
      add(layer.grad_weight, weight, groups * layer.out * layer.in);
      add(layer.grad_bias, bias, groups * layer.out);
    }
  }

  const Index groups, input_lines;
  std::vector<Layer> layers;
  Index hidden_lines = 0, kept_lines = 0, delta_lines = 0, widest = 0, parameters = 0;
  Index products = 0;  // multiplications for one row of one group

 private:
  std::pair<T*, T*> gradients(const Layer& layer, T* copy) const {
    if (!copy) return {layer.grad_weight, layer.grad_bias};
    return {copy + layer.offset, copy + layer.offset + groups * layer.out * layer.in};
  }

  static void copy_lines(const T* from, T* to, Range lines, Index rows) {
    for_panel<T>(lines, rows, [=](Index i) LV_LAMBDA { store(to + i, load(from + i)); });
  }

  const T* weight(const Item<T>& item, int l) const {
    return layers[l].weight + item.group * layers[l].out * layers[l].in;
  }

  const T* dense(const Tensor& tensor) {
    const View view(tensor);
    if (!view || (view.dtype == dtype_of<T> && view.contiguous())) return tensor.as<T>();
    T* copy = copies_.emplace_back(new T[tensor.numel()]).get();
    read(view, 0, tensor.numel(), copy);
    return copy;
  }

  // The product in slices of its depth that keep B in cache. then(lines) follows each few finished
  // lines, while they are there too.
  template <class Then>
  static void multiply_then(Product<T> p, Range lines, Then then) {
    constexpr Index kSlice = 2 * kBlock, kLines = 8 * kTileRows;
    for (Index left = p.depth; left > 0; left -= p.depth, p.add = true) {
      p.depth = left < kSlice + kBlock ? left : kSlice;
      for (Index line = lines.begin, end; line < lines.end; line = end) {
        end = lines.end - line < kLines + kTileRows ? lines.end : line + kLines;
        multiply(p, {line, end});
        if (p.depth == left) then(Range{line, end});
      }
      if (p.depth == left) break;
      p.a += kSlice * p.a_step;
      p.b += kSlice * kBlock;
    }
  }

  // `accumulate` for a strip of the first layer's looked-up columns.
  void scatter(const Item<T>* items, Index count, Index step, Range strip, Range lines, T* grads,
               bool add) const {
    const Layer& layer = layers[0];
    Hits<T> hits;
    for (Index i = 0; i < count; ++i) {
      for (Index line = layer.multiplied; line < input_lines; ++line) {
        hits.add(items[i].input + line * kBlock, items[i].rows.size(), strip, i * step);
      }
    }
    for (Index line = lines.begin; line < lines.end; ++line) {
      const Index at = line * layer.in + strip.begin;
      alignas(64) T own[kBlock];
      T* const grad = layer.update ? own : grads + at;
      if (!add) std::fill_n(grad, strip.size(), 0);
      hits.scatter(delta(items[0], 0) + line * kBlock, grad);
      if (layer.update)
        layer.update.apply(const_cast<T*>(layer.weight) + at, grad, at, strip.size());
    }
  }

  static void multiply_and_update(Product<T> p, const Layer& layer, Index column, Range lines) {
    alignas(64) T grad[kTileRows * kBlock];
    T* const weight = const_cast<T*>(layer.weight);
    p.a += lines.begin * p.a_row, p.c = grad, p.c_row = kBlock;
    for (Index line = lines.begin; line < lines.end;
         line += kTileRows, p.a += kTileRows * p.a_row) {
      const Index height = least<Index>(kTileRows, lines.end - line);
      const auto at = [&](Index i) { return (line + i) * layer.in + column; };
      // A core follows only so many cache misses at a time, so each tile asks for its own part.
      for (Index first = 0; first < p.columns; first += kTileColumns<T>) {
        Product<T> tile = p;
        tile.b += first, tile.c += first, tile.columns = least(kTileColumns<T>, p.columns - first);
        for (Index i = 0; i < height; ++i)
          layer.update.prefetch(weight + at(i) + first, at(i) + first, tile.columns);
        multiply(tile, {0, height});
      }
      for (Index i = 0; i < height; ++i)
        layer.update.apply(weight + at(i), grad + i * kBlock, at(i), p.columns);
    }
  }

  void apply_activation(const Item<T>& item, int l, Range lines) const {
    with_activation(layers[l].activation, [&](auto activation) {
      T* for_backward = item.hidden + layers[l].for_backward * kBlock;
      for_panel<T>(lines, item.rows.size(),
                   [=, h = output(item, l), slope = slope_](Index i) LV_LAMBDA {
                     const Activated<Vec<T>> y = activate(activation, load(h + i), slope);
                     if (saves_derivative(activation) && for_backward != h)
                       store(for_backward + i, y.for_backward);
                     store(h + i, y.value);
                   });
    });
  }

  // Calls body with the activation as a compile-time constant, unless it is the identity.
  template <class Body>
  static void with_activation(Activation activation, Body body) {
    using A = Activation;
    if (activation == A::relu) body(std::integral_constant<A, A::relu>{});
    if (activation == A::leaky_relu) body(std::integral_constant<A, A::leaky_relu>{});
    if (activation == A::silu) body(std::integral_constant<A, A::silu>{});
    if (activation == A::tanh) body(std::integral_constant<A, A::tanh>{});
    if (activation == A::sigmoid) body(std::integral_constant<A, A::sigmoid>{});
  }

  const T slope_;
  std::vector<std::unique_ptr<T[]>> copies_;
};

}  // namespace lv
