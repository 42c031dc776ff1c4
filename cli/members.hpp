// The members of an ensemble: which they are, which of them are best, and how their results are combined.
#pragma once

#include <filesystem>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "model_flags.hpp"

namespace legere::cli {

/// Training in folds leaves this in place of a model. It lists the folders of the folds' models.
inline constexpr const char* ensemble_file = "ensemble.json";
inline constexpr int ensemble_format = 1;

/// `model` itself, or the models of its folds.
inline std::vector<std::string> members_of(const std::filesystem::path& model) {
  std::error_code absent;
  if (!std::filesystem::exists(model / ensemble_file, absent)) return {model.string()};
  const Config listing(model / ensemble_file);
  listing.require_format(ensemble_format);
  auto members = listing.get<std::vector<std::string>>("members", {});
  require(!members.empty(), listing.source(), ": lists no members");
  for (std::string& member : members) {
    require(!member.contains('/') && !member.starts_with('.'), listing.source(),
            ": a member must be a folder beside it");
    member = (model / member).string();
  }
  return members;
}

template <class Example>
double headline(const std::vector<Example>& examples, const ResultsFor<Example>& results) {
  return PipelineFor<Example>::score(examples, results).measures().back().value;
}

struct EnsembleFlags {
  Average average = Average::automatic;
  std::optional<int> best;
  std::string dev;

  void add_to(CLI::App& command) {
    const char* group = "Ensemble";
    add_choice(command, "--average", average, average_names,
               "auto is, for cloze, logits if all members have one head; for span, the most confident")
        ->group(group);
    CLI::Option* count =
        command.add_option("--best", best, "Use only this many members: those that score highest on --dev");
    CLI::Option* set = command.add_option("--dev", dev, "Labelled data to choose them on");
    count->check(whole_number_from(1))->needs(set)->group(group);
    set->needs(count)->group(group);
  }

  /// The positions of the members to use. `predict(member, dev set)` gives a member's results.
  template <class Example, class Predict>
  std::vector<std::size_t> choose(const std::vector<std::string>& members, const DataFlags& data,
                                  ProgressBar& bar, const Predict& predict) const {
    as_usage([&] { require_rule(task_of<Example>, average); });
    std::vector<std::size_t> all(members.size());
    std::ranges::iota(all, 0UZ);
    if (!best) return all;
    if (std::cmp_greater(*best, members.size()))
      throw UsageError(concat("--best ", *best, " needs as many members, and has ", members.size()));
    const DataSet<Example> set = data.read_labelled<Example>(dev);
    std::vector<double> scores(members.size());
    for (const std::size_t member : all) scores[member] = headline(set.examples, predict(member, set));
    const std::vector<std::size_t> chosen = best_members(scores, *best);
    for (const std::size_t member : chosen)
      bar.say(concat("chose ", members[member], ": ", decimals(scores[member], 2), " on dev"));
    return chosen;
  }
};

}  // namespace legere::cli
