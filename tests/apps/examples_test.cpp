// Each example ends with a line "NAME NUMBER", and each lesson fails until it is given an argument.
#include <csignal>

#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

Finished run_example(const std::string& name, const std::string& arguments = "") {
  Workplace place;
  place.program = "example_" + name;
  return place.run(arguments);
}

double figure_in(const Finished& finished, const std::string& name) {
  INFO(finished.output << finished.errors);
  REQUIRE(finished.status == 0);
  const std::size_t at = finished.output.rfind(name + ' ');
  REQUIRE(at != std::string::npos);
  return std::stod(finished.output.substr(at + name.size()));
}

}  // namespace

TEST_CASE("the examples learn", "[examples]") {
  SKIP_WITHOUT(fs::read_symlink("/proc/self/exe").parent_path() / "example_gan");
  CHECK(figure_in(run_example("manual_update"), "loss") < 1e-4);
  CHECK(figure_in(run_example("adahessian"), "accuracy") > 0.9);
  CHECK(figure_in(run_example("muon"), "accuracy") > 0.95);
  CHECK(figure_in(run_example("sophia_h"), "accuracy") > 0.95);
  CHECK(figure_in(run_example("mean_teacher"), "accuracy") > 0.95);
  for (const char* level : {"O0", "O1", "O2", "O3"}) {
    CHECK(figure_in(run_example("apex_port", level), "accuracy") > 0.95);
  }

  const Finished gan = run_example("gan");
  CHECK(figure_in(gan, "distance") < 0.2);
  check_close(figure_in(gan, "spread"), 0.5, 0.15);

  const Finished maml = run_example("maml");
  CHECK(figure_in(maml, "\nadapted loss") < 0.5 * figure_in(maml, "unadapted loss"));
  const Finished sam = run_example("sam");
  CHECK(figure_in(sam, "of SAM") < 0.8 * figure_in(sam, "of AdamW"));

  const Finished gpt = run_example("char_gpt");
  CHECK(figure_in(gpt, "loss") < 0.3);
  check_contains(gpt.output, {"Half the bits are often enough."});

  const Finished custom = run_example("custom_op");
  CHECK(figure_in(custom, "loss") < 1e-3);
  check_contains(custom.output, {"linear gives float16", "asinh gives float32"});
}

TEST_CASE("each lesson fails as its page says, and its fix cures it", "[examples]") {
  SKIP_WITHOUT(fs::read_symlink("/proc/self/exe").parent_path() / "example_gan");
  const std::vector<std::array<std::string, 3>> lessons = {
      {"00_one_file", "FP16 has fallen behind", "FP16 keeps up with FP32"},
      {"01_formats", "add up to 2048\n", "add up to 10000\n"},
      {"02_tensors", "sees 11 12 13 14 21 22", "sees 11 12 21 22 31 32"},
      {"03_tape", "was changed after the forward pass saved it", "at 3 is 6"},
      {"04_table", "gives inf in float16", "gives 100000 in float32"},
      {"05_scaler", "arrives as 0\n", "At loss scale 65536"},
      {"06_optimizer", "is 1 in float16", "is 1.40039 in float16"},
      {"07_memory", "out of memory on cpu", "At its peak, the step held"},
      {"08_second_derivatives", "the curvature inf", "the curvature 200"},
      {"09_overflow", "50 steps in a row were skipped", "linear in 'encoder.block.1.layer.1.DenseReluDense.wo' leaves"},
      {"10_matmul", "three loops", "register tiles"},
      {"11_fusion", "gradcheck: derivative 2", "Derivative 2 agrees with finite differences"}};
  for (const auto& [name, failure, cure] : lessons) {
    INFO(name);
    const Finished broken = run_example(name);
    CHECK(broken.status == 1);
    check_contains(broken.output, {failure});
    const Finished fixed = run_example(name, "fixed");
    CHECK(fixed.status == 0);
    check_contains(fixed.output, {cure});

    std::string page = name + ".md";
    std::ranges::replace(page, '_', '-');
    if (!fs::exists(source_folder() / "docs/course")) continue;
    check_contains(read_file(source_folder() / "docs/course" / page),
                   {"./run exec course/programs/" + name + ".cpp", failure, cure});
  }
  check_contains(run_example("03_draw").output, {"Kept for backward: 20.9 KiB"});
  check_contains(run_example("03_draw", "fp32").output, {"Kept for backward: 41.5 KiB"});
}

TEST_CASE("an exercise that does not compile, crashes or hangs is reported, and stops no other", "[examples]") {
  SKIP_WITHOUT(source_folder() / "course/check");
  Workplace place;
  const fs::path course = place.folder / "course";
  fs::copy(source_folder() / "course", course, fs::copy_options::recursive);
  const auto answer = [&](const std::string& name, const std::string& more) {
    write_file(course / "exercises" / name, read_file(course / "solutions" / name) + more);
  };
  answer("01_rounding.h", "#include <unistd.h>\nconst int waits = pause();");
  answer("02_views.h", "int broken = ;");
  answer("05_scaler.h", "const int past_the_end = std::vector<int>(1)[1];");
  answer("11_fused.h", "");
  place.program = course / "check";

  const Finished finished = place.run("1 2 5 11");
  CHECK(finished.status == 1);
  check_contains(finished.output, {"01_rounding.h hangs", "02_views.h does not compile", "05_scaler.h crashes with SIG",
                                   "11_fused.h passes", "1 of 4 pass."});
  CHECK(place.run("11").status == 0);
  place.check_refused("12", 2, {"there is no lesson '12'"});
}

TEST_CASE("the GPT ends with the same bytes when it is killed, and takes one rank's steps on two", "[examples]") {
  SKIP_WITHOUT(fs::read_symlink("/proc/self/exe").parent_path() / "example_char_gpt");
  Workplace whole;
  Workplace broken;
  Workplace shared;
  whole.program = broken.program = shared.program = "example_char_gpt";
  const Finished unbroken = whole.run("");
  check_contains(read_file(whole.folder / "runs/gpt/report.html"), {"<b>Loss</b>", "finished", "blocks.*.attention"});
  for (const int steps : {30, 120}) {
    const pid_t child = broken.start("");
    broken.wait_for_metrics("runs/gpt", steps);
    kill(child, SIGKILL);
    broken.finish(child);
  }
  const Finished resumed = broken.run("");
  check_contains(resumed.errors, {"Resuming after step"});
  CHECK(resumed.output == unbroken.output);
  for (const char* file : {"runs/gpt/model.safetensors", "runs/gpt/state.safetensors"}) {
    CHECK((read_file(broken.folder / file) == read_file(whole.folder / file)));
  }

  SKIP_WITHOUT(launcher());
  shared.ranks = 2;
  CHECK(shared.run("").status == 0);
  // Each rank rounds its own half of a 16-bit weight gradient, so the runs drift apart later.
  const std::vector<Json> one = whole.metrics("runs/gpt");
  const std::vector<Json> two = shared.metrics("runs/gpt");
  REQUIRE(two.size() == one.size());
  for (int step = 0; step < 10; ++step) {
    for (const char* key : {"loss", "grad_norm"}) {
      check_close(two[step][key].get<double>() / one[step][key].get<double>(), 1, 0x1p-8);
    }
  }
}

}  // namespace test
