// Lesson 8: curvature from two backward passes.
#pragma once

#include "tiny.h"

// The true Hz, for the Hessian H of `loss` in the FP32 weight w. The loss is FP32, but may have been computed through
// FP16, so the first pass must run at `loss_scale` and the second at `probe_scale`. Use tiny::grad.
inline tiny::Tensor hessian_times(const tiny::Tensor& loss, const tiny::Tensor& w, const tiny::Tensor& z,
                                  float loss_scale, float probe_scale) {
  const tiny::Tensor g = (1 / loss_scale) * tiny::grad(loss_scale * loss, {w})[0];
  return (1 / probe_scale) * tiny::grad(probe_scale * sum(g * z), {w})[0];
}

// Hutchinson's estimate of the diagonal of H, from `probes` calls of `random.signs`. This loss needs no scales.
inline tiny::Tensor hessian_diagonal(const tiny::Tensor& loss, const tiny::Tensor& w, int probes,
                                     tiny::Random& random) {
  tiny::Tensor total = tiny::full(w->rows, w->cols, 0);
  for (int probe = 0; probe < probes; ++probe) {
    const tiny::Tensor z = random.signs(w->rows, w->cols);
    total = total + z * hessian_times(loss, w, z, 1, 1);
  }
  return (1 / static_cast<float>(probes)) * total;
}
