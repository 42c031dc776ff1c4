// legere check: what is wrong with a data set, and what a model's limits would make of it.
#pragma once

#include <algorithm>
#include <iostream>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "model_flags.hpp"

namespace legere::cli {

struct Check {
  static constexpr const char* name = "check";
  static constexpr const char* summary =
      "Report a data set's bad labels, leaks and lengths, and the best score within reach";

  DataFlags data;
  std::string dev;
  std::string model;
  ModelFlags flags;
  bool json = false;

  void add_to(CLI::App& command) {
    data.add_to(command);
    data.add_offsets_to(command);
    command.add_option("--dev", dev, "A second set, to check too and to compare with the first");
    command.add_option("--model", model,
                       "A checkpoint, for lengths in tokens and the best possible score; it is not run");
    command.add_flag("--json", json, "Print one JSON object, with whole lists");
    flags.add_to(command);
  }

  void run(ProgressBar& bar) const {
    const Read first = read(data.data);
    const std::optional<Read> second = dev.empty() ? std::nullopt : std::optional(read(dev));
    const OrderedJson report =
        std::visit([&](const auto& examples) { return check(examples, first, second, bar); }, first.examples);
    if (json) {
      std::cout << report.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
    } else {
      for (const OrderedJson& section : report) print(section);
    }
    std::size_t faults = 0;
    for (const OrderedJson& section : report) faults += section["faults"].size();
    require(faults == 0, faults, faults == 1 ? " example has" : " examples have", " a fault");
  }

 private:
  struct Read {
    std::string file;
    Examples examples;
    std::vector<std::string> unreadable;
  };

  Read read(const std::string& file) const {
    Read found{detail::input_name(file), {}, {}};
    ExampleReader reader(file, data.documents,
                         [&](const std::string& fault) { found.unreadable.push_back(fault); });
    std::optional<Examples> examples = reader.next();
    if (!examples) fail(found.unreadable.front(), " (no example can be read)");
    found.examples = data.with_offsets_mended(file, std::move(*examples));
    return found;
  }

  template <class Example>
  OrderedJson check(const std::vector<Example>& examples, const Read& first,
                    const std::optional<Read>& second, ProgressBar& bar) const {
    const auto* others = second ? std::get_if<std::vector<Example>>(&second->examples) : nullptr;
    require(!second || others != nullptr, dev, ": is not of the same task as ", first.file);
    std::optional<PipelineFor<Example>> pipeline;
    if (!model.empty())
      pipeline = flags.load<Example>(flags.open<Example>(model, bar), {.for_training = true});
    OrderedJson report{{"data", describe(first, examples, pipeline)}};
    if (others == nullptr) return report;
    report["dev"] = describe(*second, *others, pipeline);
    const Leaks leaks = find_leaks(examples, *others);
    report["dev"].update(OrderedJson{{"shared_passages", leaks.shared_passages},
                                     {"shared_questions", leaks.shared_questions},
                                     {"shared_examples", leaks.shared_examples}});
    return report;
  }

  template <class Item, class Length>
  static OrderedJson spread(const std::vector<Item>& items, const Length& length_of) {
    std::vector<std::size_t> lengths(items.size());
    std::ranges::transform(items, lengths.begin(),
                           [&](const Item& item) { return std::invoke(length_of, item); });
    std::ranges::sort(lengths);
    return {{"least", lengths.front()},
            {"median", lengths[lengths.size() / 2]},
            {"p95", lengths[lengths.size() * 95 / 100]},
            {"most", lengths.back()}};
  }

  template <class Example>
  static OrderedJson describe(const Read& read, const std::vector<Example>& examples,
                              const std::optional<PipelineFor<Example>>& pipeline) {
    constexpr Task task = task_of<Example>;
    Audit found = audit(examples);
    OrderedJson section{{"file", read.file},
                        {"task", name_of(task)},
                        {"examples", examples.size() + read.unreadable.size()},
                        {"passages", found.passages},
                        {"unlabelled", found.unlabelled}};
    if (task == Task::span) section["unanswerable"] = found.unanswerable;
    section["question_characters"] =
        spread(examples, [](const Example& one) { return count_code_points(detail::question_text(one)); });
    section["passage_characters"] =
        spread(examples, [](const Example& one) { return count_code_points(one.context); });
    if (pipeline) section.update(limits(examples, *pipeline, found));
    section["repeated_ids"] = found.repeated_ids;
    if (task == Task::cloze) section["equal_options"] = found.equal_options;
    found.faults.insert(found.faults.begin(), read.unreadable.begin(), read.unreadable.end());
    section["faults"] = found.faults;
    if (found.fitting_unit)
      section["all_offsets_fit"] =
          concat("--offsets ", offset_unit_names[static_cast<int>(*found.fitting_unit)]);
    return section;
  }

  /// Adds the faults that only this model finds, such as an option longer than its window.
  template <class Example>
  static OrderedJson limits(const std::vector<Example>& examples, const PipelineFor<Example>& pipeline,
                            Audit& found) {
    std::vector<std::string>& faults = found.faults;
    std::vector<Example> sound;
    const std::unordered_set<std::string> known(faults.begin(), faults.end());
    for (const Example& example : examples) {
      try {
        pipeline.check(std::span(&example, 1));
        sound.push_back(example);
      } catch (const Error& error) {
        if (!known.contains(error.what())) faults.emplace_back(error.what());
      }
    }
    if (sound.empty()) return OrderedJson::object();
    const std::vector<Survey> surveys = pipeline.survey(sound);
    OrderedJson section{{"settings", pipeline.settings()},
                        {"question_tokens", spread(surveys, &Survey::question_tokens)},
                        {"passage_tokens", spread(surveys, &Survey::passage_tokens)},
                        {"windows", spread(surveys, &Survey::windows)},
                        {"cut_questions", std::ranges::count(surveys, true, &Survey::question_cut)},
                        {"cut_passages", std::ranges::count(surveys, true, &Survey::passage_cut)}};
    const std::size_t labelled = examples.size() - found.unlabelled;
    const auto percent = [&](double Survey::* best) {
      double total = 0;
      for (const Survey& survey : surveys) total += survey.*best;
      return 100 * total / labelled;
    };
    if (labelled > 0)
      section[task_of<Example> == Task::span ? "best_exact" : "best_accuracy"] = percent(&Survey::best_exact);
    if (labelled > 0 && task_of<Example> == Task::span) section["best_f1"] = percent(&Survey::best_f1);
    return section;
  }

  static std::string spelled(const OrderedJson& value) {
    if (value.is_string()) return one_line(value.get<std::string>());
    if (value.is_number_float()) return decimals(value, 2);
    if (!value.is_object()) return value.dump();
    std::vector<std::string> parts;
    for (const auto& [key, part] : value.items()) parts.push_back(key + " " + spelled(part));
    return comma_separated(parts);
  }

  static void print(const OrderedJson& section) {
    constexpr std::size_t most_listed = 10;
    std::cout << spelled(section["file"]) << '\n';
    for (const auto& [key, value] : section.items()) {
      if (key == "file") continue;
      std::string label = key;
      std::ranges::replace(label, '_', ' ');
      std::cout << "  " << std::left << std::setw(21) << label;
      if (!value.is_array()) {
        std::cout << spelled(value) << '\n';
        continue;
      }
      std::cout << value.size();
      const char* between = key == "faults" ? "\n    " : ", ";
      for (std::size_t i = 0; i < std::min(value.size(), most_listed); ++i)
        std::cout << (i == 0 && key != "faults" ? ": " : between) << spelled(value[i]);
      std::cout << (value.size() > most_listed ? concat(between, "...\n") : "\n");
    }
  }
};

}  // namespace legere::cli
