// The halfstep program, run as a user would run it.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "halfstep/core/file.h"
#include "halfstep/tests/apps/fixtures.h"

namespace test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using hs::detail::read_file;

struct Finished {
  Json json() const {
    INFO(errors);
    REQUIRE(status == 0);
    return Json::parse(output);
  }

  int status;
  std::string output;
  std::string errors;
};

/// A folder to work in, with 12 tiny photos in two classes.
struct Workplace {
  Workplace() {
    hs::manual_seed(0);
    for (int i = 0; i < 6; ++i) {
      write_file(folder / ("photos/red/" + std::to_string(i) + ".png"), png_bytes(tinted(10, 12, 200, 20 + i, 20)));
      write_file(folder / ("photos/blue\x1b[2J/" + std::to_string(i) + ".jpg"),
                 jpeg_bytes(tinted(14, 10, 20, 20 + i, 200)));
    }
  }

  /// The arguments are split at spaces, and no shell sees them.
  Finished run(const std::string& line) const {
    std::vector<std::string> words = {fs::read_symlink("/proc/self/exe").parent_path() / "halfstep"};
    std::istringstream stream(line);
    for (std::string word; stream >> word;) words.push_back(word);
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, folder.path().c_str());
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "stdout", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t child = 0;
    int status = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    REQUIRE(status == 0);
    waitpid(child, &status, 0);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "stdout"), read_file(folder / "stderr")};
  }

  void check_refused(const std::string& line, int status, const std::vector<std::string>& parts) const {
    INFO(line);
    const Finished finished = run(line);
    CHECK(finished.status == status);
    CHECK(finished.output.empty());
    check_contains(finished.errors, parts);
  }

  TemporaryFolder folder;
};

}  // namespace

TEST_CASE("train, eval and predict agree on a folder of photos", "[program]") {
  const Workplace place;
  const Finished training = place.run(
      "resnet18 train --data photos --valid photos --steps 40 --eval-every 40 --batch 12 --freeze layer4 --lr 0.002 "
      "--precision fp16 --init-scale 1024 --json");
  const Json trained = training.json();
  CHECK(trained["accuracy"] == 1);
  CHECK(trained["examples"] == 12);
  CHECK(trained["steps"] == 40);
  CHECK(trained["skipped_steps"] == 0);
  CHECK(trained["loss_scale"] == 1024);
  CHECK(trained["promoted"].empty());
  check_contains(training.errors, {"step 1/40", "loss", "scale 1024", "skipped 0", "images/s", "left"});
  CHECK(std::ranges::count(read_file(place.folder / "runs/resnet18-1/metrics.jsonl"), '\n') == 41);

  CHECK(place.run("resnet18 eval --weights runs/resnet18-1 --data photos --precision fp16 --batch 12 --json")
            .json()["loss"] == trained["loss"]);
  // With a class missing, the other is still known by its name.
  fs::create_directories(place.folder / "some");
  fs::copy(place.folder / "photos/red", place.folder / "some/red");
  CHECK(place.run("resnet18 eval --weights runs/resnet18-1/model.safetensors --data some --json").json()["accuracy"] ==
        1);
  fs::rename(place.folder / "some/red", place.folder / "some/green");
  place.check_refused("resnet18 eval --weights runs/resnet18-1 --data some", 1, {"'green'", "the model does not"});
  place.check_refused("resnet18 eval --weights runs/resnet18-1", 1, {"label 9", "2 classes"});

  const Json top =
      place.run("resnet18 predict --weights runs/resnet18-1 photos/red/0.png --json").json().at(0).at("top");
  CHECK(top[0]["label"] == "red");
  CHECK(top[0]["index"] == 1);
  check_close(top[0]["probability"].get<double>() + top[1]["probability"].get<double>(), 1);
  check_contains(place.run("resnet18 predict --weights runs/resnet18-1 photos/red/0.png").output,
                 {"%  red", "blue\\x1b[2J"});

  const std::string weights = read_file(place.folder / "runs/resnet18-1/model.safetensors");
  place.check_refused("resnet18 train --data photos --out runs/resnet18-1", 1, {"not empty", "--out"});
  CHECK((read_file(place.folder / "runs/resnet18-1/model.safetensors") == weights));
  write_file(place.folder / "cut.safetensors", weights.substr(0, 100000));
  place.check_refused("resnet18 eval --weights cut.safetensors", 1, {"cut.safetensors", "cut short"});
  write_file(place.folder / "runs/resnet18-1/config.json", R"({"halfstep_format": 2})");
  place.check_refused("resnet18 eval --weights runs/resnet18-1", 1, {"config.json", "format 2"});
}

TEST_CASE("a short last window makes a step, a tenth is held out, and --recompute changes no bit", "[program]") {
  const Workplace place;
  const std::string command =
      "resnet18 train --data photos --device cpu --epochs 1 --batch 4 --accumulate 2 --optimizer adahessian "
      "--precision bf16 "
      "--no-decay *bn* --freeze layer4 --keep-fp32 fc --clip 1 --json --out ";
  const Json result = place.run(command + "plain").json();
  CHECK(result["steps"] == 2);
  CHECK(result["skipped_steps"] == 0);
  CHECK(result["examples"] == 1);
  CHECK(place.run(command + "again --recompute").json()["loss"] == result["loss"]);
  const hs::StateDict weights = hs::load(place.folder / "plain/model.safetensors");
  check_identical(hs::load(place.folder / "again/model.safetensors"), weights);
  CHECK(weights.at("bn1.num_batches_tracked").item() == 3);
  CHECK(weights.at("layer4.0.bn1.num_batches_tracked").item() == 0);
  check_contains(read_file(place.folder / "plain/metrics.jsonl"), {"hessian_trace"});
}

TEST_CASE("bad usage exits with 2, and bad data with 1, leaving no folder", "[program]") {
  const Workplace place;
  place.check_refused("resnet18 train --precision fp8", 2, {"--precision", "fp8"});
  place.check_refused("resnet18 train --batch 0", 2, {"--batch"});
  place.check_refused("resnet18 train --lr nan", 2, {"--lr"});
  place.check_refused("resnet18 train --device gpu", 2, {"--device", "gpu"});
  place.check_refused("resnet18 eval", 2, {"--weights"});
  place.check_refused("resnet18 train --data photos --optimizer adamw --momentum 0.5", 2, {"--momentum", "--beta1"});
  place.check_refused("resnet18 train --data photos --keep-fp32 layer9", 2, {"'layer9' matches nothing"});
  place.check_refused("resnet18 train --device cuda:99", 1, {"cuda:99"});
  place.check_refused("resnet18 train --data nowhere", 1, {"nowhere"});
  place.check_refused("resnet18 train --image-size 16384 --device cpu", 1, {"out of memory"});
  CHECK_FALSE(fs::exists(place.folder / "runs"));
}

TEST_CASE("bench and info print their JSON", "[program]") {
  const Workplace place;
  const Json timed =
      place.run("bench resnet18-32 --batch 2 --steps 2 --warmup 1 --precision fp16 --optimizer adamw").json();
  CHECK(timed["step_ms"] > 0);
  CHECK(timed["peak_mib"] > 100);
  CHECK(timed["loss"] < 3);
  CHECK(timed["first_peak_live_bytes"] == timed["last_peak_live_bytes"]);
  const Json devices = place.run("info --json").json()["devices"];
  CHECK(devices.size() == hs::Device::all().size());
  CHECK(devices[0]["native_bf16"] == hs::Device::cpu().is_native(hs::bfloat16));
}

}  // namespace test
