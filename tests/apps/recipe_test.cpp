// What the apps do for the user's data when the flags are silent.
#include "halfstep/apps/data/text/tokenizer.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

/// Writes the folder `start`: a ResNet18 for images of 8 pixels, with random weights and these classes.
hs::StateDict add_resnet18(const Workplace& place, const Json& classes) {
  const hs::StateDict state = hs::nn::ResNet18({.classes = std::ssize(classes), .small_stem = true}).state_dict();
  const Json config = {{"architecture", "resnet18"},
                       {"classes", classes},
                       {"image_size", 8},
                       {"mean", {0.5, 0.5, 0.5}},
                       {"std", {1, 1, 1}}};
  write_file(place.folder / "start/config.json", config.dump());
  hs::save(place.folder / "start/model.safetensors", state);
  return state;
}

}  // namespace

TEST_CASE("with few images, a new head starts fitted to them, and batch norm keeps its statistics", "[program]") {
  const Workplace place;
  const hs::StateDict start = add_resnet18(place, {"cat", "dog", "bird"});
  const std::string command =
      "resnet18 train --weights start --data photos --valid photos --steps 1 --lr 0 --precision fp32 --json ";
  CHECK(place.run(command + "--out kept").json()["accuracy"] == 1);
  // Two colours give features of nearly one dimension, which the fit solves in a step or two.
  for (const std::string side : {"4", "6", "12", "16"}) {
    CHECK(place.run(command + "--image-size " + side).json()["loss"] < 0.1);
  }
  place.run(command + "--keep-statistics=false --out fresh").json();
  const auto means = [&](const char* run) {
    return hs::load(place.folder / run / "model.safetensors").at("bn1.running_mean").to_vector();
  };
  CHECK(means("kept") == start.at("bn1.running_mean").to_vector());
  CHECK(means("fresh") != means("kept"));
}

TEST_CASE("a class that the weights know keeps its row", "[program]") {
  const Workplace place;
  const hs::StateDict start = add_resnet18(place, {"cat", "dog", "red"});
  place.run("resnet18 train --weights start --data photos --steps 1 --lr 0 --precision fp32 --out run --json").json();
  check_close(hs::select(hs::load(place.folder / "run/model.safetensors").at("fc.weight"), 0, 1),
              hs::select(start.at("fc.weight"), 0, 2), 0);
}

TEST_CASE("--class-weights gives the mean of the classes' own losses", "[program]") {
  const Workplace place;
  add_resnet18(place, {"blue\x1b[2J", "red"});
  for (int i = 1; i < 6; ++i) fs::remove(place.folder / "photos/red" / (std::to_string(i) + ".png"));
  const std::string flags = " --weights start --precision fp32 --json --data ";
  const double all = place.run("resnet18 eval" + flags + "photos").json()["loss"];
  fs::create_directories(place.folder / "one");
  fs::copy(place.folder / "photos/red", place.folder / "one/red");
  const double red = place.run("resnet18 eval" + flags + "one").json()["loss"];
  place
      .run("resnet18 train" + flags +
           "photos --valid photos --class-weights --no-augment --label-smoothing 0 --steps 1 --out run")
      .json();
  check_close(place.metrics("run")[0]["loss"], (red + (7 * all - red) / 6) / 2, 1e-5);
}

TEST_CASE("the characters that a vocabulary lacks are added, and T5 is scored before training too", "[program]") {
  const Workplace place;
  place.add_t5();
  write_file(place.folder / "new.tsv", "one\tÄrzte\ntwo\tÖl\n");
  const std::string command = "t5 train --weights t5 --data new.tsv --valid new.tsv --dropout 0 --json ";
  const Finished training =
      place.run(command + "--steps 150 --eval-every 150 --lr 0.05 --max-target-length 8 --out run");
  check_contains(training.errors, {"added to the vocabulary: lÄÖ"});
  CHECK((training.json()["exact_match"] == 1 && training.json()["before"]["exact_match"] == 0));
  CHECK(place.run("t5 generate --weights run one").output == "Ärzte\n");
  const auto before = hs::data::Tokenizer::load(place.folder / "t5");
  CHECK(hs::data::Tokenizer::load(place.folder / "run").encode("zwei <extra_id_0>").ids ==
        before.encode("zwei <extra_id_0>").ids);

  check_contains(place.run(command + "--steps 1 --keep-vocabulary --out kept").errors, {"lacks", "Ä (2)"});
  CHECK(hs::data::Tokenizer::load(place.folder / "kept").size() == before.size());
}

}  // namespace test
