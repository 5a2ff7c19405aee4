#include "halfstep/tests/apps/workplace.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <iomanip>
#include <sstream>
#include <thread>

#include "halfstep/apps/data/text/pairs.h"
#include "halfstep/apps/data/text/tokenizer.h"

namespace test {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

}  // namespace

fs::path launcher() { return HALFSTEP_LAUNCHER; }

Json Finished::json() const {
  INFO(errors);
  REQUIRE(status == 0);
  return Json::parse(output);
}

Workplace::Workplace() {
  hs::manual_seed(0);
  for (int i = 0; i < 6; ++i) {
    write_file(folder / ("photos/red/" + std::to_string(i) + ".png"), png_bytes(tinted(10, 12, 200, 20 + i, 20)));
    write_file(folder / ("photos/blue\x1b[2J/" + std::to_string(i) + ".jpg"),
               jpeg_bytes(tinted(14, 10, 20, 20 + i, 200)));
  }
  write_file(folder / "pairs.tsv",
             "one\teins\ntwo cats\tzwei Katzen\nthree\tdrei\nfour big dogs\tvier große Hunde\nfive\tfünf\n"
             "six\tsechs\nseven, or eight\tsieben oder acht\nnine\tneun\nten\tzehn\nno\tnein\n");
}

void Workplace::add_t5(const std::function<void(hs::StateDict&)>& change) const {
  static const hs::data::Tokenizer tokenizer = [&] {
    const std::vector<hs::data::Pair> pairs = hs::data::read_pairs(folder / "pairs.tsv").pairs;
    std::vector<std::string_view> texts;
    for (const hs::data::Pair& pair : pairs) texts.insert(texts.end(), {pair.source, pair.target});
    return hs::data::Tokenizer::train(texts, 40);
  }();
  hs::manual_seed(0);
  hs::nn::T5 model(
      {.vocab_size = tokenizer.size(), .d_model = 8, .d_kv = 4, .d_ff = 16, .num_layers = 1, .num_heads = 2});
  model.save(folder / "t5");
  tokenizer.save(folder / "t5");
  hs::StateDict weights = model.state_dict();
  if (change) change(weights);
  hs::save(folder / "t5/model.safetensors", weights);
}

pid_t Workplace::start(const std::string& line, const std::string& input) const {
  const std::string file = fs::read_symlink("/proc/self/exe").parent_path() / program;
  std::vector<std::string> words = {file};
  if (ranks > 1) {
    const std::string count = line.find(" : ") == std::string::npos ? std::to_string(ranks) : "1";
    words = {launcher(), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout", "300", "-n", count,
             file};
  }
  std::istringstream stream(line);
  for (std::string word; stream >> std::quoted(word, '\'');) {
    words.push_back(word);
    if (word == ":") words.insert(words.end(), {"-n", "1", file});
  }
  std::vector<std::string> settings;
  for (const auto& [name, value] : variables) settings.push_back(name + '=' + value);
  for (char** setting = environ; *setting != nullptr; ++setting) {
    const std::string name(*setting, std::strcspn(*setting, "="));
    if (!name.starts_with("HF_") && !variables.contains(name)) settings.emplace_back(*setting);
  }
  write_file(folder / "stdin", input);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder.path().c_str());
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "stdin", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "stdout", O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
  if (errors_to) posix_spawn_file_actions_adddup2(&actions, *errors_to, STDERR_FILENO);
  rlimit own{};
  getrlimit(RLIMIT_FSIZE, &own);
  const rlimit inherited{std::min(largest_file, own.rlim_cur), own.rlim_max};
  setrlimit(RLIMIT_FSIZE, &inherited);
  // The tests may run under nohup, whose ignored SIGHUP the child would inherit.
  const auto on_hangup = std::signal(SIGHUP, SIG_DFL);
  pid_t child = 0;
  const int status =
      posix_spawn(&child, words[0].c_str(), &actions, nullptr, pointers_to(words).data(), pointers_to(settings).data());
  std::signal(SIGHUP, on_hangup);
  setrlimit(RLIMIT_FSIZE, &own);
  posix_spawn_file_actions_destroy(&actions);
  REQUIRE(status == 0);
  return child;
}

Finished Workplace::finish(pid_t child) const {
  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "stdout"), read_file(folder / "stderr")};
}

void Workplace::check_refused(const std::string& line, int status, const std::vector<std::string>& parts) const {
  INFO(line);
  const Finished finished = run(line);
  CHECK(finished.status == status);
  CHECK(finished.output.empty());
  check_contains(finished.errors, parts);
}

void Workplace::wait_for_metrics(const std::string& out, std::int64_t lines) const {
  using namespace std::chrono_literals;
  const auto logged = [&] {
    std::ifstream file(folder / out / "metrics.jsonl");
    return std::count(std::istreambuf_iterator<char>(file), {}, '\n');
  };
  for (const auto end = std::chrono::steady_clock::now() + 120s; logged() < lines; std::this_thread::sleep_for(1ms)) {
    if (std::chrono::steady_clock::now() > end) FAIL("the run logs nothing: " << read_file(folder / "stderr"));
  }
}

std::vector<Json> Workplace::metrics(const std::string& out) const {
  std::vector<Json> records;
  std::ifstream file(folder / out / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) records.push_back(Json::parse(line));
  return records;
}

}  // namespace test
