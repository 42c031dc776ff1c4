// The program, run as a user runs it.
#pragma once

#include <sys/wait.h>

#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

#include "legere/core/json.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {

struct Outcome {
  int code;
  std::string out;
  std::string error;

  std::vector<Json> lines() const {
    std::vector<Json> parsed;
    std::istringstream text(out);
    for (std::string line; std::getline(text, line);) parsed.push_back(Json::parse(line));
    return parsed;
  }
};

/// A shell in a folder of its own, in which `models` holds the tiny checkpoints and their data.
class Shell {
 public:
  Shell() { std::filesystem::create_directory_symlink(fixture("models"), folder_ / "models"); }

  /// `before` goes in front of the program, as a launcher or a limit does.
  Outcome operator()(const std::string& arguments, const std::string& before = "") const {
    const std::string command = concat("cd '", folder_.path().string(), "' && ", before,
                                       " '" LEGERE_PROGRAM "' </dev/null >.out 2>.error ", arguments);
    const int status =
        std::system(command.c_str());  // NOLINT(bugprone-command-processor): the test's own words.
    return {WEXITSTATUS(status), read_file(folder_ / ".out"), read_file(folder_ / ".error")};
  }

  std::filesystem::path operator/(const std::string& name) const { return folder_ / name; }

 private:
  TemporaryFolder folder_;
};

inline void check_refusal(const Outcome& outcome, int code, const std::string& cause) {
  CAPTURE(outcome.error);
  CHECK(outcome.code == code);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.error, ContainsSubstring(cause));
  CHECK(std::ranges::count(outcome.error, '\n') == 1);
}

}  // namespace legere::test
