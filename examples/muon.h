// Muon (Jordan et al., 2024): momentum, made nearly orthogonal, so that every direction of a matrix moves equally far.
// The defaults are those of torch.optim.Muon. Give biases and gains to another optimizer.
#pragma once

#include <halfstep/halfstep.h>

#include <algorithm>
#include <cmath>

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
};

class Muon : public halfstep::optim::Optimizer {
 public:
  using Tensor = halfstep::Tensor;

  explicit Muon(const std::vector<Tensor>& matrices, const MuonOptions& options = {})
      : Optimizer(matrices,
                  {.name = "Muon", .lr = options.lr, .weight_decay = options.weight_decay, .capturable = true}),
        momentum_(options.momentum) {
    if (std::ranges::any_of(matrices, [](const Tensor& w) { return w.dim() < 2; })) {
      throw halfstep::Error("Muon: it takes matrices and convolution weights. Give vectors to AdamW.");
    }
  }

 private:
  // Five Newton-Schulz steps, each a polynomial that pushes all singular values towards 1.
  static Tensor orthogonalise(const Tensor& matrix) {
    if (matrix.size(0) > matrix.size(1)) return transpose(orthogonalise(transpose(matrix, 0, 1)), 0, 1);
    Tensor x = matrix / maximum(norm(matrix), 1e-7);
    for (int step = 0; step < 5; ++step) {
      const Tensor gram = matmul(x, transpose(x, 0, 1));
      x = 3.4445 * x + matmul(-4.775 * gram + 2.0315 * matmul(gram, gram), x);
    }
    return x;
  }

  void update(const std::vector<halfstep::optim::Update>& updates) override {
    for (const halfstep::optim::Update& u : updates) {
      const Tensor mean = u.state("momentum");
      assign(mean, lerp(u.gradient, mean, momentum_));
      // Nesterov's look-ahead. A convolution's weight is a matrix with a row for each output channel.
      const Tensor ahead = flatten(lerp(u.gradient, mean, momentum_), 1);
      const double gain =
          std::sqrt(std::max(1.0, static_cast<double>(ahead.size(0)) / static_cast<double>(ahead.size(1))));
      const Tensor direction = reshape(gain * orthogonalise(ahead), u.parameter.shape());
      assign(u.parameter, u.parameter - u.lr_on_device() * (direction + u.weight_decay * u.parameter));
    }
  }

  double momentum_;
};
