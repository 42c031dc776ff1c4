// Span pipelines on odd input.
#include "tiny_models.hpp"

namespace legere::test {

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

}  // namespace legere::test
