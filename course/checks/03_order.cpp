#include "03_order.h"

#include "expect.h"

// Each of `tape` is made from earlier ones, and the last depends on all.
void check(const std::string& what, tiny::Tensors tape) {
  std::map<const tiny::Node*, std::size_t> places;
  for (const tiny::Tensor& x : backward_order(tape.back())) {
    expect(places.emplace(x.get(), places.size()).second, "In " + what + ", a tensor is listed twice.");
  }
  expect_near("For " + what + ", the list's length", static_cast<double>(places.size()),
              static_cast<double>(tape.size()), 0,
              "Follow `inputs` down to the leaves, with a list of what is pending.");
  const std::string too_early =
      "In " + what +
      ", a tensor comes before one that uses it, so its gradient would be incomplete.\n"
      "Count each tensor's uses first, and list it only when the last of them has been listed.";
  for (const tiny::Tensor& y : tape) {
    for (const tiny::Tensor& x : y->inputs) expect(places[y.get()] < places[x.get()], too_early);
  }
  while (!tape.empty()) tape.pop_back();  // From the end, or else the destructors would recurse.
}

tiny::Tensor made_from(const tiny::Tensors& inputs) {
  return std::make_shared<tiny::Node>(tiny::Node{.inputs = inputs});
}

int main() {
  const tiny::Tensor x = tiny::full(1, 1, 1);
  const tiny::Tensor a = exp(x);
  const tiny::Tensor b = tanh(a);
  check("tanh(exp(x))", {x, a, b});
  check("x * x", {x, x * x});
  check("x + tanh(exp(x))", {x, a, b, x + b});
  check("tanh(exp(x)) + x", {x, a, b, b + x});

  tiny::Random random;
  tiny::Tensors tape = {x};
  while (tape.size() < 1000) {
    const auto other = static_cast<std::size_t>(std::abs(random.uniform()) * static_cast<float>(tape.size() - 1));
    tape.push_back(tape.size() % 2 == 0 ? made_from({tape.back(), tape[other]})
                                        : made_from({tape[other], tape.back()}));
  }
  hint_if_it_dies("A long tape has countless paths, so go through each tensor once. Recursion overflows the stack.");
  check("a tangle of 1000 ops", tape);
  while (tape.size() < 50000) tape.push_back(made_from({tape.back()}));
  check("a chain of 50000 ops", std::move(tape));
}
