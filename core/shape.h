#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace halfstep {

/// Up to eight integers, held without an allocation: sizes, strides or a list of dimensions.
class Shape {
 public:
  static constexpr std::size_t max_rank = 8;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> values) : Shape(values.begin(), values.end()) {}
  Shape(const std::vector<std::int64_t>& values) : Shape(values.data(), values.data() + values.size()) {}
  Shape(const std::int64_t* first, const std::int64_t* last);

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::int64_t& operator[](std::size_t index) { return values_[index]; }
  std::int64_t operator[](std::size_t index) const { return values_[index]; }
  std::int64_t back() const { return values_[size_ - 1]; }
  std::int64_t* begin() { return values_.data(); }
  std::int64_t* end() { return begin() + size_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return begin() + size_; }

  void push_back(std::int64_t value);
  void insert(std::size_t index, std::int64_t value);
  void erase(std::size_t index);

  /// The product of the values; 1 for a scalar's empty shape.
  std::int64_t numel() const {
    std::int64_t product = 1;
    for (const std::int64_t value : *this) product *= value;
    return product;
  }

  friend bool operator==(const Shape& a, const Shape& b) {
    bool same = a.size_ == b.size_;
    for (std::size_t i = 0; same && i < a.size_; ++i) same = a[i] == b[i];
    return same;
  }

 private:
  std::array<std::int64_t, max_rank> values_{};
  std::size_t size_ = 0;
};

std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace halfstep
