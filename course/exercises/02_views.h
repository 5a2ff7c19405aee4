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
  // Your code goes here.
  return 0;
}

inline View transpose(View view, int dim0, int dim1) {
  // Your code goes here.
  return view;
}

// Python's start:end:step along `dim`, for 0 <= start < end <= size and step > 0.
inline View slice(View view, int dim, int start, int end, int step) {
  // Your code goes here.
  return view;
}

// Broadcasts to `shape`, which may have more dimensions. The two shapes are lined up at their last dimensions.
inline View expand(View view, const std::vector<int>& shape) {
  // Your code goes here.
  return view;
}
