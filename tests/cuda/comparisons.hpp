// Whole models on a device under test, beside the CPU in fp32, which the conformance tests tie to
// transformers.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "backend/operation_suite.hpp"
#include "model/tiny_models.hpp"

namespace legere::test {

/// The suite's cases that the GPU's kernels take: LayerNorm wants widths in eights, and attention in bf16
/// one of three head sizes. Its own further cases lie at the edges of its tiles.
inline std::vector<OperationCase> gpu_cases(bool any_head_size) {
  std::vector<OperationCase> cases = operation_cases();
  std::erase_if(cases, [&](const OperationCase& operation) {
    const bool odd_width = columns_of(operation.inputs[0]) % gpu::vector_size != 0;
    return odd_width && (operation.name.starts_with("norm") ||
                         (operation.name.starts_with("attention") && !any_head_size));
  });
  cases.insert(
      cases.end(),
      {linear_case(3, 16, 1037, Activation::none, true), linear_case(1031, 8, 24, Activation::gelu, true),
       norm_case(70, 40, 0.25, true), norm_case(1027, 8, 0.1, true), norm_case(6, 776, 0.1, true),
       norm_case(5, 4096, 0.1, true), attention_case({129, 1, 64}, {129, 1, 64}, 2, 64, 0.1),
       attention_case({2, 1}, {200, 33}, 2, 64, 0), attention_case({65, 32}, {65, 32}, 2, 32, 0),
       attention_case({97, 1}, {97, 1}, 1, 128, 0)});
  return cases;
}

/// Runs of one index that span several of the pieces in which they are summed, and runs of one row.
inline void check_long_runs(const DeviceUnderTest& device) {
  constexpr Index rows = 700;
  const Matrix added = random_matrix(rows, 5, RandomKey{1});
  Matrix expected = zeros(400, 5);
  Lengths indices;
  for (Index row = 0; row < rows; ++row) {
    indices.push_back(row < 128 ? 0 : row % 3 != 0 ? 7 : RandomKey{2}[row].bits % 399 + 1);
    for (Index column = 0; column < 5; ++column) expected(indices.back(), column) += added(row, column);
  }
  Bench bench(device.open());
  const Tensor table = bench.master(zeros(400, 5));
  bench.device().scatter_add(bench.activation(added), {table, bench.integers(indices)});
  CHECK(relative_error(bench.get(table), expected) < 1e-6);
}

inline void check_suite(const DeviceUnderTest& device, bool any_head_size) {
  for (const OperationCase& operation : gpu_cases(any_head_size)) check_operation(device, operation);
  check_packed_weights(device);
  check_update(device);
  check_outliers(device);
  check_long_runs(device);
}

/// The tiny ELECTRA with seeded weights of other widths, in two heads.
inline void write_wider_electra(const std::filesystem::path& to, Index hidden, Index feed_forward) {
  std::filesystem::copy(tiny("electra"), to);
  change_config(to / "config.json", {{"hidden_size", hidden}, {"intermediate_size", feed_forward}});
  const Weights weights = Weights::open(tiny("electra"));
  const std::map<Index, Index> wider{{24, hidden}, {40, feed_forward}};
  std::vector<TensorToWrite> tensors;
  for (const std::string& name : weights.names()) {
    std::vector<Index> shape = weights.find(name)->shape();
    for (Index& size : shape) size = wider.contains(size) ? wider.at(size) : size;
    const double mean = name.ends_with("LayerNorm.weight") ? 1 : 0;
    const double deviation = shape.size() == 1 ? 0.1 : 1 / std::sqrt(shape.back());
    tensors.push_back({name, shape, [=, key = RandomKey{tensors.size()}](std::span<float> out) {
                         for (std::size_t i = 0; i < out.size(); ++i)
                           out[i] = static_cast<float>(mean + deviation * key[i].normal());
                       }});
  }
  write_safetensors(to / "model.safetensors", tensors);
}

inline double relative_distance(std::span<const double> found, std::span<const double> expected) {
  REQUIRE(found.size() == expected.size());
  return distance(found, expected) / distance(expected);
}

inline std::vector<double> joined(const Gradients& gradients) {
  std::vector<double> all;
  for (const auto& [name, gradient] : gradients.by_name) all.append_range(gradient);
  return all;
}

/// Outputs, gradients, and the losses of some steps with dropout on, which draws the same masks on both.
template <class H, class I = DefaultLongInput<H>>
void check_follows_cpu(const std::filesystem::path& folder, const AnyBackend& backend, double tolerance,
                       int steps = 5) {
  CAPTURE(folder.filename(), H::name);
  auto model = load_tiny<H, AnyBackend, I>(folder, backend);
  auto exact = load_tiny<H, AnyBackend, I>(folder, AnyBackend::of(Cpu<Fp32>{}));
  const auto examples = tiny_examples<H>();
  CHECK(relative_distance(outputs_of(model.predict(examples)), outputs_of(exact.predict(examples))) <
        tolerance);
  // Among windows that nearly tie, rounding may pick another; the last example has only one window.
  const std::vector one{examples.back()};
  CHECK(relative_distance(joined(model.gradients(one)), joined(exact.gradients(one))) < tolerance);
  const FitOptions options{
      .epochs = steps, .learning_rate = 1e-3 / steps, .batch_size = 2, .max_steps = steps};
  CHECK(relative_distance(model.fit(one, options).losses, exact.fit(one, options).losses) < tolerance);
}

inline void check_heads_follow_cpu(const std::filesystem::path& folder, const AnyBackend& backend,
                                   double tolerance) {
  check_follows_cpu<Discriminator>(folder, backend, tolerance);
  check_follows_cpu<Discriminator, SharedPassage>(folder, backend, tolerance);
  check_follows_cpu<MaskedLm>(folder, backend, tolerance);
  check_follows_cpu<Span>(folder, backend, tolerance);
}

}  // namespace legere::test
