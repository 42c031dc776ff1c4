// Where tests find their inputs and put their outputs.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "legere/core/error.hpp"

namespace legere::test {

/// A committed file under tests/fixtures.
inline std::filesystem::path fixture(const std::string& name) {
  return std::filesystem::path(LEGERE_FIXTURES) / name;
}

/// The folder of public data sets named by LEGERE_DATA, or an empty path. Tests that need it skip without it.
inline std::filesystem::path public_data() {
  const char* folder = std::getenv("LEGERE_DATA");
  return folder != nullptr ? folder : "";
}

inline std::string repeated(const std::string& text, std::size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

/// A new folder that is removed with all it holds.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = (std::filesystem::temp_directory_path() / "legere-test-XXXXXX").string();
    require(mkdtemp(name.data()) != nullptr, "cannot create ", name);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace legere::test
