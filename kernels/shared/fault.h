#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "halfstep/core/error.h"
#include "halfstep/core/half.h"

namespace halfstep::kernels {

struct BadIndex : Error {
  explicit BadIndex(const std::string& cause) : Error("gather, scatter, index or embedding: " + cause) {}

  std::string cause() const { return std::strchr(what(), ':') + 2; }
};

/// A bad value that only a kernel can see. The kernel notes it and gives NaN, so that no optimizer applies the step.
/// The CPU throws when the kernel ends, and a GPU when the host next reads from it.
struct Fault {
  enum class Kind : std::int64_t { none, label, index };

  Kind kind = Kind::none;
  std::int64_t value = 0;
  std::int64_t limit = 0;

  void raise() const {
    if (kind == Kind::none) return;
    const std::string range = " is outside 0 to " + std::to_string(limit - 1);
    if (kind == Kind::index) {
      throw BadIndex("index " + std::to_string(value) + range + ". Check the indices.");
    }
    throw Error("cross_entropy: label " + std::to_string(value) + range + ", the " + std::to_string(limit) +
                " classes of the logits. Number labels from 0, give the model more classes, or set .ignore_index.");
  }

  /// Whether `candidate` lies in [0, bound). Of the threads that find otherwise, the first is heard.
  HALFSTEP_SHARED bool admits(Kind what, std::int64_t candidate, std::int64_t bound) {
    if (candidate >= 0 && candidate < bound) return true;
    auto* word = reinterpret_cast<unsigned long long*>(&kind);
#ifdef __CUDA_ARCH__
    const bool first = atomicCAS(word, 0, static_cast<unsigned long long>(what)) == 0;
#else
    const bool first = __sync_bool_compare_and_swap(word, 0, static_cast<unsigned long long>(what));
#endif
    if (first) {
      value = candidate;
      limit = bound;
    }
    return false;
  }
};

}  // namespace halfstep::kernels
