// The public names that came after the first release. It is compiled, and never run.
#include <halfstep/apps/data/data.h>
#include <halfstep/apps/train/train.h>

namespace api {

namespace hs = halfstep;

template <class... Values>
void touch(const Values&... /*values*/) {}

void additions(hs::nn::Module& module, const hs::Tensor& x) {
  const hs::nn::LoadResult loaded = module.load_state_dict({}, {.strict = false});
  touch(loaded.missing, loaded.unexpected, hs::optim::AdaHessian({x}, {.max_update = 2}), hs::arange(0.0, 1.0, 0.5));
}

void ops(const hs::Tensor& x) {
  const std::vector<hs::Subscript> subscripts = {
      0, hs::Slice{.start = 0, .end = 1, .step = 1}, hs::ellipsis, hs::new_axis, hs::Marker::ellipsis, x};
  touch(hs::index(x, subscripts), hs::index_put(x, subscripts, 1, hs::IndexPutOptions{.accumulate = true}),
        hs::scatter(x, 0, x, x), hs::scatter_add(x, 0, x, x), hs::index_add(x, 0, x, x), hs::nonzero(x),
        hs::masked_select(x, (x & x) | !x), hs::one_hot(x, 2));
  touch(hs::floor(x), hs::ceil(x), hs::round(x), hs::log1p(x), hs::expm1(x), hs::cumsum(x, 0), hs::logsumexp(x),
        hs::any(x), hs::all(x), hs::sort(x, hs::SortOptions{.dim = 0, .descending = true}), hs::triu(x),
        hs::chunk(x, 2), hs::repeat(x, {2}), hs::repeat_interleave(x, 2, 0), hs::eye(2), hs::linspace(0, 1, 2),
        hs::einsum("i->i", {x}), hs::max_pool2d(x, 2, {.ceil_mode = true}),
        hs::scaled_dot_product_attention(x, x, x, {.is_causal = true, .causal_offset = 1, .enable_gqa = true}));
  x.set_grad(x);
  const hs::nn::LSTM::Options options =
      hs::nn::RecurrentOptions{.layers = 1, .bias = true, .dropout = 0, .bidirectional = true};
  const hs::nn::RecurrentOutput result = hs::nn::LSTM(1, 1, options)(x, hs::nn::RecurrentState{.h = x, .c = x});
  touch(result.output, result.state, hs::nn::GRU(1, 1), hs::nn::Recurrent<3>(1, 1));
}

struct SecondOrder : hs::optim::Optimizer {
  explicit SecondOrder(const hs::nn::Module& module)
      : Optimizer(module.parameters("*"),
                  {.curvature = hs::optim::CurvatureOptions{.update_every = 1, .probes = 1, .is_coarse = false},
                   .capturable = true}) {}

  std::vector<hs::Tensor> estimate_curvature(const hs::optim::BackwardGraph& graph) override {
    touch(graph.parameters(), graph.signs_for(0));
    return graph.hessian_times(graph.signs(), {.retain_graph = true});
  }
  void update(const std::vector<hs::optim::Update>& updates) override {
    touch(updates[0].curvature, updates[0].lr_on_device());
  }
};

void training(hs::nn::Module& model, hs::optim::StepGraph& graph, const hs::Tensor& x) {
  namespace train = hs::train;
  const hs::optim::StepGraph::BatchOf batch_of = [&](std::size_t) { return train::Batch{x}; };
  graph.step({0.5, 0.5}, batch_of);
  hs::optim::World().require_alike({{"name", "value"}});

  const auto one = [](std::int64_t) -> std::int64_t { return 1; };
  const train::Dataset data{.size = 1,
                            .load = [&](const train::Examples&, std::int64_t) { return train::Batch{x}; },
                            .length = one,
                            .terms = one,
                            .fingerprint = ""};
  const train::Split split = train::hold_out(2, 0);
  const train::Validation validation{.loss = 0,
                                     .examples = 1,
                                     .measures = train::Measures{},
                                     .classes = {""},
                                     .confusion = {{0, 0, 1}},
                                     .samples = {train::Sample{.source = "", .target = "", .output = ""}},
                                     .warning = ""};
  const train::FitOptions options{
      .out = "",
      .resume = false,
      .valid = train::rows_of({x}),
      .batch = 1,
      .accumulate = 1,
      .epochs = 1,
      .steps = 1,
      .seed = 0,
      .dtype = hs::float16,
      .shuffle = true,
      .measures = [](const train::Batch&) { return train::Measures(); },
      .validate = [&] { return train::Validation(validation); },
      .eval_every = 1,
      .save_every = 1,
      .save_minutes = 1,
      .patience = 1,
      .best_by = "loss",
      .validate_first = false,
      .verbose = true,
      .handle_signals = true,
      .capture = true,
      .amp = hs::amp::initialize(model),
      .on_trace = [](const hs::amp::Trace&) {},
      .on_start = [] {},
      .name = "",
      .unit = "",
      .command = "",
      .about_data = "",
      .settings = train::Settings{{"key", train::Setting{.label = "", .value = "", .may_change = false}}},
      .config = "{}",
      .files = {{"name", "bytes"}}};
  const train::LossOf loss_of = [](const train::Batch& batch) { return batch[0]; };
  SecondOrder optimizer(model);
  const train::RunFolder folder("", false, "name");
  const train::FitResult result = train::fit(model, optimizer, loss_of, data, options);
  touch(train::fit(model, optimizer, loss_of, data, options, folder), train::count_steps(data, options), split.train,
        split.validation, result.out, result.steps, result.skipped_steps, result.loss, result.validation,
        result.best_step, result.best_loss, result.amp, folder.path(), folder.has_state(),
        train::RunFolder::weights_name, train::RunFolder::config_name, train::read_config(""),
        train::RunFolder::flags_name, folder.mend(), train::read_settings(""), train::hold_out_by_class({0, 0}, 0),
        train::to_string(validation), train::Interrupted(""), train::printable(""), train::clock_time(0));
  const train::ClassScore score = train::class_scores(validation).at(0);
  const train::Comparison comparison = train::compare_runs({""});
  touch(score.index, score.examples, score.precision, score.recall, score.f1, comparison.text, comparison.json,
        comparison.html, result.before, train::aligned({}));
  train::check_interrupt();
  train::say("");
  train::show_progress("");
}

void generation() {
  using Stop = hs::nn::GenerateOptions::Stop;
  const auto model = hs::nn::T5::from_weights({.dense_act_fn = "silu", .other_eos_token_ids = {}}, {});
  const hs::nn::GenerateOptions options{.min_length = 0,
                                        .length_penalty = 1,
                                        .stop = Stop::when_unlikely_to_improve,
                                        .repetition_penalty = 1,
                                        .no_repeat_ngram = 0,
                                        .banned_tokens = {},
                                        .end_tokens = {},
                                        .sample = true,
                                        .temperature = 1,
                                        .top_k = 0,
                                        .top_p = 1};
  touch(model->generation_config(hs::nn::read_generate_options("", options)), Stop::when_all_beams_end,
        Stop::when_sure);
}

void memory(hs::nn::Module& model, const hs::amp::MixedPrecision& amp, const hs::Tensor& x) {
  const hs::MemoryUse use = hs::memory_stats().at_peak;
  touch(use.total(), use.weights, use.gradients, use.optimizer_state, use.activations, use.workspaces, use.cache,
        hs::memory_stats().now, hs::amp::Trace().memory, hs::OutOfMemory(""), amp.is_recomputing(),
        hs::optim::AdamWOptions{.lean = true}, hs::nn::T5Options{.linear_dtype = hs::bfloat16},
        hs::chunked_cross_entropy({}, x, x, {}, hs::ChunkOptions{.rows = 1, .recompute = true}),
        hs::train::in_batches(1, 1, {}));
  model.recompute();
  hs::nn::add_lora(model,
                   hs::nn::LoraOptions{.rank = 1, .alpha = 1, .targets = hs::nn::Globs("").all, .base_model = ""});
  hs::nn::save_lora(model, "");
  hs::nn::merge_lora(model);
  hs::nn::load_lora(model, "");
  touch(hs::nn::has_lora(model), hs::nn::read_lora_base(""));

  struct Own : hs::nn::Module {
    Own() {
      place_own_checkpoints();
      touch(recomputes());
    }
  };
}

void curvature(hs::nn::Linear& model, const hs::optim::AdaHessian& optimizer, const hs::Tensor& x) {
  namespace c = hs::curvature;
  const c::Hessian hessian(
      {x}, c::Hessian::LossOf(),
      c::HessianOptions{.batches = 1, .dtype = hs::float16, .policy = {}, .weights = {}, .seed = 0, .on_product = {}});
  const c::Eigenpair pair =
      hessian.top_eigenpairs(1, c::EigenOptions{.lowest = true, .tolerance = 1, .max_products = 1, .vectors = true})[0];
  const c::Trace trace = hessian.trace(c::TraceOptions{.probes = 2});
  const c::Estimate first = trace.by_parameter[0];
  const c::Density density = hessian.density(c::DensityOptions{.probes = 1, .steps = 1});
  const hs::Jvp<hs::Tensor> both =
      hs::jvp([](const hs::Tensor& a) { return a; }, x, x, hs::JvpOptions{.create_graph = true});
  const hs::nn::WithParameters guard(model, {});
  touch(hessian.times({x}), hessian.top_eigenvalues(1), pair.value, pair.residual, pair.converged, pair.vector,
        first.standard_error, density.at(0, 1), density.eigenvalues, density.shares, both.tangent,
        hs::nn::functional_call(model, {}, x), optimizer.mean_hessian_trace(x), hs::draw_tape(x));
}

void readers() {
  namespace data = hs::data;
  const data::TableOptions table{.encoding = "", .delimiter = ',', .quoted = true, .keep_rows = false};
  const data::ImageOptions images{
      .class_folders = false, .images = "", .image_column = "", .label_column = "", .table = table};
  const data::Pairs pairs = data::read_pairs("", {.quoted = true, .source = ""});
  touch(data::open_images("", images).notes, data::class_name(""), pairs.source_columns, pairs.target_column,
        data::HubModel("").fetch_optional(""), data::TokenLosses().mostly_unknown, data::Tokenizer::load("").files());

  const data::ImageSource source = data::open_unlabelled({""}).train;
  const std::shared_ptr<const data::Table> rows = data::read_sources("", {.keep_rows = true}).table;
  const data::Rouge rouge = data::rouge({}, {});
  data::HubModel hub("");
  touch(source.files, source.table, rows, data::ImageSet(source, {1}, {.skip_any = true}).problem(0), rouge.one,
        rouge.two, rouge.longest, data::imagenet_classes(), data::read_weights(""), data::fetch_weights(hub),
        data::Tokenizer::load("").with_pieces({""}));
}

}  // namespace api
