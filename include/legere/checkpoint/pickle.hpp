// Python's pickle format, read as plain data. Nothing is imported or called: a global is only a name, and a
// call only a record of that name and its arguments. It covers what torch.save writes for a state dict.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <ios>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/checkpoint/bytes.hpp"
#include "legere/core/error.hpp"

namespace legere::detail::weight_files {

/// Bounds time and memory. A tensor takes about 35 steps.
inline constexpr std::size_t max_pickle_steps = std::size_t{1} << 21;

struct PickleValue {
  enum class Kind : std::uint8_t {
    none,
    integer,
    other_number,
    text,
    tuple,
    list,
    dict,
    global,
    call,
    stored
  };

  Kind kind = Kind::none;
  std::int64_t integer = 0;  ///< Booleans too.
  std::string_view text{};   ///< A string, a global's name, or the bytes of a number that is not kept.
  /// A sequence's items; a dict's keys and values in turn; a call's global and arguments; a stored object's
  /// persistent id. They may form cycles, so nothing walks them recursively.
  std::vector<const PickleValue*> items{};

  const PickleValue& as(Kind expected) const {
    require(kind == expected, "corrupt: the pickle has a value of the wrong type");
    return *this;
  }

  const PickleValue& at(std::size_t index) const {
    require(index < items.size(), "corrupt: the pickle has a sequence that is too short");
    return *items[index];
  }
};

/// One pickle, taken from the front of a reader whose bytes must outlive it.
class Pickle {
 public:
  using Kind = PickleValue::Kind;
  using AcceptGlobal = bool (*)(std::string_view module, std::string_view name);

  /// A global that `accept` turns down is refused by name.
  Pickle(ByteReader& in, AcceptGlobal accept) : accept_(accept) {
    for (auto code = in.number<Opcode>(); code != Opcode::stop; code = in.number<Opcode>()) {
      spend(1);
      step(code, in);
    }
    root_ = pop();
  }
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;
  ~Pickle() = default;

  const PickleValue& root() const { return *root_; }

 private:
  // clang-format off
  /// Named as in Python's pickletools.
  enum class Opcode : std::uint8_t {
    proto = 0x80, frame = 0x95, stop = 0x2E, mark = 0x28,
    none = 0x4E, newtrue = 0x88, newfalse = 0x89,
    binint1 = 0x4B, binint2 = 0x4D, binint = 0x4A, long1 = 0x8A, binfloat = 0x47,
    binunicode = 0x58, short_binunicode = 0x8C, binstring = 0x54, short_binstring = 0x55,
    empty_tuple = 0x29, tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87, tuple = 0x74,
    empty_list = 0x5D, append = 0x61, appends = 0x65,
    empty_dict = 0x7D, setitem = 0x73, setitems = 0x75,
    binput = 0x71, long_binput = 0x72, memoize = 0x94, binget = 0x68, long_binget = 0x6A,
    global = 0x63, stack_global = 0x93, reduce = 0x52, build = 0x62, binpersid = 0x51,
  };

  void step(Opcode code, ByteReader& in) {
    using enum Opcode;
    switch (code) {
      case proto:            in.take(1); break;
      case frame:            in.take(8); break;
      case mark:             marks_.push_back(stack_.size()); break;
      case none:             push({}); break;
      case newtrue:          push({Kind::integer, 1}); break;
      case newfalse:         push({Kind::integer, 0}); break;
      case binint1:          push({Kind::integer, in.number<std::uint8_t>()}); break;
      case binint2:          push({Kind::integer, in.number<std::uint16_t>()}); break;
      case binint:           push({Kind::integer, in.number<std::int32_t>()}); break;
      case long1:            push(long_integer(in.take(in.number<std::uint8_t>()))); break;
      case binfloat:         push({Kind::other_number, 0, in.take(8)}); break;
      case binunicode:
      case binstring:        push({Kind::text, 0, in.take(in.number<std::uint32_t>())}); break;
      case short_binunicode:
      case short_binstring:  push({Kind::text, 0, in.take(in.number<std::uint8_t>())}); break;
      case empty_tuple:      push({Kind::tuple}); break;
      case tuple1:           wrap(Kind::tuple, 1); break;
      case tuple2:           wrap(Kind::tuple, 2); break;
      case tuple3:           wrap(Kind::tuple, 3); break;
      case tuple:            wrap(Kind::tuple, pop_mark()); break;
      case empty_list:       push({Kind::list}); break;
      case append:           extend(Kind::list, 1); break;
      case appends:          extend(Kind::list, pop_mark()); break;
      case empty_dict:       push({Kind::dict}); break;
      case setitem:          extend(Kind::dict, 2); break;
      case setitems:         extend(Kind::dict, pop_mark()); break;
      case binput:           remember(in.number<std::uint8_t>()); break;
      case long_binput:      remember(in.number<std::uint32_t>()); break;
      case memoize:          remember(memo_.size()); break;
      case binget:           recall(in.number<std::uint8_t>()); break;
      case long_binget:      recall(in.number<std::uint32_t>()); break;
      case global:           global_from_lines(in); break;
      case stack_global:     global_from_stack(); break;
      case reduce:           record_call(); break;
      case build:            pop(); break;  // A state dict's attributes hold only module versions.
      case binpersid:        wrap(Kind::stored, 1); break;
      default: fail("corrupt, or not a state dict: pickle opcode 0x", std::hex, static_cast<int>(code));
    }
  }
  // clang-format on

  void spend(std::size_t steps) {
    steps_ += steps;
    require(steps_ <= max_pickle_steps, "the pickle is longer than the limit of ", max_pickle_steps,
            " steps");
  }

  void push(PickleValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }

  /// How many values lie above the last mark; an opcode cannot reach below it.
  std::size_t reachable() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  void need(std::size_t count) const {
    require(count <= reachable(), "corrupt: the pickle lacks an operand");
  }

  PickleValue* top() const {
    need(1);
    return stack_.back();
  }

  PickleValue* pop() {
    PickleValue* value = top();
    stack_.pop_back();
    return value;
  }

  std::vector<const PickleValue*> pop_many(std::size_t count) {
    need(count);
    std::vector<const PickleValue*> items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  /// Returns the number of values that were above it.
  std::size_t pop_mark() {
    require(!marks_.empty(), "corrupt: the pickle lacks a mark");
    const std::size_t count = reachable();
    marks_.pop_back();
    return count;
  }

  void wrap(Kind kind, std::size_t count) { push({.kind = kind, .items = pop_many(count)}); }

  void extend(Kind kind, std::size_t count) {
    const std::vector<const PickleValue*> items = pop_many(count);
    PickleValue& container = *top();
    require(container.kind == kind && (kind != Kind::dict || count % 2 == 0),
            "corrupt: the pickle adds items that do not fit their container");
    container.items.append_range(items);
  }

  void remember(std::size_t index) { memo_[index] = top(); }

  void recall(std::size_t index) {
    const auto found = memo_.find(index);
    require(found != memo_.end(), "corrupt: the pickle refers to a value that it never stored");
    stack_.push_back(found->second);
  }

  /// Little-endian two's complement, of any length.
  static PickleValue long_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(std::int64_t)) return {Kind::other_number, 0, bytes};
    std::uint64_t bits = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? ~std::uint64_t{0} : 0;
    for (std::size_t i = bytes.size(); i-- > 0;) bits = bits << 8 | static_cast<unsigned char>(bytes[i]);
    return {Kind::integer, static_cast<std::int64_t>(bits)};
  }

  void push_global(std::string_view module, std::string_view name) {
    require(accept_(module, name), "not a plain state dict: the pickle asks for ", in_quotes(name),
            " of module ", in_quotes(module), ", and legere runs no code from a checkpoint");
    push({Kind::global, 0, name});
  }

  void global_from_lines(ByteReader& in) {
    const auto line = [&] {
      const std::string_view text = in.take(std::min(in.rest().find('\n'), in.rest().size()));
      in.take(1);
      return text;
    };
    const std::string_view module = line();
    push_global(module, line());
  }

  void global_from_stack() {
    const std::string_view name = pop()->as(Kind::text).text;
    push_global(pop()->as(Kind::text).text, name);
  }

  /// An OrderedDict becomes a dict here, since the opcodes that follow fill it.
  void record_call() {
    const PickleValue& arguments = pop()->as(Kind::tuple);
    const PickleValue& function = pop()->as(Kind::global);
    if (function.text != "OrderedDict") {
      push({.kind = Kind::call, .items = {&function, &arguments}});
      return;
    }
    push({Kind::dict});
    if (arguments.items.empty()) return;
    for (const PickleValue* pair : arguments.at(0).as(Kind::list).items) {  // As Python 2 wrote it.
      spend(1);
      top()->items.insert(top()->items.end(), {&pair->at(0), &pair->at(1)});
    }
  }

  AcceptGlobal accept_;
  std::deque<PickleValue> values_;  ///< Owns every value; a deque never moves them.
  std::vector<PickleValue*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::size_t, PickleValue*> memo_;
  std::size_t steps_ = 0;
  const PickleValue* root_ = nullptr;
};

}  // namespace legere::detail::weight_files
