// One call of `fit`, around the loop: planning its memory, opening its folder, and leaving the model there.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "legere/pipeline/run_identity.hpp"
#include "legere/train/estimate.hpp"
#include "legere/train/loop.hpp"

namespace legere {

/// What only the task knows.
struct FitJob {
  Course course{};
  std::function<Json()> identity{};  ///< Of the data and the policies.
  std::function<std::string(std::size_t example)> id_of{};
  std::function<void(const Network& trained, const FitReport&)> finish{};  ///< On every rank, before saving.
  std::function<void(const Network& trained)> save{};
};

struct Fitted {
  Network network;
  FitReport report;
  bool reused = false;  ///< The folder held this run, finished.
};

namespace detail {

inline Json whole_identity(const Network& start, const FitJob& job, const FitOptions& options) {
  Json identity = job.identity();
  identity.update(options.record());
  identity.update(
      {{"job", "one model"},
       {"precision", start.device().info().precision()},
       {"the number of samples", job.course.set.size()},
       {"the starting model", Fingerprint::of_weights(start)},
       {"the model's config", Fingerprint().add(start.checkpoint().config.values().dump()).text()}});
  for (const Json& other : options.ranks.together([&] { return identity; })) {
    for (const auto& [name, value] : identity.items())
      require(other.at(name) == value, "the ranks differ in ", name);
  }
  return identity;
}

/// At its strongest pull: the peak rate, at the start of a long run. It refuses bad settings here too, before
/// anything is written.
inline void check_optimizer(const AnyOptimizer& optimizer, const FitOptions& options) {
  if (!optimizer.coefficients) return;
  const double rate = options.learning_rate;
  const double pull =
      optimizer.coefficients({.total_steps = 1'000'000, .learning_rate = rate, .peak_learning_rate = rate})
          .pull;
  if (pull > 1 && options.on_warning)
    options.on_warning(
        concat(optimizer.name,
               " may pull the weights past their starting values; lower its strength or the learning rate"));
}

inline MemoryPlan plan_memory(const Network& start, const Course& course, const FitOptions& options) {
  const DeviceInfo& device = start.device().info();
  Index available = start.device().free_memory() / (device.on_host ? options.ranks.count_on_machine() : 1);
  if (options.memory) available = static_cast<Index>(std::min<double>(available, *options.memory * 1e9));
  return {start.model(), device, course.memory_needs(options), available};
}

inline RunState saved_state(const RunFolder& folder, const Course& course) {
  const std::string source = folder.file("run.json").string();
  RunState state = reading_json(source, [&] { return RunState::from_saved(folder.saved()); });
  require(state.stage >= 0 && state.stage <= course.last_stage() && state.batching.token_budget > 0 &&
              state.cycle_losses.size() == (state.stage > 0 ? course.set.size() : 0),
          source, ": is damaged");
  return state;
}

inline FitReport report_of(const FitJob& job, const RunState& state, const FitOptions& options) {
  FitReport report = job.course.report(state, options);
  for (Suspect& suspect : report.suspects) suspect.id = job.id_of(suspect.example);
  return report;
}

inline void write_suspects(const std::filesystem::path& file, std::span<const Suspect> suspects) {
  if (suspects.empty())
    return static_cast<void>(std::filesystem::remove(file));  // Of a run that this one replaces.
  AtomicFile out(file);
  for (const Suspect& suspect : suspects) {
    const OrderedJson line{
        {"id", suspect.id},     {"option", json_of(suspect.option)},  {"window", suspect.window},
        {"gold", suspect.gold}, {"excess_loss", suspect.excess_loss}, {"dropped", suspect.dropped}};
    out.write(line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
  }
  out.commit();
}

}  // namespace detail

/// `options` are checked, and have their batch size.
inline Fitted fit_network(const Network& start, const FitJob& job, const FitOptions& options) {
  const Course& course = job.course;
  const bool has_folder = !options.folder.path.empty();
  require(!has_folder || start.device().info().master_type == DType::fp32,
          "a run in fp64 cannot be saved, so it takes no folder");
  detail::check_optimizer(course.optimizer, options);
  const MemoryPlan memory = detail::plan_memory(start, course, options);
  RunState state;
  options.ranks.together([&] {
    state.batching = memory.choose();
    return Json();
  });

  const Json identity =
      has_folder || options.ranks.count() > 1 ? detail::whole_identity(start, job, options) : Json();
  std::optional<RunFolder> folder;
  if (has_folder) folder.emplace(options.folder, identity, options.ranks);
  if (folder && !folder->saved().is_null()) {
    const MicroBatching chosen = state.batching;
    state = detail::saved_state(*folder, course);
    if (!memory.fits(state.batching)) state.batching = chosen;
  }
  if (folder && folder->finished()) {
    return {start.with_values(stored_parameters(Weights::open(folder->path()), start.model().table())),
            detail::report_of(job, state, options), true};
  }

  Learner learner =
      start.learner(RunKeys(options.seed).new_tensors, state.batching, [&] { options.stop_if_asked(); });
  if (options.on_plan) {
    FitPlan plan{state.batching, memory.bytes(state.batching)};
    options.ranks.together([&] {
      estimate_time(plan, learner, course, state, options);
      return Json();
    });
    options.on_plan(plan);
  }
  state = Trainer(learner, course, options, folder ? &*folder : nullptr, state).run();

  Fitted fitted{start.with_values(learner.parameters().source()), detail::report_of(job, state, options)};
  job.finish(fitted.network, fitted.report);
  if (folder) {
    options.ranks.on_first([&] {
      job.save(fitted.network);
      detail::write_suspects(folder->file("suspects.jsonl"), fitted.report.suspects);
    });
    folder->commit(state.to_save(), {}, true);
  }
  return fitted;
}

}  // namespace legere
