// A model's trainable values, and the gradient of a batch's loss with respect to them.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/nn/model.hpp"
#include "legere/task/training_set.hpp"

namespace legere {

struct BatchLosses {
  std::vector<double> each{};
  /// Their sum for a model that ignores its input, and gives every logit the mean of those of the batch
  /// before.
  double by_chance = 0;

  double sum() const { return std::accumulate(each.begin(), each.end(), 0.0); }
};

class Learner {
 public:
  /// `new_tensors` names those whose starting values are random.
  Learner(const Device& device, const nn::Model& model, nn::ValueSource start,
          std::vector<std::string> new_tensors, MicroBatching batching, std::function<void()> before_pass)
      : device_(&device),
        model_(&model),
        start_(std::move(start)),
        new_tensors_(std::move(new_tensors)),
        parameters_(device, model.table(), start_),
        runner_(device, model, parameters_.views(), batching, std::move(before_pass)) {}

  const Device& device() const { return *device_; }
  const nn::ParameterTable& table() const { return model_->table(); }
  const nn::TrainableParameters& parameters() const { return parameters_; }

  bool is_new(nn::ParameterId id) const {
    return std::ranges::contains(new_tensors_, table()[id].names.front());
  }

  void return_to_start() { parameters_.assign(start_); }

  /// Adds `weight` times each numbered sample's gradient to the parameters'. The samples run in as many
  /// micro-batches as the token budget demands; each weighs the same wherever it falls.
  BatchLosses accumulate(const TrainingSet& set, std::span<const std::size_t> numbers, double weight,
                         const std::optional<nn::Noise>& noise) {
    BatchLosses losses;
    double logit_sum = 0;
    double logit_count = 0;
    for_each_sample(set, numbers, noise, BatchQueue::Purpose::gradient,
                    [&](const Loss& loss, std::span<const Logits> outputs) {
                      losses.each.push_back(loss(outputs));
                      losses.by_chance += loss_by_chance(loss, outputs);
                      for (const Logits& logits : outputs) {
                        for (double& slope : logits.gradient) slope *= weight;
                        logit_sum += std::reduce(logits.values.begin(), logits.values.end());
                        logit_count += logits.values.size();
                      }
                    });
    require(std::isfinite(losses.sum()), "the loss is not finite; try a lower learning rate");
    if (logit_count > 0) mean_logit_ = logit_sum / logit_count;
    return losses;
  }

  /// The sum of the samples' losses, without dropout or gradients.
  double total_loss(const TrainingSet& set, std::span<const std::size_t> numbers) {
    constexpr std::size_t at_once = 256;  // Built samples take memory.
    double total = 0;
    for (std::size_t first = 0; first < numbers.size(); first += at_once) {
      for_each_sample(set, numbers.subspan(first, std::min(at_once, numbers.size() - first)), std::nullopt,
                      BatchQueue::Purpose::loss,
                      [&](const Loss& loss, std::span<const Logits> outputs) { total += loss(outputs); });
    }
    return total;
  }

 private:
  using Loss = decltype(Sample::loss);

  void for_each_sample(const TrainingSet& set, std::span<const std::size_t> numbers,
                       const std::optional<nn::Noise>& noise, BatchQueue::Purpose purpose,
                       const std::function<void(const Loss&, std::span<const Logits>)>& read) {
    BatchQueue scout(runner_, noise);
    BatchQueue queue(runner_, noise, purpose);
    for (Sample& sample : set.build(numbers, scout)) {
      queue.add(std::move(sample.sequences), [&read, loss = std::move(sample.loss)](
                                                 std::span<const Logits> outputs) { read(loss, outputs); });
    }
    queue.flush();
  }

  double loss_by_chance(const Loss& loss, std::span<const Logits> outputs) const {
    std::size_t most = 0;
    for (const Logits& logits : outputs) most = std::max(most, logits.values.size());
    const std::vector<double> constant(most, mean_logit_);
    std::vector<double> ignored(most);
    std::vector<std::optional<double>> log_sums(most / outputs.front().width);
    std::vector<Logits> blind;
    blind.reserve(outputs.size());
    for (const Logits& logits : outputs) {
      const std::size_t size = logits.values.size();
      blind.push_back(
          {std::span(constant).first(size), std::span(ignored).first(size), logits.width, log_sums});
    }
    return loss(blind);
  }

  const Device* device_;
  const nn::Model* model_;
  nn::ValueSource start_;
  std::vector<std::string> new_tensors_;
  nn::TrainableParameters parameters_;
  Runner runner_;
  double mean_logit_ = 0;
};

}  // namespace legere
