// An empty or relative entry in a search path makes the loader look in the working folder, where a download or a data
// set may have left anything.
#include <sstream>

#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

/// The folders in the lines " search path=A:B\t(RPATH from file F)" that LD_DEBUG=libs prints.
std::vector<std::string> folders_searched(const std::string& log) {
  constexpr std::string_view key = " search path=";
  std::vector<std::string> folders;
  for (std::size_t at = log.find(key); at != std::string::npos; at = log.find(key, at)) {
    at += key.size();
    std::istringstream path(log.substr(at, log.find('\t', at) - at) + ':');
    for (std::string folder; std::getline(path, folder, ':');) folders.push_back(folder);
  }
  return folders;
}

}  // namespace

TEST_CASE("the program loads no library from the working folder", "[program][loader]") {
  Workplace place;
  place.variables["LD_DEBUG"] = "libs";
  for (const char* name : {"libz.so.1", "libfmt.so.12", "libgomp.so.1", "libstdc++.so.6", "libcuda.so.1"}) {
    write_file(place.folder / name, "not a library");
  }
  const Finished finished = place.run("info");
  CHECK(finished.status == 0);

  std::vector<std::string> folders = folders_searched(finished.errors);
  REQUIRE(!folders.empty());
  std::erase_if(folders, [](const fs::path& folder) { return folder.is_absolute(); });
  CHECK(folders.empty());
}

}  // namespace test
