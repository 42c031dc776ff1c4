// A libFuzzer target for tokenizer files. An input is a folder: each file starts with a form feed and a
// digit, which picks its name. Its seeds are in fixtures/tokenizers/seeds.
#include <array>
#include <fstream>
#include <sstream>

#include "legere/text/tokenizer.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

void unpack(const std::string& input, const TemporaryFolder& folder) {
  constexpr std::array names{"tokenizer.json", "tokenizer_config.json",   "vocab.txt",        "vocab.json",
                             "merges.txt",     "special_tokens_map.json", "added_tokens.json"};
  for (const char* name : names) std::filesystem::remove(folder / name);
  std::istringstream files(input);
  for (std::string file; std::getline(files, file, '\f');) {
    if (!file.empty())
      std::ofstream(folder / names[static_cast<unsigned char>(file[0] - '0') % names.size()])
          << file.substr(1);
  }
}

/// A tokenizer that loads gives ids within its vocabulary, and offsets within the text.
void encode_with(const Tokenizer& tokenizer) {
  const std::string text = " The cafe\u0301's \uFB01rst\tlamp: 灯台 😀 [SEP] <mask> a\u00ADb  ``x''";
  const Encoding encoding = tokenizer.encode(text);
  for (std::size_t i = 0; i < encoding.ids.size(); ++i) {
    const TextRange range = encoding.offsets.at(i);
    if (encoding.ids[i] < 0 || std::cmp_greater_equal(encoding.ids[i], tokenizer.vocabulary_size()) ||
        range.begin > range.end || range.end > text.size())
      throw std::logic_error("a token leaves its vocabulary or its text");
  }
}

}  // namespace
}  // namespace legere::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const legere::test::TemporaryFolder folder;
  legere::test::unpack({data, data + size}, folder);
  try {
    legere::test::encode_with(legere::Tokenizer::load(folder.path()));
  } catch (const legere::Error&) {
    return 0;
  }
  return 0;
}
