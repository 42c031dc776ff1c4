#include "operation_suite.hpp"

namespace legere::test {

TEST_CASE("every operation's gradient in fp64 equals finite differences of its formula") {
  for (const OperationCase& operation : operation_cases()) {
    const Matrix d_y = output_gradient(operation.formula(operation.inputs));
    Bench bench(Cpu<Fp64>{}.open());
    const Matrices found = operation.run(bench, operation.inputs, d_y);
    REQUIRE(found.size() == operation.inputs.size() + 1);
    for (std::size_t i = 0; i < operation.inputs.size(); ++i) {
      const Matrix direction =
          random_matrix(rows_of(found[i + 1]), columns_of(found[i + 1]), RandomKey{50}[i]);
      const auto loss_at = [&](double distance) {
        Matrices moved = operation.inputs;
        moved[i] += distance * direction;
        return dot(operation.formula(moved), d_y);
      };
      CAPTURE(operation.name, i);
      CHECK_THAT(dot(found[i + 1], direction), WithinRel((loss_at(1e-6) - loss_at(-1e-6)) / 2e-6, 1e-6));
    }
  }
}

TEST_CASE("every operation agrees with its formula in every precision, and repeats exactly") {
  for (const OperationCase& operation : operation_cases()) {
    for (const DeviceUnderTest& device : cpu_devices()) check_operation(device, operation);
  }
}

TEST_CASE("packed weights serve any number of rows, with the activation fused") {
  for (const DeviceUnderTest& device : cpu_devices()) check_packed_weights(device);
}

TEST_CASE("the fused update is Adam's formula, and clears the gradients") {
  for (const DeviceUnderTest& device : cpu_devices()) check_update(device);
}

TEST_CASE("outlier activations overflow neither the norm nor the softmax") {
  for (const DeviceUnderTest& device : cpu_devices()) check_outliers(device);
}

TEST_CASE("a wrong shape is refused with the operation and both shapes") {
  Bench bench(Cpu<Fp32>{}.open());
  const Operand weight{bench.output(3, 5)};
  CHECK_THROWS_WITH(
      bench.device().linear({.x = bench.output(2, 4), .weight = &weight, .y = bench.output(2, 3)}),
      "product: expected shape [3, 4], found [3, 5]");
}

TEST_CASE("the default precision is bf16 only where the processor multiplies it natively") {
  const DeviceInfo info = Cpu<>{}.open()->info();
  CAPTURE(info.products);
  CHECK((info.activation_type == DType::bf16) == cpu::has_native_bf16());
  CHECK_THAT(info.products, !ContainsSubstring("ref") && !ContainsSubstring("widened"));
}

TEST_CASE("dropout keeps its share of elements, independently along rows and columns") {
  constexpr Index size = 600;
  const TestDropout dropout{0.1};
  const auto dropped = [&](Index row, Index column, Index head = 0) {
    return dropout.factor(row, column, head) == 0;
  };
  double alone = 0;
  std::array<double, 3> with_neighbour{};
  for (Index row = 0; row < size; ++row) {
    for (Index column = 0; column < size; ++column) {
      if (!dropped(row, column)) continue;
      ++alone;
      with_neighbour[0] += dropped(row + 1, column) ? 1 : 0;
      with_neighbour[1] += dropped(row, column + 1) ? 1 : 0;
      with_neighbour[2] += dropped(row, column, 1) ? 1 : 0;
    }
  }
  CHECK_THAT(alone / (size * size), WithinAbs(0.1, 0.003));
  for (const double both : with_neighbour) CHECK_THAT(both / alone, WithinAbs(0.1, 0.01));
}

TEST_CASE("every task runs once, in a loop within a loop too, and an inner error reaches the caller") {
  for (const int threads : {1, 2, 5}) {
    for (const Index outer : {0, 1, 3, 11}) {
      std::vector<std::atomic<int>> runs(outer * 37);
      cpu::for_chunks(threads, outer, 1, [&](Index i, Index) {
        cpu::for_chunks(threads, 37, 1, [&](Index j, Index) { ++runs[i * 37 + j]; });
      });
      CAPTURE(threads, outer);
      CHECK(std::count(runs.begin(), runs.end(), 1) == outer * 37);
    }
    const auto failing = [&](Index i, Index) {
      cpu::for_chunks(threads, 9, 1, [&](Index j, Index) { require(i != 2 || j != 7, "inner"); });
    };
    CHECK_THROWS_WITH(cpu::for_chunks(threads, 4, 1, failing), "inner");
  }
}

TEST_CASE("spare memory serves again once it is let go, never twice at once, and may outlive its lender") {
  std::vector<Index> requests;
  std::vector<std::weak_ptr<void>> allocated;
  OwnedTensor kept;
  {
    const SpareMatrices spares([&](Index bytes) {
      requests.push_back(bytes);
      Buffer storage = cpu::allocate(bytes);
      allocated.push_back(storage);
      return storage;
    });
    const void* first = spares.borrow(DType::fp32, 10, 10).view.data;
    kept = spares.borrow(DType::bf16, 20, 10);
    CHECK(kept.view.data == first);
    CHECK(spares.borrow(DType::fp32, 1, 10).view.data != first);
    CHECK(spares.borrow(DType::fp32, 2, 10).view.rows == 2);
  }
  CHECK(requests == std::vector<Index>{400, 40, 80});
  CHECK((!allocated[0].expired() && allocated[1].expired() && allocated[2].expired()));
  kept = {};
  CHECK(allocated[0].expired());
}

TEST_CASE("bf16 rounds to nearest, ties to even") {
  CHECK(Bfloat16::from(1 + 0x1p-8F).value() == 1);
  CHECK(Bfloat16::from(1 + 0x3p-8F).value() == 1 + 0x1p-6F);
  CHECK(Bfloat16::from(-1 - 0x1.01p-8F).value() == -1 - 0x1p-7F);
  CHECK(std::isnan(Bfloat16::from(NAN).value()));
}

}  // namespace legere::test
