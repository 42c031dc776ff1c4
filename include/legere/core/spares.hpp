// Working memory that serves again. The system clears each fresh page, which can take longer than the work.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "legere/core/tensor.hpp"

namespace legere {

/// Several threads may borrow at once. It holds as many as were ever out together.
template <class T>
class Spares {
 public:
  /// The one returned last, as it was left, or else a new one. It may outlive the lender.
  std::shared_ptr<T> borrow() const {
    std::list<T> one;  // Moving its node back cannot throw.
    {
      const std::scoped_lock lock(shelf_->mutex);
      if (!shelf_->idle.empty()) one.splice(one.end(), shelf_->idle, shelf_->idle.begin());
    }
    T* const item = one.empty() ? &one.emplace_back() : &one.front();
    return {item, [lender = std::weak_ptr(shelf_), one = std::move(one)](T*) mutable {
              if (const std::shared_ptr<Shelf> shelf = lender.lock()) {
                const std::scoped_lock lock(shelf->mutex);
                shelf->idle.splice(shelf->idle.begin(), one);
              }
              one.clear();
            }};
  }

 private:
  struct Shelf {
    std::mutex mutex;
    std::list<T> idle;
  };

  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
};

class SpareMatrices {
 public:
  explicit SpareMatrices(std::function<Buffer(Index bytes)> allocate) : allocate_(std::move(allocate)) {}

  /// Uninitialised. Its memory serves again once the last copy of its storage has gone.
  OwnedTensor borrow(DType type, Index rows, Index columns) const {
    const std::shared_ptr<Room> room = rooms_.borrow();
    if (const Index bytes = rows * columns * size_of(type); bytes > room->bytes) {
      *room = {};  // Free it before its replacement is allocated.
      *room = {allocate_(bytes), bytes};
    }
    return {{room->storage.get(), type, rows, columns, columns}, Buffer(room, room->storage.get())};
  }

 private:
  struct Room {
    Buffer storage{};
    Index bytes = 0;
  };

  std::function<Buffer(Index)> allocate_;
  Spares<Room> rooms_;
};

}  // namespace legere
