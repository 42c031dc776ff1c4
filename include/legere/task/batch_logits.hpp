// A batch's logits on their way from the device, which may still be computing them, to the host.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "legere/core/device.hpp"
#include "legere/task/sequence.hpp"

namespace legere {

class BatchLogits {
 public:
  /// Takes a copy, so that the activations' memory is free for the next pass. Sequence i has the rows from
  /// offsets[i] up to offsets[i + 1].
  BatchLogits(const Device& device, Tensor logits, std::span<const std::int32_t> offsets)
      : device_(&device),
        on_device_(device.new_tensor(logits.type, logits.rows, logits.columns)),
        offsets_(offsets.begin(), offsets.end()) {
    device.copy(logits, on_device_.view);
  }

  /// Waits for the device.
  void fetch() {
    values_ = device_->downloaded(on_device_.view);
    log_sums_.resize(on_device_.view.rows);
    require(std::ranges::all_of(values_, [](double value) { return std::isfinite(value); }),
            "the model's output is not finite: its weights are damaged, or training has diverged");
  }

  /// Of every logit, as the readers have left it.
  std::span<const double> gradient() const { return gradient_; }

  /// After `fetch`. A loss needs room for its gradient, even where no backward pass follows.
  std::vector<Logits> by_sequence(bool for_loss) {
    gradient_.assign(for_loss ? values_.size() : 0, 0);
    const auto width = static_cast<std::size_t>(on_device_.view.columns);
    std::vector<Logits> logits(offsets_.size() - 1);
    for (std::size_t i = 0; i < logits.size(); ++i) {
      const auto own = [&](auto all, std::size_t each) {
        return all.empty() ? all : all.subspan(offsets_[i] * each, (offsets_[i + 1] - offsets_[i]) * each);
      };
      logits[i] = {own(std::span(values_), width), own(std::span(gradient_), width), width,
                   own(std::span(log_sums_), 1)};
    }
    return logits;
  }

 private:
  const Device* device_;
  OwnedTensor on_device_;
  std::vector<std::int32_t> offsets_;
  std::vector<double> values_, gradient_;
  std::vector<std::optional<double>> log_sums_;
};

}  // namespace legere
