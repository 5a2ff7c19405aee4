#include "halfstep/tests/apps/workplace.h"

namespace test {

TEST_CASE("D11: a config file is TOML, whose narrowest section wins", "[program]") {
  const Workplace place;
  place.add_t5();
  write_file(
      place.folder / "a.toml",
      "\xef\xbb\xbflr = 0.5\r\nimage_size = 8\r\nsteps = 1_0\r\nwarmup = 0\r\nno-decay = [\r\n  '*norm*',  # Of "
      "T5.\r\n  \"*bn*\",\r\n]\r\n"
      "[t5.train]\nlr = 2.5e-1\nprefix = '[a, b] # c'\n[t5]\nlr = 0.75\nmax-target-length = 4\n[resnet18]\nlr = 1\n");
  const std::string command = "t5 train --weights t5 --data pairs.tsv --json --config a.toml";
  CHECK(place.run(command + " --out run").json()["steps"] == 10);
  CHECK(place.metrics("run")[0]["lr"] == 0.25);
  CHECK(Json::parse(read_file(place.folder / "run/config.json"))["prefix"] == "[a, b] # c");
  CHECK(place.run(command + " --epochs 1").json()["steps"] == 2);
  CHECK(place.run("t5 eval --weights t5 --data pairs.tsv --config a.toml").status == 0);
  for (const auto& [text, cause] :
       std::map<std::string, std::string>{{"\noptimizer = sgd", "a.toml:2: it is not valid TOML"},
                                          {"epoch = 1", "'epochs'"},
                                          {"[t5.train]\nimage-size = 1", "no flag of this command"},
                                          {"[t6]\nlr = 1", "[t6] is no command"},
                                          {"lr = -1", "--lr"}}) {
    write_file(place.folder / "a.toml", text);
    place.check_refused(command, 2, {cause});
  }
}

TEST_CASE("D12: words and numbers mean what they say, and an unknown flag gets a guess", "[program]") {
  const Workplace place;
  place.add_t5();
  CHECK(place.run("t5 generate --weights t5 --max-target-length 2 --json '[a, b, c]' {} %% ++ train").json().size() ==
        5);
  CHECK(place.run("t5 generate --weights t5 --max-target-length 2 --json {}").json().size() == 1);
  CHECK(place.run("t5 train --weights t5 --data pairs.tsv --max-target-length 2 --steps 010 --json").json()["steps"] ==
        10);
  place.check_refused("t5 train --epoch 3", 2, {"Did you mean '--epochs'"});
  place.check_refused("resnet18 eval --wieghts=run", 2, {"Did you mean '--weights'"});
  place.check_refused("t5 genrate a", 2, {"Did you mean 'generate'"});
}

TEST_CASE("a T5 run tells its columns, and eval finds its data and its template", "[program]") {
  const Workplace place;
  place.add_t5();
  write_file(place.folder / "qa.csv", "id,question,context,answer\n1,one,two,eins\n2,six,ten,ЖЖЖ\n3,no,five,nein\n");
  place.check_refused("t5 train --weights t5 --data qa.csv", 1, {"(id, question, context, answer)", "--source"});
  const Finished training = place.run(
      "t5 train --weights t5 --data qa.csv --source '{question} / {context}' --steps 1 --keep-vocabulary "
      "--max-target-length 8 --out run "
      "--json");
  const Json split = training.json()["data"]["splits"]["training"];
  CHECK(split["source_columns"] == Json{"question", "context"});
  check_contains(training.errors, {"source: " + split["example"]["source"].get<std::string>(), "not used: 'id'",
                                   "no better than chance"});
  check_contains(read_file(place.folder / "run/report.html"), {"not used: &#39;id&#39;", "no better than chance"});
  CHECK(place.run("t5 eval --weights run --json").json()["loss"] == training.json()["loss"]);
  const Finished scored = place.run("t5 eval --weights run/best --data qa.csv --json");
  CHECK(scored.json()["data"]["splits"]["scored"]["example"]["source"] == "one / two");
  check_contains(scored.errors, {"cannot write: 1"});
  CHECK(place.run("t5 eval --weights run --data pairs.tsv --json").json()["examples"] == 10);
}

}  // namespace test
