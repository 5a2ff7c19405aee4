#include "halfstep/nn/recurrent.h"

#include <cmath>

#include "halfstep/autograd/ops/composites.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/dropout.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"

namespace halfstep::nn {
namespace {

// Each gets the projections of the input and of the last h, (B, gates x hidden).

RecurrentState lstm_step(const Tensor& of_x, const Tensor& of_h, const RecurrentState& last) {
  const std::vector<Tensor> gates = chunk(of_x + of_h, 4, 1);  // Input, forget, cell and output.
  const Tensor c = sigmoid(gates[1]) * last.c + sigmoid(gates[0]) * tanh(gates[2]);
  return {sigmoid(gates[3]) * tanh(c), c};
}

RecurrentState gru_step(const Tensor& of_x, const Tensor& of_h, const RecurrentState& last) {
  const std::vector<Tensor> x = chunk(of_x, 3, 1);  // Reset, update and new.
  const std::vector<Tensor> h = chunk(of_h, 3, 1);
  const Tensor fresh = tanh(x[2] + sigmoid(x[0] + h[0]) * h[2]);
  return {fresh + sigmoid(x[1] + h[1]) * (last.h - fresh)};
}

constexpr const char* name_with(int gates) { return gates == 4 ? "LSTM" : "GRU"; }

}  // namespace

template <int Gates>
Recurrent<Gates>::Recurrent(std::int64_t inputs, std::int64_t hidden, const Options& options) : options_(options) {
  require(inputs > 0 && hidden > 0 && options.layers > 0, "{}: its sizes and layers must be above 0, got {}, {} and {}",
          name_with(Gates), inputs, hidden, options.layers);
  require_fraction(name_with(Gates), "dropout", options.dropout);
  const std::int64_t directions = options.bidirectional ? 2 : 1;
  const double bound = 1 / std::sqrt(static_cast<double>(hidden));
  for (std::int64_t i = 0; i < options.layers * directions; ++i) {
    const auto add = [&](const char* name, const Shape& shape) {
      const std::string whole = fmt::format("{}_l{}{}", name, i / directions, i % directions == 1 ? "_reverse" : "");
      return this->add_parameter(whole, rand(shape) * (2 * bound) - bound);
    };
    weights_.push_back({add("weight_ih", {Gates * hidden, i < directions ? inputs : directions * hidden}),
                        add("weight_hh", {Gates * hidden, hidden}),
                        options.bias ? add("bias_ih", {Gates * hidden}) : Tensor(),
                        options.bias ? add("bias_hh", {Gates * hidden}) : Tensor()});
  }
}

template <int Gates>
RecurrentOutput Recurrent<Gates>::run(const Weights& weights, const Tensor& x, RecurrentState state, bool is_reversed) {
  std::vector<Tensor> steps = unbind(linear(x, weights.input, weights.input_bias), 1);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    Tensor& step = steps[is_reversed ? steps.size() - 1 - i : i];
    state = (Gates == 4 ? lstm_step : gru_step)(step, linear(state.h, weights.hidden, weights.hidden_bias), state);
    step = state.h;
  }
  return {stack(steps, 1), state};
}

template <int Gates>
RecurrentOutput Recurrent<Gates>::forward(const Tensor& x, const RecurrentState& start) const {
  const typename Recurrent::Scope scope(*this);
  const Tensor& first = weights_[0].input;
  require(x.dim() == 3 && x.size(1) > 0 && x.size(2) == first.size(1),
          "{}: needs sequences (B, T, {}) with T above 0, got {}", name_with(Gates), first.size(1), x.shape());
  require(Gates == 4 || !start.c.defined(), "GRU: its state is h alone");
  const Shape shape = {std::ssize(weights_), x.size(0), first.size(0) / Gates};
  const auto layers_of = [&](const Tensor& given) {
    if (!given.defined()) return unbind(zeros(shape, {first.dtype(), first.device()}));
    require(given.shape() == shape, "{}: its state must have shape {}, got {}", name_with(Gates), shape, given.shape());
    return unbind(given);
  };
  std::vector<Tensor> h = layers_of(start.h);
  std::vector<Tensor> c = layers_of(start.c);
  const std::size_t directions = options_.bidirectional ? 2 : 1;
  Tensor y = x;
  for (std::size_t layer = 0; layer < weights_.size(); layer += directions) {
    if (layer > 0) y = dropout(y, options_.dropout, this->is_training());
    std::vector<Tensor> outputs;
    for (std::size_t i = layer; i < layer + directions; ++i) {
      const auto [output, last] = run(weights_[i], y, {h[i], c[i]}, i > layer);
      outputs.push_back(output);
      h[i] = last.h;
      c[i] = last.c;
    }
    y = directions == 1 ? outputs[0] : cat(outputs, 2);
  }
  return {y, {stack(h), Gates == 4 ? stack(c) : Tensor()}};
}

template class Recurrent<3>;
template class Recurrent<4>;

}  // namespace halfstep::nn
