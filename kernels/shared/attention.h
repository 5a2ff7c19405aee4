// Attention and its derivatives, for each of B x H heads. With m the dropout mask and g the gradient of `out`:
//
//   s = scale q k' + bias, or -inf where a key is hidden      p = softmax(s), or 0 if every key is hidden
//   out = (p m) v
//
//   dv = (p m)' g      dp = (g v') m      ds = p (dp - sum(p dp))      dq = scale ds k      dk = scale ds' q
//
// s and p are FP32 or wider and are never kept: the backward pass computes them again.
//
// The second derivative is given uq, uk, uv and us, the gradients of dq, dk, dv and ds. A Hessian is symmetric, so its
// results are how fast those four change as q, k, v and the bias move along u. With ~ for that rate:
//
//   ~s = scale (uq k' + q uk') + us      ~p = p (~s - sum(p ~s))      ~dp = (g uv') m
//   ~ds = ~p (dp - sum(p dp)) + p (~dp - sum(~p dp + p ~dp))          ~dv = (~p m)' g
//   ~dq = scale (~ds k + ds uk)          ~dk = scale (~ds' q + ds' uq)
//
// The gradient of g is ~out = (~p m) v + (p m) uv.
#pragma once

#include <cstdint>

#include "halfstep/kernels/shared/dropout.h"

namespace halfstep::kernels {

/// (B, H, rows, columns), with any strides and dtype. Without data it is absent.
struct Heads {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t strides[4] = {};
  /// So many heads of the queries share each of its own.
  std::int64_t group = 1;

  HALFSTEP_SHARED std::int64_t offset(std::int64_t b, std::int64_t h, std::int64_t row = 0) const {
    return b * strides[0] + h / group * strides[1] + row * strides[2];
  }
};

struct Attention {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t depth = 0;        ///< Of q and k.
  std::int64_t value_depth = 0;  ///< Of v and out.
  double scale = 1;
  /// Query i sees no key after i + lookahead.
  std::int64_t lookahead = 0;
  DropoutMask dropout = {};

  // q, k, v, out and their gradients have one dtype.
  Heads q = {};
  Heads k = {};
  Heads v = {};
  Heads bias = {};
  Heads visible = {};  ///< Boolean.
  Heads out = {};

  // Given in the backward pass alone. dk and dv have all the heads, and have yet to be summed over each group.
  Heads g = {};
  Heads dq = {};
  Heads dk = {};
  Heads dv = {};
  /// The bias's gradient, if it is wanted. It is row-major, in the widened dtype.
  void* ds = nullptr;

  // Given for the second derivative alone. `out`, dq, dk, dv and ds then get their rates.
  Heads uq = {};
  Heads uk = {};
  Heads uv = {};
  Heads us = {};  ///< It may be absent.

  int order() const { return uq.data != nullptr ? 2 : (g.data != nullptr ? 1 : 0); }

  HALFSTEP_SHARED std::int64_t keys_seen_by(std::int64_t query) const {
    return query + lookahead < keys ? query + lookahead + 1 : keys;
  }
};

}  // namespace halfstep::kernels
