// The flags that choose a model and its policies, and the pipeline that they make.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "device_flags.hpp"
#include "policy_flags.hpp"
#include "terminal.hpp"

namespace legere::cli {

template <class Example>
constexpr Task task_of = std::is_same_v<Example, SpanExample> ? Task::span : Task::cloze;

template <class Example>
using PipelineFor = std::conditional_t<task_of<Example> == Task::span, AnySpanPipeline, AnyClozePipeline>;

template <class Example>
using ResultsFor = std::vector<typename PipelineFor<Example>::Result>;

/// An empty or unset flag leaves the choice to the saved model, and then to the default.
struct ModelFlags {
  DeviceFlags device;
  std::string head;
  std::string long_input;
  std::optional<int> max_length;
  std::optional<int> overlap;
  std::optional<int> max_answer_length;
  std::string no_answer;
  std::string whole_words;
  std::optional<Boundaries> boundaries;
  PolicyFlags policies;
  bool ignores_saved_lengths = false;

  void add_to(CLI::App& command) {
    const char* group = "Reading (a model that legere saved brings its own defaults)";
    const auto add = [&](auto&&... arguments) { return command.add_option(arguments...)->group(group); };
    std::vector<std::string> heads = ClozeHeads::names();
    heads.emplace_back(Span::name);
    add("--head", head, "Default: the checkpoint's own for the task")->check(CLI::IsMember(heads));
    add("--long-input", long_input, "How a long passage is read (default: all of it, in windows)")
        ->check(CLI::IsMember(LongInputs::names()));
    add("--max-length", max_length, "Tokens in a window (default: 512, or the model's limit)")
        ->check(whole_number_from(1));
    add("--overlap", overlap, "Tokens that neighbouring windows share (default: 0 for cloze, 128 for span)")
        ->check(whole_number_from(0));
    add("--max-answer-length", max_answer_length,
        "Tokens in a span (default: 64; training raises it to fit its data)")
        ->check(whole_number_from(1));
    add("--no-answer", no_answer, "Whether a span model may abstain (default: if trained here to)")
        ->check(CLI::IsMember({"on", "off"}));
    add("--whole-words", whole_words, "Whether spans keep to word boundaries (default: on)")
        ->check(CLI::IsMember({"on", "off"}));
    add_choice(command, "--boundaries", boundaries, boundaries_names,
               "What spans are made of (default: the data's own boundaries, where it has any)")
        ->group(group);
    device.add_to(command);
  }

  /// Opens the checkpoint, so that a wrong name or pairing is refused before any model has run.
  template <class Example>
  Checkpoint open(const std::string& model, ProgressBar& bar) const {
    constexpr Task task = task_of<Example>;
    if (!head.empty() && (head == Span::name) != (task == Task::span)) {
      throw UsageError(concat("--head ", head, " does not suit the ", name_of(task), " task"));
    }
    device.backend();  // A device that cannot be had is refused before any download.
    return PipelineFor<Example>::open_checkpoint(model, {bar.callback()});
  }

  template <class Example>
  PipelineFor<Example> load(const Checkpoint& checkpoint, const LoadOptions& options = {}) const {
    constexpr Task task = task_of<Example>;
    const nn::Architecture architecture = AutoEncoder::describe(checkpoint.config);
    const auto chosen_head = [&] {
      if constexpr (task == Task::span) {
        return AnySpanHead::of(
            Span{max_answer_length, on_or_off(no_answer), on_or_off(whole_words), boundaries});
      } else {
        return *ClozeHeads::find(head.empty() ? own_cloze_head(checkpoint).name : head, policies);
      }
    }();
    const AnyLoss loss =
        policies.loss.empty() ? default_loss(chosen_head.decision) : *Losses::find(policies.loss, policies);
    const AnyLongInput chosen_long_input = find_long_input(task, checkpoint, architecture);
    if (const auto problem = pairing_problem(task, chosen_head, loss, chosen_long_input))
      throw UsageError(*problem);
    return PipelineFor<Example>::load(checkpoint, chosen_head, loss,
                                      *Optimizers::find(policies.optimizer, policies), chosen_long_input,
                                      device.backend(architecture.shape), options);
  }

 private:
  static std::optional<bool> on_or_off(const std::string& flag) {
    return flag.empty() ? std::nullopt : std::optional(flag == "on");
  }

  AnyLongInput find_long_input(Task task, const Checkpoint& checkpoint,
                               const nn::Architecture& architecture) const {
    const std::string usual(task == Task::span ? DefaultLongInput<Span>::name
                                               : DefaultLongInput<Discriminator>::name);
    const std::string name =
        long_input.empty() ? checkpoint.settings_for(task).get("long_input", usual) : long_input;
    std::optional<AnyLongInput> policy = LongInputs::find(name, policies);
    require(policy.has_value(), checkpoint.settings.source(), ": the long-input policy \"", name,
            "\" is not built in; give --long-input");
    policy->max_length =
        ignores_saved_lengths ? max_length.value_or(usual_max_length(architecture)) : max_length;
    if (!policy->overlap) policy->overlap = overlap;
    if (!policy->overlap && ignores_saved_lengths) policy->overlap = usual_overlap(task, *policy->max_length);
    return *policy;
  }
};

}  // namespace legere::cli
