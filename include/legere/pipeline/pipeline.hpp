// Composing policies into a type: Pipeline<Electra<Large>, Discriminator, Truncate>.
#pragma once

#include <filesystem>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "legere/pipeline/defaults.hpp"
#include "legere/pipeline/engine_training.hpp"

namespace legere {

template <class E, class H, class L, class O, class I, class B>
class BasicPipeline;

namespace detail {

enum class Axis : std::uint8_t { encoder, head, loss, optimizer, long_input, backend, none };

template <class P>
inline constexpr Axis axis_of = Encoder<P>                    ? Axis::encoder
                                : ClozeHead<P> || SpanHead<P> ? Axis::head
                                : Loss<P>                     ? Axis::loss
                                : Optimizer<P>                ? Axis::optimizer
                                : LongInput<P>                ? Axis::long_input
                                : Backend<P>                  ? Axis::backend
                                                              : Axis::none;

template <Axis A, class Fallback, class... Policies>
struct FindOnAxis : std::type_identity<Fallback> {};

template <Axis A, class Fallback, class First, class... Rest>
struct FindOnAxis<A, Fallback, First, Rest...>
    : std::conditional_t<axis_of<First> == A, std::type_identity<First>, FindOnAxis<A, Fallback, Rest...>> {};

template <Axis A, class Fallback, class... Policies>
using OnAxis = typename FindOnAxis<A, Fallback, Policies...>::type;

template <class... Policies>
constexpr int count_on_axis([[maybe_unused]] Axis axis) {
  return (0 + ... + (axis_of<Policies> == axis ? 1 : 0));
}

/// A policy that was only the old head's default follows the new head.
template <template <class> class Default, class Policy, class OldHead, class NewHead>
using Following = std::conditional_t<std::is_same_v<Policy, Default<OldHead>>, Default<NewHead>, Policy>;

/// The pipeline <E, H, L, O, I, B> with each of `Policies` put on its axis.
template <class E, class H, class L, class O, class I, class B, class... Policies>
struct Compose {
  static_assert(
      count_on_axis<Policies...>(Axis::none) == 0,
      "Each argument of a pipeline must be an encoder, head, loss, optimizer, long-input policy or backend.");
  static_assert(((axis_of<Policies> == Axis::none || count_on_axis<Policies...>(axis_of<Policies>) == 1) &&
                 ...),
                "A pipeline takes at most one policy on each axis.");

  using NewEncoder = OnAxis<Axis::encoder, E, Policies...>;
  using NewHead = OnAxis<Axis::head, H, Policies...>;
  using NewLoss = OnAxis<Axis::loss, Following<DefaultLoss, L, H, NewHead>, Policies...>;
  using NewLongInput = OnAxis<Axis::long_input, Following<DefaultLongInput, I, H, NewHead>, Policies...>;

  static_assert(!std::is_void_v<NewEncoder>, "A pipeline needs an encoder, such as Electra<> or Roberta<>.");
  static_assert(!std::is_void_v<NewHead>, "A pipeline needs a head, such as Discriminator or Span.");
  static_assert(loss_fits<NewHead, NewLoss>(Decision::binary),
                "This head judges each option alone, so it needs a binary loss such as Bce.");
  static_assert(loss_fits<NewHead, NewLoss>(Decision::multi_class),
                "This head chooses among several classes, so it needs a loss such as CrossEntropy.");
  static_assert(!ClozeHead<NewHead> || serves(only_of<Task, NewLongInput>(), Task::cloze),
                "A cloze head needs a cloze long-input policy, such as WindowMin or Truncate.");
  static_assert(!SpanHead<NewHead> || serves(only_of<Task, NewLongInput>(), Task::span),
                "A span head needs a span long-input policy, such as SlidingWindow or Truncate.");

  using Type = BasicPipeline<NewEncoder, NewHead, NewLoss, OnAxis<Axis::optimizer, O, Policies...>,
                             NewLongInput, OnAxis<Axis::backend, B, Policies...>>;
};

template <class H>
using TaskOf = std::conditional_t<SpanHead<H>, SpanTask, ClozeTask>;

/// The argument of type T, or else a T with its defaults.
template <class T, class... Arguments>
T given_or_default(const Arguments&... arguments) {
  if constexpr ((std::is_same_v<T, Arguments> || ...)) {
    return std::get<const T&>(std::tie(arguments...));
  } else {
    return T{};
  }
}

template <class T, class... Choices>
concept OneOf = (std::is_same_v<T, Choices> || ...);

}  // namespace detail

/// The policies in their one order. Name it through Pipeline; see Engine for what it does.
template <class E, class H, class L, class O, class I, class B>
class BasicPipeline : public Engine<detail::TaskOf<H>> {
 public:
  /// The same pipeline with these policies in place of those on their axes.
  template <class... Policies>
  using with = typename detail::Compose<E, H, L, O, I, B, Policies...>::Type;

  /// Opens a checkpoint folder or a hub id. `settings` are values of this pipeline's policies, or
  /// LoadOptions, in any order:  load("out", SlidingWindow{.max_length = 384}, Cpu<>{.threads = 4}).
  template <class... Settings>
  static BasicPipeline load(const std::filesystem::path& folder_or_id, const Settings&... settings) {
    const auto options = detail::given_or_default<LoadOptions>(settings...);
    return load(Inner::open_checkpoint(folder_or_id, options), settings...);
  }

  template <class... Settings>
  static BasicPipeline load(const Checkpoint& checkpoint, const Settings&... settings) {
    static_assert((detail::OneOf<Settings, E, H, L, O, I, B, LoadOptions> && ...),
                  "load takes only values of this pipeline's own policies, and LoadOptions.");
    using detail::given_or_default;
    return BasicPipeline(checkpoint,
                         {.encoder = AnyEncoder::of(given_or_default<E>(settings...)),
                          .head = detail::TaskOf<H>::ErasedHead::of(given_or_default<H>(settings...)),
                          .loss = AnyLoss::of(given_or_default<L>(settings...)),
                          .optimizer = AnyOptimizer::of(given_or_default<O>(settings...)),
                          .long_input = AnyLongInput::of(given_or_default<I>(settings...)),
                          .device = given_or_default<B>(settings...).open(),
                          .for_training = given_or_default<LoadOptions>(settings...).for_training,
                          .long_input_is_default = !detail::OneOf<I, Settings...>});
  }

 private:
  using Inner = Engine<detail::TaskOf<H>>;

  BasicPipeline(const Checkpoint& checkpoint, const typename Inner::Policies& policies)
      : Inner(checkpoint, policies) {}
};

/// Policies come in any order. The encoder and the head must be named; the other axes have defaults.
template <class... Policies>
using Pipeline = typename detail::Compose<void, void, DefaultLoss<void>, DefaultOptimizer,
                                          DefaultLongInput<void>, DefaultBackend, Policies...>::Type;

}  // namespace legere
