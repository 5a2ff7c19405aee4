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
  place.add_t5();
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
  kill(child, GENERATE(SIGINT, SIGTERM));
  const Finished stopped = place.finish(child);
  CHECK(stopped.status == 1);
  check_contains(stopped.errors, {"and saved", "--resume --out run"});
  check_contains(read_file(place.folder / "run/report.html"), {"stopped"});

  const std::size_t done = place.metrics("run").size();
  const std::string steps = "--steps " + std::to_string(done + 2);
  check_contains(place.run(command + steps + " --out run --resume").errors,
                 {"Resuming after step " + std::to_string(done)});
  place.run(command + steps + " --out whole").json();
  check_same_run(place, "whole", "run");
}

TEST_CASE("a ResNet18 run resumes with its augmentation and statistics", "[program]") {
  const Workplace place;
  const std::string command =
      "resnet18 train --data photos --device cpu --batch 5 --image-size 8 --freeze layer[34] --schedule constant "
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
  const Finished resumed = place.run(
      "t5 train --weights t5 --data pairs.tsv --valid pairs.tsv --batch 5 --optimizer adahessian --precision fp16 "
      "--init-scale 64 --schedule constant --warmup 0 --json --steps 8 --out run --resume");
  check_contains(resumed.errors, {"Resuming after step 6"});
  CHECK(resumed.json()["loss"] < loss);
  CHECK(resumed.json()["promoted"].size() == 1);
  CHECK(place.metrics("run").size() == before.size() + 3);
  CHECK(place.metrics("run").back()["epoch"] == 4);
}

}  // namespace test
