#include "halfstep/tests/apps/workplace.h"

namespace test {

TEST_CASE("the report has its plots, needs nothing else, and shows users' text as text", "[program]") {
  const Workplace place;
  fs::rename(place.folder / "photos/red", place.folder / "photos/<script>alert(1)&");
  place
      .run(
          "resnet18 train --data photos --valid photos --steps 3 --image-size 8 --freeze layer[34] --optimizer "
          "adahessian --precision fp16 --init-scale 1e7 --out images --json")
      .json();
  const std::string images = read_file(place.folder / "images/report.html");
  check_contains(images, {"<b>Loss</b>", "Validation accuracy", "Learning rate", "Loss scale", "skipped step</span>",
                          "Gradient magnitudes", "FP16's range", "Confusion matrix", "&#60;script&#62;alert(1)&#38;",
                          "blue\\x1b[2J", "layer1.*.conv1", "finished", "halfstep resnet18 train --data photos",
                          "--freeze &#39;layer[34]&#39;"});

  place.add_t5();
  write_file(place.folder / "odd.tsv", "<img src=x onerror=a>\t\x1b]0;title\x07</td>\n");
  const Finished training = place.run(
      "t5 train --weights t5 --data pairs.tsv --valid odd.tsv --steps 2 --optimizer adahessian --prefix '<b> ' --out "
      "texts");
  const std::string texts = read_file(place.folder / "texts/report.html");
  check_contains(texts, {"Hessian's trace", "Sample translations", "&#60;img src=x onerror=a&#62;",
                         "\\x1b]0;title\\x07&#60;/td&#62;", "--prefix &#39;&#60;b&#62; &#39;"});
  for (const std::string& text : {images, texts, training.errors + training.output}) {
    for (const char* part : {"<script", "\x1b", "http:", "https:", "refresh", "nan,", "inf,"}) {
      CHECK(text.find(part) == std::string::npos);
    }
  }
  CHECK(texts.find("<img") == std::string::npos);
}

TEST_CASE("--config gives flags, which the command line outranks", "[program]") {
  const Workplace place;
  place.add_t5();
  write_file(place.folder / "a.toml",
             "\xef\xbb\xbf# A recipe\r\nweights = \"t5\"\r\nmax_target_length = 8\r\nno-shuffle = true\r\nrecompute = "
             "false\r\nsteps = 50\r\n"
             "[resnet18.train]\r\nimage-size = 8\r\n[t5.train]\r\ndata = 'pairs.tsv'\r\nfreeze = [\"encoder\", "
             "\"shared\"]\r\nprefix = \"a, b: \"\r\n");
  CHECK(place.run("t5 train --config a.toml --steps 2 --out run --json").json()["steps"] == 2);
  CHECK(Json::parse(read_file(place.folder / "run/config.json"))["prefix"] == "a, b: ");
  check_contains(read_file(place.folder / "run/report.html"),
                 {"--weights t5", "--steps 2", "--no-shuffle --freeze encoder --freeze shared"});
  write_file(place.folder / "b.toml", "lable-smoothing = 0.1\n");
  place.check_refused("t5 train --config b.toml", 2, {"b.toml", "'label-smoothing'"});
  write_file(place.folder / "b.toml", "lr = 'fast'\n");
  place.check_refused("t5 train --config b.toml", 2, {"--lr", "fast"});
  const std::string help = place.run("t5 train --help").output;
  check_contains(help, {"Examples:", "--config"});
  CHECK(
      (help.find("[adamw]") != std::string::npos || help.find("=adamw") != std::string::npos));  // By CLI11's version.
}

}  // namespace test
