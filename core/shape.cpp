#include "halfstep/core/shape.h"

#include <algorithm>
#include <ostream>

#include "halfstep/core/check.h"

namespace halfstep {

Shape::Shape(const std::int64_t* first, const std::int64_t* last) {
  for (; first != last; ++first) push_back(*first);
}

void Shape::push_back(std::int64_t value) {
  require(size_ < max_rank, "a tensor has at most {} dimensions, and {} needs another. Merge some with reshape.",
          max_rank, *this);
  values_[size_++] = value;
}

void Shape::insert(std::size_t index, std::int64_t value) {
  push_back(value);
  std::rotate(begin() + index, end() - 1, end());
}

void Shape::erase(std::size_t index) {
  std::copy(begin() + index + 1, end(), begin() + index);
  --size_;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::int64_t value : shape) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "(" + text + ")";
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }

}  // namespace halfstep
