// The flags that describe one training run, and how a recipe fills in those that were not given.
#pragma once

#include <optional>
#include <set>
#include <sstream>
#include <string>

#include "model_flags.hpp"
#include "recipes.hpp"

namespace legere::cli {

struct TrainFlags {
  std::string model;
  std::string recipe;
  ModelFlags reading;
  FitOptions options;
  std::optional<int> folds;
  std::string warm_up_data;
  int warm_up_epochs = 1;
  std::set<std::string> given;

  void add_to(CLI::App& command) {
    command.add_option("--model", model, "A checkpoint folder, or a Hugging Face id");
    command.add_option("--recipe", recipe, "A paper's settings; any flag outranks them")
        ->check(CLI::IsMember(recipes()));
    reading.add_to(command);

    std::string group = "Training";
    const auto add = [&](auto&&... arguments) {
      return command.add_option(arguments...)->group(group)->capture_default_str();
    };
    add("--epochs", options.epochs, "Passes over the data");
    add("--max-steps", options.max_steps, "Stop, and end the schedule, after this many updates");
    add("--batch-size", options.batch_size,
        "Samples in an update: (question, option) pairs for the discriminator, questions for other cloze "
        "heads, "
        "windows for span (default: 32; 16 for span)");
    add("--learning-rate", options.learning_rate, "The peak rate, which then decays linearly");
    add("--warm-up", options.warm_up, "The share of steps that lead up to the peak");
    add("--clip-norm", options.clip_norm, "The largest gradient norm; 0 for no clipping");
    add("--dropout", options.dropout, "One rate in place of the checkpoint's");
    add("--folds", folds, "Cross-validate: train this many models, each without a part of the passages")
        ->check(whole_number_from(2));
    add("--warm-up-data", warm_up_data, "Labelled data to train on first, such as that of augment");
    add("--warm-up-epochs", warm_up_epochs, "Passes over it")->check(whole_number_from(1));
    reading.policies.add_to(command);

    group = "Watching and saving";
    add("--dev-every", options.dev_every, "Steps between dev scores (default: an epoch)");
    add_choice(command, "--keep", options.keep, FitOptions::keep_names,
               "Which of the models scored on --dev is the result")
        ->group(group);
    add("--patience", options.patience, "Stop after this many dev scores in a row that are no better");
    add_choice(command, "--calibrate", options.calibrate, std::array{"off", "on"},
               "For span: whether to fit the confidence and the no-answer threshold on --dev")
        ->group(group);
    add("--save-every", options.folder.save_every, "Steps between saves (default: about five minutes)");
    add("--memory", options.memory, "The most memory to use, in GB (default: what is free)");
  }

  void note_given(const CLI::App& command) {
    for (const CLI::Option* option : command.get_options()) {
      if (option->count() > 0) given.insert(option->get_name());
    }
  }

  /// These flags, and over them those written in `more`.
  TrainFlags with(const std::string& more) const {
    TrainFlags changed = *this;
    CLI::App parser;
    parser.set_help_flag();
    changed.add_to(parser);
    try {
      parser.parse(more);
    } catch (const CLI::ParseError& error) {
      throw UsageError(concat("\"", more, "\": ", error.what()));
    }
    changed.note_given(parser);
    return changed;
  }

  /// With the recipe's flags where none was given, and checked.
  TrainFlags completed() const {
    std::string from_recipe;
    std::istringstream words(recipe.empty() ? "" : recipes().at(recipe));
    for (std::string flag, value; words >> flag >> value;) {
      if (!given.contains(flag)) from_recipe += concat(flag, " ", value, " ");
    }
    TrainFlags complete = with(from_recipe);
    complete.reading.ignores_saved_lengths = !recipe.empty();
    if (model.empty()) throw UsageError("--model is required");
    as_usage([&] {
      complete.options.check();
      complete.reading.policies.check();
    });
    return complete;
  }
};

}  // namespace legere::cli
