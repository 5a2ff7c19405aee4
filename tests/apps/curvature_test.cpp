#include "halfstep/tests/apps/workplace.h"

namespace test {

TEST_CASE("t5 curvature agrees across precisions and batches, and writes a page", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string command =
      "t5 curvature --weights t5 --data pairs.tsv --top 2 --probes 2 --spectrum-steps 4 --json ";
  const Json exact = place.run(command + "--precision fp32").json();
  const Json parts = place.run(command + "--precision fp32 --batch 3").json();
  const Json half = place.run(command + "--precision fp16 --output pages/half.html").json();
  const double top = exact["eigenvalues"][0];
  CHECK(top > exact["eigenvalues"][1]);
  check_close(parts["eigenvalues"][0].get<double>(), top, 1e-3 * top);
  check_close(parts["trace"].get<double>(), exact["trace"], 1e-3 * top);
  check_close(half["eigenvalues"][0].get<double>(), top, 0.02 * top);
  check_close(exact["loss"].get<double>(),
              place.run("t5 eval --weights t5 --data pairs.tsv --precision fp32 --json").json()["loss"], 1e-5);
  check_contains(read_file(place.folder / "pages/half.html"), {"Spectrum", "<svg", "shared.weight"});

  write_file(place.folder / "mine.html", "mine");
  place.check_refused(command + "--output mine.html", 2, {"no page of curvature"});
  place.check_refused(command + "--output table.csv", 2, {".html"});
}

TEST_CASE("a run with AdaHessian reports its trace by layer, and resnet18 curvature opens it", "[program]") {
  const Workplace place;
  place
      .run(
          "resnet18 train --data photos --image-size 8 --optimizer adahessian --precision bf16 --steps 1 --out run "
          "--json")
      .json();
  check_contains(read_file(place.folder / "run/report.html"), {"Curvature by layer", "layer4.1.conv2.weight"});
  const Finished finished = place.run("resnet18 curvature --weights run --top 1 --probes 2 --spectrum-steps 2");
  CHECK(finished.status == 0);
  check_contains(finished.output, {"fc.weight", "Largest eigenvalues", "Trace"});
}

}  // namespace test
