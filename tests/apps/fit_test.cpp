#include <csignal>

#include "halfstep/apps/train/train.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

using hs::train::Batch;
using hs::train::Examples;

/// A weighted regression on 20 rows, with dropout in the model and noise in the data.
struct Regression {
  explicit Regression(const fs::path& out, hs::Device device = {}, std::int64_t width = 8) {
    hs::manual_seed(0);
    x = hs::randn({20, 3});
    rows = hs::train::rows_of({x, hs::sum(x, 1, {.keepdim = true}), hs::rand({20, 1})});
    data = {20, [this](const Examples& examples, std::int64_t epoch) {
              on_load(examples, epoch);
              Batch batch = rows.load(examples, epoch);
              batch[0] = batch[0] + 0.01 * hs::randn_like(batch[0]);
              return batch;
            }};
    model.emplace<hs::nn::Linear>(3, width);
    dropout = &model.emplace<hs::nn::Dropout>(0.1);
    model.emplace<hs::nn::Linear>(width, 1);
    model.to(device);
    options = {
        .out = out, .resume = true, .valid = rows, .batch = 4, .accumulate = 2, .epochs = 4, .dtype = hs::bfloat16};
  }

  Tensor loss(const Batch& batch) { return hs::mean(batch[2] * hs::pow(model(batch[0]) - batch[1], 2)); }

  hs::train::FitResult fit() {
    hs::optim::AdamW optimizer(model.parameters(), {.lr = 0.05});
    const auto loss_of = [&](const Batch& batch) {
      on_loss(optimizer.steps());
      return loss(batch);
    };
    return hs::train::fit(model, optimizer, loss_of, data, options);
  }

  Tensor x;
  hs::train::Dataset rows;
  hs::train::Dataset data;
  hs::nn::Sequential model;
  hs::nn::Dropout* dropout;
  hs::train::FitOptions options;
  std::function<void(const Examples&, std::int64_t epoch)> on_load = [](const Examples&, std::int64_t) {};
  std::function<void(std::int64_t steps)> on_loss = [](std::int64_t) {};
};

}  // namespace

TEST_CASE("fit takes the steps of the plain loop", "[device][fit]") {
  FOR_EACH_DEVICE();
  const TemporaryFolder folder;
  Regression fitted(folder / "run", device);
  fitted.data = fitted.rows;
  fitted.options.shuffle = false;
  const hs::train::FitResult result = fitted.fit();
  CHECK(result.steps == 12);

  Regression plain(folder / "unused", device);
  hs::optim::AdamW optimizer(plain.model.parameters(), {.lr = 0.05});
  for (std::int64_t step = 0; step < 12; ++step) {
    const std::int64_t parts = step % 3 == 2 ? 1 : 2;
    for (std::int64_t i = 0; i < parts; ++i) {
      const std::int64_t first = step % 3 * 8 + i * 4;
      Batch batch = plain.rows.load({first, first + 1, first + 2, first + 3}, 0);
      for (Tensor& tensor : batch) tensor = hs::to(tensor, device);
      const hs::amp::Autocast autocast(hs::bfloat16);
      optimizer.backward(plain.loss(batch), {.weight = 1 / static_cast<double>(parts)});
    }
    optimizer.step();
  }
  check_identical(hs::load(folder / "run/model.safetensors"), plain.model.state_dict());
}

TEST_CASE("fit validates with the user's measures, keeps the best, and reports them", "[fit]") {
  const Workplace place;
  Regression run(place.folder / "run");
  run.options.batch = 3;
  run.options.measures = [&](const Batch& batch) -> hs::train::Measures {
    CHECK_FALSE(run.model.is_training());
    return {{"<mean>_input", hs::mean(batch[0]).item()}};
  };
  run.dropout->eval();
  const hs::train::FitResult result = run.fit();
  CHECK(run.model.is_training());
  CHECK_FALSE(run.dropout->is_training());

  REQUIRE(result.validation);
  check_close(result.validation->measures.at("<mean>_input"), hs::mean(run.x).item());
  const Batch all = run.rows.load(hs::arange(20).to_vector<std::int64_t>(), 0);
  run.model.load_state_dict(hs::load(result.out / "best/model.safetensors"));
  const hs::NoGrad no_grad;
  check_close(result.amp.run([&] { return run.loss(all); }).item(), result.best_loss);
  check_contains(read_file(result.out / "report.html"), {"Validation &#60;mean&#62; input", "finished"});

  const std::vector<Json> records = place.metrics("run");
  CHECK(records.size() == 16 + 4);
  CHECK(records.front()["epoch"] == 1);
  CHECK(records.back()["epoch"] == 4);
  CHECK(records.back()["time"] > records.front()["time"]);
  CHECK(records[records.size() - 2]["loss"] == result.loss);
}

TEST_CASE("an exception from the data, the loss or a measure reaches the caller, and loses no step", "[fit]") {
  struct Mine {};
  const TemporaryFolder folder;
  Regression(folder / "whole").fit();
  const std::string culprit = GENERATE("data", "loss", "measure", "signal");
  INFO(culprit);
  Regression broken(folder / "broken");
  std::int64_t saved = 0;
  if (culprit == "data") {
    broken.on_load = [calls = 0](const Examples&, std::int64_t epoch) mutable {
      if (epoch == 1 && ++calls == 4) throw Mine();
    };
    saved = 4;
  } else if (culprit == "measure") {
    broken.options.measures = [](const Batch&) -> hs::train::Measures { throw Mine(); };
    saved = 3;
  } else {
    broken.options.handle_signals = true;
    broken.on_loss = [&](std::int64_t steps) {
      if (steps == 7) culprit == "loss" ? throw Mine() : void(std::raise(SIGTERM));
    };
    saved = culprit == "loss" ? 7 : 8;
  }
  if (culprit == "signal") {
    CHECK_THROWS_AS(broken.fit(), hs::train::Interrupted);
  } else {
    CHECK_THROWS_AS(broken.fit(), Mine);
  }
  CHECK(broken.model.is_training());
  CHECK(hs::load(folder / "broken/state.safetensors").at("optimizer.steps").item() == static_cast<double>(saved));

  Regression(folder / "broken").fit();
  for (const char* file : {"state.safetensors", "best/model.safetensors"}) {
    CHECK((read_file(folder / "broken" / file) == read_file(folder / "whole" / file)));
  }
}

TEST_CASE("fit says what is wrong with its data or its resume, and changes nothing", "[fit]") {
  const TemporaryFolder folder;
  check_error([] { hs::train::rows_of({hs::ones({3}), hs::ones({2})}); }, {"rows_of", "differ in length", "3", "2"});
  Regression run(folder / "run");
  run.data = hs::train::rows_of({hs::ones({0, 3})});
  check_error([&] { run.fit(); }, {"the training dataset is empty"});
  run.data = {20, [](const Examples&, std::int64_t) { return Batch{hs::ones({4, 3}), hs::ones({3, 1})}; }};
  check_error([&] { run.fit(); }, {"differ in length", "(4, 3) and (3, 1)"});
  CHECK_FALSE(fs::exists(folder / "run"));

  Regression(folder / "run").fit();
  const std::string state = read_file(folder / "run/state.safetensors");
  check_error([&] { Regression(folder / "run", {}, 9).fit(); }, {"another model", "0.weight has shape (8, 3)"});
  Regression other(folder / "run");
  other.options.batch = 5;
  other.options.valid = hs::train::rows_of({other.x + 1});
  check_error([&] { other.fit(); }, {".batch was 4, and is now 5", "the validation data was"});
  other.options.resume = false;
  check_error([&] { other.fit(); }, {"not empty"});
  CHECK((read_file(folder / "run/state.safetensors") == state));
}

TEST_CASE("the best validation is chosen by the measure that is named, across a resume too", "[fit]") {
  const TemporaryFolder folder;
  const auto best_step = [&](const std::string& best_by) {
    std::int64_t best = 0;
    for (const std::int64_t epochs : {2, 4}) {
      Regression run(folder / best_by);
      std::int64_t steps = 0;
      run.on_loss = [&](std::int64_t taken) { steps = taken + 1; };
      run.options.validate = [&] {
        return hs::train::Validation{1.0 / static_cast<double>(steps), 1, {{"far", std::abs(steps - 6)}}};
      };
      run.options.best_by = best_by;
      run.options.epochs = epochs;
      best = run.fit().best_step;
    }
    return best;
  };
  CHECK(best_step("loss") == 12);
  CHECK(best_step("-far") == 6);
  CHECK(best_step("far") == 12);
  check_error([&] { best_step("near"); }, {"'near'", "far"});
}

}  // namespace test
