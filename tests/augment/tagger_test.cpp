#include "legere/augment/tagger.hpp"

#include <string>
#include <string_view>
#include <vector>

#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

std::string conllu_line(const std::string& id, const std::string& word, const std::string& tag) {
  return id + '\t' + word + "\t_\t" + tag + "\t_\t_\t_\t_\t_\t_\r\n";
}

TEST_CASE("words keep their hyphens and lose their possessives") {
  CHECK(augmenting::split_words(" BA's e-mail can't cost $5bn - 'caf\u00E9s' ") ==
        std::vector<std::string_view>{"BA", "'s", "e-mail", "can't", "cost", "$", "5bn", "-", "'",
                                      "caf\u00E9s", "'"});
}

TEST_CASE("CoNLL-U gives words and tags, without ranges and empty nodes") {
  const TemporaryFolder folder;
  write_file(folder / "a", "# text\r\n" + conllu_line("1-2", "im", "_") + conllu_line("1", "in", "ADP") +
                               conllu_line("2", "dem", "DET") + conllu_line("2.1", "ist", "AUX") + "\r\n" +
                               conllu_line("1", "#", "SYM"));
  const std::vector<TaggedSentence> sentences = read_conllu(folder / "a");
  REQUIRE(sentences.size() == 2);
  CHECK(sentences[0].words == std::vector<std::string>{"in", "dem"});
  CHECK(sentences[0].tags == std::vector{PartOfSpeech::adp, PartOfSpeech::det});
  CHECK(sentences[1].tags == std::vector{PartOfSpeech::sym});

  write_file(folder / "a", "\n" + conllu_line("1", "dog", "NN"));
  CHECK_THROWS_WITH(read_conllu(folder / "a"), ContainsSubstring("a:2: column 4 holds \"NN\""));
  write_file(folder / "a", "dog NOUN\n");
  CHECK_THROWS_WITH(read_conllu(folder / "a"), ContainsSubstring("a:1: not CoNLL-U"));
}

TEST_CASE("the default tagger knows plain English") {
  using enum PartOfSpeech;
  CHECK(Tagger().tag(std::vector<std::string>{"Labour", "plans", "to", "cut", "the", "national", "debt",
                                              "quickly", "."}) ==
        std::vector{propn, verb, part, verb, det, adj, noun, adv, punct});
}

TEST_CASE("a trained tagger tells an unseen word's part of speech from the word before") {
  using enum PartOfSpeech;
  std::vector<TaggedSentence> sentences;
  for (const char* word : {"bak", "dil", "fom", "gup", "hez"}) {
    sentences.push_back({{"ka", word}, {det, noun}});
    sentences.push_back({{"mo", word}, {pron, verb}});
  }
  const Tagger tagger(sentences);
  CHECK(tagger.tag(std::vector<std::string>{"ka", "wix"}) == std::vector{det, noun});
  CHECK(tagger.tag(std::vector<std::string>{"mo", "wix"}) == std::vector{pron, verb});
}

TEST_CASE("the taggers' accuracy on EWT test", "[data]") {
  if (public_data().empty()) SKIP("LEGERE_DATA is not set");
  const std::vector<TaggedSentence> sentences = read_conllu(public_data() / "pos/en_ewt-ud-test.conllu.gz");
  const auto accuracy = [&](const Tagger& tagger) {
    double right = 0;
    double words = 0;
    for (const TaggedSentence& sentence : sentences) {
      const std::vector<PartOfSpeech> tags = tagger.tag(sentence.words);
      for (std::size_t i = 0; i < tags.size(); ++i) right += tags[i] == sentence.tags[i] ? 1 : 0;
      words += static_cast<double>(tags.size());
    }
    return right / words;
  };
  CHECK(accuracy(Tagger(read_conllu(public_data() / "pos/en_ewt-ud-dev.conllu.gz"))) >= 0.88);
  CHECK(accuracy(Tagger()) >= 0.80);
}

}  // namespace
}  // namespace legere::test
