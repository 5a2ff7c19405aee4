// The formulas of batch norm's three fused kernels are in kernels/shared/batch_norm.h.
#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/norms.h"
#include "halfstep/autograd/ops/fused/twin.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

/// What all orders share. The statistics are the batch's in training, and otherwise the running ones.
struct Normalisation {
  Tensor x;
  Tensor gamma;
  Tensor mean;
  Tensor variance;
  bool training;
  double eps;
  /// The result, if a ReLU gave it.
  Tensor gate = {};
  /// Where that is above 0, if the back end has use for it.
  Tensor gate_bits = {};

  static Normalisation saved_in(const Backward& b, bool training, double eps, const Tensor& gate) {
    return {b.x(0), b.x(1), b.constant(0), b.constant(1), training, eps, gate, b.constant(2)};
  }

  Tensor new_image() const { return empty(x.shape(), x.dtype(), x.device(), channels_last_strides(x.shape())); }
  Tensor new_vector() const { return empty(gamma.shape(), gamma.dtype(), x.device()); }
  Tensor gated(const Tensor& g) const { return gate.defined() && g.defined() ? relu_backward(g, gate) : g; }

  void run(kernels::BatchNorm job) const {
    job.training = training;
    job.dtype = x.dtype();
    job.channels = x.size(1);
    job.rows = x.numel() / job.channels;
    job.eps = eps;
    job.inputs[0] = x.data();
    job.gate = data_of<void>(gate);
    job.gate_bits = data_of<std::uint8_t>(gate_bits);
    job.rectifies = job.rectifies || gate.defined();
    job.gamma = gamma.data();
    job.mean = mean.data();
    job.variance = variance.data();
    backend_of(x).batch_norm(job);
  }
};

/// The gradients for (x, gamma, g) from those of (dx, dgamma, dbeta) and of the gated g, which is `for_gated`.
Gradients second_derivative(const Normalisation& n, const Tensor& g, const Tensor& for_gated, const Backward& b) {
  const auto twin = [&] {
    const Twin plain = [&](const std::vector<Tensor>& in) {
      return n.training ? plain_batch_norm(in[0], in[1], in[2], n.eps)
                        : plain_batch_norm(in[0], in[1], in[2], n.eps, n.mean, n.variance);
    };
    Gradients all =
        differentiate_backward(plain, {n.x, n.gamma, zeros_like(n.gamma)}, n.gated(g), {b.dy(0), b.dy(1), b.dy(2)});
    if (for_gated.defined()) all[3] = all[3].defined() ? all[3] + for_gated : for_gated;
    return Gradients{all[0], all[1], n.gated(all[3])};
  };
  const auto kernel = [&] {
    const Tensor u = b.dy(0).defined() ? channels_last(b.dy(0)) : zeros_like(n.x);
    const Tensor for_dgamma = b.dy(1).defined() ? contiguous(b.dy(1)) : zeros_like(n.gamma);
    const Tensor for_dbeta = b.dy(2).defined() ? contiguous(b.dy(2)) : zeros_like(n.gamma);
    const Tensor addend = for_gated.defined() ? channels_last(for_gated) : for_gated;
    Gradients out = {n.new_image(), n.new_vector(), n.new_image()};
    n.run({.order = 2,
           .inputs = {nullptr, g.data(), u.data()},
           .outputs = {out[0].data(), out[2].data()},
           .addend = data_of<void>(addend),
           .a = for_dgamma.data(),
           .b = for_dbeta.data(),
           .dgamma = out[1].data()});
    return out;
  };
  return kernel_or_twin(kernel, twin, /*has_kernel=*/n.training);
}

/// (dx, dgamma, dbeta) and perhaps the residual's gradient, as one recorded op.
Gradients first_derivative(const Normalisation& n, const Tensor& dy, bool has_residual) {
  const Call call(Op::batch_norm_backward, {n.x, n.gamma, channels_last(dy)});
  Gradients out = {n.new_image(), n.new_vector(), n.new_vector()};
  if (has_residual) out.push_back(n.new_image());
  n.run({.order = 1,
         .inputs = {nullptr, call[2].data()},
         .outputs = {out[0].data(), has_residual ? out[3].data() : nullptr},
         .dgamma = out[1].data(),
         .dbeta = out[2].data()});
  return call.record(out, keep::inputs,
                     [training = n.training, eps = n.eps, has_residual](const Backward& b) {
                       return second_derivative(Normalisation::saved_in(b, training, eps, b.constant(3)), b.x(2),
                                                has_residual ? b.dy(3) : Tensor(), b);
                     },
                     {n.mean, n.variance, n.gate_bits, n.gate});
}

void check_batch_norm(const Tensor& x, const BatchNormOptions& options) {
  require(x.dim() >= 2, "batch_norm: needs an input (N, C, ...), got {}", x.shape());
  require_not_negative("batch_norm", "eps", options.eps);
  require_fraction("batch_norm", "momentum", options.momentum);
  for (const Tensor& vector : {options.weight, options.bias, options.running_mean, options.running_var}) {
    if (!vector.defined()) continue;
    require(vector.shape() == Shape{x.size(1)},
            "batch_norm: an input of shape {} has {} channels, but a parameter or statistic has shape {}", x.shape(),
            x.size(1), vector.shape());
  }
  const bool tracks = options.running_mean.defined();
  require(tracks == options.running_var.defined() && (tracks || options.training),
          "batch_norm: give both .running_mean and .running_var, or in training neither");
  require(!options.training || x.numel() == 0 || x.numel() > x.size(1),
          "batch_norm: training needs more than one value in a channel, got shape {}. Use a larger batch, or eval().",
          x.shape());
  for (const Tensor& running : {options.running_mean, options.running_var}) {
    if (!tracks) break;
    require(running.device() == x.device() && running.dtype() == widened(x.dtype()) && has_strides(running, {1}),
            "batch_norm: {} input on {} needs contiguous {} statistics there, got {} on {}. Convert the input, or the "
            "model with to().",
            x.dtype(), x.device(), widened(x.dtype()), running.dtype(), running.device());
  }
  if (const Tensor& count = options.num_batches_tracked; count.defined()) {
    require(count.numel() == 1 && count.dtype() == int64 && count.device() == x.device(),
            "batch_norm: .num_batches_tracked must be one int64 on {}, got {} of shape {} on {}", x.device(),
            count.dtype(), count.shape(), count.device());
  }
}

/// `count` is of the values in a channel.
void track_statistics(const Tensor& mean, const Tensor& variance, std::int64_t count, const BatchNormOptions& options,
                      const Tensor& veto) {
  const Tensor here = veto.defined() ? to(veto, mean.device()) : veto;
  backend_of(mean).track({mean.dtype(), mean.numel(), count, options.momentum, mean.data(), variance.data(),
                          options.running_mean.data(), options.running_var.data(),
                          data_of<std::int64_t>(options.num_batches_tracked), data_of<double>(here)});
  for (const Tensor& buffer : {options.running_mean, options.running_var, options.num_batches_tracked}) {
    if (buffer.defined()) buffer.impl().storage->mark_written();
  }
}

}  // namespace

Tensor detail::plain_batch_norm(const Tensor& x, const Tensor& gamma, const Tensor& beta, double eps,
                                const Tensor& mean, const Tensor& variance) {
  Shape others = {0};
  Shape column = {x.size(1)};
  for (std::int64_t d = 2; d < x.dim(); ++d) {
    others.push_back(d);
    column.push_back(1);
  }
  const Tensor wide = cast(x, widened(x.dtype()));
  const Tensor standard = mean.defined() ? (wide - reshape(mean, column)) * rsqrt(reshape(variance, column) + eps)
                                         : standardise(wide, others, eps);
  return cast(standard * reshape(gamma, column) + reshape(beta, column), x.dtype());
}

Tensor batch_norm(const Tensor& x, const BatchNormOptions& options) { return fused_batch_norm(x, options, {}); }

Tensor detail::plain_tail(const Tensor& y, const BatchNormTail& tail) {
  const Tensor sum = tail.residual.defined() ? y + tail.residual : y;
  return tail.relu ? relu(sum) : sum;
}

Tensor detail::fused_batch_norm(const Tensor& input, const BatchNormOptions& options, const BatchNormTail& tail) {
  const bool has_residual = tail.residual.defined();
  if (has_residual && (tail.residual.dtype() != input.dtype() || tail.residual.shape() != input.shape())) {
    return plain_tail(batch_norm(input, options), tail);
  }
  const Call given(Op::batch_norm, {input, options.weight, options.bias, tail.residual}, {.optional_from = 1});
  const Tensor& x = given[0];
  given.require_floating();
  check_batch_norm(x, options);
  const auto parameter = [&](const Tensor& tensor, double otherwise) {
    const DType wide = widened(x.dtype());
    return tensor.defined() ? contiguous(cast(tensor, wide))
                            : full({x.size(1)}, otherwise, {.dtype = wide, .device = x.device()});
  };
  const Call call(Op::batch_norm,
                  {channels_last(x), parameter(options.weight, 1), parameter(options.bias, 0),
                   has_residual ? channels_last(given[3]) : Tensor()},
                  {.optional_from = 3});
  if (x.numel() == 0) {
    return plain_tail(plain_batch_norm(call[0], call[1], call[2], options.eps, zeros_like(call[1]), ones_like(call[1])),
                      tail);
  }

  Normalisation n{call[0], call[1], options.running_mean, options.running_var, options.training, options.eps};
  for (Tensor* statistic : {&n.mean, &n.variance}) {
    // The running statistics may move before backward, which must see them as they were. So must a checkpoint.
    if (SavedTensorHooks* saving_hooks = context().saving_hooks; saving_hooks != nullptr && !options.training) {
      saving_hooks->pin_tensor(*statistic, copy_of(*statistic, statistic->dtype()).impl());
    }
    if (options.training || is_recorded(call.inputs())) {
      *statistic = options.training ? n.new_vector() : copy_of(*statistic, statistic->dtype());
    }
  }
  const Tensor y = n.new_image();
  const kernels::BatchNorm shape{
      .dtype = x.dtype(), .channels = x.size(1), .inputs = {call[0].data()}, .addend = data_of<void>(call[3])};
  if (tail.relu && is_recorded(call.inputs()) && call.backend().packs_gate(shape)) {
    n.gate_bits = empty({y.numel() / 8}, uint8, y.device());
  }
  n.run({.order = 0,
         .outputs = {y.data()},
         .rectifies = tail.relu,
         .addend = data_of<void>(call[3]),
         .beta = call[2].data()});
  if (options.training && options.running_mean.defined()) {
    BatchNormOptions now = options;  // By the time of the effect, functional_call may have given the handles back.
    for (Tensor* buffer : {&now.running_mean, &now.running_var, &now.num_batches_tracked}) {
      if (buffer->defined()) *buffer = alias(*buffer);
    }
    DeferredEffects::side_effect([mean = n.mean, variance = n.variance, count = x.numel() / x.size(1),
                                  now](const Tensor& veto) { track_statistics(mean, variance, count, now, veto); });
  }

  return call.record(y, keep::x0 | keep::x1 | (tail.relu ? keep::y : keep::nothing),
                     [training = options.training, eps = options.eps](const Backward& b) {
                       const Tensor gate = b.y().defined() ? detach(b.y()) : Tensor();
                       return first_derivative(Normalisation::saved_in(b, training, eps, gate), b.dy(), b.wants(3));
                     },
                     {n.mean, n.variance, n.gate_bits});
}

}  // namespace halfstep
