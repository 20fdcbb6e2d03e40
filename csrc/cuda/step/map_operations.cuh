// What each of a map's instructions computes.
#pragma once

#include "cuda/step/run.cuh"
#include "math/activation.h"
#include "math/labels.h"
#include "math/philox.h"
#include "math/pointwise.h"
#include "math/reconstruction_loss.h"
#include "math/reparameterize_kl.h"
#include "math/soft_floor.h"
#include "math/standardize.h"

namespace lv::step {

template <class T>
struct Results {
  T first, second, third;
};

template <class T>
LV_DEVICE T noise(T low, T high, unsigned index) {
  const T words[2] = {low, high};
  std::uint64_t seed;
  memcpy(&seed, words, sizeof seed);
  std::uint32_t x[4] = {index / 4, 0, 0, 0};
  philox(x, seed);
  T first, second;
  box_muller(T(radius_uniform(index & 2 ? x[2] : x[0])), T(angle_uniform(index & 2 ? x[3] : x[1])),
             first, second);
  return index & 1 ? second : first;
}

template <Likelihood likelihood, class T>
LV_DEVICE Results<T> nll_results(T output, T target, T spread) {
  const Nll<T> x = nll<likelihood>(output, target, spread);
  return {x.value, x.d_output, x.d_spread};
}

// The long formulas are called, so that the kernel holds each once.
template <class T>
LV_OUT_OF_LINE Results<T> long_operation(Operation operation, int option, T a, T b, T c,
                                         int index) {
  switch (operation) {
    case Operation::noise:
      return {noise(a, b, index), 0, 0};
    case Operation::kl:
    case Operation::kl_gradient: {
      const GaussianKl<T> q = option ? gaussian_kl<true>(a, b, c) : gaussian_kl<false>(a, b, c);
      if (operation == Operation::kl) return {q.sigma, q.kl, 0};
      return {q.d_mu, q.d_logvar, q.d_prior_logvar};
    }
    case Operation::class_of:
      return {class_of(a, int(b)), 0, 0};
    case Operation::label_code:
      return {label_code(a, int(b)), 0, 0};
    case Operation::standardize: {
      const Squeezed<T> y = squeeze(a / b, c);
      return {y.value, log(b) + y.tail, 0};
    }
    case Operation::soft_floor: {
      const Floored<T> y = soft_floor(a, b);
      return {y.value, y.slope, 0};
    }
    case Operation::activate: {
      const Sloped<T> y = activate_with_slope(Activation(option), a, b);
      return {y.value, y.slope, 0};
    }
    default:
      Results<T> results{};
      with_likelihood(Likelihood(option), [&](auto likelihood) {
        results = nll_results<decltype(likelihood)::value>(a, b, c);
      });
      return results;
  }
}

// A thread's slots, each of kWidth adjacent elements.
template <class T, int kWidth>
class Slots {
 public:
  using Slot = Run<T, kWidth>;
  static constexpr int kPitch = kThreads * sizeof(Slot);

  LV_DEVICE explicit Slots(int thread) : first_(scratch<char>() + thread * sizeof(Slot)) {}
  LV_DEVICE Slot& operator[](int offset) const { return *reinterpret_cast<Slot*>(first_ + offset); }

 private:
  char* const first_;
};

// For the elements from (row, column) of a domain of `columns` columns. Only `live` are inside it.
template <class T, int kWidth>
LV_DEVICE void run_instruction(const Instruction instruction, const Slots<T, kWidth>& slots,
                               int row, int column, int columns, int live) {
  using Slot = typename Slots<T, kWidth>::Slot;
  const Slot a = slots[instruction.in[0]], b = slots[instruction.in[1]],
             c = slots[instruction.in[2]];
  const auto one_result = [&](auto f) {
    Slot out;
    unrolled<kWidth>([&](int i) { out.at[i] = f(i); });
    slots[instruction.out[0]] = out;
  };
  const auto results = [&](auto f) {
    Slot out[3];
    unrolled<kWidth>([&](int i) {
      const Results<T> x = f(i);
      out[0].at[i] = x.first, out[1].at[i] = x.second, out[2].at[i] = x.third;
    });
    unrolled<3>([&](int r) { slots[instruction.out[r]] = out[r]; });
  };
  const Operation operation = instruction.operation;
  const int option = instruction.option;
  // Large float32 maps are mostly a few formulas, which gain from interleaving the elements.
  constexpr bool kInline = kWidth > 1 && sizeof(T) == 4;
  if (operation == Operation::multiply_add) {
    one_result([&](int i) { return a.at[i] + b.at[i] * c.at[i]; });
  } else if (operation == Operation::function) {
    with_function<T>(Function(option), [&](auto f) {
      one_result([&](int i) { return f(a.at[i], b.at[i], c.at[i]); });
    });
  } else if (operation == Operation::one_hot) {
    one_result([&](int i) {
      const T label = a.at[i];
      const bool is_class = label >= 0 && label < b.at[i] && label == floor(label);
      return is_class ? T(int(label) + int(c.at[i]) == column + i) : T(NAN);
    });
  } else if (kInline && operation == Operation::activate && option == int(Activation::silu)) {
    results([&](int i) {
      const Sloped<T> y = activate_with_slope(Activation::silu, a.at[i], b.at[i]);
      return Results<T>{y.value, y.slope, 0};
    });
  } else if (kInline && operation == Operation::nll && option == int(Likelihood::bernoulli)) {
    results([&](int i) { return nll_results<Likelihood::bernoulli>(a.at[i], b.at[i], c.at[i]); });
  } else if (kInline && operation == Operation::nll && option == int(Likelihood::gaussian)) {
    results([&](int i) { return nll_results<Likelihood::gaussian>(a.at[i], b.at[i], c.at[i]); });
  } else {
    results([&](int i) {
      if (i > 0 && i >= live) return Results<T>{};
      return long_operation(operation, option, a.at[i], b.at[i], c.at[i],
                            row * columns + column + i);
    });
  }
}

}  // namespace lv::step
