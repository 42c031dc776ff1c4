// From a span question to the sequences that the encoder reads: a window of one document in each.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "legere/data/dialogue.hpp"
#include "legere/pipeline/reading.hpp"
#include "legere/pipeline/tokenized_passage.hpp"

namespace legere {

struct SpanQuestion {
  TokenIds ids{};
  bool cut = false;
  TokenizedDocuments documents{};
  std::vector<DocumentWindow> windows{};
};

class SpanReader {
 public:
  using Cache = Passages<TokenizedPassage>;

  SpanReader(AnyLongInput long_input, const Network& network, AnswerEdges edges)
      : windowing_(std::move(long_input), Task::span, network),
        tokenizer_(network.tokenizer()),
        edges_(edges) {}

  const Windowing& windowing() const { return windowing_; }
  const AnswerEdges& edges() const { return edges_; }
  void set_boundaries(Boundaries boundaries) { edges_.boundaries = boundaries; }

  SpanQuestion prepare(const SpanExample& example, Cache& passages) const {
    return detail::naming_example(example.id, [&] {
      const auto [text, cut] = question_of(example);
      SpanQuestion question{
          tokenizer_.encode(std::string_view(text).substr(trim(text, {0, text.size()}).begin)).ids, cut};
      // A dialogue comes newest turn first, so its oldest turns are the ones cut.
      if (question.ids.size() > windowing_.longest_question()) {
        question.ids.resize(windowing_.longest_question());
        question.cut = true;
      }
      add_document(question, example.context, example.boundaries, passages);
      for (const Document& other : example.other_documents)
        add_document(question, other.text, other.boundaries, passages);
      return question;
    });
  }

  Sequence sequence(const SpanQuestion& question, DocumentWindow window) const {
    return Sequence::pair(tokenizer_.pair_template(), question.ids,
                          slice(question.documents[window.document]->ids(), window.tokens));
  }

  Index sequence_length(const SpanQuestion& question, DocumentWindow window) const {
    return static_cast<Index>(Sequence::control_tokens(tokenizer_.pair_template()) + question.ids.size() +
                              window.tokens.size());
  }

 private:
  void add_document(SpanQuestion& question, const SharedText& text, std::span<const TextRange> boundaries,
                    Cache& passages) const {
    if (edges_.boundaries != Boundaries::given) boundaries = {};
    const auto tokenize = [&] { return TokenizedPassage(tokenizer_, text, edges_, boundaries); };
    auto passage = passages.get(text, tokenize);
    // Questions on one text may each bring their own boundaries.
    if (!std::ranges::equal(passage->given_boundaries(), boundaries))
      passage = std::make_shared<const TokenizedPassage>(tokenize());
    for (const TokenRange tokens : windowing_.windows(passage->ids().size(), question.ids.size()))
      question.windows.push_back({question.documents.size(), tokens});
    question.documents.push_back(std::move(passage));
  }

  Windowing windowing_;
  Tokenizer tokenizer_;
  AnswerEdges edges_;
};

}  // namespace legere
