// Every weights format against the values that PyTorch holds, and what becomes of damaged files.
#include "legere/checkpoint/weights.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <future>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/bounds.hpp"
#include "legere/checkpoint/safetensors_writer.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere {
namespace {

using namespace std::string_literals;
namespace formats = detail::weight_files;

std::vector<float> values_of(const StoredTensor& tensor) {
  std::vector<float> values(static_cast<std::size_t>(tensor.size()));
  tensor.read(0, values);
  return values;
}

std::vector<std::int32_t> bits_of(std::span<const float> values) {
  std::vector<std::int32_t> bits;
  for (const float value : values) bits.push_back(std::bit_cast<std::int32_t>(value));
  return bits;
}

/// The message with which a folder is refused, which must be one line that names a path in it.
std::string refusal_of(const std::filesystem::path& folder) {
  try {
    Weights::open(folder);
  } catch (const Error& error) {
    const std::string message = error.what();
    CHECK(message.starts_with(folder.string()));
    CHECK(!message.contains('\n'));
    return error.what();
  }
  return "accepted";
}

std::string refusal_of(const std::string& file, const std::string& bytes) {
  const test::TemporaryFolder folder;
  std::ofstream(folder / file, std::ios::binary) << bytes;
  return refusal_of(folder.path());
}

std::string with_length(const std::string& header) {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header;
}

/// The first three pickles of a legacy file, then `pickle`.
std::string legacy_file(const std::string& pickle) {
  return "\x80\x02\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19.\x80\x02M\xE9\x03.\x80\x02}."s + pickle;
}

/// The persistent id of a storage of two floats.
constexpr const char* stored_pair = "(U\x07storagectorch\nFloatStorage\nU\x01kU\003cpuK\x02NtQ";

/// A legacy file as Python 2 wrote it, whose tensor "w" is a view of the stored values 1, 2.
std::string legacy_view(const std::string& offset_shape_strides) {
  return legacy_file("ccollections\nOrderedDict\n]](U\x01wctorch._utils\n_rebuild_tensor\n("s + stored_pair +
                     offset_shape_strides + "tRea\x85R.]U\x01ka.\x02\0\0\0\0\0\0\0\0\0\x80\x3F\0\0\0\x40"s);
}

TensorToWrite counting_tensor(std::string name, std::vector<std::int64_t> shape, float first = 0) {
  return {std::move(name), std::move(shape), [first](std::span<float> out) {
            std::ranges::generate(out, [next = first] mutable { return next++; });
          }};
}

/// How much of `file` this process has in memory, in KiB.
std::int64_t resident_kib(const std::filesystem::path& file) {
  const std::string maps = read_file("/proc/self/smaps");
  const std::size_t mapping = maps.find(std::filesystem::canonical(file).string());
  REQUIRE(mapping != std::string::npos);
  return std::stoll(maps.substr(maps.find("Rss:", mapping) + 4));
}

TEST_CASE("every weights format gives PyTorch's values", "[checkpoint]") {
  const std::string format = GENERATE("safetensors", "safetensors_sharded", "zip", "zip_protocol4",
                                      "zip_sharded", "legacy", "legacy_protocol4");
  Json expected = read_json(test::fixture("weights/expected.json"));
  for (const auto& [stored, read] : {std::pair("norm.gamma", "norm.weight"), {"norm.beta", "norm.bias"}}) {
    expected[read] = expected.at(stored);
    expected.erase(stored);
  }
  const Weights weights = Weights::open(test::fixture("weights/" + format));
  CHECK(weights.find("absent") == nullptr);
  CHECK((weights.source().extension() == ".json") == format.ends_with("sharded"));

  std::vector<std::string> names;
  for (const auto& item : expected.items()) {
    CAPTURE(format, item.key());
    names.push_back(item.key());
    const StoredTensor* tensor = weights.find(item.key());
    REQUIRE(tensor != nullptr);
    CHECK(tensor->shape() == item.value()["shape"].get<std::vector<std::int64_t>>());
    REQUIRE(tensor->is_floating() == !item.value()["bits"].is_null());
    if (!tensor->is_floating()) continue;
    const auto bits = item.value()["bits"].get<std::vector<std::int32_t>>();
    REQUIRE(bits_of(values_of(*tensor)) == bits);

    tensor->release();
    for (const std::size_t chunk : {1U, 4U, 11U}) {
      std::vector<float> values(bits.size());
      for (std::size_t at = 0; at < values.size(); at += chunk) {
        tensor->read(static_cast<std::int64_t>(at),
                     std::span(values).subspan(at, std::min(chunk, values.size() - at)));
      }
      CHECK(bits_of(values) == bits);
    }
  }
  CHECK(weights.names() == names);
}

TEST_CASE("every half-precision value converts exactly", "[checkpoint]") {
  int wrong = 0;
  for (int half = 0; half < 1 << 16; ++half) {
    const int exponent = half >> 10 & 31;
    const auto fraction = static_cast<float>(half & 1023);
    float magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
    const float value = formats::half_to_float(static_cast<std::uint16_t>(half));
    const bool same = std::isnan(magnitude) ? std::isnan(value) : std::abs(value) == magnitude;
    if (!same || std::signbit(value) != (half >> 15 == 1)) ++wrong;
  }
  CHECK(wrong == 0);
}

TEST_CASE("a read of integers or past the end is refused by name", "[checkpoint]") {
  const Weights weights = Weights::open(test::fixture("weights/zip"));
  std::vector<float> two(2);
  CHECK_THROWS_WITH(weights.find("position_ids")->read(0, two),
                    ContainsSubstring("pytorch_model.bin: tensor \"position_ids\" holds I64"));
  for (const std::int64_t first : {-1, 4, 6}) {
    CHECK_THROWS_WITH(weights.find("dense.bias")->read(first, two), ContainsSubstring("has 5 elements"));
  }
}

TEST_CASE("a legacy file from Python 2 loads, and its views stay inside their storage", "[checkpoint]") {
  const test::TemporaryFolder folder;
  write_file(folder / "pytorch_model.bin", legacy_view("K\x01\x8A\x01\x03\x85K\0\x85"s));
  CHECK(values_of(*Weights::open(folder.path()).find("w")) == std::vector<float>{2, 2, 2});

  const std::string huge = "\x8A\x06\0\0\0\0\0\x40"s;  // 2^46
  const auto [view, cause] = GENERATE_COPY(table<std::string, std::string>({
      {"K\x01K\x02\x85K\x01\x85", "reaches past its storage"},
      {"K\0K\x02\x85K\x02\x85"s, "reaches past its storage"},
      {"K\0"s + huge + "\x85" + huge + "\x85", "reaches past its storage"},
      {"K\0"s + huge + huge + "\x86K\0K\0\x86"s, "impossible shape"},
      {"K\x01K\x02\x85\x8A\x01\xFF\x85", "impossible size -1"},
      {"K\0K\x02\x85)"s, "a stride per dimension"},
  }));
  CHECK_THAT(refusal_of("pytorch_model.bin", legacy_view(view)), ContainsSubstring(cause));
}

TEST_CASE("what torch.save wrote is refused unless it is a plain state dict", "[checkpoint]") {
  const auto [folder, cause] = GENERATE(table<std::string, std::string>({
      {"call", "asks for \"print\""},
      {"module", "asks for \"Linear\""},
      {"nested", "save model.state_dict() itself"},
      {"expanded", "expands 1 stored elements"},
      {"compressed", "is compressed"},
  }));
  CHECK_THAT(refusal_of(test::fixture("weights/refused/" + folder)), ContainsSubstring(cause));
}

TEST_CASE("a malformed or endless pickle is refused", "[checkpoint]") {
  const auto [pickle, cause] = GENERATE(table<std::string, std::string>({
      {".", "lacks an operand"},
      {"N(\x85.", "lacks an operand"},
      {"Nt.", "lacks a mark"},
      {"h\x07.", "never stored"},
      {"}(Nu.", "do not fit their container"},
      {"N)R.", "wrong type"},
      {"X\xFF\xFF\xFF\xFF.", "4294967295 bytes are needed"},
      {"ctorch", "cut short"},
      {"\x81.", "opcode 0x81"},
      {"Nr\xFF\xFF\xFF\xFF.", "holds no dict"},
      {"}q\x01U\x01xh\x01s.", "has no tensors"},
      {"N" + std::string(500'000, '\x85') + ".", "holds no dict"},
      {std::string(formats::max_pickle_steps + 1, '('), "longer than the limit"},
  }));
  CHECK_THAT(refusal_of("pytorch_model.bin", legacy_file(pickle)), ContainsSubstring(cause));
}

TEST_CASE("a pickle cannot multiply one tensor without bound", "[checkpoint]") {
  std::string pickle = "}(U\x01wq\001ctorch._utils\n_rebuild_tensor\n("s + stored_pair + "K\0))tRq\x02"s;
  for (std::size_t i = 0; i < formats::max_pickled_tensors; ++i) pickle += "h\x01h\x02";
  CHECK_THAT(refusal_of("pytorch_model.bin", legacy_file(pickle + "u.")),
             ContainsSubstring("limit of 65536 tensors"));
}

TEST_CASE("a malformed safetensors header is refused", "[checkpoint]") {
  const auto entry = [](const std::string& name, const std::string& shape, const std::string& offsets) {
    return concat('"', name, R"(":{"dtype":"F32","shape":[)", shape, R"(],"data_offsets":[)", offsets, "]}");
  };
  const std::string first = entry("a", "1", "0,4");
  const auto [entries, cause] = GENERATE_COPY(table<std::string, std::string>({
      {first + "," + entry("b", "", "4,8") + R"(,"__metadata__":null)", "accepted"},
      {first, "4 bytes follow the last tensor"},
      {entry("a", "1", "4,8"), "follows a gap"},
      {first + "," + entry("b", "2", "0,8"), "overlaps another"},
      {first + "," + entry("a", "1", "4,8"), "two tensors are named \"a\""},
      {entry("n.gamma", "1", "0,4") + "," + entry("n.weight", "1", "4,8"),
       "two tensors are named \"n.weight\""},
      {entry("a\\nb", "3", "0,8"), "do not fit its shape"},
      {entry("a", "2", "0"), "do not fit its shape"},
      {entry("a", "1000000000000", "0,4000000000000"), "cut short"},
      {entry("a", "4294967296,4294967296", "0,0"), "impossible shape"},
      {entry("a", "18446744073709551615", "0,8"), "impossible shape"},
      {entry("a", "-2", "0,8"), "whole numbers"},
      {entry("a", "2.5", "0,8"), "whole numbers"},
      {entry("a", "2,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1", "0,8"), "more than 16 dimensions"},
      {entry(std::string(2000, 'a'), "2", "0,8"), "longer than the limit"},
      {entry("a", std::string(100'000, '['), "0,8"), "not nested as"},
      {R"("a":{"dtype":"F33","shape":[2],"data_offsets":[0,8]})", "unknown type \"F33\""},
      {R"("a":{"dtype":"F32"})", "header is corrupt"},
      {R"("a":1)", "header is corrupt"},
      {"\"a\n", "header is corrupt"},
  }));
  CHECK_THAT(refusal_of("model.safetensors", with_length("{" + entries + "}") + std::string(8, '\0')),
             ContainsSubstring(cause));
}

TEST_CASE("a file that is not weights is refused with its cause", "[checkpoint]") {
  const std::string file = GENERATE("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json");
  CHECK_THAT(refusal_of(file, ""), ContainsSubstring(file + ": the file is empty"));
  CHECK_THAT(refusal_of(file, "<!DOCTYPE html><title>Sign in</title>"),
             ContainsSubstring(file + (file.ends_with("json") ? ": parse error" : ": not a ")));
  CHECK_THAT(refusal_of(file, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 440\n"),
             ContainsSubstring(file + ": a Git LFS pointer"));

  const test::TemporaryFolder folder;
  CHECK_THAT(refusal_of(folder / "absent"), ContainsSubstring("no such folder"));
  CHECK_THAT(refusal_of(folder.path()), ContainsSubstring("has no model.safetensors"));
  std::filesystem::create_symlink("deleted", folder / file);
  CHECK_THAT(refusal_of(folder.path()), ContainsSubstring(file + ": cannot open"));
  REQUIRE(mkfifo((folder / "deleted").c_str(), 0600) == 0);
  CHECK_THAT(refusal_of(folder.path()), ContainsSubstring("not a regular file"));
}

TEST_CASE("an index names only shards beside it that hold its tensors", "[checkpoint]") {
  const test::TemporaryFolder folder;
  std::filesystem::create_directory(folder / "model");
  write_safetensors(folder / "outside.safetensors", {counting_tensor("w", {1})});
  write_safetensors(folder / "model/other.safetensors", {counting_tensor("v", {1})});
  const auto refusal_for = [&](const Json& shard) {
    write_json(folder / "model/model.safetensors.index.json", {{"weight_map", {{"w", shard}}}});
    return refusal_of(folder / "model");
  };
  CHECK_THAT(refusal_for("../outside.safetensors"), ContainsSubstring("not a file beside the index"));
  CHECK_THAT(refusal_for((folder / "outside.safetensors").string()), ContainsSubstring("not a file beside"));
  CHECK_THAT(refusal_for("absent.safetensors"), ContainsSubstring("absent.safetensors: cannot open"));
  CHECK_THAT(refusal_for("other.safetensors"), ContainsSubstring("other.safetensors: lacks tensor \"w\""));
  CHECK_THAT(refusal_for(7), ContainsSubstring("must be string"));
}

TEST_CASE("a cut file is refused, and a damaged one never leads outside itself", "[checkpoint]") {
  const std::string file =
      GENERATE("safetensors/model.safetensors", "zip/pytorch_model.bin", "legacy/pytorch_model.bin");
  const test::Parser parse = file.ends_with(".bin") ? formats::parse_torch : formats::parse_safetensors;
  const std::string whole = read_file(test::fixture("weights/" + file));
  REQUIRE(test::parses_within_bounds(parse, whole));
  CHECK_THAT(refusal_of(file.substr(file.find('/') + 1), whole.substr(0, whole.size() - 1)),
             ContainsSubstring("cut short"));

  std::mt19937 random(1);
  int cuts_accepted = 0;
  for (int round = 0; round < 400; ++round) {
    if (test::parses_within_bounds(parse, whole.substr(0, random() % whole.size()))) ++cuts_accepted;
    std::string damaged = whole;
    for (int change = 0; change <= round % 3; ++change)
      damaged[random() % whole.size()] = static_cast<char>(random());
    test::parses_within_bounds(parse, damaged);
  }
  CHECK(cuts_accepted == 0);
}

TEST_CASE("the writer's bytes are those that the format prescribes", "[checkpoint]") {
  const test::TemporaryFolder folder;
  write_safetensors(
      folder / "model.safetensors",
      {counting_tensor("z", {1, 2}, 1), counting_tensor("none", {0}), counting_tensor("a", {}, -2)});
  std::string header =
      R"({"__metadata__":{"format":"pt"},"a":{"data_offsets":[8,12],"dtype":"F32","shape":[]},)"
      R"("none":{"data_offsets":[8,8],"dtype":"F32","shape":[0]},)"
      R"("z":{"data_offsets":[0,8],"dtype":"F32","shape":[1,2]}})";
  header.resize(256 - 8, ' ');
  CHECK(read_file(folder / "model.safetensors") == with_length(header) + "\0\0\x80\x3F\0\0\0\x40\0\0\0\xC0"s);
}

TEST_CASE("saving replaces a checkpoint whole or not at all", "[checkpoint]") {
  const test::TemporaryFolder folder;
  const std::filesystem::path file = folder / "model.safetensors";
  std::filesystem::copy(test::fixture("weights/zip"), folder.path());  // Safetensors outranks it.
  write_safetensors(file, {counting_tensor("w", {2}, 1)});
  const Weights old = Weights::open(folder.path());

  const TensorToWrite failing{"x", {1}, [](std::span<float>) { fail("no values"); }};
  CHECK_THROWS_WITH(write_safetensors(file, {counting_tensor("w", {2}, 3), failing}), "no values");
  CHECK_THROWS_WITH(write_safetensors(file, {failing, failing}), ContainsSubstring("used twice"));
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 2);
  CHECK(values_of(*Weights::open(folder.path()).find("w")) == std::vector<float>{1, 2});

  write_safetensors(file, {counting_tensor("w", {2}, 5)});
  CHECK(values_of(*Weights::open(folder.path()).find("w")) == std::vector<float>{5, 6});
  CHECK(values_of(*old.find("w")) == std::vector<float>{1, 2});
}

TEST_CASE("threads read and release one tensor, which then leaves memory", "[checkpoint]") {
  const test::TemporaryFolder folder;
  write_safetensors(folder / "model.safetensors", {counting_tensor("w", {1024, 2048})});
  const Weights weights = Weights::open(folder.path());
  const StoredTensor& tensor = *weights.find("w");
  CHECK(resident_kib(weights.source()) == 0);
  std::vector<float> expected(static_cast<std::size_t>(tensor.size()));
  std::ranges::iota(expected, 0);
  CHECK((values_of(tensor) == expected));
  CHECK(resident_kib(weights.source()) >= 8192);

  std::vector<std::future<bool>> readers(4);
  for (std::future<bool>& reader : readers) {
    reader = std::async(std::launch::async, [&] {
      const bool same = values_of(tensor) == expected;
      tensor.release();
      return same;
    });
  }
  for (std::future<bool>& reader : readers) CHECK(reader.get());
  CHECK(resident_kib(weights.source()) == 0);
}

}  // namespace
}  // namespace legere
