// The backward pass of attention, which computes the scores again. In the terms of attention.hpp:
//
//     dV = (Pᵀ ∘ M) dY             dSᵀ = Pᵀ ∘ ((V dYᵀ) ∘ M - δ),  δ = the row sums of dY ∘ Y
//     dK = dSᵀ Q                   dQ = dS K / sqrt(head size)
#pragma once

#include <limits>

#include "legere/backend/cpu/attention.hpp"

namespace legere::cpu {

template <class T, class Factor>
class AttentionBackward : AttentionWorker<T, Factor> {
 public:
  AttentionBackward(const AttentionArguments& arguments, const AttentionGradients& gradients)
      : Worker(arguments),
        d_(gradients),
        d_scores_(arguments.keys.longest, block),
        d_keys_(arguments.keys.longest, this->padded_size_),
        d_values_(arguments.keys.longest, this->padded_size_),
        compared_values_(arguments.keys.longest, this->padded_size_) {}

  void operator()(Index task) {
    zero(d_keys_.view());
    zero(d_values_.view());
    this->load_keys_and_values(task);
    compared_values_.along_rows(this->padded(this->values_), {Worker::compared_steps});
    this->mix(this->keys_);
    this->for_blocks(task, [this] { differentiate(); });
    copy(this->filled(d_keys_), this->own_keys(d_.k));
    copy(this->filled(d_values_), this->own_keys(d_.v));
  }

 private:
  using Real = RealOf<T>;
  using Worker = AttentionWorker<T, Factor>;
  using PerQuery = typename Worker::PerQuery;
  using Worker::block;

  /// Turns the scores into Pᵀ ∘ M, and V dYᵀ into dSᵀ / sqrt(head size).
  [[gnu::flatten]] void softmax_backward() {
    alignas(64) PerQuery log_sums;
    log_sums.fill(std::numeric_limits<Real>::infinity());  // Padding gets no weight, so it sets no scale.
    alignas(64) PerQuery deltas{};
    const Tensor y = this->own_queries(this->a_.y);
    const Tensor d_y = this->own_queries(d_.y);
    for (Index query = 0; query < y.rows; ++query) {
      deltas[query] = sum_along<T>(
          y.columns, [&](Lanes at) { return at.of(y.row<T>(query)) * at.of(d_y.row<T>(query)); });
      log_sums[query] = this->own_log_sums()[query];
    }
    const Tensor scores = this->used(this->scores_);
    const Vector<T> scale(this->scale_);
    for (Index key = 0; key < scores.rows; ++key) {
      Real* row = scores.row<Real>(key);
      Real* d_row = d_scores_[key];
      const Real* factors = this->factors_of(key);
      for (Index i = 0; i < scores.columns; i += lanes<T>) {
        const Vector<T> weight = Factor::Functions::exp(load_vector(row + i) - load_vector(&log_sums[i]));
        store_vector(row + i, weight * load_vector(factors + i));
        store_vector(
            d_row + i,
            weight * (load_vector(d_row + i) * load_vector(factors + i) - load_vector(&deltas[i])) * scale);
      }
    }
  }

  /// per_key += weights per_query, where weights is [keys, queries].
  void sum_over_queries(Scratch<Real>& weights, Tensor per_query, Scratch<Real>& per_key) {
    const Tensor rows = this->padded_.view().row_range(0, this->query_count_);
    this->widen(this->own_queries(per_query), rows.column_range(0, this->size_));
    this->of_queries_.down_columns(rows, this->width_, {Worker::mixed_steps});
    this->weights_.along_rows(this->used(weights), {Worker::weight_steps});
    this->weights_.multiply(this->of_queries_, this->padded(per_key), true);
  }

  void differentiate() {
    this->key_products(compared_values_, d_.y, 1, d_scores_);
    softmax_backward();
    sum_over_queries(this->scores_, d_.y, d_values_);
    sum_over_queries(d_scores_, this->a_.q, d_keys_);
    PerQuery ones;
    ones.fill(1);
    this->sum_over_keys(d_scores_, 0, ones, d_.q);
  }

  AttentionGradients d_;
  Scratch<Real> d_scores_, d_keys_, d_values_;
  Factor compared_values_;
};

}  // namespace legere::cpu
