// The one exception type that legere throws, and the check that throws it.
#pragma once

#include <initializer_list>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace legere {

/// A failure whose message is one line that names the file or setting and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Training stopped because its caller asked it to.
class Interrupted : public Error {
 public:
  explicit Interrupted(const std::string& message = "interrupted") : Error(message) {}
};

namespace detail {

/// Anything that a stream can write. Erasing its type leaves one copy of the stream code for all messages.
struct Printable {
  const void* value;
  void (*print)(std::ostream&, const void*);

  template <class T>
  static Printable of(const T& value) {
    if constexpr (std::is_array_v<T>) {
      return {value, [](std::ostream& out, const void* text) { out << static_cast<const char*>(text); }};
    } else if constexpr (std::is_function_v<T>) {  // A manipulator, such as std::fixed.
      return {reinterpret_cast<const void*>(&value), [](std::ostream& out, const void* erased) {
                out << reinterpret_cast<T*>(const_cast<void*>(erased));
              }};
    } else {
      return {static_cast<const void*>(&value),
              [](std::ostream& out, const void* erased) { out << *static_cast<const T*>(erased); }};
    }
  }
};

[[gnu::noinline]] inline std::string print_all(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // Numbers go into files too.
  for (const Printable& part : parts) part.print(text, part.value);
  return text.str();
}

[[noreturn, gnu::noinline]] inline void throw_error(std::initializer_list<Printable> parts) {
  throw Error(print_all(parts));
}

}  // namespace detail

/// The parts, written one after another.
template <class... Parts>
std::string concat(const Parts&... parts) {
  return detail::print_all({detail::Printable::of(parts)...});
}

/// The items, with commas between them.
template <class Items>
std::string comma_separated(const Items& items) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : ", ", item);
  return text;
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  detail::throw_error({detail::Printable::of(parts)...});
}

/// The parts are joined only on failure, so a check costs no allocation.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

namespace detail {

/// Runs `read`, putting `place` before the message of an Error that it throws.
template <class Place, class Read>
decltype(auto) reading_at(const Place& place, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    fail(place, ": ", error.what());
  }
}

}  // namespace detail

}  // namespace legere
