// Encoding: against Hugging Face's results, and the rules that hold for any text.
#include "legere/text/tokenizer.hpp"

#include <algorithm>
#include <cstddef>
#include <future>
#include <random>
#include <string>
#include <vector>

#include "text/tokenizer_support.hpp"

namespace legere::test {
namespace {

std::string random_text(std::mt19937& random) {
  static const Strings parts{"the", "keeper", "A",  "ing",   " ",      "  ",    "\n",     "\r\n",
                             "'s",  "7",      ".",  "é",     "\u0301", "海",    "🚤",     "\u00a0",
                             "ﬁ",   "İ",      "등", "<pad>", "<mask>", "[SEP]", "\u200b", "\x01"};
  std::string text;
  for (std::size_t count = random() % 12; count > 0; --count) text += parts[random() % parts.size()];
  return text;
}

}  // namespace

TEST_CASE("ids and offsets equal Hugging Face's on hard texts, under each setting", "[tokenizer]") {
  const std::string kind = GENERATE("wordpiece", "bpe", "unigram");
  const Strings texts = hard_texts();
  for (const Json& variant : tokenizer_file(kind, "expected.json")) {
    const Tokenizer tokenizer = patched_tokenizer(kind, variant["file_patch"], variant["config_patch"]);
    const bool is_cased_unigram = kind == "unigram" && !variant["config_patch"].value("do_lower_case", true);
    for (std::size_t i = 0; i < texts.size(); ++i) {
      // Here the reference spells control ids out of plain text.
      if (is_cased_unigram && texts[i].starts_with("[CLS]")) continue;
      INFO(kind << ", " << variant["name"] << ", text " << i);
      const Encoding encoding = tokenizer.encode(texts[i]);
      Json offsets = Json::array();
      for (const TextRange range : to_code_points(texts[i], encoding.offsets)) {
        offsets.push_back({range.begin, range.end});
      }
      CHECK(encoding.ids == variant["ids"][i].get<TokenIds>());
      CHECK(offsets.dump() == variant["offsets"][i].dump());
    }
  }
}

TEST_CASE("each family has its template, mask and size", "[tokenizer]") {
  for (const char* kind : {"wordpiece", "unigram"}) {
    const Tokenizer tokenizer = patched_tokenizer(kind);
    CHECK(tokenizer.pair_template() == PairTemplate{{2}, {3}, {3}, 1});
    CHECK(tokenizer.mask_id() == 4);
    CHECK(tokenizer.vocabulary_size() == tokenizer_file(kind)["model"]["vocab"].size());
  }
  const Tokenizer bpe = patched_tokenizer("bpe");
  CHECK(bpe.pair_template() == PairTemplate{{0}, {2, 2}, {2}, 0});
  CHECK(bpe.mask_id() == 399);
  CHECK(bpe.vocabulary_size() == 400);
}

TEST_CASE("the names of control tokens are plain text", "[tokenizer]") {
  const std::string kind = GENERATE("wordpiece", "bpe", "unigram");
  const Tokenizer tokenizer =
      patched_tokenizer(kind, Json::object(), {{"do_lower_case", GENERATE(true, false)}});
  const Json file = tokenizer_file(kind);
  for (const Json& token : file["added_tokens"]) {
    const auto name = token["content"].get<std::string>();
    CAPTURE(kind, name);
    const TokenIds ids = tokenizer.encode(name).ids;
    CHECK(ids.size() > 1);
    // Cased, the capitals of [UNK] have no pieces, so that id is a fair result.
    if (name != "[UNK]") CHECK(std::ranges::count(ids, token["id"].get<int>()) == 0);
  }
}

TEST_CASE("a control token that is also an ordinary word is never produced", "[tokenizer]") {
  const std::string kind = GENERATE("wordpiece", "bpe", "unigram");
  const char* piece = kind == "wordpiece" ? "the" : (kind == "bpe" ? "Ġthe" : "▁the");
  const TokenIds plain = patched_tokenizer(kind).encode(" the").ids;
  REQUIRE(plain.size() == 1);
  const TokenIds ids =
      patched_tokenizer(kind, Json::object(), {{"extra_special_tokens", Json::array({piece})}})
          .encode(" the")
          .ids;
  CHECK(ids.size() > 1);
  CHECK(std::ranges::count(ids, plain[0]) == 0);
}

TEST_CASE("offsets are ordered, on character boundaries, and cover every visible character", "[tokenizer]") {
  const std::string kind = GENERATE("wordpiece", "bpe", "unigram");
  const Tokenizer tokenizer =
      patched_tokenizer(kind, Json::object(), {{"add_prefix_space", GENERATE(true, false)}});
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    const std::string text = random_text(random);
    CAPTURE(kind, text);
    const Encoding encoding = tokenizer.encode(text);
    REQUIRE(encoding.ids.size() == encoding.offsets.size());
    REQUIRE(std::ranges::is_sorted(encoding.offsets, {}, &TextRange::begin));
    std::string uncovered = text;
    for (const TextRange range : encoding.offsets) {
      REQUIRE((range.begin <= range.end && range.end <= text.size()));
      REQUIRE((starts_code_point(text[range.begin]) && starts_code_point(text[range.end])));
      uncovered.replace(range.begin, range.size(), range.size(), ' ');
    }
    REQUIRE(uncovered.find_first_not_of(" \r\n\x01\u0301\u00a0\u200b") == std::string::npos);
  }
}

TEST_CASE("a word keeps its first letter wherever it stands", "[tokenizer]") {
  const std::string kind = GENERATE("wordpiece", "bpe", "unigram");
  Json tokens = tokenizer_file(kind)["added_tokens"];
  tokens.push_back({{"id", 400}, {"content", "<turn>"}});
  const Tokenizer tokenizer =
      patched_tokenizer(kind, {{"added_tokens", tokens}}, {{"add_prefix_space", GENERATE(true, false)}});
  for (const std::string before : {"", "a ", "a\n", "a  ", "é\t", "<turn>", "\x01\x02"}) {
    CAPTURE(kind, before);
    const auto offsets = tokenizer.encode(before + "the").offsets;
    CHECK(
        std::ranges::any_of(offsets, [&](TextRange r) { return r.begin == before.size() && r.size() > 0; }));
    CHECK(offsets.back().end == before.size() + 3);
  }
}

TEST_CASE("text that is not UTF-8 is refused with its position", "[tokenizer]") {
  const Tokenizer tokenizer = patched_tokenizer(GENERATE("wordpiece", "bpe", "unigram"));
  for (const char* text : {"the\xE9 end", "the\x80", "the\xE6\xB5", "the\xC0\x80", "the\xED\xA0\x80"}) {
    CHECK_THROWS_WITH(tokenizer.encode(text), ContainsSubstring("not UTF-8 at byte 3"));
  }
}

// Anything quadratic in these would run for many minutes.
TEST_CASE("a word of a megabyte is encoded whole", "[tokenizer]") {
  const Tokenizer tokenizer = patched_tokenizer(GENERATE("wordpiece", "bpe", "unigram"));
  const std::string word = repeated("the", 350'000);
  const Encoding encoding = tokenizer.encode(word);
  CHECK(encoding.offsets.front().begin == 0);
  CHECK(encoding.offsets.back().end == word.size());
  for (const std::string part : {" ", "\u0301", "\U0001D16D\U0001D165", "\U0001F1EE"}) {
    const std::string text = "a" + repeated(part, 200'000 / part.size()) + "a";
    CHECK(tokenizer.encode(text).offsets.back().end == text.size());
  }
}

TEST_CASE("eight threads that share a tokenizer get the serial results", "[tokenizer]") {
  const Tokenizer tokenizer = patched_tokenizer(GENERATE("wordpiece", "bpe", "unigram"));
  const auto work = [tokenizer](unsigned seed) {
    std::mt19937 random(seed);
    std::vector<TokenIds> results(200);
    for (TokenIds& ids : results) ids = tokenizer.encode(random_text(random)).ids;
    return results;
  };
  std::vector<std::future<std::vector<TokenIds>>> threads(8);
  for (unsigned seed = 0; seed < 8; ++seed) threads[seed] = std::async(std::launch::async, work, seed);
  for (unsigned seed = 0; seed < 8; ++seed) CHECK(threads[seed].get() == work(seed));
}

TEST_CASE("byte ranges convert to code points in any order", "[tokenizer]") {
  const std::string text = repeated("aé海🚤", 10);  // Ten bytes for four characters.
  const std::vector<TextRange> bytes{{96, 100}, {0, 0}, {1, 3}, {13, 46}, {16, 80}};
  CHECK(to_code_points(text, bytes) == std::vector<TextRange>{{39, 40}, {0, 0}, {1, 2}, {6, 19}, {7, 32}});
  CHECK_THROWS_WITH(to_code_points("short", bytes), ContainsSubstring("past the end"));
}

TEST_CASE("the released vocabularies have their published ids", "[tokenizer][data]") {
  if (public_data().empty()) SKIP("LEGERE_DATA is not set");
  const auto check = [](const char* name, std::size_t size, int mask, const PairTemplate& pair,
                        const TokenIds& hello_world) {
    const Tokenizer tokenizer = Tokenizer::load(public_data() / "tokenizers" / name);
    CHECK(tokenizer.vocabulary_size() == size);
    CHECK(tokenizer.mask_id() == mask);
    CHECK(tokenizer.pair_template() == pair);
    CHECK(tokenizer.encode("Hello world").ids == hello_world);
    CHECK(covered_text(tokenizer, "Hello world") == Strings{"Hello", "world"});
    const TemporaryFolder folder;
    tokenizer.save(folder.path());
    check_same_tokenizer(Tokenizer::load(folder.path()), tokenizer);
  };
  check("wordpiece-uncased", 30522, 103, {{101}, {102}, {102}, 1}, {7592, 2088});
  check("roberta", 50265, 50264, {{0}, {2, 2}, {2}, 0}, {31414, 232});
  check("albert", 30000, 4, {{2}, {3}, {3}, 1}, {10975, 126});
}

}  // namespace legere::test
