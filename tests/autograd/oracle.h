// Each op's definition, in plain loops over doubles. It shares no code with the kernels.
#pragma once

#include <functional>
#include <vector>

#include "halfstep/tests/support.h"

namespace test::oracle {

using Index = std::vector<std::int64_t>;

struct Array {
  /// Dimensions that it lacks, or in which it has size 1, are broadcast.
  double operator()(const Index& index) const;

  Index shape;
  Values values;
};

using Arrays = std::vector<Array>;

void for_each(const Index& shape, const std::function<void(const Index&)>& body);
Array generate(const Index& shape, const std::function<double(const Index&)>& element);

/// `formula` gets up to three broadcast inputs.
Array map(const Arrays& inputs, const std::function<double(double, double, double)>& formula);

/// `summary` gets the values along `dims`, in row-major order.
Array reduce(const Array& x, const Index& dims, bool keepdim, const std::function<double(const Values&)>& summary);
double total(const Values& values);
double average(const Values& values);
double variance(const Values& values, double correction);
double largest(const Values& values);

Array log_softmax(const Array& x, std::int64_t dim);
Array standardise(const Array& x, const Index& dims, double eps);
Array transposed(const Array& matrices);
Array matmul(const Array& a, const Array& b);
Array conv2d(const Array& x, const Array& w, const Array& bias, const hs::Conv2dOptions& options);
Array conv_transpose2d(const Array& x, const Array& w, const hs::ConvTranspose2dOptions& options);
Array max_pool2d(const Array& x, hs::Size2d kernel, hs::Size2d stride, hs::Size2d padding);
Array cross_entropy(const Array& logits, const Array& labels, const hs::CrossEntropyOptions& options);

}  // namespace test::oracle
