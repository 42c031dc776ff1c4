// A libFuzzer target for safetensors. Its seeds are in fixtures/weights.
#include "checkpoint/bounds.hpp"
#include "legere/checkpoint/safetensors_reader.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  legere::test::parses_within_bounds(legere::detail::weight_files::parse_safetensors,
                                     {reinterpret_cast<const char*>(data), size});
  return 0;
}
