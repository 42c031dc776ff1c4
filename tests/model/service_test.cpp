// One loaded pipeline inside a service: shared by threads, cancelled, and given bad requests.
#include <thread>

#include "tiny_models.hpp"

namespace legere::test {
namespace {

/// Each of eight threads does `work` with its own number, several times, and must get what it gets alone.
void check_eight_threads(const std::function<std::string(int thread)>& work) {
  std::vector<std::string> found(8);
  {
    std::vector<std::jthread> threads;
    threads.reserve(found.size());
    for (int thread = 0; thread < 8; ++thread) {
      threads.emplace_back([&, thread] {
        for (int repeat = 0; repeat < 3; ++repeat) found[thread] = work(thread);
      });
    }
  }
  for (int thread = 0; thread < 8; ++thread) CHECK(found[thread] == work(thread));
}

}  // namespace

TEST_CASE("one pipeline serves eight threads, each with its own options, with the serial results") {
#ifdef __SANITIZE_THREAD__
  const int threads = 1;  // ThreadSanitizer cannot see the barriers inside an OpenMP runtime.
#else
  const int threads = GENERATE(1, 2);
#endif
  const auto folder = tiny(GENERATE("bert", "roberta", "albert"));
  const auto reader = Pipeline<AutoEncoder, Span>::load(folder, Cpu<>{threads});
  const std::vector<SpanExample> questions = tiny_span();
  check_eight_threads([&](int thread) {
    const PredictOptions options{.top_k = 1 + thread, .disjoint = thread % 2 == 0};
    return predictions_as_text(questions, reader.predict(questions, options), PredictionFormat::jsonl, 8);
  });

  // The threads race to pack its weights.
  const auto chooser = Pipeline<AutoEncoder, MaskedLm, Cpu<Int8>>::load(folder, Cpu<Int8>{threads},
                                                                        LoadOptions{.for_training = true});
  const std::vector<ClozeExample> blanks = tiny_cloze();
  check_eight_threads([&](int) { return predictions_as_text(blanks, chooser.predict(blanks)); });
}

#ifndef __SANITIZE_THREAD__
TEST_CASE(
    "cores that each take their own sequences give one core's results, and only the caller's is asked to "
    "stop") {
  const auto check = []<class H, class I, class B>(H, I, B backend) {
    auto examples = tiny_examples<H>();
    std::string text;
    while (text.size() < 6'000) text += examples.back().context.view();
    examples.back().context = text;
    const auto alone = load_tiny<H, B, I>(tiny("electra"), backend).predict(examples);
    backend.threads = 3;
    const auto caller = std::this_thread::get_id();
    const auto on_another_thread = [&] { return std::this_thread::get_id() != caller; };
    const auto together =
        load_tiny<H, B, I>(tiny("electra"), backend).predict(examples, {.should_stop = on_another_thread});
    CAPTURE(H::name, I::name);
    CHECK(largest_difference(outputs_of(together), outputs_of(alone)) <=
          (std::is_same_v<B, Cpu<Int8>> ? 0 : 1e-5));
  };
  REQUIRE(Cpu<Int8>{3}.open()->info().lanes == 3);
  check(Span{}, SlidingWindow{}, Cpu<Int8>{1});
  check(Span{}, SlidingWindow{}, Cpu<Fp32>{1});
  check(Discriminator{}, WindowMin{}, Cpu<Int8>{1});
  check(Discriminator{}, SharedPassage{}, Cpu<Int8>{1});
}
#endif

TEST_CASE("a batch holds fewer short questions when each has a vocabulary's worth of logits") {
  const Checkpoint checkpoint = Checkpoint::open(tiny("bert"));
  nn::Architecture architecture = AnyEncoder::of(AutoEncoder{}).describe(checkpoint.config);
  architecture.shape.vocabulary = 51'200;
  const auto load_under = [&](const AnyHead& head, std::size_t tokens) {
    const nn::Model model(architecture, head.network);
    const auto device = Cpu<Fp32>{1}.open();
    return Runner(*device, model, {}, {2048}).load_of({.ids = TokenIds(tokens), .read = {1, 3}});
  };
  CHECK(load_under(*ClozeHeads::find("masked-lm"), 10) == 200);
  CHECK(load_under(*ClozeHeads::find("masked-lm"), 300) == 300);
  CHECK(load_under(*ClozeHeads::find("discriminator"), 10) == 10);
}

TEST_CASE("a caller can cancel in the middle of one long passage, and the pipeline goes on working") {
  const auto reader = load_tiny<Span>(tiny("bert"), Cpu<Fp32>{2});
  const SpanExample ordinary = tiny_span().front();
  const double score = reader.predict(ordinary).score;
  std::string text;
  while (text.size() < 100'000) text += ordinary.context.view();
  int asked = 0;
  CHECK_THROWS_AS(
      reader.predict({.question = "Who?", .context = text}, {.should_stop = [&] { return ++asked == 3; }}),
      Interrupted);
  CHECK(asked == 3);
  CHECK(reader.predict(ordinary).score == score);
}

TEST_CASE("a malformed example can get an error of its own, which is never scored or submitted") {
  const auto model = load_tiny<Discriminator>(tiny("bert"));
  const ClozeExample good = tiny_cloze().back();
  const std::vector<ClozeExample> examples{{"none", "No blank.", "text", {"a", "b"}, 0},
                                           good,
                                           {"two", "@placeholder @placeholder", "text", {"a", "b"}, 0},
                                           {"bytes", "@placeholder", "caf\xE9", {"a", "b"}, 0}};
  CHECK_THROWS_WITH(model.predict(examples), ContainsSubstring("example \""));
  for (const auto& choices : {model.predict(examples, {.keep_going = true}),
                              Ensemble(model, model).predict(examples, {.keep_going = true})}) {
    CHECK(choices[0].error == "example \"none\": the question has no @placeholder");
    CHECK(choices[1].error.empty());
    CHECK(choices[1].logits == model.predict(good).logits);
    CHECK_THAT(choices[2].error, ContainsSubstring("more than one"));
    CHECK_THAT(choices[3].error, ContainsSubstring("not UTF-8"));
    CHECK_THROWS_WITH(model.score(examples, choices), choices[0].error);
    CHECK_THROWS_WITH(predictions_as_text(examples, choices, PredictionFormat::recam), choices[0].error);
  }
}

TEST_CASE(
    "equal options score alike and the first is chosen, and an empty passage leaves the question to decide") {
  const auto model = load_tiny<Discriminator>(tiny("bert"), Cpu<Fp64>{});
  const Choice equal = model.predict({.question = "It is @placeholder .", .options = {"red", "red"}});
  CHECK(equal.index == 0);
  CHECK(equal.logits[0] == equal.logits[1]);
  const Choice unequal = model.predict({.question = "It is @placeholder .", .options = {"red", "old"}});
  CHECK(unequal.logits[0] != unequal.logits[1]);
}

TEST_CASE("the names of control tokens in a question or a passage are read as words") {
  const auto reader = load_tiny<Span>(tiny("bert"), Cpu<Fp64>{});
  CHECK(reader.predict({.question = "Who [SEP]?", .context = "Bees [MASK] visit"}).score ==
        reader.predict({.question = "Who [ sep ]?", .context = "Bees [ mask ] visit"}).score);
}

TEST_CASE("an answer, its scores and abstention depend neither on top-k nor on other documents") {
  const auto reader =
      Pipeline<Bert<>, Span, Cpu<Fp64>>::load(tiny("bert"), Span{.no_answer = GENERATE(false, true)});
  const std::vector<SpanExample> examples = tiny_span();
  const std::vector<Answer> together = reader.predict(examples, {.top_k = 50});
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const Answer alone = reader.predict(examples[i]);
    CHECK(alone.bytes == together[i].bytes);
    CHECK_THAT(alone.score, WithinAbs(together[i].score, 1e-12));
    CHECK_THAT(alone.confidence, WithinAbs(together[i].confidence, 1e-12));
  }
}

}  // namespace legere::test
