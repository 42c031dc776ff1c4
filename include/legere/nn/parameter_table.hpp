// The list of a model's parameters: their names in a checkpoint, shapes and roles. It holds no values.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "legere/core/tensor.hpp"

namespace legere::nn {

enum class Role : std::uint8_t {
  matrix,  ///< Multiplied by. Starts random, and decays.
  table,   ///< Looked up. Starts random, and decays.
  bias,    ///< Starts at 0.
  gain,    ///< Starts at 1.
};

/// How a new matrix starts, where random values would do harm.
enum class Start : std::uint8_t { by_role, zero, identity };

struct Parameter {
  /// The checkpoint's tensors that make it up, one below another in equal parts; usually there is one.
  std::vector<std::string> names{};
  Role role = Role::matrix;
  Index rows = 1;  ///< 1 for a bias or a gain.
  Index columns = 0;
  std::string alias{};      ///< Another name under which a checkpoint may hold it.
  bool in_head = false;     ///< A checkpoint may lack it, and then training makes a new one.
  bool multiplied = false;  ///< Every matrix, and a table that an output layer is tied to.

  Index size() const { return rows * columns; }
  Index part_size() const { return size() / std::ssize(names); }
  bool is_vector() const { return role == Role::bias || role == Role::gain; }

  /// The shape of each part in a checkpoint.
  std::vector<Index> stored_shape() const {
    if (is_vector()) return {part_size()};
    return {rows / std::ssize(names), columns};
  }
};

using ParameterId = std::size_t;

class ParameterTable {
 public:
  /// Declaring a name again shares the parameter: that is all that ALBERT's layers and tied outputs need.
  ParameterId declare(Parameter parameter) {
    parameter.multiplied = parameter.role == Role::matrix;
    parameter.in_head = in_head_;
    const auto found = std::ranges::find(all_, parameter.names, &Parameter::names);
    if (found == all_.end()) {
      all_.push_back(std::move(parameter));
      return all_.size() - 1;
    }
    require(found->rows == parameter.rows && found->columns == parameter.columns, parameter.names.front(),
            " is declared as both [", found->rows, ", ", found->columns, "] and [", parameter.rows, ", ",
            parameter.columns, "]");
    found->multiplied = found->multiplied || parameter.multiplied;
    return static_cast<ParameterId>(found - all_.begin());
  }

  /// What is declared from here on belongs to the head.
  void begin_head() { in_head_ = true; }

  void set_start(const std::string& name, Start start) { starts_[name] = start; }
  Start start_of(const std::string& name) const {
    return starts_.contains(name) ? starts_.at(name) : Start::by_role;
  }

  const Parameter& operator[](ParameterId id) const { return all_[id]; }
  std::size_t size() const { return all_.size(); }
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  std::vector<Parameter> all_;
  std::map<std::string, Start> starts_;
  bool in_head_ = false;
};

}  // namespace legere::nn
