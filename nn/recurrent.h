// PyTorch's recurrent layers, with its names and `batch_first=True`. Sequences are (B, T, width), and a state is
// (layers x directions, B, hidden). Under autocast only the matmuls and the gates are 16-bit, and the state is FP32.
#pragma once

#include <cstdint>
#include <vector>

#include "halfstep/nn/module.h"

namespace halfstep::nn {

struct RecurrentOptions {
  std::int64_t layers = 1;
  bool bias = true;
  /// Between the layers.
  double dropout = 0;
  bool bidirectional = false;
};

struct RecurrentState {
  Tensor h = {};
  /// An LSTM's cells.
  Tensor c = {};
};

struct RecurrentOutput {
  /// (B, T, directions x hidden), of the last layer.
  Tensor output;
  RecurrentState state;
};

/// An LSTM has four gates, and a GRU three.
template <int Gates>
class Recurrent : public Layer<Recurrent<Gates>> {
 public:
  using Options = RecurrentOptions;

  Recurrent(std::int64_t inputs, std::int64_t hidden, const Options& options = {});
  /// A state that is not given is zeros.
  RecurrentOutput forward(const Tensor& x, const RecurrentState& start = {}) const;

 private:
  struct Weights {
    Tensor input;
    Tensor hidden;
    Tensor input_bias;
    Tensor hidden_bias;
  };

  static RecurrentOutput run(const Weights& weights, const Tensor& x, RecurrentState state, bool is_reversed);

  std::vector<Weights> weights_;
  Options options_;
};

using LSTM = Recurrent<4>;
using GRU = Recurrent<3>;

}  // namespace halfstep::nn
