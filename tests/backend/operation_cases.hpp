// Each differentiable operation twice: as a plain formula in fp64, and as calls to a device.
// Sizes are awkward on purpose: not multiples of any vector width, and across every block boundary.
#pragma once

#include <array>
#include <cmath>
#include <numbers>

#include "bench.hpp"

namespace legere::test {

using Matrices = std::vector<Matrix>;

struct OperationCase {
  std::string name;
  Matrices inputs;
  std::function<Matrix(const Matrices&)> formula;
  /// Given the inputs and the output's gradient, returns the output and then each input's gradient.
  std::function<Matrices(Bench&, const Matrices&, const Matrix&)> run;
};

/// Dropout over rows whose identities are 7, 14, 21 and so on.
struct TestDropout {
  double rate;

  static std::int32_t identity(Index row) { return static_cast<std::int32_t>(7 * (row + 1)); }

  DropoutMask on(Bench& bench, Index rows) const {
    std::vector<std::int32_t> identities(rows);
    for (Index row = 0; row < rows; ++row) identities[row] = identity(row);
    return DropoutMask::make(rate, RandomKey{}[5], bench.integers(identities));
  }

  double factor(Index row, Index column, Index head = 0) const {
    const DropoutMask mask = DropoutMask::make(rate, RandomKey{}[5], {});
    return mask.keeps(mask.row_key(identity(row), head), mask.column_key(column)) ? 1 / (1 - rate) : 0;
  }
};

/// Parameter gradients must add, so they start at 1, which is taken off again.
class AddedGradient {
 public:
  AddedGradient(Bench& bench, const Matrix& like, bool precise = true) : bench_(&bench) {
    Matrix ones = like;
    ones.fill(1);
    tensor_ = precise ? bench.master(ones) : bench.activation(ones);
  }
  operator Tensor() const { return tensor_; }
  Matrix get() const { return bench_->get(tensor_) - 1.0; }

 private:
  Bench* bench_;
  Tensor tensor_;
};

inline double plain_activation(Activation kind, double x) {
  if (kind == Activation::gelu) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  if (kind == Activation::gelu_tanh) {
    return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  }
  return kind == Activation::relu ? std::max(x, 0.0) : x;
}

inline Matrix plain_linear(const Matrices& in, Activation kind) {
  Matrix y = zeros(rows_of(in[0]), rows_of(in[1]));
  for (Index r = 0; r < rows_of(y); ++r) {
    for (Index c = 0; c < columns_of(y); ++c) {
      const double* x = &in[0](r, 0);
      y(r, c) =
          plain_activation(kind, std::inner_product(x, x + columns_of(in[0]), &in[1](c, 0), in[2](0, c)));
    }
  }
  return y;
}

inline OperationCase linear_case(Index rows, Index inputs, Index outputs, Activation kind, bool add_to_x) {
  const RandomKey key{1};
  return {concat("linear ", rows, "x", inputs, "x", outputs, " activation ", static_cast<int>(kind)),
          {random_matrix(rows, inputs, key[0]), random_matrix(outputs, inputs, key[1], 0.3),
           random_matrix(1, outputs, key[2])},
          [=](const Matrices& in) { return plain_linear(in, kind); },
          [=](Bench& bench, const Matrices& in, const Matrix& d_y) -> Matrices {
            const Operand weight{.matrix = bench.activation(in[1]),
                                 .quantized = bench.device().info().trains_quantized};
            const LinearArguments a{
                .x = bench.activation(in[0]),
                .weight = &weight,
                .bias = bench.master(in[2]),
                .activation = kind,
                .before_activation = kind == Activation::none ? Tensor{} : bench.output(rows, outputs),
                .y = bench.output(rows, outputs, outputs <= 2)};
            bench.device().linear(a);
            const AddedGradient added_x(bench, in[0], false);
            const Tensor d_x = add_to_x ? added_x : bench.output(rows, inputs);
            const AddedGradient d_weight(bench, in[1]);
            const AddedGradient d_bias(bench, in[2]);
            bench.device().linear_backward(a, {bench.activation(d_y), d_x, add_to_x, d_weight, d_bias});
            return {bench.get(a.y), add_to_x ? added_x.get() : bench.get(d_x), d_weight.get(), d_bias.get()};
          }};
}

inline OperationCase norm_case(Index rows, Index columns, double rate, bool with_residual) {
  const RandomKey key{2};
  const TestDropout dropout{rate};
  constexpr double epsilon = 1e-3;
  Matrices inputs{random_matrix(rows, columns, key[0]), random_matrix(1, columns, key[1]),
                  random_matrix(1, columns, key[2])};
  if (with_residual) inputs.push_back(random_matrix(rows, columns, key[3], 2));
  return {concat("norm ", rows, "x", columns, " dropout ", rate), inputs,
          [=](const Matrices& in) {
            Matrix y = zeros(rows, columns);
            for (Index r = 0; r < rows; ++r) {
              double mean = 0;
              double variance = 0;
              for (Index c = 0; c < columns; ++c) {
                y(r, c) = in[0](r, c) * dropout.factor(r, c) + (with_residual ? in[3](r, c) : 0);
                mean += y(r, c) / columns;
              }
              for (Index c = 0; c < columns; ++c) variance += std::pow(y(r, c) - mean, 2) / columns;
              for (Index c = 0; c < columns; ++c) {
                y(r, c) = (y(r, c) - mean) / std::sqrt(variance + epsilon) * in[1](0, c) + in[2](0, c);
              }
            }
            return y;
          },
          [=](Bench& bench, const Matrices& in, const Matrix& d_y) {
            const NormArguments a{.x = bench.activation(in[0]),
                                  .residual = with_residual ? bench.activation(in[3]) : Tensor{},
                                  .dropout = dropout.on(bench, rows),
                                  .gain = bench.master(in[1]),
                                  .shift = bench.master(in[2]),
                                  .epsilon = epsilon,
                                  .statistics = bench.output(rows, 2, true),
                                  .y = bench.output(rows, columns)};
            bench.device().norm(a);
            const AddedGradient d_gain(bench, in[1]);
            const AddedGradient d_shift(bench, in[2]);
            const NormGradients d{bench.activation(d_y),
                                  with_residual ? bench.output(rows, columns) : Tensor{}, d_gain, d_shift};
            bench.device().norm_backward(a, d);
            Matrices out{bench.get(a.y), bench.get(with_residual ? d.x : d.y), d_gain.get(), d_shift.get()};
            if (with_residual) out.push_back(bench.get(d.y));
            return out;
          }};
}

using Lengths = std::vector<std::int32_t>;

/// The inputs are q, and k and v side by side.
inline Matrix plain_attention(const Matrices& in, const Lengths& queries, const Lengths& keys, Index heads,
                              const TestDropout& dropout) {
  const Index width = columns_of(in[0]);
  const Index size = width / heads;
  Matrix y = zeros(rows_of(in[0]), width);
  Index row = 0;
  Index first_key = 0;
  for (std::size_t s = 0; s < queries.size(); first_key += keys[s++]) {
    for (const Index end = row + queries[s]; row < end; ++row) {
      for (Index left = 0; left < width; left += size) {
        const double* q = &in[0](row, left);
        double* out = &y(row, left);
        double total = 0;
        for (Index key = 0; key < keys[s]; ++key) {
          const double* k = &in[1](first_key + key, left);
          const double weight = std::exp(std::inner_product(q, q + size, k, 0.0) / std::sqrt(size));
          const double kept = weight * dropout.factor(row, key, left / size);
          for (Index i = 0; i < size; ++i) out[i] += kept * k[width + i];
          total += weight;
        }
        for (Index i = 0; i < size; ++i) out[i] /= total;
      }
    }
  }
  return y;
}

inline OperationCase attention_case(const Lengths& queries, const Lengths& keys, Index heads, Index size,
                                    double rate) {
  const Index query_rows = std::reduce(queries.begin(), queries.end());
  const Index key_rows = std::reduce(keys.begin(), keys.end());
  const Index width = heads * size;
  const TestDropout dropout{rate};
  return {concat("attention ", query_rows, "x", key_rows, " head size ", size, " dropout ", rate),
          {random_matrix(query_rows, width, RandomKey{3}), random_matrix(key_rows, 2 * width, RandomKey{4})},
          [=](const Matrices& in) { return plain_attention(in, queries, keys, heads, dropout); },
          [=](Bench& bench, const Matrices& in, const Matrix& d_y) -> Matrices {
            const Tensor kv = bench.activation(in[1]);
            const AttentionArguments a{.heads = heads,
                                       .queries = bench.segments(queries),
                                       .keys = bench.segments(keys),
                                       .q = bench.activation(in[0]),
                                       .k = kv.column_range(0, width),
                                       .v = kv.column_range(width, width),
                                       .dropout = dropout.on(bench, query_rows),
                                       .log_sums = bench.output(heads, query_rows, true),
                                       .y = bench.output(query_rows, width),
                                       .quantized = bench.device().info().trains_quantized};
            bench.device().attention(a);
            const Tensor d_q = bench.output(query_rows, width);
            const Tensor d_kv = bench.output(key_rows, 2 * width);
            bench.device().attention_backward(a, {bench.activation(d_y), d_q, d_kv.column_range(0, width),
                                                  d_kv.column_range(width, width)});
            return {bench.get(a.y), bench.get(d_q), bench.get(d_kv)};
          }};
}

inline OperationCase dropout_case(Index rows, Index columns) {
  const TestDropout dropout{0.3};
  return {"dropout",
          {random_matrix(rows, columns, RandomKey{5})},
          [=](const Matrices& in) {
            Matrix y = in[0];
            for (Index i = 0; i < rows * columns; ++i)
              y.data()[i] *= dropout.factor(i / columns, i % columns);
            return y;
          },
          [=](Bench& bench, const Matrices& in, const Matrix& d_y) -> Matrices {
            const Tensor y = bench.output(rows, columns);
            const Tensor gradient = bench.activation(d_y);
            bench.device().dropout(bench.activation(in[0]), dropout.on(bench, rows), y);
            bench.device().dropout(gradient, dropout.on(bench, rows), gradient);
            return {bench.get(y), bench.get(gradient)};
          }};
}

/// Two master tables with repeated indices, as in an embedding; or one of activations, as in pruning.
inline OperationCase lookup_case(Index columns, bool embedding) {
  const std::vector<Lengths> indices = embedding
                                           ? std::vector<Lengths>{{3, 0, 3, 8, 3, 1}, {0, 1, 1, 0, 0, 0}}
                                           : std::vector<Lengths>{{1, 2, 5, 8}};
  const Index rows = std::ssize(indices[0]);
  Matrices tables;
  for (std::size_t t = 0; t < indices.size(); ++t)
    tables.push_back(random_matrix(9, columns, RandomKey{6}[t]));
  return {embedding ? "embedding look-up" : "row selection", tables,
          [=](const Matrices& in) {
            Matrix y = zeros(rows, columns);
            for (std::size_t t = 0; t < in.size(); ++t) {
              for (Index i = 0; i < rows * columns; ++i)
                y.data()[i] += in[t](indices[t][i / columns], i % columns);
            }
            return y;
          },
          [=](Bench& bench, const Matrices& in, const Matrix& d_y) {
            std::vector<Lookup> lookups;
            Matrices out(1);
            for (std::size_t t = 0; t < in.size(); ++t) {
              lookups.push_back(
                  {embedding ? bench.master(in[t]) : bench.activation(in[t]), bench.integers(indices[t])});
              const AddedGradient d_table(bench, in[t], embedding);
              bench.device().scatter_add(bench.activation(d_y), {d_table, lookups.back().indices});
              out.push_back(d_table.get());
            }
            const Tensor y = bench.output(rows, columns);
            bench.device().gather(lookups, y);
            out[0] = bench.get(y);
            return out;
          }};
}

inline OperationCase mean_case(Index columns) {
  const Lengths lengths{1, 3, 2};
  return {"mean of rows",
          {random_matrix(6, columns, RandomKey{7})},
          [=](const Matrices& in) {
            const std::array segment_of{0, 1, 1, 1, 2, 2};
            Matrix y = zeros(3, columns);
            for (Index r = 0; r < 6; ++r) {
              for (Index c = 0; c < columns; ++c) y(segment_of[r], c) += in[0](r, c) / lengths[segment_of[r]];
            }
            return y;
          },
          [=](Bench& bench, const Matrices& in, const Matrix& d_y) -> Matrices {
            const Tensor y = bench.output(3, columns);
            const Tensor d_x = bench.output(6, columns);
            bench.device().mean_rows(bench.activation(in[0]), bench.segments(lengths), y);
            bench.device().mean_rows_backward(bench.activation(d_y), bench.segments(lengths), d_x);
            return {bench.get(y), bench.get(d_x)};
          }};
}

inline std::vector<OperationCase> operation_cases() {
  return {linear_case(37, 21, 53, Activation::none, true),
          linear_case(70, 64, 160, Activation::gelu, false),
          linear_case(1, 40, 19, Activation::gelu_tanh, true),
          linear_case(9, 8, 33, Activation::relu, false),
          linear_case(45, 48, 2, Activation::none, false),
          linear_case(5, 48, 1, Activation::none, false),
          norm_case(70, 37, 0.25, true),
          norm_case(5, 136, 0, true),
          norm_case(33, 8, 0, false),
          attention_case({1, 70, 13}, {1, 70, 13}, 2, 7, 0.25),
          attention_case({131, 5}, {131, 5}, 1, 64, 0),
          attention_case({1, 3, 2}, {67, 9, 130}, 3, 32, 0.1),
          attention_case({17, 2}, {17, 66}, 2, 128, 0.1),
          dropout_case(40, 27),
          lookup_case(141, true),
          lookup_case(24, false),
          mean_case(19)};
}

}  // namespace legere::test
