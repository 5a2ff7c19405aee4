// What the op table's random inputs never meet: zeros, extremes, chance and mistakes.
#include <cmath>

#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("norms and losses have finite gradients where their formulas do not", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor zero = parameter({0, 0}, device);
  check_close(hs::grad(hs::norm(zero), {zero})[0], {0, 0});

  const Tensor log_q = parameter({-inf, std::log(0.5)}, device);
  const Tensor p = parameter({0, 1}, device);
  const Tensor divergence = hs::kl_div(hs::unsqueeze(log_q, 0), hs::unsqueeze(p, 0), {hs::Reduction::batchmean});
  check_close(divergence, {std::log(2)});
  check_close(hs::grad(divergence, {log_q})[0], {0, -1});

  const Tensor logits = parameter({-200, 200, 0, 30}, device);
  const Tensor losses =
      hs::binary_cross_entropy_with_logits(logits, hs::ones_like(logits), {.reduction = hs::Reduction::none});
  check_close(losses, {200, 0, std::log(2), std::exp(-30)}, 1e-30, 1e-6);
  const Tensor slope = hs::grad(hs::sum(losses), {logits}, {.create_graph = true})[0];
  check_close(slope, {-1, 0, -0.5, 0});
  check_close(hs::grad(hs::sum(slope), {logits})[0], {0, 0, 0.25, 0});
}

TEST_CASE("multinomial draws in proportion, and never a weight of zero", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor weights = hs::tensor({0, 1, 3, 0, 4, 0}, {6}, {.device = device});
  const auto shares = [&](const Tensor& drawn) {
    return hs::mean(hs::unsqueeze(drawn, 1) == hs::arange(6, {.device = device}), 0);
  };
  const Values expected = {0, 0.125, 0.375, 0, 0.5, 0};
  check_close(shares(hs::multinomial(weights, 4000, {.replacement = true})), expected, 0, 0.13);

  const Tensor orders = hs::multinomial(hs::expand(weights, {4000, 6}), 3);
  check_close(shares(hs::select(orders, 1, 0)), expected, 0, 0.13);
  check_close(hs::sum(orders, 1), Values(4000, 1 + 2 + 4));
  check_error([&] { hs::multinomial(weights, 4); }, {"3 weights above 0", "4 draws"});
  check_error([&] { hs::multinomial(weights - 1, 1); }, {"not negative"});
}

TEST_CASE("topk of everything sorts, and tells large integers apart", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor order = hs::randperm(300, {.device = device});
  check_close(hs::topk(order, 300, {.largest = false}).values, hs::arange(300));
  const std::vector<std::int64_t> large = {INT64_MAX - 1, INT64_MAX, INT64_MAX - 2};
  check_close(hs::topk(hs::tensor(large, {3}, {.device = device}), 2).indices, {1, 0});
}

TEST_CASE("ops that resize or choose name their mistakes", "[ops]") {
  const Tensor x = hs::ones({2, 4, 3, 3});
  check_error([&] { hs::topk(x, 4); }, {"topk", "0 to 3", "got 4"});
  check_error([&] { hs::pad(x, {1}); }, {"pad", "two amounts"});
  check_error([&] { hs::pad(x, {3, 0}, {hs::PadMode::reflect}); }, {"pad", "too short"});
  check_error([&] { hs::pad(x, {-2, -2}); }, {"pad", "crop more"});
  check_error([&] { hs::split(x, {1, 2}, 1); }, {"split", "add up to 3, not to 4"});
  check_error([&] { hs::interpolate(x, {}); }, {".size or .scale_factor"});
  check_error([&] { hs::avg_pool2d(x, 5); }, {"avg_pool2d", "does not fit"});
  check_error([&] { hs::group_norm(x, 3); }, {"group_norm", "3 groups"});
  check_error([&] { hs::conv1d(x, x); }, {"conv1d", "(N, C, L)"});
  check_error([&] { hs::conv_transpose2d(x, hs::ones({4, 1, 2, 2}), {.output_padding = 1}); }, {".output_padding"});
  check_error([&] { hs::l1_loss(hs::ones({3, 1}), hs::ones({3})); }, {"l1_loss", "must be equal"});
  check_error([&] { hs::cross_entropy(hs::ones({1, 3}), hs::arange(1), {.weight = hs::ones({2})}); },
              {".weight of shape (3)"});
}

}  // namespace test
