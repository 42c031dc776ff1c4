// Windows and span decoding, on made-up logits.
#include <map>

#include "legere/core/random.hpp"
#include "legere/pipeline/span_decoder.hpp"
#include "legere/pipeline/survey.hpp"
#include "legere/task/windows.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

const std::string mixed_text =
    "Café, naïve cafe\u0301 and  two spaces.\nNew line: 東京タワーは高い。 Smile 😀👍🏽 now, re-entry at "
    "12:30 (sharp)!";

std::shared_ptr<const TokenizedPassage> tokenized(const std::string& kind, const std::string& text,
                                                  bool whole_words = true) {
  return std::make_shared<const TokenizedPassage>(Tokenizer::load(fixture("tokenizers/" + kind)), text,
                                                  AnswerEdges{whole_words});
}

/// Logits for a window whose first token is row 1.
struct FakeWindow {
  TokenRange tokens;
  std::vector<double> values = std::vector<double>(2 * (tokens.size() + 1));

  double& at(std::size_t token, std::size_t side) { return values[2 * (token - tokens.begin + 1) + side]; }
  void add_to(SpanDecoder& decoder) const {
    decoder.add_window({.values = values, .width = 2}, {0, tokens}, 1);
  }
};

}  // namespace

TEST_CASE("windows cover every token, and hold whole every run of up to overlap + 1") {
  for (std::size_t length = 0; length < 30; ++length) {
    for (std::size_t room = 1; room < 12; ++room) {
      for (std::size_t overlap = 0; overlap < room; ++overlap) {
        const std::vector<TokenRange> windows = covering_windows({length, room, overlap});
        bool sound =
            windows.back().end == length && (windows.size() == 1 || windows.rbegin()[1].end < length);
        for (std::size_t begin = 0; begin < length; ++begin) {
          const TokenRange run{begin, std::min(length, begin + overlap + 1)};
          sound = sound && std::ranges::any_of(
                               windows, [&](TokenRange w) { return w.contains(run) && w.size() <= room; });
        }
        CAPTURE(length, room, overlap);
        REQUIRE(sound);
      }
    }
  }
}

TEST_CASE("the decoder equals brute force over all legal spans of all windows") {
  const auto passage = tokenized(GENERATE("wordpiece", "bpe", "unigram"), mixed_text, GENERATE(true, false));
  const auto& tokens = passage->tokens();
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    const SpanDecoder::Rules rules{
        .max_answer_length = 1 + seed * 2, .top_k = seed % 2 == 0 ? 3U : 40U, .disjoint = seed % 3 == 2};
    SpanDecoder decoder({passage}, rules);
    std::map<TextRange, double> best;
    for (const TokenRange range : covering_windows({tokens.size(), 25, 10})) {
      FakeWindow window{range};
      // Halves, so that there are ties.
      for (std::size_t i = 0; i < window.values.size(); ++i)
        window.values[i] = std::round(4 * RandomKey{seed}[range.begin][i].normal()) / 2;
      window.add_to(decoder);
      for (std::size_t s = range.begin; s < range.end; ++s) {
        for (std::size_t e = s; e < range.end && e - s < rules.max_answer_length; ++e) {
          if (!tokens[s].may_start || !tokens[e].may_end) continue;
          double& score = best.try_emplace({tokens[s].bytes.begin, tokens[e].bytes.end}, -1e9).first->second;
          score = std::max(score, window.at(s, 0) + window.at(e, 1));
        }
      }
    }
    std::vector<std::pair<TextRange, double>> ranked(best.begin(), best.end());
    std::ranges::stable_sort(ranked, std::greater{}, &std::pair<TextRange, double>::second);
    for (std::size_t i = 0; rules.disjoint && i < ranked.size(); ++i) {
      const TextRange kept = ranked[i].first;
      std::erase_if(ranked, [&](const auto& other) {
        return other.first != kept && other.first.begin < kept.end && kept.begin < other.first.end;
      });
    }
    ranked.resize(std::min(ranked.size(), rules.top_k));

    std::vector<std::pair<TextRange, double>> found;
    for (const Candidate& span : decoder.finish().spans) {
      found.emplace_back(span.bytes, span.score);
      CHECK(span.text == mixed_text.substr(span.bytes.begin, span.bytes.size()));
      CHECK(span.start == count_code_points(mixed_text.substr(0, span.bytes.begin)));
      CHECK(span.end == span.start + count_code_points(span.text));
    }
    CHECK((found == ranked));
  }
}

TEST_CASE("a gold label fed through the decoder gives back the gold text") {
  const auto passage = tokenized(GENERATE("wordpiece", "bpe", "unigram"), mixed_text);
  for (const std::string gold : {"Café", "naïve cafe\u0301", "two spaces", "New line", "東京タワーは高い。",
                                 "😀👍🏽", "12:30", "(sharp)!"}) {
    const std::size_t begin = mixed_text.find(gold);
    const TokenRange label = passage->tokens_of({begin, begin + gold.size()}).value();
    FakeWindow window{{0, passage->ids().size()}};
    window.at(label.begin, 0) = window.at(label.end - 1, 1) = 10;
    SpanDecoder decoder({passage}, {});
    window.add_to(decoder);
    CHECK(decoder.finish().text == gold);
  }
}

TEST_CASE("answers keep to whole words unless told not to, but a word of unspaced script is one character") {
  const auto answer_at_token = [](const std::string& text, std::size_t token, bool whole_words) {
    const auto passage = tokenized("wordpiece", text, whole_words);
    FakeWindow window{{0, passage->ids().size()}};
    window.at(token, 0) = window.at(token, 1) = 10;
    SpanDecoder decoder({passage}, {});
    window.add_to(decoder);
    return decoder.finish().text;
  };
  CHECK(answer_at_token("zqxjk is odd", 0, true) == "zqxjk");
  CHECK(answer_at_token("zqxjk is odd", 0, false) == "z");
  CHECK(answer_at_token("東京都庁", 1, true) == "京");
}

TEST_CASE("no answer scores the least over the windows, and wins only where it is allowed") {
  const auto passage = tokenized("wordpiece", "a");
  const auto decode = [&](double other_null, bool no_answer) {
    SpanDecoder decoder({passage}, {.no_answer = no_answer, .top_k = 5});
    FakeWindow{{0, 1}, {5, 5, 1, 1}}.add_to(decoder);
    FakeWindow{{1, 1}, {other_null, 0}}.add_to(decoder);
    return decoder.finish();
  };
  CHECK(decode(1, true).text == "a");
  CHECK_FALSE(decode(3, true).found());
  CHECK(decode(3, true).score == 3);
  CHECK(decode(3, true).spans.size() == 1);
  CHECK(decode(3, false).text == "a");
  CHECK_THAT(decode(3, false).confidence, WithinAbs(1 / (1 + std::exp(1.0)), 1e-12));
}

TEST_CASE("an answer planted at any place comes back whole, wherever the windows fall") {
  const std::string kind = GENERATE("wordpiece", "bpe", "unigram");
  const Tokenizer tokenizer = Tokenizer::load(fixture("tokenizers/" + kind));
  const std::string gold = "zqx café";
  for (std::size_t place = 0; place <= 40; ++place) {
    std::string text;
    for (std::size_t word = 0; word <= 40; ++word)
      text += (word == place ? gold : word % 3 == 0 ? "jk" : "the") + " ";
    const auto passage = std::make_shared<const TokenizedPassage>(tokenizer, text, AnswerEdges{});
    const TokenRange label = passage->tokens_of({text.find(gold), text.find(gold) + gold.size()}).value();
    SpanDecoder decoder({passage}, {.top_k = 30});
    for (const TokenRange range :
         covering_windows({passage->ids().size(), label.size() + 4, label.size() - 1})) {
      FakeWindow window{range};
      for (std::size_t token = label.begin; token < label.end; ++token) {
        if (!range.contains({token, token + 1})) continue;
        window.at(token, 0) = token == label.begin ? 10 : 9;
        window.at(token, 1) = token + 1 == label.end ? 10 : 9;
      }
      window.add_to(decoder);
    }
    const Answer answer = decoder.finish();
    CHECK(answer.text == gold);
    for (const Candidate& span : answer.spans)
      CHECK((is_word_boundary(text, span.bytes.begin) && is_word_boundary(text, span.bytes.end)));
  }
}

TEST_CASE("the best score within reach is that of the best legal span that touches the answer") {
  const std::string text = "Ann paid Bo on re-entry to Zqxjk, at twelve sharp, with borrowed coins.";
  const auto passage = tokenized(GENERATE("wordpiece", "bpe", "unigram"), text);
  const auto& tokens = passage->tokens();
  for (const std::string gold :
       {"Ann", "re-entry to Zqxjk", "at twelve sharp, with borrowed", "xjk, at twel"}) {
    for (const std::size_t limit : {3, 8, 30}) {
      const std::vector<TokenRange> windows = covering_windows({tokens.size(), limit + 4, 2});
      double best = 0;
      for (const TokenRange window : windows) {
        for (std::size_t s = window.begin; s < window.end; ++s) {
          for (std::size_t e = s; e < std::min(window.end, s + limit); ++e) {
            if (!tokens[s].may_start || !tokens[e].may_end) continue;
            const std::string span =
                text.substr(tokens[s].bytes.begin, tokens[e].bytes.end - tokens[s].bytes.begin);
            best = std::max(
                best, detail::word_f1(detail::squad::answer_words(span), detail::squad::answer_words(gold)));
          }
        }
      }
      Survey survey;
      AnswerReach(*passage, windows, limit, survey).add({gold});
      CAPTURE(gold, limit);
      CHECK(survey.best_f1 == best);
      CHECK(survey.best_exact == (best == 1 ? 1 : 0));
    }
  }
}

}  // namespace legere::test
