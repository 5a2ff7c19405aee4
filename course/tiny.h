// Mixed-precision training in one file: FP16, a tensor, a cast table, a tape that gives gradients of gradients, a loss
// scaler and AdaHessian. It needs only the standard library. docs/course/00-one-file.md is the guide to it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace tiny {

// ---- Numbers (lesson 1) ----

enum class DType { fp16, fp32 };

// From 2^e to 2^(e + 1), FP16 has 2^10 evenly spaced numbers. Below 2^-14 the spacing stops shrinking.
inline float round_to_fp16(float x) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int exponent = std::max(std::ilogb(x), -14);
  const float gap = std::ldexp(1.0F, exponent - 10);
  const float rounded = std::nearbyint(x / gap) * gap;  // A tie goes to the even multiple.
  return std::abs(rounded) > 65504 ? std::copysign(INFINITY, x) : rounded;
}

// ---- Tensors (lesson 2) ----

struct Node;
using Tensor = std::shared_ptr<Node>;
using Tensors = std::vector<Tensor>;

// Given an op's inputs x, its result y and the gradient dy of that result, it returns a gradient for each input.
using Derivative = std::function<Tensors(const Tensors& x, const Tensor& y, const Tensor& dy)>;

// A matrix, and the op that made it. An FP16 matrix is held in floats that have been rounded to FP16.
struct Node {
  // A dimension of size 1 repeats, which is all that broadcasting is.
  float at(int i, int j) const { return data[(rows == 1 ? 0 : i) * cols + (cols == 1 ? 0 : j)]; }

  int rows = 0;
  int cols = 0;
  DType dtype = DType::fp32;
  std::vector<float> data = {};
  std::string op = "leaf";
  Tensors inputs = {};
  Derivative derivative = {};
};

// Every result is made here: each element is computed in FP32, and rounded once.
inline Tensor matrix(int rows, int cols, DType dtype, const std::function<float(int, int)>& element) {
  Tensor y = std::make_shared<Node>(Node{rows, cols, dtype});
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < cols; ++j) {
      const float value = element(i, j);
      y->data.push_back(dtype == DType::fp16 ? round_to_fp16(value) : value);
    }
  }
  return y;
}

inline Tensor full(int rows, int cols, float value, DType dtype = DType::fp32) {
  return matrix(rows, cols, dtype, [&](int, int) { return value; });
}

inline bool is_finite(const Tensor& x) {
  return std::all_of(x->data.begin(), x->data.end(), [](float value) { return std::isfinite(value); });
}

// Puts y on the tape.
inline Tensor record(const std::string& op, const Tensors& inputs, Tensor y, const Derivative& derivative) {
  y->op = op;
  y->inputs = inputs;
  y->derivative = derivative;
  return y;
}

// The gradient passes through unchanged, and `grad` gives it the dtype of x.
inline Tensor cast(const Tensor& x, DType dtype) {
  if (x->dtype == dtype) return x;
  const Tensor y = matrix(x->rows, x->cols, dtype, [&](int i, int j) { return x->at(i, j); });
  return record("cast", {x}, y, [](auto&, auto&, auto& dy) { return Tensors{dy}; });
}

// ---- The cast table (lesson 4) ----

enum class Rule { low, fp32, widest };

inline bool autocast = false;

// An op that has no row follows its widest input.
inline Rule rule_of(const std::string& op) {
  static const std::map<std::string, Rule> table = {{"matmul", Rule::low}, {"sum", Rule::fp32}, {"exp", Rule::fp32}};
  return autocast && table.contains(op) ? table.at(op) : Rule::widest;
}

// Every op begins here, and so computes on inputs of one dtype.
inline Tensors cast_inputs(const std::string& op, Tensors inputs) {
  DType dtype = DType::fp16;
  for (const Tensor& x : inputs) dtype = std::max(dtype, x->dtype);
  if (rule_of(op) == Rule::low) dtype = DType::fp16;
  if (rule_of(op) == Rule::fp32) dtype = DType::fp32;
  for (Tensor& x : inputs) x = cast(x, dtype);
  return inputs;
}

// ---- Ops (lessons 3, 10 and 11). Their derivatives are made of ops, and so can be differentiated too. ----

inline Tensor unary(const std::string& op, const Tensor& input, const std::function<float(float)>& f,
                    const Derivative& derivative) {
  const Tensor x = cast_inputs(op, {input})[0];
  const Tensor y = matrix(x->rows, x->cols, x->dtype, [&](int i, int j) { return f(x->at(i, j)); });
  return record(op, {x}, y, derivative);
}

inline Tensor binary(const std::string& op, const Tensor& a, const Tensor& b,
                     const std::function<float(float, float)>& f, const Derivative& derivative) {
  const auto fit = [](int m, int n) { return m == n || m == 1 || n == 1; };
  if (!fit(a->rows, b->rows) || !fit(a->cols, b->cols)) throw std::invalid_argument(op + ": shapes must broadcast");
  const Tensors x = cast_inputs(op, {a, b});
  const Tensor y = matrix(std::max(a->rows, b->rows), std::max(a->cols, b->cols), x[0]->dtype,
                          [&](int i, int j) { return f(x[0]->at(i, j), x[1]->at(i, j)); });
  return record(op, x, y, derivative);
}

inline Tensor operator+(const Tensor& a, const Tensor& b) {
  return binary("add", a, b, std::plus(), [](auto&, auto&, auto& dy) { return Tensors{dy, dy}; });
}

inline Tensor operator*(const Tensor& a, const Tensor& b) {
  return binary("mul", a, b, std::multiplies(), [](auto& x, auto&, auto& dy) { return Tensors{dy * x[1], dy * x[0]}; });
}

inline Tensor operator*(float c, const Tensor& x) {
  return unary("scale", x, [c](float v) { return c * v; }, [c](auto&, auto&, auto& dy) { return Tensors{c * dy}; });
}

inline Tensor operator-(const Tensor& a, const Tensor& b) { return a + -1 * b; }

inline Tensor exp(const Tensor& x) {
  return unary("exp", x, [](float v) { return std::exp(v); }, [](auto&, auto& y, auto& dy) { return Tensors{dy * y}; });
}

inline Tensor tanh(const Tensor& x) {
  return unary(
      "tanh", x, [](float v) { return std::tanh(v); },
      [](auto&, auto& y, auto& dy) { return Tensors{dy - dy * y * y}; });
}

inline Tensor transpose(const Tensor& x) {
  const Tensor y = matrix(x->cols, x->rows, x->dtype, [&](int i, int j) { return x->at(j, i); });
  return record("transpose", {x}, y, [](auto&, auto&, auto& dy) { return Tensors{transpose(dy)}; });
}

// a: (M, K), b: (K, N). As on a tensor core, the operands may be FP16 but the sum is FP32.
inline Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a->cols != b->rows) throw std::invalid_argument("matmul: inner sizes must agree");
  const Tensors in = cast_inputs("matmul", {a, b});
  const Tensor y = matrix(a->rows, b->cols, in[0]->dtype, [&](int i, int j) {
    float total = 0;
    for (int k = 0; k < a->cols; ++k) total += in[0]->at(i, k) * in[1]->at(k, j);
    return total;
  });
  return record("matmul", in, y, [](auto& x, auto&, auto& dy) {
    return Tensors{matmul(dy, transpose(x[1])), matmul(transpose(x[0]), dy)};
  });
}

// Sums along each dimension whose new size is 1. It is the derivative of broadcasting, and broadcasting is its own.
inline Tensor sum(const Tensor& input, int rows = 1, int cols = 1) {
  const Tensor a = cast_inputs("sum", {input})[0];
  std::vector<float> totals(static_cast<std::size_t>(rows * cols));
  for (int i = 0; i < a->rows; ++i) {
    for (int j = 0; j < a->cols; ++j) totals[i % rows * cols + j % cols] += a->at(i, j);
  }
  const Tensor y = matrix(rows, cols, a->dtype, [&](int i, int j) { return totals[i * cols + j]; });
  return record("sum", {a}, y,
                [](auto& x, auto&, auto& dy) { return Tensors{dy + full(x[0]->rows, x[0]->cols, 0, dy->dtype)}; });
}

// ---- The backward pass (lesson 3) ----

// Lists x after everything that it was computed from.
inline void sort_tape(const Tensor& x, std::set<Tensor>& seen, Tensors& order) {
  if (!seen.insert(x).second) return;
  for (const Tensor& input : x->inputs) sort_tape(input, seen, order);
  order.push_back(x);
}

// The gradient of the sum of `loss` for each of `weights`. The results are on the tape, like any other tensor.
inline Tensors grad(const Tensor& loss, const Tensors& weights) {
  std::set<Tensor> seen;
  Tensors order;
  sort_tape(loss, seen, order);
  std::reverse(order.begin(), order.end());

  const bool was_on = std::exchange(autocast, false);  // The forward pass has already chosen every dtype.
  std::map<Tensor, Tensor> gradient = {{loss, full(loss->rows, loss->cols, 1, loss->dtype)}};
  for (const Tensor& y : order) {
    if (y->inputs.empty()) continue;
    const Tensors terms = y->derivative(y->inputs, y, gradient.at(y));
    for (std::size_t i = 0; i < terms.size(); ++i) {
      // A gradient has the shape and the dtype of its tensor. This cast is where a small one is lost.
      const Tensor& x = y->inputs[i];
      const Tensor term = cast(sum(terms[i], x->rows, x->cols), x->dtype);
      gradient[x] = gradient.contains(x) ? gradient[x] + term : term;
    }
  }
  autocast = was_on;

  Tensors results;
  for (const Tensor& w : weights) results.push_back(gradient.contains(w) ? gradient[w] : full(w->rows, w->cols, 0));
  return results;
}

// ---- The loss scaler (lesson 5) ----

struct Scaler {
  // The true gradients, in FP32, or none at all if one overflowed.
  Tensors grad(const Tensor& loss, const Tensors& weights) {
    Tensors gradients = tiny::grad(scale * cast(loss, DType::fp32), weights);
    for (Tensor& g : gradients) g = (1 / scale) * cast(g, DType::fp32);
    if (!std::all_of(gradients.begin(), gradients.end(), is_finite)) {
      scale /= 2;
      clean_passes = 0;
      return {};
    }
    if (++clean_passes % 2000 == 0) scale *= 2;
    return gradients;
  }

  float scale = 65536;
  int clean_passes = 0;
};

// ---- The optimizer (lessons 6 and 8) ----

// A linear congruential generator, so that every platform draws the same numbers.
struct Random {
  // From -1 to 1.
  float uniform() {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return static_cast<float>(state >> 40) * 0x1p-23F - 1;
  }
  Tensor uniform(int rows, int cols) {
    return matrix(rows, cols, DType::fp32, [&](int, int) { return uniform(); });
  }
  Tensor signs(int rows, int cols) {
    return matrix(rows, cols, DType::fp32, [&](int, int) { return std::copysign(1.0F, uniform()); });
  }

  std::uint64_t state = 1;
};

// Adam, with the Hessian's diagonal where Adam has the gradient in v. The weights and both averages are FP32.
struct AdaHessian {
  // It returns false, and changes no weight, if either backward pass overflowed.
  bool step(const Tensor& loss) {
    const Tensors g = loss_scaler.grad(loss, weights);
    if (g.empty()) return false;

    // The gradient of g . z is Hz. For z of random signs, z * Hz is the diagonal of H on average.
    Tensors z;
    Tensor g_dot_z = full(1, 1, 0);
    for (const Tensor& gradient : g) {
      z.push_back(random.signs(gradient->rows, gradient->cols));
      g_dot_z = g_dot_z + sum(gradient * z.back());
    }
    Tensors diagonal = probe_scaler.grad(g_dot_z, weights);
    if (diagonal.empty()) return false;
    for (std::size_t p = 0; p < z.size(); ++p) diagonal[p] = z[p] * diagonal[p];
    update(g, diagonal);
    return true;
  }

  void update(const Tensors& gradients, const Tensors& diagonal) {
    ++steps;
    for (std::size_t p = 0; p < weights.size(); ++p) {
      for (std::size_t i = 0; i < weights[p]->data.size(); ++i) {
        auto& [m, v] = averages[{p, i}];
        const float g = gradients[p]->data[i];
        // Where the loss is flat, dividing by the curvature would throw the weight far away.
        const float d = std::max(std::abs(diagonal[p]->data[i]), std::abs(g) / max_update - eps);
        m = 0.9F * m + 0.1F * g;
        v = 0.999F * v + 0.001F * d * d;
        const float mean = m / (1 - std::pow(0.9F, steps));
        const float curvature = std::sqrt(v / (1 - std::pow(0.999F, steps)));
        weights[p]->data[i] -= lr * std::clamp(mean / (curvature + eps), -max_update, max_update);
      }
    }
  }

  Tensors weights;
  float lr = 0.15F;
  float eps = 1e-4F;
  float max_update = 2;
  Scaler loss_scaler = {};
  Scaler probe_scaler = {};
  Random random = {};
  float steps = 0;
  std::map<std::pair<std::size_t, std::size_t>, std::pair<float, float>> averages = {};
};

// ---- Training ----

// Fits a wave that is a millimetre high, in metres, and returns the loss before each step.
inline std::vector<float> train(bool in_fp16, float first_scale, int steps) {
  constexpr int points = 64;
  constexpr int hidden = 16;
  constexpr float millimetre = 1e-3F;
  Random random;
  const Tensor x = random.uniform(points, 1);
  const Tensor wave =
      matrix(points, 1, DType::fp32, [&](int i, int) { return millimetre * std::sin(3 * x->at(i, 0)); });
  const Tensors w = {random.uniform(1, hidden), random.uniform(1, hidden), random.uniform(hidden, 1)};

  // The loss is about 1e-6, so eps must be far smaller than usual.
  AdaHessian optimizer{.weights = w, .eps = 1e-12F, .loss_scaler = {first_scale}, .probe_scaler = {first_scale}};
  std::vector<float> losses;
  for (int step = 0; step < steps; ++step) {
    autocast = in_fp16;
    const Tensor y = matmul(tanh(matmul(x, w[0]) + w[1]), w[2]);
    const Tensor error = millimetre * cast(y, DType::fp32) - wave;
    const Tensor loss = (1.0F / points) * sum(error * error);
    autocast = false;
    optimizer.step(loss);
    losses.push_back(loss->data[0]);
  }
  return losses;
}

}  // namespace tiny
