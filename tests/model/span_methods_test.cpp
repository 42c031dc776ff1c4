// Boundaries, the global softmax, several documents and calibration, on whole pipelines.
#include "tiny_models.hpp"

namespace legere::test {
namespace {

using ExactReader = Pipeline<AutoEncoder, Span, Cpu<Fp64>>;
using GlobalReader = ExactReader::with<GlobalSoftmax>;

/// Its answer is the fourth piece.
SpanExample in_pieces() {
  SpanExample example = tiny_span().front();
  example.boundaries = {{0, 13}, {14, 32}, {56, 65}, {159, 171}, {172, 192}};
  return example;
}

/// The tiny BERT with the end's weights copied from the start's. A span of one token then scores twice that
/// token's logit, in the window where it is highest.
void write_symmetric_head(const std::filesystem::path& to) {
  copy_changed("bert", to, [](std::string& name, std::vector<double>& values) {
    if (name.starts_with("qa_outputs"))
      std::copy_n(values.begin(), values.size() / 2, values.begin() + values.size() / 2);
  });
}

/// -ln softmax over `scores`, at `gold`.
double surprise(const std::map<std::size_t, double>& scores, std::size_t gold) {
  double sum = 0;
  for (const auto& [place, score] : scores) sum += std::exp(score);
  return std::log(sum) - scores.at(gold);
}

}  // namespace

TEST_CASE("answers keep to the boundaries, and an edge's logit pools those of its piece") {
  const TemporaryFolder folder;
  write_symmetric_head(folder / "model");
  SpanExample example = tiny_span()[1];
  example.boundaries = {{0, 10}, {11, 21}, {30, 46}};
  const Span single_tokens{.max_answer_length = 1, .whole_words = false, .boundaries = Boundaries::none};
  std::vector<double> masses(3);
  for (const Candidate& token :
       ExactReader::load(folder / "model", single_tokens).predict(example, {.top_k = 100}).spans) {
    for (std::size_t piece = 0; piece < 3; ++piece) {
      if (token.start >= example.boundaries[piece].begin && token.end <= example.boundaries[piece].end)
        masses[piece] += std::exp(token.score / 2);
    }
  }
  // A question on the same text without boundaries comes first, and must not lend it its passage.
  const std::vector examples{tiny_span()[1], example};
  const std::vector<Candidate> found =
      ExactReader::load(folder / "model").predict(examples, {.top_k = 100})[1].spans;
  REQUIRE(found.size() == 6);
  for (const Candidate& span : found) {
    const auto mass = [&](std::size_t edge, std::size_t TextRange::* side) {
      return masses.at(std::ranges::find(example.boundaries, edge, side) - example.boundaries.begin());
    };
    CHECK_THAT(
        span.score,
        WithinAbs(std::log(mass(span.start, &TextRange::begin) * mass(span.end, &TextRange::end)), 1e-9));
  }
}

TEST_CASE("boundaries that do not fit their text or their answer are refused") {
  const auto model = ExactReader::load(tiny("bert"));
  SpanExample example = in_pieces();
  example.id = "q";
  example.boundaries = {{0, 193}};
  CHECK_THROWS_WITH(model.predict(example),
                    "example \"q\": the boundaries [0, 193] are not a piece of a text of 192 characters");
  example.boundaries = {{0, 13}};
  CHECK_THROWS_WITH(model.check_for_training(std::vector{example}),
                    ContainsSubstring("outside the example's boundaries"));
}

TEST_CASE("under sentence boundaries a model learns the answer's whole sentence, and is saved with them") {
  using Reader = Pipeline<Bert<>, Span>;
  auto model = Reader::load(tiny("bert"), Span{.boundaries = Boundaries::sentences});
  model.fit(tiny_span(), {.epochs = 40, .learning_rate = 5e-3, .dropout = 0});
  const TemporaryFolder folder;
  model.save(folder.path());
  const std::vector<Answer> answers = Reader::load(folder.path()).predict(tiny_span());
  CHECK(answers[0].text == "Tickets are sold at the red café near the lighthouse.");
  CHECK(answers[1].text == "Bees visit the garden in May.");
  CHECK_FALSE(answers[2].found());
}

TEST_CASE("the global softmax is one softmax over the tokens of all windows and documents") {
  const TemporaryFolder folder;
  write_symmetric_head(folder / "model");
  SpanExample example = tiny_span().front();
  example.answers = {{{"the", 159}}};
  example.other_documents = {{tiny_span().back().context}};
  const auto model = GlobalReader::load(folder / "model", Span{.max_answer_length = 1, .whole_words = false},
                                        GlobalSoftmax{.max_length = 50, .overlap = 10});
  const Answer answer = model.predict(example, {.top_k = 1000});
  std::map<std::size_t, double> logits{{9999, answer.no_answer_score / 2}};
  for (const Candidate& span : answer.spans) logits[1000 * span.document + span.start] = span.score / 2;
  REQUIRE(model.survey(std::vector{example}).front().windows > 2);
  CHECK_THAT(model.gradients(std::vector{example}).loss, WithinAbs(surprise(logits, 159), 1e-9));
}

TEST_CASE("gradients under boundaries and the global softmax match finite differences") {
  std::vector<SpanExample> examples = tiny_span();
  examples[0] = in_pieces();
  examples[1].other_documents = {{"Wasps visit too."}};
  CHECK(ExactReader::load(tiny("roberta")).check_gradients(examples).error < 1e-5);
  CHECK(GlobalReader::with<BiTempered>::load(tiny("roberta")).check_gradients(examples).error < 1e-5);
}

TEST_CASE("one question over several documents gets the best of their spans, each with its own score") {
  const auto model = ExactReader::load(tiny("albert"));
  SpanExample all = in_pieces();
  all.other_documents = {{""}, {tiny_span().back().context}, {"Ünder the 東京 tower.", {{6, 12}}}};
  std::vector<Candidate> expected = model.predict(in_pieces(), {.top_k = 30}).spans;
  for (std::size_t document = 1; const auto& [text, boundaries] : all.other_documents) {
    for (Candidate span :
         model.predict({.question = all.question, .context = text, .boundaries = boundaries}, {.top_k = 30})
             .spans) {
      span.document = document;
      expected.push_back(span);
    }
    ++document;
  }
  std::ranges::sort(expected, std::greater{}, &Candidate::score);
  const Answer answer = model.predict(all, {.top_k = 30});
  REQUIRE(answer.spans.size() == 30);
  for (std::size_t i = 0; i < 30; ++i) {
    CHECK(answer.spans[i].place() == expected[i].place());
    CHECK(answer.spans[i].text == expected[i].text);
    CHECK_THAT(answer.spans[i].score, WithinAbs(expected[i].score, 1e-12));
  }
}

TEST_CASE(
    "training calibrates on its dev set; that is saved, keeps the order, and ends with further training") {
  using Reader = Pipeline<Bert<>, Span>;
  const TemporaryFolder folder;
  const FitOptions options{
      .epochs = 2, .learning_rate = 1e-3, .folder = {.path = folder.path(), .reuse = true}};
  auto model = Reader::load(tiny("bert"));
  const FitReport report = model.fit(tiny_span(), tiny_span(), options);
  REQUIRE(model.settings().contains("temperature"));
  CHECK(Reader::load(folder.path()).settings() == model.settings());
  CHECK(model.evaluate(tiny_span()).f1 == report.kept->score);
  auto again = Reader::load(tiny("bert"));
  again.fit(tiny_span(), tiny_span(), options);
  CHECK(again.settings() == model.settings());

  auto raw = model;
  raw.fit(tiny_span(), {.learning_rate = 0});
  CHECK_FALSE(raw.settings().contains("temperature"));
  for (const SpanExample& example : tiny_span()) {
    const Answer answer = model.predict(example, {.top_k = 30});
    CHECK(std::ranges::equal(answer.spans, raw.predict(example, {.top_k = 30}).spans, {}, &Candidate::bytes,
                             &Candidate::bytes));
    CHECK(std::ranges::is_sorted(answer.spans, std::greater{}, &Candidate::confidence));
    CHECK(answer.confidence != raw.predict(example).confidence);
    CHECK(answer.confidence == model.predict(example).confidence);
    CHECK(answer.text == model.predict(example).text);
  }
  raw.calibrate(tiny_span());
  CHECK(raw.settings() == model.settings());
}

TEST_CASE("a model or a run that names no boundaries goes on without them") {
  using Reader = Pipeline<Bert<>, Span>;
  const TemporaryFolder folder;
  const std::vector examples{in_pieces()};
  const auto fit = [&](const Span& head, const char* name, int stop_at) {
    auto model = Reader::load(tiny("bert"), head);
    return model.fit(examples,
                     {.epochs = 4, .folder = {folder / name}, .should_stop = [&] { return --stop_at == 0; }});
  };
  const auto forget_boundaries = [](const std::filesystem::path& file, const char* pointer) {
    Json saved = read_json(file);
    saved[Json::json_pointer(pointer)].erase("boundaries");
    write_json(file, saved);
  };
  const Span plain{.boundaries = Boundaries::none};
  CHECK_THROWS_AS(fit(plain, "old", 5), Interrupted);
  forget_boundaries(folder / "old/legere-run/run.json", "/identity");
  CHECK_THROWS_WITH(fit({.boundaries = Boundaries::given}, "old", 0),
                    ContainsSubstring("boundaries was \"none\""));
  const std::vector<double> resumed = fit({}, "old", 0).losses;
  CHECK(resumed == fit(plain, "whole", 0).losses);
  CHECK(resumed != fit({}, "new", 0).losses);
  forget_boundaries(folder / "new/legere.json", "");
  CHECK(Reader::load(folder / "new").settings()["boundaries"] == "none");
}

}  // namespace legere::test
