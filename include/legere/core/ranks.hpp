// The processes that share one job. Each runs the same program on the same data, and takes a share of the
// work. By default there is one; train/mpi.hpp connects several.
#pragma once

#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "legere/core/device.hpp"
#include "legere/core/json.hpp"

namespace legere {

/// What a transport provides. Every rank must make the same calls in the same order.
struct Transport {
  int index = 0;
  int count = 1;
  int index_on_machine = 0;
  int count_on_machine = 1;
  /// Gives every rank the text of each.
  std::function<std::vector<std::string>(const std::string& own)> gather{};
  /// Replaces a flat buffer by its sum over the ranks.
  std::function<void(const Device&, Tensor flat)> sum{};
};

class Ranks {
 public:
  Ranks() = default;
  explicit Ranks(Transport transport) : transport_(std::move(transport)) {}

  int index() const { return transport_.index; }
  int count() const { return transport_.count; }
  int index_on_machine() const { return transport_.index_on_machine; }
  int count_on_machine() const { return transport_.count_on_machine; }

  void sum(const Device& device, Tensor flat) const {
    if (count() > 1) transport_.sum(device, flat);
  }

  /// This rank's part of `items`. The parts follow each other, and cost about the same.
  template <class Item, class Cost>
  std::span<const Item> share(std::span<const Item> items, const Cost& cost_of) const {
    double total = 0;
    for (const Item& item : items) total += cost_of(item);
    std::size_t first = 0;
    std::size_t end = 0;
    double before = 0;
    for (const Item& item : items) {
      const double cost = cost_of(item);
      const auto owner = static_cast<int>((before + cost / 2) / total * count());
      first += owner < index() ? 1 : 0;
      end += owner <= index() ? 1 : 0;
      before += cost;
    }
    return items.subspan(first, end - first);
  }

  /// Runs `work` on every rank, and gives each the results of all. If it throws on one, this throws on all,
  /// so that none is left waiting.
  std::vector<Json> together(const std::function<Json()>& work) const {
    if (count() == 1) return std::vector<Json>(1, work());
    Json outcome;
    try {
      outcome["result"] = work();
    } catch (const Interrupted&) {
      outcome["interrupted"] = true;
    } catch (const std::exception& error) {
      outcome["error"] = error.what();
    }
    std::string own;
    Json::to_cbor(outcome, own);
    std::vector<Json> results;
    bool interrupted = false;
    for (const std::string& bytes : transport_.gather(own)) {
      Json other = Json::from_cbor(bytes);
      if (other.contains("error")) fail(other["error"].get<std::string>());
      interrupted = interrupted || other.contains("interrupted");
      results.push_back(std::move(other["result"]));
    }
    if (interrupted) throw Interrupted();
    return results;
  }

  /// Likewise for work that only the first rank does, such as writing a file.
  Json ask_first(const std::function<Json()>& work) const {
    return together([&] { return index() == 0 ? work() : Json(); }).front();
  }

  void on_first(const std::function<void()>& work) const {
    ask_first([&] {
      work();
      return Json();
    });
  }

 private:
  Transport transport_;
};

}  // namespace legere
