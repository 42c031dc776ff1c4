// What the two tasks share: their options, their lengths, and the loop of prediction.
#pragma once

#include <algorithm>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/core/progress.hpp"
#include "legere/core/ranks.hpp"
#include "legere/data/examples.hpp"
#include "legere/data/strings.hpp"
#include "legere/long_input/long_input.hpp"
#include "legere/pipeline/network.hpp"
#include "legere/pipeline/passages.hpp"

namespace legere {

struct PredictOptions {
  int top_k = 1;  ///< For span: how many of the best spans an Answer lists.
  ProgressCallback on_progress{};
  Ranks ranks{};            ///< Each predicts a share of the examples, and all get every result.
  bool keep_going = false;  ///< A malformed example gets a result with an `error`, and the others their own.
  bool disjoint = false;    ///< For span: the `top_k` spans do not overlap.
  /// Asked before each batch. On true, prediction throws Interrupted.
  std::function<bool()> should_stop{};
  bool window_scores = false;  ///< For cloze: also give each option's score in each window.
};

inline int usual_max_length(const nn::Architecture& architecture) {
  return static_cast<int>(std::min<Index>(512, architecture.max_length()));
}

inline int usual_overlap(Task task, int max_length) {
  return task == Task::span ? std::min(128, max_length / 3) : 0;
}

/// A long-input policy with its settings resolved: its own, else the saved model's, else the defaults.
class Windowing {
 public:
  Windowing(AnyLongInput policy, Task task, const Network& network)
      : policy_(std::move(policy)), task_(task), budget_(resolve(policy_, task, network)) {}

  const AnyLongInput& policy() const { return policy_; }
  std::size_t longest_question() const { return budget_.longest_question(); }

  std::vector<TokenRange> windows(std::size_t passage_length, std::size_t question_length) const {
    return policy_.windows(budget_.passage(passage_length, question_length));
  }

  Json to_save() const {
    Json settings{{"task", name_of(task_)},
                  {"long_input", policy_.name},
                  {"max_length", budget_.max_length()},
                  {"overlap", budget_.overlap()}};
    if (policy_.shares_passage) settings["shares_passage"] = true;
    return settings;
  }

 private:
  static LengthBudget resolve(const AnyLongInput& policy, Task task, const Network& network) {
    const Config saved = network.checkpoint().settings_for(task);
    const nn::Architecture& architecture = network.model().architecture();
    const int saved_length = saved.get("max_length", usual_max_length(architecture));
    const int length = policy.max_length.value_or(saved_length);
    int overlap = usual_overlap(task, length);
    if (saved.get<std::string>("long_input", "") == policy.name) {
      overlap = saved.get("overlap", overlap);
      if (length < saved_length) overlap = std::min(overlap, length / 3);
    }
    return {length, policy.overlap.value_or(overlap), architecture.max_length(),
            network.tokenizer().pair_template()};
  }

  AnyLongInput policy_;
  Task task_;
  LengthBudget budget_;
};

template <class Example>
void require_utf8_texts(std::span<const Example> examples) {
  const char* latest_passage = nullptr;
  for (const Example& example : examples) {
    detail::naming_example(example.id, [&] {
      require_utf8(example.question);
      if (std::exchange(latest_passage, example.context.view().data()) != example.context.view().data()) {
        require_utf8(example.context);
      }
    });
  }
}

/// The loop of prediction. `prepare(example)` tokenizes, and `enqueue(example, prepared, queue, result)` adds
/// the work that fills in one result. While the model reads one block of examples, another thread prepares
/// the next, and a third decodes the batch before.
template <class Result, class Example, class Prepare, class Enqueue>
std::vector<Result> predict_each(const Network& network, std::span<const Example> examples,
                                 const PredictOptions& options, const Prepare& prepare,
                                 const Enqueue& enqueue) {
  const auto prepare_block = [&](std::size_t first) {
    constexpr std::size_t block_bytes = 1 << 16;
    std::vector<std::invoke_result_t<Prepare, const Example&>> block;
    for (std::size_t i = first, bytes = 0; i < examples.size() && bytes < block_bytes; ++i) {
      block.push_back(prepare(examples[i]));
      bytes += 64 + text_size(examples[i]);
    }
    return block;
  };

  Runner runner = network.runner([&] {
    if (options.should_stop && options.should_stop()) throw Interrupted();
  });
  const bool has_threads = network.device().info().threads > 1;
  BatchQueue queue(runner);
  if (has_threads) queue.read_in_parallel();
  std::vector<Result> results(examples.size());
  std::size_t done = 0;
  const auto tell = [&] {
    if (options.on_progress)
      options.on_progress({.stage = "predicting", .done = done, .total = examples.size()});
  };
  tell();
  auto block = prepare_block(0);
  for (std::size_t i = 0; i < examples.size();) {
    const bool ahead = i + block.size() < examples.size() && has_threads;
    auto next =
        std::async(ahead ? std::launch::async : std::launch::deferred, prepare_block, i + block.size());
    for (const auto& prepared : block) {
      const std::size_t before = done;
      enqueue(examples[i], prepared, queue, results[i]);
      queue.then([&done] { ++done; });
      if (++i == examples.size()) queue.flush();
      if (done > before) tell();
    }
    block = next.get();
  }
  return results;
}

}  // namespace legere
