// One row tests an op on every device and dtype, in every layout, and to the third derivative.
#pragma once

#include <string>

#include "halfstep/tests/autograd/oracle.h"

namespace test {

using Tensors = std::vector<Tensor>;
using Function = std::function<Tensor(const Tensors&)>;

/// A size that is 3 and, in the empty variant, 0.
inline constexpr std::int64_t n = -1;

struct Input {
  enum Kind : std::uint8_t { real, positive, mask, position };

  oracle::Index shape;
  Kind kind = real;
  /// Positions lie below this.
  std::int64_t bound = 0;
};

struct OpRow {
  std::string name;
  std::vector<Input> inputs;
  Function op;
  std::function<oracle::Array(const oracle::Arrays&)> definition;
  bool takes_integers = false;
  /// NaN and infinities go into every input, and not only the first.
  bool is_elementwise = false;
  /// For a fused op.
  Function twin = {};
};

// Short names for the rows: an op's tensors, its definition's arrays, and a position in one.
using In = const Tensors&;
using Of = const oracle::Arrays&;
using At = const oracle::Index&;

const std::vector<OpRow>& op_table();
/// Those of its rows that are for ops made of others.
std::vector<OpRow> composite_rows();

}  // namespace test
