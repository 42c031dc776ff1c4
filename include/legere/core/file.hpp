// Reading whole files, and writing files that appear whole or not at all.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "legere/core/error.hpp"

namespace legere {

/// Throws "<path>: <action>: <what errno says>".
[[noreturn]] inline void fail_with_errno(const std::filesystem::path& path, std::string_view action) {
  const int code = errno;
  fail(path.string(), ": ", action, ": ", std::generic_category().message(code));
}

namespace detail {
struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using FileHandle = std::unique_ptr<std::FILE, CloseFile>;
}  // namespace detail

/// Refuses a file of more than `limit` bytes.
inline std::string read_file(const std::filesystem::path& path, std::size_t limit = std::size_t{1} << 30) {
  const detail::FileHandle file(std::fopen(path.c_str(), "rb"));
  if (!file) fail_with_errno(path, "cannot open");
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (std::feof(file.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get()) != 0) fail_with_errno(path, "cannot read");
    require(bytes.size() <= limit, path.string(), ": larger than the limit of ", limit >> 20, " MiB");
  }
  return bytes;
}

/// For a file in a folder that someone else made, where a named pipe would never end.
inline std::string read_regular_file(const std::filesystem::path& path, std::size_t limit) {
  std::error_code absent;
  require(!std::filesystem::is_other(path, absent), path.string(), ": not a regular file");
  return read_file(path, limit);
}

/// An unused hidden name beside `path`, on the same file system, so that a rename is atomic.
inline std::filesystem::path temporary_sibling(const std::filesystem::path& path) {
  return path.parent_path() / concat(".", path.filename().string(), ".", std::random_device()(), ".partial");
}

/// Makes the names in a folder last through a loss of power. Some file systems cannot, which is no reason to
/// fail.
inline void sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

/// Writes under a temporary name. `commit` syncs and renames; without it the destination is untouched.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path)
      : path_(std::move(path)),
        temporary_(temporary_sibling(path_)),
        file_(std::fopen(temporary_.c_str(), "wbx")) {
    if (!file_) fail_with_errno(path_, "cannot write");
  }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() { std::remove(temporary_.c_str()); }

  const std::filesystem::path& temporary() const { return temporary_; }

  void write(std::string_view bytes) {
    if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) {
      fail_with_errno(path_, "cannot write");
    }
  }

  void commit() {
    if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0 ||
        std::rename(temporary_.c_str(), path_.c_str()) != 0) {
      fail_with_errno(path_, "cannot write");
    }
    sync_folder(path_.parent_path());
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  detail::FileHandle file_;
};

inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace legere
