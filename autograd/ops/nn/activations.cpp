// Each activation has a kernel for its gradient too, which is an op in its turn. The declarations are in elementwise.h.
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/pointwise.h"

namespace halfstep {

using namespace detail;
namespace formula = kernels::formula;

namespace {

/// dy times the second derivative of GELU's tanh form: s (1 - s) (2 z' + x z'' + x z'^2 (1 - 2 s)), with s =
/// sigmoid(z).
Tensor times_tanh_gelu_curvature(const Tensor& dy, const Tensor& narrow) {
  using formula::TanhGelu;
  const Tensor x = cast(narrow, widened(narrow.dtype()));
  const Tensor bend = TanhGelu::cubic * x * x;
  const Tensor s = sigmoid(x * (TanhGelu::linear + bend));
  const Tensor slope = TanhGelu::linear + 3 * bend;
  return dy * (s * (1 - s) * (2 * slope + 6 * bend + x * slope * slope * (1 - 2 * s)));
}

Tensor tanh_gelu_backward(const Tensor& x, const Tensor& dy) {
  return pointwise(
      Op::gelu_backward, formula::TanhGeluSlope(), {x, dy},
      {{keep::x0 | keep::x1, [](const Point& p) { return times_tanh_gelu_curvature(p.dy, p.a.tensor()) * p.b; }},
       {keep::x0, [](const Point& p) { return tanh_gelu_backward(p.a.tensor(), p.dy); }}});
}

// The second derivative is (2 - x^2) phi(x), with phi the normal density.
Tensor gelu_backward(const Tensor& x, const Tensor& dy) {
  const auto by_x = [](const Point& p) {
    const Tensor square = p.a * p.a;
    return p.dy * p.b * ((2 - square) * exp(-0.5 * square) * formula::normal_peak);
  };
  return pointwise(Op::gelu_backward, formula::GeluSlope(), {x, dy},
                   {{keep::x0 | keep::x1, by_x, in_fp32},
                    {keep::x0, [](const Point& p) { return gelu_backward(p.a.tensor(), p.dy); }}});
}

// With s = sigmoid(x), the second derivative is s (1 - s) (2 + x (1 - 2 s)).
Tensor silu_backward(const Tensor& x, const Tensor& dy) {
  const auto by_x = [](const Point& p) {
    const Tensor s = sigmoid(p.a.tensor());
    return p.dy * p.b * (s * (1 - s) * (2 + p.a * (1 - 2 * s)));
  };
  return pointwise(Op::silu_backward, formula::SiluSlope(), {x, dy},
                   {{keep::x0 | keep::x1, by_x, in_fp32},
                    {keep::x0, [](const Point& p) { return silu_backward(p.a.tensor(), p.dy); }}});
}

Tensor sigmoid_backward(const Tensor& dy, const Tensor& y) {
  return pointwise(Op::sigmoid_backward, formula::SigmoidSlope(), {dy, y},
                   {{keep::x1, [](const Point& p) { return sigmoid_backward(p.dy, p.b.tensor()); }},
                    {keep::x0 | keep::x1, [](const Point& p) { return p.dy * p.a * (1 - 2 * p.b); }, in_fp32}});
}

/// -2 a b c
Tensor tanh_bend(const Operand& a, const Operand& b, const Operand& c) {
  return pointwise(Op::tanh_backward, formula::TanhBend(), {a, b, c},
                   {{keep::x1 | keep::x2, [](const Point& p) { return tanh_bend(p.dy, p.b, p.c); }},
                    {keep::x0 | keep::x2, [](const Point& p) { return tanh_bend(p.dy, p.a, p.c); }},
                    {keep::x0 | keep::x1, [](const Point& p) { return tanh_bend(p.dy, p.a, p.b); }}});
}

Tensor tanh_backward(const Operand& dy, const Operand& y) {
  return pointwise(Op::tanh_backward, formula::TanhSlope(), {dy, y},
                   {{keep::x1, [](const Point& p) { return tanh_backward(p.dy, p.b); }},
                    {keep::x0 | keep::x1, [](const Point& p) { return tanh_bend(p.dy, p.a, p.b); }}});
}

/// dy where x is above 0, and elsewhere slope dy. It is piecewise constant in x.
Tensor leaky_gate(const Operand& dy, const Operand& x, double slope) {
  return pointwise(Op::leaky_relu, formula::LeakyGate(), {dy, detach(x.tensor()), slope},
                   {{keep::x1, [](const Point& p) { return leaky_gate(p.dy, p.b, p.c.number()); }}});
}

}  // namespace

// It keeps its output, which the next layer keeps too.
Tensor relu(const Tensor& x) {
  return pointwise(Op::relu, formula::Relu(), {x},
                   {{keep::y, [](const Point& p) { return relu_backward(p.dy, p.y); }}});
}

// It is linear in dy, and piecewise constant in y.
Tensor detail::relu_backward(const Tensor& dy, const Tensor& y, double factor) {
  if (factor == 1) {
    return pointwise(Op::relu_backward, formula::Gate(), {dy, y},
                     {{keep::x1, [](const Point& p) { return relu_backward(p.dy, p.b.tensor()); }}});
  }
  return pointwise(Op::relu_backward, formula::ScaledGate(), {dy, y, factor},
                   {{keep::x1, [](const Point& p) { return relu_backward(p.dy, p.b.tensor(), p.c.number()); }}});
}

Tensor leaky_relu(const Tensor& x, double negative_slope) { return leaky_gate(x, x, negative_slope); }

Tensor tanh(const Tensor& x) {
  return pointwise(Op::tanh, formula::Tanh(), {x},
                   {{keep::y, [](const Point& p) { return tanh_backward(p.dy, p.y); }}});
}

Tensor sigmoid(const Tensor& x) {
  return pointwise(Op::sigmoid, formula::Sigmoid(), {x},
                   {{keep::y, [](const Point& p) { return sigmoid_backward(p.dy, p.y); }}});
}

Tensor silu(const Tensor& x) {
  return pointwise(Op::silu, formula::Silu(), {x},
                   {{keep::x0, [](const Point& p) { return silu_backward(p.a.tensor(), p.dy); }}});
}

Tensor gelu(const Tensor& x, const GeluOptions& options) {
  if (options.approximate) {
    return pointwise(Op::gelu, formula::TanhGelu(), {x},
                     {{keep::x0, [](const Point& p) { return tanh_gelu_backward(p.a.tensor(), p.dy); }}});
  }
  return pointwise(Op::gelu, formula::Gelu(), {x},
                   {{keep::x0, [](const Point& p) { return gelu_backward(p.a.tensor(), p.dy); }}});
}

Tensor softplus(const Tensor& x) {
  return pointwise(Op::softplus, formula::Softplus(), {x},
                   {{keep::x0, [](const Point& p) { return p.dy * sigmoid(p.a.tensor()); }}});
}

}  // namespace halfstep
