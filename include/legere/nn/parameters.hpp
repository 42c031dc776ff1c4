// The values of a model's parameters on a device, in two forms: packed for prediction, and flat for training.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "legere/core/device.hpp"
#include "legere/core/spares.hpp"
#include "legere/nn/parameter_table.hpp"

namespace legere::nn {

/// Writes elements `first` onwards of a parameter, in row-major order and unrounded. Several threads may call
/// it at once.
using ValueSource = std::function<void(ParameterId id, Index first, std::span<float> out)>;

/// What the layers see of one parameter.
struct ParameterViews {
  Tensor value{};  ///< In the master type, but for a quantized device's tables. Absent for a packed matrix.
  Operand operand{};  ///< If it is multiplied by.
  Tensor gradient{};  ///< In training.
};

/// Passes the values through a buffer that stays in the cache.
inline void upload_parameter(const Device& device, const ValueSource& source, ParameterId id, Tensor to) {
  std::vector<float> staging(std::min<Index>(to.size(), 1 << 16));
  for (Index first = 0; first < to.size(); first += std::ssize(staging)) {
    const std::span chunk(staging.data(), std::min(std::ssize(staging), to.size() - first));
    source(id, first, chunk);
    device.upload(host_tensor(chunk), to.reshaped(1, to.size()).column_range(first, std::ssize(chunk)));
  }
}

/// Immutable, and holding each matrix only in the form that the device multiplies by.
class PackedParameters {
 public:
  PackedParameters(const Device& device, const ParameterTable& table, const ValueSource& source)
      : views_(table.size()), storage_(table.size()) {
    // A device that multiplies by a matrix as it is keeps the buffer.
    const SpareMatrices staging([&](Index bytes) { return device.allocate(bytes); });
    device.for_each_load(table.size(), [&](ParameterId id) {
      const Parameter& parameter = table[id];
      const auto load = [&](const OwnedTensor& value) {
        upload_parameter(device, source, id, value.view);
        if (!parameter.multiplied) return Operand{};
        // A head's errors reach the logits undiluted, and but for a decoder to the vocabulary it costs
        // little.
        const bool delicate = parameter.in_head && parameter.rows <= parameter.columns;
        return delicate ? device.pack_unquantized(value) : device.pack(value);
      };
      if (parameter.role == Role::matrix) {
        views_[id].operand =
            load(staging.borrow(device.info().master_type, parameter.rows, parameter.columns));
        return;
      }
      const bool narrow = device.info().quantized && parameter.role == Role::table;
      const OwnedTensor value = device.new_tensor(narrow ? DType::bf16 : device.info().master_type,
                                                  parameter.rows, parameter.columns);
      views_[id] = {.value = value.view, .operand = load(value)};
      storage_[id] = value.storage;
    });
  }

  std::span<const ParameterViews> views() const { return views_; }

 private:
  std::vector<ParameterViews> views_;
  std::vector<Buffer> storage_;
};

/// Master values, gradients and (below master precision) rounded values, as flat buffers of one layout.
/// Matrices and tables come first and vectors last, so that an optimizer finds long runs to treat alike.
class TrainableParameters {
 public:
  /// A parameter's place in the flat buffers, with the padding that aligns the next one.
  struct Slot {
    ParameterId id;
    Index first;
    Index size;
  };

  TrainableParameters(const Device& device, const ParameterTable& table, const ValueSource& source)
      : device_(&device), views_(table.size()) {
    for (const bool vectors : {false, true}) {
      for (ParameterId id = 0; id < table.size(); ++id) {
        if (table[id].is_vector() != vectors) continue;
        slots_.push_back({id, size_, round_up(table[id].size(), 128)});
        size_ += slots_.back().size;
      }
    }
    const DeviceInfo& info = device.info();
    values_ = zeros();
    gradients_ = zeros();
    if (info.activation_type != info.master_type)
      rounded_ = device.new_tensor(info.activation_type, 1, size_);

    for (const Slot& slot : slots_) {
      const Parameter& parameter = table[slot.id];
      const auto within = [&](Tensor flat) {
        return flat.column_range(slot.first, parameter.size()).reshaped(parameter.rows, parameter.columns);
      };
      views_[slot.id] = {.value = within(values()),
                         .operand = {.matrix = within(rounded() ? rounded() : values()),
                                     .quantized = info.trains_quantized && parameter.role == Role::matrix &&
                                                  !parameter.in_head},
                         .gradient = within(gradients())};
    }
    assign(source);
  }

  void assign(const ValueSource& source) const {
    write(source, values());
    if (rounded()) device_->copy(values(), rounded());
  }

  /// Fills a buffer of this layout.
  void write(const ValueSource& source, Tensor flat) const {
    for (const Slot& slot : slots_) {
      upload_parameter(*device_, source, slot.id,
                       flat.column_range(slot.first, views_[slot.id].value.size()));
    }
  }

  /// Reads a buffer of this layout as it is at each call. The result keeps it alive, but not the device.
  ValueSource read(const OwnedTensor& flat) const {
    std::vector<Index> firsts(slots_.size());
    for (const Slot& slot : slots_) firsts[slot.id] = slot.first;
    return [device = device_, flat, firsts](ParameterId id, Index first, std::span<float> out) {
      device->download(flat.view.column_range(firsts[id] + first, std::ssize(out)), host_tensor(out));
    };
  }

  /// A new buffer of the same layout, such as an optimizer's moments.
  OwnedTensor zeros() const {
    OwnedTensor flat = device_->new_tensor(device_->info().master_type, 1, size_);
    device_->zero(flat.view);
    return flat;
  }

  std::span<const ParameterViews> views() const { return views_; }
  std::span<const Slot> slots() const { return slots_; }
  Tensor values() const { return values_.view; }
  Tensor gradients() const { return gradients_.view; }
  Tensor rounded() const { return rounded_.view; }

  ValueSource source() const { return read(values_); }

 private:
  const Device* device_;
  Index size_ = 0;
  std::vector<Slot> slots_;
  std::vector<ParameterViews> views_;
  OwnedTensor values_, gradients_, rounded_;
};

}  // namespace legere::nn
