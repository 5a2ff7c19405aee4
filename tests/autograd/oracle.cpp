#include "halfstep/tests/autograd/oracle.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace test::oracle {
namespace {

Index broadcast_shape(const Arrays& inputs) {
  Index shape;
  for (const Array& input : inputs) {
    if (input.shape.size() > shape.size()) shape.insert(shape.begin(), input.shape.size() - shape.size(), 1);
    for (std::size_t back = 1; back <= input.shape.size(); ++back) {
      if (shape[shape.size() - back] == 1) shape[shape.size() - back] = input.shape[input.shape.size() - back];
    }
  }
  return shape;
}

std::int64_t slide(std::int64_t size, std::int64_t kernel, std::int64_t stride, std::int64_t padding,
                   std::int64_t dilation) {
  return (size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1;
}

}  // namespace

double Array::operator()(const Index& index) const {
  std::int64_t at = 0;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    at = at * shape[d] + (shape[d] == 1 ? 0 : index[index.size() - shape.size() + d]);
  }
  return values.at(at);
}

void for_each(const Index& shape, const std::function<void(const Index&)>& body) {
  Index index(shape.size());
  for (std::int64_t left = hs::Shape(shape).numel(); left > 0; --left) {
    body(index);
    for (std::size_t d = shape.size(); d-- > 0;) {
      index[d] = (index[d] + 1) % shape[d];
      if (index[d] != 0) break;
    }
  }
}

Array generate(const Index& shape, const std::function<double(const Index&)>& element) {
  Array result{shape, {}};
  for_each(shape, [&](const Index& index) { result.values.push_back(element(index)); });
  return result;
}

Array map(const Arrays& inputs, const std::function<double(double, double, double)>& formula) {
  return generate(broadcast_shape(inputs), [&](const Index& i) {
    return formula(inputs[0](i), inputs.size() > 1 ? inputs[1](i) : 0, inputs.size() > 2 ? inputs[2](i) : 0);
  });
}

Array reduce(const Array& x, const Index& dims, bool keepdim, const std::function<double(const Values&)>& summary) {
  Index kept = x.shape;
  Index along(x.shape.size(), 1);
  for (const std::int64_t d : dims) std::swap(kept[d], along[d]);
  Array result = generate(kept, [&](const Index& outer) {
    return summary(generate(along, [&](Index index) {
                     for (std::size_t d = 0; d < index.size(); ++d) index[d] += outer[d];
                     return x(index);
                   }).values);
  });
  for (auto d = dims.rbegin(); !keepdim && d != dims.rend(); ++d) result.shape.erase(result.shape.begin() + *d);
  return result;
}

double total(const Values& values) { return std::accumulate(values.begin(), values.end(), 0.0); }
double average(const Values& values) { return total(values) / static_cast<double>(values.size()); }

double variance(const Values& values, double correction) {
  const double mean = average(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return squares / (static_cast<double>(values.size()) - correction);
}

double largest(const Values& values) {
  return std::ranges::any_of(values, [](double v) { return std::isnan(v); }) ? nan : std::ranges::max(values);
}

Array log_softmax(const Array& x, std::int64_t dim) {
  const Array shifted = map({x, reduce(x, {dim}, true, largest)}, [](double a, double top, double) { return a - top; });
  const Array sums = reduce(map({shifted}, [](double a, double, double) { return std::exp(a); }), {dim}, true, total);
  return map({shifted, sums}, [](double a, double sum, double) { return a - std::log(sum); });
}

Array standardise(const Array& x, const Index& dims, double eps) {
  return map({x, reduce(x, dims, true, average), reduce(x, dims, true, [](const Values& v) { return variance(v, 0); })},
             [=](double a, double mean, double var) { return (a - mean) / std::sqrt(var + eps); });
}

Array transposed(const Array& matrices) {
  const auto flip = [](Index index) {
    std::swap(index[index.size() - 1], index[index.size() - 2]);
    return index;
  };
  return generate(flip(matrices.shape), [&](const Index& i) { return matrices(flip(i)); });
}

// (..., M, 1, K) times (..., 1, N, K), summed over K.
Array matmul(const Array& a, const Array& b) {
  Arrays both = {a, transposed(b)};
  both[0].shape.insert(both[0].shape.end() - 1, 1);
  both[1].shape.insert(both[1].shape.end() - 2, 1);
  const Array products = map(both, [](double x, double y, double) { return x * y; });
  return reduce(products, {std::ssize(products.shape) - 1}, false, total);
}

Array conv2d(const Array& x, const Array& w, const Array& bias, const hs::Conv2dOptions& o) {
  const Index shape = {x.shape[0], w.shape[0],
                       slide(x.shape[2], w.shape[2], o.stride.height, o.padding.height, o.dilation.height),
                       slide(x.shape[3], w.shape[3], o.stride.width, o.padding.width, o.dilation.width)};
  return generate(shape, [&](const Index& i) {
    double sum = bias({i[1]});
    const std::int64_t first_channel = i[1] / (w.shape[0] / o.groups) * w.shape[1];
    for_each({w.shape[1], w.shape[2], w.shape[3]}, [&](const Index& tap) {
      const std::int64_t row = i[2] * o.stride.height - o.padding.height + tap[1] * o.dilation.height;
      const std::int64_t column = i[3] * o.stride.width - o.padding.width + tap[2] * o.dilation.width;
      if (row < 0 || row >= x.shape[2] || column < 0 || column >= x.shape[3]) return;
      sum += x({i[0], first_channel + tap[0], row, column}) * w({i[1], tap[0], tap[1], tap[2]});
    });
    return sum;
  });
}

// Each input pixel adds a stamp of the filter to the result.
Array conv_transpose2d(const Array& x, const Array& w, const hs::ConvTranspose2dOptions& o) {
  const auto grown = [&](std::size_t dim, std::int64_t hs::Size2d::* side) {
    return (x.shape[dim] - 1) * o.stride.*side - 2 * o.padding.*side + o.dilation.*side * (w.shape[dim] - 1) +
           o.output_padding.*side + 1;
  };
  const Index shape = {x.shape[0], w.shape[1] * o.groups, grown(2, &hs::Size2d::height), grown(3, &hs::Size2d::width)};
  Array y{shape, Values(hs::Shape(shape).numel())};
  for_each(x.shape, [&](const Index& i) {
    for_each({w.shape[1], w.shape[2], w.shape[3]}, [&](const Index& tap) {
      const std::int64_t channel = i[1] / (x.shape[1] / o.groups) * w.shape[1] + tap[0];
      const std::int64_t row = i[2] * o.stride.height - o.padding.height + tap[1] * o.dilation.height;
      const std::int64_t column = i[3] * o.stride.width - o.padding.width + tap[2] * o.dilation.width;
      if (row < 0 || row >= shape[2] || column < 0 || column >= shape[3]) return;
      y.values[((i[0] * shape[1] + channel) * shape[2] + row) * shape[3] + column] +=
          x(i) * w({i[1], tap[0], tap[1], tap[2]});
    });
  });
  return y;
}

Array max_pool2d(const Array& x, hs::Size2d kernel, hs::Size2d stride, hs::Size2d padding) {
  const Index shape = {x.shape[0], x.shape[1], slide(x.shape[2], kernel.height, stride.height, padding.height, 1),
                       slide(x.shape[3], kernel.width, stride.width, padding.width, 1)};
  return generate(shape, [&](const Index& i) {
    return largest(generate({kernel.height, kernel.width}, [&](const Index& tap) {
                     const std::int64_t row = i[2] * stride.height - padding.height + tap[0];
                     const std::int64_t column = i[3] * stride.width - padding.width + tap[1];
                     return row < 0 || row >= x.shape[2] || column < 0 || column >= x.shape[3]
                                ? -inf
                                : x({i[0], i[1], row, column});
                   }).values);
  });
}

Array cross_entropy(const Array& logits, const Array& labels, const hs::CrossEntropyOptions& options) {
  const Values weights = options.weight.defined() ? options.weight.to_vector<double>() : Values(logits.shape[1], 1);
  const Array plain = log_softmax(logits, 1);
  const Array log_p = generate(plain.shape, [&](const Index& i) { return weights[i[1]] * plain(i); });
  const Array mean_log_p = reduce(log_p, {1}, false, average);
  double counted = 0;
  Array losses = generate(labels.shape, [&](const Index& i) {
    const auto label = static_cast<std::int64_t>(labels(i));
    if (label == options.ignore_index) return 0.0;
    counted += weights[label];
    Index chosen = i;
    chosen.insert(chosen.begin() + 1, label);
    const double s = options.label_smoothing;
    return -(1 - s) * log_p(chosen) - (s > 0 ? s * mean_log_p(i) : 0);
  });
  if (options.reduction == hs::Reduction::none) return losses;
  return {{}, {total(losses.values) / (options.reduction == hs::Reduction::mean ? (counted > 0 ? counted : 1) : 1)}};
}

}  // namespace test::oracle
