// Choosing the word for a blank with a masked language model (PET: Schick and Schütze 2020; the baseline of
// Wang et al. 2021, section 5.1).
//
// The blank holds one mask for each piece o_j of the option, and q_j is the softmax over the whole vocabulary
// at mask j. Options of equal length share one pass.
//
//     logit = s(o) = Σ_j ln q_j(o_j)
//
// Wang et al. train on the gold option alone, and PET on all options, from one pass with the longest one's
// masks:
//
//     L = -mean_j ln q_j(gold_j)              L = Σ_(o ≠ gold) max(0, 1 - s(gold) + s(o))
//
// Where every option is one piece, PET takes the cross-entropy over the options in place of that hinge.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "legere/heads/head.hpp"

namespace legere {

struct MaskedLm {
  enum class Objective : std::uint8_t { gold, all_options };
  static constexpr std::array objective_names{"gold", "all-options"};

  Objective objective = Objective::gold;

  static constexpr std::string_view name = "masked-lm";
  static constexpr Decision decision = Decision::multi_class;
  static constexpr bool higher_is_better = true;
  static constexpr bool shares_longest_probe = true;

  Json record() const { return {{"objective", json_of(objective_names, objective)}}; }

  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    const nn::MaskedLmLayout& names = a.masked_lm;
    const Shape& shape = a.shape;
    nn::Chain layers;
    layers.add(nn::Linear(table, {names.dense}, shape.hidden, shape.embedding, names.activation));
    layers.add(nn::LayerNorm(table, names.norm, shape.embedding, a.norm_epsilon));

    // The bias has two names. When the decoder is tied, the head's own is the trained one.
    const std::string decoder_bias = names.decoder + ".bias";
    const nn::Parameter weight{.names = {a.tied_decoder ? a.word_table() : names.decoder + ".weight"},
                               .rows = shape.vocabulary,
                               .columns = shape.embedding};
    const nn::Parameter bias{.names = {a.tied_decoder ? names.bias : decoder_bias},
                             .role = nn::Role::bias,
                             .columns = shape.vocabulary,
                             .alias = a.tied_decoder ? decoder_bias : names.bias};
    layers.add(nn::Linear(table, weight, bias).as_logits());
    return layers;
  }

  static std::string transformers_class(const nn::Architecture& /*unused*/) { return "ForMaskedLM"; }

  static Probe probe(const FilledQuestion& question, const Tokenizer& tokenizer) {
    require(tokenizer.mask_id().has_value(), "the masked-lm head needs a tokenizer with a mask token");
    Probe masked{question.ids, question.blank};
    std::ranges::fill(std::span(masked.ids).subspan(masked.read.begin, masked.read.size()),
                      *tokenizer.mask_id());
    return masked;
  }

  static double logit(const OptionOutput& output) {
    double sum = 0;
    for (std::size_t j = 0; j < output.pieces.size(); ++j) {
      sum += output.logits.log_probability(j, output.pieces[j]);
    }
    return sum;
  }

  std::vector<OptionGroup> samples(std::size_t count, std::size_t gold) const {
    return {objective == Objective::gold ? OptionGroup{gold} : all_options(count)};
  }

  double loss(std::span<const OptionOutput> group, const LossFunction& judge) const {
    return objective == Objective::gold ? loss_over_vocabulary(group.front(), judge)
                                        : loss_over_options(group, judge);
  }

 private:
  static double loss_over_vocabulary(const OptionOutput& output, const LossFunction& judge) {
    const auto& [logits, pieces, gold] = output;
    const auto count = static_cast<double>(pieces.size());
    std::vector<double> gradient(logits.width);
    double total = 0;
    for (std::size_t j = 0; j < pieces.size(); ++j) {
      total += judge(logits.row(j), pieces[j], gradient);
      for (std::size_t word = 0; word < logits.width; ++word)
        logits.gradient_at(j, word) += gradient[word] / count;
    }
    return total / count;
  }

  static double hinge(std::span<const double> scores, std::size_t gold, std::span<double> gradient) {
    double total = 0;
    for (std::size_t option = 0; option < scores.size(); ++option) {
      const double shortfall = 1 - scores[gold] + scores[option];
      if (option == gold || shortfall <= 0) continue;
      total += shortfall;
      gradient[option] += 1;
      gradient[gold] -= 1;
    }
    return total;
  }

  static double loss_over_options(std::span<const OptionOutput> group, const LossFunction& judge) {
    std::vector<double> scores(group.size());
    std::ranges::transform(group, scores.begin(), logit);
    std::vector<double> d_scores(group.size());
    const bool single_pieces =
        std::ranges::all_of(group, [](const auto& output) { return output.pieces.size() == 1; });
    const double value = (single_pieces ? judge : LossFunction(hinge))(scores, gold_among(group), d_scores);

    // The slope of ln q_j(o_j) in the logits of mask j is one_hot(o_j) - q_j.
    for (std::size_t option = 0; option < group.size(); ++option) {
      const auto& [logits, pieces, gold] = group[option];
      for (std::size_t j = 0; j < pieces.size(); ++j) {
        logits.gradient_at(j, pieces[j]) += d_scores[option];
        for (std::size_t word = 0; word < logits.width; ++word)
          logits.gradient_at(j, word) -= d_scores[option] * std::exp(logits.log_probability(j, word));
      }
    }
    return value;
  }
};

}  // namespace legere
