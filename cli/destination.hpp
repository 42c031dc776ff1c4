// Where results are written: standard output or a pipe as they come, or a file that appears whole or not at
// all.
#pragma once

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "flags.hpp"

namespace legere::cli {

class Destination {
 public:
  /// Fails now, and not after the work, if the file cannot be written.
  Destination(std::filesystem::path path, const std::vector<std::string>& inputs) : path_(std::move(path)) {
    for (const std::string& input : inputs) {
      std::error_code absent;
      if (!is_stream() && std::filesystem::equivalent(path_, input == "-" ? "/dev/stdin" : input, absent))
        throw UsageError(path_.string() + ": --out would overwrite the input");
    }
    require(!std::filesystem::is_directory(path_), path_.string(), ": is a folder");
    if (ranks.index() > 0 || is_stream()) return;
    file_.emplace(std::filesystem::is_symlink(path_) ? std::filesystem::weakly_canonical(path_) : path_);
    remove_when_signalled(file_->temporary().c_str());
  }
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  ~Destination() { unfinished = nullptr; }

  /// A pipe or a device, /dev/stdout included, must be written to and not replaced.
  bool is_stream() const {
    return path_ == "-" || std::filesystem::is_other(path_) || path_.string().starts_with("/dev/std") ||
           path_.string().starts_with("/dev/fd/");
  }

  void append(const std::string& text) {
    if (ranks.index() > 0) return;
    if (file_) return file_->write(text);
    if (path_ != "-" && !stream_.is_open()) stream_.open(path_, std::ios::app);
    if (!((path_ == "-" ? std::cout : stream_) << text << std::flush))
      fail_with_errno(path_ == "-" ? "standard output" : path_, "cannot write");
  }

  /// Without this, a file stays as it was.
  void commit() {
    ranks.on_first([&] {
      if (file_) file_->commit();
    });
  }

  void write(const std::string& whole) {
    append(whole);
    commit();
  }

 private:
  /// A signal that is ignored, as under nohup, stays so.
  static void remove_when_signalled(const char* file) {
    unfinished = file;
    const auto remove_and_end = [](int signal) {
      if (const char* name = unfinished) unlink(name);
      std::signal(signal, SIG_DFL);
      std::raise(signal);
    };
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
      if (std::signal(signal, remove_and_end) == SIG_IGN) std::signal(signal, SIG_IGN);
    }
  }

  static inline std::atomic<const char*> unfinished = nullptr;

  std::filesystem::path path_;
  std::optional<AtomicFile> file_;
  std::ofstream stream_;
};

}  // namespace legere::cli
