// Lesson 2: a reshape has the right shape and the wrong elements. With an argument, a transpose follows it.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  // Three tokens of four features. The digits of each value are its token and its feature.
  const hs::Tensor x = hs::tensor({11, 12, 13, 14, 21, 22, 23, 24, 31, 32, 33, 34}, {3, 4});

  // Attention wants (heads, tokens, features of a head), so the first head should see features 1 and 2 of every token.
  const hs::Tensor heads = fixed ? hs::transpose(hs::reshape(x, {3, 2, 2}), 0, 1) : hs::reshape(x, {2, 3, 2});
  const std::vector<int> first = hs::select(heads, 0, 0).to_vector<int>();

  std::cout << "The shape is " << to_string(heads.shape()) << ", and the strides are " << to_string(heads.strides())
            << "\nThe first head sees";
  for (const int value : first) std::cout << ' ' << value;
  std::cout << '\n';
  return first == std::vector{11, 12, 21, 22, 31, 32} ? 0 : 1;
}
