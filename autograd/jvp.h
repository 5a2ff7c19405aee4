#pragma once

#include <concepts>
#include <functional>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

struct JvpOptions {
  /// Leaves the results on the tape, so that they can be differentiated.
  bool create_graph = false;
};

/// Each is a tensor or a list of them, as the function's result is.
template <class Outputs>
struct Jvp {
  Outputs value;
  /// How fast that changes as the inputs move along their tangents. It is FP32 for a 16-bit value.
  Outputs tangent;
};

namespace detail {

Jvp<std::vector<Tensor>> jvp_of_lists(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& f,
                                      const std::vector<Tensor>& inputs, const std::vector<Tensor>& tangents,
                                      const JvpOptions& options);

}  // namespace detail

/// `f(inputs)`, and its Jacobian times `tangents`. It follows any Autocast, and scales FP16 for itself.
template <class Function>
auto jvp(const Function& f, const std::vector<Tensor>& inputs, const std::vector<Tensor>& tangents,
         const JvpOptions& options = {}) {
  if constexpr (std::same_as<std::invoke_result_t<const Function&, const std::vector<Tensor>&>, Tensor>) {
    const auto as_list = [&](const std::vector<Tensor>& x) { return std::vector{f(x)}; };
    const auto [values, rates] = detail::jvp_of_lists(as_list, inputs, tangents, options);
    return Jvp<Tensor>{values[0], rates[0]};
  } else {
    return detail::jvp_of_lists(std::cref(f), inputs, tangents, options);
  }
}

/// The same for a function of one tensor.
template <class Function, std::same_as<Tensor> Input>
auto jvp(const Function& f, const Input& input, const Input& tangent, const JvpOptions& options = {}) {
  return jvp([&](const std::vector<Tensor>& x) { return f(x[0]); }, std::vector{input}, std::vector{tangent}, options);
}

}  // namespace halfstep
