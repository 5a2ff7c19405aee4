#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {
namespace detail {

struct SavedTensorHooks;
using CallAgain = std::function<void(const std::vector<Tensor>&)>;

/// While it lives, what ops save is dropped, to be made again by `call_again(tensors)`.
class CheckpointScope {
 public:
  CheckpointScope(const std::vector<Tensor>& tensors, CallAgain call_again);
  CheckpointScope(const CheckpointScope&) = delete;
  CheckpointScope& operator=(const CheckpointScope&) = delete;
  ~CheckpointScope();

 private:
  std::shared_ptr<SavedTensorHooks> hooks_;
  SavedTensorHooks* outer_;
};

struct TensorIndex {
  std::size_t index;
};

/// How an argument waits for the rerun: a tensor in the list, a module by reference, anything else as a copy.
template <class T>
auto hold(T&& argument, [[maybe_unused]] std::vector<Tensor>& tensors) {
  if constexpr (std::is_same_v<std::decay_t<T>, Tensor>) {
    tensors.push_back(argument);
    return TensorIndex{tensors.size() - 1};
  } else if constexpr (std::is_copy_constructible_v<std::decay_t<T>>) {
    return std::decay_t<T>(argument);
  } else {
    return std::ref(argument);
  }
}

template <class T>
decltype(auto) restore(T& held, [[maybe_unused]] const std::vector<Tensor>& tensors) {
  if constexpr (std::is_same_v<T, TensorIndex>) {
    return tensors[held.index];
  } else {
    return static_cast<std::unwrap_reference_t<T>&>(held);
  }
}

}  // namespace detail

/// Returns `callable(inputs...)`, but keeps only the inputs for backward, which runs the callable again with the same
/// autocast, module path, training modes, frozen parameters and random numbers. Until then it holds a module by
/// reference and all else by value.
template <class Callable, class... Inputs>
auto checkpoint(Callable&& callable, Inputs&&... inputs) {
  static_assert(std::is_lvalue_reference_v<Callable> || std::is_copy_constructible_v<std::decay_t<Callable>>,
                "a checkpointed module must outlive the backward pass, so it cannot be a temporary");
  std::vector<Tensor> tensors;
  const std::tuple<decltype(detail::hold(callable, tensors)), decltype(detail::hold(inputs, tensors))...> held{
      detail::hold(callable, tensors), detail::hold(inputs, tensors)...};
  const detail::CheckpointScope scope(tensors, [held](const std::vector<Tensor>& restored) {
    auto fresh = held;  // A callable may change its own state.
    std::apply([&](auto&... parts) { (void)std::invoke(detail::restore(parts, restored)...); }, fresh);
  });
  return std::invoke(callable, inputs...);
}

}  // namespace halfstep
