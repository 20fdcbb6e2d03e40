// The negative log-likelihood of one element, with its derivatives. Inlining drops what the caller
// leaves unused.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "math/special.h"

namespace lv {

template <class V>
struct Nll {
  V value, d_output, d_target, d_spread;
};

// The textbook forms of the count likelihoods subtract terms of the size of k log k to leave a few
// nats. Here Stirling's leading terms are merged with the others first, into logarithms of ratios
// that are near 1 wherever a count is likely. What still cancels is of the size of d_output, so the
// error is about what one rounding of `output` would cause.

// With the mean m and b = k + kStirlingShift, the loss is m - k + k log(b / m), and small terms.
template <class V>
LV_DEVICE Nll<V> poisson_nll(V output, V k) {
  using T = Scalar<V>;
  // The ratio takes a bounded mean, so that it stays in range. Its logarithm makes up the rest.
  constexpr T kLeast = -40, kMost = 80;
  constexpr T kLeastMean = 4.248354255291589e-18, kMostMean = 5.54062238439351e34;
  const V mean = exp(output), gap = mean - k;
  const auto low = output<kLeast, high = output> kMost;
  const V bound = low ? splat<V>(kLeast) : high ? splat<V>(kMost) : output;
  const V bounded_mean = low ? splat<V>(kLeastMean) : high ? splat<V>(kMostMean) : mean;
  const Stirling<V> count = stirling(k);
  const V excess = (gap - T(kStirlingShift<T>)) * count.inverse;
  const V surprise = (bound - output) - log_ratio(bounded_mean * count.inverse, excess).value;
  const V rest =
      count.gamma_rest - T(0.5) * log_rough(count.product * count.product * count.inverse);
  return {k == T(0) ? mean : (gap + k * surprise) + rest, gap, surprise + count.digamma_rest, V{}};
}

// With p = m / (m + theta) and q = 1 - p, and with a, b and c for theta, k and their sum, each plus
// kStirlingShift, the loss is theta log(a / (c q)) + k log(b / (c p)), and small terms.
template <class V>
LV_DEVICE Nll<V> negative_binomial_nll(V output, V k, V spread) {
  using T = Scalar<V>;
  constexpr T kShift = kStirlingShift<T>;
  // Past kMostSpread the distribution is Poisson's to within rounding. The ratios take bounded
  // odds, so that they stay in range, and their logarithms make up the rest.
  constexpr T kMostSpread = terms<T>(70, 350), kMostLogit = terms<T>(80, 700);
  constexpr T kLeastOdds = sizeof(T) == 4 ? 1.8048513878454153e-35 : 9.85967654375977e-305;
  const V one = splat<V>(1), log_theta = spread > kMostSpread ? splat<V>(kMostSpread) : spread;
  const V theta = exp(log_theta), logit = output - log_theta, n = theta + k;
  const V bounded = logit > kMostLogit ? splat<V>(kMostLogit) : logit, odds = exp(bounded);
  const V above = logit < kMostLogit ? V{} : logit - kMostLogit;
  const V below = logit > -kMostLogit ? V{} : -kMostLogit - logit;
  const V q = quotient(one, T(1) + odds), p = odds * q, d_output = theta * p - k * q;

  // Both excesses come from d_output, so that its rounding cancels between the two logarithms.
  const Stirling<V> a = stirling(theta), b = stirling(k), c = stirling(n);
  const V over_cq = c.inverse * (T(1) + odds);
  const V over_cp = c.inverse * (T(1) + quotient(one, odds < kLeastOdds ? one * kLeastOdds : odds));
  const LogRatio<V> first = log_ratio(a.shifted * over_cq, (kShift * p + d_output) * over_cq);
  const V theta_term = theta * (first.value + above);
  const V surprise =
      log_ratio(b.shifted * over_cp, (kShift * q - d_output) * over_cp).value + below;

  // A small theta leaves the logarithm as log_theta, since theta itself may have underflowed.
  const auto small = log_theta < T(0);
  const V factors = sqrt(a.shifted * c.inverse * b.shifted) *
                    quotient(n * c.product, (small ? one : theta) * a.product * b.product);
  const V rest = log_rough(factors) - (small ? log_theta : V{}) +
                 (b.gamma_rest + (a.gamma_rest - c.gamma_rest));

  // theta_term - d_output, which all but cancels as the distribution nears Poisson's.
  const V near = d_output * over_cq * d_output + kShift * over_cq * (theta * p * p + k * q * q) -
                 theta * first.deficit;
  const V leading = first.exponent == T(0) ? near : theta_term - d_output;
  const V over_n = quotient(one, n);
  const V d_spread = leading + (theta * (a.digamma_rest - c.digamma_rest) - k * over_n);
  return {k == T(0) ? theta_term : (theta_term + k * surprise) + rest, d_output,
          surprise + (b.digamma_rest - c.digamma_rest) + over_n, k == T(0) ? leading : d_spread};
}

template <Likelihood likelihood, class V>
LV_DEVICE Nll<V> nll(V output, V target, V spread) {
  using T = Scalar<V>;
  constexpr T kLogTwoPi = 1.8378770664093453;
  if constexpr (likelihood == Likelihood::squared_error) {
    const V error = output - target;
    return {error * error, T(2) * error, T(-2) * error, V{}};
  } else if constexpr (likelihood == Likelihood::gaussian) {
    const V error = output - target, pull = error * exp(-spread);
    return {T(0.5) * (error * pull + spread + kLogTwoPi), pull, -pull,
            T(0.5) * (T(1) - error * pull)};
  } else if constexpr (likelihood == Likelihood::bernoulli) {
    // Measured from the likelier outcome, so that a confident, right logit loses no digits.
    const Logistic<V> s = logistic(output);
    const V miss = output < T(0) ? -target : T(1) - target;
    return {miss * output + s.tail, miss + (output < T(0) ? s.rising : -s.falling), -output, V{}};
  } else if constexpr (likelihood == Likelihood::poisson) {
    return poisson_nll(output, target);
  } else {
    return negative_binomial_nll(output, target, spread);
  }
}

// Calls body with the likelihood as a compile-time constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
LV_INLINE void with_likelihood(Likelihood likelihood, Body body) {
  using L = Likelihood;
  switch (likelihood) {
    case L::squared_error:
      return body(std::integral_constant<L, L::squared_error>{});
    case L::gaussian:
      return body(std::integral_constant<L, L::gaussian>{});
    case L::bernoulli:
      return body(std::integral_constant<L, L::bernoulli>{});
    case L::poisson:
      return body(std::integral_constant<L, L::poisson>{});
    case L::negative_binomial:
      return body(std::integral_constant<L, L::negative_binomial>{});
  }
}

}  // namespace lv
