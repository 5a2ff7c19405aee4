#include "halfstep/tests/apps/workplace.h"

namespace test {

TEST_CASE("t5 train, eval and generate agree, from a vocabulary of their own", "[program]") {
  const Workplace place;
  const Finished training = place.run(
      "t5 train --data pairs.tsv --valid pairs.tsv --weights none --size tiny --dropout 0 --steps 60 "
      "--eval-every 60 --prefix 'in German: ' --max-target-length 24 --out run --json");
  const Json trained = training.json();
  CHECK(trained["exact_match"] == 1);
  check_contains(training.errors, {"Before training", "After training", "gives  zwei Katzen"});
  CHECK(place.run("t5 eval --weights run --data pairs.tsv --json").json()["loss"] == trained["loss"]);
  CHECK(place.run("t5 generate --weights run --beams 3 --json five 'two cats'").json() == Json{"fünf", "zwei Katzen"});
  CHECK(place.run("t5 generate --weights run/best", "\xef\xbb\xbfsix\r\n\r\nten").output == "sechs\n\nzehn\n");
  check_contains(place.run("t5 generate --weights run --max-length 3 'Ж six Ж'").errors,
                 {"truncated to 3 tokens", "lacks", "Ж (2)"});
}

TEST_CASE("F3, N4: micro-batches are weighted by their tokens, and a short last window makes a step", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string command =
      "t5 train --weights t5 --data pairs.tsv --valid pairs.tsv --epochs 1 --dropout 0 --precision fp32 "
      "--optimizer sgd --lr 0.1 --max-target-length 16 --json ";
  CHECK(place.run(command + "--batch 2 --accumulate 4 --out parts").json()["steps"] == 2);
  CHECK(place.run(command + "--batch 8 --out whole").json()["steps"] == 2);
  const hs::StateDict whole = hs::load(place.folder / "whole/model.safetensors");
  for (const auto& [name, tensor] : hs::load(place.folder / "parts/model.safetensors")) {
    check_close(tensor, whole.at(name));
  }

  // The mean of the two examples' own means would differ.
  write_file(place.folder / "short.tsv", "one\te\n");
  write_file(place.folder / "long.tsv", "two\te e e e e\n");
  write_file(place.folder / "both.tsv", "one\te\ntwo\te e e e e\n");
  const auto loss_of = [&](const std::string& file) {
    return place.run("t5 eval --weights t5 --precision fp32 --json --data " + file).json()["loss"].get<double>();
  };
  place
      .run(
          "t5 train --weights t5 --data both.tsv --valid both.tsv --batch 1 --accumulate 2 --steps 1 --dropout 0 "
          "--precision fp32 --out two --json")
      .json();
  const double logged = place.metrics("two")[0]["loss"];
  check_close(logged, loss_of("both.tsv"), 1e-5);
  CHECK(std::abs(logged - (loss_of("short.tsv") + loss_of("long.tsv")) / 2) > 1e-3);
}

TEST_CASE("each fault in a T5's files has its own message", "[program]") {
  const Workplace place;
  const auto refuses = [&](const std::vector<std::string>& parts) {
    place.check_refused("t5 generate --weights t5 one", 1, parts);
  };
  place.add_t5([](hs::StateDict& weights) { weights.erase("encoder.final_layer_norm.weight"); });
  refuses({"encoder.final_layer_norm.weight is missing"});
  place.add_t5([](hs::StateDict& weights) { weights["decoder.final_layer_norm.weight"] = hs::ones({9}); });
  refuses({"decoder.final_layer_norm.weight has shape (9)", "(8)"});
  place.add_t5();
  write_file(place.folder / "t5/tokenizer.json", "<html>");
  refuses({"tokenizer.json", "not a tokenizer"});
  fs::remove(place.folder / "t5/tokenizer.json");
  write_file(place.folder / "t5/spiece.model", "<html>");
  refuses({"spiece.model", "not a SentencePiece model"});
  fs::remove(place.folder / "t5/spiece.model");
  refuses({"the tokenizer is missing"});
  fs::rename(place.folder / "t5/model.safetensors", place.folder / "t5/tf_model.h5");
  refuses({"no model.safetensors", "tf_model.h5"});
  write_file(place.folder / "t5/config.json", R"({"model_type": "bert"})");
  refuses({"not a T5", "bert"});
  place.check_refused("t5 train", 1, {"google-t5/t5-small", "HF_HUB_OFFLINE", "--weights none"});
  place.check_refused("t5 train --size tiny", 2, {"--size", "--weights none"});
  CHECK_FALSE(fs::exists(place.folder / "runs"));
}

TEST_CASE("an overflow is promoted once, serves eval and generate, and is saved with the run", "[program]") {
  const Workplace place;
  const std::string wo = "encoder.block.0.layer.1.DenseReluDense.wo";
  place.add_t5([&](hs::StateDict& weights) { weights[wo + ".weight"] = weights[wo + ".weight"] * 2e5; });
  const std::string data = " --data pairs.tsv --max-target-length 16 --json --precision ";
  const double exact = place.run("t5 eval --weights t5" + data + "fp32").json()["loss"];
  for (const std::string level : {"O1", "O2"}) {
    check_close(place.run("t5 eval --weights t5 --opt-level " + level + data + "fp16").json()["loss"], exact,
                0.01 * exact);
  }
  check_contains(place.run("t5 generate --weights t5 --precision fp16 one").errors,
                 {"Overflow: linear in '" + wo + "'"});
  place.check_refused("t5 eval --weights t5 --on-overflow stop" + data + "fp16", 1, {"--keep-fp32 '" + wo + "'"});
  CHECK(place.run("t5 eval --weights t5 --on-overflow stop --keep-fp32 *.wo" + data + "fp16").status == 0);

  const Finished training = place.run("t5 train --weights t5 --steps 3 --init-scale 64 --out run" + data + "fp16");
  CHECK(training.json()["promoted"] == Json{wo});
  CHECK(training.json()["skipped_steps"] == 0);
  CHECK(training.errors.find("Overflow") == training.errors.rfind("Overflow"));
  CHECK(place.run("t5 eval --weights run --on-overflow stop" + data + "fp16").status == 0);
  check_contains(read_file(place.folder / "run/report.html"), {"after an overflow: " + wo});
}

TEST_CASE("precision flags are checked, and a diverging run is called that", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string command = "t5 train --weights t5 --data pairs.tsv --max-target-length 16 --json ";
  place.check_refused(command + "--opt-level O0 --precision fp16", 2, {"O0", "contradicts --precision fp16"});
  place.check_refused(command + "--opt-level O2 --precision fp32", 2, {"O2", "contradicts --precision fp32"});
  place.check_refused(command + "--opt-level 01", 2, {"Did you mean O1", "letter O"});
  place.check_refused(command + "--keep-fp32 *.DenseReluDens.wo", 2,
                      {"matches no module", "'encoder.block.0.layer.1.DenseReluDense.wo'"});
  place.check_refused(command + "--keep-fp32 encoder:sofmax", 2, {"no op is called", "'softmax'"});
  place.check_refused(command + "--loss-scale 128 --init-scale 4", 2, {"--init-scale", "dynamic"});
  for (const char* precision : {"fp16", "fp32"}) {
    const Finished diverged = place.run(command + "--lr 1e6 --steps 60 --precision " + precision);
    check_contains(diverged.errors, {"diverged", "learning rate"});
    CHECK(diverged.status == 1);
    CHECK(diverged.errors.find("Keeping") == std::string::npos);
  }

  CHECK(place.run(command + "--steps 2 --loss-scale 128 --precision fp16").json()["loss_scale"] == 128);
  CHECK(place.run(command + "--steps 2 --opt-level O3 --precision fp16 --out o3").json()["loss_scale"] == 1);
  CHECK(hs::load(place.folder / "o3/model.safetensors").at("shared.weight").dtype() == hs::float16);
  place.run(command + "--steps 2 --opt-level O0 --out o0").json();
  const Finished traced = place.run(command + "--steps 2 --precision fp32 --trace-precision --out plain");
  check_identical(hs::load(place.folder / "o0/model.safetensors"), hs::load(place.folder / "plain/model.safetensors"));
  check_contains(traced.errors, {"lm_head", "Kept for backward"});
  CHECK(traced.json()["trace"]["kept_bytes"] == traced.json()["trace"]["allocated_bytes"]);
}

}  // namespace test
