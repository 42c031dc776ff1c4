// The safetensors format: a 64-bit length, that many bytes of JSON, then the data.
//
// The JSON maps each name to {dtype, shape, data_offsets: [begin, end]}. Offsets count from the start of the
// data, and the ranges must cover it exactly.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/checkpoint/tensor_layout.hpp"
#include "legere/core/error.hpp"
#include "legere/core/json.hpp"

namespace legere::detail::weight_files {

inline constexpr std::uint64_t max_header_size = 100'000'000;  ///< The format's own limit.
inline constexpr std::size_t max_header_items = std::size_t{1} << 21;
inline constexpr std::string_view metadata_key = "__metadata__";

inline std::vector<std::int64_t> whole_numbers(std::string_view name, const Json& list) {
  require(list.is_array() && std::ranges::all_of(list, &Json::is_number_unsigned),
          "the shape and offsets of tensor ", in_quotes(name), " must be lists of whole numbers");
  return list.get<std::vector<std::int64_t>>();
}

inline TensorLayout safetensors_entry(const std::string& name, const Json& entry, std::string_view data) {
  const auto type_name = entry.at("dtype").get<std::string>();
  TensorLayout tensor{.name = name,
                      .type = find_element_type(&ElementType::name, type_name),
                      .shape = whole_numbers(name, entry.at("shape"))};
  require(tensor.type != nullptr, "tensor ", in_quotes(name), " has the unknown type ", in_quotes(type_name));
  const std::int64_t bits = count_elements(name, tensor.shape) * tensor.type->bits;
  const std::vector<std::int64_t> range = whole_numbers(name, entry.at("data_offsets"));
  require(range.size() == 2 && range[0] >= 0 && range[0] <= range[1] && bits % 8 == 0 &&
              range[1] - range[0] == bits / 8,
          "the offsets of tensor ", in_quotes(name), " do not fit its shape and type");
  require(range[1] <= std::ssize(data), "cut short: tensor ", in_quotes(name), " ends at byte ", range[1],
          " of the data, but there are ", data.size());
  tensor.bytes = data.substr(static_cast<std::size_t>(range[0]), static_cast<std::size_t>(bits / 8));
  return tensor;
}

/// Takes each entry as the parser finishes it. A whole document would hide a repeated name, and would be
/// built before its size and depth could be refused.
inline std::vector<TensorLayout> safetensors_entries(std::string_view header, std::string_view data) {
  using Event = Json::parse_event_t;
  std::vector<TensorLayout> tensors;
  std::string name;
  std::size_t items = 0;
  const auto visit = [&](int depth, Event event, const Json& parsed) {
    require(++items <= max_header_items, "the header has more than the limit of ", max_header_items,
            " items");
    require((event != Event::object_start || depth <= 1) && (event != Event::array_start || depth == 2),
            "the header is not nested as safetensors prescribes");
    if (depth != 1 || event == Event::object_start) return true;
    if (event == Event::key) {
      name = parsed.get<std::string>();
      return true;
    }
    if (name != metadata_key) tensors.push_back(safetensors_entry(name, parsed, data));
    return false;
  };
  reading_json("the header is corrupt", [&] { return Json::parse(header, visit); });
  return tensors;
}

inline std::vector<TensorLayout> parse_safetensors(std::string_view file) {
  ByteReader reader(file);
  const auto header_size = reader.number<std::uint64_t>();
  require(header_size <= max_header_size && reader.rest().starts_with('{'), "not a safetensors file");
  const std::string_view header = reader.take(header_size);
  const std::string_view data = reader.rest();
  std::vector<TensorLayout> tensors = safetensors_entries(header, data);

  std::ranges::sort(tensors, {}, [](const TensorLayout& tensor) {
    return std::pair(tensor.bytes.data(), tensor.bytes.size());
  });
  std::size_t covered = 0;
  for (const TensorLayout& tensor : tensors) {
    require(tensor.bytes.data() == data.data() + covered, "tensor ", in_quotes(tensor.name),
            " overlaps another or follows a gap");
    covered += tensor.bytes.size();
  }
  require(covered == data.size(), data.size() - covered, " bytes follow the last tensor");
  return tensors;
}

}  // namespace legere::detail::weight_files
