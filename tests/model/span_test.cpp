// Windows and span decoding.
#include <map>
#include <thread>

#include "tiny_models.hpp"

namespace legere::test {
namespace {

const std::string mixed_text =
    "Café, naïve cafe\u0301 and  two spaces.\nNew line: 東京タワーは高い。 Smile 😀👍🏽 now, re-entry at "
    "12:30 (sharp)!";

std::shared_ptr<const TokenizedPassage> tokenized(const std::string& kind, const std::string& text,
                                                  bool whole_words = true) {
  return std::make_shared<const TokenizedPassage>(Tokenizer::load(fixture("tokenizers/" + kind)), text,
                                                  whole_words);
}

/// Logits for a window whose first token is row 1.
struct FakeWindow {
  TokenRange tokens;
  std::vector<double> values = std::vector<double>(2 * (tokens.size() + 1));

  double& at(std::size_t token, std::size_t side) { return values[2 * (token - tokens.begin + 1) + side]; }
  void add_to(SpanDecoder& decoder) const { decoder.add_window({.values = values, .width = 2}, tokens, 1); }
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
    const SpanDecoder::Rules rules{.max_answer_length = 1 + seed * 2, .top_k = seed % 2 == 0 ? 3U : 40U};
    SpanDecoder decoder(passage, rules);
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
    SpanDecoder decoder(passage, {});
    window.add_to(decoder);
    CHECK(decoder.finish().text == gold);
  }
}

TEST_CASE("answers keep to whole words unless told not to, but a word of unspaced script is one character") {
  const auto answer_at_token = [](const std::string& text, std::size_t token, bool whole_words) {
    const auto passage = tokenized("wordpiece", text, whole_words);
    FakeWindow window{{0, passage->ids().size()}};
    window.at(token, 0) = window.at(token, 1) = 10;
    SpanDecoder decoder(passage, {});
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
    SpanDecoder decoder(passage, {.no_answer = no_answer, .top_k = 5});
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

TEST_CASE("an empty or blank passage has no answer, and leaves its batch mates alone") {
  const auto reader = load_tiny<Span>(tiny(GENERATE("bert", "roberta", "albert")));
  const SpanExample ordinary = tiny_span().front();
  const auto answers =
      reader.predict(std::vector<SpanExample>{{.question = "Who?"}, ordinary, {.context = " \n "}});
  CHECK_FALSE(answers[0].found());
  CHECK_FALSE(answers[2].found());
  CHECK(answers[1].text == reader.predict(ordinary).text);
  CHECK_THAT(answers[1].score, WithinAbs(reader.predict(ordinary).score, 1e-5));
  CHECK(reader.predict(std::vector<SpanExample>{}).empty());
}

TEST_CASE("a question of 10,000 tokens loses its end, and the answer says so") {
  const auto reader = load_tiny<Span>(tiny("bert"));
  SpanExample example = tiny_span().front();
  CHECK_FALSE(reader.predict(example).question_cut);
  example.question += std::string(10'000, '?');
  const Answer answer = reader.predict(example);
  CHECK(answer.question_cut);
  example.question += " and what is cut does not matter";
  CHECK(reader.predict(example).score == answer.score);
}

TEST_CASE("impossible lengths are refused at load, with the legal range") {
  using Reader = Pipeline<Roberta<>, Span>;
  CHECK_THROWS_WITH(Reader::load(tiny("roberta"), SlidingWindow{.max_length = 79}),
                    "the maximum length must be from 12 to 78 tokens for this model, not 79");
  CHECK_THROWS_WITH(Reader::load(tiny("roberta"), SlidingWindow{.max_length = 44, .overlap = 31}),
                    "the overlap must be from 0 to 30 tokens at a maximum length of 44, not 31");
  CHECK_THROWS_WITH(Reader::load(tiny("roberta"), Span{.max_answer_length = 0}),
                    ContainsSubstring("at least 1 token"));
}

TEST_CASE("text that is not UTF-8 is refused with its example's id") {
  CHECK_THROWS_WITH(
      load_tiny<Span>(tiny("bert")).predict({.id = "q7", .question = "Who?", .context = "caf\xE9"}),
      "example \"q7\": the text is not UTF-8 at byte 3");
}

TEST_CASE("a passage is prepared once in any order of its questions, and let go after the last") {
  const std::vector<SpanExample> examples{{.context = "a"}, {.context = "b"}, {.context = "a"}};
  Passages<int> passages{std::span(examples)};
  int made = 0;
  const auto get = [&](std::size_t i) { return passages.get(examples[i].context, [&] { return ++made; }); };
  const std::weak_ptr<const int> first = get(0);
  CHECK(*get(1) == 2);
  CHECK(*get(2) == 1);
  CHECK(first.expired());
}

TEST_CASE("examples that are tokenized ahead, on another thread, get their own answers") {
  const std::vector<SpanExample> few = tiny_span();
  std::vector<SpanExample> many;
  for (std::size_t i = 0; i < 60; ++i) {
    many.push_back(few[i % few.size()]);
    many.back().context = std::string(4000 + i, ' ') + many.back().context.str();
  }
  const auto model = load_tiny<Span>(tiny("bert"), Cpu<Fp64>{2});
  const std::vector<Answer> together = model.predict(many);
  for (std::size_t i = 0; i < many.size(); ++i) CHECK(together[i].bytes == model.predict(many[i]).bytes);
}

TEST_CASE("one pipeline serves eight threads with the serial results") {
  const auto reader = Pipeline<Bert<>, Span>::load(tiny("bert"));
  const std::vector<SpanExample> examples = tiny_span();
  std::vector<std::vector<double>> found(8);
  {
    std::vector<std::jthread> threads;
    threads.reserve(found.size());
    for (auto& own : found) {
      threads.emplace_back([&] {
        for (int repeat = 0; repeat < 5; ++repeat) own = outputs_of(reader.predict(examples));
      });
    }
  }
  for (const auto& own : found) CHECK(own == outputs_of(reader.predict(examples)));
}

}  // namespace legere::test
