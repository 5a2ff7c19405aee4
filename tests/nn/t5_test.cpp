#include "halfstep/nn/models/t5_stack.h"
#include "halfstep/tests/support.h"

namespace test {
namespace {

using Tokens = std::vector<std::int64_t>;

hs::nn::T5Options small_t5(const std::string& feed_forward = "relu") {
  const bool is_first_kind = feed_forward == "relu";
  return {.vocab_size = 24,
          .d_model = 16,
          .d_kv = 6,
          .d_ff = 20,
          .num_layers = 1,
          .num_decoder_layers = 2,
          .num_heads = 2,
          .feed_forward_proj = feed_forward,
          .tie_word_embeddings = is_first_kind,
          .scale_decoder_outputs = is_first_kind};
}

Tensor t5_sources(hs::Device device = {}) {
  return hs::tensor(Tokens{5, 6, 7, 1, 9, 1, 0, 0, 4, 3, 1, 0}, {3, 4}, {.device = device});
}
Tensor t5_labels(hs::Device device = {}) {
  return hs::tensor(Tokens{8, 1, -100, 2, 3, 1, 1, -100, -100}, {3, 3}, {.device = device});
}

/// How one step of SGD with dropout moves the weights.
std::vector<Tensor> t5_step(const hs::nn::T5Options& options, hs::Device device, hs::DType weights, hs::DType compute) {
  hs::manual_seed(0);
  hs::nn::T5 model(options);
  const hs::StateDict start = model.state_dict();
  model.to(device, weights);
  hs::optim::SGD optimizer(model.parameters(), {.lr = 1}, hs::amp::GradScaler({.init_scale = 256}));
  const hs::amp::Autocast autocast(compute);
  optimizer.backward(model.loss(t5_sources(device), t5_labels(device), {.label_smoothing = 0.1}));
  CHECK(optimizer.step().applied());
  std::vector<Tensor> moves;
  for (const auto& [name, tensor] : model.state_dict()) moves.push_back(hs::to(tensor, {}) - start.at(name));
  return moves;
}

/// The log probability of each token after `answer`, with no cache and no batch.
Values next_scores(const hs::nn::T5& model, const Tensor& source, Tokens answer) {
  answer.insert(answer.begin(), 0);
  const Tensor logits = model(source, hs::tensor(answer, {1, std::ssize(answer)}));
  return hs::log_softmax(hs::select(hs::select(logits, 0, 0), 0, -1), 0).to_vector<double>();
}

}  // namespace

TEST_CASE("T5-small has transformers' names and sizes") {
  const hs::nn::T5 model({.vocab_size = 128, .num_layers = 1});
  const hs::StateDict state = model.state_dict();
  CHECK(state.size() == 26);
  CHECK(state.at("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight").shape() == hs::Shape{32, 8});
  CHECK(state.at("decoder.block.0.layer.2.DenseReluDense.wi.weight").shape() == hs::Shape{2048, 512});
  check_close(hs::var(state.at("decoder.block.0.layer.1.EncDecAttention.q.weight")), {1.0 / (512 * 64)}, 0, 0.02);
  check_error([] { hs::nn::T5({.num_heads = 0}); }, {"num_heads", "got 0"});
  check_error([&] { model.loss(t5_sources(), hs::zeros({3, 3})); }, {"labels", "int64"});
}

TEST_CASE("relative positions fall into transformers' buckets") {
  const auto buckets = [](bool is_decoder) {
    Tokens all;
    for (const int distance : {-200, -128, -64, -16, -8, -7, -1, 0, 1, 7, 8, 16, 64, 200}) {
      all.push_back(hs::detail::t5::bucket_of(distance, is_decoder, {}));
    }
    return all;
  };
  CHECK(buckets(false) == Tokens{15, 15, 14, 10, 8, 7, 1, 0, 17, 23, 24, 26, 30, 31});
  CHECK(buckets(true) == Tokens{31, 31, 26, 16, 8, 7, 1, 0, 0, 0, 0, 0, 0, 0});
}

TEST_CASE("a T5 step with dropout agrees with FP64 on the CPU", "[device]") {
  FOR_EACH_DEVICE();
  const hs::nn::T5Options options = small_t5(GENERATE("relu", "gated-gelu"));
  const std::vector<Tensor> exact = t5_step(options, {}, hs::float64, hs::float32);
  CHECK(relative_error(t5_step(options, device, hs::float32, hs::float32), exact) < 1e-5);
  CHECK(relative_error(t5_step(options, device, hs::float32, hs::float16), exact) < 0.01);
}

TEST_CASE("T5's loss has the derivatives of finite differences") {
  hs::manual_seed(0);
  hs::nn::T5 model(small_t5("gated-gelu"));
  model.to(hs::float64);
  model.eval();
  const auto loss_along = [&, start = model.parameters()](double step, const std::vector<Tensor>& direction) {
    for (std::size_t i = 0; i < start.size(); ++i) hs::assign(start[i], start[i] + step * direction[i]);
    return model.loss(t5_sources(), t5_labels());
  };
  const auto slope_of = [&](const Tensor& y, const std::vector<Tensor>& direction) {
    const std::vector<Tensor> gradients = hs::grad(y, model.parameters(), {.create_graph = true});
    Tensor slope = hs::zeros({}, {.dtype = hs::float64});
    for (std::size_t i = 0; i < gradients.size(); ++i) slope = slope + hs::sum(gradients[i] * direction[i]);
    return slope;
  };
  std::vector<Tensor> direction;
  for (const Tensor& w : model.parameters()) direction.push_back(0.1 * hs::randn_like(w));
  const Tensor loss = loss_along(0, direction);
  const Tensor first = slope_of(loss, direction);
  const Tensor second = slope_of(first, direction);
  constexpr double h = 1e-4;
  const double above = loss_along(h, direction).item();
  const double below = loss_along(-2 * h, direction).item();
  check_close(first, {(above - below) / (2 * h)}, 0, 1e-6);
  check_close(second, {(above + below - 2 * loss.item()) / (h * h)}, 0, 1e-4);
}

TEST_CASE("recomputing gives T5 the same bits with dropout on", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("adamw", "adahessian");
  const auto after = [&](bool recompute) {
    hs::manual_seed(0);
    hs::nn::T5Options options = small_t5();
    options.recompute = recompute;
    hs::nn::T5 model(options);
    model.to(device);
    const auto optimizer = make_optimizer(name, model.parameters(), hs::amp::GradScaler({.init_scale = 64}));
    const hs::amp::Autocast autocast(hs::float16);
    optimizer->backward(model.loss(t5_sources(device), t5_labels(device)));
    CHECK(optimizer->step().applied());
    return model.state_dict();
  };
  check_identical(after(true), after(false));
}

TEST_CASE("generation in a padded batch with a cache is that of each sentence alone without one", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::T5 model(small_t5("gated-gelu"));
  model.eval();
  std::vector<Tokens> greedy(3);
  std::vector<Tokens> best(3);
  for (int row = 0; row < 3; ++row) {
    const Tensor source = hs::narrow(hs::narrow(t5_sources(), 0, row, 1), 1, 0, std::array{4, 2, 3}[row]);
    while (greedy[row].size() < 6) {
      const Values scores = next_scores(model, source, greedy[row]);
      const std::int64_t token = std::ranges::max_element(scores) - scores.begin();
      if (token == 1) break;
      greedy[row].push_back(token);
    }
    // With 12 beams the search of two tokens is as good as trying all.
    const Values firsts = next_scores(model, source, {});
    double highest = firsts[1];
    for (std::int64_t a = 0; a < 24; ++a) {
      const Values seconds = next_scores(model, source, {a});
      for (std::int64_t b = 0; b < 24 && a != 1; ++b) {
        if ((firsts[a] + seconds[b]) / 2 <= highest) continue;
        highest = (firsts[a] + seconds[b]) / 2;
        best[row] = b == 1 ? Tokens{a} : Tokens{a, b};
      }
    }
  }
  const std::vector<Tokens> on_cpu = model.generate(t5_sources(), {.beams = 3, .max_length = 5});
  model.to(device);
  CHECK(model.generate(t5_sources(device), {.max_length = 6}) == greedy);
  CHECK(model.generate(t5_sources(device), {.beams = 12, .max_length = 2}) == best);
  CHECK(model.generate(t5_sources(device), {.beams = 3, .max_length = 5}) == on_cpu);
}

TEST_CASE("F4: the embedding may be stored under any of its names, and the weights say whether the head is tied") {
  hs::manual_seed(0);
  const TemporaryFolder folder;
  const bool is_tied = GENERATE(false, true);
  hs::nn::T5 model(small_t5(is_tied ? "relu" : "gated-gelu"));
  model.eval();
  model.save(folder.path());
  hs::StateDict state = model.state_dict();
  state["decoder.embed_tokens.weight"] = state.extract("shared.weight").mapped();
  state.emplace("lm_head.weight", state["decoder.embed_tokens.weight"]);
  hs::save(folder / "model.safetensors", state);
  const auto loaded = hs::nn::T5::load(folder.path());
  loaded->eval();
  CHECK(loaded->options().tie_word_embeddings == is_tied);
  CHECK(loaded->loss(t5_sources(), t5_labels()).item() == model.loss(t5_sources(), t5_labels()).item());
}

TEST_CASE("a config says whether the decoder's output is scaled as transformers reads it") {
  const TemporaryFolder folder;
  const auto scales = [&](const std::string& keys) {
    write_file(folder / "config.json", R"({"model_type": "t5")" + keys + "}");
    return hs::nn::read_t5_config(folder / "config.json").scale_decoder_outputs;
  };
  CHECK(scales(""));
  CHECK_FALSE(scales(R"(, "tie_word_embeddings": false)"));
  CHECK(scales(R"(, "tie_word_embeddings": false, "scale_decoder_outputs": true)"));
  CHECK_FALSE(scales(R"(, "tie_word_embeddings": true, "scale_decoder_outputs": false)"));
  check_error([&] { scales(R"(, "d_model": "wide")"); }, {"config.json", "d_model"});
}

TEST_CASE("generation follows its penalty, its bans and its least length", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::T5 model(small_t5("gated-gelu"));
  model.eval();
  const Tensor source = hs::narrow(t5_sources(), 0, 0, 1);
  Tokens expected = {0};
  while (expected.size() <= 12) {
    const Tensor logits = model(source, hs::tensor(expected, {1, std::ssize(expected)}));
    Values scores = hs::select(hs::select(logits, 0, 0), 0, -1).to_vector<double>();
    for (std::int64_t token = 0; token < 24; ++token) {
      if (std::ranges::count(expected, token) > 0) scores[token] *= scores[token] < 0 ? 1.2 : 1 / 1.2;
    }
    for (std::size_t i = 1; i < expected.size(); ++i) {
      if (expected[i - 1] == expected.back()) scores[expected[i]] = -inf;
    }
    scores[1] = scores[5] = -inf;
    expected.push_back(std::ranges::max_element(scores) - scores.begin());
  }
  expected.erase(expected.begin());
  model.to(device);
  const hs::nn::GenerateOptions options{
      .max_length = 12, .min_length = 12, .repetition_penalty = 1.2, .no_repeat_ngram = 2, .banned_tokens = {5}};
  CHECK(model.generate(hs::to(source, device), options)[0] == expected);
}

TEST_CASE("sampled tokens come as often as the temperature and the cuts say") {
  hs::manual_seed(0);
  hs::nn::T5 model(small_t5("gated-gelu"));
  model.eval();
  constexpr std::int64_t draws = 2000;
  const Tensor source = hs::narrow(t5_sources(), 0, 0, 1);
  const auto [scores, tokens] = hs::topk(hs::tensor(next_scores(model, source, {}), {24}), 6);
  const Values of_six = hs::softmax(scores / 0.5, 0).to_vector<double>();
  Values expected(24);
  double held = 0;
  for (std::size_t i = 0; i < 6 && held < 0.8; ++i) held += expected[tokens.to_vector<std::int64_t>()[i]] = of_six[i];
  Values counts(24);
  for (const Tokens& answer :
       model.generate(hs::index_select(source, 0, hs::zeros({draws}, {.dtype = hs::int64})),
                      {.max_length = 1, .sample = true, .temperature = 0.5, .top_k = 6, .top_p = 0.8})) {
    ++counts[answer.empty() ? 1 : answer[0]];
  }
  for (std::size_t token = 0; token < 24; ++token) {
    const double share = expected[token] / held;
    check_close(counts[token], draws * share, 4 * std::sqrt(draws * share * (1 - share)));
  }
}

TEST_CASE("T5's q, k and v are traced one by one, and in FP32 their gradients are held once", "[t5]") {
  hs::nn::T5 model(small_t5());
  const auto loss_of = [&] { return model.loss(t5_sources(), t5_labels()); };
  {
    const hs::amp::Autocast autocast(hs::float16);
    const hs::amp::Trace trace = hs::amp::trace(loss_of);
    const auto is_query = [](const auto& op) { return op.module.ends_with("SelfAttention.q"); };
    CHECK(std::ranges::count_if(trace.ops, is_query) == 3);
    for (const auto& op : trace.ops) {
      if (op.op == "linear") CHECK(op.gradient.largest > 0);
    }
  }
  CHECK(hs::draw_tape(loss_of()).find("cat") == std::string::npos);
}

}  // namespace test
