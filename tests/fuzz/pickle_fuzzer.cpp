// A libFuzzer target for PyTorch's two formats and their pickles. Its seeds are in fixtures/weights.
#include "checkpoint/bounds.hpp"
#include "legere/checkpoint/torch_reader.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  legere::test::parses_within_bounds(legere::detail::weight_files::parse_torch,
                                     {reinterpret_cast<const char*>(data), size});
  return 0;
}
