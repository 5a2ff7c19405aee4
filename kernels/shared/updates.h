// The fused updates. Each has a twin in plain ops, beside its optimizer in optim/.
#pragma once

#include <cmath>
#include <cstdint>
#include <variant>

#include "halfstep/core/element.h"
#include "halfstep/kernels/shared/conversion.h"
#include "halfstep/kernels/shared/moments.h"
#include "halfstep/kernels/shared/step_status.h"

namespace halfstep::kernels {

/// What a rule reads and writes, element by element: a parameter's own tensors or, if it is lean, a few decoded values.
template <class T>
struct Operands {
  T* weight;
  const T* gradient;
  T* first;
  T* second;
  const T* curvature;
};

/// One parameter in a fused update. Its tensors have `dtype`, which is FP32 or FP64, and lie in the weight's order.
struct Parameter {
  void* weight = nullptr;
  DType dtype = DType::float32;
  /// Its moments are `MomentBlock`s, but for one that has a value for each of AdaHessian's blocks. Its gradient and
  /// curvature may be BF16.
  bool is_lean = false;
  DType gradient_dtype = DType::float32;
  DType curvature_dtype = DType::float32;
  DType copy_dtype = DType::bfloat16;
  std::int64_t size = 0;
  /// May be null. It gets the new weight in 16 bits, while that is at hand.
  void* copy = nullptr;
  const void* gradient = nullptr;
  void* first = nullptr;   ///< Momentum, or the mean gradient.
  void* second = nullptr;  ///< The mean square, of the gradient or of each block's curvature.
  /// Updates so far, then those that had a curvature. They are counted after the update.
  std::int64_t* counts = nullptr;
  double lr_factor = 1;
  double weight_decay = 0;

  // AdaHessian's. A block is `block_length` elements that lie `block_stride` apart, and the last may be short.
  const void* curvature = nullptr;
  std::int64_t block_length = 1;
  std::int64_t block_stride = 1;

  HALFSTEP_SHARED std::int64_t blocks() const { return (size + block_length - 1) / block_length; }
  /// Units of work: blocks, which for the other optimizers and for a lean parameter are single elements.
  HALFSTEP_SHARED std::int64_t items() const { return is_lean ? size : blocks(); }

  HALFSTEP_SHARED std::int64_t start_of(std::int64_t block) const {
    return block_stride == 1 ? block * block_length
                             : block / block_stride * block_stride * block_length + block % block_stride;
  }
  HALFSTEP_SHARED std::int64_t length_from(std::int64_t start) const {
    return block_stride > 1 || start + block_length <= size ? block_length : size - start;
  }

  /// For a lean parameter: the mean square of the block of each of `count` elements, from `element` on.
  HALFSTEP_SHARED void spread_squares(float* out, std::int64_t element, int count) const {
    const float* group = static_cast<const float*>(second) + element / (block_stride * block_length) * block_stride;
    std::int64_t lane = element % block_stride;
    std::int64_t row = element / block_stride % block_length;
    for (int i = 0; i < count; ++i) {
      out[i] = group[lane];
      if (++lane < block_stride) continue;
      lane = 0;
      if (++row < block_length) continue;
      row = 0;
      group += block_stride;
    }
  }

  Conversion copying() const { return {{copy, copy_dtype, size}, {weight, dtype}}; }

  template <class T>
  HALFSTEP_SHARED Operands<T> operands() const {
    return {static_cast<T*>(weight), static_cast<const T*>(gradient), static_cast<T*>(first), static_cast<T*>(second),
            static_cast<const T*>(curvature)};
  }

  /// Calls `visitor` with a value of its type.
  template <class Visitor>
  HALFSTEP_SHARED void visit_dtype(const Visitor& visitor) const {
    if (dtype == DType::float64) return visitor(double());
    visitor(float());
  }

  HALFSTEP_SHARED void count_update() const {
    counts[0] += 1;
    counts[1] += curvature != nullptr ? 1 : 0;
  }
};

// Each rule's `bind<T>` does what is common to a parameter's items, and returns the update of one.

struct Sgd {
  double momentum;
  double dampening;
  bool nesterov;

  template <class T>
  HALFSTEP_SHARED auto bind(const Parameter& p, const StepState& step) const {
    const bool is_first = p.counts[0] == 0;
    return [clip = T(step.clip_factor), lr = T(step.lr * p.lr_factor), decay = T(p.weight_decay), mu = T(momentum),
            gain = T(is_first ? 1 : 1 - dampening), ahead = nesterov](const Operands<T>& x, std::int64_t i) {
      const T weight = x.weight[i];
      T g = clip * x.gradient[i] + decay * weight;
      if (x.first != nullptr) {
        const T v = mu * x.first[i] + gain * g;
        x.first[i] = v;
        g = ahead ? g + mu * v : v;
      }
      x.weight[i] = weight - lr * g;
    };
  }
};

/// What a moving average that started at zero must be multiplied by after `count` updates.
HALFSTEP_SHARED double debias(double beta, std::int64_t count) {
  return 1 / (1 - std::pow(beta, static_cast<double>(count)));
}

struct AdamW {
  double beta1;
  double beta2;
  double eps;

  template <class T>
  HALFSTEP_SHARED auto bind(const Parameter& p, const StepState& step) const {
    const std::int64_t t = p.counts[0] + 1;
    return [clip = T(step.clip_factor), rate = T(step.lr * p.lr_factor * debias(beta1, t)),
            root_debias = T(std::sqrt(debias(beta2, t))), keep = T(1 - step.lr * p.lr_factor * p.weight_decay),
            new1 = T(1 - beta1), old2 = T(beta2), new2 = T(1 - beta2),
            floor = T(eps)](const Operands<T>& x, std::int64_t i) {
      const T g = clip * x.gradient[i];
      const T mean = x.first[i] + new1 * (g - x.first[i]);
      const T square = old2 * x.second[i] + new2 * g * g;
      x.first[i] = mean;
      x.second[i] = square;
      const T change = rate * mean / (std::sqrt(square) * root_debias + floor);
      x.weight[i] = keep * x.weight[i] - change;
    };
  }
};

struct AdaHessian {
  double beta1;
  double beta2;
  double eps;
  double hessian_power;
  double max_update;

  /// The usual case. If `bind` is told so, what it returns has no loop, and the CPU can use vectors.
  bool is_plain(const Parameter& p) const { return (p.block_length == 1 || p.is_lean) && hessian_power == 1; }

  /// What it returns gives a block's new mean square, from its `count` elements that lie `stride` apart.
  template <class T>
  HALFSTEP_SHARED auto bind_square(const StepState& step) const {
    return
        [least_per_gradient = T(step.clip_factor / max_update), floor = T(eps), old2 = T(beta2), new2 = T(1 - beta2)](
            T square, const auto* gradient, const auto* curvature, std::int64_t count, std::int64_t stride) {
          T sum = 0;
          T least = 0;
          for (std::int64_t k = 0; k < count; ++k) {
            sum += std::fabs(detail::convert<T>(curvature[k * stride]));
            least += least_per_gradient * std::fabs(detail::convert<T>(gradient[k * stride])) - floor;
          }
          const T mean = (sum > least ? sum : least) / T(count);
          return old2 * square + new2 * mean * mean;
        };
  }

  template <class T, bool IsPlain = false>
  HALFSTEP_SHARED auto bind(const Parameter& p, const StepState& step) const {
    const std::int64_t probed = p.counts[1] + (p.curvature != nullptr ? 1 : 0);
    // A parameter that has yet to meet a probe has no step size, and waits for one.
    const double lr = probed > 0 ? step.lr * p.lr_factor : 0;
    return [p, next_square = bind_square<T>(step), clip = T(step.clip_factor),
            rate = T(lr * debias(beta1, p.counts[0] + 1)), longest = T(lr * max_update),
            debias2 = T(probed > 0 ? debias(beta2, probed) : 1), keep = T(1 - lr * p.weight_decay), new1 = T(1 - beta1),
            floor = T(eps), power = T(hessian_power)](const Operands<T>& x, std::int64_t block) {
      const std::int64_t begin = IsPlain || p.is_lean ? block : p.start_of(block);
      const std::int64_t count = IsPlain || p.is_lean ? 1 : p.length_from(begin);
      if (x.curvature != nullptr) {
        x.second[block] = next_square(x.second[block], x.gradient + begin, x.curvature + begin, count, p.block_stride);
      }
      const T root = std::sqrt(x.second[block] * debias2);
      const T size_of_step = rate / ((IsPlain || power == 1 ? root : std::pow(root, power)) + floor);
      for (std::int64_t k = 0, i = begin; k < count; ++k, i += p.block_stride) {
        x.first[i] += new1 * (clip * x.gradient[i] - x.first[i]);
        const T change = size_of_step * x.first[i];
        x.weight[i] = keep * x.weight[i] - (change > longest ? longest : (change < -longest ? -longest : change));
      }
    };
  }
};

/// AdaHessian's blocks cut across those of the 8-bit moments, so a lean parameter's mean squares are updated first.
struct BlockSquares {
  AdaHessian rule;
  Parameter p;
  const StepState* step;

  HALFSTEP_SHARED std::int64_t items() const { return p.blocks(); }

  HALFSTEP_SHARED void operator()(std::int64_t block) const {
    if (step->applied == 0) return;
    const std::int64_t begin = p.start_of(block);
    const auto with_values = [&](const void* data, DType dtype, const auto& use) {
      dtype == DType::bfloat16 ? use(static_cast<const detail::BFloat16*>(data) + begin)
                               : use(static_cast<const float*>(data) + begin);
    };
    with_values(p.gradient, p.gradient_dtype, [&](const auto* gradient) {
      with_values(p.curvature, p.curvature_dtype, [&](const auto* curvature) {
        float& square = static_cast<float*>(p.second)[block];
        square = rule.bind_square<float>(*step)(square, gradient, curvature, p.length_from(begin), p.block_stride);
      });
    });
  }
};

using UpdateRule = std::variant<Sgd, AdamW, AdaHessian>;

}  // namespace halfstep::kernels
