// The two formats of torch.save. Both hold a pickled state dict whose tensors are strided views of storages.
//
//   zip (PyTorch 1.6 on)  <folder>/data.pkl, and <folder>/data/<key> for each storage
//   legacy                five pickles (magic number, version, machine, state dict, keys), then for each key
//                         a 64-bit count of elements and the elements
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/checkpoint/mapped_zip.hpp"
#include "legere/checkpoint/pickle.hpp"
#include "legere/checkpoint/tensor_layout.hpp"
#include "legere/core/error.hpp"

namespace legere::detail::weight_files {

/// A view with a stride of 0 can claim any size over a few bytes, and callers allocate by that size.
inline constexpr std::int64_t max_expanded_elements = std::int64_t{1} << 24;
/// A pickle can repeat a long name and its tensor in a few bytes.
inline constexpr std::size_t max_pickled_tensors = std::size_t{1} << 16;

inline bool is_state_dict_global(std::string_view module, std::string_view name) {
  if (module == "torch") return find_element_type(&ElementType::torch_storage, name) != nullptr;
  if (module == "collections") return name == "OrderedDict";
  return module == "torch._utils" &&
         (name == "_rebuild_tensor_v2" || name == "_rebuild_tensor" || name == "_rebuild_parameter");
}

/// The tensors of a pickled state dict, and the storages whose bytes the file format must supply.
class StateDict {
 public:
  using Kind = PickleValue::Kind;

  struct Storage {
    const ElementType* type = nullptr;
    std::int64_t count = 0;
    std::string_view bytes{};

    std::size_t size_of(std::int64_t elements) const {
      return static_cast<std::size_t>(elements * type->bits / 8);
    }
  };

  explicit StateDict(ByteReader& in) {
    const Pickle pickle(in, is_state_dict_global);
    const PickleValue& dict = pickle.root();
    require(dict.kind == Kind::dict, "not a state dict: the pickle holds no dict");
    for (std::size_t i = 0; i < dict.items.size(); i += 2) {
      // Like transformers, pass over entries that are not tensors, such as an epoch count.
      if (dict.at(i + 1).kind == Kind::call) add_view(dict.at(i).as(Kind::text).text, dict.at(i + 1));
    }
    require(!views_.empty(),
            "not a state dict: its top level has no tensors; save model.state_dict() itself");
  }

  std::map<std::string_view, Storage>& storages() { return storages_; }

  std::vector<TensorLayout> layouts() const {
    for (const auto& [key, storage] : storages_) {
      require(storage.bytes.size() == storage.size_of(storage.count), "corrupt: storage ", in_quotes(key),
              " has ", storage.bytes.size(), " bytes instead of ", storage.size_of(storage.count));
    }
    std::vector<TensorLayout> tensors;
    for (const View& view : views_) {
      const Storage& storage = *view.storage;
      tensors.push_back(view.layout);
      tensors.back().bytes = storage.bytes.substr(storage.size_of(view.offset), storage.size_of(view.extent));
    }
    return tensors;
  }

 private:
  struct View {
    TensorLayout layout{};
    const Storage* storage = nullptr;
    std::int64_t offset = 0;  ///< In elements, as is the extent.
    std::int64_t extent = 0;  ///< From the first element to just past the last.
  };

  static std::int64_t size_in(const PickleValue& value) {
    const std::int64_t size = value.as(Kind::integer).integer;
    require(size >= 0 && size <= max_elements, "corrupt: the pickle has the impossible size ", size);
    return size;
  }

  static std::vector<std::int64_t> sizes_in(const PickleValue& tuple) {
    std::vector<std::int64_t> sizes;
    for (const PickleValue* item : tuple.as(Kind::tuple).items) sizes.push_back(size_in(*item));
    return sizes;
  }

  /// The persistent id is ("storage", type, key, device, count), and None after that in the legacy format.
  const Storage& add_storage(const PickleValue& stored) {
    const PickleValue& id = stored.as(Kind::stored).at(0).as(Kind::tuple);
    const std::string_view key = id.at(2).as(Kind::text).text;
    const Storage storage{find_element_type(&ElementType::torch_storage, id.at(1).as(Kind::global).text),
                          size_in(id.at(4))};
    require(id.at(0).text == "storage" && storage.type != nullptr && key.size() <= max_name_size &&
                (id.items.size() == 5 || (id.items.size() == 6 && id.at(5).kind == Kind::none)),
            "storage ", in_quotes(key), " is of a kind that legere cannot read");
    const Storage& known = storages_.try_emplace(key, storage).first->second;
    require(known.type == storage.type && known.count == storage.count, "corrupt: storage ", in_quotes(key),
            " is described in two ways");
    return known;
  }

  /// The arguments of a tensor begin (storage, offset, shape, strides); those of a parameter, with its
  /// tensor.
  void add_view(std::string_view name, const PickleValue& call) {
    require(views_.size() < max_pickled_tensors, "holds more than the limit of ", max_pickled_tensors,
            " tensors");
    const PickleValue& tensor =
        call.at(0).text == "_rebuild_parameter" ? call.at(1).at(0).as(Kind::call) : call;
    require(tensor.at(0).text.starts_with("_rebuild_tensor"), in_quotes(name), " is not a tensor");
    const PickleValue& arguments = tensor.at(1);
    const Storage& storage = add_storage(arguments.at(0));
    const std::int64_t offset = size_in(arguments.at(1));
    const std::vector<std::int64_t> shape = sizes_in(arguments.at(2));
    std::vector<std::int64_t> strides = sizes_in(arguments.at(3));
    const std::int64_t size = count_elements(name, shape);
    require(strides.size() == shape.size(), "tensor ", in_quotes(name),
            " does not have a stride per dimension");

    std::int64_t extent = 0;
    if (size > 0) {
      extent = 1;
      bool contiguous = true;
      for (std::size_t axis = shape.size(); axis-- > 0;) {
        if (shape[axis] == 1) continue;
        contiguous = contiguous && strides[axis] == extent;
        // Capping the stride keeps the product from overflowing, and still fails the check below.
        extent += (shape[axis] - 1) * std::min(strides[axis], max_elements / (shape[axis] - 1) + 1);
      }
      require(offset + extent <= storage.count, "tensor ", in_quotes(name), " reaches past its storage");
      require(size <= std::max(extent, max_expanded_elements), "tensor ", in_quotes(name), " expands ",
              extent, " stored elements to more than the limit of ", max_expanded_elements);
      if (contiguous) strides.clear();
    }
    views_.push_back(
        {{std::string(name), storage.type, shape, strides}, &storage, size > 0 ? offset : 0, extent});
  }

  std::map<std::string_view, Storage> storages_;
  std::vector<View> views_;
};

inline std::vector<TensorLayout> parse_torch_zip(std::string_view file) {
  MappedZip zip(file);
  const std::string first = zip.first_name();
  const std::string folder = first.substr(0, first.find('/') + 1);
  require(!zip.contains(folder + "byteorder") || zip.entry(folder + "byteorder") == "little",
          "saved on a big-endian machine");
  ByteReader pickled(zip.entry(folder + "data.pkl"));
  StateDict dict(pickled);
  for (auto& [key, storage] : dict.storages()) storage.bytes = zip.entry(concat(folder, "data/", key));
  return dict.layouts();
}

inline std::vector<TensorLayout> parse_torch_legacy(std::string_view file) {
  using Kind = PickleValue::Kind;
  constexpr std::string_view magic_number = "\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
  constexpr std::int64_t version = 1001;
  ByteReader in(file);
  require(file.starts_with('\x80') && Pickle(in, is_state_dict_global).root().text == magic_number &&
              Pickle(in, is_state_dict_global).root().integer == version,
          "not a file written by torch.save");
  const Pickle machine(in, is_state_dict_global);
  for (std::size_t i = 0; i < machine.root().as(Kind::dict).items.size(); i += 2) {
    require(machine.root().at(i).text != "little_endian" || machine.root().at(i + 1).integer == 1,
            "saved on a big-endian machine");
  }
  StateDict dict(in);
  const Pickle keys(in, is_state_dict_global);
  for (const PickleValue* key : keys.root().as(Kind::list).items) {
    // Only the state dict tells the size of a storage's elements, so an unknown one cannot be stepped over.
    const auto found = dict.storages().find(key->as(Kind::text).text);
    require(found != dict.storages().end(), "not a plain state dict: storage ", in_quotes(key->text),
            " belongs to no tensor at its top level");
    StateDict::Storage& storage = found->second;
    require(in.number<std::int64_t>() == storage.count, "corrupt: storage ", in_quotes(key->text),
            " has the wrong size");
    storage.bytes = in.take(storage.size_of(storage.count));
  }
  return dict.layouts();
}

inline std::vector<TensorLayout> parse_torch(std::string_view file) {
  return file.starts_with("PK\x03\x04") ? parse_torch_zip(file) : parse_torch_legacy(file);
}

}  // namespace legere::detail::weight_files
