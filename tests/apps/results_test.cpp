// Tables of predictions, scores by class, and runs side by side.
#include <sstream>

#include "halfstep/apps/data/data.h"
#include "halfstep/apps/train/train.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

std::vector<Json> records_in(const fs::path& file) {
  std::vector<Json> records;
  std::istringstream lines(read_file(file));
  for (std::string line; std::getline(lines, line);) records.push_back(Json::parse(line));
  return records;
}

}  // namespace

TEST_CASE("predict and eval write a row for each image, beside its table's own columns", "[program]") {
  const Workplace place;
  place.run("resnet18 train --data photos --steps 1 --precision fp32 --image-size 8 --freeze layer* --out run --json")
      .json();
  write_file(place.folder / "photos/red/cut.jpg", "\xff\xd8");
  CHECK(place.run("resnet18 predict --weights run photos --output new/all.jsonl").status == 0);
  const std::vector<Json> rows = records_in(place.folder / "new/all.jsonl");
  REQUIRE(rows.size() == 13);
  CHECK((rows[12]["file"] == "photos/red/cut.jpg" && rows[12]["prediction"].is_null()));
  check_contains(rows[12]["error"], {"cut.jpg"});
  const Json top = place.run("resnet18 predict --weights run --json photos/red/5.png").json()[0]["top"][0];
  CHECK((rows[11]["prediction"] == top["label"] && rows[11]["error"].is_null()));
  check_close(rows[11]["probability"], top["probability"], 1e-3);

  write_file(place.folder / "photos/t.csv", "image,label,prediction\nred/0.png,red,=1+1\nred/1.png,red,-2.5\n");
  const Json score = place.run("resnet18 eval --weights run --data photos/t.csv --output out.csv --json").json();
  check_contains(read_file(place.folder / "out.csv"),
                 {"image,label,prediction,truth,prediction_2,probability,correct,error\nred/0.png,red,'=1+1,red,",
                  "red/1.png,red,-2.5,red,"});
  CHECK(score["classes"].back()["recall"] == score["accuracy"]);
  CHECK(score["confusion"].back().back() == 2 * score["accuracy"].get<double>());
  place.check_refused("resnet18 eval --weights run --data photos/t.csv --output photos/t.csv", 2, {"overwrite"});
  place.check_refused("resnet18 predict --weights run photos --output a.xlsx", 2, {".csv", "a.xlsx"});
}

TEST_CASE("generate and eval write each answer beside its row, and a seed repeats a sample", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string flags = " --weights t5 --max-target-length 8 --precision fp32 --json ";
  const Json answers = place.run("t5 generate one 'two cats'" + flags).json();
  write_file(place.folder / "a.jsonl", R"({"id": 7, "more": {"a": [1]}, "source": "one"}
{"id": 8, "source": ""}
{"id": 9, "source": "two cats"})");
  place.run("t5 generate --data a.jsonl --output b.jsonl" + flags).json();
  const std::vector<Json> rows = records_in(place.folder / "b.jsonl");
  REQUIRE(rows.size() == 3);
  CHECK((rows[0]["id"] == 7 && rows[0]["more"]["a"] == Json{1} && rows[0]["prediction"] == answers[0]));
  CHECK((rows[1]["prediction"].get<std::string>().empty() && rows[2]["prediction"] == answers[1]));

  write_file(place.folder / "a.csv", "note,source,target\nx,,none\n\" @sum(1), \"\"a\"\"\",one,eins\n");
  place.run("t5 eval --data a.csv --output b.csv" + flags).json();
  check_contains(read_file(place.folder / "b.csv"),
                 {"note,source,target,prediction,correct\n\"' @sum(1), \"\"a\"\"\",one,eins,", ",false\n"});

  const auto sample = [&](const std::string& seed) {
    return place.run("t5 generate one --temperature 5 --seed " + seed + flags).json();
  };
  CHECK(sample("1") == sample("1"));
  CHECK(sample("1") != sample("2"));
  place.check_refused("t5 generate one --top-p 0.9 --beams 2" + flags, 2, {"one beam"});
}

TEST_CASE("a class's precision, recall and F1 come from the confusion") {
  const auto scores = hs::train::class_scores(
      {.classes = {"a", "b", "c", "d"}, .confusion = {{0, 0, 3}, {0, 2, 1}, {2, 0, 2}, {3, 3, 1}}});
  REQUIRE(scores.size() == 3);
  check_close(hs::tensor(Values{scores[0].precision, scores[0].recall, scores[0].f1}, {3}), {0.6, 0.75, 2.0 / 3});
  CHECK((scores[1].index == 2 && scores[1].examples == 2 && scores[1].f1 == 0 && scores[2].f1 == 1));
}

TEST_CASE("ROUGE has rouge-score's values") {
  const hs::data::Rouge rouge = hs::data::rouge({"The cat sat on the mat, the end.", "Größe 12", ""},
                                                {"On the mat sat a cat", "gr e 12 13", "a"});
  check_close(hs::tensor(Values{rouge.one, rouge.two, rouge.longest}, {3}), {0.5238095, 0.3777778, 0.4285714});
}

TEST_CASE("compare gives each run's figures, and a page that shows their names as text", "[program]") {
  const Workplace place;
  place.add_t5();
  const std::string command = "t5 train --weights t5 --data pairs.tsv --max-target-length 4 --steps 3 --json ";
  const Json first = place.run(command + "--precision bf16 --out <b>").json();
  place.run(command + "--precision fp32 --optimizer adahessian --out second").json();
  const Json runs = place.run("compare <b> second --json").json();
  CHECK((runs[0]["precision"] == "bf16" && runs[0]["loss"] == first["loss"] && runs[0]["peak_mib"] > 1));
  CHECK((runs[1]["optimizer"] == "AdaHessian" && runs[1]["steps"] == 3 && runs[1]["seconds"] > 0));
  check_contains(read_file(place.folder / "compare.html"), {"By step", "By time", "&#60;b&#62;", "Training loss"});
  const std::string report = read_file(place.folder / "<b>/report.html");
  CHECK((report.find("Loss scale") == std::string::npos && report.find("FP16's range") == std::string::npos));
  place.check_refused("compare second --output second/report.html", 2, {"no comparison"});
  place.check_refused("compare photos", 1, {"photos", "not a run's folder"});
}

}  // namespace test
