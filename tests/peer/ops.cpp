// Times each op, forward and backward, for ops.py to compare. It reads lines of "NAME SIZE LAYOUT".
#include <halfstep/halfstep.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>

namespace {

using namespace halfstep;

/// x and y have the case's shape, and w and `ids` its last dimension.
struct Inputs {
  Tensor x;
  Tensor y;
  Tensor w;
  Tensor mask;
  Tensor ids;
  /// Filters, of which the second is depthwise.
  Tensor full;
  Tensor thin;
};

enum class Kind : std::uint8_t { matrix, images, heads };

struct Case {
  Kind kind;
  std::function<Tensor(const Inputs&)> op;
};

std::map<std::string, Case> cases() {
  using In = const Inputs&;
  std::map<std::string, Case> all;
  for (const auto& [name, op] : std::map<std::string, Tensor (*)(const Tensor&)>{{"neg", neg},
                                                                                 {"abs", abs},
                                                                                 {"exp", exp},
                                                                                 {"expm1", expm1},
                                                                                 {"log", log},
                                                                                 {"log1p", log1p},
                                                                                 {"sqrt", sqrt},
                                                                                 {"rsqrt", rsqrt},
                                                                                 {"sin", sin},
                                                                                 {"cos", cos},
                                                                                 {"erf", erf},
                                                                                 {"floor", floor},
                                                                                 {"round", round},
                                                                                 {"tanh", tanh},
                                                                                 {"sigmoid", sigmoid},
                                                                                 {"softplus", softplus},
                                                                                 {"relu", relu},
                                                                                 {"silu", silu},
                                                                                 {"clone", clone}}) {
    all[name] = {Kind::matrix, [f = op](In i) { return f(i.x); }};
  }
  for (const auto& [name, op] : std::map<std::string, Tensor (*)(const Operand&, const Operand&)>{
           {"add", add}, {"mul", mul}, {"div", div}, {"pow", pow}, {"maximum", maximum}, {"lt", lt}}) {
    all[name] = {Kind::matrix, [f = op](In i) { return f(i.x, i.y); }};
  }
  constexpr Kind m = Kind::matrix;
  constexpr Kind images = Kind::images;
  // clang-format off
  all.insert({
      {"gelu", {m, [](In i) { return gelu(i.x); }}},
      {"gelu_tanh", {m, [](In i) { return gelu(i.x, {.approximate = true}); }}},
      {"leaky_relu", {m, [](In i) { return leaky_relu(i.x); }}},
      {"square", {m, [](In i) { return pow(i.x, 2); }}},
      {"clamp", {m, [](In i) { return clamp(i.x, 0.7, 1.2); }}},
      {"where", {m, [](In i) { return where(i.mask, i.x, i.y); }}},
      {"masked_fill", {m, [](In i) { return masked_fill(i.x, i.mask, 0); }}},
      {"lerp", {m, [](In i) { return lerp(i.x, i.y, 0.3); }}},
      {"add_row", {m, [](In i) { return i.x + i.w; }}},
      {"mul_row", {m, [](In i) { return i.x * i.w; }}},
      {"dropout", {m, [](In i) { return dropout(i.x, 0.1); }}},
      {"transpose", {m, [](In i) { return contiguous(transpose(i.x, 0, 1)) * 2; }}},
      {"sum", {m, [](In i) { return sum(i.x); }}},
      {"sum_rows", {m, [](In i) { return sum(i.x, 0); }}},
      {"mean", {m, [](In i) { return mean(i.x, 1); }}},
      {"var", {m, [](In i) { return var(i.x, 1); }}},
      {"norm", {m, [](In i) { return norm(i.x, 1); }}},
      {"amax", {m, [](In i) { return amax(i.x, 1); }}},
      {"argmax", {m, [](In i) { return argmax(i.x, 1); }}},
      {"any", {m, [](In i) { return any(i.mask, 1); }}},
      {"cumsum", {m, [](In i) { return cumsum(i.x, 1); }}},
      {"logsumexp", {m, [](In i) { return logsumexp(i.x, 1); }}},
      {"softmax", {m, [](In i) { return softmax(i.x, 1); }}},
      {"log_softmax", {m, [](In i) { return log_softmax(i.x, 1); }}},
      {"layer_norm", {m, [](In i) { return layer_norm(i.x, i.w.shape(), {i.w, i.w}); }}},
      {"rms_norm", {m, [](In i) { return rms_norm(i.x, i.w.shape(), {i.w}); }}},
      {"cross_entropy", {m, [](In i) { return cross_entropy(i.x, i.ids); }}},
      {"mse_loss", {m, [](In i) { return mse_loss(i.x, i.y); }}},
      {"bce_with_logits", {m, [](In i) { return binary_cross_entropy_with_logits(i.x, detach(i.y)); }}},
      {"cat", {m, [](In i) { return cat({i.x, i.y}, 1); }}},
      {"unbind", {m, [](In i) { return stack(unbind(i.x)); }}},
      {"split", {m, [](In i) { return cat(split(i.x, 16, 1), 1); }}},
      {"repeat", {m, [](In i) { return repeat(i.x, {2, 1}); }}},
      {"pad", {m, [](In i) { return pad(i.x, {1, 1, 1, 1}); }}},
      {"tril", {m, [](In i) { return tril(i.x); }}},
      {"embedding", {m, [](In i) { return embedding(i.ids, i.x); }}},
      {"gather", {m, [](In i) { return gather(i.x, 1, expand(i.ids, i.x.shape())); }}},
      {"index", {m, [](In i) { return index(i.x, {i.ids, Slice{1}}); }}},
      {"index_add", {m, [](In i) { return index_add(i.x, 0, i.ids, i.y); }}},
      {"index_put", {m, [](In i) { return index_put(i.x, {i.ids}, i.y); }}},
      {"scatter", {m, [](In i) { return scatter(i.x, 1, expand(i.ids, i.x.shape()), i.y); }}},
      {"masked_select", {m, [](In i) { return masked_select(i.x, i.mask); }}},
      {"topk", {m, [](In i) { return topk(i.x, 5).values; }}},
      {"sort", {m, [](In i) { return sort(i.x).values; }}},
      {"linear", {m, [](In i) { return linear(i.x, i.y, i.w); }}},
      {"einsum", {Kind::heads, [](In i) { return einsum("bhqd,bhkd->bhqk", {i.x, i.y}); }}},
      {"attention", {Kind::heads, [](In i) { return scaled_dot_product_attention(i.x, i.y, i.y); }}},
      {"causal_attention", {Kind::heads, [](In i) { return scaled_dot_product_attention(i.x, i.y, i.y, {.is_causal = true}); }}},
      {"conv2d", {images, [](In i) { return conv2d(i.x, i.full, {.padding = 1}); }}},
      {"depthwise", {images, [](In i) { return conv2d(i.x, i.thin, {.padding = 1, .groups = i.x.size(1)}); }}},
      {"batch_norm", {images, [](In i) { return batch_norm(i.x, {i.w, i.w}); }}},
      {"group_norm", {images, [](In i) { return group_norm(i.x, 8, {i.w, i.w}); }}},
      {"max_pool2d", {images, [](In i) { return max_pool2d(i.x, 2); }}},
      {"avg_pool2d", {images, [](In i) { return avg_pool2d(i.x, 2); }}},
      {"adaptive_avg_pool2d", {images, [](In i) { return adaptive_avg_pool2d(i.x, 7); }}},
      {"nearest", {images, [](In i) { return interpolate(i.x, {.scale_factor = 2}); }}},
      {"bilinear", {images, [](In i) { return interpolate(i.x, {.scale_factor = 2, .mode = Interpolation::bilinear}); }}},
  });
  // clang-format on
  return all;
}

/// The other layout is transposed or, for images and heads, has dimension 1 further in.
Inputs inputs_for(Kind kind, bool is_large, bool is_strided) {
  const std::map<Kind, std::array<Shape, 2>> shapes = {{Kind::matrix, {{{64, 64}, {1536, 1536}}}},
                                                       {Kind::images, {{{2, 16, 16, 16}, {8, 64, 64, 64}}}},
                                                       {Kind::heads, {{{2, 2, 32, 32}, {1, 4, 1024, 64}}}}};
  const Shape shape = shapes.at(kind)[is_large ? 1 : 0];
  const auto draw = [&] {
    Tensor t = rand(shape) + 0.5;
    if (!is_strided) return t;
    if (kind == Kind::images) return permute(contiguous(permute(t, {0, 2, 3, 1})), {0, 3, 1, 2});
    return transpose(contiguous(transpose(t, 1, kind == Kind::heads ? 2 : 0)), 1, kind == Kind::heads ? 2 : 0);
  };
  const auto filter = [&](std::int64_t inputs) { return randn({shape[1], inputs, 3, 3}, {.requires_grad = true}); };
  return {draw().set_requires_grad(),
          draw().set_requires_grad(),
          rand({shape.back()}, {.requires_grad = true}),
          draw() > 1,
          randperm(shape.back()),
          filter(kind == Kind::images ? shape[1] : 1),
          filter(1)};
}

}  // namespace

int main() {
  const std::map<std::string, Case> all = cases();
  std::map<std::tuple<Kind, std::string>, Inputs> made;
  for (std::string name, size, layout; std::cin >> name >> size >> layout;) {
    const auto& [kind, op] = all.at(name);
    Inputs& in = made[{kind, size + layout}];
    if (!in.x.defined()) in = inputs_for(kind, size == "large", layout == "strided");
    const Tensor seed = clone(detach(op(in)));
    std::vector<Tensor> leaves = {in.x, in.y, in.w, in.full, in.thin};
    if (const Tensor y = op(in); y.requires_grad()) backward(sum(y));
    std::erase_if(leaves, [](const Tensor& leaf) { return !leaf.grad().defined(); });
    for (const Tensor& leaf : leaves) leaf.zero_grad();
    double least = INFINITY;
    for (int round = 0; round < (size == "large" ? 4 : 30); ++round) {
      const auto start = std::chrono::steady_clock::now();
      if (const Tensor y = op(in); y.requires_grad()) grad(y, leaves, {.grad_outputs = {seed}});
      least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::cout << least << '\n' << std::flush;
  }
}
