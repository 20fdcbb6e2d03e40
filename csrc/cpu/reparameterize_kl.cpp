// z = mu + exp(logvar / 2) * eps and KL(q || prior), in one pass over memory each way.
//
// A tile's sigma is computed once and serves every draw. Backward reads the noise where it was
// kept and makes it again elsewhere, which is exact where z - mu would not be.
#include "math/reparameterize_kl.h"

#include "cpu/cpu.h"
#include "cpu/noise.h"

namespace lv {
namespace {

// One thread's tiles of the inputs.
template <class T>
class Inputs {
 public:
  // The noise starts at element `first` of its stream.
  explicit Inputs(const Posterior& p, Index first = 0)
      : bounds{p.clamped, T(p.low), T(p.high)},
        first_(first),
        total_(p.mu.numel()),
        mu_(View(p.mu)),
        logvar_(View(p.logvar)),
        prior_mu_(View(p.prior_mu, p.mu)),
        prior_logvar_(View(p.prior_logvar, p.mu)),
        eps_(View(p.eps)),
        noise_(p.seed) {}

  // Calls body(i, GaussianKl) for each vector of a tile.
  template <class Body>
  LV_INLINE void for_vectors(Index start, Index n, Body body) {
    const T* const means = mu = mu_.read(start, n);
    const T* const logvars = logvar = logvar_.read(start, n);
    const T* const centres = prior_mu_.read(start, n);
    const Bounds<T> limits = bounds;
    const auto loop = [&](auto has_prior_logvar, const T* widths) LV_LAMBDA {
      for (Index i = 0; i < n; i += kLanes<T>) {
        body(i, gaussian_kl<has_prior_logvar>(load(means + i) - load(centres + i),
                                              limits.clamp(load(logvars + i)), load(widths + i)));
      }
    };
    prior_logvar_ ? loop(std::true_type{}, prior_logvar_.read(start, n))
                  : loop(std::false_type{}, centres);
  }

  const T* eps(Index draw, Index start, Index n) {
    return eps_ ? eps_.read(draw * total_ + start, n) : noise_.read(draw, first_ + start, n);
  }

  const Bounds<T> bounds;
  const T *mu = nullptr, *logvar = nullptr;

 private:
  const Index first_, total_;
  Tile<T> mu_, logvar_, prior_mu_, prior_logvar_, eps_;
  Noise<T> noise_;
};

template <class T>
void forward(const ReparameterizeKlForward& p, Index first, int threads) {
  const Index total = p.in.mu.numel(), samples = total ? p.z.numel() / total : 0;
  const Index kept = p.saved.numel();
  const RowSums<T> kl(p.kl, total, p.in.scale);
  prefer_huge_pages(p.z);
  parallel(team_size(threads, 0.7 * p.z.numel()), [&](Team team) {
    Inputs<T> in(p.in, first);
    Tile<T> z(View(p.z));
    alignas(64) T sigma[kTile];
    kl.accumulate(team, [&](Index start, Index n, T* values) {
      in.for_vectors(start, n, [&sigma, values](Index i, GaussianKl<Vec<T>> q) LV_LAMBDA {
        store(sigma + i, q.sigma);
        store(values + i, q.kl);
      });
      for (Index draw = 0; draw < samples; ++draw) {
        const T *mu = in.mu, *eps = in.eps(draw, start, n);
        const Index at = draw * total + start;
        if (at < kept) std::copy_n(eps, least(n, kept - at), p.saved.as<T>() + at);
        T* out = z.open(at, n);
        for (Index i = 0; i < n; i += kLanes<T>) {
          store(out + i, load(mu + i) + load(sigma + i) * load(eps + i));
        }
        z.flush(at, n);
      }
    });
  });
  kl.finish();
}

template <class T>
void backward(const ReparameterizeKlBackward& p, int threads) {
  using V = Vec<T>;
  const Index total = p.in.mu.numel(), kept = p.saved.numel();
  prefer_huge_pages(p.grad_mu);
  prefer_huge_pages(p.grad_logvar);
  parallel(team_size(threads, 0.7 * total * p.samples), [&](Team team) {
    Inputs<T> in(p.in);
    Tile<T> grad_z(View(p.grad_z)), grad_kl(View(p.grad_kl, p.in.mu, Align::leading));
    Tile<T> grad_mu(View(p.grad_mu)), grad_logvar(View(p.grad_logvar)), grad_eps(View(p.grad_eps));
    Tile<T> grad_prior_mu(View(p.grad_prior_mu)), grad_prior_logvar(View(p.grad_prior_logvar));
    Tile<T> saved(View(p.saved));
    alignas(64) T sigma[kTile];
    const T scale = T(p.in.scale);
    const bool has_kl = bool(grad_kl), has_prior = grad_prior_mu || grad_prior_logvar;
    for_tiles(team, total, [&](Index start, Index n) {
      const T* upstream = grad_kl.read(start, n);
      T *d_mu = grad_mu.open(start, n), *d_logvar = grad_logvar.open(start, n);
      T *d_centre = grad_prior_mu.open(start, n), *d_width = grad_prior_logvar.open(start, n);
      in.for_vectors(start, n, [=, &sigma](Index i, GaussianKl<V> q) LV_LAMBDA {
        // An unused KL adds nothing, even where it is infinite.
        const auto chain = [&](V d)
                               LV_LAMBDA { return has_kl ? scale * load(upstream + i) * d : V{}; };
        store(sigma + i, q.sigma);
        store(d_mu + i, chain(q.d_mu));
        store(d_logvar + i, chain(q.d_logvar));
        if (!has_prior) return;
        store(d_centre + i, chain(-q.d_mu));
        store(d_width + i, chain(q.d_prior_logvar));
      });
      for (Index draw = 0; grad_z && draw < p.samples; ++draw) {
        const Index at = draw * total + start;
        const T* eps = at + n <= kept ? saved.read(at, n) : in.eps(draw, start, n);
        const T* d_z = grad_z.read(at, n);
        T* d_eps = grad_eps ? grad_eps.open(at, n) : nullptr;
        for (Index i = 0; i < n; i += kLanes<T>) {
          const V g = load(d_z + i), spread = g * load(sigma + i);
          store(d_mu + i, load(d_mu + i) + g);
          store(d_logvar + i, load(d_logvar + i) + T(0.5) * spread * load(eps + i));
          if (d_eps) store(d_eps + i, spread);
        }
        grad_eps.flush(at, n);
      }
      for (Index i = 0; in.bounds.active && i < n; i += kLanes<T>) {
        store(d_logvar + i, in.bounds.gate(load(in.logvar + i), load(d_logvar + i)));
      }
      for (Tile<T>* out : {&grad_mu, &grad_logvar, &grad_prior_mu, &grad_prior_logvar}) {
        out->flush(start, n);
      }
    });
  });
}

}  // namespace

void launch(const ReparameterizeKlForward& p, int threads) {
  (p.in.mu.is_double() ? forward<double> : forward<float>)(p, 0, threads);
}

void launch(const ReparameterizeKlForward& p, const Slice& slice) {
  const Index first = slice.first_row * (p.in.mu.numel() / p.in.mu.size[0]);
  (p.in.mu.is_double() ? forward<double> : forward<float>)(p, first, 1);
}

void launch(const ReparameterizeKlBackward& p, int threads) {
  (p.in.mu.is_double() ? backward<double> : backward<float>)(p, threads);
}

}  // namespace lv
