// The summed negative log-likelihood, in one pass over memory each way.
#include "cuda/elementwise.cuh"
#include "math/reconstruction_loss.h"

namespace lv {
namespace {

template <Likelihood likelihood>
constexpr bool kHasSpread =
    likelihood == Likelihood::gaussian || likelihood == Likelihood::negative_binomial;

// The float64 formulas are called rather than inlined four times over.
template <Likelihood likelihood>
LV_OUT_OF_LINE Nll<double> nll_out_of_line(double output, double target, double spread) {
  return nll<likelihood>(output, target, spread);
}

template <class Layout, Likelihood likelihood>
struct Inputs {
  using T = typename Layout::Value;
  using Spread = std::conditional_t<kHasSpread<likelihood>, typename Layout::Data, Absent<T>>;
  // The negative binomial's arithmetic hides its loads, and needs the registers.
  static constexpr int kQuadsInFlight =
      likelihood == Likelihood::negative_binomial ? 1 : Layout::kQuadsInFlight;
  typename Layout::Input output;
  typename Layout::Data target;
  Spread spread;
  typename Layout::Rare mask;

  Inputs(const Layout& layout, const Observation& p)
      : output(view_of(p.output), layout),
        target(view_of(p.target, p.output), layout),
        spread(view_of(p.spread, p.output), layout),
        mask(view_of(p.mask, p.output), layout) {}

  struct Fetched {
    FetchedFrom<Layout, typename Layout::Input> output;
    FetchedFrom<Layout, typename Layout::Data> target;
    FetchedFrom<Layout, Spread> spread;
    FetchedFrom<Layout, typename Layout::Rare> mask;
  };
  template <class Location>
  LV_DEVICE Fetched fetch(const Location& at) const {
    return {output.fetch(at), target.fetch(at), spread.fetch(at), mask.fetch(at, 1)};
  }

  // Calls visit(i, kept, Nll) for each element of a quad.
  template <class Visit>
  LV_DEVICE void for_elements(const Fetched& fetched, Visit visit) const {
    const Quad<T> o = fetched.output.decode(), t = fetched.target.decode(),
                  s = fetched.spread.decode(), kept = fetched.mask.decode();
    LV_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 8) {
        visit(i, kept.at[i] != 0, nll_out_of_line<likelihood>(o.at[i], t.at[i], s.at[i]));
      } else {
        visit(i, kept.at[i] != 0, nll<likelihood>(o.at[i], t.at[i], s.at[i]));
      }
    }
  }
};

template <class Layout, Likelihood likelihood>
struct Forward {
  using T = typename Layout::Value;
  using Fetched = typename Inputs<Layout, likelihood>::Fetched;
  static constexpr int kQuadsInFlight = Inputs<Layout, likelihood>::kQuadsInFlight;
  Layout layout;
  Inputs<Layout, likelihood> in;

  Forward(const Layout& layout, const Observation& p) : layout(layout), in(layout, p) {}

  LV_DEVICE Fetched fetch(Span span) const { return in.fetch(layout.locate(span)); }

  LV_DEVICE Quad<T> operator()(Span, const Fetched& fetched) const {
    Quad<T> values;
    in.for_elements(fetched,
                    [&](int i, bool kept, Nll<T> x) { values.at[i] = kept ? x.value : T(0); });
    return values;
  }
};

// Its values are the spread's gradient, which the frame sums over the rows of each part.
template <class Layout, Likelihood likelihood>
struct Backward {
  using T = typename Layout::Value;
  static constexpr int kQuadsInFlight = Inputs<Layout, likelihood>::kQuadsInFlight;
  Layout layout;
  Inputs<Layout, likelihood> in;
  T scale;
  typename Layout::Upstream grad_nll;
  typename Layout::Result grad_output;
  typename Layout::Rare grad_target;

  Backward(const Layout& layout, const ReconstructionLossBackward& p)
      : layout(layout),
        in(layout, p.in),
        scale(T(p.in.scale)),
        grad_nll(view_of(p.grad_nll, p.in.output, Align::leading), layout),
        grad_output(view_of(p.grad_output), layout),
        grad_target(view_of(p.grad_target), layout) {}

  struct Fetched {
    typename Inputs<Layout, likelihood>::Fetched in;
    FetchedFrom<Layout, typename Layout::Upstream> grad_nll;
  };
  LV_DEVICE Fetched fetch(Span span) const {
    const auto at = layout.locate(span);
    return {in.fetch(at), grad_nll.fetch(at)};
  }

  LV_DEVICE Quad<T> operator()(Span span, const Fetched& fetched) const {
    const Quad<T> upstream = fetched.grad_nll.decode();
    Quad<T> d_output, d_spread, d_target{};
    in.for_elements(fetched.in, [&](int i, bool kept, Nll<T> x) {
      const auto chain = [&](T d) { return kept ? scale * upstream.at[i] * d : T(0); };
      d_output.at[i] = chain(x.d_output), d_spread.at[i] = chain(x.d_spread);
      if (grad_target) d_target.at[i] = chain(x.d_target);
    });
    grad_output.store(span, d_output);
    grad_target.store(span, d_target);
    return d_spread;
  }
};

// Calls body(layout, likelihood), both known at compile time.
template <class Body>
void with_kernel(const Observation& p, Operands call, bool is_rare, Body body) {
  call.inputs = {view_of(p.output)};
  call.data = {view_of(p.target, p.output), view_of(p.spread, p.output)};
  with_likelihood(p.likelihood, [&](auto likelihood) {
    const bool has_its_spread = bool(p.spread) == kHasSpread<decltype(likelihood)::value>;
    with_layout<true>(call, is_rare || p.mask || !has_its_spread,
                      [&](auto layout) { body(layout, likelihood); });
  });
}

}  // namespace

void launch(const ReconstructionLossForward& p, const Place& place) {
  const Index total = p.in.output.numel();
  const Operands call(total, row_length(total, p.nll));
  with_kernel(p.in, call, p.nll.numel() == total, [&](auto layout, auto likelihood) {
    using Body = Forward<decltype(layout), decltype(likelihood)::value>;
    sum_rows(Body(layout, p.in), total, p.nll, p.in.scale, place);
  });
}

void launch(const ReconstructionLossBackward& p, const Place& place) {
  const Index total = p.in.output.numel(), period = p.grad_spread.numel();
  if (total == 0) return;
  Operands call(total, p.parts ? period / p.parts : total);
  call.upstream = {view_of(p.grad_nll, p.in.output, Align::leading)};
  call.results = {view_of(p.grad_output)};
  call.sums = {view_of(p.grad_spread)};
  const bool is_rare = p.grad_target || !p.grad_output || (p.grad_spread && !p.in.spread);
  with_kernel(p.in, call, is_rare, [&](auto layout, auto likelihood) {
    using Layout = decltype(layout);
    constexpr Likelihood kLikelihood = decltype(likelihood)::value;
    using Sums = std::conditional_t<kHasSpread<kLikelihood> || Layout::kGeneral,
                                    typename Layout::Sums, Absent<float>>;
    for_quads(Backward<Layout, kLikelihood>(layout, p), total, place,
              Sums(view_of(p.grad_spread), layout), period);
  });
}

}  // namespace lv
