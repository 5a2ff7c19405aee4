#include "halfstep/apps/train/train.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

using hs::train::Batch;

/// Pairs of 16 tokens, whose targets have padding of several lengths.
struct TinyTranslation {
  TinyTranslation(const fs::path& out, hs::Device device) {
    hs::manual_seed(0);
    model = std::make_unique<hs::nn::T5>(hs::nn::T5Options{
        .vocab_size = 256, .d_model = 8, .d_kv = 4, .d_ff = 16, .num_layers = 1, .num_heads = 2, .dropout_rate = 0});
    model->to(device);
    const Tensor is_padding = hs::arange(16) >= 16 - hs::unsqueeze(hs::arange(16), 1);
    data =
        hs::train::rows_of({hs::randint(2, 256, {16, 16}), hs::where(is_padding, -100, hs::randint(2, 256, {16, 16}))});
    data.terms = [](std::int64_t example) { return 16 - example; };
    options = {
        .out = out, .resume = true, .valid = data, .batch = 16, .steps = 3, .dtype = hs::float32, .eval_every = 3};
  }

  hs::train::FitResult fit() {
    hs::optim::SGD optimizer(model->parameters(), {.lr = 0.1, .momentum = 0.9});
    const auto loss_of = [&](const Batch& batch) {
      calls += model->is_training() ? 1 : 0;
      return model->loss(batch[0], batch[1]);
    };
    return hs::train::fit(*model, optimizer, loss_of, data, options);
  }

  std::unique_ptr<hs::nn::T5> model;
  hs::train::Dataset data;
  hs::train::FitOptions options;
  int calls = 0;
};

std::int64_t reserved_now(hs::Device device) {
  hs::empty_cache(device);
  return hs::memory_stats(device).reserved_bytes;
}

}  // namespace

TEST_CASE("fit splits a batch that does not fit, gives the same update, and remembers", "[device][fit][apps]") {
  FOR_EACH_DEVICE();
  const TemporaryFolder folder;
  TinyTranslation whole(folder / "whole", device);
  double loss = 0;
  const std::int64_t peak = peak_of(device, [&] { loss = whole.fit().validation->loss; });

  TinyTranslation split(folder / "split", device);
  {
    const MemoryLimit limit(device, reserved_now(device) + peak * 45 / 100);
    check_close(split.fit().validation->loss, loss, 1e-5);
  }
  const hs::StateDict expected = whole.model->state_dict();
  for (const auto& [name, tensor] : split.model->state_dict()) check_close(tensor, expected.at(name), 1e-5);
  check_contains(read_file(folder / "split/report.html"), {"Memory ran out", "at a time", "optimizer state"});

  TinyTranslation resumed(folder / "split", device);
  resumed.options.steps = 4;
  CHECK(resumed.fit().amp.is_recomputing());
  CHECK(resumed.calls > 2);
}

TEST_CASE("fit does not split a batch where that would change the result", "[fit]") {
  const bool has_batch_norm = GENERATE(true, false);
  const TemporaryFolder folder;
  hs::manual_seed(0);
  hs::nn::Sequential model;
  model.emplace<hs::nn::Linear>(2, 512);
  if (has_batch_norm) model.emplace<hs::nn::BatchNorm1d>(512);
  hs::optim::SGD optimizer(model.parameters());
  const hs::train::Dataset data = hs::train::rows_of({hs::randn({512, 2})});
  const auto loss_of = [&](const Batch& batch) {
    const Tensor y = model(batch[0]);
    return has_batch_norm ? hs::mean(y * y) : hs::mean(hs::matmul(y, hs::transpose(y, 0, 1)));
  };
  const MemoryLimit limit({}, reserved_now({}) + (700 << 10));
  check_error([&] { hs::train::fit(model, optimizer, loss_of, data, {.out = folder / "run", .batch = 512}); },
              {"out of memory", "not split", "a lean optimizer, or LoRA, or more memory",
               has_batch_norm ? "batch norm" : "not the mean"});
}

TEST_CASE("inference halves its batch until that fits", "[fit]") {
  std::vector<std::int64_t> counts;
  const MemoryLimit limit({}, reserved_now({}) + (7 << 19));
  const auto use = [&](std::int64_t /*first*/, std::int64_t count) {
    counts.push_back(hs::zeros({count, 1 << 18}).size(0));
  };
  CHECK(hs::train::in_batches(10, 64, use) == 3);
  CHECK(counts == std::vector<std::int64_t>{3, 3, 3, 1});
}

TEST_CASE("a LoRA run saves an adapter, which resumes, scores and merges", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string command =
      "t5 train --weights t5 --data pairs.tsv --valid pairs.tsv --precision bf16 --max-target-length 8 --lora 2 "
      "--schedule constant --warmup 0 --lr 0.02 --eval-every 3 --json ";
  const Json trained = place.run(command + "--steps 6 --out run").json();
  CHECK(trained["loss"] < trained["before"]["loss"]);
  CHECK(!fs::exists(place.folder / "run/model.safetensors"));
  CHECK(!hs::load(place.folder / "run/state.safetensors").contains("model.shared.weight"));
  CHECK(place.run("t5 eval --weights run --precision bf16 --json").json()["loss"] == trained["loss"]);

  place.run(command + "--steps 3 --out parts").json();
  fs::remove(place.folder / "parts/adapter_model.safetensors");
  place.run("t5 train --resume --steps 6 --out parts --json").json();
  CHECK((read_file(place.folder / "parts/state.safetensors") == read_file(place.folder / "run/state.safetensors")));

  place.run("t5 merge --weights run --out merged --json").json();
  const std::string scoring = "t5 eval --data pairs.tsv --precision fp32 --json --weights ";
  check_close(place.run(scoring + "merged").json()["loss"].get<double>(), place.run(scoring + "run").json()["loss"],
              1e-5);
  fs::create_directory(place.folder / "bare");
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors"}) {
    fs::copy(place.folder / "run" / name, place.folder / "bare");
  }
  CHECK(place.run(scoring + "bare --max-target-length 8").json()["loss"] == place.run(scoring + "run").json()["loss"]);
  const std::string more =
      "t5 train --weights run --data pairs.tsv --valid pairs.tsv --precision bf16 --steps 1 --json ";
  CHECK(place.run(more + "--lora 2 --out on").json()["before"]["loss"] == trained["loss"]);
  place.run(more + "--out all").json();
  CHECK(fs::exists(place.folder / "all/model.safetensors"));

  place.check_refused(more + "--lora 3", 2, {"adapter of rank 2"});
  place.check_refused(command + "--lora-targets query", 2, {"--lora-targets", "'query' matches no Linear"});
  place.check_refused("t5 merge --weights t5 --out again", 1, {"no adapter"});
  place.check_refused("t5 merge --weights run --out merged", 1, {"left as it is"});
  place.add_t5([](hs::StateDict& weights) {
    Tensor& weight = weights.at("encoder.block.0.layer.0.SelfAttention.q.weight");
    weight = weight * 1.1;
  });
  place.check_refused(scoring + "run", 1, {"another base model", "SelfAttention.q"});
}

TEST_CASE("LoRA in FP16 takes a weight that is beyond FP16", "[program]") {
  const Workplace place;
  place.add_t5();
  hs::StateDict weights = hs::load(place.folder / "t5/model.safetensors");
  Tensor& large = weights.at("encoder.block.0.layer.1.DenseReluDense.wo.weight");
  large = large * (1e5 / hs::max(hs::abs(large)).item());
  hs::save(place.folder / "t5/model.safetensors", weights);
  const std::string command = "t5 train --weights t5 --data pairs.tsv --max-target-length 4 --lora 2 --steps 3 --json ";
  const double exact = place.run(command + "--precision fp32").json()["before"]["loss"];
  const double rounded = place.run(command + "--precision fp16").json()["before"]["loss"];
  CHECK(std::abs(rounded - exact) < 0.01 * exact);
}

TEST_CASE("a lean run resumes to the same bytes", "[program]") {
  const Workplace place;
  const std::string command =
      "t5 train --weights none --size tiny --data pairs.tsv --valid pairs.tsv --precision bf16 --max-target-length 4 "
      "--lean --schedule constant --warmup 0 --eval-every 2 --json ";
  place.run(command + "--steps 4 --out whole").json();
  place.run(command + "--steps 2 --out parts").json();
  place.run("t5 train --resume --steps 4 --out parts --json").json();
  CHECK((read_file(place.folder / "parts/state.safetensors") == read_file(place.folder / "whole/state.safetensors")));
}

TEST_CASE("a memory limit that the weights exceed is refused at the start", "[program]") {
  const Workplace place;
  place.add_t5();
  place.check_refused("t5 train --weights t5 --data pairs.tsv --memory-limit 1.5MiB", 1,
                      {"--memory-limit is 1.5 MiB", "for the weights", "With --lean", "With --lora 8"});
  for (const char* size : {"lots", "5XB", "0", "-1GiB"}) {
    place.check_refused(std::string("bench t5-small --memory-limit=") + size, 2, {"must be a size"});
  }
}

}  // namespace test
