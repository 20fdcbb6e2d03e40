// z = mu + exp(logvar / 2) * eps and KL(q || prior), in one pass over memory each way. Backward
// makes the noise again instead of reading it.
#include "cuda/elementwise.cuh"
#include "math/philox.h"
#include "math/reparameterize_kl.h"

namespace lv {
namespace {

template <class Layout>
struct Inputs {
  using T = typename Layout::Value;
  using Input = typename Layout::Input;
  using Rare = typename Layout::Rare;
  Input mu, logvar;
  Rare prior_mu, prior_logvar, given_eps;
  const std::uint64_t* seed;
  Bounds<T> bounds;
  Index total, samples;

  Inputs(const Layout& layout, const Posterior& p, Index samples)
      : mu(view_of(p.mu), layout),
        logvar(view_of(p.logvar), layout),
        prior_mu(view_of(p.prior_mu, p.mu), layout),
        prior_logvar(view_of(p.prior_logvar, p.mu), layout),
        given_eps(view_of(p.eps), layout),
        seed(p.seed.as<std::uint64_t>()),
        bounds{p.clamped, T(p.low), T(p.high)},
        total(p.mu.numel()),
        samples(samples) {}

  LV_DEVICE Index draws() const { return Layout::kGeneral ? samples : 1; }

  struct Fetched {
    FetchedFrom<Layout, Input> mu, logvar;
    FetchedFrom<Layout, Rare> prior_mu, prior_logvar;
    // The first draw's. Made here, they fill the wait for the loads, and the quads in flight
    // share Philox's round keys without keeping them.
    Quad<std::uint32_t> random_words;
  };
  template <class Location>
  LV_DEVICE Fetched fetch(Span span, const Location& at) const {
    return {mu.fetch(at), logvar.fetch(at), prior_mu.fetch(at), prior_logvar.fetch(at),
            given_eps ? Quad<std::uint32_t>{} : random_words(0, span)};
  }

  LV_DEVICE Quad<std::uint32_t> random_words(Index draw, Span span) const {
    const std::uint64_t counter = span.first / 4;
    Quad<std::uint32_t> words{
        {std::uint32_t(counter), std::uint32_t(counter >> 32), std::uint32_t(draw), 0}};
    philox(words.at, *seed);
    return words;
  }

  // Calls visit(i, mu, logvar, GaussianKl) for each element of a quad.
  template <class Visit>
  LV_DEVICE void for_elements(const Fetched& fetched, Visit visit) const {
    const Quad<T> means = fetched.mu.decode(), logvars = fetched.logvar.decode(),
                  centres = fetched.prior_mu.decode(), widths = fetched.prior_logvar.decode();
    Quad<T> clamped = logvars;
    if (bounds.active) {  // one branch for the quad, rather than one for each element
      LV_UNROLL
      for (int i = 0; i < 4; ++i) clamped.at[i] = bounds.clamp(logvars.at[i]);
    }
    LV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const T gap = means.at[i] - centres.at[i], v = clamped.at[i];
      visit(i, means.at[i], logvars.at[i],
            prior_logvar ? gaussian_kl<true>(gap, v, widths.at[i])
                         : gaussian_kl<false>(gap, v, T(0)));
    }
  }

  LV_DEVICE Quad<T> eps(const Fetched& fetched, Index draw, Span span) const {
    if (given_eps) return given_eps.fetch(span.moved(draw * total)).decode();
    const Quad<std::uint32_t> x = draw == 0 ? fetched.random_words : random_words(draw, span);
    Quad<T> normal;
    LV_UNROLL
    for (int i = 0; i < 4; i += 2) {
      // Halves move so few bytes that arithmetic sets their time, and their rounding hides the
      // rough sine's error. In float32 it would break the error bound, and gain nothing.
      using Angle = std::conditional_t<Layout::kHalves, RoughTurns, T>;
      box_muller(T(radius_uniform(x.at[i])), Angle{angle_uniform(x.at[i + 1])}, normal.at[i],
                 normal.at[i + 1]);
    }
    return normal;
  }
};

template <class Layout>
struct Forward {
  using T = typename Layout::Value;
  using Fetched = typename Inputs<Layout>::Fetched;
  static constexpr int kQuadsInFlight = Layout::kQuadsInFlight;
  Layout layout;
  Inputs<Layout> in;
  typename Layout::Result z;

  Forward(const Layout& layout, const ReparameterizeKlForward& p, Index samples)
      : layout(layout), in(layout, p.in, samples), z(view_of(p.z), layout) {}

  LV_DEVICE Fetched fetch(Span span) const { return in.fetch(span, layout.locate(span)); }

  LV_DEVICE Quad<T> operator()(Span span, const Fetched& fetched) const {
    Quad<T> mu, sigma, kl;
    in.for_elements(fetched, [&](int i, T mean, T, GaussianKl<T> q) {
      mu.at[i] = mean, sigma.at[i] = q.sigma, kl.at[i] = q.kl;
    });
    for (Index draw = 0; draw < in.draws(); ++draw) {
      Quad<T> out = in.eps(fetched, draw, span);
      LV_UNROLL
      for (int i = 0; i < 4; ++i) out.at[i] = mu.at[i] + sigma.at[i] * out.at[i];
      z.store(span.moved(draw * in.total), out);
    }
    return kl;
  }
};

template <class Layout>
struct Backward {
  using T = typename Layout::Value;
  static constexpr int kQuadsInFlight = Layout::kQuadsInFlight;
  Layout layout;
  Inputs<Layout> in;
  T scale;
  typename Layout::Input grad_z;
  typename Layout::Upstream grad_kl;
  typename Layout::Result grad_mu, grad_logvar;
  typename Layout::Rare grad_prior_mu, grad_prior_logvar, grad_eps;

  Backward(const Layout& layout, const ReparameterizeKlBackward& p)
      : layout(layout),
        in(layout, p.in, p.samples),
        scale(T(p.in.scale)),
        grad_z(view_of(p.grad_z), layout),
        grad_kl(view_of(p.grad_kl, p.in.mu, Align::leading), layout),
        grad_mu(view_of(p.grad_mu), layout),
        grad_logvar(view_of(p.grad_logvar), layout),
        grad_prior_mu(view_of(p.grad_prior_mu), layout),
        grad_prior_logvar(view_of(p.grad_prior_logvar), layout),
        grad_eps(view_of(p.grad_eps), layout) {}

  struct Fetched {
    typename Inputs<Layout>::Fetched in;
    FetchedFrom<Layout, typename Layout::Input> grad_z;  // the first draw's
    FetchedFrom<Layout, typename Layout::Upstream> grad_kl;
  };
  LV_DEVICE Fetched fetch(Span span) const {
    const auto at = layout.locate(span);
    return {in.fetch(span, at), grad_z.fetch(at), grad_kl.fetch(at)};
  }

  LV_DEVICE Quad<T> operator()(Span span, const Fetched& fetched) const {
    Quad<T> logvar, sigma, d_mu, d_logvar, d_centre, d_width;
    in.for_elements(fetched.in, [&](int i, T, T v, GaussianKl<T> q) {
      logvar.at[i] = v, sigma.at[i] = q.sigma;
      d_mu.at[i] = q.d_mu, d_logvar.at[i] = q.d_logvar, d_width.at[i] = q.d_prior_logvar;
    });
    const Quad<T> upstream = fetched.grad_kl.decode();
    LV_UNROLL
    for (int i = 0; i < 4; ++i) {
      // An unused KL adds nothing, even where it is infinite.
      const auto chain = [&](T& d) { d = grad_kl ? scale * upstream.at[i] * d : T(0); };
      chain(d_mu.at[i]), chain(d_logvar.at[i]), chain(d_width.at[i]);
      d_centre.at[i] = -d_mu.at[i];
    }
    grad_prior_mu.store(span, d_centre);
    grad_prior_logvar.store(span, d_width);
    auto next = fetched.grad_z;
    for (Index draw = 0; grad_z && draw < in.draws(); ++draw) {
      const Span own = span.moved(draw * in.total);
      if (draw > 0) next = grad_z.fetch(layout.locate(own));
      const Quad<T> eps = in.eps(fetched.in, draw, span);
      Quad<T> g = next.decode();
      LV_UNROLL
      for (int i = 0; i < 4; ++i) {
        d_mu.at[i] += g.at[i];
        g.at[i] *= sigma.at[i];
        d_logvar.at[i] += T(0.5) * g.at[i] * eps.at[i];
      }
      grad_eps.store(own, g);
    }
    if (in.bounds.active) {
      LV_UNROLL
      for (int i = 0; i < 4; ++i) d_logvar.at[i] = in.bounds.gate(logvar.at[i], d_logvar.at[i]);
    }
    grad_mu.store(span, d_mu);
    grad_logvar.store(span, d_logvar);
    return {};
  }
};

bool has_rare_option(const Posterior& p, Index samples) {
  return p.prior_mu || p.prior_logvar || p.eps || samples != 1;
}

}  // namespace

void launch(const ReparameterizeKlForward& p, const Place& place) {
  const Index total = p.in.mu.numel(), samples = total ? p.z.numel() / total : 0;
  Operands call(total, row_length(total, p.kl));
  call.inputs = {view_of(p.in.mu), view_of(p.in.logvar)};
  call.results = {view_of(p.z)};
  const bool is_rare = has_rare_option(p.in, samples) || p.kl.numel() == total;
  with_layout<false>(call, is_rare, [&](auto layout) {
    sum_rows(Forward<decltype(layout)>(layout, p, samples), total, p.kl, p.in.scale, place);
  });
}

void launch(const ReparameterizeKlBackward& p, const Place& place) {
  const Index total = p.in.mu.numel();
  Operands call(total, total);
  call.inputs = {view_of(p.in.mu), view_of(p.in.logvar), view_of(p.grad_z)};
  call.upstream = {view_of(p.grad_kl, p.in.mu, Align::leading)};
  call.results = {view_of(p.grad_mu), view_of(p.grad_logvar)};
  const bool is_rare = has_rare_option(p.in, p.samples) || p.grad_prior_mu || p.grad_prior_logvar ||
                       p.grad_eps || !(p.grad_z && p.grad_kl && p.grad_mu && p.grad_logvar);
  with_layout<false>(call, is_rare, [&](auto layout) {
    for_quads(Backward<decltype(layout)>(layout, p), total, place);
  });
}

}  // namespace lv
