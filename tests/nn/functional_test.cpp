#include "halfstep/tests/support.h"

namespace test {
namespace {

Tensor wave(const hs::Shape& shape, double speed, hs::Device device, hs::DType dtype) {
  const Tensor values = hs::sin(speed * hs::arange(shape.numel(), {.dtype = hs::float64}) + 1);
  return hs::to(hs::cast(hs::reshape(values, shape), dtype), device);
}

/// As in tests/peer/maml.py.
struct TiedNet : hs::nn::Sequential {
  TiedNet(hs::Device device, hs::DType dtype) {
    const Tensor weight = emplace<hs::nn::Linear>(3, 3).weight;
    emplace<hs::nn::BatchNorm1d>(3);
    append(hs::tanh);
    emplace<hs::nn::Linear>(weight);
    to(device, dtype);
    double speed = 0.7;
    for (const Tensor& p : parameters()) hs::assign(p, wave(p.shape(), speed++, device, dtype));
  }
};

}  // namespace

TEST_CASE("MAML's meta-gradient through functional_call is PyTorch's, with batch norm and a tied weight", "[device]") {
  FOR_EACH_DEVICE();
  const hs::DType dtype = GENERATE(hs::float64, hs::float16);
  const bool recomputes = GENERATE(false, true);
  const hs::DType wide = hs::detail::widened(dtype);
  TiedNet model(device, wide);
  const hs::amp::GradScaler scaler;
  const hs::amp::Autocast autocast(hs::float16);
  const auto loss_with = [&](const hs::StateDict& weights, double speed) {
    const hs::nn::WithParameters guard(model, weights);
    const Tensor x = wave({5, 3}, speed, device, wide);
    return hs::mse_loss(recomputes ? hs::checkpoint(model, x) : model(x), wave({5, 3}, 2 * speed, device, wide));
  };
  const std::vector<Tensor> inner = scaler.grad(loss_with({}, 1.3), model.parameters(), {.create_graph = true});
  hs::StateDict adapted;
  for (std::size_t i = 0; const auto& [name, weight] : model.named_parameters()) {
    adapted[name] = weight - 0.4 * inner[i++];
  }
  std::vector<Tensor> meta = scaler.grad(loss_with(adapted, 0.9), model.parameters());
  for (Tensor& gradient : meta) gradient = hs::flatten(gradient);
  const double error = dtype == hs::float64 ? 1e-9 : 2e-3;
  check_close(hs::cat(meta),
              {0.1448315662, -0.0854480889, 0.0597359978, 0.0366194770, 0.1992460319, -0.1047633320, -0.1221052139,
               0.0253767903, -0.0396637284, 0, 0, 0, 0.2143763253, -0.1339051453, 0.0027667569, -0.0088644658,
               0.1151813070, 0.1183460543},
              error);
  check_close(model.state_dict().at("1.running_var"), {1.1772429522, 1.0567434206, 0.9608240630}, error);
}

TEST_CASE("functional_call leaves the model as it was, and refuses what it cannot place") {
  TiedNet model({}, hs::float32);
  const Tensor x = hs::randn({5, 3});
  const hs::StateDict before = model.state_dict();
  hs::StateDict given = model.state_dict();
  const auto amp = hs::amp::initialize(model, {}, {hs::float32});
  amp.run([&] { return hs::nn::functional_call(model, given, x); });  // It puts batch norm's update off.
  CHECK(given.at("1.num_batches_tracked").item() == 1);

  const auto call = [&](const hs::StateDict& weights) {
    return [=, &model] { hs::nn::functional_call(model, weights, x); };
  };
  check_error(call({{"0.wieght", hs::ones({3, 3})}}), {"no parameter or buffer '0.wieght'", "0.weight"});
  check_error(call({{"0.bias", hs::ones({4})}}), {"'0.bias' has shape (4)"});
  check_error(call({{"0.weight", hs::ones({3, 3})}, {"3.weight", hs::zeros({3, 3})}}), {"ties", "Give only one"});
  check_error(call({{"0.bias", hs::ones({3}, {.dtype = hs::float64})}}), {"one dtype"});
  check_identical(model.state_dict(), before);
  CHECK(std::ranges::all_of(model.parameters(), &Tensor::requires_grad));
}

TEST_CASE("jvp matches finite differences, in FP16 too, and can be differentiated", "[device]") {
  FOR_EACH_DEVICE();
  const auto f = [](const std::vector<Tensor>& x) { return hs::tanh(hs::matmul(x[0], x[1])); };
  const std::vector x = {wave({4, 5}, 1, device, hs::float64), wave({5, 3}, 2, device, hs::float64) / 4};
  const std::vector t = {wave({4, 5}, 3, device, hs::float64), wave({5, 3}, 4, device, hs::float64)};
  const auto at = [&](double step) { return f({x[0] + step * t[0], x[1] + step * t[1]}); };
  const Tensor expected = (at(1e-6) - at(-1e-6)) / 2e-6;
  const auto [value, tangent] = hs::jvp(f, x, t);
  check_close(value, at(0), 0);
  check_close(tangent, expected, 1e-8);
  CHECK(!value.requires_grad());
  {
    const hs::NoGrad no_grad;
    const hs::amp::Autocast autocast(hs::float16);
    const auto narrow = [](const Tensor& wide) { return hs::cast(wide, hs::float32); };
    const Tensor tiny = hs::jvp(f, {narrow(x[0]), narrow(x[1])}, {narrow(1e-9 * t[0]), narrow(1e-9 * t[1])}).tangent;
    CHECK(relative_error({1e9 * tiny}, {expected}) < 0x1p-9);
  }

  // The second output ignores its inputs, and the same tensor is both of them.
  const Tensor w = parameter({2}, device);
  const auto both = [](const std::vector<Tensor>& in) {
    return std::vector{in[0] * in[0] * in[1], hs::ones_like(in[0])};
  };
  const std::vector<Tensor> rates =
      hs::jvp(both, {w, w}, {hs::ones_like(w), hs::zeros_like(w)}, {.create_graph = true}).tangent;
  check_close(rates[0], Values{8});
  check_close(rates[1], Values{0});
  check_close(hs::grad(rates[0], {w})[0], Values{8});
  check_close(hs::jvp([](const Tensor& a) { return a * a; }, w, w).tangent, Values{8});
  check_error([&] { hs::jvp(f, x, {t[1], t[0]}); }, {"input 0 has shape (4, 5)"});
}

}  // namespace test
