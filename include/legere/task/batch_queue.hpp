// Collects work until it fills the token budget, then runs it as one batch. Memory therefore depends on the
// budget alone, however much is added. Readers are called in the order in which they were added.
// A forward batch is read only when the next is full, so that the host prepares one while a GPU runs another.
#pragma once

#include <algorithm>
#include <functional>
#include <future>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "legere/task/runner.hpp"

namespace legere {

class BatchQueue {
 public:
  enum class Purpose : std::uint8_t { logits, loss, gradient };

  explicit BatchQueue(Runner& runner, std::optional<nn::Noise> noise = {}, Purpose purpose = Purpose::logits)
      : runner_(&runner), noise_(noise), purpose_(purpose) {}

  /// From here on a batch may be read on another thread, while the next runs. No reader outlasts the call
  /// that started it.
  void read_in_parallel() { parallel_ = true; }

  /// The sequences of one call stay together in one batch, and `read` sees them all.
  void add(std::vector<Sequence> sequences, Runner::Reader read) {
    Index tokens = 0;
    std::size_t logits = 0;
    for (const Sequence& sequence : sequences) {
      tokens += runner_->load_of(sequence);
      logits += sequence.count_logits();
    }
    if (tokens_ + tokens > runner_->token_budget()) run_waiting();
    tokens_ += tokens;
    readers_.emplace_back(logits, std::move(read));
    std::ranges::move(sequences, std::back_inserter(sequences_));
  }

  void add(Sequence sequence, std::function<void(const Logits&)> read) {
    std::vector<Sequence> alone;
    alone.push_back(std::move(sequence));
    add(std::move(alone), [read = std::move(read)](std::span<const Logits> logits) { read(logits.front()); });
  }

  /// Calls `done` once all that was added before it has been read.
  void then(std::function<void()> done) {
    if (readers_.empty()) return done();  // A batch starts only when more is added, so none is running.
    readers_.emplace_back(0, [done = std::move(done)](std::span<const Logits>) { done(); });
  }

  /// Runs what is waiting. Call it after the last `add`.
  void flush() {
    run_waiting();
    if (running_) run_waiting();
  }

 private:
  /// Each with the number of its Logits.
  using Readers = std::vector<std::pair<std::size_t, Runner::Reader>>;

  struct Running {
    BatchLogits logits;
    Readers readers;
  };

  static void hand_out(const Readers& readers, std::span<const Logits> logits) {
    for (const auto& [count, read] : readers) {
      read(logits.first(count));
      logits = logits.subspan(count);
    }
  }

  /// Starts what is waiting, if anything is, and reads the batch before it.
  void run_waiting() {
    std::optional<Running> finished = std::exchange(running_, std::nullopt);
    if (finished) finished->logits.fetch();
    const bool overlap = parallel_ && finished && !sequences_.empty();
    auto reading = std::async(overlap ? std::launch::async : std::launch::deferred, [&] {
      if (finished) hand_out(finished->readers, finished->logits.by_sequence(purpose_ == Purpose::loss));
    });
    if (!sequences_.empty()) {
      Readers readers = std::exchange(readers_, {});
      if (purpose_ != Purpose::gradient) {
        running_ = Running{runner_->start(sequences_, noise_), std::move(readers)};
      } else {
        runner_->forward_backward(sequences_, noise_, [&](auto logits) { hand_out(readers, logits); });
      }
      sequences_.clear();
      tokens_ = 0;
    }
    reading.get();
  }

  Runner* runner_;
  std::optional<nn::Noise> noise_;
  Purpose purpose_;
  bool parallel_ = false;
  std::vector<Sequence> sequences_;
  Readers readers_;
  std::optional<Running> running_;
  Index tokens_ = 0;
};

}  // namespace legere
