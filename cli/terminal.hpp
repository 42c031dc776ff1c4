// Writing for a person: progress bars on standard error.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "cluster.hpp"
#include "legere/core/error.hpp"
#include "legere/core/progress.hpp"
#include "legere/report/markup.hpp"

namespace legere::cli {

using markup::decimals;
using markup::one_line;

inline std::string signed_points(double value) {
  return concat(std::showpos, std::fixed, std::setprecision(2), value);
}

inline std::string duration(double seconds) {
  const auto whole = static_cast<long>(std::lround(seconds));
  if (whole >= 3600) return concat(whole / 3600, " h ", whole % 3600 / 60, " min");
  return whole >= 60 ? concat(whole / 60, " min ", whole % 60, " s") : concat(whole, " s");
}

/// On a terminal, a bar that redraws itself. In a log, a line every half minute.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { erase(); }

  ProgressCallback callback() {
    return [this](const Progress& progress) { show(progress); };
  }

  /// A line that stays, above the bar.
  void say(const std::string& line) {
    if (ranks.index() > 0) return;
    erase();
    std::cerr << one_line(line) << '\n';
  }

  /// Until the next progress.
  void erase() {
    if (std::exchange(drawn_, false)) std::cerr << "\r\033[K" << std::flush;
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Start {
    Clock::time_point time;
    std::uint64_t done = 0;
  };

  static std::string count(const Progress& p) {
    const int shift = p.unit == Progress::Unit::bytes ? 20 : 0;
    return concat(p.done >> shift, p.total > 0 ? concat("/", p.total >> shift) : "", shift > 0 ? " MiB" : "");
  }

  void show(const Progress& p) {
    if (ranks.index() > 0) return;
    const Clock::time_point now = Clock::now();
    if (p.done == 0 || !starts_.contains(p.stage) || p.done < starts_[p.stage].done)
      starts_[p.stage] = {now, p.done};
    const Start& start = starts_[p.stage];
    const double elapsed = std::chrono::duration<double>(now - start.time).count();
    const bool finished = p.done == p.total;
    if (finished && terminal_) return erase();
    const auto pause =
        terminal_ ? std::chrono::milliseconds(100) : std::chrono::milliseconds(shown_ ? 30'000 : 3'000);
    if (!(finished && shown_) && now - last_shown_ < pause) return;
    last_shown_ = now;
    shown_ = !finished;

    std::string line = p.stage + " ";
    if (terminal_ && p.total > 0) {
      constexpr std::size_t width = 20;
      const std::size_t filled = std::min<std::size_t>(width, width * p.done / p.total);
      line += "[" + std::string(filled, '=') + std::string(width - filled, ' ') + "] ";
    }
    line += count(p);
    if (finished) {
      line += " in " + duration(elapsed);
    } else if (p.done > start.done && p.total > p.done) {
      line += ", " + duration(elapsed * (p.total - p.done) / (p.done - start.done)) + " left";
    }
    if (!p.detail.empty()) line += ", " + p.detail;
    terminal_ ? draw(line) : say(line);
  }

  void draw(const std::string& line) {
    // A line that wraps could not be redrawn.
    winsize size{};
    const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
    std::cerr << '\r' << one_line(line).substr(0, known ? size.ws_col - 1 : 79) << "\033[K" << std::flush;
    drawn_ = true;
  }

  bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool drawn_ = false;
  bool shown_ = false;
  Clock::time_point last_shown_ = Clock::now();
  std::map<std::string, Start> starts_;
};

}  // namespace legere::cli
