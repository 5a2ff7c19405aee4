// A user's program that uses each public name. It is only compiled. Once released, a line here may never change: new
// names get new lines, and docs/tools/reference.py says which are missing.
#include <dlpack/dlpack.h>
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

namespace api {

using hs::Tensor;
using Tensors = std::vector<Tensor>;

template <class... Values>
void use(const Values&... /*values*/) {}

void core(const Tensor& x, float* data) {
  const hs::DType dtypes[] = {hs::float16, hs::bfloat16, hs::float32, hs::float64, hs::int64, hs::uint8, hs::boolean};
  use(hs::is_16_bit(dtypes[0]), hs::is_floating(x.dtype()), hs::size_of(hs::DType::float32), hs::to_string(x.dtype()));
  const hs::Device device = hs::Device::best();
  use(hs::Device::cpu(), hs::Device::cuda(), hs::Device::cuda(1), hs::Device::all(), device.is_cpu(), device.is_cuda(),
      device.index(), device.is_native(hs::float16), device == x.device(), hs::to_string(device));
  hs::synchronize(device);
  hs::set_deterministic(true);
  hs::set_num_threads(hs::num_threads());

  hs::Shape shape = {1, 2};
  shape.push_back(3);
  shape.insert(0, 4);
  shape.erase(1);
  use(hs::Shape::max_rank, shape.size(), shape.empty(), shape[0], shape.back(), shape.begin(), shape.end(),
      shape.numel(), shape == hs::Shape(std::vector<std::int64_t>{1}), hs::to_string(shape));

  use(x.defined(), x.shape(), x.strides(), x.dim(), x.numel(), x.size(-1), x.item(), x.to_vector(), x.to_vector<int>(),
      x.requires_grad(), x.set_requires_grad(false), x.grad(), x.is(x));
  x.zero_grad();
  const hs::TensorOptions options{.dtype = hs::float16, .device = device, .requires_grad = true};
  use(hs::tensor({1, 2}, {2}, options), hs::tensor(std::vector<double>(2), {2}),
      hs::tensor(std::span<const float>(), {0}), hs::tensor(std::span<const std::int64_t>(), {0}),
      hs::from_blob(data, {2}), hs::from_blob(static_cast<void*>(data), {2}, options));
  use(hs::data_ptr<float>(x), hs::data_ptr<void>(x), hs::cuda_stream(device),
      hs::from_dlpack(hs::to_dlpack<DLManagedTensor>(x)));
  std::cout << x << shape << device << x.dtype();

  const hs::MemoryStats stats = hs::memory_stats(device);
  hs::set_memory_limit(device, stats.live_bytes + stats.peak_bytes + stats.reserved_bytes);
  hs::reset_peak_memory(device);
  hs::empty_cache(device);
  hs::manual_seed(hs::rng_state().seed);
  hs::set_rng_state(hs::RngState{.seed = 1, .offset = 2});
  const hs::StateDict state = hs::load("in");
  hs::save("out", state);
  const hs::Error error = hs::NotFinite("");
  use(static_cast<const std::runtime_error&>(error));
}

void elementwise(Tensor x) {
  use(hs::zeros({1}), hs::ones({1}), hs::full({1}, 2), hs::rand({1}), hs::randn({1}), hs::randint(2, {1}),
      hs::randint(1, 2, {1}), hs::randperm(2), hs::arange(2), hs::arange(1, 2), hs::arange(1, 9, 2), hs::zeros_like(x),
      hs::ones_like(x), hs::full_like(x, 2), hs::rand_like(x), hs::randn_like(x), hs::randint_like(x, 2),
      hs::randint_like(x, 1, 2));
  use(hs::cast(x, hs::int64), hs::to(x, x.device()), hs::contiguous(x), hs::clone(x), hs::detach(x), hs::all_finite(x),
      hs::all_finite({x, x}), hs::assign(x, x), hs::assign(Tensors{x}, Tensors{x}));
  const hs::Operand two = 2;
  use(hs::add(x, two), hs::sub(1, x), hs::mul(x, x), hs::div(x, 2.0), hs::pow(x, 2), hs::neg(x), hs::abs(x),
      hs::sign(x), hs::exp(x), hs::log(x), hs::sqrt(x), hs::rsqrt(x), hs::tanh(x), hs::erf(x), hs::sigmoid(x),
      hs::sin(x), hs::cos(x), hs::softplus(x), hs::silu(x), hs::lerp(x, x, 0.5),
      hs::gelu(x, hs::GeluOptions{.approximate = true}), hs::relu(x), hs::leaky_relu(x, 0.2), hs::maximum(x, 0),
      hs::minimum(x, x), hs::clamp(x, 0, 1), hs::where(x, x, 0), hs::dropout(x, 0.1, true));
  use(hs::eq(x, 0), hs::ne(x, 0), hs::lt(x, 0), hs::le(x, 0), hs::gt(x, 0), hs::ge(x, 0), hs::isnan(x), hs::isfinite(x),
      hs::logical_and(x, x), hs::logical_or(x, x), hs::logical_not(x));
  use(-x, x + 1, 1 - x, x * x, x / 2, x == 0, x != 0, (x < 0), x <= 0, (x > 0), x >= 0);
  (((x += 1) -= 1) *= 2) /= 2;
}

void along_dimensions(const Tensor& x) {
  const hs::ReduceOptions kept{.keepdim = true};
  use(hs::sum(x), hs::sum(x, hs::Dims{0, 1}, kept), hs::mean(x, 0), hs::amax(x, 0), hs::amin(x, 0),
      hs::var(x, 0, hs::VarOptions{.correction = 0, .keepdim = true}),
      hs::norm(x, 0, hs::NormOptions{.p = 1, .keepdim = true}), hs::softmax(x, 0), hs::log_softmax(x, 0));
  const hs::Chosen best = hs::topk(x, 2, hs::TopkOptions{.dim = 0, .largest = false});
  use(best.values, best.indices, hs::argmax(x), hs::argmax(x, 0, kept), hs::argmin(x), hs::argmin(x, 0, kept),
      hs::max(x), hs::max(x, 0, kept), hs::min(x), hs::min(x, 0, kept),
      hs::multinomial(x, 1, hs::MultinomialOptions{.replacement = true}));
  use(hs::reshape(x, {-1}), hs::flatten(x, 0, -1), hs::squeeze(x, 0), hs::unsqueeze(x, 0), hs::permute(x, {1, 0}),
      hs::transpose(x, 0, 1), hs::expand(x, {2, -1}), hs::slice(x, 0, 1, 9, 2), hs::narrow(x, 0, 1, 2),
      hs::select(x, 0, 1), hs::cat({x, x}, 1), hs::stack({x, x}, 1), hs::split(x, 2, 1), hs::split(x, {1, 2}, 1),
      hs::unbind(x, 1), hs::tril(x, 1), hs::masked_fill(x, x, 0), hs::gather(x, 0, x), hs::index_select(x, 0, x),
      hs::embedding(x, x));
  use(hs::pad(x, {1, 1}, hs::PadOptions{.mode = hs::PadMode::constant, .value = 1}), hs::PadMode::reflect,
      hs::PadMode::replicate);
}

void layers_as_ops(const Tensor& x) {
  const hs::Size2d size(1, 2);
  use(hs::matmul(x, x), hs::linear(x, x, x), size.height, size.width);
  hs::scaled_dot_product_attention(
      x, x, x, hs::AttentionOptions{.attn_mask = x, .dropout_p = 0, .scale = 1, .is_causal = true, .bias = x});
  hs::conv1d(x, x, hs::Conv1dOptions{.bias = x, .stride = 1, .padding = 0, .dilation = 1, .groups = 1});
  hs::conv2d(x, x, hs::Conv2dOptions{.bias = x, .stride = 1, .padding = {0, 1}, .dilation = 1, .groups = 1});
  hs::conv_transpose2d(x, x,
                       hs::ConvTranspose2dOptions{
                           .bias = x, .stride = 2, .padding = 0, .output_padding = 1, .dilation = 1, .groups = 1});
  use(hs::max_pool2d(x, 2, hs::Pool2dOptions{.stride = 1, .padding = 1}), hs::avg_pool2d(x, size),
      hs::adaptive_avg_pool2d(x, 1), hs::adaptive_max_pool2d(x, 1), hs::Interpolation::nearest);
  hs::interpolate(x, hs::InterpolateOptions{
                         .size = size, .scale_factor = {}, .mode = hs::Interpolation::bilinear, .align_corners = true});
  hs::batch_norm(x, hs::BatchNormOptions{.weight = x,
                                         .bias = x,
                                         .running_mean = x,
                                         .running_var = x,
                                         .num_batches_tracked = x,
                                         .training = true,
                                         .momentum = 0.1,
                                         .eps = 1});
  use(hs::layer_norm(x, {1}, hs::LayerNormOptions{.weight = x, .bias = x, .eps = 1}), hs::group_norm(x, 2),
      hs::rms_norm(x, {1}, hs::RmsNormOptions{.weight = x, .eps = 1, .feeds_matmul = true}));
  hs::cross_entropy(
      x, x,
      hs::CrossEntropyOptions{.ignore_index = 0, .label_smoothing = 0, .reduction = hs::Reduction::none, .weight = x});
  use(hs::mse_loss(x, x, hs::LossOptions{.reduction = hs::Reduction::sum}), hs::l1_loss(x, x),
      hs::kl_div(x, x, hs::KlDivOptions{.reduction = hs::Reduction::batchmean, .log_target = true}));
  hs::binary_cross_entropy_with_logits(
      x, x, hs::BinaryCrossEntropyOptions{.weight = x, .pos_weight = x, .reduction = hs::Reduction::mean});
}

void gradients(const Tensor& x) {
  const hs::NoGrad no_grad;
  const hs::CustomOp op(
      hs::OpDefinition{.name = "op",
                       .rule = hs::amp::Rule::widest,
                       .forward = [](const Tensors& in) { return in[0]; },
                       .derivative = [](const Tensors&, const Tensor&, const Tensor& dy) { return Tensors{dy}; },
                       .keeps_inputs = false,
                       .keeps_result = false});
  hs::backward(hs::checkpoint(op, x), hs::BackwardOptions{.retain_graph = true});
  const hs::GradOptions options{.grad_outputs = {x}, .create_graph = true, .retain_graph = true, .allow_unused = true};
  use(hs::grad(x, {x}, options), hs::grad(Tensors{x}, {x}));
  hs::gradcheck(op, {x}, hs::GradcheckOptions{.order = 2, .eps = 1, .atol = 1, .rtol = 1});

  const hs::amp::GradScaler scaler(hs::amp::GradScalerOptions{.enabled = true,
                                                              .init_scale = 1,
                                                              .growth_factor = 2,
                                                              .backoff_factor = 0.5,
                                                              .growth_interval = 1,
                                                              .min_scale = 1,
                                                              .max_scale = 2});
  scaler.backward(x, {.retain_graph = true});
  use(scaler.grad(x, {x}, options), scaler.grad(Tensors{x}, {x}), scaler.loss_scale());
  scaler.load_state_dict(scaler.state_dict());
}

struct Model : hs::nn::Layer<Model> {
  explicit Model(const Tensor& x) {
    add("inner", inner);
    use(add_parameter("p", x), add_buffer("b", x), is_frozen());
    stay_wide();
  }
  Tensor forward(const Tensor& x) const { return inner(x); }
  Tensor other_entry(const Tensor& x) const {
    const Scope scope(*this);
    return inner(x);
  }

  hs::nn::Sequential inner;
};

void modules(Model& model, const Tensor& x) {
  namespace nn = hs::nn;
  nn::Module& module = model;
  const nn::NamedTensors named = module.named_parameters();
  use(module.parameters(), module.named_buffers(), module.module_names(), module.summary(), module.is_training(),
      nn::ema_update(module, model, 0.9));
  module.load_state_dict(module.state_dict(), nn::LoadOptions{.strict = false});
  module.train();
  module.eval();
  module.to(x.device());
  module.to(x.dtype());
  module.to(x.device(), x.dtype());
  module.freeze("inner.*");

  nn::Linear& linear = model.inner.emplace<nn::Linear>(1, 2, nn::LinearOptions{.bias = false});
  model.inner.append(hs::relu);
  nn::ModuleList<nn::Dropout> list;
  use(list.emplace(0.1)(x), list[0], list.size(), list.begin(), list.end(), nn::Linear(linear.weight, linear.bias)(x));
  use(nn::Conv1d(1, 2, 3, nn::Conv1dOptions{.stride = 1, .padding = 0, .dilation = 1, .groups = 1, .bias = true})(x),
      nn::Conv2d(1, 2, 3, nn::Conv2dOptions{.stride = 1, .padding = 0, .dilation = 1, .groups = 1, .bias = true})(x),
      nn::ConvTranspose2d(
          1, 2, 3,
          nn::ConvTranspose2dOptions{
              .stride = 1, .padding = 0, .output_padding = 0, .dilation = 1, .groups = 1, .bias = true})(x));
  const nn::BatchNorm2d norm(1, nn::BatchNormOptions{.eps = 1, .momentum = 0});
  use(norm(x, hs::BatchNormTail{.residual = x, .relu = true}), norm.running_mean, norm.running_var,
      norm.num_batches_tracked, nn::BatchNorm1d(1)(x), nn::BatchNorm<1>(1)(x));
  use(nn::LayerNorm(1, nn::LayerNormOptions{.eps = 1, .bias = false})(x), nn::GroupNorm(1, 2)(x),
      nn::RMSNorm(1, nn::RmsNormOptions{.eps = 1, .feeds_matmul = true})(x), nn::Embedding(1, 2)(x),
      nn::Embedding(x).weight);
  const nn::MultiheadAttention attention(4, 2,
                                         nn::MultiheadAttentionOptions{.dropout = 0, .bias = true, .is_causal = true});
  use(attention(x), attention(x, x), attention(x, x, x, x), attention.in_proj_weight, attention.in_proj_bias,
      attention.out_proj);

  nn::init::constant(x, 0);
  nn::init::uniform(x, 0, 1);
  nn::init::normal(x, 0, 1);
  nn::init::xavier_uniform(x, 1);
  nn::init::xavier_normal(x, 1);
  nn::init::kaiming_uniform(x, nn::init::KaimingOptions{.gain = 1, .fan_out = true});
  nn::init::kaiming_normal(x);

  const nn::Batches batches =
      nn::batches(x, x, nn::BatchOptions{.size = 1, .device = x.device(), .shuffle = false, .drop_last = true});
  const nn::Batches::Iterator first = batches.begin();
  for (const auto& [inputs, targets] : batches) use(inputs, targets, batches[0], batches.size(), *first);
}

void models(const Tensor& x) {
  namespace nn = hs::nn;
  nn::ResNet18(nn::ResNet18Options{.classes = 1, .small_stem = true, .recompute = true})(x);
  nn::T5 t5(nn::T5Options{.vocab_size = 1,
                          .d_model = 1,
                          .d_kv = 1,
                          .d_ff = 1,
                          .num_layers = 1,
                          .num_decoder_layers = 1,
                          .num_heads = 1,
                          .relative_attention_num_buckets = 1,
                          .relative_attention_max_distance = 1,
                          .dropout_rate = 0,
                          .layer_norm_epsilon = 1,
                          .feed_forward_proj = "relu",
                          .tie_word_embeddings = true,
                          .scale_decoder_outputs = true,
                          .pad_token_id = 0,
                          .eos_token_id = 1,
                          .decoder_start_token_id = 0,
                          .recompute = true});
  use(t5(x, x), t5.loss(x, x, {.label_smoothing = 0.1}), t5.config(), t5.options(), nn::read_t5_config("config.json"),
      t5.generate(x, nn::GenerateOptions{.beams = 2, .max_length = 9}));
  nn::T5::load("in", nn::T5LoadOptions{.dropout_rate = 0, .recompute = true})->save("out");
}

void precision(Model& model, hs::optim::Optimizer& optimizer, const Tensor& x) {
  namespace amp = hs::amp;
  amp::Policy policy = amp::Policy::opt_level("O2");
  policy.keep_fp32("*").set_rule("sum", amp::Rule::low).check(model.module_names());
  use(policy.level(), amp::Rule::fp32, amp::to_string(amp::Rule::as_given), amp::OnOverflow::promote);
  const amp::Autocast autocast(hs::float16, amp::AutocastOptions{.enabled = true, .policy = policy});
  const auto tell = [](const amp::Promotion& promotion) { use(promotion.kept, promotion.reason); };
  const amp::MixedPrecision mixed = amp::initialize(model, policy,
                                                    amp::MixedPrecisionOptions{.dtype = hs::float16,
                                                                               .scaler = policy.scaler_options(),
                                                                               .on_overflow = amp::OnOverflow::stop,
                                                                               .on_promotion = tell});
  const auto work = [&] { return model(x); };
  use(amp::initialize(model, optimizer, "O1"), mixed.autocast(), mixed.policy(), mixed.dtype(), mixed.scaler(),
      mixed.promotions(), mixed.run(work), mixed.trace(work));
  mixed.load_state_dict(mixed.state_dict());

  const amp::Trace trace = amp::trace(work, amp::TraceOptions{.loss_scale = 2});
  const amp::TracedOp& op = trace.ops[0];
  const amp::GradientRange& range = op.gradient;
  use(trace.table(), trace.rows(), trace.kept_bytes(), trace.loss_scale, trace.allocated_bytes,
      trace.gradient_exponents, op.module, op.op, op.rule, op.inputs, op.output, op.largest, op.kept, op.kept_bytes,
      op.parameter_gradient, range.largest, range.underflow, range.overflow);
}

class Descent : public hs::optim::Optimizer {
 public:
  explicit Descent(const Tensors& parameters)
      : Optimizer(parameters,
                  hs::optim::OptimizerOptions{.name = "Descent", .lr = 1, .weight_decay = 0, .max_grad_norm = 0}) {}

 protected:
  void update(const std::vector<hs::optim::Update>& updates) override {
    for (const auto& u : updates) {
      use(u.parameter, u.gradient, u.lr, u.weight_decay, u.state("mean"), u.state("n", hs::Shape()));
    }
  }
};

void optimizers(const hs::amp::MixedPrecision& amp, const Tensor& x) {
  namespace optim = hs::optim;
  optim::SGD sgd({x},
                 optim::SGDOptions{
                     .lr = 1, .momentum = 0, .dampening = 0, .weight_decay = 0, .nesterov = false, .max_grad_norm = 0},
                 amp.scaler());
  optim::AdamW adamw(
      {x}, optim::AdamWOptions{.lr = 1, .beta1 = 0, .beta2 = 0, .eps = 1, .weight_decay = 0, .max_grad_norm = 0});
  const optim::AdaHessian second({x}, optim::AdaHessianOptions{.lr = 1,
                                                               .beta1 = 0,
                                                               .beta2 = 0,
                                                               .eps = 1,
                                                               .weight_decay = 0,
                                                               .hessian_power = 1,
                                                               .block_size = 1,
                                                               .probes = 1,
                                                               .update_every = 1,
                                                               .max_grad_norm = 0});
  use(second.hessian_trace(), second.hessian_trace(x), second.hessian_diagonal(x), second.probe_scaler(), Descent({x}));

  sgd.backward(x, optim::BackwardOptions{.weight = 1, .retain_graph = true, .last = false});
  optim::backward(x, {sgd, adamw}, {.weight = 1});
  const optim::StepResult result = sgd.step();
  use(result.applied(), result.grad_norm(), result.lr(), result.loss_scale(), result.loss(), result.hessian_trace(),
      result.probe_scale(), optim::clip_grad_norm({x}, 1), sgd.steps());
  use(sgd.step(amp, [&] { return x; }), sgd.step(amp, {0.5, 0.5}, [&](std::size_t) { return x; }));
  sgd.zero_grad();
  sgd.add_group({x}, optim::GroupOptions{.lr_factor = 1, .weight_decay = 0});
  sgd.set_lr(sgd.lr());
  sgd.set_scaler(sgd.scaler());
  sgd.load_state_dict(sgd.state_dict());
  for (const optim::Schedule& schedule : {optim::constant_schedule(1), optim::linear_schedule(9, 1),
                                          optim::cosine_schedule(9, 1), optim::step_schedule(3, 0.1, 1)}) {
    sgd.set_schedule(schedule);
  }

  const optim::StepGraph::LossOf loss_of = [](const Tensors& batch) { return batch[0]; };
  optim::StepGraph graph(sgd, amp, loss_of,
                         optim::StepGraphOptions{.capture = true, .on_eager = [](const std::string&) {}});
  use(graph.step({x}), graph.finish(), graph.replays());

  const optim::World world = optim::World::join();
  const optim::Part part = world.part_of(9);
  use(world.rank(), world.size(), world.device(), world.gather(""), world.sum(1), part.start, part.length, part.weight);
  world.broadcast({x});
  sgd.distribute(world);
}

}  // namespace api
