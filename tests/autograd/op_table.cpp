#include "halfstep/tests/autograd/op_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace test {
namespace {

using namespace halfstep;
using oracle::Array;
using oracle::Arrays;
using oracle::generate;
using oracle::Index;
using Rows = std::vector<OpRow>;

constexpr bool integers = true;

OpRow unary(const char* name, Tensor (*op)(const Tensor&), double (*formula)(double), bool takes_integers = false,
            Input::Kind kind = Input::real) {
  return {name,
          {{{n, 5, 7}, kind}},
          [=](In x) { return op(x[0]); },
          [=](Of x) { return oracle::map(x, [=](double a, double, double) { return formula(a); }); },
          takes_integers,
          true};
}

/// With equal shapes, with broadcasting both ways, and with a number on either side.
void add_binary(Rows& rows, const std::string& name, Tensor (*op)(const Operand&, const Operand&),
                double (*formula)(double, double), bool takes_integers, Input::Kind left = Input::real,
                Input::Kind right = Input::real) {
  const auto both = [=](In x) { return op(x[0], x[1]); };
  const auto each = [](const std::function<double(double, double)>& element) {
    return [=](Of x) { return oracle::map(x, [=](double a, double b, double) { return element(a, b); }); };
  };
  // clang-format off
  rows.insert(rows.end(), {
      {name, {{{n, 13}, left}, {{n, 13}, right}}, both, each(formula), takes_integers, true},
      {name + ", broadcast", {{{n, 1, 5}, left}, {{7, 1}, right}}, both, each(formula), takes_integers, true},
      {name + " with 3", {{{n, 13}, left}}, [=](In x) { return op(x[0], 3); },
       each([=](double a, double) { return formula(a, 3); }), takes_integers, true},
      {name + " of 1.5", {{{n, 13}, right}}, [=](In x) { return op(1.5, x[0]); },
       each([=](double a, double) { return formula(1.5, a); }), false, true},
  });
  // clang-format on
}

double truth(bool holds) { return holds ? 1 : 0; }

void add_unary_rows(Rows& rows) {
  // clang-format off
  rows.insert(rows.end(), {
      unary("neg", neg, [](double x) { return -x; }, integers),
      unary("abs", hs::abs, [](double x) { return std::abs(x); }, integers),
      unary("sign", sign, [](double x) { return std::isnan(x) ? x : truth(x > 0) - truth(x < 0); }, integers),
      unary("relu", relu, [](double x) { return oracle::largest({x, 0}); }, integers),
      unary("exp", hs::exp, [](double x) { return std::exp(x); }),
      unary("expm1", hs::expm1, [](double x) { return std::expm1(x); }),
      unary("log1p", hs::log1p, [](double x) { return std::log1p(x); }, false, Input::positive),
      unary("floor", hs::floor, [](double x) { return std::floor(x); }, integers),
      unary("ceil", hs::ceil, [](double x) { return std::ceil(x); }, integers),
      unary("round", hs::round, [](double x) { return std::nearbyint(x); }, integers),
      unary("log", hs::log, [](double x) { return std::log(x); }, false, Input::positive),
      unary("sqrt", hs::sqrt, [](double x) { return std::sqrt(x); }, false, Input::positive),
      unary("rsqrt", rsqrt, [](double x) { return 1 / std::sqrt(x); }, false, Input::positive),
      unary("tanh", hs::tanh, [](double x) { return std::tanh(x); }),
      unary("sigmoid", sigmoid, [](double x) { return (1 + std::tanh(x / 2)) / 2; }),
      unary("sin", hs::sin, [](double x) { return std::sin(x); }),
      unary("cos", hs::cos, [](double x) { return std::cos(x); }),
      unary("softplus", softplus, [](double x) { return std::log1p(std::exp(x)); }),
      unary("silu", silu, [](double x) { return x / (1 + std::exp(-x)); }),
      unary("leaky_relu", [](const Tensor& x) { return leaky_relu(x, 0.2); }, [](double x) { return x > 0 ? x : x / 5; }),
      unary("erf", hs::erf, [](double x) { return std::erf(x); }),
      unary("gelu", [](const Tensor& x) { return gelu(x); }, [](double x) { return x / 2 * std::erfc(-x / std::sqrt(2)); }),
      unary("gelu, tanh form", [](const Tensor& x) { return gelu(x, {.approximate = true}); },
       [](double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))); }),
      unary("isnan", hs::isnan, [](double x) { return truth(std::isnan(x)); }, integers),
      unary("isfinite", hs::isfinite, [](double x) { return truth(std::isfinite(x)); }, integers),
      unary("logical_not", logical_not, [](double x) { return truth(x == 0); }, integers),
      unary("clone", hs::clone, [](double x) { return x; }, integers),
      unary("contiguous", contiguous, [](double x) { return x; }, integers),
      unary("cast", [](const Tensor& x) { return cast(x, float64); }, [](double x) { return x; }, integers),
      unary("to", [](const Tensor& x) { return to(to(x, Device::cpu()), x.device()); },
       [](double x) { return x; }, integers),
      unary("square", [](const Tensor& x) { return hs::pow(x, 2); }, [](double x) { return x * x; }),
      unary("clamp", [](const Tensor& x) { return clamp(x, -1, 1); },
       [](double x) { return std::clamp(x, -1.0, 1.0); }, integers),
  });
  // clang-format on
}

void add_elementwise_rows(Rows& rows) {
  add_binary(rows, "add", add, [](double a, double b) { return a + b; }, integers);
  add_binary(rows, "sub", sub, [](double a, double b) { return a - b; }, integers);
  add_binary(rows, "mul", mul, [](double a, double b) { return a * b; }, integers);
  add_binary(rows, "div", hs::div, [](double a, double b) { return a / b; }, false, Input::real, Input::positive);
  add_binary(rows, "pow", hs::pow, [](double a, double b) { return std::pow(a, b); }, false, Input::positive);
  add_binary(rows, "maximum", maximum, [](double a, double b) { return oracle::largest({a, b}); }, integers);
  add_binary(rows, "minimum", minimum, [](double a, double b) { return -oracle::largest({-a, -b}); }, integers);
  add_binary(rows, "eq", eq, [](double a, double b) { return truth(a == b); }, integers);
  add_binary(rows, "ne", ne, [](double a, double b) { return truth(a != b); }, integers);
  add_binary(rows, "lt", lt, [](double a, double b) { return truth(a < b); }, integers);
  add_binary(rows, "le", le, [](double a, double b) { return truth(a <= b); }, integers);
  add_binary(rows, "gt", gt, [](double a, double b) { return truth(a > b); }, integers);
  add_binary(rows, "ge", ge, [](double a, double b) { return truth(a >= b); }, integers);
  const auto seeded = [](const std::function<Tensor()>& draw) {
    const detail::RngGuard guard;
    manual_seed(7);
    return draw();
  };
  const auto dropped = [=](const Tensor& x) { return seeded([&] { return dropout(x, 0.25); }); };
  // clang-format off
  rows.insert(rows.end(), {
      {"logical_and", {{{n, 9}}, {{9}, Input::mask}}, [](In x) { return logical_and(x[0], x[1]); },
       [](Of x) {
         return oracle::map(x, [](double a, double b, double) { return truth(a != 0 && b != 0); });
       }, integers},
      {"logical_or", {{{n, 9}}, {{9}, Input::mask}}, [](In x) { return logical_or(x[0], x[1]); },
       [](Of x) {
         return oracle::map(x, [](double a, double b, double) { return truth(a != 0 || b != 0); });
       }, integers},
      {"where", {{{n, 5, 7}}, {{7}}, {{5, 7}, Input::mask}}, [](In x) { return where(x[2], x[0], x[1]); },
       [](Of x) {
         return oracle::map(x, [](double a, double b, double mask) { return mask != 0 ? a : b; });
       }, integers, true},
      {"x + dropout(y)", {{{n, 5, 7}}, {{n, 5, 7}}},
       [=](In x) { return seeded([&] { return detail::add_dropout(x[0], x[1], 0.25, true); }); },
       [=](Of x) {
         const Array kept{x[0].shape, (dropped(ones(x[0].shape)) != 0).to_vector<double>()};
         return oracle::map({x[0], x[1], kept}, [](double a, double b, double keep) { return a + b * keep / 0.75; });
       }, false, true,
       [=](In x) { return cast(x[0] + dropped(cast(x[1], detail::widened(x[1].dtype()))), x[0].dtype()); }},
      {"relu(dropout(x))", {{{n, 5, 7}}},
       [=](In x) { return seeded([&] { return detail::relu_dropout(x[0], 0.25, true); }); },
       [=](Of x) {
         const Array kept{x[0].shape, (dropped(ones(x[0].shape)) != 0).to_vector<double>()};
         return oracle::map({x[0], kept}, [](double a, double k, double) { return a * k <= 0 ? 0 : a * k / 0.75; });
       }, false, true, [=](In x) { return relu(dropped(x[0])); }},
      {"dropout", {{{n, 5, 7}}}, [=](In x) { return dropped(x[0]); },
       [=](Of x) {
         const Array kept{x[0].shape, (dropped(ones(x[0].shape)) != 0).to_vector<double>()};
         return oracle::map({x[0], kept}, [](double a, double keep, double) { return a * keep / 0.75; });
       }},
  });
  // clang-format on
}

void add_reduction_rows(Rows& rows) {
  const auto along = [](const Index& dims, bool keepdim, double (*summary)(const Values&)) {
    return [=](Of x) { return oracle::reduce(x[0], dims, keepdim, summary); };
  };
  const auto smallest = [](const Values& v) { return std::isnan(oracle::largest(v)) ? nan : std::ranges::min(v); };
  const auto first_largest = [](const Values& v) {
    const auto is_it = [top = oracle::largest(v)](double value) { return value == top || std::isnan(value); };
    return static_cast<double>(std::ranges::find_if(v, is_it) - v.begin());
  };
  // clang-format off
  rows.insert(rows.end(), {
      {"sum of all", {{{n, 5, 7}}}, [](In x) { return sum(x[0]); }, along({0, 1, 2}, false, oracle::total), integers},
      {"sum of outer dimensions", {{{n, 5, 37}}}, [](In x) { return sum(x[0], {0, 1}); },
       along({0, 1}, false, oracle::total), integers},
      {"sum around a dimension", {{{n, 5, 7}}}, [](In x) { return sum(x[0], {0, -1}, {.keepdim = true}); },
       along({0, 2}, true, oracle::total), integers},
      {"mean", {{{n, 5, 3, 7}}}, [](In x) { return mean(x[0], {2, 3}); }, along({2, 3}, false, oracle::average)},
      {"var", {{{n, 7, 5}}}, [](In x) { return var(x[0], 1); },
       along({1}, false, [](const Values& v) { return oracle::variance(v, 1); })},
      {"amax", {{{n, 41}}}, [](In x) { return amax(x[0], 1); }, along({1}, false, oracle::largest), integers},
      {"amin", {{{n, 7, 5}}}, [](In x) { return amin(x[0], 1, {.keepdim = true}); },
       along({1}, true, smallest), integers},
      {"argmax", {{{n, 7, 5}}}, [](In x) { return argmax(x[0], 1); }, along({1}, false, first_largest), integers},
      {"argmax of all", {{{7, 5}}}, [](In x) { return argmax(x[0]); }, along({0, 1}, false, first_largest), integers},
      {"log_softmax", {{{n, 7, 5}}}, [](In x) { return log_softmax(x[0], 1); },
       [](Of x) { return oracle::log_softmax(x[0], 1); }, false, false,
       [](In x) { return detail::plain_softmax(x[0], 1, true, x[0].dtype()); }},
      {"softmax", {{{n, 5, 7}}}, [](In x) { return softmax(x[0], -1); },
       [](Of x) {
         return oracle::map({oracle::log_softmax(x[0], 2)}, [](double a, double, double) { return std::exp(a); });
       }, false, false, [](In x) { return detail::plain_softmax(x[0], -1, false, x[0].dtype()); }},
      {"logsumexp", {{{n, 7, 5}}}, [](In x) { return logsumexp(x[0], 1); }, along({1}, false, [](const Values& v) {
         return std::log(oracle::total(oracle::map({{{7}, v}}, [](double a, double, double) { return std::exp(a); }).values));
       })},
      {"any", {{{n, 2, 5}, Input::mask}}, [](In x) { return any(x[0], 1); }, along({1}, false, oracle::largest)},
      {"all", {{{n, 2, 5}, Input::mask}}, [](In x) { return all(x[0], 1); }, along({1}, false, smallest)},
  });
  // clang-format on
}

void add_shape_rows(Rows& rows) {
  const auto as = [](const Index& rest) {
    return [=](Of x) {
      Index shape = rest;
      shape.insert(shape.begin(), x[0].shape[0]);
      return Array{shape, x[0].values};
    };
  };
  // The result has x's batch and then `rest`.
  const auto each = [](const Index& rest, double (*element)(Of, At)) {
    return [=](Of x) {
      Index shape = rest;
      shape.insert(shape.begin(), x[0].shape[0]);
      return generate(shape, [&](At i) { return element(x, i); });
    };
  };
  // clang-format off
  rows.insert(rows.end(), {
      {"reshape", {{{n, 6, 5}}}, [](In x) { return reshape(x[0], {-1, 3, 2, 5}); }, as({3, 2, 5}), integers},
      {"flatten", {{{n, 3, 5}}}, [](In x) { return flatten(x[0], 1); }, as({15}), integers},
      {"squeeze", {{{n, 1, 5}}}, [](In x) { return squeeze(x[0], 1); }, as({5}), integers},
      {"unsqueeze", {{{n, 5}}}, [](In x) { return unsqueeze(x[0], -1); }, as({5, 1}), integers},
      {"permute", {{{n, 2, 5, 7}}}, [](In x) { return permute(x[0], {0, 2, 3, 1}); },
       each({5, 7, 2}, [](Of x, At i) { return x[0]({i[0], i[3], i[1], i[2]}); }), integers},
      {"transpose", {{{n, 5, 7}}}, [](In x) { return transpose(x[0], 1, -1); },
       [](Of x) { return oracle::transposed(x[0]); }, integers},
      {"expand", {{{n, 1, 5}}}, [](In x) { return expand(x[0], {-1, 7, 5}); },
       each({7, 5}, [](Of x, At i) { return x[0](i); }), integers},
      {"slice", {{{n, 11}}}, [](In x) { return slice(x[0], 1, 1, -1, 3); },
       each({3}, [](Of x, At i) { return x[0]({i[0], 1 + 3 * i[1]}); }), integers},
      {"narrow", {{{n, 11}}}, [](In x) { return narrow(x[0], 1, 4, 5); },
       each({5}, [](Of x, At i) { return x[0]({i[0], 4 + i[1]}); }), integers},
      {"select", {{{n, 5, 7}}}, [](In x) { return select(x[0], 1, -2); },
       each({7}, [](Of x, At i) { return x[0]({i[0], 3, i[1]}); }), integers},
      {"cat", {{{n, 2, 5}}, {{n, 3, 5}}}, [](In x) { return cat(x, 1); },
       each({5, 5}, [](Of x, At i) { return i[1] < 2 ? x[0](i) : x[1]({i[0], i[1] - 2, i[2]}); }), integers},
      {"stack", {{{n, 5}}, {{n, 5}}}, [](In x) { return stack(x, -1); },
       each({5, 2}, [](Of x, At i) { return x[i[2]]({i[0], i[1]}); }), integers},
      {"gather", {{{n, 5, 7}}, {{n, 9, 3}, Input::position, 5}}, [](In x) { return gather(x[0], 1, x[1]); },
       each({9, 3}, [](Of x, At i) { return x[0]({i[0], std::llround(x[1](i)), i[2]}); }), integers},
      {"index_select", {{{n, 5, 7}}, {{9}, Input::position, 5}}, [](In x) { return index_select(x[0], 1, x[1]); },
       each({9, 7}, [](Of x, At i) { return x[0]({i[0], std::llround(x[1]({i[1]})), i[2]}); }), integers},
      {"embedding", {{{5, 7}}, {{n, 3}, Input::position, 5}}, [](In x) { return embedding(x[1], x[0]); },
       [](Of x) {
         return generate({x[1].shape[0], 3, 7}, [&](At i) { return x[0]({std::llround(x[1]({i[0], i[1]})), i[2]}); });
       }},
  });
  // clang-format on
}

Array attend(Of x) {
  const Array scores = oracle::map({oracle::matmul(x[1], oracle::transposed(x[2])), x[3]},
                                   [](double score, double bias, double) { return score / 2 + bias; });
  return oracle::matmul(
      oracle::map({oracle::log_softmax(scores, 2)}, [](double a, double, double) { return std::exp(a); }), x[0]);
}

/// T5's use: heads, a shared bias, padded keys, a causal mask and dropout. x is v, q, k, the bias and the mask.
OpRow masked_attention() {
  const auto by = [](decltype(&detail::plain_attention) method) {
    return [=](In x) {
      const detail::RngGuard guard;
      manual_seed(7);
      return method(x[1], x[2], x[0], {x[4], 0.25, 1, true, x[3]});
    };
  };
  const auto definition = [](Of x) {
    const Array products = oracle::matmul(x[1], oracle::transposed(x[2]));
    const auto is_seen = [&](At i) { return i[3] <= i[2] && x[4]({i[0], 0, 0, i[3]}) != 0; };
    const auto power = [&](At i) { return is_seen(i) ? std::exp(products(i) + x[3]({i[1], i[2], i[3]})) : 0; };
    const Array totals = oracle::reduce(generate(products.shape, power), {3}, true, oracle::total);
    manual_seed(7);
    const Array mask{products.shape, dropout(ones(products.shape, {.dtype = float64}), 0.25).to_vector<double>()};
    return oracle::matmul(
        generate(products.shape, [&](At i) { return is_seen(i) ? mask(i) * power(i) / totals(i) : 0; }), x[0]);
  };
  return {.name = "attention with a bias, masks and dropout",
          .inputs = {{{n, 2, 9, 3}}, {{n, 2, 7, 2}}, {{n, 2, 9, 2}}, {{2, 7, 9}}, {{n, 1, 1, 9}, Input::mask}},
          .op = by(scaled_dot_product_attention),
          .definition = definition,
          .twin = by(detail::plain_attention)};
}

/// Four heads of queries share two of keys, of which two came before the queries. x is v, q and k.
OpRow grouped_attention() {
  const auto by = [](decltype(&detail::plain_attention) method) {
    return [=](In x) {
      return method(x[1], x[2], x[0], {.scale = 1, .is_causal = true, .causal_offset = 2, .enable_gqa = true});
    };
  };
  const auto definition = [](Of x) {
    const auto for_each_head = [](const Array& a) {
      return generate({a.shape[0], 4, 11, 2}, [&](At i) { return a({i[0], i[1] / 2, i[2], i[3]}); });
    };
    const Array products = oracle::matmul(x[1], oracle::transposed(for_each_head(x[2])));
    const Array powers = generate(products.shape, [&](At i) { return i[3] <= i[2] + 2 ? std::exp(products(i)) : 0; });
    const Array totals = oracle::reduce(powers, {3}, true, oracle::total);
    return oracle::matmul(generate(products.shape, [&](At i) { return powers(i) / totals(i); }), for_each_head(x[0]));
  };
  return {.name = "attention with grouped queries and a cache",
          .inputs = {{{n, 2, 11, 2}}, {{n, 4, 8, 2}}, {{n, 2, 11, 2}}},
          .op = by(scaled_dot_product_attention),
          .definition = definition,
          .twin = by(detail::plain_attention)};
}

void add_product_rows(Rows& rows) {
  const auto product = [](In x) { return matmul(x[0], x[1]); };
  const auto by_definition = [](Of x) { return oracle::matmul(x[0], x[1]); };
  const auto by_vector = [](std::int64_t dim) {
    return [=](Of x) {
      return oracle::reduce(oracle::map(x, [](double a, double b, double) { return a * b; }), {dim}, false,
                            oracle::total);
    };
  };
  // clang-format off
  rows.insert(rows.end(), {
      {"matmul", {{{n, 17}}, {{17, 5}}}, product, by_definition},
      {"matmul over the batch", {{{5, n}}, {{n, 7}}}, product, by_definition},
      {"matmul of a column and a row", {{{5, 1}}, {{1, 7}}}, product, by_definition},
      {"matmul, batched and broadcast", {{{n, 1, 5, 7}}, {{2, 7, 3}}}, product, by_definition},
      {"matmul by a vector", {{{n, 5, 7}}, {{7}}}, product, by_vector(2)},
      {"matmul of vectors", {{{7}}, {{7}}}, product, by_vector(0)},
      {"linear", {{{n, 3, 7}}, {{5, 7}}, {{5}}}, [](In x) { return linear(x[0], x[1], x[2]); },
       [](Of x) {
         return oracle::map({oracle::matmul(x[0], oracle::transposed(x[1])), x[2]},
             [](double a, double b, double) { return a + b; });
       }},
      {"attention", {{{n, 5, 3}}, {{n, 3, 4}}, {{n, 5, 4}}, {{3, 5}}},
       [](In x) { return scaled_dot_product_attention(x[1], x[2], x[0], {.attn_mask = x[3]}); }, attend},
      masked_attention(),
      grouped_attention(),
  });
  // clang-format on
}

OpRow convolution(const char* name, const Index& x_shape, const Index& w_shape, const Conv2dOptions& options,
                  bool has_bias) {
  OpRow row{name,
            {{x_shape}, {w_shape}},
            [=](In x) {
              return conv2d(
                  x[0], x[1],
                  {has_bias ? x[2] : Tensor(), options.stride, options.padding, options.dilation, options.groups});
            },
            [=](Of x) { return oracle::conv2d(x[0], x[1], has_bias ? x[2] : Array{{}, {0}}, options); }};
  if (has_bias) row.inputs.push_back({{w_shape[0]}});
  return row;
}

OpRow pooling(const char* name, const Index& shape, Size2d kernel, Size2d stride, Size2d padding) {
  return {name,
          {{shape}},
          [=](In x) { return max_pool2d(x[0], kernel, {stride, padding}); },
          [=](Of x) { return oracle::max_pool2d(x[0], kernel, stride, padding); }};
}

Tensor wide(const Tensor& x) { return cast(x, detail::widened(x.dtype())); }

/// Batch norm of x with weight, bias and, outside training, a mean and a variance that are made of constants.
/// With `has_tail` a fourth input is added, and a ReLU follows.
OpRow normalisation(const char* name, const Index& shape, bool training, bool has_tail = false) {
  const std::int64_t channels = shape[1];
  const auto statistic = [=](In x, double first) {
    return training ? Tensor()
                    : first + arange(channels, {.dtype = detail::widened(x[0].dtype()), .device = x[0].device()}) / 8;
  };
  const auto definition = [=](Of x) {
    Index others = {0};
    for (std::int64_t d = 2; d < std::ssize(shape); ++d) others.push_back(d);
    const Array standard = oracle::standardise(x[0], others, 1e-2);
    return generate(x[0].shape, [&](At i) {
      const double eighths = static_cast<double>(i[1]) / 8;
      const double y =
          (training ? standard(i) : (x[0](i) - eighths + 1) / std::sqrt(0.5 + eighths + 1e-2)) * x[1]({i[1]}) +
          x[2]({i[1]});
      return has_tail ? (y + x[3](i) <= 0 ? 0 : y + x[3](i)) : y;
    });
  };
  const auto tail = [=](In x) { return has_tail ? BatchNormTail{x[3], true} : BatchNormTail(); };
  OpRow row{name, {{shape}, {{channels}}, {{channels}}}, {}, definition};
  if (has_tail) row.inputs.push_back({shape});
  row.op = [=](In x) {
    return detail::fused_batch_norm(x[0], {x[1], x[2], statistic(x, -1), statistic(x, 0.5), {}, training, 0.1, 1e-2},
                                    tail(x));
  };
  row.twin = [=](In x) {
    return cast(
        detail::plain_tail(detail::plain_batch_norm(wide(x[0]), x[1], x[2], 1e-2, statistic(x, -1), statistic(x, 0.5)),
                           tail(x)),
        x[0].dtype());
  };
  return row;
}

OpRow classification(const char* name, const Index& shape, const CrossEntropyOptions& options) {
  Index labels = shape;
  labels.erase(labels.begin() + 1);
  OpRow row{name,
            {{shape}, {labels, Input::position, shape[1]}},
            [=](In x) { return cross_entropy(x[0], x[1], options); },
            [=](Of x) { return oracle::cross_entropy(x[0], x[1], options); }};
  if (options.reduction == Reduction::none) {
    row.twin = [=](In x) { return cast(detail::plain_cross_entropy(x[0], x[1], options), x[0].dtype()); };
  }
  return row;
}

OpRow root_mean_square(const char* name, std::int64_t width) {
  const auto definition = [](Of x) {
    const Array squares = oracle::map({x[0]}, [](double a, double, double) { return a * a; });
    return oracle::map({x[0], x[1], oracle::reduce(squares, {2}, true, oracle::average)},
                       [](double a, double w, double square) { return a * w / std::sqrt(square + 1e-2); });
  };
  return {.name = name,
          .inputs = {{{n, 2, width}}, {{width}}},
          .op = [=](In x) { return rms_norm(x[0], {width}, {x[1], 1e-2, width > 1000}); },
          .definition = definition,
          .twin = [](In x) { return detail::plain_rms_norm(x[0], x[1], 1e-2, x[0].dtype()); }};
}

void add_layer_rows(Rows& rows) {
  // clang-format off
  rows.insert(rows.end(), {
      convolution("conv2d", {n, 3, 5, 7}, {5, 3, 3, 3}, {.padding = 1}, false),
      convolution("conv2d, strided, with a bias", {n, 3, 8, 7}, {9, 3, 3, 2},
                  {.stride = {2, 3}, .padding = {1, 0}}, true),
      convolution("conv2d, 1x1", {n, 9, 5, 5}, {3, 9, 1, 1}, {.stride = 2}, false),
      convolution("conv2d, grouped and dilated", {n, 4, 7, 7}, {6, 2, 3, 3},
                  {.padding = 1, .dilation = 2, .groups = 2}, true),
      pooling("max_pool2d, overlapping", {n, 9, 7, 5}, 3, 2, 1),
      pooling("max_pool2d, with gaps", {n, 2, 7, 8}, {2, 1}, 3, 0),
      pooling("max_pool2d, of over 256 taps", {n, 2, 17, 17}, 17, 17, 0),
      normalisation("batch_norm", {n, 11, 3, 5}, true),
      normalisation("batch_norm of sequences", {n, 35, 5}, true),
      normalisation("batch_norm in eval", {n, 11, 3, 5}, false),
      normalisation("batch_norm, add and relu", {n, 16, 3, 3}, true, true),
      normalisation("batch_norm in eval, add and relu", {n, 5, 3, 3}, false, true),
      classification("cross_entropy", {n, 7}, {}),
      classification("cross_entropy of many classes", {n, 301}, {.reduction = Reduction::none}),
      classification("cross_entropy, smoothed, with ignored labels", {11, 3}, {1, 0.1, Reduction::none}),
      classification("cross_entropy of pixels", {n, 5, 2, 3}, {.ignore_index = 2}),
      classification("cross_entropy, summed", {n, 7}, {.reduction = Reduction::sum}),
      root_mean_square("rms_norm", 37),
      root_mean_square("rms_norm of long rows", 1031),
      {"layer_norm", {{{n, 13, 7}}, {{7}}, {{7}}}, [](In x) { return layer_norm(x[0], {7}, {x[1], x[2]}); },
       [](Of x) {
         return oracle::map({oracle::standardise(x[0], {2}, 1e-5), x[1], x[2]},
             [](double a, double w, double b) { return a * w + b; });
       }, false, false, [](In x) { return detail::plain_layer_norm(x[0], x[1], x[2], 1e-5, x[0].dtype()); }},
      {"mse_loss", {{{n, 7}}, {{n, 7}}}, [](In x) { return mse_loss(x[0], x[1]); },
       [](Of x) {
         return Array{{}, {oracle::average(oracle::map(x,
             [](double a, double b, double) { return (a - b) * (a - b); }).values)}};
       }},
  });
  // clang-format on
}

}  // namespace

const std::vector<OpRow>& op_table() {
  static const Rows table = [] {
    Rows rows = composite_rows();
    for (const auto add_rows :
         {add_unary_rows, add_elementwise_rows, add_reduction_rows, add_shape_rows, add_product_rows, add_layer_rows}) {
      add_rows(rows);
    }
    return rows;
  }();
  return table;
}

}  // namespace test
