#include <algorithm>
#include <cmath>

#include "halfstep/tests/autograd/op_table.h"

namespace test {
namespace {

using namespace halfstep;
using oracle::Array;
using oracle::generate;
using oracle::Index;

/// The result has the first input's batch, and then `rest`.
auto per_element(const Index& rest, const std::function<double(Of, At)>& element) {
  return [=](Of x) {
    Index shape = rest;
    shape.insert(shape.begin(), x[0].shape[0]);
    return generate(shape, [&](At i) { return element(x, i); });
  };
}

auto over_dimension_1(const std::function<double(const Values&)>& summary) {
  return [=](Of x) { return oracle::reduce(x[0], {1}, false, summary); };
}

/// Positions from the best value to the worst, with NaN as the largest.
Index ranking(const Values& values, bool largest) {
  Index order(values.size());
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = static_cast<std::int64_t>(i);
  const auto key = [&](std::int64_t i) {
    return std::pair(std::isnan(values[i]), std::isnan(values[i]) ? 0 : values[i]);
  };
  std::ranges::stable_sort(order, [&](auto a, auto b) { return largest ? key(a) > key(b) : key(a) < key(b); });
  return order;
}

void add_choosing_rows(std::vector<OpRow>& rows) {
  const auto lowest = [](const Values& v) { return ranking(v, std::isnan(oracle::largest(v)))[0]; };
  const auto top = [](bool largest, bool gives_values) {
    return per_element({5, 2}, [=](Of x, At i) {
      const Values line = generate({19}, [&](At j) { return x[0]({i[0], j[0], i[2]}); }).values;
      const std::int64_t position = ranking(line, largest)[i[1]];
      return gives_values ? line[position] : static_cast<double>(position);
    });
  };
  const auto p_norm = [](double p) {
    return over_dimension_1([=](Values v) {
      for (double& value : v) value = std::isinf(p) ? std::abs(value) : std::pow(std::abs(value), p);
      return std::isinf(p) ? oracle::largest(v) : std::pow(oracle::total(v), 1 / p);
    });
  };
  // clang-format off
  rows.insert(rows.end(), {
      {"argmin", {{{n, 7, 5}}}, [](In x) { return argmin(x[0], 1); }, over_dimension_1(lowest), true},
      {"max", {{{n, 7, 5}}}, [](In x) { return max(x[0], 1).values; }, over_dimension_1(oracle::largest), true},
      {"min", {{{n, 7, 5}}}, [](In x) { return min(x[0], 1).values; },
       over_dimension_1([=](const Values& v) { return v[lowest(v)]; }), true},
      {"topk", {{{n, 19, 2}}}, [](In x) { return topk(x[0], 5, {.dim = 1}).values; }, top(true, true), true},
      {"topk's positions", {{{n, 19, 2}}}, [](In x) { return topk(x[0], 5, {1, false}).indices; },
       top(false, false), true},
      {"sort", {{{n, 19, 2}}}, [](In x) { return narrow(sort(x[0], {1, true}).values, 1, 0, 5); }, top(true, true), true},
      {"sort's positions", {{{n, 19, 2}}}, [](In x) { return narrow(sort(x[0], {1}).indices, 1, 0, 5); },
       top(false, false), true},
      {"norm", {{{n, 7, 5}}}, [](In x) { return norm(x[0], 1); }, p_norm(2)},
      {"norm, p = 3", {{{n, 7, 5}}}, [](In x) { return norm(x[0], 1, {.p = 3}); }, p_norm(3)},
      {"norm, largest", {{{n, 7, 5}}}, [](In x) { return norm(x[0], 1, {.p = inf}); }, p_norm(inf)},
  });
  // clang-format on
}

void add_rearranging_rows(std::vector<OpRow>& rows) {
  // Each is padded by 2 and 1 in its last dimension, and by -1 and 2 in the one before.
  const auto padding = [](const char* name, PadMode mode, std::int64_t (*source)(std::int64_t at, std::int64_t size)) {
    return OpRow{name,
                 {{{n, 4, 5}}},
                 [=](In x) { return pad(x[0], {2, 1, -1, 2}, {mode, 1}); },
                 per_element({5, 8},
                             [=](Of x, At i) {
                               const Index from = {i[0], source(i[1] + 1, 4), source(i[2] - 2, 5)};
                               return std::min(from[1], from[2]) < 0 ? 1 : x[0](from);
                             }),
                 true};
  };
  using Int = std::int64_t;
  // clang-format off
  rows.insert(rows.end(), {
      padding("pad", PadMode::constant, [](Int at, Int size) { return at < size ? at : -1; }),
      padding("pad, reflected", PadMode::reflect, [](Int at, Int size) { return at < size ? std::abs(at) : 2 * size - 2 - at; }),
      padding("pad, replicated", PadMode::replicate, [](Int at, Int size) { return std::clamp<Int>(at, 0, size - 1); }),
      {"split", {{{n, 11}}}, [](In x) { return split(x[0], 4, 1)[2]; },
       per_element({3}, [](Of x, At i) { return x[0]({i[0], 8 + i[1]}); }), true},
      {"split by sizes", {{{n, 11}}}, [](In x) { return split(x[0], {2, 6, 3}, -1)[1]; },
       per_element({6}, [](Of x, At i) { return x[0]({i[0], 2 + i[1]}); }), true},
      {"unbind", {{{n, 3, 5}}}, [](In x) { return unbind(x[0], 1)[2]; },
       per_element({5}, [](Of x, At i) { return x[0]({i[0], 2, i[1]}); }), true},
      {"tril", {{{n, 4, 5}}}, [](In x) { return tril(x[0], 1); },
       per_element({4, 5}, [](Of x, At i) { return i[2] <= i[1] + 1 ? x[0](i) : 0; }), true},
      {"triu", {{{n, 4, 5}}}, [](In x) { return triu(x[0], -1); },
       per_element({4, 5}, [](Of x, At i) { return i[2] >= i[1] - 1 ? x[0](i) : 0; }), true},
      {"chunk, turned round", {{{n, 11}}},
       [](In x) { const Tensors parts = chunk(x[0], 3, 1); return cat({parts[2], parts[0], parts[1]}, 1); },
       per_element({11}, [](Of x, At i) { return x[0]({i[0], (i[1] + 8) % 11}); }), true},
      {"slices that overlap", {{{n, 11}}},
       [](In x) { return cat({slice(x[0], 1, 0, 4), slice(x[0], 1, 2, 10), slice(x[0], 1, 0, 11, 5)}, 1); },
       per_element({15}, [](Of x, At i) { return x[0]({i[0], i[1] < 4 ? i[1] : (i[1] < 12 ? i[1] - 2 : 5 * (i[1] - 12))}); }), true},
      {"repeat", {{{n, 2, 3}}}, [](In x) { return repeat(x[0], {1, 3, 2}); },
       per_element({6, 6}, [](Of x, At i) { return x[0]({i[0], i[1] % 2, i[2] % 3}); }), true},
      {"repeat_interleave", {{{n, 2, 3}}}, [](In x) { return repeat_interleave(x[0], 3, -2); },
       per_element({6, 3}, [](Of x, At i) { return x[0]({i[0], i[1] / 3, i[2]}); }), true},
      {"cumsum", {{{n, 7, 2}}}, [](In x) { return cumsum(x[0], 1); }, per_element({7, 2}, [](Of x, At i) {
         return oracle::total(generate({i[1] + 1}, [&](At j) { return x[0]({i[0], j[0], i[2]}); }).values); }), true},
      {"einsum", {{{n, 4, 5}}, {{n, 5, 3}}}, [](In x) { return einsum("...ij,...jk", x); },
       [](Of x) { return oracle::matmul(x[0], x[1]); }},
      {"einsum of a diagonal", {{{n, 4, 2, 4}}}, [](In x) { return einsum("biji->bji", x); },
       per_element({2, 4}, [](Of x, At i) { return x[0]({i[0], i[2], i[1], i[2]}); }), true},
      {"masked_fill", {{{n, 9}}, {{9}, Input::mask}}, [](In x) { return masked_fill(x[0], x[1], -3); },
       per_element({9}, [](Of x, At i) { return x[1](i) != 0 ? -3 : x[0](i); })},
      {"lerp", {{{n, 9}}, {{9}}, {{n, 1}}}, [](In x) { return lerp(x[0], x[1], x[2]); },
       [](Of x) { return oracle::map(x, [](double a, double b, double w) {
         return w < 0.5 ? a + w * (b - a) : b - (1 - w) * (b - a); }); }},
  });
  // clang-format on
}

/// x is a tensor, a source, and positions of dimension 1 for each element of the source, or for each of its rows.
void add_indexing_rows(std::vector<OpRow>& rows) {
  const auto written = [](bool adds) {
    return per_element({5, 2}, [=](Of x, At i) {
      double value = x[0](i);
      for (std::int64_t j = 0; j < 4; ++j) {
        const double chosen = x[2].shape.size() == 1 ? x[2]({j}) : x[2]({i[0], j, i[2]});
        if (std::llround(chosen) == i[1]) value = (adds ? value : 0) + x[1]({i[0], j, i[2]});
      }
      return value;
    });
  };
  const std::vector<Input> by_element = {{{n, 5, 2}}, {{n, 4, 2}}, {{n, 4, 2}, Input::position, 5}};
  const std::vector<Input> by_row = {{{n, 5, 2}}, {{n, 4, 2}}, {{4}, Input::position, 5}};
  const auto where_true = [](Of x, double (*value)(Of, At)) {
    Values values;
    oracle::for_each(x[0].shape, [&](At i) {
      if (x[1](i) != 0) values.push_back(value(x, i));
    });
    return Array{{std::ssize(values)}, values};
  };
  // clang-format off
  rows.insert(rows.end(), {
      {"scatter", by_element, [](In x) { return scatter(x[0], 1, x[2], x[1]); }, written(false), true},
      {"scatter_add", by_element, [](In x) { return scatter_add(x[0], 1, x[2], x[1]); }, written(true), true},
      {"index_add", by_row, [](In x) { return index_add(x[0], 1, x[2], x[1]); }, written(true), true},
      {"index_put", by_row, [](In x) { return index_put(x[0], {Slice{}, x[2]}, x[1]); }, written(false), true},
      {"index_put, adding", by_row, [](In x) { return index_put(x[0], {ellipsis, x[2], Slice{}}, x[1], {true}); },
       written(true), true},
      {"index", {{{n, 5, 4, 3, 6}}, {{2, 1}, Input::position, 4}, {{3}, Input::position, 3}},
       [](In x) { return hs::index(x[0], {Slice{}, -2, x[1], x[2] - 3, new_axis, Slice{1, -1, 2}}); },
       per_element({2, 3, 1, 2}, [](Of x, At i) {
         return x[0]({i[0], 3, std::llround(x[1]({i[1], 0})), std::llround(x[2]({i[2]})), 1 + 2 * i[4]}); }), true},
      {"index by a mask", {{{n, 5}}, {{n, 5}, Input::mask}}, [](In x) { return hs::index(x[0], {x[1]}); },
       [=](Of x) { return where_true(x, [](Of all, At i) { return all[0](i); }); }, true},
      {"masked_select", {{{n, 9}}, {{9}, Input::mask}}, [](In x) { return masked_select(x[0], x[1]); },
       [=](Of x) { return where_true(x, [](Of all, At i) { return all[0](i); }); }, true},
      {"nonzero", {{{n, 5}}, {{n, 5}, Input::mask}}, [](In x) { return select(nonzero(x[1]), 1, 1); },
       [=](Of x) { return where_true(x, [](Of /*all*/, At i) { return static_cast<double>(i[1]); }); }},
      {"one_hot", {{{n, 2}, Input::position, 4}}, [](In x) { return one_hot(x[0], 4); },
       per_element({2, 4}, [](Of x, At i) { return std::llround(x[0]({i[0], i[1]})) == i[2] ? 1 : 0; })},
  });
  // clang-format on
}

/// From 3 by 5 pixels to 7 by 4.
OpRow bilinear(const char* name, bool corners) {
  const auto taps = [=](std::int64_t i, double from, double to) {
    const auto at = static_cast<double>(i);
    const double x = corners ? at * (from - 1) / (to - 1) : std::clamp((at + 0.5) * from / to - 0.5, 0.0, from - 1);
    return std::tuple(std::llround(std::floor(x)), std::llround(std::min(std::floor(x) + 1, from - 1)),
                      x - std::floor(x));
  };
  return {name,
          {{{n, 2, 3, 5}}},
          [=](In x) { return interpolate(x[0], {Size2d(7, 4), {}, Interpolation::bilinear, corners}); },
          per_element({2, 7, 4}, [=](Of x, At i) {
            const auto row = [&](std::int64_t r) {
              const auto [left, right, across] = taps(i[3], 5, 4);
              return (1 - across) * x[0]({i[0], i[1], r, left}) + across * x[0]({i[0], i[1], r, right});
            };
            const auto [above, below, down] = taps(i[2], 3, 7);
            return (1 - down) * row(above) + down * row(below);
          })};
}

void add_image_rows(std::vector<OpRow>& rows) {
  // From 6 by 5 pixels to 2 by 3: three rows each, and columns 0 to 1, 1 to 3 and 3 to 4.
  const auto adaptive = [](double (*summary)(const Values&)) {
    return per_element({2, 2, 3}, [=](Of x, At i) {
      const std::int64_t first = std::array{0, 1, 3}[i[3]];
      return summary(generate({3, i[3] == 1 ? 3 : 2}, [&](At t) {
                       return x[0]({i[0], i[1], 3 * i[2] + t[0], first + t[1]});
                     }).values);
    });
  };
  const auto transposed = [](const char* name, const Index& filter, const ConvTranspose2dOptions& options) {
    return OpRow{name,
                 {{{n, 4, 3, 4}}, {filter}},
                 [=](In x) { return conv_transpose2d(x[0], x[1], options); },
                 [=](Of x) { return oracle::conv_transpose2d(x[0], x[1], options); }};
  };
  const auto overhanging = [](Of x, At i) {
    Values window;
    oracle::for_each({2, 3}, [&](At t) {
      const Index at = {i[0], i[1], 2 * i[2] + t[0], 2 * i[3] - 1 + t[1]};
      if (at[2] < 5 && at[3] >= 0 && at[3] < 6) window.push_back(x[0](at));
    });
    return window;
  };
  const auto one_row = [](Array array) {
    array.shape.insert(array.shape.begin() + 2, 1);
    return array;
  };
  // clang-format off
  rows.insert(rows.end(), {
      {"interpolate", {{{n, 2, 3, 5}}}, [](In x) { return interpolate(x[0], {.scale_factor = 1.5}); },
       per_element({2, 4, 7}, [](Of x, At i) { return x[0]({i[0], i[1], i[2] * 2 / 3, i[3] * 2 / 3}); })},
      bilinear("interpolate, bilinear", false),
      bilinear("interpolate, by the corners", true),
      {"avg_pool2d", {{{n, 3, 5, 7}}}, [](In x) { return avg_pool2d(x[0], 3, {2, 1}); },
       [](Of x) { return oracle::conv2d(x[0], {{3, 1, 3, 3}, Values(27, 1.0 / 9)}, {{}, {0}}, {{}, 2, 1, 1, 3}); }},
      {"adaptive_avg_pool2d", {{{n, 2, 6, 5}}}, [](In x) { return adaptive_avg_pool2d(x[0], {2, 3}); },
       adaptive(oracle::average)},
      {"adaptive_max_pool2d", {{{n, 2, 6, 5}}}, [](In x) { return adaptive_max_pool2d(x[0], {2, 3}); },
       adaptive(oracle::largest)},
      {"conv1d", {{{n, 4, 11}}, {{6, 2, 3}}, {{6}}}, [](In x) { return conv1d(x[0], x[1], {x[2], 2, 1, 2, 2}); },
       [=](Of x) {
         const Array y = oracle::conv2d(one_row(x[0]), one_row(x[1]), x[2], {{}, {1, 2}, {0, 1}, {1, 2}, 2});
         return Array{{y.shape[0], 6, y.shape[3]}, y.values};
       }},
      transposed("conv_transpose2d", {4, 3, 4, 4}, {.stride = 2, .padding = 1}),
      transposed("conv_transpose2d, grouped and dilated", {4, 3, 3, 2}, {{}, {3, 2}, {1, 0}, {2, 1}, {1, 2}, 2}),
      {"conv_transpose2d, with a bias", {{{n, 4, 3, 4}}, {{4, 3, 2, 3}}, {{6}}},
       [](In x) { return conv_transpose2d(x[0], x[1], {.bias = x[2], .stride = {3, 2}, .groups = 2}); },
       [](Of x) {
         const Array y = oracle::conv_transpose2d(x[0], x[1], {.stride = {3, 2}, .groups = 2});
         return generate(y.shape, [&](At i) { return y(i) + x[2]({i[1]}); });
       }},
      {"group_norm", {{{n, 6, 5}}, {{6}}, {{6}}}, [](In x) { return group_norm(x[0], 2, {x[1], x[2]}); },
       [](Of x) {
         const Array y{x[0].shape, oracle::standardise({{x[0].shape[0], 2, 15}, x[0].values}, {2}, 1e-5).values};
         return generate(y.shape, [&](At i) { return y(i) * x[1]({i[1]}) + x[2]({i[1]}); });
       }, false, false, [](In x) { return detail::plain_group_norm(x[0], 2, x[1], x[2], 1e-5); }},
      // The last windows have one row of the image, and one column of it and one of padding.
      {"avg_pool2d, in ceil_mode", {{{n, 2, 5, 6}}}, [](In x) { return avg_pool2d(x[0], {2, 3}, {2, {0, 1}, true}); },
       per_element({2, 3, 4}, [=](Of x, At i) {
         return oracle::total(overhanging(x, i)) / (i[2] == 2 ? 1 : 2) / (i[3] == 3 ? 2 : 3); })},
      {"max_pool2d, in ceil_mode", {{{n, 2, 5, 6}}}, [](In x) { return max_pool2d(x[0], {2, 3}, {2, {0, 1}, true}); },
       per_element({2, 3, 4}, [=](Of x, At i) { return oracle::largest(overhanging(x, i)); })},
  });
  // clang-format on
}

void add_loss_rows(std::vector<OpRow>& rows) {
  const auto terms = [](double (*term)(double, double, double)) { return [=](Of x) { return oracle::map(x, term); }; };
  const auto weighted = [](const char* name, double smoothing, Reduction reduction) {
    const auto options = [=](Device device) {
      return CrossEntropyOptions{1, smoothing, reduction, tensor({0.5, 1, 2, 0.25}, {4}, {float16, device})};
    };
    return OpRow{name,
                 {{{n, 4, 3}}, {{n, 3}, Input::position, 4}},
                 [=](In x) {
                   CrossEntropyOptions given = options(x[0].device());
                   given.weight = cast(given.weight, x[0].dtype());
                   return cross_entropy(x[0], x[1], given);
                 },
                 [=](Of x) { return oracle::cross_entropy(x[0], x[1], options({})); }};
  };
  // clang-format off
  rows.insert(rows.end(), {
      {"l1_loss", {{{n, 7}}, {{n, 7}}}, [](In x) { return l1_loss(x[0], x[1], {Reduction::none}); },
       terms([](double x, double t, double) { return std::abs(x - t); })},
      {"kl_div", {{{n, 7}}, {{n, 7}, Input::positive}}, [](In x) { return kl_div(x[0], x[1], {Reduction::none}); },
       terms([](double x, double t, double) { return t * (std::log(t) - x); })},
      {"kl_div of logarithms", {{{n, 7}}, {{n, 7}}}, [](In x) { return kl_div(x[0], x[1], {Reduction::none, true}); },
       terms([](double x, double t, double) { return std::exp(t) * (t - x); })},
      {"binary_cross_entropy_with_logits", {{{n, 7}}, {{n, 7}}, {{7}, Input::positive}},
       [](In x) { return binary_cross_entropy_with_logits(x[0], x[1], {{}, x[2], Reduction::none}); },
       terms([](double x, double t, double w) {
         return -w * t * std::log(1 / (1 + std::exp(-x))) - (1 - t) * std::log(1 / (1 + std::exp(x)));
       })},
      {"cross_entropy with probabilities", {{{n, 4, 3}}, {{n, 4, 3}, Input::positive}},
       [](In x) { return cross_entropy(x[0], x[1], {.label_smoothing = 0.5, .reduction = Reduction::none}); },
       [](Of x) {
         const auto term = [](double log_p, double p, double) { return -(p / 2 + 0.125) * log_p; };
         return oracle::reduce(oracle::map({oracle::log_softmax(x[0], 1), x[1]}, term), {1}, false, oracle::total);
       }},
      weighted("cross_entropy with class weights", 0, Reduction::mean),
      weighted("cross_entropy with class weights, smoothed", 0.25, Reduction::none),
  });
  // clang-format on
}

}  // namespace

std::vector<OpRow> composite_rows() {
  std::vector<OpRow> rows;
  for (const auto add_rows :
       {add_choosing_rows, add_rearranging_rows, add_indexing_rows, add_image_rows, add_loss_rows}) {
    add_rows(rows);
  }
  return rows;
}

}  // namespace test
