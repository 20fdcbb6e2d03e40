// The hand-written vector functions against long double, Philox against its published vectors, and
// the 16-bit formats against themselves.
#include "primitives.h"

#include <cstdio>
#include <random>

#include "cpu/half.h"
#include "math/philox.h"
#include "math/special.h"

namespace {

using namespace lv;
int passed = 0, failed = 0;

void report(const char* name, bool good, double figure = 0) {
  std::printf("%s %s %.2f\n", good ? "ok  " : "FAIL", name, figure);
  ++(good ? passed : failed);
}

// Errors are in ulp of the result, or of `floor` if that is larger. The arguments, or if
// `logarithmic` their logs, are uniform in [low, high].
template <class T, class Ours, class Exact>
void check(const char* name, double limit, double low, double high, bool logarithmic, T floor,
           Ours ours, Exact exact) {
  std::mt19937_64 random(1);
  double worst = 0;
  for (int round = 0; round < 100000 / kLanes<T>; ++round) {
    Vec<T> x{};
    for (int i = 0; i < kLanes<T>; ++i) {
      const double u = std::uniform_real_distribution<>(low, high)(random);
      x[i] = T(logarithmic ? std::exp(u) : u);
    }
    const Vec<T> y = ours(x);
    for (int i = 0; i < kLanes<T>; ++i) {
      const long double truth = exact(static_cast<long double>(x[i]));
      const T size = std::max(T(std::fabs(truth)), floor);
      const double error =
          double(std::fabs(y[i] - truth) / (std::nextafter(size, T(INFINITY)) - size));
      worst = error <= worst || worst != worst ? worst : error;
    }
  }
  report(name, worst <= limit, worst);
}

#define OF(expression) [](auto x) { return expression; }

template <class T>
void check_functions() {
  using V = Vec<T>;
  const double range = std::log(double(std::numeric_limits<T>::max()));
  const long double two_pi = 6.283185307179586476925L;
  const auto trig = [](bool sine) {
    return [=](V x) {
      V s, c;
      sincos_turns(x, s, c);
      return sine ? s : c;
    };
  };
  check<T>("exp", 1.5, -range - 20, range - 0.01, false, 0, OF(lv::exp(x)), OF(std::exp(x)));
  check<T>("exp_unchecked", 1.5, 3 - range, range - 1, false, 0, OF(exp_unchecked(x)),
           OF(std::exp(x)));
  check<T>("log", 1.5, 2 - range, range - 1, true, 0, OF(lv::log(x)), OF(std::log(x)));
  check<T>("log near 1", 1.5, 0.5, 2, false, 0, OF(lv::log(x)), OF(std::log(x)));
  check<T>("log_ratio", 3, -50, 50, true, 0, OF(log_ratio(T(1) + x, x).value), OF(std::log1p(x)));
  check<T>("log1p_unit", 2, -20, 0, true, 0, OF(log1p_unit(x)), OF(std::log1p(x)));
  check<T>("sine", 2, 0, 1, false, 0.5, trig(true), [=](auto x) { return std::sin(two_pi * x); });
  check<T>("cosine", 2, 0, 1, false, 0.5, trig(false),
           [=](auto x) { return std::cos(two_pi * x); });
  check<T>("expm1", 3, -3, 3, false, 0, OF(exp_parts(x, lv::exp(x)).minus_one), OF(std::expm1(x)));
  check<T>("exp excess", 6, -4, 2, true, 0, OF(exp_parts(x, lv::exp(x)).excess),
           OF(std::expm1(x) - x));
  check<T>("sigmoid", 4, -50, 50, false, 0, OF(logistic(x).rising), OF(1 / (1 + std::exp(-x))));
  const auto log_factorial = [](V x) {
    const Stirling<V> s = stirling(x);
    return (x + T(0.5)) * lv::log(s.shifted) - x + s.gamma_rest - lv::log(s.product);
  };
  check<T>("stirling", 8, -5, 25, true, 8, log_factorial, OF(std::lgamma(x + 1)));

  const auto at = [](auto function, T x) { return function(splat<V>(x))[0]; };
  const auto exp_of = OF(lv::exp(x));
  const auto log_of = OF(lv::log(x));
  const T inf = T(INFINITY), nan = T(NAN);
  report("exp at the ends", at(exp_of, inf) == inf && at(exp_of, T(range + 1)) == inf &&
                                at(exp_of, -inf) == 0 && at(exp_of, 0) == 1 &&
                                std::isnan(at(exp_of, nan)));
  report("log at the ends", at(log_of, inf) == inf && at(log_of, 0) == -inf && at(log_of, 1) == 0 &&
                                std::isnan(at(log_of, -1)) && std::isnan(at(log_of, nan)));
}

void check_philox() {
  const std::uint32_t vectors[3][10] = {
      {0, 0, 0, 0, 0, 0, 0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8},
      {~0u, ~0u, ~0u, ~0u, ~0u, ~0u, 0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd},
      {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344, 0xa4093822, 0x299f31d0, 0xd16cfe09,
       0x94fdcceb, 0x5001e420, 0x24126ea1}};
  bool good = true;
  for (const auto& v : vectors) {
    Words x[4];
    for (int i = 0; i < 4; ++i) x[i] = splat<Words>(v[i]);
    philox(x, v[4] | std::uint64_t(v[5]) << 32);
    for (int i = 0; i < 4 * kLanes<float>; ++i) good &= x[i % 4][i / 4] == v[6 + i % 4];
  }
  report("philox", good);
}

// Every finite value survives the round trip, and every midpoint goes to its even neighbour.
template <class Half>
void check_format(const char* name, std::uint16_t infinity) {
  const auto value = [](unsigned bits) { return float(bit_cast<Half>(std::uint16_t(bits))); };
  bool good = value(Half(1.5f).bits) == 1.5f && Half(INFINITY).bits == infinity &&
              std::isnan(float(Half(NAN)));
  for (unsigned bits = 0; bits + 1 < infinity; ++bits) {
    const float middle = float((double(value(bits)) + value(bits + 1)) / 2);
    good &= Half(value(bits)).bits == bits && Half(-value(bits)).bits == (bits | 0x8000);
    good &= Half(middle).bits == bits + bits % 2 &&
            Half(std::nextafter(middle, INFINITY)).bits == bits + 1;
  }
  report(name, good);
}

}  // namespace

int main() {
  check_functions<float>();
  check_functions<double>();
  check_philox();
  check_format<Float16>("float16", 0x7C00);
  check_format<BFloat16>("bfloat16", 0x7F80);
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
