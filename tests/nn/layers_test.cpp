#include <cmath>

#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("containers name their layers as PyTorch does", "[nn]") {
  hs::nn::ModuleList<hs::nn::Sequential> list;
  hs::nn::Sequential& net = list.emplace();
  const hs::nn::Linear& first = net.emplace<hs::nn::Linear>(3, 3);
  net.append(hs::relu);
  const hs::nn::Linear& tied = net.emplace<hs::nn::Linear>(first.weight);
  list.freeze("0.0.bias");
  const Tensor x = hs::randn({2, 3});
  check_close(list[0](x), tied(hs::relu(first(x))), 0);
  CHECK(list.module_names() == std::vector<std::string>{"0", "0.0", "0.2"});
  check_contains(list.summary(),
                 {"0.0.weight  (3, 3)", "3  frozen", "0.2.weight  tied to 0.0.weight", "12 parameters, 9 trainable"});
}

TEST_CASE("multi-head attention is each head's attention, side by side", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::MultiheadAttention layer(6, 2, {.is_causal = true});
  hs::nn::init::normal(layer.in_proj_bias);
  layer.to(device, hs::float64);
  const Tensor x = hs::randn({2, 4, 6}, {hs::float64, device, true});
  const std::vector<Tensor> qkv = hs::split(hs::linear(x, layer.in_proj_weight, layer.in_proj_bias), 3, -1);
  const Tensor hidden = hs::tril(hs::ones({4, 4}, {.device = device})) == 0;
  std::vector<Tensor> heads;
  for (std::size_t h = 0; h < 2; ++h) {
    const Tensor scores = hs::matmul(qkv[h], hs::transpose(qkv[2 + h], 1, 2)) / std::sqrt(3);
    heads.push_back(hs::matmul(hs::softmax(hs::masked_fill(scores, hidden, -inf), -1), qkv[4 + h]));
  }
  check_close(layer(x), layer.out_proj(hs::cat(heads, -1)), 1e-12);
  check_error([&] { layer(hs::select(x, 0, 0)); }, {"(B, T, 6)"});
  check_error([] { const hs::nn::MultiheadAttention odd(6, 4); }, {"4 heads do not divide a width of 6"});
}

TEST_CASE("a transposed convolution undoes a convolution's change of size, and adds its bias", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::ConvTranspose2d up(4, 6, 3, {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2});
  up.to(device);
  const Tensor large = hs::zeros({2, 6, 8, 10}, {.device = device, .requires_grad = true});
  const Tensor small = hs::randn({2, 4, 4, 5}, {.device = device});
  const Tensor down = hs::conv2d(large, up.weight, {.stride = 2, .padding = 1, .groups = 2});
  check_close(up(small), hs::grad(down, {large}, {.grad_outputs = {small}})[0] + hs::reshape(up.bias, {6, 1, 1}));
}

TEST_CASE("norms and convolutions of sequences train in FP16 with AdaHessian", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::Sequential net;
  net.emplace<hs::nn::Conv1d>(2, 4, 3, hs::nn::Conv1dOptions{.bias = false});
  net.emplace<hs::nn::BatchNorm1d>(4);
  net.append(hs::silu);
  net.emplace<hs::nn::GroupNorm>(2, 4);
  net.append([](const Tensor& x) { return hs::flatten(x, 1); });
  net.emplace<hs::nn::LayerNorm>(12);
  net.emplace<hs::nn::Linear>(12, 1);
  net.to(device);
  const Tensor x = hs::randn({16, 2, 5}, {.device = device});
  const Tensor y = hs::unsqueeze(hs::mean(x, {1, 2}), 1) > 0;
  hs::optim::AdaHessian optimizer(net.parameters(), {}, hs::amp::GradScaler({.init_scale = 256}));
  const auto amp = hs::amp::initialize(net, {}, {.scaler = hs::amp::GradScalerOptions{.init_scale = 256}});
  const auto step = [&] {
    return optimizer.step(amp, [&] { return hs::binary_cross_entropy_with_logits(net(x), y); }).loss();
  };
  const double first = step();
  for (int i = 0; i < 10; ++i) step();
  CHECK(step() < first / 2);
  check_error([&] { hs::nn::BatchNorm1d(2)(hs::ones({2, 2, 2, 2})); }, {"BatchNorm1d", "(N, C) or (N, C, L)"});
}

TEST_CASE("initial values have their variances", "[nn]") {
  hs::manual_seed(0);
  const hs::nn::Conv2d layer(40, 80, 3);
  const auto check_variance = [&](double expected) {
    check_close(hs::mean(layer.weight * layer.weight), {expected}, 0, 0.03);
  };
  hs::nn::init::xavier_uniform(layer.weight, 2);
  check_variance(4 * 2.0 / (360 + 720));
  hs::nn::init::xavier_normal(layer.weight);
  check_variance(2.0 / (360 + 720));
  hs::nn::init::kaiming_uniform(layer.weight);
  check_variance(2.0 / 360);
  hs::nn::init::kaiming_normal(layer.weight, {.fan_out = true});
  check_variance(2.0 / 720);
  check_error([&] { hs::nn::init::kaiming_normal(layer.bias); }, {"a matrix or a convolution's weight"});
  check_error([&] { hs::nn::init::constant(layer.bias, nan); }, {"not finite"});
}

TEST_CASE("LSTM and GRU give PyTorch's values", "[device]") {
  FOR_EACH_DEVICE();
  // The parameters are sines, in the order of their names. It returns an output, some last states and a gradient.
  const auto results = [&](auto&& layer) {
    hs::StateDict state = layer.state_dict();
    double shift = 0;
    for (auto& [name, tensor] : state) {
      tensor = hs::reshape(hs::sin(hs::arange(tensor.numel()) + shift++), tensor.shape());
    }
    layer.load_state_dict(state);
    layer.to(device);
    const Tensor x = hs::reshape(hs::cos(hs::arange(12, {.device = device})), {1, 4, 3}).set_requires_grad();
    const auto [y, last] = layer(x);
    return hs::cat({hs::index(y, {0, 1}), hs::index(last.h, {hs::Slice{}, 0, 0}),
                    hs::index(hs::grad(hs::sum(y), {x})[0], {0, 0})});
  };
  const hs::nn::RecurrentOptions options{.layers = 2, .bidirectional = true};
  check_close(results(hs::nn::LSTM(3, 2, options)),
              {-0.488038, -0.109556, -0.465799, 0.019673, 0.131981, -0.074597, -0.509761, -0.459324, -0.407939,
               -0.147253, 0.248817},
              5e-6);
  check_close(results(hs::nn::GRU(3, 2, options)),
              {-0.520367, -0.306634, -0.687275, 0.022182, 0.137056, -0.010538, -0.562295, -0.613109, 0.583519,
               -0.202066, -0.801872},
              5e-6);

  const hs::nn::LSTM lstm(3, 2);
  const Tensor x = hs::randn({2, 5, 3});
  check_close(lstm(hs::slice(x, 1, 2), lstm(hs::slice(x, 1, 0, 2)).state).state.c, lstm(x).state.c);
  check_error([&] { lstm(x, hs::nn::RecurrentState{hs::zeros({2, 2})}); }, {"LSTM", "(1, 2, 2)", "(2, 2)"});
}

TEST_CASE("containers take braced options, and functions that have default ones") {
  hs::nn::Sequential net;
  CHECK_FALSE(net.emplace<hs::nn::Conv2d>(1, 2, 3, {.padding = 1, .bias = false}).bias.defined());
  net.append(hs::gelu);
  net.append(hs::gelu, {.approximate = true});
  net.emplace<hs::nn::LayerNorm>(4, {.eps = 0.1});
  CHECK(net(hs::ones({1, 1, 4, 4})).shape() == hs::Shape{1, 2, 4, 4});
  hs::nn::ModuleList<hs::nn::Linear> list;
  CHECK_FALSE(list.emplace(3, 4, {.bias = false}).bias.defined());
}

}  // namespace test
