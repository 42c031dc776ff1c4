// The elementary functions on vectors that core/formulas.hpp asks for.
#pragma once

#include <bit>
#include <numbers>
#include <type_traits>

#include "legere/backend/cpu/simd.hpp"

namespace legere::cpu {

/// The fp32 forms are good to a few parts in 10^7.
template <class Real>
struct Math {
  using V = xsimd::batch<Real>;

  static V constant(double value) { return V(static_cast<Real>(value)); }
  static V sqrt(const V& x) { return xsimd::sqrt(x); }
  static V step(const V& x) { return xsimd::select(x > constant(0), constant(1), constant(0)); }

  /// For x up to 80. In fp32 it is 0 below -50, which keeps slow subnormal numbers out of the products.
  static V exp(const V& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return xsimd::exp(x);
    } else {
      return exp_by_series(x, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720);
    }
  }

  static V sigmoid(const V& x) {
    const V small = exp(-xsimd::abs(x));
    return xsimd::select(x < constant(0), small, constant(1)) / (constant(1) + small);
  }

  /// Φ(x). The fp32 form is a minimax fit up to ±5.3, beyond which it leaves [0, 1] for good. It does without
  /// exp(-x² / 2), whose long chain of steps would keep the processor waiting.
  static V normal_cdf(const V& x, const V& /*bell*/) {
    if constexpr (std::is_same_v<Real, double>) {
      return constant(0.5) + constant(0.5) * xsimd::erf(x * constant(1 / std::numbers::sqrt2));
    } else {
      const V square = xsimd::min(x * x, constant(36));
      const V above = polynomial(square, 0.398942254, 0.0329358614, 0.00462799883, 0.000160335404,
                                 6.37907574e-06, 2.40502761e-08);
      const V below =
          polynomial(square, 1.0, 0.24922419, 0.0281388701, 0.00183657651, 7.13526599e-05, 1.23716871e-06);
      return half_plus(x, above / below);
    }
  }

 protected:
  /// 1/2 + x slope, kept within [0, 1].
  static V half_plus(const V& x, const V& slope) {
    return xsimd::min(xsimd::max(xsimd::fma(x, slope, constant(0.5)), constant(0)), constant(1));
  }

  /// e^x = 2^n e^r with |r| <= ln 2 / 2, given a polynomial for e^r.
  template <class... Coefficients>
  static V exp_by_series(const V& x, Coefficients... series) {
    const V rounder =
        constant(0x1.8p23 + 127);  // Adding it rounds, and leaves 2^n's exponent in the lowest bits.
    const V shifted = xsimd::fma(x, constant(std::numbers::log2e), rounder);
    const V r = xsimd::fma(shifted - rounder, constant(-std::numbers::ln2), x);
    const V power = std::bit_cast<V>(std::bit_cast<Words>(shifted) << 23);
    return xsimd::select(x < constant(-50), constant(0), polynomial(r, series...) * power);
  }

  /// Horner's rule, lowest coefficient first.
  template <class... Higher>
  static V polynomial([[maybe_unused]] const V& x, double lowest, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
      return constant(lowest);
    } else {
      return xsimd::fma(polynomial(x, higher...), x, constant(lowest));
    }
  }
};

/// For values that are about to be rounded to integers, which hides errors of 1e-4.
struct QuickMath : Math<float> {
  static V exp(const V& x) { return exp_by_series(x, 1.0, 1.0001959, 0.50413124, 0.16517984); }

  /// A minimax fit up to ±4.3, which gives GELU to within 5e-5.
  static V normal_cdf(const V& x, const V& /*bell*/) {
    return half_plus(
        x, polynomial(x * x, 0.398852986, -0.0662256331, 0.00973095831, -0.00108065491, 8.84825472e-05,
                      -5.1254857e-06, 1.96353253e-07, -4.41987979e-09, 4.39695478e-11));
  }
};

}  // namespace legere::cpu
