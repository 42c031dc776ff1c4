// One optimizer step over the flat buffers: clipping by the global norm, then the update.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "legere/optimizers/optimizer.hpp"
#include "legere/train/learner.hpp"

namespace legere {

class Updater {
 public:
  Updater(const Learner& learner, AnyOptimizer optimizer, double clip_norm)
      : learner_(&learner),
        optimizer_(std::move(optimizer)),
        clip_norm_(clip_norm),
        first_moments_(learner.parameters().zeros()),
        second_moments_(learner.parameters().zeros()) {
    if (!optimizer_.anchored) return;
    anchors_ = learner.parameters().zeros();
    learner.device().copy(learner.parameters().values(), anchors_.view);
  }

  /// Each with the prefix of its tensors' names in a saved run.
  std::array<std::pair<std::string, OwnedTensor>, 2> moments() const {
    return {{{"first_moment/", first_moments_}, {"second_moment/", second_moments_}}};
  }

  /// Consumes the gradient, and returns its norm. One that is not finite never reaches the weights.
  double step(const Update& update) const {
    const nn::TrainableParameters& parameters = learner_->parameters();
    const double norm = std::sqrt(learner_->device().sum_of_squares(parameters.gradients()));
    require(std::isfinite(norm), "the gradient is not finite at step ", update.step,
            "; try a lower learning rate");
    const double scale = clip_norm_ > 0 ? std::min(1.0, clip_norm_ / (norm + 1e-6)) : 1.0;
    optimizer_.coefficients ? update_fused(update, scale) : update_on_host(update, scale);
    return norm;
  }

 private:
  Update of_parameter(Update update, nn::ParameterId id) const {
    update.decays = !learner_->table()[id].is_vector();
    update.pretrained = !learner_->is_new(id);
    return update;
  }

  void update_on_host(const Update& update, double scale) const {
    const nn::TrainableParameters& parameters = learner_->parameters();
    const Device& device = learner_->device();
    for (const auto& slot : parameters.slots()) {
      const auto part = [&](Tensor flat) {
        return flat.column_range(slot.first, learner_->table()[slot.id].size());
      };
      const auto fetch = [&](Tensor flat) {
        return flat ? device.downloaded(part(flat)) : std::vector<double>();
      };
      std::vector<double> values = fetch(parameters.values());
      std::vector<double> gradients = fetch(parameters.gradients());
      std::vector<double> first = fetch(first_moments_.view);
      std::vector<double> second = fetch(second_moments_.view);
      for (double& gradient : gradients) gradient *= scale;
      optimizer_.apply(of_parameter(update, slot.id),
                       {values, gradients, first, second, fetch(anchors_.view)});
      device.upload(host_tensor(values), part(parameters.values()));
      device.upload(host_tensor(first), part(first_moments_.view));
      device.upload(host_tensor(second), part(second_moments_.view));
    }
    device.zero(parameters.gradients());
    if (parameters.rounded()) device.copy(parameters.values(), parameters.rounded());
  }

  void update_fused(const Update& update, double scale) const {
    const nn::TrainableParameters& parameters = learner_->parameters();
    for (const Run& run : runs(update)) {
      const auto part = [&](Tensor flat) { return flat ? flat.column_range(run.first, run.size) : flat; };
      learner_->device().adam({.coefficients = run.coefficients,
                               .gradient_scale = scale,
                               .gradients = part(parameters.gradients()),
                               .first_moments = part(first_moments_.view),
                               .second_moments = part(second_moments_.view),
                               .values = part(parameters.values()),
                               .rounded = part(parameters.rounded()),
                               .anchors = part(anchors_.view)});
    }
  }

  /// Neighbouring parameters with equal coefficients. There are rarely more than four runs.
  struct Run {
    AdamCoefficients coefficients;
    Index first;
    Index size;
  };

  std::vector<Run> runs(const Update& update) const {
    std::vector<Run> merged;
    for (const auto& slot : learner_->parameters().slots()) {
      const AdamCoefficients coefficients = optimizer_.coefficients(of_parameter(update, slot.id));
      require(coefficients.pull == 0 || optimizer_.anchored, optimizer_.name,
              " pulls, so it must be anchored");
      if (merged.empty() || merged.back().coefficients != coefficients)
        merged.push_back({coefficients, slot.first, 0});
      merged.back().size += slot.size;
    }
    return merged;
  }

  const Learner* learner_;
  AnyOptimizer optimizer_;
  double clip_norm_;
  OwnedTensor first_moments_, second_moments_, anchors_;
};

}  // namespace legere
