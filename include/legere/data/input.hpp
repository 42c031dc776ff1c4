// The bytes of a file or of standard input, unzipped, as they arrive. zlib's own gzread waits for a full
// buffer, and so would hold back a line that a pipe has already delivered.
#pragma once

#include <poll.h>
#include <unistd.h>
#include <zlib.h>

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "legere/core/error.hpp"
#include "legere/core/file.hpp"

namespace legere::detail {

/// What messages call `file`.
inline std::string input_name(const std::filesystem::path& file) {
  return file == "-" ? "standard input" : file.string();
}

class Input {
 public:
  explicit Input(const std::filesystem::path& file)
      : name_(input_name(file)),
        file_(file == "-" ? fdopen(dup(STDIN_FILENO), "rb") : std::fopen(file.c_str(), "rb")) {
    if (!file_) fail_with_errno(name_, "cannot open");
    zipped_ = fetch() && unread_.starts_with(gzip_mark.substr(0, unread_.size()));
    require(!zipped_ || inflateInit2(&stream_, 16 + MAX_WBITS) == Z_OK, name_, ": cannot start to unzip");
  }
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input() { inflateEnd(&stream_); }

  const std::string& name() const { return name_; }

  /// Adds at most a block, and waits only if nothing has arrived. False at the end.
  bool append_to(std::string& bytes) {
    if (unread_.empty() && !fetch()) {
      require(stream_.total_in == 0, name_, damaged);
      return false;
    }
    if (zipped_) {
      unzip_to(bytes);
    } else {
      bytes += std::exchange(unread_, {});
    }
    return true;
  }

  /// Whether `append_to` would wait for the writer of a pipe.
  bool is_waiting() const {
    pollfd request{fileno(file_.get()), POLLIN, 0};
    return unread_.empty() && poll(&request, 1, 0) == 0;
  }

 private:
  static constexpr std::size_t block_size = 1 << 16;
  static constexpr std::string_view gzip_mark = "\x1F\x8B";
  static constexpr std::string_view damaged = ": the gzip data is damaged or cut short";

  bool fetch() {
    while (!ended_) {
      const ssize_t size = read(fileno(file_.get()), block_.data(), block_.size());
      if (size < 0 && errno == EINTR) continue;
      if (size < 0) fail_with_errno(name_, "cannot read");
      unread_ = std::string_view(block_).substr(0, size);
      ended_ = size == 0;
      break;
    }
    return !ended_;
  }

  /// A file may hold several members, and zeros after them. `total_in` is 0 between members.
  void unzip_to(std::string& bytes) {
    while (stream_.total_in == 0 && unread_.starts_with('\0')) unread_.remove_prefix(1);
    if (unread_.empty()) return;
    bytes.resize(bytes.size() + block_size);
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(unread_.data()));
    stream_.avail_in = unread_.size();
    stream_.next_out = reinterpret_cast<Bytef*>(bytes.data() + bytes.size() - block_size);
    stream_.avail_out = block_size;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    require(status == Z_OK || status == Z_STREAM_END, name_, damaged);
    bytes.resize(bytes.size() - stream_.avail_out);
    unread_.remove_prefix(unread_.size() - stream_.avail_in);
    if (status == Z_STREAM_END) inflateReset(&stream_);
  }

  std::string name_;
  FileHandle file_;
  std::string block_ = std::string(block_size, '\0');
  std::string_view unread_;  ///< Of `block_`.
  bool ended_ = false;
  bool zipped_ = false;
  z_stream stream_{};
};

}  // namespace legere::detail
