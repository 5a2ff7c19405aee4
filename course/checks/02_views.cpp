#include "02_views.h"

#include "expect.h"

std::string listed(const std::vector<int>& values) {
  std::string list;
  for (const int value : values) list += (list.empty() ? "" : ", ") + text(value);
  return "(" + list + ")";
}

void check(const std::string& what, const View& view, const View& expected, const std::string& hint) {
  const auto described = [](const View& v) {
    return "shape " + listed(v.shape) + ", strides " + listed(v.strides) + " and offset " + text(v.offset);
  };
  bool same = view.shape == expected.shape && view.offset == expected.offset;
  same = same && view.strides.size() == expected.strides.size();
  // The stride of a dimension of size 1 means nothing.
  for (std::size_t d = 0; same && d < view.shape.size(); ++d) {
    same = view.shape[d] == 1 || view.strides[d] == expected.strides[d];
  }
  expect(same, what + " should have " + described(expected) + ",\nbut has " + described(view) + ".\n" + hint);
}

int main() {
  const View x{{4, 5, 6}, {30, 6, 1}, 7};
  expect_near("With strides (30, 6, 1) and offset 7, the position of (1, 2, 3)", position(x, {1, 2, 3}), 52, 0,
              "Add each index times its stride to the offset.");
  expect_near("With strides (1, 0, 9), the position of (3, 2, 1)", position({{4, 5, 6}, {1, 0, 9}}, {3, 2, 1}), 12, 0,
              "Go by the strides, and not by the shape.");
  check("A transpose", transpose(x, 0, 2), {{6, 5, 4}, {1, 6, 30}, 7}, "A size and its stride move together.");
  check("A transpose", transpose(x, 1, 0), {{5, 4, 6}, {6, 30, 1}, 7}, "Only the two given dimensions move.");
  check("The slice 1:3 of dimension 0", slice(x, 0, 1, 3, 1), {{2, 5, 6}, {30, 6, 1}, 37},
        "The view had an offset already. Move it on by `start` strides.");
  check("The slice 1:5:2 of dimension 1", slice(x, 1, 1, 5, 2), {{4, 2, 6}, {30, 12, 1}, 13},
        "The offset moves by the old stride, and then the stride grows.");
  check("The slice 0:5:3 of dimension 2", slice(x, 2, 0, 5, 3), {{4, 5, 2}, {30, 6, 3}, 7},
        "It holds positions 0 and 3, so its size is rounded up.");
  check("(3, 1) expanded to (3, 4)", expand({{3, 1}, {2, 1}, 5}, {3, 4}), {{3, 4}, {2, 0}, 5},
        "Which stride stays on the same element?");
  check("(3, 1, 2) expanded to (3, 3, 4, 2)", expand({{3, 1, 2}, {2, 2, 1}}, {3, 3, 4, 2}),
        {{3, 3, 4, 2}, {0, 2, 0, 1}}, "New dimensions come first, and repeat too.");
}
