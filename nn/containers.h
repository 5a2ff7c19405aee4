// Modules that own others, and name them 0, 1, 2 and so on. `emplace<Conv2d>(3, 8, 3, {.padding = 1})`
// takes braces for any layer that names their type `Options`.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "halfstep/nn/module.h"

namespace halfstep::nn {

/// Modules of one type, for a `forward` to call as it likes.
template <class Element>
class ModuleList : public Module {
 public:
  template <class... Args>
  Element& emplace(Args&&... args) {
    Element& element = elements_.emplace_back(std::forward<Args>(args)...);
    add(std::to_string(size() - 1), element);
    return element;
  }

  // A braced list has no type to deduce, so each number of sizes before it needs a form of its own.
  template <class A, class E = Element>
  E& emplace(const A& a, const typename E::Options& options) {
    return emplace(a, typename E::Options(options));
  }
  template <class A, class B, class E = Element>
  E& emplace(const A& a, const B& b, const typename E::Options& options) {
    return emplace(a, b, typename E::Options(options));
  }
  template <class A, class B, class C, class E = Element>
  E& emplace(const A& a, const B& b, const C& c, const typename E::Options& options) {
    return emplace(a, b, c, typename E::Options(options));
  }

  std::size_t size() const { return elements_.size(); }
  Element& operator[](std::size_t index) { return elements_.at(index); }
  const Element& operator[](std::size_t index) const { return elements_.at(index); }
  auto begin() { return elements_.begin(); }
  auto end() { return elements_.end(); }
  auto begin() const { return elements_.begin(); }
  auto end() const { return elements_.end(); }

 private:
  std::deque<Element> elements_;
};

/// Layers and functions that each take the result of the one before.
class Sequential : public Layer<Sequential> {
 public:
  template <class Element, class... Args>
  Element& emplace(Args&&... args) {
    const auto layer = std::make_shared<Element>(std::forward<Args>(args)...);
    add(std::to_string(steps_.size()), *layer);
    append([layer](const Tensor& x) { return (*layer)(x); });
    return *layer;
  }

  // A braced list has no type to deduce, so each number of sizes before it needs a form of its own.
  template <class E, class A>
  E& emplace(const A& a, const typename E::Options& options) {
    return emplace<E>(a, typename E::Options(options));
  }
  template <class E, class A, class B>
  E& emplace(const A& a, const B& b, const typename E::Options& options) {
    return emplace<E>(a, b, typename E::Options(options));
  }
  template <class E, class A, class B, class C>
  E& emplace(const A& a, const B& b, const C& c, const typename E::Options& options) {
    return emplace<E>(a, b, c, typename E::Options(options));
  }

  /// Such as `hs::relu`. It takes a number too, so that the layers' names are PyTorch's.
  void append(std::function<Tensor(const Tensor&)> function) { steps_.push_back(std::move(function)); }
  /// Such as `hs::gelu`, whose pointer has lost its default options.
  template <class Options>
    requires std::is_aggregate_v<Options>
  void append(Tensor (*function)(const Tensor&, const Options&), const Options& options = {}) {
    append([function, options](const Tensor& x) { return function(x, options); });
  }

  Tensor forward(Tensor x) const {
    const Scope scope(*this);
    for (const auto& step : steps_) x = step(x);
    return x;
  }

 private:
  std::vector<std::function<Tensor(const Tensor&)>> steps_;
};

}  // namespace halfstep::nn
