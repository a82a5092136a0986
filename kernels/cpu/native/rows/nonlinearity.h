// Activations without a gate.
#pragma once

#include "activation.h"

// As in kernels/encoder_layers.py.
enum class Nonlinearity : int64_t { kNone, kGelu, kGeluTanh, kRelu, kSilu };

INLINE Vec relu(Vec x) { return larger(broadcast(0), x); }  // in this order, NaN stays NaN

// x Phi(x) = relu(x) - a Phi(-a), where a = |x|. Phi(-a) is the power -16 of a polynomial, to within 2e-7: that is
// formula 7.1.28 of Abramowitz and Stegun, with its argument a / sqrt(2) multiplied out.
INLINE Vec gelu(Vec x) {
  const Vec a = smaller(magnitude(x), broadcast(8));  // from there on it is negligible, and would become subnormal
  Vec power = broadcast(5.3829750e-6f);
  UNROLL for (float factor : {4.8890636e-5f, 3.8003575e-5f, 3.2776263e-3f, 2.1141006e-2f, 4.9867347e-2f, 1.0f})
    power = multiply_add(power, a, broadcast(factor));
  UNROLL for (int i = 0; i < 4; i++) power = power * power;
  return multiply_add(a / power, broadcast(-0.5f), relu(x));
}

INLINE Vec gelu_tanh(Vec x) {
  const Vec exponent = x * multiply_add(x * x, broadcast(-0.0713548163f), broadcast(-1.59576912f));
  return x / (broadcast(1) + exponential(exponent));
}

// Calls `function` with the nonlinearity as a function of a vector, so that a loop needn't choose it each time.
template <class Function>
INLINE void with_nonlinearity(Nonlinearity nonlinearity, Function function) {
  switch (nonlinearity) {
    case Nonlinearity::kNone: return function([](Vec x) { return x; });
    case Nonlinearity::kGelu: return function([](Vec x) { return gelu(x); });
    case Nonlinearity::kGeluTanh: return function([](Vec x) { return gelu_tanh(x); });
    case Nonlinearity::kRelu: return function([](Vec x) { return relu(x); });
    case Nonlinearity::kSilu: return function([](Vec x) { return silu(x); });
  }
}
