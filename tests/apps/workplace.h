// Runs the halfstep program as a user would.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <map>
#include <nlohmann/json.hpp>

#include "halfstep/core/io/file.h"
#include "halfstep/tests/apps/fixtures.h"

namespace test {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using hs::detail::read_file;

/// mpirun. It does not exist if the build has no MPI.
fs::path launcher();

struct Finished {
  /// It must have succeeded.
  Json json() const;

  /// -1 if a signal ended it.
  int status;
  std::string output;
  std::string errors;
};

/// A folder to work in. It has `photos`, 12 tiny ones in two classes, and `pairs.tsv`, with 10 pairs. The program finds
/// no model cache but the folder's own, and is offline.
struct Workplace {
  Workplace();

  /// Writes the folder `t5`: a T5 of a few thousand random weights, with a vocabulary for `pairs.tsv`.
  void add_t5(const std::function<void(hs::StateDict&)>& change = {}) const;

  /// The arguments are split at spaces, but for those within single quotes. No shell sees them.
  pid_t start(const std::string& line, const std::string& input = "") const;
  Finished finish(pid_t child) const;
  Finished run(const std::string& line, const std::string& input = "") const { return finish(start(line, input)); }
  void check_refused(const std::string& line, int status, const std::vector<std::string>& parts) const;

  /// Until the run in `out` has logged this many lines.
  void wait_for_metrics(const std::string& out, std::int64_t lines) const;
  std::vector<Json> metrics(const std::string& out) const;

  TemporaryFolder folder;
  /// Beside the tests.
  std::string program = "halfstep";
  /// With several, the launcher starts it. A line may then give each its own arguments, with " : " between them.
  int ranks = 1;
  std::map<std::string, std::string> variables = {{"HF_HOME", folder / "hf"}, {"HF_HUB_OFFLINE", "1"}};
  /// A descriptor for its standard error, in place of a file.
  std::optional<int> errors_to;
  /// Of a file that the program writes, in bytes.
  rlim_t largest_file = RLIM_INFINITY;
};

}  // namespace test
