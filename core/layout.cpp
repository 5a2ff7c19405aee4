#include "halfstep/core/layout.h"

#include <algorithm>

namespace halfstep::detail {
namespace {

Shape natural_order(const Shape& shape) {
  Shape order = shape;
  for (std::size_t d = 0; d < order.size(); ++d) order[d] = static_cast<std::int64_t>(d);
  return order;
}

}  // namespace

Shape strides_in_order(const Shape& shape, const Shape& order) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (std::size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride *= std::max<std::int64_t>(shape[order[i]], 1);
  }
  return strides;
}

Shape contiguous_strides(const Shape& shape) { return strides_in_order(shape, natural_order(shape)); }

Shape channels_last_strides(const Shape& shape) {
  Shape order = natural_order(shape);
  order.erase(1);
  order.push_back(1);
  return strides_in_order(shape, order);
}

Shape memory_order(const Shape& shape, const Shape& strides) {
  Shape order = natural_order(shape);
  const auto outer = [&](std::int64_t a, std::int64_t b) { return strides[a] > strides[b]; };
  // An insertion sort: it is stable and, unlike std::stable_sort, allocates nothing.
  for (auto* next = order.begin(); next != order.end(); ++next) {
    std::rotate(std::upper_bound(order.begin(), next, *next, outer), next, next + 1);
  }
  return order;
}

bool same_layout(const Shape& shape, const Shape& a, const Shape& b) {
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1 && a[d] != b[d]) return shape.numel() == 0;
  }
  return true;
}

bool is_dense(const Shape& shape, const Shape& strides) {
  return same_layout(shape, strides, strides_in_order(shape, memory_order(shape, strides)));
}

bool repeats_elements(const Shape& shape, const Shape& strides) {
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1 && strides[d] == 0) return true;
  }
  return false;
}

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (std::size_t d = 0; d < shorter.size(); ++d) {
    std::int64_t& size = result[result.size() - shorter.size() + d];
    if (size == 1) size = shorter[d];
    if (shorter[d] != 1 && shorter[d] != size) return std::nullopt;
  }
  return result;
}

Shape broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target) {
  Shape result = target;
  const std::size_t added = target.size() - shape.size();
  for (std::size_t d = 0; d < target.size(); ++d) {
    result[d] = d >= added && shape[d - added] == target[d] ? strides[d - added] : 0;
  }
  return result;
}

}  // namespace halfstep::detail
