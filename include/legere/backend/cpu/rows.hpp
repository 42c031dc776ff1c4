// Moving and summing rows: look-ups, means of segments and sums of columns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/memory.hpp"
#include "legere/backend/cpu/simd.hpp"
#include "legere/backend/cpu/threads.hpp"
#include "legere/core/device.hpp"

namespace legere::cpu {

/// to += factor * from
template <class From, class To>
void add_row(const From* from, To* to, Index columns, RealOf<To> factor = 1) {
  for_lanes<To>(columns, [=](Lanes at) { at.put(to, at.of(to) + at.of(from) * Vector<To>(factor)); });
}

inline Index index_at(Tensor indices, Index position) { return indices.row<std::int32_t>(0)[position]; }

/// Row r of y = the sum that `add_terms(r, sum)` builds, rounded once.
template <class T, class AddTerms>
void sum_into_rows(int threads, Tensor y, const AddTerms& add_terms) {
  for_chunks(threads, y.rows, rows_per_task, [&](Index first, Index count) {
    std::vector<RealOf<T>> sum;
    for (Index row = first; row < first + count; ++row) {
      sum.assign(y.columns, 0);
      add_terms(row, sum.data());
      convert_row(sum.data(), y.row<T>(row), y.columns);
    }
  });
}

template <class T>
void gather(int threads, std::span<const Lookup> lookups, Tensor y) {
  using Narrowest = std::conditional_t<std::is_same_v<T, double>, double, Bfloat16>;
  const auto looked_up = [](const Lookup& lookup, Index row) {
    const Index index = index_at(lookup.indices, row);
    require(index >= 0 && index < lookup.table.rows, "gather: no row ", index, " in a table of ",
            lookup.table.rows);
    return index;
  };
  if (lookups.size() == 1 && lookups[0].table.type == y.type) {
    return for_rows(threads, y.rows, [&](Index row) {
      std::copy_n(lookups[0].table.row<T>(looked_up(lookups[0], row)), y.columns, y.row<T>(row));
    });
  }
  sum_into_rows<T>(threads, y, [&](Index row, RealOf<T>* sum) {
    for (const Lookup& lookup : lookups) {
      const Index index = looked_up(lookup, row);
      with_element_type<Narrowest>(lookup.table.type, [&]<class Entry>(Entry) {
        add_row(lookup.table.row<Entry>(index), sum, y.columns);
      });
    }
  });
}

/// Threads own columns, not rows, so repeated indices need no atomics and add in order.
inline constexpr Index columns_per_task = 128;

template <class T>
void scatter_add(int threads, Tensor rows, const Lookup& into) {
  with_element_type<T>(into.table.type, [&]<class Entry>(Entry) {
    for_chunks(threads, rows.columns, columns_per_task, [&](Index left, Index width) {
      for (Index row = 0; row < rows.rows; ++row) {
        add_row(rows.row<T>(row) + left, into.table.row<Entry>(index_at(into.indices, row)) + left, width);
      }
    });
  });
}

/// sums[0, c] += Σ_r x[r, c], on the calling thread.
template <class T>
void add_column_sums(Tensor x, Tensor sums) {
  require_shape("column sums", sums, 1, x.columns);
  for (Index row = 0; row < x.rows; ++row) add_row(x.row<T>(row), sums.row<RealOf<T>>(0), x.columns);
}

/// The same on several threads. `prepare(r)` may first change row r, which is then still in the cache.
template <class T, class Prepare>
void add_column_sums(int threads, Tensor x, Tensor sums, const Prepare& prepare) {
  constexpr Index chunk = 2 * rows_per_task;
  Scratch<RealOf<T>> partial(divide_up(x.rows, chunk), x.columns);
  for_chunks(threads, x.rows, chunk, [&](Index first, Index count) {
    zero(partial.view().row_range(first / chunk, 1));
    for (Index row = first; row < first + count; ++row) {
      prepare(row);
      add_row(x.row<T>(row), partial[first / chunk], x.columns);
    }
  });
  add_column_sums<RealOf<T>>(partial.view(), sums);
}

template <class T>
void mean_rows(int threads, Tensor x, const Segments& segments, Tensor y) {
  require_shape("mean of rows", y, segments.count(), x.columns);
  sum_into_rows<T>(threads, y, [&](Index segment, RealOf<T>* sum) {
    const Index begin = index_at(segments.offsets, segment);
    const Index end = index_at(segments.offsets, segment + 1);
    for (Index row = begin; row < end; ++row)
      add_row(x.row<T>(row), sum, x.columns, RealOf<T>{1} / (end - begin));
  });
}

template <class T>
void mean_rows_backward(int threads, Tensor d_y, const Segments& segments, Tensor d_x) {
  require_shape("mean of rows, backward", d_y, segments.count(), d_x.columns);
  zero(d_x);
  for_rows(threads, d_y.rows, [&](Index segment) {
    const Index begin = index_at(segments.offsets, segment);
    const Index end = index_at(segments.offsets, segment + 1);
    for (Index row = begin; row < end; ++row) {
      add_row(d_y.row<T>(segment), d_x.row<T>(row), d_x.columns, RealOf<T>{1} / (end - begin));
    }
  });
}

}  // namespace legere::cpu
