#include "operation_suite.hpp"

namespace legere::test {
namespace {

using Kernel = std::unique_ptr<const cpu::StripKernel>;

/// oneDNN's saturates without VNNI, unless the quantizer's bounds hold; so it is tested on every processor.
std::vector<Kernel> integer_kernels() {
  std::vector<Kernel> kernels;
  kernels.push_back(cpu::own_kernel(cpu::Elements::int8));
  kernels.push_back(std::make_unique<cpu::VectorIntegerKernel<cpu::NativeSteps>>());
  kernels.push_back(std::make_unique<cpu::VectorIntegerKernel<cpu::PortableSteps>>());
#ifdef LEGERE_WITH_ONEDNN
  kernels.push_back(std::make_unique<cpu::OnednnKernel>(cpu::Elements::int8));
#endif
  return kernels;
}

/// Rows that the rotation turns into the worst cases: a spike, a pair, a flat half of a run, a flat row, each
/// with either sign; then the rows that are such before it, and random ones.
std::vector<float> extreme_row(Index kind, Index columns) {
  const float sign = kind % 2 == 0 ? 3 : -3;
  const Index n = cpu::rotation_size(columns);
  const auto wanted = [&](Index i) {
    return std::array{i == 0, i == 0 || i == 16, i < 32, true}[kind / 2 % 4] ? sign : 0;
  };
  std::vector<float> row(columns);
  for (Index i = 0; i < columns; ++i) {
    if (kind >= 8) {
      row[i] = kind < 16 ? wanted(i) : static_cast<float>(RandomKey{8}[kind][i].normal());
      continue;
    }
    for (Index j = 0; j < n; ++j) {
      const bool negated = std::popcount(static_cast<std::uint64_t>(i & j)) % 2 != 0;
      row[i] += negated ? -wanted(i - i % n + j) : wanted(i - i % n + j);
    }
  }
  return row;
}

/// In 64 bits, and the largest magnitude of a sum over one half of a run.
std::pair<Index, Index> plain_integer_product(const std::uint32_t* a, const std::uint32_t* w, Index words) {
  Index total = 0;
  Index largest = 0;
  for (Index first = 0; first < words; first += cpu::words_per_run) {
    std::array<Index, 2> halves{};
    for (Index i = first; i < first + cpu::words_per_run; ++i) {
      for (int byte = 0; byte < 4; ++byte) {
        halves[byte / 2] +=
            (Index{a[i] >> 8 * byte & 255U} - 128) * static_cast<std::int8_t>(w[i] >> 8 * byte);
      }
    }
    total += halves[0] + halves[1];
    largest = std::max({largest, std::abs(halves[0]), std::abs(halves[1])});
  }
  return {total, largest};
}

Matrix packed_linear(const std::shared_ptr<const Device>& device, const Matrices& in,
                     Activation kind = Activation::none, decltype(&Device::pack) pack = &Device::pack,
                     DType stored = DType::fp32) {
  Bench bench(device);
  const Operand packed = (*device.*pack)({bench.put(in[1], stored)});
  const Tensor y = bench.output(rows_of(in[0]), rows_of(in[1]));
  device->linear({.x = bench.activation(in[0]),
                  .weight = &packed,
                  .bias = bench.master(in[2]),
                  .activation = kind,
                  .y = y});
  return bench.get(y);
}

Matrices layer_inputs(Index rows, Index inputs, Index outputs) {
  return {random_matrix(rows, inputs, RandomKey{1}), random_matrix(outputs, inputs, RandomKey{2}, 0.1),
          random_matrix(1, outputs, RandomKey{3})};
}

/// Relative to that of the expected values.
double root_mean_square_error(const Matrix& found, const Matrix& expected) {
  const Matrix difference = found - expected;
  return std::sqrt(dot(difference, difference) / dot(expected, expected));
}

Matrix row_of(const Matrix& m, Index row) {
  Matrix one = zeros(1, columns_of(m));
  std::copy_n(&m(row, 0), one.size(), one.data());
  return one;
}

}  // namespace

TEST_CASE("integer products are exact on every kernel, at the quantizer's extremes too") {
  constexpr Index rows = 19;
  for (const Kernel& kernel : integer_kernels()) {
    for (const Index columns : {64, 384, 1024}) {
      const Index words = cpu::words_for(columns);
      const cpu::Tiling tiling = kernel->tiling();
      const cpu::ChannelFactors ones{cpu::AlignedVector<float>(columns, 1),
                                     cpu::AlignedVector<float>(columns, 1)};
      cpu::Quantizer quantizer(ones);
      cpu::Scratch<std::uint32_t> a(kernel->padded_rows(rows + 1), words);
      cpu::Scratch<std::uint32_t> w(tiling.strip_width, words);
      std::fill_n(a[0], a.view().size(), cpu::zero_activations);
      for (Index i = 0; i < tiling.strip_width; ++i) {
        const std::vector<float> row = extreme_row(i, columns);
        float scale = 0;
        if (i < rows) quantizer.activations(host_tensor(row), a.view().row_range(i, 1), &scale);
        quantizer.weights(host_tensor(row), w.view().row_range(i, 1), &scale);
      }
      const OwnedTensor strip = cpu::strips_for(*kernel, 1, words, SpareMatrices(cpu::allocate));
      kernel->pack_strip(w.view(), strip.view);
      cpu::Scratch<std::int32_t> sums(a.view().rows, tiling.strip_width);
      kernel->multiply(a.view().row_range(0, rows + 1), strip.view, sums.view(), {});
      const std::int32_t* of_zeros = sums[rows];

      Index wrong = 0;
      Index largest = 0;
      for (Index i = 0; i < rows * tiling.strip_width; ++i) {
        const auto [total, half] = plain_integer_product(a[i % rows], w[i / rows], words);
        wrong += sums[i % rows][i / rows] - of_zeros[i / rows] == total ? 0 : 1;
        largest = std::max(largest, half);
      }
      CAPTURE(kernel->description(), columns);
      CHECK(wrong == 0);
      CHECK(largest > 30'000);  // The cases do come near the end of 16 bits.
    }
  }
}

TEST_CASE("an int8 layer is near its formula, and the same on every kernel and any number of threads") {
  for (const auto& [rows, inputs, outputs, kind] : {std::tuple{1, 21, 53, Activation::relu},
                                                    {67, 200, 130, Activation::gelu},
                                                    {401, 128, 16, Activation::none},
                                                    {13, 768, 65, Activation::gelu_tanh}}) {
    const Matrices in = layer_inputs(rows, inputs, outputs);
    const Matrix y = packed_linear(Cpu<Int8>{1}.open(), in, kind);
    CAPTURE(rows, inputs, outputs);
    // Each operand has about 25 steps to a deviation, so rounding gives sqrt(2 / 12) / 25 = 0.016.
    CHECK(root_mean_square_error(y, plain_linear(in, kind)) < 0.02);
    for (Kernel& kernel : integer_kernels()) {
      const bool same = packed_linear(cpu::open_in_int8(3, std::move(kernel), false), in, kind) == y;
      CHECK(same);
    }
  }
}

TEST_CASE("a row's result in int8 does not depend on the other rows, whatever they hold") {
  const auto device = Cpu<Int8>{2}.open();
  for (const Index outputs : {2, 70}) {
    Matrices in = layer_inputs(23, 96, outputs);
    in[0](3, 5) = 1e12;
    in[0](4, 0) = NAN;
    in[0](5, 95) = INFINITY;
    std::fill_n(&in[0](6, 0), 96, 0.0);
    const Matrix together = packed_linear(device, in);
    for (Index row = 0; row < 23; ++row) {
      const Matrix alone = packed_linear(device, {row_of(in[0], row), in[1], in[2]});
      CAPTURE(outputs, row);
      if (row == 4 || row == 5) {
        CHECK(std::none_of(&together(row, 0), &together(row, 0) + outputs,
                           [](double y) { return std::isfinite(y); }));
      } else {
        CHECK(relative_error(alone, row_of(together, row)) == 0);
      }
    }
    CHECK(relative_error(row_of(together, 6), in[2]) == 0);
  }
}

TEST_CASE("channels a hundred times the rest, with small weights, cost int8 little accuracy") {
  Matrices in = layer_inputs(20, 768, 64);
  for (const Index channel : {77, 588}) {
    for (Index row = 0; row < 20; ++row) in[0](row, channel) += 100;
    for (Index output = 0; output < 64; ++output) in[1](output, channel) /= 32;
  }
  // One plain scale for each token would have steps of 0.8 deviations, and an error of 0.2.
  CHECK(root_mean_square_error(packed_linear(Cpu<Int8>{}.open(), in), plain_linear(in, Activation::none)) <
        0.02);
}

TEST_CASE("an int8 device packs a table in bf16 as it does the same values in fp32") {
  const Matrices in = layer_inputs(9, 70, 75);
  for (const auto pack : {&Device::pack, &Device::pack_unquantized}) {
    const bool same = packed_linear(Cpu<Int8>{}.open(), in, Activation::none, pack, DType::bf16) ==
                      packed_linear(Cpu<Int8>{}.open(), in, Activation::none, pack);
    CHECK(same);
  }
}

TEST_CASE("an int8 device multiplies unquantized weights, and trains, in fp32") {
  const Matrices in = layer_inputs(9, 300, 2);
  const Matrix y = packed_linear(Cpu<Int8>{}.open(), in, Activation::none, &Device::pack_unquantized);
  CHECK(relative_error(y, plain_linear(in, Activation::none)) < 5e-6);
  check_operation({"int8", [] { return Cpu<Int8>{3}.open(); }, 5e-6},
                  linear_case(70, 64, 160, Activation::gelu, false));
}

TEST_CASE(
    "a layer that trains in int8 has nearly fp64's gradients, the same on every kernel and thread count") {
  for (const OperationCase& layer :
       {linear_case(70, 64, 160, Activation::gelu, false), linear_case(37, 21, 53, Activation::none, true),
        linear_case(2100, 24, 9, Activation::none, false),
        linear_case(3, 40, 2100, Activation::gelu_tanh, false)}) {
    const Matrix d_y = output_gradient(layer.formula(layer.inputs));
    const auto run_on = [&](std::shared_ptr<const Device> device) {
      Bench bench(std::move(device));
      return layer.run(bench, layer.inputs, d_y);
    };
    const Matrices exact = run_on(Cpu<Fp64>{}.open());
    const Matrices found = run_on(Cpu<Int8Training>{1}.open());
    for (std::size_t i = 0; i < 3; ++i) {  // The output, and the gradients of the input and the weights.
      CAPTURE(layer.name, i);
      // Twice a product's own error: a gradient also inherits that of the activation's input.
      CHECK_THAT(root_mean_square_error(found[i], exact[i]), WithinAbs(0.018, 0.014));
    }
    for (Kernel& kernel : integer_kernels()) {
      const bool same = run_on(cpu::open_in_int8(3, std::move(kernel), true)) == found;
      CHECK(same);
    }
  }
}

TEST_CASE("attention in 16-bit integers is near its formula, forward and backward") {
  for (const OperationCase& operation : operation_cases()) {
    // The coarsest side has 1,023 steps to its largest value.
    if (operation.name.starts_with("attention"))
      check_operation({"int8", [] { return Cpu<Int8Training>{3}.open(); }, 3e-3}, operation);
  }
}

TEST_CASE("attention's integer sums do not overflow where every term is at its largest") {
  // With equal keys, all 300 weights are at their largest. With one that differs, a wrong score shows.
  for (const double first_key : {-1.0, -0.75}) {
    constexpr Index size = 256;
    OperationCase attention = attention_case({2}, {300}, 1, size, 0);
    attention.inputs[0].fill(1);
    attention.inputs[1].fill(-1);
    std::fill_n(&attention.inputs[1](0, 0), 2 * size, first_key);
    const Matrix y = attention.formula(attention.inputs);
    Bench bench(Cpu<Int8Training>{}.open());
    CAPTURE(first_key);
    CHECK(relative_error(attention.run(bench, attention.inputs, y)[0], y) < 3e-3);
  }
}

TEST_CASE("a value that is not finite spoils its own sequence's attention in integers, and no other's") {
  const OperationCase attention = attention_case({1, 20}, {9, 20}, 1, 7, 0);
  const Matrix clean = attention.formula(attention.inputs);
  for (const double bad : {NAN, INFINITY}) {
    for (const auto& [input, column] : {std::pair{0, 3}, {1, 3}, {1, 10}}) {  // A query, a key, a value.
      Matrices in = attention.inputs;
      in[input](0, column) = input == 1 && column == 3 ? std::copysign(bad, in[0](0, 3)) : bad;
      Bench bench(Cpu<Int8Training>{1}.open());
      const Matrix y = attention.run(bench, in, clean)[0];
      CAPTURE(bad, input, column);
      CHECK(!std::isfinite(y(0, 3)));
      CHECK(relative_error(row_of(y, 1), row_of(clean, 1)) < 3e-3);
    }
  }
}

TEST_CASE("GELU is within 5e-5 of the true one beside int8, and within 3e-7 of its input in fp32") {
  double quick = 0;
  double usual = 0;
  for (int i = -3000; i <= 3000; ++i) {
    const auto x = static_cast<float>(std::sinh(i / 250.0));
    const auto error = [x]<class Functions>(Functions) {
      const float y = activate<Activation::gelu, Functions>(cpu::Vector<float>(x)).value.get(0);
      return std::abs(y - plain_activation(Activation::gelu, x));
    };
    quick = std::max(quick, error(cpu::QuickMath{}));
    usual = std::max(usual, error(cpu::Math<float>{}) / std::clamp(std::abs(x), 1.0F, 6.0F));
  }
  CHECK(quick < 5e-5);
  CHECK(usual < 3e-7);
}

TEST_CASE("bf16 layers are right across strips, tiles and parts of a sum, and whatever the other rows hold") {
  for (const DeviceUnderTest& device : cpu_devices()) {
    if (!device.name.starts_with("bf16")) continue;
    for (const OperationCase& layer :
         {linear_case(2101, 33, 9, Activation::none, true), linear_case(64, 192, 320, Activation::gelu, true),
          linear_case(3, 40, 2100, Activation::gelu_tanh, false)})
      check_operation(device, layer);

    Matrices in = layer_inputs(7, 45, 70);
    in[0](4, 0) = NAN;
    const Matrix together = packed_linear(device.open(), in);
    CAPTURE(device.name);
    CHECK(std::isnan(together(4, 69)));
    CHECK(relative_error(packed_linear(device.open(), {row_of(in[0], 3), in[1], in[2]}),
                         row_of(together, 3)) == 0);
  }
}

TEST_CASE("packed fp32 weights serve products deeper and taller than one tile") {
  for (const auto& [rows, inputs, outputs] : {std::tuple{11, 1601, 75}, {801, 9, 3}}) {
    const Matrices in = layer_inputs(rows, inputs, outputs);
    CHECK(relative_error(packed_linear(cpu::open_on<float, cpu::PanelMultiplier>(1), in),
                         plain_linear(in, Activation::none)) < 5e-6);
  }
}

}  // namespace legere::test
