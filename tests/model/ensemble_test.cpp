#include "tiny_models.hpp"

namespace legere::test {

TEMPLATE_TEST_CASE("an ensemble of one, or of copies, is the model, and its members' order is irrelevant", "",
                   Discriminator, Span) {
  const auto a = load_tiny<TestType>(tiny("bert"));
  const auto b = load_tiny<TestType>(tiny("roberta"));
  const auto c = Pipeline<Albert<>, TestType>::load(tiny("albert"));
  const auto examples = tiny_examples<TestType>();
  const auto lines = [&](const auto& model) {
    return predictions_as_text(examples, model.predict(examples, {.top_k = 3}), PredictionFormat::jsonl, 3);
  };
  CHECK(lines(Ensemble(a)) == lines(a));
  CHECK(lines(Ensemble(std::vector(3, a))) == lines(a));
  CHECK(lines(Ensemble(a, b, c)) == lines(Ensemble(c, a, b)));
  CHECK(lines(Ensemble(a, b, c)) == lines(Ensemble(Ensemble(b, c), a)));
  CHECK(lines(Ensemble(a, b, c)) != lines(a));
  for (const Average rule :
       SpanHead<TestType> ? std::vector{Average::probabilities, Average::votes} : std::vector<Average>{}) {
    CHECK(lines(Ensemble(std::vector(3, a)).averaging(rule)) == lines(a));
    CHECK(lines(Ensemble(a, b, c).averaging(rule)) == lines(Ensemble(c, a, b).averaging(rule)));
  }
}

TEST_CASE("cloze members average logits under one head, and otherwise probabilities") {
  const ClozeExample example = tiny_cloze().front();
  const auto disc = load_tiny<Discriminator>(tiny("bert"));
  const auto other = load_tiny<Discriminator>(tiny("roberta"));
  const auto masked = load_tiny<MaskedLm>(tiny("bert"));
  const Choice same = Ensemble(disc, other).predict(example);
  const Choice asked = Ensemble(disc, other).averaging(Average::probabilities).predict(example);
  const Choice mixed = Ensemble(disc, masked).predict(example);
  for (std::size_t i = 0; i < example.options.size(); ++i) {
    const double own = disc.predict(example).probabilities[i];
    CHECK_THAT(same.logits[i],
               WithinAbs((disc.predict(example).logits[i] + other.predict(example).logits[i]) / 2, 1e-12));
    CHECK(same.logits[same.index] <= same.logits[i]);
    CHECK_THAT(asked.probabilities[i], WithinAbs((own + other.predict(example).probabilities[i]) / 2, 1e-12));
    CHECK_THAT(mixed.probabilities[i],
               WithinAbs((own + masked.predict(example).probabilities[i]) / 2, 1e-12));
  }
}

TEST_CASE("a span ensemble answers as its most confident member, whatever their tokenizers") {
  using Readers = Ensemble<Pipeline<Bert<>, Span>, Pipeline<Roberta<>, Span>, Pipeline<Albert<>, Span>>;
  const Readers readers = Readers::load(tiny("bert"), tiny("roberta"), tiny("albert"));
  for (const SpanExample& example : tiny_span()) {
    Answer surest;
    for (const auto& member : readers.members()) {
      if (const Answer own = member.predict(example); own.confidence > surest.confidence) surest = own;
    }
    const Answer answer = readers.predict(example);
    CHECK(answer.bytes == surest.bytes);
    CHECK(answer.confidence == surest.confidence);
    CHECK(example.context.substr(answer.bytes.begin, answer.bytes.size()) == answer.text);
  }
}

TEST_CASE("the best members are chosen on dev") {
  const auto untrained = load_tiny<Span>(tiny("bert"));
  auto trained = untrained;
  trained.fit(tiny_span(), {.epochs = 40, .learning_rate = 5e-3, .dropout = 0});
  const auto best = Ensemble(untrained, trained, untrained).best(1, tiny_span());
  CHECK(outputs_of(best.predict(tiny_span())) == outputs_of(trained.predict(tiny_span())));
  CHECK_THROWS_WITH(best.best(2, tiny_span()), "cannot choose the best 2 of 1 members");
}

TEMPLATE_TEST_CASE("saved predictions read back whole, in any order, and not for other data", "",
                   Discriminator, MaskedLm, Span) {
  const TemporaryFolder folder;
  auto examples = tiny_examples<TestType>();
  const auto model = load_tiny<TestType>(tiny("roberta"));
  write_file(folder / "p", predictions_as_text(examples, model.predict(examples, {.top_k = 2}),
                                               PredictionFormat::jsonl, 2));
  const auto read_back = [&] {
    return predictions_as_text(examples, read_predictions(examples, folder / "p"), PredictionFormat::jsonl,
                               2);
  };
  const std::string saved = read_file(folder / "p");
  CHECK(read_back() == saved);
  std::ranges::reverse(examples);
  CHECK(read_back().ends_with(saved.substr(0, saved.find('\n') + 1)));
  std::swap(examples.front().id, examples.back().id);
  CHECK_THROWS_WITH(read_back(), ContainsSubstring("p: example "));
  examples.front().id = "new";
  CHECK_THROWS_WITH(read_back(), ContainsSubstring("have no prediction; the first is \"new\""));
}

TEST_CASE("submissions have their tasks' layouts, and users' text stays text in them") {
  const std::vector<SpanExample> questions{{.id = "a\"1"}, {.id = "b"}};
  const std::vector<Answer> answers{{{.text = "x\ny"}}, {}};
  CHECK(Json::parse(predictions_as_text(questions, answers, PredictionFormat::squad)) ==
        Json::parse(R"({"a\"1": "x\ny", "b": ""})"));
  CHECK(Json::parse(predictions_as_text(questions, answers, PredictionFormat::dialdoc)) ==
        Json::parse(R"([{"id": "a\"1", "prediction_text": "x\ny", "no_answer_probability": 0},
                        {"id": "b", "prediction_text": "", "no_answer_probability": 1}])"));
  const auto recam = [](const std::string& id) {
    return predictions_as_text(std::vector<ClozeExample>{{.id = "0"}, {.id = id}},
                               std::vector<Choice>{{.index = 2}, {.index = 4}}, PredictionFormat::recam);
  };
  CHECK(recam("1") == "0,2\n1,4\n");
  CHECK_THROWS_WITH(recam("0"), ContainsSubstring("repeats"));
  for (const char* id : {"=1+1", " @a", "a,b", "a\nb"})
    CHECK_THROWS_WITH(recam(id), ContainsSubstring("cannot stand"));
}

}  // namespace legere::test
