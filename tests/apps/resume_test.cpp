#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <thread>

#include "halfstep/core/io/json.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

constexpr const char* small_run =
    "t5 train --weights t5 --data pairs.tsv --batch 2 --accumulate 2 --max-target-length 12 --precision fp16 "
    "--growth-interval 3 --threads 1 --json ";

void check_same_run(const Workplace& place, const std::string& a, const std::string& b) {
  for (const char* file : {"model.safetensors", "state.safetensors", "config.json", "best/model.safetensors"}) {
    INFO(file);
    CHECK((read_file(place.folder / a / file) == read_file(place.folder / b / file)));
  }
  const auto untimed = [&](const std::string& out) {
    std::vector<Json> records = place.metrics(out);
    for (Json& record : records) record.erase("time");
    return records;
  };
  CHECK(untimed(a) == untimed(b));
  for (const auto& entry : fs::recursive_directory_iterator(place.folder / b)) {
    CHECK(entry.path().extension() != ".partial");
  }
}

}  // namespace

TEST_CASE("a run that is killed again and again ends with the bytes of an unbroken one", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string command =
      std::string(small_run) + "--steps 30 --save-every 1 --optimizer " + GENERATE("sgd", "adamw", "adahessian");
  Json whole = place.run(command + " --out whole").json();
  std::mt19937 random(0);
  for (int kill_number = 0; kill_number < 6; ++kill_number) {
    const pid_t child = place.start(command + " --out broken --resume");
    place.wait_for_metrics("broken", 6 * kill_number);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 8000));
    kill(child, SIGKILL);
    place.finish(child);
  }
  whole["out"] = "broken";
  CHECK(place.run(command + " --out broken --resume").json() == whole);
  check_same_run(place, "whole", "broken");

  // A finished run needs neither its first weights nor its exported ones.
  fs::remove_all(place.folder / "t5");
  CHECK(place.run(command + " --out broken --resume").json() == whole);
  fs::remove(place.folder / "broken/model.safetensors");
  CHECK(place.run(command + " --out broken --resume").json() == whole);
  check_same_run(place, "whole", "broken");
}

TEST_CASE("a signal saves and stops, and a folder serves one run at a time", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string command = std::string(small_run) + "--schedule constant --warmup 0 --eval-every 100000 ";
  const pid_t child = place.start(command + "--steps 100000 --out run");
  place.wait_for_metrics("run", 3);
  const Workplace other;
  other.check_refused("t5 train --resume --out " + (place.folder / "run").string(), 1, {"another run is using"});
  kill(child, GENERATE(SIGINT, SIGTERM, SIGHUP));
  const Finished stopped = place.finish(child);
  CHECK(stopped.status == 1);
  check_contains(stopped.errors, {"and saved", "--resume --out run"});
  check_contains(read_file(place.folder / "run/report.html"), {"stopped"});

  const std::size_t done = place.metrics("run").size();
  const std::string steps = "--steps " + std::to_string(done + 2);
  check_contains(place.run("t5 train --out run --resume " + steps).errors,
                 {"Resuming after step " + std::to_string(done)});
  place.run(command + steps + " --out whole").json();
  check_same_run(place, "whole", "run");
}

TEST_CASE("R1: a run whose pipe closes is saved, and --resume alone ends it with an unbroken one's bytes",
          "[program]") {
  Workplace place;
  place.add_t5();
  const std::string command = std::string(small_run) + "--steps 300 --eval-every 150 --lr 0.01 --beams 2 --out ";
  Json whole = place.run(command + "whole").json();
  for (int round = 0; round < 3; ++round) {
    std::array<int, 2> ends{};
    REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
    place.errors_to = ends[1];
    const pid_t child = place.start(round == 0 ? command + "run" : "t5 train --resume --out run");
    place.wait_for_metrics("run", 7 + 20 * round);
    for (const int end : ends) close(end);
    CHECK(place.finish(child).status == 1);
    check_contains(read_file(place.folder / "run/report.html"), {"stopped"});
  }
  place.errors_to.reset();
  whole["out"] = "run";
  CHECK(place.run("t5 train --resume --out run --json").json() == whole);
  check_same_run(place, "whole", "run");

  const Workplace elsewhere;
  fs::remove(elsewhere.folder / "pairs.tsv");
  CHECK(
      elsewhere.run("t5 train --resume --epochs 101 --json --out " + (place.folder / "run").string()).json()["steps"] ==
      303);
  CHECK(place.metrics("run")[302]["lr"] > 0);
  place.check_refused("t5 train --resume --out run --steps 9", 1, {"was 303, and is now 9"});
  place.check_refused("resnet18 train --resume --out run", 1, {"a run of `halfstep t5 train`"});
}

TEST_CASE("R2: a run is saved by the clock, and before it validates", "[program]") {
  const Workplace place;
  place.add_t5();
  const bool by_clock = GENERATE(true, false);
  std::string many;
  for (int i = 0; i < (by_clock ? 1 : 5000); ++i) many += "one\teins\n";
  write_file(place.folder / "many.tsv", many);
  const pid_t child = place.start(std::string(small_run) + "--valid many.tsv --steps 100000 --out run " +
                                  (by_clock ? "--eval-every 100000 --save-minutes 0.001" : "--eval-every 2"));
  for (int waits = 0; waits < 30'000 && !fs::exists(place.folder / "run/model.safetensors"); ++waits) usleep(10'000);
  kill(child, SIGKILL);
  place.finish(child);
  CHECK(hs::detail::json_from_tensor(hs::load(place.folder / "run/state.safetensors").at("run"))["validated_step"] ==
        0);
}

TEST_CASE("R3: a damaged file beside a good state is written again", "[program]") {
  const Workplace place;
  place.add_t5();
  place.run(std::string(small_run) + "--steps 3 --out run").json();
  fs::copy(place.folder / "run", place.folder / "before", fs::copy_options::recursive);
  for (const std::string name : {"model.safetensors", "config.json", "spiece.model"}) {
    const std::string good = read_file(place.folder / "run" / name);
    std::string flipped = good;
    flipped[good.size() - 9] ^= 1;
    for (const std::string& damaged : {flipped, good.substr(0, good.size() / 2)}) {
      write_file(place.folder / "run" / name, damaged);
      if (name == "model.safetensors") place.check_refused("t5 generate --weights run one", 1, {name});
      check_contains(place.run("t5 train --resume --out run").errors, {name + " was missing or damaged"});
      CHECK((read_file(place.folder / "run" / name) == good));
    }
  }
  check_same_run(place, "before", "run");
}

TEST_CASE("R4, R5: other people's files are left alone, and a run that learnt nothing has failed", "[program]") {
  const Workplace place;
  place.add_t5();
  for (const std::string name : {"report.html", "metrics.jsonl", "thesis.partial", "flags.json", "state.safetensors"}) {
    write_file(place.folder / ("in-" + name) / name, "{}");
    place.check_refused(std::string(small_run) + "--resume --out in-" + name, 1, {"in-" + name});
    CHECK(read_file(place.folder / ("in-" + name) / name) == "{}");
    CHECK(std::distance(fs::directory_iterator(place.folder / ("in-" + name)), {}) == 1);
  }
  place.check_refused(
      "t5 train --weights t5 --data pairs.tsv --max-target-length 8 --precision fp16 --init-scale 1e15 --steps 3 --out "
      "run",
      1, {"every step was skipped"});
  check_contains(read_file(place.folder / "run/report.html"), {"failed: every step was skipped"});
}

TEST_CASE("a ResNet18 run resumes with its augmentation and statistics", "[program]") {
  const Workplace place;
  const std::string command =
      "resnet18 train --data photos --device cpu --batch 4 --image-size 8 --freeze layer[34] --schedule constant "
      "--warmup 0 --json ";
  place.run(command + "--steps 4 --out whole").json();
  place.run(command + "--steps 3 --out parts").json();
  place.run(command + "--steps 4 --out parts --resume").json();
  check_same_run(place, "whole", "parts");
  write_file(place.folder / "photos/red/0.png", png_bytes(tinted(10, 12, 100, 20, 20)));
  place.check_refused(command + "--steps 4 --out parts --resume", 1, {"data (--", "images with checksum"});
}

TEST_CASE("a resume that cannot be right is refused, and changes nothing", "[program]") {
  Workplace place;
  place.add_t5();
  const std::string command = std::string(small_run) + "--schedule constant --warmup 0 --resume --out run --steps ";
  place.run(command + "3").json();
  fs::copy(place.folder / "run", place.folder / "before", fs::copy_options::recursive);
  place.check_refused(command + "6 --lr 0.5 --seed 3", 1, {"--lr was 0.0005, and is now 0.5", "--seed was 0"});
  place.check_refused(std::string(small_run) + "--out run", 1, {"not empty", "--resume"});
  place.check_refused(std::string(small_run) + "--resume", 2, {"--out"});
  place.check_refused(std::string(small_run) + "--resume --out t5", 1, {"no state.safetensors"});
  const std::string pairs = read_file(place.folder / "pairs.tsv");
  write_file(place.folder / "pairs.tsv", pairs + "yes\tja\n");
  place.check_refused(command + "6", 1, {"the training data (--data) was '9 pairs", "now '10 pairs"});
  write_file(place.folder / "pairs.tsv", pairs);
  check_same_run(place, "before", "run");

  SECTION("a full disk") {
    // The checkpoint is the largest file but for the vocabulary, which is written after it.
    const std::string checkpoint = read_file(place.folder / "run/state.safetensors");
    place.largest_file = checkpoint.size() - 1;
    place.check_refused(command + "6", 1, {"cannot be written"});
    CHECK((read_file(place.folder / "run/state.safetensors") == checkpoint));
    place.largest_file = 4000;  // Not even a new report has room.
    place.check_refused(command + "6", 1, {"cannot be written"});
    check_contains(read_file(place.folder / "run/report.html"), {"failed: ", "cannot be written"});
    place.largest_file = RLIM_INFINITY;
    CHECK(place.run(command + "6").json()["steps"] == 6);
  }
  SECTION("damage") {
    std::string state = read_file(place.folder / "run/state.safetensors");
    state[state.size() / 2] ^= 1;
    for (const char* run : {"run", "before"}) write_file(place.folder / run / "state.safetensors", state);
    place.check_refused(command + "6", 1, {"state.safetensors", "checksum"});
    check_same_run(place, "before", "run");
  }
  SECTION("a newer format") {
    hs::StateDict state = hs::load(place.folder / "run/state.safetensors");
    state["run"] = hs::detail::json_to_tensor({{"halfstep_format", 3}});
    for (const char* run : {"run", "before"}) hs::save(place.folder / run / "state.safetensors", state);
    place.check_refused(command + "6", 1, {"state.safetensors", "format 3", "newer"});
    check_same_run(place, "before", "run");
  }
}

TEST_CASE("patience stops a run, and best holds the weights of its lowest loss", "[program]") {
  const Workplace place;
  place.add_t5();
  const Json result =
      place.run(std::string(small_run) + "--steps 2000 --lr 0.03 --warmup 0 --patience 2 --out run").json();
  CHECK(result["steps"] == result["best_step"].get<int>() + 2 * 3);
  CHECK(result["best_loss"] < result["loss"]);
  const Json wild = place
                        .run(
                            "t5 train --weights t5 --data pairs.tsv --valid pairs.tsv --steps 12 --lr 1 --warmup 0 "
                            "--precision fp32 --out wild --json")
                        .json();
  CHECK(place.run("t5 eval --weights wild/best --data pairs.tsv --precision fp32 --batch 16 --json").json()["loss"] ==
        wild["best_loss"]);
}

// tests/formats/README.md says how they were made. Every later version must pass this, with the folders as they are.
TEST_CASE("a run folder of each format opens and resumes") {
  const fs::path saved = source_folder() / "tests/formats" / GENERATE("1", "2");
  SKIP_WITHOUT(saved);
  const Workplace place;
  fs::copy(saved, place.folder / "run", fs::copy_options::recursive);
  const std::vector<Json> before = place.metrics("run");
  const double loss = before.back()["validation"]["loss"];
  check_close(place.run("t5 eval --weights run --data pairs.tsv --precision fp16 --json").json()["loss"], loss, 0.01);
  fs::copy(saved, place.folder / "zeroed", fs::copy_options::recursive);
  std::string state = read_file(saved / "state.safetensors");
  const Tensor weight = hs::load(saved / "model.safetensors").at("shared.weight");
  state.replace(state.find(std::string(static_cast<const char*>(weight.data()), 64)), 64, 64, '\0');
  write_file(place.folder / "zeroed/state.safetensors", state);
  place.check_refused("t5 train --data pairs.tsv --valid pairs.tsv --out zeroed --resume", 1, {"damaged"});
  CHECK((read_file(place.folder / "zeroed/model.safetensors") == read_file(saved / "model.safetensors")));

  const Finished resumed = place.run("t5 train --data pairs.tsv --valid pairs.tsv --json --steps 8 --out run --resume");
  check_contains(resumed.errors, {"Resuming after step 6"});
  CHECK(resumed.json()["loss"] < loss);
  CHECK(resumed.json()["promoted"].size() == 1);
  CHECK(place.metrics("run").size() == before.size() + 3);
  CHECK(place.metrics("run").back()["epoch"] == 4);
}

}  // namespace test
