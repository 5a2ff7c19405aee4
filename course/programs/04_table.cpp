// Lesson 4: a sum that is forced into 16 bits overflows. With an argument, it follows the table.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  hs::amp::Policy policy;
  if (!fixed) policy.set_rule("sum", hs::amp::Rule::low);

  const hs::Tensor x = hs::ones({1000, 100});
  const hs::Tensor w = hs::ones({1, 100}, {.requires_grad = true});
  const auto total = [&] { return hs::sum(hs::linear(x, w)); };

  const hs::amp::Autocast autocast(hs::float16, {.policy = policy});
  for (const hs::amp::TracedOp& op : hs::amp::trace(total).ops) {
    std::cout << op.op << " has the rule " << to_string(op.rule) << ", and gives " << op.largest << " in " << op.output
              << '\n';
  }
  return hs::all_finite(total()) ? 0 : 1;
}
