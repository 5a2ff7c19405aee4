// Lesson 2: views that copy nothing.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

// Strides and the offset count elements. You may assume that all arguments are in range.
struct View {
  std::vector<int> shape;
  std::vector<int> strides;
  int offset = 0;
};

// Where in memory the element at `index` lies.
inline int position(const View& view, const std::vector<int>& index) {
  int place = view.offset;
  for (std::size_t d = 0; d < index.size(); ++d) place += index[d] * view.strides[d];
  return place;
}

inline View transpose(View view, int dim0, int dim1) {
  std::swap(view.shape[dim0], view.shape[dim1]);
  std::swap(view.strides[dim0], view.strides[dim1]);
  return view;
}

// Python's start:end:step along `dim`, for 0 <= start < end <= size and step > 0.
inline View slice(View view, int dim, int start, int end, int step) {
  view.offset += start * view.strides[dim];
  view.shape[dim] = (end - start + step - 1) / step;
  view.strides[dim] *= step;
  return view;
}

// Broadcasts to `shape`, which may have more dimensions. The two shapes are lined up at their last dimensions.
inline View expand(View view, const std::vector<int>& shape) {
  const std::size_t added = shape.size() - view.shape.size();
  view.strides.insert(view.strides.begin(), added, 0);
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] == 1) view.strides[added + d] = 0;
  }
  view.shape = shape;
  return view;
}
