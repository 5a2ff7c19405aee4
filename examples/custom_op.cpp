// An op with a kernel of your own: the inverse hyperbolic sine, on raw FP32 data.
#include <halfstep/halfstep.h>

#include <cmath>
#include <iostream>

namespace hs = halfstep;

// For a GPU, launch a kernel on `hs::cuda_stream(x.device())` with the same two pointers.
template <class T>
hs::Tensor asinh_kernel(const hs::Tensor& x) {
  hs::Tensor y = hs::zeros(x.shape(), {.dtype = x.dtype()});
  const T* in = hs::data_ptr<const T>(x);
  T* out = hs::data_ptr<T>(y);
  for (std::int64_t i = 0; i < x.numel(); ++i) out[i] = std::asinh(in[i]);
  return y;
}

int main() {
  using Tensors = std::vector<hs::Tensor>;
  const hs::CustomOp asinh({
      .name = "asinh",
      .rule = hs::amp::Rule::fp32,
      .forward =
          [](const Tensors& x) {
            const hs::Tensor dense = hs::contiguous(x[0]);
            return dense.dtype() == hs::float64 ? asinh_kernel<double>(dense) : asinh_kernel<float>(dense);
          },
      .derivative = [](const Tensors& x, const hs::Tensor& /*y*/,
                       const hs::Tensor& dy) { return Tensors{dy * hs::rsqrt(1 + x[0] * x[0])}; },
      .keeps_result = false,
  });
  hs::gradcheck(asinh, {hs::randn({5}, {.dtype = hs::float64, .requires_grad = true})}, {.order = 3});

  // AdaHessian differentiates it twice, and Autocast widens the linear layer's FP16 result for it.
  const hs::Tensor x = hs::randn({256, 2});
  const hs::Tensor y = asinh(hs::linear(x, hs::tensor({1, -2}, {1, 2})));
  hs::nn::Linear layer(2, 1);
  hs::optim::AdaHessian optimizer(layer.parameters());
  const hs::amp::Autocast autocast(hs::float16);
  const auto loss_of = [&] { return hs::mse_loss(asinh(layer(x)), y); };
  for (int step = 0; step < 200; ++step) {
    optimizer.backward(loss_of());
    optimizer.step();
  }
  for (const hs::amp::TracedOp& op : hs::amp::trace(loss_of).ops) std::cout << op.op << " gives " << op.output << '\n';
  std::cout << "loss " << loss_of().item() << '\n';
}
