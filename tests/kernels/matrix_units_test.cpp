// The kernels for tensor cores and for AMX, at sizes that are no multiple of their tiles.
#include "halfstep/kernels/cpu/amx/weight_gradient.h"
#include "halfstep/tests/support.h"

namespace test {
namespace {

Tensor draw_exact(const hs::Shape& shape) { return hs::cast(hs::randint(-32, 33, shape), hs::float64) / 32; }

using Attend = std::function<Tensor(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias)>;

/// The result, its gradients, and theirs along fixed directions. `drawn` has q, k, v and the bias.
std::vector<Tensor> two_derivatives(const Attend& attend, const std::vector<Tensor>& drawn, hs::Device device,
                                    hs::DType dtype) {
  const auto place = [&](const Tensor& t) { return hs::clone(hs::to(hs::cast(t, dtype), device)); };
  std::vector<Tensor> x;
  x.reserve(drawn.size() + 1);
  for (const Tensor& t : drawn) x.push_back(place(t).set_requires_grad());
  hs::manual_seed(1);
  const Tensor y = attend(x[0], x[1], x[2], x[3]);
  const Tensor g = place(draw_exact(y.shape())).set_requires_grad();
  std::vector<Tensor> all = hs::grad(y, x, {.grad_outputs = {g}, .create_graph = true});
  std::vector<Tensor> directions;
  directions.reserve(all.size());
  for (const Tensor& t : all) directions.push_back(hs::cast(place(draw_exact(t.shape())), t.dtype()));
  x.push_back(g);
  for (const Tensor& t : hs::grad(all, x, {.grad_outputs = directions})) all.push_back(t);
  all.push_back(y);
  return all;
}

}  // namespace

TEST_CASE("16-bit attention and its two derivatives match FP64 across tiles", "[device]") {
  FOR_EACH_DEVICE();
  const hs::DType dtype = GENERATE(hs::float16, hs::bfloat16);
  const auto [queries, keys, depth, is_causal] =
      GENERATE(std::tuple(70, 99, 64, false), std::tuple(131, 67, 20, true), std::tuple(33, 130, 72, true));
  INFO(dtype << ", " << queries << " by " << keys << " by " << depth);
  // Every score of the second query is very negative, the third sees no key, and the fourth none of the first tile.
  const Tensor query = hs::unsqueeze(hs::arange(queries), 1);
  const Tensor visible = (query != 2) & ((query != 3) | (hs::arange(keys) > 40)) & (hs::rand({queries, keys}) > 0.1);
  const Tensor bias = hs::where(query == 1, -8192, draw_exact({2, queries, keys}));
  const std::vector drawn = {hs::where(query == 1, 0, draw_exact({1, 2, queries, depth})),
                             draw_exact({1, 1, keys, depth}), draw_exact({1, 1, keys, depth}), bias};
  const Attend attend = [&, causal = is_causal](const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& b) {
    hs::AttentionOptions options{.attn_mask = hs::to(visible, q.device()), .dropout_p = 0.2, .is_causal = causal};
    options.bias = b;
    options.enable_gqa = true;
    options.causal_offset = causal ? 45 : 0;
    return hs::scaled_dot_product_attention(q, k, v, options);
  };
  const std::vector<Tensor> expected = two_derivatives(attend, drawn, {}, hs::float64);
  const std::vector<Tensor> actual = two_derivatives(attend, drawn, device, dtype);
  const std::vector<Tensor> again = two_derivatives(attend, drawn, device, dtype);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    INFO("tensor " << i);
    CHECK(relative_error({actual[i]}, {expected[i]}) < (dtype == hs::float16 ? 0x1p-11 : 0x1p-8));
    CHECK(relative_error({actual[i]}, {again[i]}) == 0);
  }
}

TEST_CASE("attention and its two derivatives take memory that is linear in the length", "[device]") {
  FOR_EACH_DEVICE();
  const auto peak = [&](std::int64_t length) {
    const Tensor x = hs::randn({1, 1, length, 32}, {hs::bfloat16, device, true});
    return peak_of(device, [&] {
      const Tensor y = hs::scaled_dot_product_attention(x, x, x, {.is_causal = true});
      const Tensor first = hs::grad(y, {x}, {.grad_outputs = {hs::detach(x)}, .create_graph = true})[0];
      hs::grad(first, {x}, {.grad_outputs = {hs::detach(first)}});
    });
  };
  CHECK(peak(512) < 2.2 * peak(256));
}

TEST_CASE("AMX's weight gradient matches FP64, on the plain tiles and on any real ones", "[kernels]") {
  namespace amx = hs::kernels::cpu::amx;
  using hs::kernels::Axis;
  hs::manual_seed(0);
  const auto [batch, channels, filters, height, width] = GENERATE(
      std::tuple(33, 32, 64, Axis{5, 3, 1, 1}, Axis{4, 3, 1, 1}), std::tuple(7, 64, 160, Axis{5, 1, 2}, Axis{3, 1, 2}),
      std::tuple(2, 96, 32, Axis{9, 3, 2, 2, 2}, Axis{47, 2, 5}), std::tuple(1, 32, 32, Axis{1, 1, 1, 2}, Axis{2, 2}));
  const hs::kernels::Convolution problem{
      hs::kernels::Convolution::Result::w, hs::bfloat16, batch, channels, filters, 1, height, width};
  const auto as_image = [](const Tensor& t) { return hs::permute(t, {0, 3, 1, 2}); };
  const Tensor x = draw_exact({batch, height.input, width.input, channels});
  const Tensor dy = draw_exact({batch, height.output(), width.output(), filters});
  const Tensor w = hs::zeros({filters, height.kernel, width.kernel, channels}, {hs::float64, {}, true});
  const Tensor y = hs::conv2d(as_image(x), as_image(w),
                              {.stride = {height.stride, width.stride},
                               .padding = {height.padding, width.padding},
                               .dilation = {height.dilation, width.dilation}});
  const Tensor expected = hs::cast(hs::grad(y, {w}, {.grad_outputs = {as_image(dy)}})[0], hs::bfloat16);
  for (const bool on_hardware : {false, amx::is_usable()}) {
    const Tensor actual = hs::ones(w.shape(), {.dtype = hs::bfloat16});
    const Tensor narrow_x = hs::cast(x, hs::bfloat16);
    const Tensor narrow_dy = hs::cast(dy, hs::bfloat16);
    amx::weight_gradient(problem, narrow_x.data(), actual.data(), narrow_dy.data(), on_hardware);
    check_close(actual, expected, 0);

    // An infinity reaches its own filter, and no other.
    hs::assign(hs::select(narrow_dy, 3, 1), hs::full({}, inf));
    amx::weight_gradient(problem, narrow_x.data(), actual.data(), narrow_dy.data(), on_hardware);
    CHECK(!hs::all_finite(hs::select(actual, 0, 1)));
    check_close(hs::slice(actual, 0, 2), hs::slice(expected, 0, 2), 0);
  }
}

}  // namespace test
