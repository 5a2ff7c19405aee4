// Policies and training modes reach a model however it is entered, or say why they cannot.
#include "halfstep/tests/support.h"

namespace test {
namespace {

struct Doubler : hs::nn::Layer<Doubler> {
  static Tensor forward(const Tensor& x) { return hs::matmul(x, 2 * hs::ones({2, 2})); }
};

struct TwoDoors : hs::nn::Layer<TwoDoors> {
  TwoDoors() {
    add("body", body);
    add("doubler", doubler);
    add("head", head);
  }
  Tensor forward(const Tensor& x) const { return head(body(x)); }
  Tensor predict(const Tensor& x) const { return head.forward(body.forward(x)); }
  Tensor doubled(const Tensor& x) const { return Doubler::forward(body(x)); }

  hs::nn::Linear body{2, 2};
  Doubler doubler;
  hs::nn::Linear head{2, 2};
};

struct ForgetsDropout : hs::nn::Layer<ForgetsDropout> {
  Tensor forward(const Tensor& x) const { return dropout(x); }

  hs::nn::Dropout dropout;
};

}  // namespace

TEST_CASE("keep_fp32 is followed by whichever method a model is entered") {
  TwoDoors model;
  const Tensor x = hs::ones({1, 2});
  const hs::amp::Policy policy = hs::amp::Policy().keep_fp32("head");
  const auto autocast = GENERATE(false, true) ? hs::amp::initialize(model, policy).autocast()
                                              : hs::amp::Autocast(hs::float16, {.policy = policy});
  for (const Tensor& y : {model(x), model.forward(x), model.predict(x), model.head(x), model.head.forward(x)}) {
    CHECK(y.dtype() == hs::float32);
  }
  CHECK(model.body.forward(x).dtype() == hs::float16);
}

TEST_CASE("keep_fp32 for a user's layer that is never called is an error") {
  TwoDoors model;
  hs::optim::SGD optimizer(model.parameters());
  const auto amp = hs::amp::initialize(model, hs::amp::Policy().keep_fp32("doubler"));
  check_error([&] { optimizer.step(amp, [&] { return hs::sum(model.doubled(hs::ones({1, 2}))); }); },
              {"keep_fp32", "'doubler'", "layer(x) in place of layer.forward(x)"});
}

TEST_CASE("a rule for an op that autocast never sees is an error") {
  check_error([] { hs::amp::Policy().set_rule("conv2d_weight", hs::amp::Rule::fp32); },
              {"set_rule", "only backward passes", "Name the op"});
  check_error([] { hs::amp::Policy().keep_fp32("*:relu_backward"); }, {"keep_fp32", "only backward passes"});

  const hs::amp::Autocast autocast(hs::float16,
                                   {.policy = hs::amp::Policy().set_rule("rms_norm", hs::amp::Rule::fp32)});
  CHECK(hs::nn::RMSNorm(2, {.feeds_matmul = true})(hs::ones({1, 2})).dtype() == hs::float32);
}

TEST_CASE("a Dropout that was never added is an error after eval") {
  ForgetsDropout model;
  model.eval();
  check_error([&] { model(hs::ones({4})); }, {"never added", "eval()", "add(\"name\", layer)"});
}

}  // namespace test
