// The program under mpirun.
#include <csignal>

#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

constexpr const char* t5_on_ranks = "t5 train --device cpu --weights t5 --data pairs.tsv --valid pairs.tsv --json ";

std::vector<Tensor> moved_from_start(const Workplace& place, const std::string& out) {
  const hs::StateDict start = hs::load(place.folder / "t5/model.safetensors");
  std::vector<Tensor> moves;
  for (const auto& [name, weight] : hs::load(place.folder / out / "model.safetensors")) {
    moves.push_back(weight - start.at(name));
  }
  return moves;
}

/// One of the processes that the launcher started.
pid_t last_rank_of(pid_t launcher) {
  pid_t rank = 0;
  for (const auto& thread : fs::directory_iterator("/proc/" + std::to_string(launcher) + "/task")) {
    std::ifstream children(thread.path() / "children");
    for (pid_t child = 0; children >> child;) rank = child;
  }
  REQUIRE(rank > 0);
  return rank;
}

}  // namespace

// Ten pairs make steps of 9 and of 1, in which the other ranks have nothing, or of 4 + 4 and of 2.
TEST_CASE("two and three ranks give one rank's T5", "[ranks]") {
  SKIP_WITHOUT(launcher());
  Workplace place;
  place.add_t5();
  const std::string optimizer = GENERATE("sgd", "adamw", "adahessian");
  for (const int ranks : {2, 3}) {
    const std::string command = std::string(t5_on_ranks) + "--precision fp32 --dropout 0 --steps 4 --optimizer " +
                                optimizer + (ranks == 2 ? " --batch 9" : " --batch 4 --accumulate 2") + " --out ";
    INFO(command);
    const std::string alone = "alone" + std::to_string(ranks);
    const std::string shared = "shared" + std::to_string(ranks);
    place.ranks = 1;
    const Json expected = place.run(command + alone).json();
    place.ranks = ranks;
    const Json result = place.run(command + shared).json();
    CHECK(relative_error(moved_from_start(place, shared), moved_from_start(place, alone)) < 1e-4);
    check_close(result["loss"].get<double>(), expected["loss"], 1e-5);
    CHECK(result["examples"] == 10);
    CHECK(result["bleu"] == expected["bleu"]);
    REQUIRE(place.metrics(shared).size() == place.metrics(alone).size());
    check_close(place.metrics(shared)[1]["loss"].get<double>(), place.metrics(alone)[1]["loss"], 1e-5);
  }
}

TEST_CASE("ranks train ResNet18, and score it as one process does", "[ranks]") {
  SKIP_WITHOUT(launcher());
  Workplace place;
  place.ranks = 2;
  const Finished finished =
      place.run("resnet18 train --device cpu --data photos --valid photos --batch 6 --steps 2 --precision fp32 --json");
  const Json trained = finished.json();
  CHECK(finished.errors.find("Training resnet18 on 2 CPU ranks") == finished.errors.rfind("Training resnet18"));
  CHECK(!fs::exists(place.folder / "runs/resnet18-2"));
  for (const int ranks : {1, 3}) {
    place.ranks = ranks;
    const Json scored =
        place.run("resnet18 eval --device cpu --data photos --weights runs/resnet18-1 --precision fp32 --json").json();
    check_close(scored["loss"].get<double>(), trained["loss"], 1e-5);
    CHECK(scored["accuracy"] == trained["accuracy"]);
    CHECK(scored["examples"] == 12);
  }
}

TEST_CASE("a signal to one rank ends the job, which then resumes", "[ranks]") {
  SKIP_WITHOUT(launcher());
  Workplace place;
  place.add_t5();
  place.ranks = 2;
  const std::string command =
      std::string(t5_on_ranks) + "--batch 3 --steps 300 --eval-every 300 --save-every 20 --resume --out ";
  place.run(command + "whole").json();
  for (const int signal : {SIGKILL, SIGTERM, SIGHUP, SIGINT}) {
    const pid_t job = place.start(command + "parts");
    place.wait_for_metrics("parts", std::ssize(place.metrics("parts")) + 30);
    kill(last_rank_of(job), signal);
    const Finished stopped = place.finish(job);
    CHECK(stopped.status != 0);
    if (signal != SIGKILL) check_contains(stopped.errors, {"stopped after step", "and saved"});
  }
  fs::copy(place.folder / "parts", place.folder / "other", fs::copy_options::recursive);
  place.run(command + "parts").json();
  CHECK(read_file(place.folder / "parts/model.safetensors") == read_file(place.folder / "whole/model.safetensors"));
  place.ranks = 3;
  CHECK(place.run(command + "other").json()["steps"] == 300);
}

TEST_CASE("ranks that differ, or fail alone, stop the job and say why", "[ranks]") {
  SKIP_WITHOUT(launcher());
  Workplace place;
  place.add_t5([](hs::StateDict& weights) { weights["shared.weight"] = 2 * weights["shared.weight"]; });
  fs::rename(place.folder / "t5", place.folder / "doubled");
  place.add_t5();
  write_file(place.folder / "other.tsv", "one\teins\ntwo\tzwei\n");
  place.ranks = 2;
  const std::string first = "t5 train --device cpu --weights t5 --data pairs.tsv --steps 2 --out run : ";
  place.check_refused(
      first + "t5 train --device cpu --weights doubled --data other.tsv --steps 2 --out run --lr 0.5", 1,
      {"the training data (--data): '9 pairs", "--lr: 0.0005 on rank 0, but 0.5 on rank 1", "the model (--weights)"});
  place.check_refused(first + "info", 1, {"the command: 't5 train' on rank 0, but 'info' on rank 1"});
  place.check_refused(first + "t5 train --device cpu --weights t5 --data lost.tsv", 1, {"rank 1: lost.tsv"});
  place.check_refused("resnet18 train --device cuda:0", 2, {"every rank on one GPU"});
}

TEST_CASE("each rank finds the others, and rank 0 alone sums", "[.][out-of-step]") {
  const auto world = hs::optim::World::join();
  REQUIRE(world.sum(1) == 2);
  const Tensor w = parameter({1});
  hs::optim::SGD optimizer({w}, {});
  optimizer.distribute(world);
  check_error([&] { world.rank() == 0 ? void(world.sum(1)) : optimizer.backward(hs::sum(w)); },
              {world.rank() == 0 ? "rank 1 is in a gather" : "rank 0 is in a sum", "same order"});
}

// It sets no variable with the number of processes. Slurm's is that of the step in which it was itself started.
TEST_CASE("ranks that prterun starts find each other, and are told when their calls differ", "[ranks]") {
  const fs::path prterun = launcher().parent_path() / "prterun";
  SKIP_WITHOUT(prterun);
  Workplace place;
  place.program = prterun;
  place.variables["SLURM_STEP_NUM_TASKS"] = "1";
  const Finished finished = place.run("--allow-run-as-root --map-by :oversubscribe --bind-to none --timeout 60 -n 2 '" +
                                      fs::read_symlink("/proc/self/exe").string() + "' [out-of-step]");
  INFO(finished.output << finished.errors);
  CHECK(finished.status == 0);
  check_contains(finished.output, {"All tests passed"});
}

TEST_CASE("a process that cannot reach the other ranks does not train alone", "[program]") {
  Workplace place;
  using Variables = std::map<std::string, std::string>;
  place.variables.merge(Variables(GENERATE(Variables{{"SLURM_STEP_NUM_TASKS", "4"}}, Variables{{"PMIX_RANK", "1"}},
                                           Variables{{"TORCHELASTIC_RUN_ID", "none"}, {"WORLD_SIZE", "2"}})));
  const Finished finished = place.run("resnet18 train --data photos --out run");
  CHECK(finished.status == 1);
  CHECK(finished.errors.find("MPI") != std::string::npos);
  CHECK(!fs::exists(place.folder / "run"));
}

}  // namespace test
