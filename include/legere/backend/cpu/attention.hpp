// Ragged attention, and its forward pass. A task is one head of one sequence, and works through its queries
// in blocks, so the score matrix never leaves the core's cache and is never stored.
//
// Scores are held transposed, [keys, queries]. A vector then spans queries: the softmax needs no sums across
// lanes, and any number of keys needs no mask. With Q scaled by 1 / sqrt(head size) and M the dropout
// factors:
//
//     Pᵀ = softmax(K Qᵀ)           Y = (Pᵀ ∘ M)ᵀ V
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "legere/backend/cpu/dropout.hpp"
#include "legere/backend/cpu/libraries.hpp"
#include "legere/backend/cpu/plain_factor.hpp"
#include "legere/backend/cpu/rows.hpp"
#include "legere/backend/cpu/shuffle.hpp"
#include "legere/core/device.hpp"

namespace legere::cpu {

/// One thread's working memory, and the steps that both passes share. Factor is PlainFactor or PairFactor.
template <class T, class Factor>
class AttentionWorker {
 protected:
  using Real = RealOf<T>;
  using V = Vector<T>;
  static constexpr Index block = 64;
  using PerQuery = std::array<Real, block>;
  // The steps of integers. Softmax weights span a far wider range than the states that they mix.
  static constexpr int compared_steps = 4095;
  static constexpr int weight_steps = 16383;
  static constexpr int mixed_steps = 1023;

  explicit AttentionWorker(const AttentionArguments& arguments)
      : a_(arguments),
        size_(a_.q.columns / a_.heads),
        padded_size_(round_up(size_, panel_width<Real>)),
        scale_(1 / std::sqrt(static_cast<Real>(size_))),
        keys_(a_.keys.longest, padded_size_),
        values_(a_.keys.longest, padded_size_),
        scores_(a_.keys.longest, block),
        transposed_(size_, block),
        padded_(block, padded_size_),
        compared_keys_(a_.keys.longest, padded_size_),
        mixed_(a_.keys.longest, padded_size_),
        weights_(a_.keys.longest, block),
        of_queries_(block, padded_size_) {
    if (size_ < padded_size_) {
      for (auto* matrix : {&keys_, &values_, &padded_}) zero(matrix->view());
    }
    factors_.fill(1);
  }

  void load_keys_and_values(Index task) {
    const Index sequence = task / a_.heads;
    head_ = task % a_.heads;
    first_key_ = index_at(a_.keys.offsets, sequence);
    key_count_ = index_at(a_.keys.offsets, sequence + 1) - first_key_;
    widen(own_keys(a_.k), filled(keys_));
    widen(own_keys(a_.v), filled(values_));
    compared_keys_.along_rows(padded(keys_), {compared_steps});
  }

  /// Calls `visit()` for each block of a task's queries, with its scores ready.
  template <class Visit>
  void for_blocks(Index task, const Visit& visit) {
    const Index sequence = task / a_.heads;
    const Index end = index_at(a_.queries.offsets, sequence + 1);
    for (first_query_ = index_at(a_.queries.offsets, sequence); first_query_ < end; first_query_ += block) {
      query_count_ = std::min(block, end - first_query_);
      width_ = round_up(query_count_, panel_width<Real>);
      if (a_.dropout.enabled()) {
        const auto* identities = a_.dropout.identities.template row<std::uint32_t>(0) + first_query_;
        for (Index i = 0; i < query_count_; ++i) {
          query_keys_[i] = a_.dropout.row_key(identities[i], static_cast<std::uint32_t>(head_));
        }
      }
      prefetch(own_queries(a_.q));
      key_products(compared_keys_, a_.q, scale_, scores_);
      visit();
    }
  }

  /// A head's rows are short and far apart: too short for a call to memcpy, and too far to arrive unasked.
  static void widen(Tensor from, Tensor to) {
    constexpr Index ahead = 8;
    for (Index row = 0; row < from.rows; ++row) {
      if (row + ahead < from.rows) prefetch(from.row_range(row + ahead, 1));
      for_lanes<T>(from.columns,
                   [in = from.row<T>(row), out = to.row<Real>(row)](Lanes at) { at.put(out, at.of(in)); });
    }
  }

  Tensor own_keys(Tensor t) const {
    return t.row_range(first_key_, key_count_).column_range(head_ * size_, size_);
  }
  Tensor own_queries(Tensor t) const {
    return t.row_range(first_query_, query_count_).column_range(head_ * size_, size_);
  }
  /// The part in use of a [keys, padded head size] matrix, with and without its padding.
  Tensor padded(Scratch<Real>& matrix) const { return matrix.view().row_range(0, key_count_); }
  Tensor filled(Scratch<Real>& matrix) const { return padded(matrix).column_range(0, size_); }
  /// The part in use of a [keys, block] matrix.
  Tensor used(Scratch<Real>& matrix) const {
    return matrix.view().row_range(0, key_count_).column_range(0, width_);
  }

  /// out [keys, queries] = per_key (factor * per_query)ᵀ
  void key_products(const Factor& per_key, Tensor per_query, Real factor, Scratch<Real>& out) {
    const Tensor to = transposed_.view().column_range(0, width_);
    if (query_count_ < width_) zero(to);
    transpose<T>(own_queries(per_query), to, factor);
    of_queries_.down_columns(to, padded_size_, {compared_steps});
    per_key.multiply(of_queries_, used(out), false);
  }

  /// Chooses what `sum_over_keys` mixes.
  void mix(Scratch<Real>& per_key) { mixed_.down_columns(padded(per_key), key_count_, {mixed_steps}); }

  /// per_query = factors ∘ (weightsᵀ mixed), where weights is [keys, queries]. `bound` is theirs, or 0.
  void sum_over_keys(Scratch<Real>& weights, double bound, const PerQuery& factors, Tensor per_query) {
    const Tensor to = own_queries(per_query);
    weights_.down_columns(used(weights), key_count_, {weight_steps, bound});
    weights_.multiply(mixed_, padded_.view().row_range(0, query_count_), false);
    for (Index query = 0; query < to.rows; ++query) {
      for_lanes<T>(size_, [from = padded_[query], out = to.row<T>(query),
                           factor = V(factors[query])](Lanes at) { at.put(out, at.of(from) * factor); });
    }
  }

  /// The dropout factors of one key, for each query of the block.
  const Real* factors_of(Index key) {
    if (a_.dropout.enabled()) {
      dropout_factors(a_.dropout, a_.dropout.column_key(static_cast<std::uint32_t>(key)), query_keys_.data(),
                      width_, factors_.data());
    }
    return factors_.data();
  }

  Real* own_log_sums() const { return a_.log_sums.template row<Real>(head_) + first_query_; }

  AttentionArguments a_;
  Index size_;
  Index padded_size_;
  Real scale_;
  Scratch<Real> keys_, values_, scores_, transposed_, padded_;
  Factor compared_keys_, mixed_, weights_, of_queries_;
  Index head_ = 0, first_key_ = 0, key_count_ = 0, first_query_ = 0, query_count_ = 0, width_ = 0;

 private:
  alignas(64) std::array<std::uint32_t, block> query_keys_{};
  alignas(64) PerQuery factors_{};
};

template <class T, class Factor>
class AttentionForward : AttentionWorker<T, Factor> {
 public:
  explicit AttentionForward(const AttentionArguments& arguments) : Worker(arguments) {}

  void operator()(Index task) {
    this->load_keys_and_values(task);
    this->mix(this->values_);
    this->for_blocks(task, [this] { attend(); });
  }

 private:
  using Real = RealOf<T>;
  using Worker = AttentionWorker<T, Factor>;
  using PerQuery = typename Worker::PerQuery;
  using Worker::block;

  /// A panel of queries at a time, so that its maxima and sums stay in registers.
  [[gnu::flatten]] void exponentiate(PerQuery& maxima, PerQuery& sums) {
    using V = Vector<T>;
    const Tensor scores = this->used(this->scores_);
    for (Index left = 0; left < scores.columns; left += panel_width<Real>) {
      const Index right = left + lanes<T>;
      Real* const end = scores.row<Real>(scores.rows);
      V left_max(-std::numeric_limits<Real>::infinity());
      V right_max = left_max;
      for (const Real* row = scores.row<Real>(0); row < end; row += block) {
        left_max = xsimd::max(left_max, load_vector(row + left));
        right_max = xsimd::max(right_max, load_vector(row + right));
      }
      V left_sum(0);
      V right_sum(0);
      for (Real* row = scores.row<Real>(0); row < end; row += block) {
        const V left_weight = Factor::Functions::exp(load_vector(row + left) - left_max);
        const V right_weight = Factor::Functions::exp(load_vector(row + right) - right_max);
        left_sum += left_weight;
        right_sum += right_weight;
        store_vector(row + left, left_weight);
        store_vector(row + right, right_weight);
      }
      store_vector(&maxima[left], left_max);
      store_vector(&maxima[right], right_max);
      store_vector(&sums[left], left_sum);
      store_vector(&sums[right], right_sum);
    }
    if (!this->a_.dropout.enabled()) return;
    for (Index key = 0; key < scores.rows; ++key) {
      Real* row = scores.row<Real>(key);
      const Real* factors = this->factors_of(key);
      for (Index i = 0; i < scores.columns; i += lanes<T>)
        store_vector(row + i, load_vector(row + i) * load_vector(factors + i));
    }
  }

  void attend() {
    alignas(64) PerQuery maxima{};
    alignas(64) PerQuery sums{};
    exponentiate(maxima, sums);
    for (Index i = 0; i < this->query_count_; ++i) {
      if (this->a_.log_sums) this->own_log_sums()[i] = maxima[i] + std::log(sums[i]);
      sums[i] = 1 / sums[i];  // Dividing the few outputs is cheaper than dividing the many weights.
    }
    this->sum_over_keys(this->scores_, this->a_.dropout.scale, sums, this->a_.y);
  }
};

inline Index attention_tasks(const AttentionArguments& a) {
  require(a.heads > 0 && a.q.columns % a.heads == 0 && a.queries.count() == a.keys.count(),
          "attention: ", a.heads, " heads of ", a.q.columns, " columns, over ", a.queries.count(), " and ",
          a.keys.count(), " sequences");
  require_shape("attention", a.v, a.k.rows, a.q.columns);
  require_shape("attention", a.y, a.q.rows, a.k.columns);
  return a.queries.count() * a.heads;
}

}  // namespace legere::cpu
