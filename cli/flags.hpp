// What the commands' flags have in common.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <limits>
#include <string>
#include <variant>
#include <vector>

#include "legere/legere.hpp"
#include "terminal.hpp"

namespace legere::cli {

/// Flags that cannot go together. The exit code is that of any wrong usage.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// For the library's checks of settings, where the settings came from flags.
template <class Check>
void as_usage(const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

inline CLI::Validator whole_number_from(int least) {
  return CLI::Range(least, std::numeric_limits<int>::max()).description("");
}

/// A flag with one of `choices`, which are the names of the enumerators in their order.
template <class Enum, class Names, class Store>
CLI::Option* add_named(CLI::App& command, const std::string& flag, const Names& choices,
                       const std::string& help, const Store& store) {
  const std::vector<std::string> names(choices.begin(), choices.end());
  const auto set = [store, names](const std::string& name) {
    store(static_cast<Enum>(std::ranges::find(names, name) - names.begin()));
  };
  return command.add_option_function<std::string>(flag, set, help)->check(CLI::IsMember(names));
}

template <class Enum, class Names>
CLI::Option* add_choice(CLI::App& command, const std::string& flag, Enum& value, const Names& choices,
                        const std::string& help) {
  return add_named<Enum>(command, flag, choices, help, [&value](Enum chosen) { value = chosen; })
      ->default_str(choices.at(static_cast<std::size_t>(value)));
}

template <class Enum, class Names>
CLI::Option* add_choice(CLI::App& command, const std::string& flag, std::optional<Enum>& value,
                        const Names& choices, const std::string& help) {
  return add_named<Enum>(command, flag, choices, help, [&value](Enum chosen) { value = chosen; });
}

/// A flag that may be given again, with one value each time.
inline CLI::Option* add_repeated(CLI::App& command, const std::string& flag, std::vector<std::string>& values,
                                 const std::string& help) {
  return command.add_option(flag, values, help)->allow_extra_args(false);
}

/// Runs a check of a file's examples, putting the file's name in front of what it finds.
template <class Check>
void naming_file(const std::string& file, const Check& check) {
  file.empty() ? check() : detail::reading_at(file, check);
}

/// Examples, with the name of their file for messages.
template <class Example>
struct DataSet {
  std::string file{};
  std::vector<Example> examples{};
};

/// The flags that name a data set.
struct DataFlags {
  std::string data;
  std::string documents;
  OffsetUnit offsets = OffsetUnit::code_points;
  bool repairs_offsets = false;

  void add_to(CLI::App& command) {
    command
        .add_option(
            "--data", data,
            "ReCAM, SQuAD, MRQA or Doc2Dial, as JSON or a table, plain or gzipped; - is standard input")
        ->required();
    add_documents_to(command);
  }

  void add_documents_to(CLI::App& command) {
    command.add_option("--docs", documents, "The documents of Doc2Dial's dialogues");
  }

  void add_offsets_to(CLI::App& command) {
    add_choice(command, "--offsets", offsets, offset_unit_names, "What answer_start counts");
    command.add_flag("--repair-offsets", repairs_offsets,
                     "Move a start that does not fit to its answer, if that occurs once");
  }

  Examples with_offsets_mended(const std::string& file, Examples examples) const {
    auto* spans = std::get_if<std::vector<SpanExample>>(&examples);
    if (spans != nullptr) convert_offsets(*spans, offsets);
    if (spans != nullptr && repairs_offsets)
      ProgressBar().say(concat(file, ": repaired ", repair_offsets(*spans), " offsets"));
    return examples;
  }

  /// Calls `use` with a DataSet of whichever task the file is for.
  template <class Use>
  void visit(const Use& use) const {
    std::visit([&]<class Example>(
                   std::vector<Example>&& examples) { use(DataSet<Example>{data, std::move(examples)}); },
               with_offsets_mended(data, read_examples(data, documents)));
  }

  /// A further file, of the same task. No name gives no examples.
  template <class Example>
  DataSet<Example> read_labelled(const std::string& file) const {
    if (file.empty()) return {};
    Examples examples = with_offsets_mended(file, read_examples(file, documents));
    auto* of_this_task = std::get_if<std::vector<Example>>(&examples);
    require(of_this_task != nullptr, file, ": is not of the same task as ", data);
    naming_file(file, [&] { require_labels(*of_this_task); });
    return {file, std::move(*of_this_task)};
  }
};

}  // namespace legere::cli
