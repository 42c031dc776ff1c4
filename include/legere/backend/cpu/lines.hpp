// The vectors along which a product sums: the rows of a matrix, or its columns.
#pragma once

#include <algorithm>

#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/memory.hpp"
#include "legere/backend/cpu/shuffle.hpp"

namespace legere::cpu {

struct Lines {
  Tensor matrix{};
  bool are_columns = false;

  Index count() const { return are_columns ? matrix.columns : matrix.rows; }
  Index length() const { return are_columns ? matrix.rows : matrix.columns; }

  /// A stretch of every line.
  Lines part(Index first, Index size) const {
    return {are_columns ? matrix.row_range(first, size) : matrix.column_range(first, size), are_columns};
  }
};

/// Gives lines as rows of fp32. Rows may be bf16, as a table is that also serves as weights. Each thread
/// needs its own.
class LineReader {
 public:
  /// The padding keeps the copies' rows from sharing their places in the cache.
  explicit LineReader(const Lines& lines)
      : lines_(lines), copies_(are_ready(lines) ? 0 : at_once, round_up(lines.length(), 32) + 16) {}

  /// Calls `body(first line, a row for each of some lines)` on `count` lines from `first` on.
  template <class Body>
  void read(Index first, Index count, const Body& body) {
    if (are_ready(lines_)) return body(first, lines_.matrix.row_range(first, count));
    for (Index line = first; line < first + count; line += at_once) {
      const Index taken = std::min(at_once, first + count - line);
      const Tensor rows = copies_.view().row_range(0, taken).column_range(0, lines_.length());
      if (lines_.are_columns) {
        copy_columns(line, taken);
      } else {
        copy(lines_.matrix.row_range(line, taken), rows);
      }
      body(line, rows);
    }
  }

 private:
  static constexpr Index at_once = 32;  ///< Two cache lines of each row.

  static bool are_ready(const Lines& lines) { return !lines.are_columns && lines.matrix.type == DType::fp32; }

  void copy_columns(Index first, Index count) {
    constexpr Index step = lanes<float>;
    constexpr Index ahead = 32;
    const Tensor from = lines_.matrix.column_range(first, count);
    for (Index top = 0; top < from.rows; top += step) {
      if (top + ahead + step <= from.rows) prefetch(from.row_range(top + ahead, step));
      const Index rows = std::min(step, from.rows - top);
      transpose<float>(from.row_range(top, rows), copies_.view().column_range(top, rows));
    }
  }

  Lines lines_;
  Scratch<float> copies_;
};

}  // namespace legere::cpu
