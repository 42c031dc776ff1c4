// legere in one header. Generated from include/legere by `./run amalgamate`: edit those files.
// SPDX-License-Identifier: MIT
#pragma once

// ==== legere/core/random.hpp
// Counter-based random numbers: each is a pure function of its key, so results do not depend on the
// standard library, the thread count or the order of the calls.

#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <utility>
#include <vector>

namespace legere {

/// A bijection in which every input bit affects every output bit (MurmurHash3's constants).
constexpr std::uint32_t mix32(std::uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

/// A point in a tree of random streams. `key[i]` is its i-th child.
struct RandomKey {
  std::uint64_t bits = 0;

  constexpr RandomKey operator[](std::uint64_t child) const {
    return {mix(mix(bits) + (child + 1) * 0x9e3779b97f4a7c15ULL)};
  }

  /// Uniform in (0, 1).
  constexpr double uniform() const { return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52; }

  /// Standard normal, by the Box-Muller transform.
  double normal() const {
    return std::sqrt(-2 * std::log((*this)[0].uniform())) *
           std::cos(2 * std::numbers::pi * (*this)[1].uniform());
  }

 private:
  /// SplitMix64's finaliser.
  static constexpr std::uint64_t mix(std::uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
  }
};

/// 0 to count - 1 in a random order. std::shuffle differs between standard libraries.
inline std::vector<std::size_t> permutation(std::size_t count, RandomKey key) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);  // NOLINT(modernize-use-ranges): nvcc reads this as C++20.
  for (std::size_t i = count; i > 1; --i) std::swap(order[i - 1], order[key[i].bits % i]);
  return order;
}

}  // namespace legere

// ==== legere/core/bfloat16.hpp
// bfloat16: the upper half of an IEEE single, with 8 bits of precision and the full range.

#include <bit>
#include <cstdint>

namespace legere {

/// Rounds the bits of a single to nearest, ties to even, leaving the result in the upper half.
/// `Bits` is a 32-bit unsigned integer or a vector of them. Quiet NaNs from arithmetic stay NaNs.
template <class Bits>
constexpr Bits round_to_upper_half(const Bits& bits) {
  return bits + ((bits >> 16) & 1U) + 0x7FFFU;
}

struct Bfloat16 {
  std::uint16_t bits;

  static constexpr Bfloat16 from(float value) {
    return {static_cast<std::uint16_t>(round_to_upper_half(std::bit_cast<std::uint32_t>(value)) >> 16)};
  }
  constexpr float value() const { return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16); }
};

}  // namespace legere

// ==== legere/core/error.hpp
// The one exception type that legere throws, and the check that throws it.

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

// ==== legere/core/tensor.hpp
// A view of a row-major matrix in a device's memory. Its element type is a run-time value, so the model
// is compiled once for every precision.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>

namespace legere {

using Index = std::int64_t;

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return divide_up(value, multiple) * multiple; }

enum class DType : std::uint8_t { fp32, fp64, bf16, int32 };

constexpr Index size_of(DType type) { return type == DType::fp64 ? 8 : type == DType::bf16 ? 2 : 4; }

constexpr std::string_view name_of(DType type) {
  return std::array{"fp32", "fp64", "bf16", "int32"}[static_cast<std::size_t>(type)];
}

template <class T>
constexpr DType dtype_of = std::is_same_v<const T, const float>      ? DType::fp32
                           : std::is_same_v<const T, const double>   ? DType::fp64
                           : std::is_same_v<const T, const Bfloat16> ? DType::bf16
                                                                     : DType::int32;

/// Default-constructed, it stands for an absent argument.
struct Tensor {
  void* data = nullptr;
  DType type = DType::fp32;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;  ///< Elements from one row to the next.

  explicit operator bool() const { return data != nullptr; }
  Index size() const { return rows * columns; }

  Tensor row_range(Index first, Index count) const {
    return {at(first * stride), type, count, columns, stride};
  }
  Tensor column_range(Index first, Index count) const { return {at(first), type, rows, count, stride}; }
  /// The same elements in another shape. The view must have no gaps between its rows.
  Tensor reshaped(Index new_rows, Index new_columns) const {
    return {data, type, new_rows, new_columns, new_columns};
  }

  /// Only for memory that the calling processor can address.
  template <class T>
  T* row(Index index) const {
    return static_cast<T*>(data) + index * stride;
  }

 private:
  void* at(Index element) const { return static_cast<std::byte*>(data) + element * size_of(type); }
};

/// A contiguous range in the host's memory, as one row.
template <class Range>
Tensor host_tensor(Range&& values) {
  using Element = std::remove_cvref_t<decltype(*std::data(values))>;
  const Index size = std::ssize(values);
  return {const_cast<Element*>(std::data(values)), dtype_of<Element>, 1, size, size};
}

inline void require_shape(std::string_view operation, const Tensor& tensor, Index rows, Index columns) {
  require(tensor.rows == rows && tensor.columns == columns, operation, ": expected shape [", rows, ", ",
          columns, "], found [", tensor.rows, ", ", tensor.columns, "]");
}

/// Owns device memory.
using Buffer = std::shared_ptr<void>;

struct OwnedTensor {
  Tensor view{};
  Buffer storage{};
};

}  // namespace legere

// ==== legere/core/dropout.hpp
// Dropout as a pure function, so that the backward pass recomputes the mask instead of storing it.
//
// Each row and each column gets a random odd key, and an element is kept when the product of its keys,
// modulo 2^32, reaches a threshold (multiply-shift hashing). A row's key comes from its identity (sample and
// position), not from its place in the batch, so the mask is the same however samples are packed.

#include <cstdint>

namespace legere {

struct DropoutMask {
  Tensor identities{};  ///< int32 [1, rows]
  std::uint32_t row_seed = 0;
  std::uint32_t column_seed = 0;
  std::uint32_t threshold = 0;
  double scale = 1;  ///< The factor on the elements that are kept.

  /// `site` must differ between steps, and between the dropouts of one pass.
  static DropoutMask make(double rate, RandomKey site, Tensor identities) {
    return {identities, static_cast<std::uint32_t>(site.bits), static_cast<std::uint32_t>(site.bits >> 32),
            static_cast<std::uint32_t>(rate * 0x1p32), 1 / (1 - rate)};
  }

  constexpr bool enabled() const { return threshold != 0; }

  /// In attention, each head has its own mask, and a column is a key's position in its sequence.
  constexpr std::uint32_t row_key(std::uint32_t identity, std::uint32_t head = 0) const {
    return mix32((identity ^ row_seed) + head * 0x9e3779b9U) | 1U;
  }
  constexpr std::uint32_t column_key(std::uint32_t column) const { return mix32(column_seed + column) | 1U; }
  constexpr bool keeps(std::uint32_t one_key, std::uint32_t other_key) const {
    return one_key * other_key >= threshold;
  }
};

}  // namespace legere

// ==== legere/core/formulas.hpp
// The element-wise formulas, written once for every backend. `V` is a number or a vector of numbers, and
// `Math` is the backend's set of elementary functions on it.

#include <cstdint>
#include <numbers>
#include <type_traits>

namespace legere {

enum class Activation : std::uint8_t { none, gelu, gelu_tanh, relu };

/// Calls `body` with the kind as a constant, so that the choice stays out of the inner loop.
template <class Body>
void with_activation(Activation kind, const Body& body) {
  switch (kind) {
    case Activation::none:
      return body(std::integral_constant<Activation, Activation::none>{});
    case Activation::gelu:
      return body(std::integral_constant<Activation, Activation::gelu>{});
    case Activation::gelu_tanh:
      return body(std::integral_constant<Activation, Activation::gelu_tanh>{});
    case Activation::relu:
      return body(std::integral_constant<Activation, Activation::relu>{});
  }
}

template <class V>
struct ValueAndSlope {
  V value;
  V slope;
};

///     gelu(x)      = x Φ(x)
///     gelu_tanh(x) = x (1 + tanh u) / 2 = x σ(2u),   u = sqrt(2 / π) (x + 0.044715 x³)
template <Activation Kind, class Math, class V>
constexpr ValueAndSlope<V> activate(const V& x) {
  constexpr double unit_density = std::numbers::inv_sqrtpi / std::numbers::sqrt2;  // φ(0)
  const auto constant = Math::constant;
  if constexpr (Kind == Activation::gelu) {
    const V bell = Math::exp(constant(-0.5) * x * x);
    const V below = Math::normal_cdf(x, bell);
    return {x * below, below + x * bell * constant(unit_density)};
  } else if constexpr (Kind == Activation::gelu_tanh) {
    constexpr double linear = 4 * unit_density;
    constexpr double cubic = linear * 0.044715;
    const V gate = Math::sigmoid(x * (constant(linear) + constant(cubic) * x * x));
    const V inner_slope = constant(linear) + constant(3 * cubic) * x * x;
    return {x * gate, gate + x * gate * (constant(1) - gate) * inner_slope};
  } else if constexpr (Kind == Activation::relu) {
    return {x * Math::step(x), Math::step(x)};
  } else {
    return {x, constant(1)};
  }
}

/// One step of any optimizer of Adam's family:
///
///     m = β1 m + (1 - β1) g
///     v = β2 v + (1 - β2) g²
///     θ = θ - decay θ - pull (θ - θ*) - step m / (sqrt(v) + ε)
///
/// θ* is the anchor, the value at the start. Bias correction is the optimizer's to fold into `step` and
/// `epsilon`.
struct AdamCoefficients {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double step = 0;
  double decay = 0;
  double pull = 0;

  friend bool operator==(const AdamCoefficients&, const AdamCoefficients&) = default;
};

template <class Math, class V>
constexpr void adam_update(const AdamCoefficients& c, const V& gradient, const V& anchor, V& m, V& v,
                           V& value) {
  const auto constant = Math::constant;
  m = constant(c.beta1) * m + constant(1 - c.beta1) * gradient;
  v = constant(c.beta2) * v + constant(1 - c.beta2) * gradient * gradient;
  value = value - (constant(c.decay) * value + constant(c.pull) * (value - anchor) +
                   constant(c.step) * m / (Math::sqrt(v) + constant(c.epsilon)));
}

}  // namespace legere

// ==== legere/core/device.hpp
// What a backend provides: memory and a few coarse operations. The model is written once over these.
// An operation covers a whole batch, so the virtual call costs nothing that can be measured.
//
// Activations have the device's `activation_type`. Parameters, their gradients, statistics and logits have
// its `master_type`. Parameter gradients always add; other outputs overwrite unless they say otherwise.
// Operations may be called from several threads at once.

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace legere {

/// `automatic` is bf16 where the hardware multiplies it natively, and otherwise fp32. `int8` trains in fp32,
/// and `int8_training` multiplies in int8 there too.
enum class Precision : std::uint8_t { automatic, fp32, bf16, fp64, fp8, int8, int8_training };

// Arguments of a backend, as in Cpu<Fp32>.
// NOLINTBEGIN(readability-identifier-naming): they stand among type names.
inline constexpr Precision Fp32 = Precision::fp32;
inline constexpr Precision Bf16 = Precision::bf16;
inline constexpr Precision Fp64 = Precision::fp64;
inline constexpr Precision Fp8 = Precision::fp8;
inline constexpr Precision Int8 = Precision::int8;
inline constexpr Precision Int8Training = Precision::int8_training;
// NOLINTEND(readability-identifier-naming)

struct DeviceInfo {
  std::string name{};
  DType activation_type = DType::fp32;
  DType master_type = DType::fp32;
  int threads = 1;
  Index token_budget = 0;  ///< Tokens in a batch that keep the device busy without wasting memory.
  std::string products{};  ///< The library and kernel behind matrix products.
  std::string row_kernels{};
  bool on_host = true;            ///< Its memory is the host's.
  bool quantized = false;         ///< Prediction multiplies in int8, and holds its tables in bf16.
  bool trains_quantized = false;  ///< Training multiplies by the encoder's weights in int8 too.
  int lanes = 1;                  ///< The passes over packed weights that `side_by_side` runs at once.

  std::string precision() const {
    return trains_quantized ? "int8-training" : quantized ? "int8" : std::string(name_of(activation_type));
  }
};

/// A weight matrix [outputs, inputs] in the form that the device multiplies by.
struct Operand {
  Tensor matrix{};
  Buffer storage{};
  std::shared_ptr<const void> packing{};  ///< The device's own description of the layout, if not row-major.
  bool quantized = false;                 ///< Its products, and those of its gradients, are in int8.
};

/// Sequence i occupies the packed rows from offsets[i] up to offsets[i + 1].
struct Segments {
  Tensor offsets{};  ///< int32 [1, sequences + 1]
  Index longest = 0;

  Index count() const { return offsets.columns - 1; }
};

/// Row r stands for row indices[r] of the table.
struct Lookup {
  Tensor table{};
  Tensor indices{};  ///< int32 [1, rows]
};

/// y = activation(x Wᵀ + bias)
struct LinearArguments {
  Tensor x{};
  const Operand* weight = nullptr;
  Tensor bias{};
  Activation activation = Activation::none;
  Tensor before_activation{};  ///< Written if present; the backward pass of an activation needs it.
  Tensor y{};                  ///< Of the activation type or the master type.
};

struct LinearGradients {
  Tensor y{};  ///< The input; it is overwritten if there is an activation.
  Tensor x{};
  bool add_to_x = false;
  Tensor weight{};
  Tensor bias{};
};

/// y = gain (s - mean(s)) / sqrt(variance(s) + ε) + shift,   s = dropout(x) + residual
struct NormArguments {
  Tensor x{};         ///< Replaced by s if `statistics` is present.
  Tensor residual{};  ///< Optional.
  DropoutMask dropout{};
  Tensor gain{};
  Tensor shift{};
  double epsilon = 0;
  Tensor statistics{};  ///< [rows, 2]: mean and 1 / deviation. Written if present, for the backward pass.
  Tensor y{};
};

struct NormGradients {
  Tensor y{};  ///< The input; replaced by the gradient of s, which is also the residual's.
  Tensor x{};  ///< Optional.
  Tensor gain{};
  Tensor shift{};
};

/// y = dropout(softmax(q kᵀ / sqrt(head size))) v, for each head of each sequence.
struct AttentionArguments {
  Index heads = 1;
  Segments queries{};
  Segments keys{};
  Tensor q{};
  Tensor k{};
  Tensor v{};
  DropoutMask dropout{};
  Tensor log_sums{};  ///< [heads, query rows] of softmax denominators. Written if present, for the backward
                      ///< pass.
  Tensor y{};
  bool quantized = false;  ///< q, k and v come from products in int8, so 16-bit integers serve for these.
};

struct AttentionGradients {
  Tensor y{};  ///< The input.
  Tensor q{};
  Tensor k{};
  Tensor v{};
};

/// Stretches of the flat buffers, each [1, size].
struct AdamArguments {
  AdamCoefficients coefficients{};
  double gradient_scale = 1;  ///< Clipping.
  Tensor gradients{};         ///< Left at zero, ready for the next step.
  Tensor first_moments{};
  Tensor second_moments{};
  Tensor values{};
  Tensor rounded{};  ///< Optional: receives the new values in the activation type.
  Tensor anchors{};  ///< Optional: without them nothing pulls.
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  /// The bytes that could still be allocated.
  virtual Index free_memory() const = 0;
  virtual Buffer allocate(Index bytes) const = 0;
  virtual void zero(Tensor tensor) const = 0;
  /// These three convert between floating-point types.
  virtual void upload(Tensor host, Tensor to) const = 0;
  virtual void download(Tensor from, Tensor host) const = 0;
  virtual void copy(Tensor from, Tensor to) const = 0;

  /// Prepares fixed weights for many forward passes. The result serves no backward pass.
  virtual Operand pack(const OwnedTensor& weight) const = 0;
  /// The same, but never in int8.
  virtual Operand pack_unquantized(const OwnedTensor& weight) const { return pack(weight); }

  /// y = the sum of the rows looked up. The tables have the activation type or the master type, or on a
  /// quantized device bf16.
  virtual void gather(std::span<const Lookup> lookups, Tensor y) const = 0;
  /// Adds each row of `rows` to its row of the table, in a fixed order.
  virtual void scatter_add(Tensor rows, const Lookup& into) const = 0;

  /// Row i of y is the mean of segment i of x.
  virtual void mean_rows(Tensor x, const Segments& segments, Tensor y) const = 0;
  virtual void mean_rows_backward(Tensor d_y, const Segments& segments, Tensor d_x) const = 0;

  /// Its own backward pass. `y` may be `x`.
  virtual void dropout(Tensor x, const DropoutMask& mask, Tensor y) const = 0;

  virtual void linear(const LinearArguments& arguments) const = 0;
  virtual void linear_backward(const LinearArguments& arguments, const LinearGradients& d) const = 0;

  virtual void norm(const NormArguments& arguments) const = 0;
  virtual void norm_backward(const NormArguments& arguments, const NormGradients& d) const = 0;

  virtual void attention(const AttentionArguments& arguments) const = 0;
  virtual void attention_backward(const AttentionArguments& arguments, const AttentionGradients& d) const = 0;

  virtual double sum_of_squares(Tensor flat) const = 0;
  virtual void adam(const AdamArguments& arguments) const = 0;

  /// Calls `load` on 0 to count - 1, from several threads if that fills the device's memory sooner.
  virtual void for_each_load(std::size_t count, const std::function<void(std::size_t)>& load) const {
    for (std::size_t i = 0; i < count; ++i) load(i);
  }

  /// Calls `pass(i, lane)` on 0 to count - 1. Calls in different lanes may run at the same time.
  virtual void side_by_side(std::size_t count, const std::function<void(std::size_t, int)>& pass) const {
    for (std::size_t i = 0; i < count; ++i) pass(i, 0);
  }

  std::vector<double> downloaded(Tensor tensor) const {
    std::vector<double> values(tensor.size());
    download(tensor, host_tensor(values).reshaped(tensor.rows, tensor.columns));
    return values;
  }

  OwnedTensor new_tensor(DType type, Index rows, Index columns) const {
    Buffer storage = allocate(rows * columns * size_of(type));
    return {{storage.get(), type, rows, columns, columns}, std::move(storage)};
  }
};

/// The backend axis: settings from which a device is opened.
template <class T>
concept Backend = requires(const T& backend) {
  { backend.open() } -> std::convertible_to<std::shared_ptr<const Device>>;
};

}  // namespace legere

// ==== legere/backend/cuda/cuda.hpp
// The CUDA backend as host code sees it: declarations only, so that nothing else needs nvcc.
// Link `legere::cuda`, or compile the single header once with nvcc and LEGERE_CUDA_IMPLEMENTATION.

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace legere {
namespace gpu {

inline constexpr int vector_size = 8;  ///< Elements for each thread and access: 16 bytes of bf16.
inline constexpr int widest_norm = 4096;
inline constexpr int largest_token_budget = 1 << 16;

struct Card {
  int index = 0;
  std::string name{};
  int capability = 0;  ///< 80 is Ampere and 90 is Hopper.
  Index memory = 0;    ///< In bytes.
  bool has_memory_pools = true;

  /// Why it cannot run in this precision, if so.
  std::optional<std::string> problem(Precision precision) const {
    if (capability < 80) return concat(name, " is older than Ampere");
    if (!has_memory_pools) return concat(name, " has no stream-ordered memory pools");
    if (precision == Precision::fp8 && capability < 90)
      return concat(name, " is older than Hopper, which fp8 needs");
    return std::nullopt;
  }
};

struct Survey {
  std::vector<Card> cards{};
  std::string why_none{};

  /// The first card that can run in this precision.
  const Card* find(Precision precision) const {
    for (const Card& card : cards) {
      if (!card.problem(precision)) return &card;
    }
    return nullptr;
  }

  /// Why none can, if so.
  std::optional<std::string> problem(Precision precision) const {
    if (find(precision) != nullptr) return std::nullopt;
    return "no usable GPU: " + (cards.empty() ? why_none : *cards.front().problem(precision));
  }
};

inline std::optional<std::string> head_size_problem(Index size, Precision precision) {
  if (precision == Precision::fp32 || size == 32 || size == 64 || size == 128) return std::nullopt;
  return concat("the GPU's attention takes heads of size 32, 64 or 128, not ", size, "; use fp32 or the CPU");
}

inline std::optional<std::string> width_problem(Index width) {
  if (width % vector_size == 0 && width <= widest_norm) return std::nullopt;
  return concat("the GPU's LayerNorm takes multiples of ", vector_size, " up to ", widest_norm,
                ", not a width of ", width, "; use the CPU");
}

/// Half of the memory goes to activations. ALBERT-xxlarge, the hungriest encoder, keeps 16 numbers of each
/// token for each of its 4096 columns and 12 layers. More than 32 full windows would gain no speed.
inline Index token_budget_for(Index memory, DType activation_type) {
  const Index windows = memory / 2 / (Index{512} * 16 * 4096 * 12 * size_of(activation_type));
  return 512 * std::clamp<Index>(windows, 1, 32);
}

/// The machine's GPUs. Without a driver it returns at once, with none.
Survey survey();

std::shared_ptr<const Device> open(Precision precision, std::optional<int> index, int token_budget);

}  // namespace gpu

/// Runs on an NVIDIA GPU, Ampere or later: in bf16 over fp32 master weights, unless told otherwise.
template <Precision P = Precision::automatic>
struct Cuda {
  static_assert(P != Int8 && P != Int8Training, "Only the CPU has int8: use Cpu<Int8>.");
  static_assert(P != Fp64, "The GPU runs in Bf16, Fp32 or Fp8.");

  std::optional<int> index{};  ///< Which GPU; the first that can run this precision unless given.
  int token_budget = 0;        ///< Tokens in one pass; 0 chooses from the GPU's memory.

  std::shared_ptr<const Device> open() const { return gpu::open(P, index, token_budget); }
};

}  // namespace legere

#ifdef LEGERE_CUDA_IMPLEMENTATION

// ==== legere/backend/cuda/stream.cuh
// One stream on one GPU, with its memory. All work of a device goes through it in order, so memory that is
// released is at once free for later work, and nothing waits but a download.

#include <cuda_runtime.h>
#include <thrust/system/cuda/execution_policy.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <mutex>
#include <type_traits>

namespace legere::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next launch would report it again.
  fail("CUDA: cannot ", action, ": ", cudaGetErrorString(status));
}

/// Owns a C handle. A destructor cannot report a failure; one that matters fails the next call too.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

/// Copies share the stream. Every member may be called from any thread.
class Stream {
 public:
  /// `token_budget` is for the advice when memory runs out.
  Stream(int index, Index token_budget) : state_(std::make_shared<State>()) {
    state_->index = index;
    state_->token_budget = token_budget;
    check(cudaSetDevice(index), "open the GPU");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    state_->stream.reset(stream);

    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = index;
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
    state_->pool.reset(pool);
    // The pool keeps all that it has had, so a steady step, or a new arena, never reaches the driver.
    std::uint64_t keep = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep), "set up the memory pool");

    for (Slot& slot : state_->slots) {
      void* memory = nullptr;
      check(cudaMallocHost(&memory, slot_bytes), "pin host memory");
      slot.memory.reset(memory);
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      slot.sent.reset(event);
    }
  }

  /// Also makes its GPU the calling thread's current one, as a launch needs.
  cudaStream_t get() const {
    check(cudaSetDevice(state_->index), "select the GPU");
    return state_->stream.get();
  }

  /// What the driver has left, and what the pool keeps without using it.
  Index free_memory() const {
    check(cudaStreamSynchronize(get()), "finish the GPU's work");
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "read the free memory");
    const auto in_pool = [&](cudaMemPoolAttr attribute) {
      std::uint64_t bytes = 0;
      check(cudaMemPoolGetAttribute(state_->pool.get(), attribute, &bytes), "read the free memory");
      return bytes;
    };
    return static_cast<Index>(free + in_pool(cudaMemPoolAttrReservedMemCurrent) -
                              in_pool(cudaMemPoolAttrUsedMemCurrent));
  }

  Buffer allocate(Index bytes) const {
    return {take(bytes), [self = *this](void* memory) { self.release(memory); }};
  }

  void zero_bytes(void* to, Index count) const {
    check(cudaMemsetAsync(to, 0, count, get()), "clear memory");
  }
  void copy_bytes(void* to, const void* from, Index count) const {
    check(cudaMemcpyAsync(to, from, count, cudaMemcpyDeviceToDevice, get()), "copy memory");
  }

  /// Goes through pinned slots in turn, because a copy from ordinary memory may wait for the whole stream.
  void upload_bytes(void* to, const void* host, Index count) const {
    const std::scoped_lock lock(state_->uploading);
    const cudaStream_t stream = get();
    for (Index first = 0; first < count; first += slot_bytes) {
      const Index size = std::min(count - first, Index{slot_bytes});
      const Slot& slot = state_->slots[state_->uploads++ % state_->slots.size()];
      check(cudaEventSynchronize(slot.sent.get()), "finish the GPU's work");
      std::memcpy(slot.memory.get(), static_cast<const char*>(host) + first, size);
      check(cudaMemcpyAsync(static_cast<char*>(to) + first, slot.memory.get(), size, cudaMemcpyHostToDevice,
                            stream),
            "copy to the GPU");
      check(cudaEventRecord(slot.sent.get(), stream), "record an event");
    }
  }

  void download_bytes(void* host, const void* from, Index count) const {
    check(cudaMemcpyAsync(host, from, count, cudaMemcpyDeviceToHost, get()), "copy from the GPU");
    check(cudaStreamSynchronize(get()), "finish the GPU's work");
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
              const Arguments&... arguments) const {
    const cudaStream_t stream = get();
    if (shared_bytes > 0) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
            "reserve shared memory");
    }
    kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
    check(cudaGetLastError(), "launch a kernel");
  }

  /// Gives Thrust its temporary storage from the pool.
  struct Allocator {
    using value_type = char;
    const Stream* stream;

    char* allocate(std::size_t bytes) const { return static_cast<char*>(stream->take(bytes)); }
    void deallocate(char* memory, std::size_t /*bytes*/) const { stream->release(memory); }
  };

  auto policy() const { return thrust::cuda::par_nosync(Allocator{this}).on(get()); }

 private:
  static constexpr Index slot_bytes = Index{1} << 20;

  struct Slot {
    Owned<void*, cudaFreeHost> memory;
    Owned<cudaEvent_t, cudaEventDestroy> sent;
  };

  struct State {
    int index = 0;
    Index token_budget = 0;
    Owned<cudaStream_t, cudaStreamDestroy> stream;
    Owned<cudaMemPool_t, cudaMemPoolDestroy> pool;
    std::mutex uploading;
    std::array<Slot, 4> slots;
    std::size_t uploads = 0;

    ~State() {
      if (stream) cudaStreamSynchronize(stream.get());  // It may still be reading the slots.
    }
  };

  void* take(Index bytes) const {
    void* memory = nullptr;
    // cuBLASLt's heuristics assume that matrices start at multiples of 256 bytes.
    const cudaError_t status =
        cudaMallocFromPoolAsync(&memory, round_up(std::max<Index>(bytes, 1), 256), state_->pool.get(), get());
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      fail("the GPU is out of memory (", divide_up(bytes, 1 << 20),
           " MiB more were needed); lower the token ", "budget from ", state_->token_budget,
           " (--token-budget) or the maximum length, or use a smaller model");
    }
    check(status, "allocate memory");
    return memory;
  }

  void release(void* memory) const {
    cudaSetDevice(state_->index);
    cudaFreeAsync(memory, state_->stream.get());
  }

  std::shared_ptr<State> state_;
};

}  // namespace legere::gpu

// ==== legere/backend/cuda/elements.cuh
// Element-wise work through Thrust. It is written over a `Queue`, which names the system and owns memory:
// a CUDA stream in the backend, and OpenMP in the tests. A queue has policy(), allocate(bytes),
// copy_bytes(to, from, count) and zero_bytes(to, count).

#include <cuda_bf16.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system_error.h>

#include <cstdint>

namespace legere::gpu {

/// Not Bfloat16: its rounding would carry the GPU's NaN, which has every low bit set, over into a zero.
using Half = __nv_bfloat16;

/// Neighbouring elements that one instruction loads or stores.
template <class T, int N>
struct alignas(sizeof(T) * N) Group {
  T values[N];
};

/// Runs a call to Thrust, whose failures become ours.
template <class Call>
auto checked(const Call& call) {
  try {
    return call();
  } catch (const thrust::system_error& error) {
    fail("CUDA: ", error.what());
  }
}

template <class Queue, class Body>
void for_each_index(const Queue& queue, Index count, Body body) {
  checked([&] { thrust::for_each_n(queue.policy(), thrust::counting_iterator<Index>(0), count, body); });
}

/// Calls `body(row, column)`. Neighbouring threads get neighbouring columns.
template <class Queue, class Body>
void for_each_cell(const Queue& queue, Index rows, Index columns, Body body) {
  for_each_index(queue, rows * columns, [=] __host__ __device__(Index i) { body(i / columns, i % columns); });
}

template <class Queue>
OwnedTensor scratch(const Queue& queue, DType type, Index rows, Index columns) {
  Buffer storage = queue.allocate(rows * columns * size_of(type));
  return {{storage.get(), type, rows, columns, columns}, std::move(storage)};
}

inline bool is_dense(const Tensor& tensor) { return tensor.rows <= 1 || tensor.stride == tensor.columns; }
inline Index bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.type); }

/// A floating-point tensor, read and written as fp32. All threads take the same branch on its type, which
/// costs nothing beside the memory access and leaves one kernel for every precision.
class Cells {
 public:
  Cells() = default;
  explicit Cells(const Tensor& tensor) : data_(tensor.data), stride_(tensor.stride), type_(tensor.type) {
    require(type_ != DType::int32, "expected floating-point numbers, found int32");
  }

  __host__ __device__ float operator()(Index row, Index column) const {
    if (type_ == DType::bf16) return __bfloat162float(at<Half>(row, column));
    if (type_ == DType::fp32) return at<float>(row, column);
    return static_cast<float>(at<double>(row, column));
  }

  __host__ __device__ void set(Index row, Index column, float value) const {
    if (type_ == DType::bf16) {
      at<Half>(row, column) = __float2bfloat16(value);
    } else if (type_ == DType::fp32) {
      at<float>(row, column) = value;
    } else {
      at<double>(row, column) = value;
    }
  }

 private:
  template <class T>
  __host__ __device__ T& at(Index row, Index column) const {
    return static_cast<T*>(data_)[row * stride_ + column];
  }

  void* data_ = nullptr;
  Index stride_ = 0;
  DType type_ = DType::fp32;
};

/// A DropoutMask over the rows of a batch, with its scale out of fp64, which most GPUs are slow at.
class RowDropout {
 public:
  explicit RowDropout(const DropoutMask& mask)
      : mask_(mask),
        identities_(mask.enabled() ? mask.identities.row<const std::uint32_t>(0) : nullptr),
        scale_(static_cast<float>(mask.scale)) {}

  constexpr bool enabled() const { return mask_.enabled(); }
  constexpr float scale() const { return scale_; }
  constexpr std::uint32_t row_key(Index row, int head = 0) const {
    return enabled() ? mask_.row_key(identities_[row], head) : 0;
  }
  constexpr std::uint32_t column_key(Index column) const {
    return mask_.column_key(static_cast<std::uint32_t>(column));
  }
  constexpr bool keeps(std::uint32_t one_key, std::uint32_t other_key) const {
    return mask_.keeps(one_key, other_key);
  }
  constexpr float factor(std::uint32_t key_of_row, Index column) const {
    return keeps(key_of_row, column_key(column)) ? scale_ : 0;
  }

 private:
  DropoutMask mask_;
  const std::uint32_t* identities_;
  float scale_;
};

template <class Queue>
void zero(const Queue& queue, Tensor tensor) {
  if (is_dense(tensor)) return queue.zero_bytes(tensor.data, bytes_of(tensor));
  const Cells cells(tensor);
  for_each_cell(queue, tensor.rows, tensor.columns,
                [=] __host__ __device__(Index row, Index column) { cells.set(row, column, 0); });
}

template <class Queue>
void copy(const Queue& queue, Tensor from, Tensor to) {
  require_shape("copy", to, from.rows, from.columns);
  if (from.type == to.type && is_dense(from) && is_dense(to)) {
    return queue.copy_bytes(to.data, from.data, bytes_of(from));
  }
  const Cells in(from);
  const Cells out(to);
  for_each_cell(queue, from.rows, from.columns,
                [=] __host__ __device__(Index row, Index column) { out.set(row, column, in(row, column)); });
}

/// `tensor` itself if it has that type and no gaps.
template <class Queue>
OwnedTensor dense_as(const Queue& queue, DType type, const OwnedTensor& tensor) {
  if (tensor.view.type == type && is_dense(tensor.view)) return tensor;
  OwnedTensor converted = scratch(queue, type, tensor.view.rows, tensor.view.columns);
  gpu::copy(queue, tensor.view, converted.view);
  return converted;
}

template <class Queue>
void dropout(const Queue& queue, Tensor x, const DropoutMask& mask, Tensor y) {
  require_shape("dropout", y, x.rows, x.columns);
  const Cells in(x);
  const Cells out(y);
  const RowDropout drop(mask);
  for_each_cell(queue, x.rows, x.columns, [=] __host__ __device__(Index row, Index column) {
    out.set(row, column, in(row, column) * drop.factor(drop.row_key(row), column));
  });
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/ptx.cuh
// The instructions that CUDA C++ has no name for. Compute capability 8.0 has them all.

#include <cstdint>

namespace legere::gpu::ptx {

/// Two bf16 numbers in one word.
__device__ inline std::uint32_t pack(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// 2^x in one instruction; exp2f adds more to handle subnormal results.
__device__ inline float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// 1 / x in one instruction, for x that is neither subnormal nor huge.
__device__ inline float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// The shared memory whose size the launch gave.
__device__ inline void* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Loads four 8 x 8 matrices; lanes 8i to 8i + 7 give the rows of the i-th.
__device__ inline void load_matrices(std::uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ inline void load_transposed_matrices(std::uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

/// c (16 x 8) += a (16 x 16) * b (16 x 8).
__device__ inline void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// Starts a copy of 4 or 16 bytes from global to shared memory; writes zeros unless `valid`.
template <int Bytes>
__device__ void copy_async(void* to, const void* from, bool valid) {
  const std::uint32_t address = shared_address(to);
  const int size = valid ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size));
  } else {
    static_assert(Bytes == 4);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size));
  }
}

/// Waits for this thread's copies. Other threads see them only after a barrier.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace legere::gpu::ptx

// ==== legere/backend/cuda/vector.cuh
// What the hand-written kernels share: 16-byte accesses, and sums over a warp or a block.

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace legere::gpu {

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xffffffffU;

/// A row-major view whose rows lie `stride` elements apart.
template <class T>
struct Matrix {
  T* data;
  int stride;

  __host__ __device__ T* at(int row, int column) const {
    return data + static_cast<std::ptrdiff_t>(row) * stride + column;
  }
  __host__ __device__ Matrix from(int row, int column) const { return {at(row, column), stride}; }
};

/// Kernels access 16 bytes at a time.
template <class T>
Matrix<T> matrix_of(const Tensor& tensor) {
  constexpr DType type = sizeof(T) == 2 ? DType::bf16 : DType::fp32;
  require(!tensor || tensor.type == type, "expected ", name_of(type), ", found ", name_of(tensor.type));
  require(reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0 && tensor.stride * sizeof(T) % 16 == 0,
          "the GPU needs rows that start at multiples of 16 bytes");
  return {static_cast<T*>(tensor.data), static_cast<int>(tensor.stride)};
}

struct Floats {
  float values[vector_size];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

__device__ inline uint4 pack(const Floats& f) {
  return {ptx::pack(f[0], f[1]), ptx::pack(f[2], f[3]), ptx::pack(f[4], f[5]), ptx::pack(f[6], f[7])};
}

__device__ inline Floats unpack(uint4 packed) {
  const std::uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
  Floats result;
#pragma unroll
  for (int i = 0; i < vector_size / 2; ++i) {
    result[2 * i] = __uint_as_float(words[i] << 16);
    result[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000U);
  }
  return result;
}

__device__ inline uint4 load_packed(const Half* from) { return *reinterpret_cast<const uint4*>(from); }

__device__ inline void store_packed(Half* to, uint4 packed) { *reinterpret_cast<uint4*>(to) = packed; }

__device__ inline Floats load(const Half* from) { return unpack(load_packed(from)); }
__device__ inline void store(Half* to, const Floats& f) { store_packed(to, pack(f)); }

__device__ inline Floats load(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0];
  const float4 b = reinterpret_cast<const float4*>(from)[1];
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

__device__ inline void store(float* to, const Floats& f) {
  reinterpret_cast<float4*>(to)[0] = {f[0], f[1], f[2], f[3]};
  reinterpret_cast<float4*>(to)[1] = {f[4], f[5], f[6], f[7]};
}

/// A vector as it lies in memory. In bf16 it takes half the registers until it is unpacked.
template <class T>
using Packed = std::conditional_t<sizeof(T) == 2, uint4, Floats>;

__device__ inline Floats load_packed(const float* from) { return load(from); }
__device__ inline Floats unpack(const Floats& packed) { return packed; }

/// Rows that a thread loads before it uses the first, to keep enough bytes in flight.
template <class T>
inline constexpr int rows_in_flight = 8 / sizeof(T);

/// Sums over each aligned group of `Lanes` lanes; every lane gets its group's sum.
template <int Lanes = warp_size>
__device__ float lane_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(all_lanes, value, distance);
  }
  return value;
}

/// Replaces each value by its sum over a one-dimensional block of whole warps, in a fixed order.
template <int N>
__device__ void block_sum(float (&values)[N]) {
  __shared__ __align__(16) float of_warp[warp_size][N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = lane_sum(values[i]);
  __syncthreads();  // An earlier call may still be reading.
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (threadIdx.x % warp_size == 0) of_warp[threadIdx.x / warp_size][i] = values[i];
    values[i] = 0;
  }
  __syncthreads();
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / warp_size; ++warp) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += of_warp[warp][i];
  }
}

/// Calls `body` with a value of the element type.
template <class Body>
void with_element_type(DType type, const Body& body) {
  if (type == DType::bf16) return body(Half{});
  body(float{});
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/warp_matrix.cuh
// Matrices spread over the registers of one warp, and their products on the tensor cores
// (mma.sync, ldmatrix and cp.async: compute capability 8.0 and later).

namespace legere::gpu::warp {

__device__ inline int lane() { return threadIdx.x % warp_size; }

/// A row of a shared-memory tile. The padding spreads eight consecutive rows over all banks.
template <int Columns>
struct alignas(16) TileRow {
  Half values[Columns + vector_size];
};

/// An fp32 matrix in the layout of an mma result. Each lane holds rows x columns elements, and
/// four neighbouring lanes share a row. Index it only from unrolled loops.
template <int Rows, int Columns>
struct Accumulator {
  static constexpr int rows = Rows / 8;
  static constexpr int columns = Columns / 4;
  float tiles[Rows / 16][Columns / 8][4] = {};

  __device__ float& operator()(int r, int c) { return tiles[r / 2][c / 2][r % 2 * 2 + c % 2]; }
};

/// Where the element (r, c) of this lane lies in the whole Accumulator.
__device__ inline int row_of(int r) { return r * 8 + lane() / 4; }
__device__ inline int column_of(int c) { return c / 2 * 8 + lane() % 4 * 2 + c % 2; }

/// Sum and maximum over the four lanes that share a row.
__device__ inline float row_sum(float value) { return lane_sum<4>(value); }
__device__ inline float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(all_lanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(all_lanes, value, 2));
}

/// A bf16 matrix in the layout of mma's left operand.
template <int Rows, int Columns>
struct Fragments {
  std::uint32_t tiles[Rows / 16][Columns / 16][4];
};

/// `Threads` threads start to fill a tile with `valid_rows` (at least one) rows, then zeros.
template <int Threads, int Rows, int Columns>
__device__ void copy_tile_async(TileRow<Columns> (&tile)[Rows], Matrix<const Half> from, int valid_rows) {
  constexpr int per_row = Columns / vector_size;
  static_assert(Threads % per_row == 0 && Rows * per_row % Threads == 0);
  const int column = threadIdx.x % per_row * vector_size;
#pragma unroll
  for (int first = 0; first < Rows; first += Threads / per_row) {
    const int row = first + threadIdx.x % Threads / per_row;
    const bool valid = row < valid_rows;
    ptx::copy_async<16>(&tile[row].values[column], from.at(valid ? row : 0, column), valid);
  }
}

template <int Rows, int Columns>
__device__ Fragments<Rows, Columns> load_fragments(const TileRow<Columns> (&tile)[Rows]) {
  Fragments<Rows, Columns> result;
#pragma unroll
  for (int m = 0; m < Rows / 16; ++m) {
#pragma unroll
    for (int k = 0; k < Columns / 16; ++k) {
      ptx::load_matrices(result.tiles[m][k], &tile[m * 16 + lane() % 16].values[k * 16 + lane() / 16 * 8]);
    }
  }
  return result;
}

/// Rounds to bf16. The two layouts match, so no data moves between lanes.
template <int Rows, int Columns>
__device__ Fragments<Rows, Columns> to_fragments(const Accumulator<Rows, Columns>& from) {
  Fragments<Rows, Columns> result;
#pragma unroll
  for (int m = 0; m < Rows / 16; ++m) {
#pragma unroll
    for (int n = 0; n < Columns / 8; ++n) {
      const float (&tile)[4] = from.tiles[m][n];
      result.tiles[m][n / 2][n % 2 * 2] = ptx::pack(tile[0], tile[1]);
      result.tiles[m][n / 2][n % 2 * 2 + 1] = ptx::pack(tile[2], tile[3]);
    }
  }
  return result;
}

/// Returns a * transpose(b), where b is N rows of a tile.
template <int N, int M, int K>
__device__ Accumulator<M, N> multiply_transposed(const Fragments<M, K>& a, const TileRow<K>* b) {
  Accumulator<M, N> c;
  const Half* origin = &b[lane() % 8 + lane() / 16 * 8].values[lane() / 8 % 2 * 8];
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      std::uint32_t right[4];
      ptx::load_matrices(right, origin + n * 16 * (K + vector_size) + k * 16);
#pragma unroll
      for (int m = 0; m < M / 16; ++m) {
        ptx::mma(c.tiles[m][2 * n], a.tiles[m][k], right[0], right[1]);
        ptx::mma(c.tiles[m][2 * n + 1], a.tiles[m][k], right[2], right[3]);
      }
    }
  }
  return c;
}

/// c += a * b, where b is K rows of a tile.
template <int M, int N, int K>
__device__ void multiply_add(Accumulator<M, N>& c, const Fragments<M, K>& a, const TileRow<N>* b) {
  const Half* origin = &b[lane() % 16].values[lane() / 16 * 8];
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      std::uint32_t right[4];
      ptx::load_transposed_matrices(right, origin + k * 16 * (N + vector_size) + n * 16);
#pragma unroll
      for (int m = 0; m < M / 16; ++m) {
        ptx::mma(c.tiles[m][2 * n], a.tiles[m][k], right[0], right[1]);
        ptx::mma(c.tiles[m][2 * n + 1], a.tiles[m][k], right[2], right[3]);
      }
    }
  }
}

/// Writes the first `valid_rows` rows of `scale * from` as bf16. They pass through `staging`, a
/// tile of this warp's own, so that the global stores are 16 bytes wide.
template <int Rows, int Columns>
__device__ void store_rows(Matrix<Half> to, Accumulator<Rows, Columns>& from, float scale, int valid_rows,
                           TileRow<Columns> (&staging)[Rows]) {
  __syncwarp();
#pragma unroll
  for (int r = 0; r < from.rows; ++r) {
#pragma unroll
    for (int c = 0; c < from.columns; c += 2) {
      *reinterpret_cast<std::uint32_t*>(&staging[row_of(r)].values[column_of(c)]) =
          ptx::pack(scale * from(r, c), scale * from(r, c + 1));
    }
  }
  __syncwarp();
  constexpr int per_row = Columns / vector_size;
  const int column = lane() % per_row * vector_size;
#pragma unroll
  for (int first = 0; first < Rows; first += warp_size / per_row) {
    const int row = first + lane() / per_row;
    if (row < valid_rows) {
      store_packed(to.at(row, column), load_packed(&staging[row].values[column]));
    }
  }
}

}  // namespace legere::gpu::warp

// ==== legere/backend/cuda/attention_tiles.cuh
// What the kernels of fused attention share: their tilings, and how rows reach shared memory.
//
// All three kernels have one shape. A block serves one head of one sequence; each of its warps
// keeps a few rows of one side (queries or keys) in registers, while the other side streams
// through shared memory. The scores never reach global memory. Each output element has one
// writer, so there are no atomics and the results repeat bit for bit.

#include <cmath>
#include <numbers>
#include <type_traits>

namespace legere::gpu::fused {

/// Sequence i occupies the packed rows from offsets[i] up to offsets[i + 1]. It may be empty.
struct Side {
  const int* offsets;  ///< On the device.
  int rows;            ///< The last offset.
  int longest;         ///< No sequence is longer; at least 1.
};

/// Head h occupies `head_size` columns of each matrix, from column h * head_size. Pointers and
/// strides must be multiples of 16 bytes.
struct Problem {
  int sequences;
  int heads;
  int head_size;  ///< 32, 64 or 128.
  Side queries;
  Side keys;
  Matrix<const Half> q, k, v;
  Matrix<Half> out;
  float*
      log_sums;  ///< [heads, queries.rows]: log2 of the softmax denominators. Optional in the forward pass.
  RowDropout dropout;
};

struct Gradients {
  Matrix<const Half> out;
  Matrix<Half> q, k, v;
  // Scratch, [heads, queries.rows] each, that the first backward kernel leaves for the second.
  float* deltas;
  std::uint32_t* dropout_keys;
};

/// Fewer of the widest rows, so that a block stays within the 99 KB of shared memory that every card has.
template <int HeadSize>
inline constexpr int stage_rows = HeadSize == 128 ? 32 : 64;

/// A warp owns `WarpRows` rows and takes the streamed rows `Chunk` at a time. `Blocks` blocks
/// must fit on a multiprocessor, which caps the registers.
template <int HeadSize, int WarpRows, int Chunk, int Warps, int Blocks>
struct Tiling {
  static constexpr int head_size = HeadSize;
  static constexpr int warp_rows = WarpRows;
  static constexpr int lane_rows = WarpRows / 8;
  static constexpr int chunk = Chunk;
  static constexpr int warps = Warps;
  static constexpr int threads = Warps * warp_size;
  static constexpr int block_rows = Warps * WarpRows;
  static constexpr int blocks = Blocks;
  static constexpr float scale =
      HeadSize == 64 ? 0.125F : (HeadSize == 32 ? 0.125F : 0.0625F) * std::numbers::sqrt2_v<float>;
  static constexpr float scale_log2 = scale * std::numbers::log2e_v<float>;
  static_assert((HeadSize == 32 || HeadSize == 64 || HeadSize == 128) && threads >= stage_rows<HeadSize>);
};

// Some of these sit close to the register cap, and one that spills is far slower: watch -Xptxas -v.
template <int HeadSize>
using ForwardTiling =
    std::conditional_t<HeadSize == 128, Tiling<HeadSize, 16, 32, 4, 2>, Tiling<HeadSize, 32, 32, 4, 3>>;
template <int HeadSize>
using QueryGradientTiling = Tiling<HeadSize, HeadSize == 128 ? 16 : 32, 32, 4, 2>;
template <int HeadSize>
using KeyGradientTiling =
    std::conditional_t<HeadSize == 128, Tiling<HeadSize, 16, 16, 4, 2>, Tiling<HeadSize, 16, 32, 4, 3>>;

template <int HeadSize>
struct KeyStage {
  warp::TileRow<HeadSize> k[stage_rows<HeadSize>], v[stage_rows<HeadSize>];
  std::uint32_t dropout_keys[stage_rows<HeadSize>];
};

template <int HeadSize>
struct QueryStage {
  warp::TileRow<HeadSize> q[stage_rows<HeadSize>], d_out[stage_rows<HeadSize>];
  std::uint32_t dropout_keys[stage_rows<HeadSize>];
  float log_sums[stage_rows<HeadSize>], deltas[stage_rows<HeadSize>];
};

/// Two stages of streamed rows, and `OwnTiles` tiles for each warp's own rows.
template <class T, template <int> class Stage, int OwnTiles>
struct Shared {
  Stage<T::head_size> stages[2];
  warp::TileRow<T::head_size> own[T::warps][OwnTiles][T::warp_rows];

  __device__ static Shared& get() { return *static_cast<Shared*>(ptx::dynamic_shared_memory()); }
};

/// A run of packed rows. It is empty when `length` is zero or negative.
struct Run {
  int begin;
  int length;
  __device__ Run after(int count) const { return {begin + count, length - count}; }
};

__device__ inline int head() { return blockIdx.y; }
__device__ inline int warp_index() { return threadIdx.x / warp_size; }

__device__ inline Run this_sequence(const Side& segments) {
  const int begin = segments.offsets[blockIdx.z];
  return {begin, segments.offsets[blockIdx.z + 1] - begin};
}

/// This block's head of `matrix`, from the first row of `rows`.
template <class T, class Element>
__device__ Matrix<Element> window(Matrix<Element> matrix, Run rows) {
  return matrix.from(rows.begin, head() * T::head_size);
}

__device__ inline int statistic_index(const Problem& a, int query) { return head() * a.queries.rows + query; }

/// `keys` is what is left of a sequence that begins at `first_key`.
template <class T>
__device__ void fetch_keys(KeyStage<T::head_size>& stage, const Problem& a, Run keys, int first_key) {
  if (keys.length <= 0) return;
  warp::copy_tile_async<T::threads>(stage.k, window<T>(a.k, keys), keys.length);
  warp::copy_tile_async<T::threads>(stage.v, window<T>(a.v, keys), keys.length);
  if (const int i = threadIdx.x; i < stage_rows<T::head_size>) {
    stage.dropout_keys[i] = a.dropout.column_key(keys.begin - first_key + i);
  }
}

/// Rows past the end arrive as zeros and so add nothing to any gradient: they need no mask.
template <class T>
__device__ void fetch_queries(QueryStage<T::head_size>& stage, const Problem& a, const Gradients& d,
                              Run queries) {
  if (queries.length <= 0) return;
  warp::copy_tile_async<T::threads>(stage.q, window<T>(a.q, queries), queries.length);
  warp::copy_tile_async<T::threads>(stage.d_out, window<T>(d.out, queries), queries.length);
  if (const int i = threadIdx.x; i < stage_rows<T::head_size>) {
    const bool valid = i < queries.length;
    const int index = statistic_index(a, queries.begin + (valid ? i : 0));
    ptx::copy_async<4>(&stage.log_sums[i], a.log_sums + index, valid);
    ptx::copy_async<4>(&stage.deltas[i], d.deltas + index, valid);
    ptx::copy_async<4>(&stage.dropout_keys[i], d.dropout_keys + index, valid);
  }
}

/// Calls consume(stage, first row in the stage, rows left) for each chunk of `rows`, while the
/// next stage loads. The caller has fetched the first. A warp that is not `active` only helps to
/// load.
template <class T, class Stage, class Fetch, class Consume>
__device__ void stream_chunks(Stage (&stages)[2], Run rows, bool active, Fetch fetch, Consume consume) {
  for (int current = 0; rows.length > 0; rows = rows.after(stage_rows<T::head_size>), current ^= 1) {
    ptx::wait_for_copies();
    __syncthreads();  // This stage is complete, and no warp still reads the other.
    fetch(stages[current ^ 1], rows.after(stage_rows<T::head_size>));
    if (!active) continue;
#pragma unroll
    for (int first = 0; first < stage_rows<T::head_size>; first += T::chunk) {
      if (first < rows.length) consume(stages[current], first, rows.length - first);
    }
  }
}

template <int Rows, int Columns>
__device__ void mask_columns(warp::Accumulator<Rows, Columns>& scores, int valid_columns) {
  if (valid_columns >= Columns) return;
#pragma unroll
  for (int c = 0; c < scores.columns; ++c) {
#pragma unroll
    for (int r = 0; r < scores.rows; ++r) {
      if (warp::column_of(c) >= valid_columns) scores(r, c) = -INFINITY;
    }
  }
}

/// Launches enough blocks for the longest sequence of `owned`; the surplus ones return at once.
template <class T, template <int> class Stage, int OwnTiles, class Kernel, class... Rest>
void launch(const Stream& stream, Kernel kernel, const Side& owned, const Problem& a, const Rest&... rest) {
  static_assert(sizeof(Shared<T, Stage, OwnTiles>) <= 99 * 1024);
  const dim3 grid(divide_up(owned.longest, T::block_rows), a.heads, a.sequences);
  stream.launch(kernel, grid, T::threads, sizeof(Shared<T, Stage, OwnTiles>), a, rest...);
}

inline Problem describe(const AttentionArguments& a) {
  const Index size = a.q.columns / a.heads;
  if (const auto problem = head_size_problem(size, Bf16)) fail(*problem);
  require_shape("attention", a.y, a.q.rows, a.heads * size);
  require_shape("attention", a.v, a.k.rows, a.heads * size);
  if (a.log_sums) require_shape("attention", a.log_sums, a.heads, a.q.rows);
  const auto side = [](const Segments& segments, const Tensor& rows) {
    return Side{segments.offsets.row<const int>(0), static_cast<int>(rows.rows),
                static_cast<int>(segments.longest)};
  };
  return {.sequences = static_cast<int>(a.queries.count()),
          .heads = static_cast<int>(a.heads),
          .head_size = static_cast<int>(size),
          .queries = side(a.queries, a.q),
          .keys = side(a.keys, a.k),
          .q = matrix_of<const Half>(a.q),
          .k = matrix_of<const Half>(a.k),
          .v = matrix_of<const Half>(a.v),
          .out = matrix_of<Half>(a.y),
          .log_sums = a.log_sums.row<float>(0),
          .dropout = RowDropout(a.dropout)};
}

/// Calls function<head size, whether dropout is on>().
template <class Function>
void dispatch(const Problem& a, Function function) {
  const auto with_head_size = [&]<int HeadSize>() {
    if (a.dropout.enabled()) return function.template operator()<HeadSize, true>();
    return function.template operator()<HeadSize, false>();
  };
  if (a.head_size == 32) return with_head_size.template operator()<32>();
  if (a.head_size == 64) return with_head_size.template operator()<64>();
  return with_head_size.template operator()<128>();
}

}  // namespace legere::gpu::fused

// ==== legere/backend/cuda/attention.cuh
// Fused multi-head attention over packed sequences in bf16, with dropout on the probabilities.

namespace legere::gpu::fused {

/// out = dropout(softmax(scale * q k^T)) v, with a running maximum and sum for each query.
template <class T, bool Drops>
__global__ void __launch_bounds__(T::threads, T::blocks) forward_kernel(const Problem a) {
  const Run block_rows = this_sequence(a.queries).after(blockIdx.x * T::block_rows);
  const Run keys = this_sequence(a.keys);
  if (block_rows.length <= 0) return;
  const Run own = block_rows.after(warp_index() * T::warp_rows);
  const bool active = own.length > 0;
  auto& shared = Shared<T, KeyStage, 1>::get();
  auto& q_tile = shared.own[warp_index()][0];

  const auto fetch = [&](auto& stage, Run rows) { fetch_keys<T>(stage, a, rows, keys.begin); };
  if (active) warp::copy_tile_async<warp_size>(q_tile, window<T>(a.q, own), own.length);
  fetch(shared.stages[0], keys);
  float maxima[T::lane_rows], sums[T::lane_rows];
  std::uint32_t dropout_keys[T::lane_rows];
#pragma unroll
  for (int r = 0; r < T::lane_rows; ++r) {
    maxima[r] = -INFINITY;
    sums[r] = 0;
    // Rows past the end stand in for the last one; their results are never stored.
    dropout_keys[r] = Drops ? a.dropout.row_key(own.begin + min(warp::row_of(r), own.length - 1), head()) : 0;
  }
  ptx::wait_for_copies();
  __syncwarp();
  const auto q = warp::load_fragments(q_tile);

  warp::Accumulator<T::warp_rows, T::head_size> out;
  stream_chunks<T>(shared.stages, keys, active, fetch, [&](const auto& stage, int first, int left) {
    auto scores = warp::multiply_transposed<T::chunk>(q, stage.k + first);
    mask_columns(scores, left);
#pragma unroll
    for (int r = 0; r < T::lane_rows; ++r) {
      float largest = scores(r, 0);
#pragma unroll
      for (int c = 1; c < scores.columns; ++c) largest = fmaxf(largest, scores(r, c));
      const float maximum = fmaxf(maxima[r], warp::row_max(largest) * T::scale_log2);
      const float correction = ptx::exp2(maxima[r] - maximum);
      maxima[r] = maximum;
      sums[r] *= correction;
#pragma unroll
      for (int c = 0; c < out.columns; ++c) out(r, c) *= correction;
    }
#pragma unroll
    for (int c = 0; c < scores.columns; ++c) {
      const std::uint32_t column_key = stage.dropout_keys[first + warp::column_of(c)];
#pragma unroll
      for (int r = 0; r < T::lane_rows; ++r) {
        const float weight = ptx::exp2(scores(r, c) * T::scale_log2 - maxima[r]);
        sums[r] += weight;
        scores(r, c) = !Drops || a.dropout.keeps(dropout_keys[r], column_key) ? weight : 0;
      }
    }
    warp::multiply_add(out, warp::to_fragments(scores), stage.v + first);
  });
  if (!active) return;

#pragma unroll
  for (int r = 0; r < T::lane_rows; ++r) {
    const float sum = warp::row_sum(sums[r]);
    const float factor = sum > 0 ? __fdividef(a.dropout.scale(), sum) : 0;  // No keys: zeros.
#pragma unroll
    for (int c = 0; c < out.columns; ++c) out(r, c) *= factor;
    if (a.log_sums != nullptr && warp::row_of(r) < own.length && warp::column_of(0) == 0) {
      a.log_sums[statistic_index(a, own.begin + warp::row_of(r))] = maxima[r] + __log2f(sum);
    }
  }
  warp::store_rows(window<T>(a.out, own), out, 1, own.length, q_tile);
}

inline void attention(const Stream& stream, const AttentionArguments& arguments) {
  const Problem a = describe(arguments);
  dispatch(a, [&]<int HeadSize, bool Drops>() {
    using T = ForwardTiling<HeadSize>;
    launch<T, KeyStage, 1>(stream, forward_kernel<T, Drops>, a.queries, a);
  });
}

// With p the probabilities, m the 0/1 mask and s the dropout scale, the backward kernels use
//   delta = rowsum(d_out * out) / s,   d_scores = p * (m * (d_out v^T) - delta),
//   d_q = s * scale * d_scores k,   d_k = s * scale * d_scores^T q,   d_v = s * (m * p)^T d_out.

/// The dot product of two rows, shared out among the four lanes that hold an Accumulator's row.
template <int Columns>
__device__ float row_dot(const Half* left, const Half* right) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < Columns; first += 4 * vector_size) {
    const int column = first + warp::lane() % 4 * vector_size;
    const Floats x = load(left + column), y = load(right + column);
#pragma unroll
    for (int i = 0; i < vector_size; ++i) sum += x[i] * y[i];
  }
  return warp::row_sum(sum);
}

/// Computes d_q, and the deltas and dropout keys that key_gradient_kernel reads.
template <class T, bool Drops>
__global__ void __launch_bounds__(T::threads, T::blocks)
    query_gradient_kernel(const Problem a, const Gradients d) {
  const Run block_rows = this_sequence(a.queries).after(blockIdx.x * T::block_rows);
  const Run keys = this_sequence(a.keys);
  if (block_rows.length <= 0) return;
  const Run own = block_rows.after(warp_index() * T::warp_rows);
  const bool active = own.length > 0;
  auto& shared = Shared<T, KeyStage, 2>::get();
  auto& q_tile = shared.own[warp_index()][0];
  auto& d_out_tile = shared.own[warp_index()][1];

  const auto fetch = [&](auto& stage, Run rows) { fetch_keys<T>(stage, a, rows, keys.begin); };
  if (active) {
    warp::copy_tile_async<warp_size>(q_tile, window<T>(a.q, own), own.length);
    warp::copy_tile_async<warp_size>(d_out_tile, window<T>(d.out, own), own.length);
  }
  fetch(shared.stages[0], keys);
  float log_sums[T::lane_rows], deltas[T::lane_rows];
  std::uint32_t dropout_keys[T::lane_rows];
#pragma unroll
  for (int r = 0; r < T::lane_rows; ++r) {
    // Rows past the end stand in for the last one; their results are never stored.
    const Run query = own.after(min(warp::row_of(r), own.length - 1));
    log_sums[r] = a.log_sums[statistic_index(a, query.begin)];
    deltas[r] = __fdividef(row_dot<T::head_size>(window<T>(a.out, query).data, window<T>(d.out, query).data),
                           a.dropout.scale());
    dropout_keys[r] = Drops ? a.dropout.row_key(query.begin, head()) : 0;
  }
#pragma unroll
  for (int r = 0; r < T::lane_rows; ++r) {
    if (warp::row_of(r) < own.length && warp::column_of(0) == 0) {
      const int index = statistic_index(a, own.begin + warp::row_of(r));
      d.deltas[index] = deltas[r];
      d.dropout_keys[index] = dropout_keys[r];
    }
  }
  ptx::wait_for_copies();
  __syncwarp();
  const auto q = warp::load_fragments(q_tile);
  const auto d_out = warp::load_fragments(d_out_tile);

  warp::Accumulator<T::warp_rows, T::head_size> d_q;
  stream_chunks<T>(shared.stages, keys, active, fetch, [&](const auto& stage, int first, int left) {
    auto scores = warp::multiply_transposed<T::chunk>(q, stage.k + first);
    mask_columns(scores, left);
    auto d_scores = warp::multiply_transposed<T::chunk>(d_out, stage.v + first);
#pragma unroll
    for (int c = 0; c < scores.columns; ++c) {
      const std::uint32_t column_key = stage.dropout_keys[first + warp::column_of(c)];
#pragma unroll
      for (int r = 0; r < T::lane_rows; ++r) {
        const float p = ptx::exp2(scores(r, c) * T::scale_log2 - log_sums[r]);
        const bool kept = !Drops || a.dropout.keeps(dropout_keys[r], column_key);
        d_scores(r, c) = p * ((kept ? d_scores(r, c) : 0) - deltas[r]);
      }
    }
    warp::multiply_add(d_q, warp::to_fragments(d_scores), stage.k + first);
  });
  if (!active) return;
  warp::store_rows(window<T>(d.q, own), d_q, a.dropout.scale() * T::scale, own.length, q_tile);
}

/// Computes d_k and d_v from the transposed scores: rows are keys and columns are queries.
template <class T, bool Drops>
__global__ void __launch_bounds__(T::threads, T::blocks)
    key_gradient_kernel(const Problem a, const Gradients d) {
  const Run block_rows = this_sequence(a.keys).after(blockIdx.x * T::block_rows);
  const Run queries = this_sequence(a.queries);
  if (block_rows.length <= 0) return;
  const Run own = block_rows.after(warp_index() * T::warp_rows);
  const bool active = own.length > 0;
  auto& shared = Shared<T, QueryStage, 2>::get();
  auto& k_tile = shared.own[warp_index()][0];
  auto& v_tile = shared.own[warp_index()][1];

  const auto fetch = [&](auto& stage, Run rows) { fetch_queries<T>(stage, a, d, rows); };
  if (active) {
    warp::copy_tile_async<warp_size>(k_tile, window<T>(a.k, own), own.length);
    warp::copy_tile_async<warp_size>(v_tile, window<T>(a.v, own), own.length);
  }
  fetch(shared.stages[0], queries);
  std::uint32_t dropout_keys[T::lane_rows];
#pragma unroll
  for (int r = 0; r < T::lane_rows; ++r) {
    dropout_keys[r] =
        a.dropout.column_key(blockIdx.x * T::block_rows + warp_index() * T::warp_rows + warp::row_of(r));
  }
  ptx::wait_for_copies();
  __syncwarp();
  const auto k = warp::load_fragments(k_tile);
  const auto v = warp::load_fragments(v_tile);

  warp::Accumulator<T::warp_rows, T::head_size> d_k, d_v;
  stream_chunks<T>(shared.stages, queries, active, fetch, [&](const auto& stage, int first, int) {
    auto scores = warp::multiply_transposed<T::chunk>(k, stage.q + first);
    auto d_scores = warp::multiply_transposed<T::chunk>(v, stage.d_out + first);
#pragma unroll
    for (int c = 0; c < scores.columns; ++c) {
      const int query = first + warp::column_of(c);
      const std::uint32_t row_key = stage.dropout_keys[query];
      const float log_sum = stage.log_sums[query], delta = stage.deltas[query];
#pragma unroll
      for (int r = 0; r < T::lane_rows; ++r) {
        const float p = ptx::exp2(scores(r, c) * T::scale_log2 - log_sum);
        scores(r, c) = !Drops || a.dropout.keeps(row_key, dropout_keys[r]) ? p : 0;
        d_scores(r, c) = scores(r, c) * d_scores(r, c) - p * delta;
      }
    }
    warp::multiply_add(d_v, warp::to_fragments(scores), stage.d_out + first);
    warp::multiply_add(d_k, warp::to_fragments(d_scores), stage.q + first);
  });
  if (!active) return;
  warp::store_rows(window<T>(d.k, own), d_k, a.dropout.scale() * T::scale, own.length, k_tile);
  warp::store_rows(window<T>(d.v, own), d_v, a.dropout.scale(), own.length, v_tile);
}

inline void attention_backward(const Stream& stream, const AttentionArguments& arguments,
                               const AttentionGradients& gradients) {
  require(static_cast<bool>(arguments.log_sums), "attention, backward: the forward pass kept no log sums");
  const Problem a = describe(arguments);
  const OwnedTensor handed_on = scratch(stream, DType::fp32, 2, arguments.log_sums.size());
  const Gradients d{.out = matrix_of<const Half>(gradients.y),
                    .q = matrix_of<Half>(gradients.q),
                    .k = matrix_of<Half>(gradients.k),
                    .v = matrix_of<Half>(gradients.v),
                    .deltas = handed_on.view.row<float>(0),
                    .dropout_keys = handed_on.view.row<std::uint32_t>(1)};
  dispatch(a, [&]<int HeadSize, bool Drops>() {
    using Q = QueryGradientTiling<HeadSize>;
    using K = KeyGradientTiling<HeadSize>;
    launch<Q, KeyStage, 2>(stream, query_gradient_kernel<Q, Drops>, a.queries, a, d);
    launch<K, QueryStage, 2>(stream, key_gradient_kernel<K, Drops>, a.keys, a, d);
  });
}

}  // namespace legere::gpu::fused

// ==== legere/backend/cuda/column_sum.cuh
// Sums over tokens, for the gradients of biases and LayerNorm parameters. A first kernel gives each block a
// slice of the rows and writes one row of partial sums; a second adds those rows in a fixed order. Unlike
// atomics, this repeats bit for bit.

#include <algorithm>
#include <cstdint>

namespace legere::gpu {

/// The rows of slice blockIdx.x out of gridDim.x.
struct Slice {
  int begin, end;
  __device__ explicit Slice(int rows)
      : begin(static_cast<std::int64_t>(rows) * blockIdx.x / gridDim.x),
        end(static_cast<std::int64_t>(rows) * (blockIdx.x + 1) / gridDim.x) {}
};

/// blockIdx.y picks the first or the second `columns` sums of each slice.
template <int Side>
__global__ void finish_sums_kernel(Matrix<float> partial, int slices, int columns, float* first,
                                   float* second) {
  __shared__ float sums[Side][Side + 1];
  const int column = blockIdx.x * Side + threadIdx.x;
  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (int slice = threadIdx.y; slice < slices; slice += Side)
      sum += *partial.at(slice, blockIdx.y * columns + column);
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum = lane_sum<Side>(sums[threadIdx.x][threadIdx.y]);
  const int target = blockIdx.x * Side + threadIdx.y;
  if (threadIdx.x == 0 && target < columns) (blockIdx.y == 0 ? first : second)[target] += sum;
}

/// Room for the partial sums of one or two gradients, side by side, and the second kernel.
class PartialSums {
 public:
  /// The slices keep about `threads` threads busy. Their number does not depend on the GPU, so neither does
  /// the order of the additions.
  PartialSums(const Stream& stream, Index rows, Index threads, Tensor first, Tensor second = {})
      : first_(first),
        second_(second),
        slices_(static_cast<int>(
            std::clamp<Index>(threads * vector_size / first.columns, 1, std::min<Index>(rows, 1024)))),
        sums_(scratch(stream, DType::fp32, slices_, first.columns + second.columns)) {}

  int slices() const { return slices_; }
  Matrix<float> matrix() const { return matrix_of<float>(sums_.view); }

  void add_to_gradients(const Stream& stream) const {
    const dim3 grid(divide_up(first_.columns, warp_size), second_ ? 2 : 1);
    stream.launch(finish_sums_kernel<warp_size>, grid, dim3(warp_size, warp_size), 0, matrix(), slices_,
                  static_cast<int>(first_.columns), first_.row<float>(0), second_.row<float>(0));
  }

 private:
  Tensor first_, second_;
  int slices_;
  OwnedTensor sums_;
};

}  // namespace legere::gpu

// ==== legere/backend/cuda/activation.cuh
// y = activation(x + bias), forward and backward, each in one pass over memory. The backward pass also sums
// the gradient of the bias. Widths are multiples of the vector size.

#include <numbers>
#include <type_traits>

namespace legere::gpu {

/// Accurate to fp32's last few bits, and few enough instructions to leave the kernels memory-bound.
struct FastMath {
  static constexpr float constant(double value) { return static_cast<float>(value); }
  __device__ static float step(float x) { return x > 0 ? 1 : 0; }
  __device__ static float exp(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }
  __device__ static float sigmoid(float x) { return ptx::reciprocal(1 + exp(-x)); }

  /// Φ(x), given bell = exp(-x² / 2), by Abramowitz and Stegun's 26.2.17 (absolute error below 1e-7).
  __device__ static float normal_cdf(float x, float bell) {
    constexpr float peak = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    const float t = ptx::reciprocal(1 + 0.2316419F * fabsf(x));
    const float series =
        0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F)));
    const float tail = peak * bell * t * series;
    return x < 0 ? tail : 1 - tail;
  }
};

inline constexpr int activation_threads = 128;

template <class T>
struct BiasedRows {
  int rows;
  int columns;
  Matrix<const T> x;
  const float* bias;
};

template <class T, Activation Kind, int Rows>
__global__ void __launch_bounds__(activation_threads) activation_kernel(const BiasedRows<T> in, Matrix<T> y) {
  const int column = (blockIdx.y * activation_threads + threadIdx.x) * vector_size;
  if (column >= in.columns) return;
  const int first_row = blockIdx.x * Rows;
  Packed<T> x_rows[Rows] = {};
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    if (first_row + r < in.rows) x_rows[r] = load_packed(in.x.at(first_row + r, column));
  }
  const Floats bias = load(in.bias + column);
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    Floats values = unpack(x_rows[r]);
#pragma unroll
    for (int i = 0; i < vector_size; ++i) values[i] = activate<Kind, FastMath>(values[i] + bias[i]).value;
    if (first_row + r < in.rows) store(y.at(first_row + r, column), values);
  }
}

/// Without an activation it only sums `gradient`, and reads neither x nor the bias.
template <class T, Activation Kind, int Rows>
__global__ void __launch_bounds__(activation_threads, 8)
    activation_backward_kernel(const BiasedRows<T> in, Matrix<T> gradient, Matrix<float> partial) {
  constexpr bool active = Kind != Activation::none;
  const int column = (blockIdx.y * activation_threads + threadIdx.x) * vector_size;
  if (column >= in.columns) return;
  const Slice slice(in.rows);
  const Floats bias = active ? load(in.bias + column) : Floats{};
  Floats d_bias{};
  for (int first_row = slice.begin; first_row < slice.end; first_row += Rows) {
    Packed<T> x_rows[Rows] = {}, d_y_rows[Rows] = {};
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (first_row + r >= slice.end) continue;
      if (active) x_rows[r] = load_packed(in.x.at(first_row + r, column));
      d_y_rows[r] = load_packed(gradient.at(first_row + r, column));
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      Floats d = unpack(d_y_rows[r]);
#pragma unroll
      for (int i = 0; i < vector_size; ++i) {
        d[i] *= activate<Kind, FastMath>(unpack(x_rows[r])[i] + bias[i]).slope;
        d_bias[i] += d[i];
      }
      if (active && first_row + r < slice.end) store(gradient.at(first_row + r, column), d);
    }
  }
  store(partial.at(blockIdx.x, column), d_bias);
}

/// Calls body<element type, kind>(its input, the blocks that span a row).
template <class Body>
void with_biased_rows(Activation kind, Tensor x, Tensor bias, Tensor like, const Body& body) {
  with_element_type(like.type, [&]<class T>(T) {
    const BiasedRows<T> in{static_cast<int>(like.rows), static_cast<int>(like.columns), matrix_of<const T>(x),
                           matrix_of<const float>(bias).data};
    const Index blocks = divide_up(like.columns, activation_threads * vector_size);
    with_activation(
        kind, [&](auto constant) { body.template operator()<T, decltype(constant)::value>(in, blocks); });
  });
}

/// `y` may be `x`.
inline void add_bias_and_activate(const Stream& stream, Activation kind, Tensor x, Tensor bias, Tensor y) {
  with_biased_rows(kind, x, bias, y, [&]<class T, Activation Kind>(const BiasedRows<T>& in, Index blocks) {
    stream.launch(activation_kernel<T, Kind, rows_in_flight<T>>,
                  dim3(divide_up(y.rows, rows_in_flight<T>), blocks), activation_threads, 0, in,
                  matrix_of<T>(y));
  });
}

/// `gradient` holds d_y and becomes d_x.
inline void activate_backward(const Stream& stream, Activation kind, Tensor x, Tensor bias, Tensor gradient,
                              Tensor d_bias) {
  const PartialSums partial(stream, gradient.rows, 1 << 17, d_bias);
  with_biased_rows(kind, x, bias, gradient,
                   [&]<class T, Activation Kind>(const BiasedRows<T>& in, Index blocks) {
                     constexpr int rows = rows_in_flight<T> / (Kind == Activation::none ? 1 : 2);
                     stream.launch(activation_backward_kernel<T, Kind, rows>, dim3(partial.slices(), blocks),
                                   activation_threads, 0, in, matrix_of<T>(gradient), partial.matrix());
                   });
  partial.add_to_gradients(stream);
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/cublas.cuh
// Matrix products on cuBLASLt, with fp32 accumulation.
//
// cuBLASLt is column-major, and a row-major [r, c] matrix is its column-major [c, r] transpose. So each
// product is asked for as cᵀ = op(b)ᵀ op(a)ᵀ, and no data is ever transposed.

#include <cublasLt.h>
#include <dlfcn.h>

#include <compare>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>

namespace legere::gpu {

/// The library is loaded when a GPU is opened. Linking it would make every start of a program, on the CPU
/// too, map and initialise half a gigabyte.
struct CublasLt {
  CublasLt() : library(load()) {}

  void check(cublasStatus_t status, const char* action) const {
    if (status != CUBLAS_STATUS_SUCCESS)
      fail("cuBLASLt: cannot ", action, ": ", cublasLtGetStatusString(status));
  }

  void* library;  // Never closed: it has registered kernels and exit handlers.
#define LEGERE_LOAD(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))
  LEGERE_LOAD(cublasLtCreate);
  LEGERE_LOAD(cublasLtDestroy);
  LEGERE_LOAD(cublasLtGetStatusString);
  LEGERE_LOAD(cublasLtGetVersion);
  LEGERE_LOAD(cublasLtMatmul);
  LEGERE_LOAD(cublasLtMatmulAlgoGetHeuristic);
  LEGERE_LOAD(cublasLtMatmulDescCreate);
  LEGERE_LOAD(cublasLtMatmulDescDestroy);
  LEGERE_LOAD(cublasLtMatmulDescSetAttribute);
  LEGERE_LOAD(cublasLtMatmulPreferenceCreate);
  LEGERE_LOAD(cublasLtMatmulPreferenceDestroy);
  LEGERE_LOAD(cublasLtMatmulPreferenceSetAttribute);
  LEGERE_LOAD(cublasLtMatrixLayoutCreate);
  LEGERE_LOAD(cublasLtMatrixLayoutDestroy);
#undef LEGERE_LOAD

 private:
  static void* load() {
    const std::string name = concat("libcublasLt.so.", CUBLAS_VER_MAJOR);
    void* loaded = dlopen(name.c_str(), RTLD_NOW);
#ifdef LEGERE_CUBLAS_FOLDER  // The toolkit that this was built with.
    if (loaded == nullptr) loaded = dlopen(concat(LEGERE_CUBLAS_FOLDER, "/", name).c_str(), RTLD_NOW);
#endif
    if (loaded == nullptr)
      fail("the GPU needs cuBLASLt: ", dlerror(), "; add its folder to LD_LIBRARY_PATH, or use the CPU");
    return loaded;
  }

  void* find(const char* name) const {
    void* function = dlsym(library, name);
    require(function != nullptr, "cuBLASLt lacks ", name);
    return function;
  }
};

/// A dense row-major matrix that starts at a multiple of 256 bytes, as cuBLASLt's heuristics assume.
struct Factor {
  const void* data = nullptr;
  cudaDataType_t type = CUDA_R_32F;
  Index rows = 0;
  Index columns = 0;
  bool transposed = false;
  const float* scale = nullptr;  ///< In fp8: on the device, the factor that restores the values.

  static Factor of(const Tensor& tensor, bool transposed = false) {
    return {tensor.data, tensor.type == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F, tensor.rows, tensor.columns,
            transposed};
  }
};

/// c = op(a) op(b) + bias, or with `add`, c += op(a) op(b).
struct Product {
  Factor a{};
  Factor b{};
  Tensor c{};
  bool add = false;
  const void* bias = nullptr;  ///< Optional; of c's type, which must be bf16.
};

class Multiplier {
 public:
  explicit Multiplier(const Stream& stream) : stream_(stream), workspace_(stream.allocate(workspace_bytes)) {
    handle_ = create(lt_.cublasLtCreate, lt_.cublasLtDestroy);
    preference_ = create(lt_.cublasLtMatmulPreferenceCreate, lt_.cublasLtMatmulPreferenceDestroy);
    const std::uint64_t bytes = workspace_bytes;
    lt_.check(lt_.cublasLtMatmulPreferenceSetAttribute(
                  preference_.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes, sizeof bytes),
              "set the workspace");
  }

  std::string description() const {
    const std::size_t version = lt_.cublasLtGetVersion();
    return concat("cuBLASLt ", version / 10000, ".", version / 100 % 100);
  }

  void multiply(const Product& p) const {
    const cudaStream_t stream = stream_.get();
    const Factor c = Factor::of(p.c);
    const auto layout_of = [&](const Factor& matrix) {
      return create(lt_.cublasLtMatrixLayoutCreate, lt_.cublasLtMatrixLayoutDestroy, matrix.type,
                    matrix.columns, matrix.rows, matrix.columns);
    };
    const auto left = layout_of(p.b);
    const auto right = layout_of(p.a);
    const auto out = layout_of(c);
    const auto operation = describe(p);
    const Problem problem{c.rows,         c.columns,      p.a.transposed ? p.a.rows : p.a.columns,
                          p.a.type,       p.b.type,       c.type,
                          p.a.transposed, p.b.transposed, p.bias != nullptr};

    // One product may be several kernels that share the workspace, so no other may come between them.
    const std::scoped_lock lock(mutex_);
    auto plan = plans_.find(problem);
    if (plan == plans_.end()) {
      cublasLtMatmulHeuristicResult_t best{};
      int found = 0;
      lt_.check(lt_.cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation.get(), left.get(), right.get(),
                                                   out.get(), out.get(), preference_.get(), 1, &best, &found),
                "plan a product");
      require(found > 0, "cuBLASLt has no algorithm for [", problem.rows, ", ", problem.depth, "] times [",
              problem.depth, ", ", problem.columns, "]");
      plan = plans_.emplace(problem, Plan{best.algo}).first;
    }
    const float alpha = 1;
    const float beta = p.add ? 1 : 0;
    lt_.check(lt_.cublasLtMatmul(handle_.get(), operation.get(), &alpha, p.b.data, left.get(), p.a.data,
                                 right.get(), &beta, p.c.data, out.get(), p.c.data, out.get(),
                                 &plan->second.algorithm, workspace_.get(), workspace_bytes, stream),
              "multiply");
  }

 private:
  static constexpr std::size_t workspace_bytes = std::size_t{32} << 20;

  struct Problem {
    Index rows, columns, depth;
    cudaDataType_t a_type, b_type, c_type;
    bool a_transposed, b_transposed, biased;
    auto operator<=>(const Problem&) const = default;
  };

  /// Finding the algorithm is the costly part. Descriptors are cheap to make again, and would make the
  /// plans of all token counts large.
  struct Plan {
    cublasLtMatmulAlgo_t algorithm;
  };

  template <class Handle>
  using Held = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

  template <class Create, class Handle, class... Arguments>
  Held<Handle> create(Create make, cublasStatus_t (*destroy)(Handle), Arguments... arguments) const {
    Handle handle = nullptr;
    lt_.check(make(&handle, arguments...), "create a handle");
    return {handle, destroy};
  }

  Held<cublasLtMatmulDesc_t> describe(const Product& p) const {
    auto operation =
        create(lt_.cublasLtMatmulDescCreate, lt_.cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
      lt_.check(lt_.cublasLtMatmulDescSetAttribute(operation.get(), attribute, &value, sizeof value),
                "describe a product");
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, p.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, p.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (p.bias != nullptr) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    }
    if (p.b.scale != nullptr) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.b.scale);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.a.scale);
    }
    return operation;
  }

  CublasLt lt_;
  Stream stream_;
  Buffer workspace_;
  Held<cublasLtHandle_t> handle_{nullptr, nullptr};
  Held<cublasLtMatmulPreference_t> preference_{nullptr, nullptr};
  mutable std::mutex mutex_;
  mutable std::map<Problem, Plan> plans_;
};

}  // namespace legere::gpu

// ==== legere/backend/cuda/fp8.cuh
// Rounding a bf16 matrix to fp8, with one scale that takes its largest magnitude to the format's.
// The scale comes from the matrix itself and stays on the device, so there is no history and no wait.

#include <cuda_fp8.h>

#include <cub/device/device_reduce.cuh>

namespace legere::gpu {

/// Whether a product with this depth and this many output columns is done in fp8. Rounding costs a pass
/// over each input row, which only a wide output repays; cuBLASLt needs both sizes in multiples of 16.
inline bool suits_fp8(Index depth, Index columns) {
  return columns >= 2048 && columns % 16 == 0 && depth % 16 == 0;
}

struct Quantized {
  Factor factor{};
  Buffer storage{};
};

struct LargestMagnitude {
  __host__ __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __host__ __device__ float operator()(const Group<Half, vector_size> group) const {
    float largest = 0;
    for (const Half value : group.values) largest = fmaxf(largest, fabsf(__bfloat162float(value)));
    return largest;
  }
};

/// Gradients take E5M2, for its range, and all else E4M3. With `transpose`, the result holds xᵀ.
/// Each row of the result is a multiple of 16 long.
inline Quantized quantize(const Stream& stream, Tensor x, __nv_fp8_interpretation_t format, bool transpose) {
  using Halves = Group<Half, vector_size>;
  using Pairs = Group<__nv_fp8x2_storage_t, vector_size / 2>;
  const Index values_bytes = round_up(x.size(), 256);
  Buffer storage = stream.allocate(values_bytes + 512);
  auto* const out = static_cast<Pairs*>(storage.get());
  auto* const largest = reinterpret_cast<float*>(static_cast<char*>(storage.get()) + values_bytes);
  float* const scale = largest + 64;
  const Half* const in = x.row<const Half>(0);
  const Index groups = x.size() / vector_size;

  std::size_t room_bytes = 0;
  const auto reduce = [&](void* room) {
    check(cub::DeviceReduce::TransformReduce(room, room_bytes, reinterpret_cast<const Halves*>(in), largest,
                                             groups, LargestMagnitude{}, LargestMagnitude{}, 0.0F,
                                             stream.get()),
          "find a matrix's largest value");
  };
  reduce(nullptr);
  reduce(stream.allocate(room_bytes).get());

  const float limit = format == __NV_E4M3 ? 448 : 57344;
  const Index rows = x.rows;
  const Index columns = x.columns;
  for_each_index(stream, groups, [=] __host__ __device__(Index i) {
    const float unit = fmaxf(*largest, 1e-25F) / limit;
    if (i == 0) *scale = unit;
    Halves halves;
    Index to = i;
    if (transpose) {  // Neighbouring threads read neighbouring columns.
      const Index first_row = i / columns * vector_size;
      for (int j = 0; j < vector_size; ++j) halves.values[j] = in[(first_row + j) * columns + i % columns];
      to = (i % columns * rows + first_row) / vector_size;
    } else {
      halves = reinterpret_cast<const Halves*>(in)[i];
    }
    const float factor = 1 / unit;
    Pairs pairs;
    for (int j = 0; j < vector_size / 2; ++j) {
      const float2 pair{__bfloat162float(halves.values[2 * j]) * factor,
                        __bfloat162float(halves.values[2 * j + 1]) * factor};
      pairs.values[j] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, format);
    }
    out[to] = pairs;
  });
  return {{.data = out,
           .type = format == __NV_E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2,
           .rows = transpose ? columns : rows,
           .columns = transpose ? rows : columns,
           .scale = scale},
          std::move(storage)};
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/linear.cuh
// A linear layer: its three products, with the bias and the activation around them.

#include <cstdint>
#include <memory>
#include <string>

namespace legere::gpu {

/// A tensor as the products and the row kernels need it: dense, aligned and of the given size. That is the
/// tensor itself in an encoder's layers, and a copy padded with zeros for a head's 1, 2 or 50,265 outputs.
class Padded {
 public:
  Padded(const Stream& stream, Tensor tensor, Index rows, Index columns)
      : original_(tensor), padded_{tensor} {
    const bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 256 == 0;
    if (tensor && aligned && tensor.rows == rows && tensor.columns == columns && tensor.stride == columns)
      return;
    padded_ = scratch(stream, tensor.type, rows, columns);
    zero(stream, padded_.view);
    if (tensor) gpu::copy(stream, tensor, corner());
  }

  operator Tensor() const { return padded_.view; }

  void write_back(const Stream& stream) const {
    if (original_ && padded_.storage) gpu::copy(stream, corner(), original_);
  }

 private:
  Tensor corner() const {
    return padded_.view.row_range(0, original_.rows).column_range(0, original_.columns);
  }

  Tensor original_;
  OwnedTensor padded_;
};

class Linear {
 public:
  Linear(const Stream& stream, bool fp8) : stream_(stream), multiplier_(stream), fp8_(fp8) {}

  std::string description() const { return multiplier_.description() + (fp8_ ? ", the widest in fp8" : ""); }

  Operand pack(const OwnedTensor& weight, DType type) const {
    const OwnedTensor matrix = dense_as(stream_, type, weight);
    Operand packed{matrix.view, matrix.storage};
    if (fp8_ && suits_fp8(matrix.view.columns, matrix.view.rows)) {
      packed.packing = std::make_shared<const Quantized>(quantize(stream_, matrix.view, __NV_E4M3, false));
    }
    return packed;
  }

  /// `before_activation` receives x Wᵀ without the bias, which the backward pass adds again.
  void forward(const LinearArguments& a) const {
    const auto [rows, inputs, outputs] = padded_sizes(a);
    const Padded x(stream_, a.x, rows, inputs);
    const Padded weight(stream_, a.weight->matrix, outputs, inputs);
    const Padded bias(stream_, a.bias, 1, outputs);
    const Padded y(stream_, a.y, rows, outputs);
    const Padded sum(stream_, a.before_activation ? a.before_activation : Tensor(y), rows, outputs);

    // cuBLASLt can add a bias of the output's own type. Its GELU is only the tanh form, so it is not used.
    const bool in_one = a.activation == Activation::none && a.y.type == DType::bf16 && !a.before_activation;
    const OwnedTensor rounded_bias = in_one ? dense_as(stream_, DType::bf16, {bias}) : OwnedTensor{};
    Product product{
        .a = Factor::of(x), .b = Factor::of(weight, true), .c = sum, .bias = rounded_bias.view.data};
    if (fp8_ && a.y.type == DType::bf16 && suits_fp8(a.x.columns, a.y.columns)) {
      const auto* packed = static_cast<const Quantized*>(a.weight->packing.get());
      multiply_in_fp8(product, quantize(stream_, x, __NV_E4M3, false),
                      packed != nullptr ? *packed : quantize(stream_, weight, __NV_E4M3, false));
    } else {
      multiplier_.multiply(product);
    }
    if (!in_one) add_bias_and_activate(stream_, a.activation, sum, bias, y);
    sum.write_back(stream_);
    y.write_back(stream_);
  }

  void backward(const LinearArguments& a, const LinearGradients& d) const {
    const auto [rows, inputs, outputs] = padded_sizes(a);
    require_shape("linear, backward", d.y, rows, a.y.columns);
    require_shape("linear, backward", d.x, rows, a.x.columns);
    const Padded d_y(stream_, d.y, rows, outputs);
    const Padded d_bias(stream_, d.bias, 1, outputs);
    if (a.activation == Activation::none) {
      activate_backward(stream_, a.activation, {}, {}, d_y, d_bias);
    } else {
      require(static_cast<bool>(a.before_activation),
              "linear, backward: the activation's input was not kept");
      activate_backward(stream_, a.activation, Padded(stream_, a.before_activation, rows, outputs),
                        Padded(stream_, a.bias, 1, outputs), d_y, d_bias);
    }
    d_bias.write_back(stream_);

    // This one stays out of fp8, which would need both of its factors transposed.
    const Padded x(stream_, a.x, rows, inputs);
    const Padded d_weight(stream_, d.weight, outputs, inputs);
    multiplier_.multiply({.a = Factor::of(d_y, true), .b = Factor::of(x), .c = d_weight, .add = true});
    d_weight.write_back(stream_);

    const Padded weight(stream_, a.weight->matrix, outputs, inputs);
    const Padded d_x(stream_, d.x, rows, inputs);
    const Product product{.a = Factor::of(d_y), .b = Factor::of(weight), .c = d_x, .add = d.add_to_x};
    if (fp8_ && suits_fp8(a.y.columns, a.x.columns)) {
      multiply_in_fp8(product, quantize(stream_, d_y, __NV_E5M2, false),
                      quantize(stream_, weight, __NV_E4M3, true));
    } else {
      multiplier_.multiply(product);
    }
    d_x.write_back(stream_);
  }

 private:
  struct Sizes {
    Index rows, inputs, outputs;
  };

  /// The rows are tokens, which need no padding.
  static Sizes padded_sizes(const LinearArguments& a) {
    require_shape("product", a.weight->matrix, a.y.columns, a.x.columns);
    require_shape("product", a.y, a.x.rows, a.y.columns);
    if (a.bias) require_shape("bias", a.bias, 1, a.y.columns);
    return {a.x.rows, round_up(a.x.columns, vector_size), round_up(a.y.columns, vector_size)};
  }

  /// c = a bᵀ, the one form that cuBLASLt has for fp8 on Hopper.
  void multiply_in_fp8(Product product, const Quantized& a, const Quantized& b) const {
    product.a = a.factor;
    product.b = b.factor;
    product.b.transposed = true;
    multiplier_.multiply(product);
  }

  Stream stream_;
  Multiplier multiplier_;
  bool fp8_;
};

}  // namespace legere::gpu

// ==== legere/backend/cuda/norm.cuh
// y = LayerNorm(dropout(x) + residual), forward and backward, each in one pass over memory.
// A block spans a whole row and a thread keeps the same eight columns, so the parameters and their
// gradients stay in a few registers for any width.

namespace legere::gpu {

inline constexpr int most_norm_threads = widest_norm / vector_size;

template <class T>
struct Norm {
  explicit Norm(const NormArguments& a)
      : rows(static_cast<int>(a.x.rows)),
        columns(static_cast<int>(a.x.columns)),
        gain(matrix_of<const float>(a.gain).data),
        shift(matrix_of<const float>(a.shift).data),
        epsilon(static_cast<float>(a.epsilon)),
        dropout(a.dropout),
        sum(matrix_of<T>(a.x)),
        statistics(a.statistics.row<float2>(0)) {}

  int rows;
  int columns;
  const float* gain;
  const float* shift;
  float epsilon;
  RowDropout dropout;
  Matrix<T> sum;       ///< Holds x; with statistics, forward replaces it with the input of the LayerNorm.
  float2* statistics;  ///< [rows]: mean and reciprocal standard deviation.
};

/// Threads past the last column only take part in the sums; they read column 0 and write nothing.
struct OwnColumns {
  bool valid;
  int first;
  __device__ explicit OwnColumns(int count)
      : valid(static_cast<int>(threadIdx.x) * vector_size < count),
        first(valid ? threadIdx.x * vector_size : 0) {}
};

/// Multiplies by the dropout mask and its scale.
__device__ inline Floats drop(Floats x, const RowDropout& dropout, std::uint32_t row_key, int column) {
#pragma unroll
  for (int i = 0; i < vector_size; ++i) x[i] *= dropout.factor(row_key, column + i);
  return x;
}

/// Left to itself, the compiler takes a quarter more registers, and fewer rows are in flight.
template <class T, int Rows>
__global__ void __maxnreg__(80) norm_kernel(const Norm<T> n, Matrix<const T> residual, Matrix<T> y) {
  const OwnColumns own(n.columns);
  const int first_row = blockIdx.x * Rows;
  Packed<T> x_rows[Rows] = {}, residual_rows[Rows] = {};
  std::uint32_t row_keys[Rows] = {};
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    if (!own.valid || first_row + r >= n.rows) continue;
    x_rows[r] = load_packed(n.sum.at(first_row + r, own.first));
    if (residual.data != nullptr) residual_rows[r] = load_packed(residual.at(first_row + r, own.first));
  }
#pragma unroll
  for (int r = 0; r < Rows; ++r) row_keys[r] = n.dropout.row_key(min(first_row + r, n.rows - 1));

  const bool keeps = n.statistics != nullptr;
  const float share = own.valid ? 1.0F / n.columns : 0;
  Floats z[Rows];
  float means[Rows] = {}, variances[Rows] = {};
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    z[r] = drop(unpack(x_rows[r]), n.dropout, row_keys[r], own.first);
#pragma unroll
    for (int i = 0; i < vector_size; ++i) z[r][i] += unpack(residual_rows[r])[i];
    if (keeps && own.valid && first_row + r < n.rows) store(n.sum.at(first_row + r, own.first), z[r]);
#pragma unroll
    for (int i = 0; i < vector_size; ++i) means[r] += z[r][i] * share;
  }
  block_sum(means);
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
#pragma unroll
    for (int i = 0; i < vector_size; ++i) {
      z[r][i] -= means[r];
      variances[r] += z[r][i] * z[r][i];
    }
    variances[r] *= share;
  }
  block_sum(variances);

  const Floats gain = load(n.gain + own.first);
  const Floats shift = load(n.shift + own.first);
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    if (!own.valid || first_row + r >= n.rows) continue;
    const float inverse_deviation = rsqrtf(variances[r] + n.epsilon);
#pragma unroll
    for (int i = 0; i < vector_size; ++i) z[r][i] = z[r][i] * inverse_deviation * gain[i] + shift[i];
    store(y.at(first_row + r, own.first), z[r]);
    if (keeps && threadIdx.x == 0) n.statistics[first_row + r] = {means[r], inverse_deviation};
  }
}

__device__ inline Floats normalize(Floats z, float2 statistics) {
#pragma unroll
  for (int i = 0; i < vector_size; ++i) z[i] = (z[i] - statistics.x) * statistics.y;
  return z;
}

/// With u the normalized sum and g = d_y gain:  d_sum = (g - mean(g) - u mean(g u)) / deviation.
template <class T, int Rows>
__global__ void __launch_bounds__(most_norm_threads, 1)
    norm_backward_kernel(const Norm<T> n, Matrix<T> gradient, Matrix<T> d_x, Matrix<float> partial) {
  const OwnColumns own(n.columns);
  const Slice slice(n.rows);
  const Floats gain = load(n.gain + own.first);
  const float share = 1.0F / n.columns;
  Floats d_gain{}, d_shift{};

  for (int first_row = slice.begin; first_row < slice.end; first_row += Rows) {
    Packed<T> d_y_rows[Rows] = {}, sum_rows[Rows] = {};
    float2 statistics[Rows] = {};
    std::uint32_t row_keys[Rows] = {};
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (!own.valid || first_row + r >= slice.end) continue;
      d_y_rows[r] = load_packed(gradient.at(first_row + r, own.first));
      sum_rows[r] = load_packed(n.sum.at(first_row + r, own.first));
      statistics[r] = n.statistics[first_row + r];
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) row_keys[r] = n.dropout.row_key(min(first_row + r, n.rows - 1));
    float totals[2 * Rows] = {};  // Of g and of g u, for each row.
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const Floats d_y = unpack(d_y_rows[r]), u = normalize(unpack(sum_rows[r]), statistics[r]);
#pragma unroll
      for (int i = 0; i < vector_size; ++i) {
        totals[2 * r] += d_y[i] * gain[i];
        totals[2 * r + 1] += d_y[i] * gain[i] * u[i];
        d_gain[i] += d_y[i] * u[i];
        d_shift[i] += d_y[i];
      }
    }
    block_sum(totals);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (!own.valid || first_row + r >= slice.end) continue;
      const Floats u = normalize(unpack(sum_rows[r]), statistics[r]);
      Floats d = unpack(d_y_rows[r]);
#pragma unroll
      for (int i = 0; i < vector_size; ++i) {
        const float projection = (totals[2 * r] + u[i] * totals[2 * r + 1]) * share;
        d[i] = (d[i] * gain[i] - projection) * statistics[r].y;
      }
      store(gradient.at(first_row + r, own.first), d);
      if (d_x.data != nullptr)
        store(d_x.at(first_row + r, own.first), drop(d, n.dropout, row_keys[r], own.first));
    }
  }
  if (!own.valid) return;
  store(partial.at(blockIdx.x, own.first), d_gain);
  store(partial.at(blockIdx.x, n.columns + own.first), d_shift);
}

inline int norm_threads(const NormArguments& a) {
  if (const auto problem = width_problem(a.x.columns)) fail(*problem);
  require_shape("norm", a.y, a.x.rows, a.x.columns);
  require_shape("norm", a.gain, 1, a.x.columns);
  return static_cast<int>(round_up(a.x.columns / vector_size, warp_size));
}

inline void norm(const Stream& stream, const NormArguments& a) {
  const int threads = norm_threads(a);
  with_element_type(a.x.type, [&]<class T>(T) {
    stream.launch(norm_kernel<T, rows_in_flight<T>>, divide_up(a.x.rows, rows_in_flight<T>), threads, 0,
                  Norm<T>(a), matrix_of<const T>(a.residual), matrix_of<T>(a.y));
  });
}

inline void norm_backward(const Stream& stream, const NormArguments& a, const NormGradients& d) {
  const int threads = norm_threads(a);
  require_shape("norm, backward", d.y, a.x.rows, a.x.columns);
  constexpr Index resident_threads = 1 << 16;
  const PartialSums partial(stream, a.x.rows, resident_threads, d.gain, d.shift);
  with_element_type(a.x.type, [&]<class T>(T) {
    stream.launch(norm_backward_kernel<T, rows_in_flight<T>>, partial.slices(), threads, 0, Norm<T>(a),
                  matrix_of<T>(d.y), matrix_of<T>(d.x), partial.matrix());
  });
  partial.add_to_gradients(stream);
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/rows.cuh
// Moving and summing rows through Thrust: look-ups, their gradient, and means of segments.

#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

namespace legere::gpu {

/// Segments, for a kernel.
class Offsets {
 public:
  explicit Offsets(const Segments& segments)
      : offsets_(segments.offsets.row<const std::int32_t>(0)), count_(static_cast<int>(segments.count())) {}

  constexpr int begin(Index segment) const { return offsets_[segment]; }
  constexpr int length(Index segment) const { return offsets_[segment + 1] - offsets_[segment]; }
  __host__ __device__ Index segment_of(Index row) const {
    return thrust::upper_bound(thrust::seq, offsets_, offsets_ + count_, row) - offsets_ - 1;
  }

 private:
  const std::int32_t* offsets_;
  int count_;
};

struct Tables {
  static constexpr int most = 4;
  Cells values[most];
  const std::int32_t* indices[most]{};
  Index rows[most]{};
  int count = 0;
};

/// A kernel cannot throw, so an index outside its table gives NaN, which no reader of the output accepts.
template <class Queue>
void gather(const Queue& queue, std::span<const Lookup> lookups, Tensor y) {
  require(lookups.size() <= Tables::most, "gather: at most ", Tables::most, " tables, not ", lookups.size());
  Tables tables;
  for (const Lookup& lookup : lookups) {
    require_shape("gather", y, lookup.indices.columns, lookup.table.columns);
    tables.values[tables.count] = Cells(lookup.table);
    tables.indices[tables.count] = lookup.indices.row<const std::int32_t>(0);
    tables.rows[tables.count++] = lookup.table.rows;
  }
  const Cells out(y);
  for_each_cell(queue, y.rows, y.columns, [=] __host__ __device__(Index row, Index column) {
    float sum = 0;
    for (int t = 0; t < Tables::most; ++t) {
      if (t >= tables.count) continue;
      const Index index = tables.indices[t][row];
      sum += index >= 0 && index < tables.rows[t] ? tables.values[t](index, column) : NAN;
    }
    out.set(row, column, sum);
  });
}

/// A stable sort brings the rows of one index together, and one thread adds each column of such a run, so
/// there are no atomics and the order is fixed. A run can be the whole batch (one token type), so it is cut
/// at every multiple of `chunk`, and the pieces after its first are summed beforehand, side by side.
template <class Queue>
void scatter_add(const Queue& queue, Tensor rows, const Lookup& into) {
  require_shape("scatter", rows, into.indices.columns, into.table.columns);
  const Index chunk = 64;
  const Index count = rows.rows;
  const Index table_rows = into.table.rows;
  const OwnedTensor lists = scratch(queue, DType::int32, 3, count);
  auto* const indices = lists.view.row<std::int32_t>(0);
  auto* const order = lists.view.row<std::int32_t>(1);
  auto* const run_ends = lists.view.row<std::int32_t>(2);
  const auto* const given = into.indices.row<const std::int32_t>(0);
  for_each_index(queue, count, [=] __host__ __device__(Index i) {
    indices[i] = given[i];
    order[i] = static_cast<std::int32_t>(i);
  });
  checked([&] {
    thrust::stable_sort_by_key(queue.policy(), indices, indices + count, order);
    thrust::upper_bound(queue.policy(), indices, indices + count, indices, indices + count, run_ends);
  });

  const Cells in(rows);
  const auto piece_from = [=] __host__ __device__(Index first, Index column) {
    const Index end = std::min<Index>(run_ends[first], round_up(first + 1, chunk));
    float sum = 0;
    for (Index i = first; i < end; ++i) sum += in(order[i], column);
    return sum;
  };
  const OwnedTensor piece_sums = scratch(queue, DType::fp32, divide_up(count, chunk), rows.columns);
  const Cells pieces(piece_sums.view);
  for_each_cell(queue, piece_sums.view.rows, rows.columns,
                [=] __host__ __device__(Index piece, Index column) {
                  pieces.set(piece, column, piece_from(piece * chunk, column));
                });

  const Cells table(into.table);
  for_each_cell(queue, count, rows.columns, [=] __host__ __device__(Index first, Index column) {
    const Index index = indices[first];
    if ((first > 0 && indices[first - 1] == index) || index < 0 || index >= table_rows) return;
    float sum = piece_from(first, column);
    const Index end = divide_up(run_ends[first], chunk);
    for (Index piece = first / chunk + 1; piece < end; ++piece) sum += pieces(piece, column);
    table.set(index, column, table(index, column) + sum);
  });
}

template <class Queue>
void mean_rows(const Queue& queue, Tensor x, const Segments& segments, Tensor y) {
  require_shape("mean of rows", y, segments.count(), x.columns);
  const Cells in(x);
  const Cells out(y);
  const Offsets offsets(segments);
  for_each_cell(queue, y.rows, y.columns, [=] __host__ __device__(Index segment, Index column) {
    const int length = offsets.length(segment);
    float mean = 0;
    for (int i = 0; i < length; ++i) mean += in(offsets.begin(segment) + i, column) / length;
    out.set(segment, column, mean);
  });
}

template <class Queue>
void mean_rows_backward(const Queue& queue, Tensor d_y, const Segments& segments, Tensor d_x) {
  require_shape("mean of rows, backward", d_y, segments.count(), d_x.columns);
  const Cells in(d_y);
  const Cells out(d_x);
  const Offsets offsets(segments);
  for_each_cell(queue, d_x.rows, d_x.columns, [=] __host__ __device__(Index row, Index column) {
    const Index segment = offsets.segment_of(row);
    out.set(row, column, in(segment, column) / offsets.length(segment));
  });
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/plain_attention.cuh
// Attention at any head size, as its formulas read, through Thrust. It stores the probabilities, and is for
// checking in fp32. With f the dropout's factors and c = 1 / sqrt(head size):
//
//     p = softmax(c q kᵀ)         y = (f p) v
//     d_p = f (d_y vᵀ)            d_s = c p (d_p - Σ p d_p)
//     d_q = d_s k                 d_k = d_sᵀ q                d_v = (f p)ᵀ d_y

#include <cmath>

namespace legere::gpu {

/// A matrix of pairs has a row for each query and head, and a column for each key of the query's sequence.
struct Pairs {
  explicit Pairs(const AttentionArguments& a)
      : queries(a.queries),
        keys(a.keys),
        heads(a.heads),
        size(a.q.columns / a.heads),
        rows(a.q.rows * a.heads),
        columns(a.keys.longest),
        scale(1 / std::sqrt(static_cast<float>(size))),
        dropout(a.dropout) {}

  __host__ __device__ int key_count(Index row) const { return keys.length(queries.segment_of(row / heads)); }
  constexpr std::uint32_t dropout_key(Index row) const {
    return dropout.row_key(row / heads, static_cast<int>(row % heads));
  }

  Offsets queries, keys;
  Index heads, size, rows, columns;
  float scale;
  RowDropout dropout;
};

/// of_queries of_keysᵀ, for each head.
template <class Queue>
OwnedTensor pair_products(const Queue& queue, const Pairs pairs, const Cells of_queries,
                          const Cells of_keys) {
  OwnedTensor products = scratch(queue, DType::fp32, pairs.rows, pairs.columns);
  const Cells out(products.view);
  for_each_cell(queue, pairs.rows, pairs.columns, [=] __host__ __device__(Index row, Index key) {
    const Index query = row / pairs.heads;
    const Index sequence = pairs.queries.segment_of(query);
    if (key >= pairs.keys.length(sequence)) return;
    const Index left = row % pairs.heads * pairs.size;
    float sum = 0;
    for (Index i = left; i < left + pairs.size; ++i) {
      sum += of_queries(query, i) * of_keys(pairs.keys.begin(sequence) + key, i);
    }
    out.set(row, key, sum);
  });
  return products;
}

/// to = weights of_keys, or if `transposed`, weightsᵀ of_queries.
template <class Queue>
void mix_rows(const Queue& queue, const Pairs pairs, const Cells weights, bool transposed, const Cells from,
              Tensor to) {
  const Cells out(to);
  const Offsets own = transposed ? pairs.keys : pairs.queries;
  const Offsets other = transposed ? pairs.queries : pairs.keys;
  for_each_cell(queue, to.rows, to.columns, [=] __host__ __device__(Index row, Index column) {
    const Index sequence = own.segment_of(row);
    const Index head = column / pairs.size;
    float sum = 0;
    for (int i = 0; i < other.length(sequence); ++i) {
      const Index source = other.begin(sequence) + i;
      const float weight = transposed ? weights(source * pairs.heads + head, row - own.begin(sequence))
                                      : weights(row * pairs.heads + head, i);
      sum += weight * from(source, column);
    }
    out.set(row, column, sum);
  });
}

template <class Queue>
OwnedTensor probabilities(const Queue& queue, const Pairs pairs, const AttentionArguments& a) {
  OwnedTensor scores = pair_products(queue, pairs, Cells(a.q), Cells(a.k));
  const Cells p(scores.view);
  for_each_index(queue, pairs.rows, [=] __host__ __device__(Index row) {
    const int keys = pairs.key_count(row);
    float largest = -INFINITY;
    for (int key = 0; key < keys; ++key) largest = fmaxf(largest, p(row, key));
    float sum = 0;
    for (int key = 0; key < keys; ++key) {
      p.set(row, key, expf((p(row, key) - largest) * pairs.scale));
      sum += p(row, key);
    }
    for (int key = 0; key < keys; ++key) p.set(row, key, p(row, key) / sum);
  });
  return scores;
}

template <class Queue>
void drop_pairs(const Queue& queue, const Pairs pairs, const Cells values) {
  if (!pairs.dropout.enabled()) return;
  for_each_cell(queue, pairs.rows, pairs.columns, [=] __host__ __device__(Index row, Index key) {
    if (key >= pairs.key_count(row)) return;
    values.set(row, key, values(row, key) * pairs.dropout.factor(pairs.dropout_key(row), key));
  });
}

/// The backward pass finds the probabilities again, so this leaves `log_sums` alone.
template <class Queue>
void plain_attention(const Queue& queue, const AttentionArguments& a) {
  const Pairs pairs(a);
  const OwnedTensor p = probabilities(queue, pairs, a);
  drop_pairs(queue, pairs, Cells(p.view));
  mix_rows(queue, pairs, Cells(p.view), false, Cells(a.v), a.y);
}

template <class Queue>
void plain_attention_backward(const Queue& queue, const AttentionArguments& a, const AttentionGradients& d) {
  const Pairs pairs(a);
  const OwnedTensor p_storage = probabilities(queue, pairs, a);
  const OwnedTensor d_storage = pair_products(queue, pairs, Cells(d.y), Cells(a.v));
  const Cells p(p_storage.view);
  const Cells d_pairs(d_storage.view);
  drop_pairs(queue, pairs, d_pairs);
  for_each_index(queue, pairs.rows, [=] __host__ __device__(Index row) {
    const int keys = pairs.key_count(row);
    float mean = 0;
    for (int key = 0; key < keys; ++key) mean += p(row, key) * d_pairs(row, key);
    for (int key = 0; key < keys; ++key) {
      d_pairs.set(row, key, pairs.scale * p(row, key) * (d_pairs(row, key) - mean));
    }
  });
  mix_rows(queue, pairs, d_pairs, false, Cells(a.k), d.q);
  mix_rows(queue, pairs, d_pairs, true, Cells(a.q), d.k);
  drop_pairs(queue, pairs, p);
  mix_rows(queue, pairs, p, true, Cells(d.y), d.v);
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/update.cuh
// The optimizer's two passes over the flat buffers, through Thrust: the gradient's norm, and the update.

#include <thrust/functional.h>
#include <thrust/transform_reduce.h>

#include <cmath>
#include <cstdint>

namespace legere::gpu {

/// How many of a flat tensor's first elements lie in whole groups of four. All do, in a model's buffers.
inline Index in_fours(const Tensor& flat) {
  return reinterpret_cast<std::uintptr_t>(flat.data) % (4 * size_of(flat.type)) == 0 ? flat.columns / 4 * 4
                                                                                     : 0;
}

template <int N>
struct SumOfSquares {
  __host__ __device__ double operator()(const Group<float, N> group) const {
    float sum = 0;
    for (const float value : group.values) sum += value * value;
    return sum;
  }
};

template <int N, class Queue>
double sum_of_squares(const Queue& queue, Tensor flat, Index first, Index end) {
  if (first == end) return 0;
  const auto* groups = reinterpret_cast<const Group<float, N>*>(flat.row<float>(0) + first);
  return checked([&] {
    return thrust::transform_reduce(queue.policy(), groups, groups + (end - first) / N, SumOfSquares<N>{},
                                    0.0, thrust::plus<double>{});
  });
}

/// Waits for the queue.
template <class Queue>
double sum_of_squares(const Queue& queue, Tensor flat) {
  const Index split = in_fours(flat);
  return sum_of_squares<4>(queue, flat, 0, split) + sum_of_squares<1>(queue, flat, split, flat.columns);
}

struct UpdateMath {
  static constexpr float constant(double value) { return static_cast<float>(value); }
  __host__ __device__ static float sqrt(float x) { return sqrtf(x); }
};

template <int N, class Queue>
void adam(const Queue& queue, const AdamArguments& a, Index first, Index end) {
  using Floats = Group<float, N>;
  const auto groups = [&](Tensor flat) { return reinterpret_cast<Floats*>(flat.row<float>(0) + first); };
  Floats* const gradients = groups(a.gradients);
  Floats* const first_moments = groups(a.first_moments);
  Floats* const second_moments = groups(a.second_moments);
  Floats* const values = groups(a.values);
  const Floats* const anchors = a.anchors ? groups(a.anchors) : nullptr;
  const bool rounds = a.rounded && a.rounded.type == DType::bf16;
  auto* const rounded = rounds ? reinterpret_cast<Group<Half, N>*>(a.rounded.row<Half>(0) + first) : nullptr;
  const AdamCoefficients coefficients = a.coefficients;
  const auto scale = static_cast<float>(a.gradient_scale);

  for_each_index(queue, (end - first) / N, [=] __host__ __device__(Index i) {
    const Floats g = gradients[i];
    Floats m = first_moments[i];
    Floats v = second_moments[i];
    Floats value = values[i];
    const Floats anchor = anchors != nullptr ? anchors[i] : value;
    Group<Half, N> half;
    for (int j = 0; j < N; ++j) {
      adam_update<UpdateMath>(coefficients, g.values[j] * scale, anchor.values[j], m.values[j], v.values[j],
                              value.values[j]);
      half.values[j] = __float2bfloat16(value.values[j]);
    }
    gradients[i] = Floats{};
    first_moments[i] = m;
    second_moments[i] = v;
    values[i] = value;
    if (rounded != nullptr) rounded[i] = half;
  });
}

template <class Queue>
void adam(const Queue& queue, const AdamArguments& a) {
  Index split = a.values.columns;
  for (const Tensor& flat :
       {a.gradients, a.first_moments, a.second_moments, a.values, a.rounded, a.anchors}) {
    if (!flat) continue;
    require_shape("update", flat, 1, a.values.columns);
    split = std::min(split, in_fours(flat));
  }
  adam<4>(queue, a, 0, split);
  adam<1>(queue, a, split, a.values.columns);
  if (a.rounded && a.rounded.type != DType::bf16) gpu::copy(queue, a.values, a.rounded);
}

}  // namespace legere::gpu

// ==== legere/backend/cuda/thrust_device.cuh
// The part of a device that is written in Thrust, and so runs on any of its systems.

#include <utility>

namespace legere::gpu {

template <class Queue>
class ThrustDevice : public Device {
 public:
  explicit ThrustDevice(Queue queue) : queue_(std::move(queue)) {}

  Buffer allocate(Index bytes) const override { return queue_.allocate(bytes); }
  void zero(Tensor tensor) const override { gpu::zero(queue_, tensor); }
  void copy(Tensor from, Tensor to) const override { gpu::copy(queue_, from, to); }

  void gather(std::span<const Lookup> lookups, Tensor y) const override { gpu::gather(queue_, lookups, y); }
  void scatter_add(Tensor rows, const Lookup& into) const override { gpu::scatter_add(queue_, rows, into); }
  void mean_rows(Tensor x, const Segments& segments, Tensor y) const override {
    gpu::mean_rows(queue_, x, segments, y);
  }
  void mean_rows_backward(Tensor d_y, const Segments& segments, Tensor d_x) const override {
    gpu::mean_rows_backward(queue_, d_y, segments, d_x);
  }
  void dropout(Tensor x, const DropoutMask& mask, Tensor y) const override {
    gpu::dropout(queue_, x, mask, y);
  }

  void attention(const AttentionArguments& a) const override { plain_attention(queue_, a); }
  void attention_backward(const AttentionArguments& a, const AttentionGradients& d) const override {
    plain_attention_backward(queue_, a, d);
  }

  double sum_of_squares(Tensor flat) const override { return gpu::sum_of_squares(queue_, flat); }
  void adam(const AdamArguments& a) const override { gpu::adam(queue_, a); }

 protected:
  const Queue& queue() const { return queue_; }

 private:
  Queue queue_;
};

}  // namespace legere::gpu

// ==== legere/backend/cuda/device.cuh
// The CUDA backend's definitions: the device that maps each operation to its kernel, and how one is opened.
// Exactly one translation unit of a program includes this.

#if !defined(__CUDACC_EXTENDED_LAMBDA__) || !defined(__CUDACC_RELAXED_CONSTEXPR__)
#error "Compile this with nvcc -std=c++20 --extended-lambda --expt-relaxed-constexpr"
#endif

#include <algorithm>
#include <memory>

namespace legere::gpu {

class CudaDevice final : public ThrustDevice<Stream> {
 public:
  CudaDevice(const Card& card, DType type, bool fp8, Index token_budget)
      : ThrustDevice(Stream(card.index, token_budget)),
        linear_(queue(), fp8),
        info_{.name = concat("cuda:", card.index, " (", card.name, ")"),
              .activation_type = type,
              .token_budget = token_budget,
              .products = linear_.description(),
              .row_kernels = type == DType::bf16 ? "CUDA, fused attention" : "CUDA, plain attention",
              .on_host = false} {}

  const DeviceInfo& info() const override { return info_; }

  Index free_memory() const override { return queue().free_memory(); }

  // Numbers cross in the host's type, and the GPU converts them.
  void upload(Tensor host, Tensor to) const override {
    check_transfer(host, to);
    const bool direct = host.type == to.type && is_dense(to);
    const OwnedTensor landing = direct ? OwnedTensor{to} : new_tensor(host.type, host.rows, host.columns);
    queue().upload_bytes(landing.view.data, host.data, bytes_of(host));
    if (!direct) copy(landing.view, to);
  }
  void download(Tensor from, Tensor host) const override {
    check_transfer(host, from);
    queue().download_bytes(host.data, dense_as(queue(), host.type, {from}).view.data, bytes_of(host));
  }

  Operand pack(const OwnedTensor& weight) const override {
    return linear_.pack(weight, info_.activation_type);
  }
  void linear(const LinearArguments& a) const override { linear_.forward(a); }
  void linear_backward(const LinearArguments& a, const LinearGradients& d) const override {
    linear_.backward(a, d);
  }

  void norm(const NormArguments& a) const override { gpu::norm(queue(), a); }
  void norm_backward(const NormArguments& a, const NormGradients& d) const override {
    gpu::norm_backward(queue(), a, d);
  }

  void attention(const AttentionArguments& a) const override {
    if (info_.activation_type == DType::fp32) return ThrustDevice::attention(a);
    fused::attention(queue(), a);
  }
  void attention_backward(const AttentionArguments& a, const AttentionGradients& d) const override {
    if (info_.activation_type == DType::fp32) return ThrustDevice::attention_backward(a, d);
    fused::attention_backward(queue(), a, d);
  }

 private:
  static void check_transfer(const Tensor& host, const Tensor& device) {
    require_shape("copy", device, host.rows, host.columns);
    require(is_dense(host), "copy: the host's rows must have no gaps between them");
  }

  Linear linear_;
  DeviceInfo info_;
};

Survey survey() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    static_cast<void>(cudaGetLastError());
    if (status != cudaErrorInsufficientDriver)
      return {.why_none = cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status)};
    return {.why_none = concat("there is no NVIDIA driver for CUDA ", CUDART_VERSION / 1000)};
  }
  Survey found;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "read a GPU's properties");
    found.cards.push_back({.index = index,
                           .name = properties.name,
                           .capability = 10 * properties.major + properties.minor,
                           .memory = static_cast<Index>(properties.totalGlobalMem),
                           .has_memory_pools = properties.memoryPoolsSupported != 0});
  }
  return found;
}

std::shared_ptr<const Device> open(Precision precision, std::optional<int> index, int token_budget) {
  require(token_budget >= 0 && token_budget <= largest_token_budget, "the token budget must be from 0 to ",
          largest_token_budget, ", not ", token_budget);
  const Survey found = survey();
  if (const auto problem = found.problem(precision)) fail(*problem);
  const int chosen = index.value_or(found.find(precision)->index);
  require(chosen >= 0 && chosen < std::ssize(found.cards), "there is no GPU ", chosen, " among the ",
          found.cards.size(), ", counted from 0");
  const Card& card = found.cards[chosen];
  if (const auto problem = card.problem(precision)) fail("GPU ", chosen, ": ", *problem);
  const DType type = precision == Fp32 ? DType::fp32 : DType::bf16;
  return std::make_shared<CudaDevice>(card, type, precision == Fp8,
                                      token_budget > 0 ? token_budget : token_budget_for(card.memory, type));
}

}  // namespace legere::gpu

#else

// ==== legere/core/standard.hpp
// The language that the library needs. The headers that nvcc compiles, in backend/cuda and core, keep to
// C++20.

#if __cplusplus < 202302L
#error "legere needs C++23: compile with -std=c++23, on GCC 16 or later"
#endif

// ==== legere/core/utf8.hpp
// Walking UTF-8, and converting between byte and code point positions.

#include <utf8proc.h>

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace legere {

/// Half-open positions in a text; bytes unless the owner says otherwise.
struct TextRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
  friend auto operator<=>(const TextRange&, const TextRange&) = default;
};

struct CodePoint {
  char32_t value;
  std::size_t size;  ///< In bytes.
};

/// The character that starts at byte `at`. Throws where the text is not UTF-8.
inline CodePoint code_point_at(std::string_view text, std::size_t at) {
  const auto first = static_cast<unsigned char>(text[at]);
  if (first < 0x80) return {first, 1};
  utf8proc_int32_t value = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data() + at),
                                     static_cast<utf8proc_ssize_t>(text.size() - at), &value);
  require(size > 0, "the text is not UTF-8 at byte ", at);
  return {static_cast<char32_t>(value), static_cast<std::size_t>(size)};
}

/// Throws where `text` is not UTF-8.
inline void require_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) at += code_point_at(text, at).size;
}

constexpr bool starts_code_point(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U; }

/// The character that ends at byte `at`, which must be above 0.
inline CodePoint code_point_before(std::string_view text, std::size_t at) {
  std::size_t begin = at - 1;
  while (begin > 0 && !starts_code_point(text[begin])) --begin;
  return code_point_at(text, begin);
}

inline std::size_t count_code_points(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::count_if(text, starts_code_point));
}

/// Unicode's White_Space property.
constexpr bool is_white_space(char32_t c) {
  return (c >= 0x09 && c <= 0x0D) || c == 0x20 || c == 0x85 || c == 0xA0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F ||
         c == 0x3000;
}

/// `range` without the white space at its ends.
inline TextRange trim(std::string_view text, TextRange range) {
  while (range.begin < range.end && is_white_space(code_point_at(text, range.begin).value)) {
    range.begin += code_point_at(text, range.begin).size;
  }
  while (range.begin < range.end && is_white_space(code_point_before(text, range.end).value)) {
    range.end -= code_point_before(text, range.end).size;
  }
  return range;
}

inline std::string_view trim(std::string_view text) {
  const TextRange range = trim(text, {0, text.size()});
  return text.substr(range.begin, range.size());
}

}  // namespace legere

// ==== legere/text/unicode.hpp
// The classes of characters that tokenizers tell apart. ASCII never reaches utf8proc's tables.

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace legere::tokenizing {

constexpr char32_t ascii_end = 0x80;
constexpr char32_t zero_width_joiner = 0x200D;

/// Code points from `first` to `last`, both included.
struct CodeBlock {
  char32_t first = 0;
  char32_t last = 0;
};

constexpr bool is_in(std::span<const CodeBlock> blocks, char32_t c) {
  return std::ranges::any_of(blocks, [c](CodeBlock block) { return c >= block.first && c <= block.last; });
}

inline const utf8proc_property_t& properties(char32_t c) {
  return *utf8proc_get_property(static_cast<utf8proc_int32_t>(c));
}

/// utf8proc numbers the categories of each major class consecutively.
inline bool has_category(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const int category = properties(c).category;
  return category >= static_cast<int>(first) && category <= static_cast<int>(last);
}

inline bool has_category(char32_t c, utf8proc_category_t category) {
  return has_category(c, category, category);
}

inline bool is_letter(char32_t c) {
  if (c < ascii_end) return (c | 0x20U) >= 'a' && (c | 0x20U) <= 'z';
  return has_category(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

inline bool is_number(char32_t c) {
  if (c < ascii_end) return c >= '0' && c <= '9';
  return has_category(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

inline bool is_mark(char32_t c) {
  return c >= ascii_end && has_category(c, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME);
}

constexpr bool is_joiner(char32_t c) { return c == 0x200C || c == zero_width_joiner; }

/// Category P, and the ASCII symbols too, as BERT has it.
inline bool is_punctuation(char32_t c) {
  if (c < ascii_end) return c > ' ' && c <= '~' && !is_letter(c) && !is_number(c);
  return has_category(c, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

inline void append_utf8(std::string& text, char32_t c) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(c), bytes.data());
  text.append(bytes.begin(), bytes.begin() + size);
}

/// Where the run of characters that starts at `at` and satisfies `belongs` ends.
template <class Predicate>
std::size_t end_of_run(std::string_view text, std::size_t at, const Predicate& belongs) {
  while (at < text.size()) {
    const CodePoint c = code_point_at(text, at);
    if (!belongs(c.value)) break;
    at += c.size;
  }
  return at;
}

/// Where the run of characters that ends at `at` and satisfies `belongs` starts, `floor` at the earliest.
template <class Predicate>
std::size_t start_of_run(std::string_view text, std::size_t floor, std::size_t at, const Predicate& belongs) {
  while (at > floor) {
    const CodePoint c = code_point_before(text, at);
    if (!belongs(c.value)) break;
    at -= c.size;
  }
  return at;
}

}  // namespace legere::tokenizing

// ==== legere/augment/words.hpp
// Cutting text into lines and words, and reading and changing their capitals.

#include <utf8proc.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace legere::augmenting {

/// With "\n" for every kind of line end.
inline std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) != "\r\n") plain += text[at] == '\r' ? '\n' : text[at];
  }
  return plain;
}

inline bool is_letter_or_mark(char32_t c) { return tokenizing::is_letter(c) || tokenizing::is_mark(c); }
inline bool is_in_word(char32_t c) { return is_letter_or_mark(c) || tokenizing::is_number(c); }

/// Words and single marks of punctuation, as views of `text`. "e-mail" and "can't" are one word; "BA's" is
/// two.
inline std::vector<std::string_view> split_words(std::string_view text,
                                                 std::size_t limit = std::string_view::npos) {
  const auto end_of_joined_part = [&](std::size_t at) {
    const auto [c, size] = code_point_at(text, at);
    if (c != '-' && c != '\'' && c != U'\u2019') return at;
    const std::size_t end = tokenizing::end_of_run(text, at + size, is_in_word);
    return end == at + size ? at : end;
  };
  const auto is_possessive = [](std::string_view part) {
    return part == "'s" || part == "'S" || part == "\u2019s" || part == "\u2019S";
  };
  std::vector<std::string_view> words;
  std::size_t at = 0;
  while (words.size() < limit && (at = tokenizing::end_of_run(text, at, is_white_space)) < text.size()) {
    std::size_t end = tokenizing::end_of_run(text, at, is_in_word);
    if (end == at) {
      end = end_of_joined_part(at);
      if (!is_possessive(text.substr(at, end - at))) end = at + code_point_at(text, at).size;
    } else {
      while (end < text.size()) {
        const std::size_t next = end_of_joined_part(end);
        if (next == end || is_possessive(text.substr(end, next - end))) break;
        end = next;
      }
    }
    words.push_back(text.substr(at, end - at));
    at = end;
  }
  return words;
}

/// Two or more letters, and nothing else.
inline bool is_plain_word(std::string_view word) {
  return count_code_points(word) > 1 && tokenizing::end_of_run(word, 0, is_letter_or_mark) == word.size();
}

/// `word` with its first `count` characters in capitals, and the others small.
inline std::string with_capitals(std::string_view word, std::size_t count) {
  std::string result;
  for (std::size_t at = 0, index = 0; at < word.size(); ++index) {
    const auto [c, size] = code_point_at(word, at);
    if (c < tokenizing::ascii_end && index >= count) {
      result += static_cast<char>(c >= 'A' && c <= 'Z' ? c | 0x20U : c);
    } else {
      const auto change = index < count ? utf8proc_toupper : utf8proc_tolower;
      tokenizing::append_utf8(result, static_cast<char32_t>(change(static_cast<utf8proc_int32_t>(c))));
    }
    at += size;
  }
  return result;
}

inline std::string lower_case(std::string_view word) { return with_capitals(word, 0); }

enum class Capitals {
  none,            ///< profit
  first,           ///< Yukos
  all,             ///< BBC
  first_and_more,  ///< McIlroy
  inner,           ///< iPod
};

inline Capitals capitals_of(std::string_view word) {
  const std::string lower = lower_case(word);
  if (word == lower) return Capitals::none;
  if (word == with_capitals(word, 1)) return Capitals::first;
  if (word == with_capitals(word, word.size())) return Capitals::all;
  return code_point_at(word, 0).value == code_point_at(lower, 0).value ? Capitals::inner
                                                                       : Capitals::first_and_more;
}

}  // namespace legere::augmenting

// ==== legere/core/file.hpp
// Reading whole files, and writing files that appear whole or not at all.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace legere {

/// Throws "<path>: <action>: <what errno says>".
[[noreturn]] inline void fail_with_errno(const std::filesystem::path& path, std::string_view action) {
  const int code = errno;
  fail(path.string(), ": ", action, ": ", std::generic_category().message(code));
}

namespace detail {
struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using FileHandle = std::unique_ptr<std::FILE, CloseFile>;
}  // namespace detail

/// Refuses a file of more than `limit` bytes.
inline std::string read_file(const std::filesystem::path& path, std::size_t limit = std::size_t{1} << 30) {
  const detail::FileHandle file(std::fopen(path.c_str(), "rb"));
  if (!file) fail_with_errno(path, "cannot open");
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (std::feof(file.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get()) != 0) fail_with_errno(path, "cannot read");
    require(bytes.size() <= limit, path.string(), ": larger than the limit of ", limit >> 20, " MiB");
  }
  return bytes;
}

/// For a file in a folder that someone else made, where a named pipe would never end.
inline std::string read_regular_file(const std::filesystem::path& path, std::size_t limit) {
  std::error_code absent;
  require(!std::filesystem::is_other(path, absent), path.string(), ": not a regular file");
  return read_file(path, limit);
}

/// An unused hidden name beside `path`, on the same file system, so that a rename is atomic.
inline std::filesystem::path temporary_sibling(const std::filesystem::path& path) {
  return path.parent_path() / concat(".", path.filename().string(), ".", std::random_device()(), ".partial");
}

/// Makes the names in a folder last through a loss of power. Some file systems cannot, which is no reason to
/// fail.
inline void sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

/// Writes under a temporary name. `commit` syncs and renames; without it the destination is untouched.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path)
      : path_(std::move(path)),
        temporary_(temporary_sibling(path_)),
        file_(std::fopen(temporary_.c_str(), "wbx")) {
    if (!file_) fail_with_errno(path_, "cannot write");
  }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() { std::remove(temporary_.c_str()); }

  const std::filesystem::path& temporary() const { return temporary_; }

  void write(std::string_view bytes) {
    if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) {
      fail_with_errno(path_, "cannot write");
    }
  }

  void commit() {
    if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0 ||
        std::rename(temporary_.c_str(), path_.c_str()) != 0) {
      fail_with_errno(path_, "cannot write");
    }
    sync_folder(path_.parent_path());
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  detail::FileHandle file_;
};

inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace legere

// ==== legere/core/json.hpp
// JSON with errors that name their source.

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace legere {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

/// `names` are those of the enumerators, in their order.
template <class Names, class Enum>
Json json_of(const Names& names, Enum value) {
  return names.at(static_cast<std::size_t>(value));
}

/// Null for none.
template <class T>
Json json_of(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// Runs `read`, turning the JSON library's complaints (a wrong type, a missing key) into an Error on
/// `source`.
template <class Read>
decltype(auto) reading_json(std::string_view source, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.kind.id] cause"
    fail(source, ": ", message.substr(message.find("] ") + 2));
  }
}

/// The JSON library copies, compares and prints by recursion, so deeper values could overflow the stack.
inline constexpr std::size_t max_json_depth = 64;

/// Follows only the quotes and brackets of JSON text, a character at a time.
class JsonNesting {
 public:
  void pass(char c) {
    if (in_string_) {
      in_string_ = escaped_ || c != '"';
      escaped_ = !escaped_ && c == '\\';
    } else if (c == '"') {
      in_string_ = true;
    } else if (c == '{' || c == '[') {
      ++depth_;
    } else if ((c == '}' || c == ']') && depth_ > 0) {
      --depth_;
    }
  }

  std::size_t depth() const { return depth_; }
  bool in_string() const { return in_string_; }

 private:
  std::size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

inline Json parse_json(std::string_view text, std::string_view source) {
  JsonNesting nesting;
  for (const char c : text) {
    nesting.pass(c);
    require(nesting.depth() <= max_json_depth, source, ": nested more than ", max_json_depth, " levels deep");
  }
  return reading_json(source, [&] { return Json::parse(text); });
}

inline Json read_json(const std::filesystem::path& path, std::size_t limit = std::size_t{1} << 30) {
  return parse_json(read_regular_file(path, limit), path.string());
}

inline void write_json(const std::filesystem::path& path, const Json& value) {
  write_file(path, value.dump(2) + "\n");
}

/// `object[key]`, or `fallback` where the key is absent or null.
template <class T>
T value_or(const Json& object, const std::string& key, T fallback) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? std::move(fallback) : found->template get<T>();
}

}  // namespace legere

// ==== legere/data/examples.hpp
// The two kinds of question that legere answers: cloze (pick an option) and span (pick a piece of the text).

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace legere {

/// An immutable string whose copies share their bytes, so a passage is held once for all its questions.
class SharedText {
 public:
  SharedText() = default;
  SharedText(std::string text) : text_(std::make_shared<const std::string>(std::move(text))) {}
  SharedText(std::string_view text) : SharedText(std::string(text)) {}
  SharedText(const char* text) : SharedText(std::string(text)) {}

  const std::string& str() const {
    static const std::string nothing;
    return text_ ? *text_ : nothing;
  }
  /// Valid for as long as any copy lives.
  std::string_view view() const { return str(); }
  operator std::string_view() const { return view(); }

  std::size_t size() const { return view().size(); }
  bool empty() const { return view().empty(); }
  std::string_view substr(std::size_t begin, std::size_t count = std::string_view::npos) const {
    return view().substr(begin, count);
  }

  template <std::convertible_to<std::string_view> Text>
  bool operator==(const Text& other) const {
    return view() == std::string_view(other);
  }
  friend std::ostream& operator<<(std::ostream& out, const SharedText& text) { return out << text.view(); }

 private:
  std::shared_ptr<const std::string> text_;
};

/// Marks the blank in a cloze question.
inline constexpr std::string_view placeholder = "@placeholder";

/// The byte at which a cloze question's one placeholder starts.
inline std::size_t find_blank(std::string_view question) {
  const std::size_t at = question.find(placeholder);
  require(at != std::string_view::npos, "the question has no ", placeholder);
  require(question.find(placeholder, at + 1) == std::string_view::npos, "the question has more than one ",
          placeholder);
  return at;
}

struct ClozeExample {
  std::string id{};
  std::string question{};  ///< Holds `placeholder` once.
  SharedText context{};
  std::vector<std::string> options{};
  std::optional<std::size_t> label{};  ///< The right option, from 0.
  std::string domain{};                ///< A name by which a report groups examples.

  friend bool operator==(const ClozeExample&, const ClozeExample&) = default;
};

struct GoldAnswer {
  std::string text{};
  std::optional<std::size_t> start{};  ///< In code points; absent if the file gives only the text.

  friend bool operator==(const GoldAnswer&, const GoldAnswer&) = default;
};

struct Turn {
  std::string role{};  ///< "user" or "agent", for a model trained on Doc2Dial.
  std::string utterance{};

  friend bool operator==(const Turn&, const Turn&) = default;
};

/// A further passage in which to seek an answer. The fields are as `context` and `boundaries` below.
struct Document {
  SharedText text{};
  std::vector<TextRange> boundaries{};

  friend bool operator==(const Document&, const Document&) = default;
};

struct SpanExample {
  std::string id{};
  std::string question{};
  SharedText context{};
  std::optional<std::vector<GoldAnswer>> answers{};  ///< Absent: unlabelled. Empty: unanswerable.
  /// Oldest turn first. A `question` beside it is the user's next turn.
  std::vector<Turn> dialogue{};
  /// Pieces of `context`, in code points. An answer starts where one starts, and ends where one ends.
  std::vector<TextRange> boundaries{};
  std::vector<Document> other_documents{};  ///< Searched too. Gold answers stand in `context`.
  std::string domain{};                     ///< A name by which a report groups examples.

  friend bool operator==(const SpanExample&, const SpanExample&) = default;
};

inline std::size_t count_documents(const ClozeExample& /*has one*/) { return 1; }
inline std::size_t count_documents(const SpanExample& example) { return 1 + example.other_documents.size(); }
inline const SharedText& document_of(const ClozeExample& example, std::size_t /*0*/) {
  return example.context;
}

/// Document 0 is `context`.
inline const SharedText& document_of(const SpanExample& example, std::size_t number) {
  require(number < count_documents(example), "there is no document ", number);
  return number == 0 ? example.context : example.other_documents[number - 1].text;
}

/// The bytes of its question and documents, as a measure of the work that it takes.
template <class Example>
std::size_t text_size(const Example& example) {
  std::size_t bytes = example.question.size();
  for (std::size_t i = 0; i < count_documents(example); ++i) bytes += document_of(example, i).size();
  return bytes;
}

/// Throws unless each range, in code points, lies in the text.
inline void require_within(std::string_view text, std::span<const TextRange> boundaries) {
  const std::size_t length = boundaries.empty() ? 0 : count_code_points(text);
  for (const auto [begin, end] : boundaries) {
    require(begin <= end && end <= length, "the boundaries [", begin, ", ", end,
            "] are not a piece of a text of ", length, " characters");
  }
}

}  // namespace legere

// ==== legere/core/quoting.hpp
// Text from a user, a file or a server as it appears in a message: short, on one line, and valid UTF-8.

#include <ostream>
#include <string>
#include <string_view>

namespace legere::detail {

inline std::string abridged(std::string_view text, std::size_t code_points = 100) {
  std::string line;
  for (; !text.empty() && code_points > 0; --code_points) {
    utf8proc_int32_t c = 0;
    const auto size =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &c);
    line += size < 0    ? "\uFFFD"
            : c == '\n' ? "\\n"
            : c == '\r' ? "\\r"
            : c < 0x20  ? " "
                        : text.substr(0, size);
    text.remove_prefix(size < 0 ? 1 : size);
  }
  return text.empty() ? line : line + "...";
}

/// A part of a message, spelled out only if that is written. It must not outlast the text.
struct Quoted {
  std::string_view text;

  friend std::ostream& operator<<(std::ostream& out, Quoted quoted) {
    return out << '"' << abridged(quoted.text) << '"';
  }
};

inline Quoted in_quotes(std::string_view text) { return {text}; }

/// Likewise, for a thing with an id: example "7".
struct Named {
  std::string_view kind;
  std::string_view id;

  friend std::ostream& operator<<(std::ostream& out, Named named) {
    return out << named.kind << ' ' << in_quotes(named.id);
  }
};

}  // namespace legere::detail

// ==== legere/data/strings.hpp
// Positions and words as Python counts them, since Python made the data sets and their scorers.

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace legere::detail {

/// The byte that lies `count` units into `text`, where the byte at `at` is worth `units(at)`.
/// npos if the text is shorter.
template <class Units>
std::size_t byte_after(std::string_view text, std::size_t count, const Units& units) {
  std::size_t at = 0;
  std::size_t passed = 0;
  for (; at < text.size() && (passed < count || !starts_code_point(text[at])); ++at) passed += units(at);
  return passed == count ? at : std::string_view::npos;
}

inline std::size_t byte_after_code_points(std::string_view text, std::size_t count) {
  return byte_after(text, count, [&](std::size_t at) { return starts_code_point(text[at]) ? 1U : 0U; });
}

/// Adds the words of `text`, as `str.split()` finds them, until `words` holds `limit`.
inline void append_words(std::vector<std::string>& words, std::string_view text,
                         std::size_t limit = std::string_view::npos) {
  bool in_word = false;
  for (std::size_t at = 0; at < text.size();) {
    const auto [c, size] = code_point_at(text, at);
    const bool separates = is_white_space(c) || (c >= 0x1C && c <= 0x1F);
    if (!separates) {
      if (!in_word && words.size() >= limit) return;
      if (!in_word) words.emplace_back();
      words.back() += text.substr(at, size);
    }
    in_word = !separates;
    at += size;
  }
}

/// Runs `work`, putting the example's id, if it has one, in front of any error.
template <class Work>
decltype(auto) naming_example(std::string_view id, const Work& work) {
  return id.empty() ? work() : reading_at(Named{"example", id}, work);
}

}  // namespace legere::detail

// ==== legere/data/input.hpp
// The bytes of a file or of standard input, unzipped, as they arrive. zlib's own gzread waits for a full
// buffer, and so would hold back a line that a pipe has already delivered.

#include <poll.h>
#include <unistd.h>
#include <zlib.h>

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace legere::detail {

/// What messages call `file`.
inline std::string input_name(const std::filesystem::path& file) {
  return file == "-" ? "standard input" : file.string();
}

class Input {
 public:
  explicit Input(const std::filesystem::path& file)
      : name_(input_name(file)),
        file_(file == "-" ? fdopen(dup(STDIN_FILENO), "rb") : std::fopen(file.c_str(), "rb")) {
    if (!file_) fail_with_errno(name_, "cannot open");
    zipped_ = fetch() && unread_.starts_with(gzip_mark.substr(0, unread_.size()));
    require(!zipped_ || inflateInit2(&stream_, 16 + MAX_WBITS) == Z_OK, name_, ": cannot start to unzip");
  }
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input() { inflateEnd(&stream_); }

  const std::string& name() const { return name_; }

  /// Adds at most a block, and waits only if nothing has arrived. False at the end.
  bool append_to(std::string& bytes) {
    if (unread_.empty() && !fetch()) {
      require(stream_.total_in == 0, name_, damaged);
      return false;
    }
    if (zipped_) {
      unzip_to(bytes);
    } else {
      bytes += std::exchange(unread_, {});
    }
    return true;
  }

  /// Whether `append_to` would wait for the writer of a pipe.
  bool is_waiting() const {
    pollfd request{fileno(file_.get()), POLLIN, 0};
    return unread_.empty() && poll(&request, 1, 0) == 0;
  }

 private:
  static constexpr std::size_t block_size = 1 << 16;
  static constexpr std::string_view gzip_mark = "\x1F\x8B";
  static constexpr std::string_view damaged = ": the gzip data is damaged or cut short";

  bool fetch() {
    while (!ended_) {
      const ssize_t size = read(fileno(file_.get()), block_.data(), block_.size());
      if (size < 0 && errno == EINTR) continue;
      if (size < 0) fail_with_errno(name_, "cannot read");
      unread_ = std::string_view(block_).substr(0, size);
      ended_ = size == 0;
      break;
    }
    return !ended_;
  }

  /// A file may hold several members, and zeros after them. `total_in` is 0 between members.
  void unzip_to(std::string& bytes) {
    while (stream_.total_in == 0 && unread_.starts_with('\0')) unread_.remove_prefix(1);
    if (unread_.empty()) return;
    bytes.resize(bytes.size() + block_size);
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(unread_.data()));
    stream_.avail_in = unread_.size();
    stream_.next_out = reinterpret_cast<Bytef*>(bytes.data() + bytes.size() - block_size);
    stream_.avail_out = block_size;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    require(status == Z_OK || status == Z_STREAM_END, name_, damaged);
    bytes.resize(bytes.size() - stream_.avail_out);
    unread_.remove_prefix(unread_.size() - stream_.avail_in);
    if (status == Z_STREAM_END) inflateReset(&stream_);
  }

  std::string name_;
  FileHandle file_;
  std::string block_ = std::string(block_size, '\0');
  std::string_view unread_;  ///< Of `block_`.
  bool ended_ = false;
  bool zipped_ = false;
  z_stream stream_{};
};

}  // namespace legere::detail

// ==== legere/data/text_file.hpp
// Reading a UTF-8 file, gzipped or not: whole, or if it holds JSON lines, piece by piece.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace legere {

inline constexpr std::size_t max_text_size = std::size_t{1} << 31;
/// As the size of a piece: the whole file.
inline constexpr std::size_t at_once = std::string::npos;

namespace detail {

inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
inline constexpr std::string_view leading_space = " \t\r\n\xEF\xBB\xBF";

inline bool opens_as_json(std::string_view text) {
  const std::size_t first = text.find_first_not_of(leading_space);
  return first != std::string_view::npos && (text[first] == '{' || text[first] == '[');
}

class TextReader {
 public:
  struct Piece {
    std::string text;
    std::size_t line = 1;  ///< Where it starts.
  };

  /// `limit` is on the bytes of one piece.
  explicit TextReader(const std::filesystem::path& file, std::size_t limit = max_text_size)
      : input_(file), limit_(limit) {}

  const std::string& name() const { return input_.name(); }
  bool at_end() const { return ended_; }

  /// Whole JSON values: `enough` bytes of them, or fewer if a pipe pauses. Any other text comes at once.
  Piece next(std::size_t enough = at_once) {
    std::size_t cut = 0;
    while (!ended_ && (cut == 0 || (cut < enough && !input_.is_waiting()))) {
      const std::size_t before = bytes_.size();
      ended_ = !input_.append_to(bytes_);
      require(bytes_.size() <= limit_, name(), ": larger than the limit of ", limit_ >> 20, " MiB");
      if (enough != at_once) cut = last_line_between_values(before).value_or(cut);
    }
    Piece piece{std::move(bytes_), line_};
    bytes_ = ended_ ? "" : piece.text.substr(cut);
    piece.text.resize(piece.text.size() - bytes_.size());
    if (piece.text.starts_with(byte_order_mark)) piece.text.erase(0, byte_order_mark.size());
    count_and_check_lines(piece.text);
    return piece;
  }

 private:
  /// A line that ends inside a string counts too, so that the parser refuses it without delay.
  std::optional<std::size_t> last_line_between_values(std::size_t from) {
    const std::string_view added = std::string_view(bytes_).substr(from);
    if (!is_json_ && added.find_first_not_of(leading_space) != std::string_view::npos)
      is_json_ = opens_as_json(added);
    std::optional<std::size_t> found;
    if (!is_json_.value_or(false)) return found;
    for (const char c : added) {
      nesting_.pass(c);
      ++from;
      if (c == '\n' && (nesting_.depth() == 0 || nesting_.in_string())) found = from;
    }
    return found;
  }

  void count_and_check_lines(std::string_view text) {
    try {
      for (std::size_t at = 0; at < text.size(); at += code_point_at(text, at).size)
        line_ += text[at] == '\n' ? 1 : 0;
    } catch (const Error&) {
      fail(name(), ":", line_, ": the text is not UTF-8; save the file as UTF-8");
    }
  }

  Input input_;
  std::size_t limit_;
  std::string bytes_;  ///< Read, and not yet handed out.
  std::size_t line_ = 1;
  std::optional<bool> is_json_;
  JsonNesting nesting_;
  bool ended_ = false;
};

}  // namespace detail

/// The text of `file` ("-" is standard input) without a byte-order mark. Line ends stay as they are.
/// Refuses bytes that are not UTF-8, and more than `limit` of them once unzipped.
inline std::string read_text(const std::filesystem::path& file, std::size_t limit = max_text_size) {
  return detail::TextReader(file, limit).next().text;
}

}  // namespace legere

// ==== legere/data/records.hpp
// Cutting a JSON or JSON-lines text into records that know their line, and reading their fields.
//
// Only brackets and quotes are followed here; the JSON library parses each piece. Cutting first keeps the
// file's order and any repeated keys, which a parsed object loses, and holds one record's tree at a time.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace legere::detail {

/// A piece of a file's text.
class JsonSlice {
 public:
  using Visit = std::function<void(const JsonSlice&)>;

  JsonSlice(std::string_view file, std::string_view text, std::size_t line = 1)
      : file_(file), text_(text), line_(line) {}

  std::string where() const { return std::string(file_) + ":" + std::to_string(line_); }

  Json parse() const {
    try {
      return Json::parse(text_);
    } catch (const Json::parse_error& error) {
      // "[kind] parse error at line 1, column 9: cause", whose position counts from this slice.
      std::string_view cause = error.what();
      cause = cause.substr(cause.find(": ") + 2);
      cause = cause.substr(0, cause.find("; last read"));
      std::size_t at = std::min(error.byte - 1, text_.size());
      while (at > 0 && at < text_.size() && !starts_code_point(text_[at])) --at;
      const std::size_t line = line_ + count_lines(text_.substr(0, at));
      fail(file_, ":", line, ": not JSON",
           at < text_.size() ? " at '" + abridged(text_.substr(at), 20) + "'" : "", ": ", cause,
           line == line_ ? "" : concat(" (in the value that starts on line ", line_, ")"));
    } catch (const Json::out_of_range&) {
      fail(where(), ": a number is too large");
    }
  }

  /// Visits the objects of a text of JSON lines, JSON arrays or JSON documents.
  void each_record(const std::function<void(const JsonSlice&, const Json&)>& visit) const {
    const Visit record = [&](const JsonSlice& slice) {
      const Json value = slice.parse();
      if (!value.is_object())
        fail(slice.where(), ": expected a JSON object but found ", abridged(slice.text_));
      visit(slice, value);
    };
    each_value([&](const JsonSlice& slice) {
      if (slice.text_.starts_with('[')) {
        slice.each_element(record);
      } else {
        record(slice);
      }
    });
  }

  void each_element(const Visit& visit) const { inside('[', ']').each_value(visit); }

  void each_member(const std::function<void(const std::string&, const JsonSlice&)>& visit) const {
    std::optional<std::string> key;
    inside('{', '}').each_value([&](const JsonSlice& slice) {
      if (key) {
        visit(*key, slice);
        key.reset();
      } else {
        key = slice.parse().get<std::string>();
      }
    });
  }

 private:
  static constexpr std::string_view separators = " \t\r\n,:";

  static std::size_t count_lines(std::string_view text) {
    return static_cast<std::size_t>(std::ranges::count(text, '\n'));
  }

  JsonSlice inside(char open, char close) const {
    require(text_.starts_with(open) && text_.ends_with(close), where(), ": expected ", open, "...", close,
            " but found ", abridged(text_));
    return {file_, text_.substr(1, text_.size() - 2), line_};
  }

  /// The length of the value that opens this slice.
  std::size_t value_size() const {
    JsonNesting nesting;
    for (std::size_t at = 0; at < text_.size(); ++at) {
      const bool inside = nesting.depth() > 0;
      if (!inside && !nesting.in_string() && separators.contains(text_[at])) return at;
      nesting.pass(text_[at]);
      if (nesting.depth() > max_json_depth) refuse_nesting(at);
      if (inside && nesting.depth() == 0) return at + 1;
    }
    if (nesting.depth() > 0) parse();  // Something is left open, and the parser can say what.
    return text_.size();
  }

  /// A stray quote or bracket also makes the depth run away, and is the likelier cause.
  [[noreturn]] void refuse_nesting(std::size_t at) const {
    const std::string_view head = text_.substr(0, at);
    try {
      [[maybe_unused]] const Json unfinished = Json::parse(head);
    } catch (const Json::parse_error& error) {
      if (error.byte <= head.size()) JsonSlice(file_, head, line_).parse();
    } catch (const Json::out_of_range&) {
      JsonSlice(file_, head, line_).parse();
    }
    fail(where(), ": nested more than ", max_json_depth, " levels deep");
  }

  void each_value(const Visit& visit) const {
    JsonSlice rest = *this;
    const auto skip = [&](std::size_t size) {
      rest.line_ += count_lines(rest.text_.substr(0, size));
      rest.text_.remove_prefix(size);
    };
    while (!rest.text_.empty()) {
      if (separators.contains(rest.text_.front())) {
        skip(1);
      } else if (rest.text_.starts_with(byte_order_mark)) {  // Left where files were joined.
        skip(byte_order_mark.size());
      } else {
        const std::size_t size = rest.value_size();
        visit({file_, rest.text_.substr(0, size), rest.line_});
        skip(size);
      }
    }
  }

  std::string_view file_;
  std::string_view text_;
  std::size_t line_;
};

/// The first of `keys` that `record` has and that is not null.
inline const Json* find_field(const Json& record, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const auto found = record.find(key);
    if (found != record.end() && !found->is_null()) return &*found;
  }
  return nullptr;
}

inline const Json& required_field(const Json& record, std::initializer_list<const char*> keys) {
  const Json* value = find_field(record, keys);
  if (value == nullptr) fail("no \"", *keys.begin(), "\" field");
  return *value;
}

inline const Json& list_field(const Json& record, const char* key) {
  const Json& value = required_field(record, {key});
  require(value.is_array(), "\"", key, "\" should be a list, not ", value.type_name());
  return value;
}

/// A string, or a number or truth value as JSON writes it: exporters turn "16" and "true" into those.
inline std::string as_text(const Json& value, std::string_view what) {
  if (value.is_string()) return value.get<std::string>();
  require(value.is_number() || value.is_boolean(), "\"", what, "\" should be text, not ", value.type_name());
  return value.dump();
}

inline std::string text_field(const Json& record, std::initializer_list<const char*> keys) {
  return as_text(required_field(record, keys), *keys.begin());
}

/// The number that a value is, or spells as text; anything else gives no number.
inline Json to_number(const Json& value) {
  const auto* text = value.get_ptr<const std::string*>();
  if (text != nullptr && text->size() <= 64) return Json::parse(*text, nullptr, false);
  return value.is_number() ? value : Json();
}

/// A whole number from 0, written as 2, 2.0 or "2".
inline std::optional<std::size_t> to_index(const Json& value) {
  const Json parsed = to_number(value);
  if (parsed.is_number_unsigned()) return parsed.get<std::size_t>();
  if (!parsed.is_number_float()) return std::nullopt;
  const auto real = parsed.get<double>();
  if (real < 0 || real > 0x1p53 || real != std::floor(real)) return std::nullopt;
  return static_cast<std::size_t>(real);
}

inline std::size_t as_index(const Json& value, std::string_view what) {
  const std::optional<std::size_t> index = to_index(value);
  if (!index) fail("\"", what, "\" should be a whole number from 0, not ", abridged(value.dump()));
  return *index;
}

/// 7, 7.0 and "7" are one id.
inline std::string as_id(const Json& value) {
  const std::optional<std::size_t> index = value.is_number() ? to_index(value) : std::nullopt;
  return index ? std::to_string(*index) : as_text(value, "id");
}

/// The record's own id (MRQA's is "qid"), or else its position.
inline std::string id_of(const Json& record, std::size_t position) {
  const Json* id = find_field(record, {"qid", "id"});
  return id != nullptr ? as_id(*id) : std::to_string(position);
}

}  // namespace legere::detail

// ==== legere/data/table.hpp
// Reading CSV (RFC 4180) and TSV with a header row, as records like those of a JSON-lines file.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace legere::detail {

constexpr bool is_line_end(char c) { return c == '\n' || c == '\r'; }

inline bool is_blank(std::string_view text) { return trim(text).empty(); }

inline std::string_view bare_name(std::string_view cell) {
  return trim(cell.substr(cell.starts_with(byte_order_mark) ? byte_order_mark.size() : 0));
}

/// The rows of a text, one at a time. The separator is the first comma, semicolon or tab of the header.
class TableRows {
 public:
  TableRows(std::string_view file, std::string_view text) : file_(file), rest_(text) {
    // Excel's line "sep=;".
    if (text.starts_with("sep=") && text.size() > 5 && is_line_end(text[5])) {
      candidates_ = separators_ = text[4];
      skip(5);
    }
  }

  /// The file and line where the last row began.
  std::string where() const { return concat(file_, ":", row_line_); }

  /// For a row that turns out to lie above the header, whose marks say nothing about the table's.
  void forget_separator() { separators_ = candidates_; }

  /// For a table that was written with a space after each separator.
  void skip_initial_spaces() { spaced_ = true; }

  /// The next row that is not blank; no cells at the end of the text.
  std::vector<std::string> next() {
    while (!rest_.empty()) {
      row_line_ = line_;
      std::vector<std::string> cells{cell()};
      while (!rest_.empty() && !is_line_end(rest_.front())) {
        separators_ = rest_.front();
        skip(spaced_ && rest_.substr(1, 1) == " " ? 2 : 1);
        cells.push_back(cell());
      }
      if (!rest_.empty()) skip(rest_.starts_with("\r\n") ? 2 : 1);
      if (!std::ranges::all_of(cells, is_blank)) return cells;
    }
    return {};
  }

 private:
  bool ends_cell(char c) const { return is_line_end(c) || std::ranges::contains(separators_, c); }

  void skip(std::size_t size) {
    for (std::size_t at = 0; at < size; ++at) {
      if (is_line_end(rest_[at]) && rest_.substr(at, 2) != "\r\n") ++line_;
    }
    rest_.remove_prefix(size);
  }

  std::size_t after_spaces(std::size_t at) const {
    return std::min(rest_.find_first_not_of(' ', at), rest_.size());
  }

  std::string cell() {
    const std::size_t open = after_spaces(0);
    if (rest_.substr(open, 1) == "\"") {
      std::string text;
      std::size_t from = open + 1;
      std::size_t quote = rest_.find('"', from);
      for (; quote != std::string_view::npos && rest_.substr(quote, 2) == "\"\"";
           quote = rest_.find('"', from)) {
        text += rest_.substr(from, quote + 1 - from);
        from = quote + 2;
      }
      const bool closed = quote != std::string_view::npos;
      if (const std::size_t end = closed ? after_spaces(quote + 1) : 0;
          closed && (end == rest_.size() || ends_cell(rest_[end]))) {
        text += rest_.substr(from, quote - from);
        skip(end);
        return text;
      }
      // Plain TSV has no quoting, so there a cell may simply open with a quotation.
      require(separators_ == "\t", file_, ":", line_, ": the quoted cell that starts here ",
              closed ? R"(holds a quote that is not doubled (write "" for "))" : "is never closed");
    }
    std::string text(rest_.begin(), std::ranges::find_if(rest_, [&](char c) { return ends_cell(c); }));
    rest_.remove_prefix(text.size());
    return text;
  }

  std::string_view file_;
  std::string_view rest_;
  std::string candidates_ = ",;\t";
  std::string separators_ = candidates_;
  bool spaced_ = false;
  std::size_t line_ = 1;
  std::size_t row_line_ = 1;
};

/// The first row with a cell that marks it, below any title. Nothing if that is not among the first twenty,
/// or if the text is no table.
inline std::vector<std::string> find_header(TableRows& rows,
                                            const std::function<bool(std::string_view)>& marks) {
  try {
    for (int row = 0; row < 20; ++row, rows.forget_separator()) {
      if (std::vector<std::string> cells = rows.next(); std::ranges::any_of(cells, marks)) return cells;
    }
    return {};
  } catch (const Error&) {
    return {};
  }
}

/// Visits each row below the header with its "file:line", as an object of strings under the columns' names.
/// Blank rows, columns without a name and repeats of the header are passed over. False if there is no
/// header.
inline bool each_table_record(std::string_view file, std::string_view text,
                              const std::function<void(const std::string&, const Json&)>& visit,
                              const std::function<bool(std::string_view)>& marks_header = {}) {
  TableRows rows(file, text);
  std::vector<std::string> names = marks_header ? find_header(rows, marks_header) : rows.next();
  if (names.empty()) return false;
  if (names.size() > 1 && std::all_of(names.begin() + 1, names.end(),
                                      [](const std::string& name) { return name.starts_with(' '); }))
    rows.skip_initial_spaces();
  std::set<std::string> seen;
  for (std::string& name : names) {
    name = std::string(bare_name(name));
    require(name.empty() || seen.insert(name).second, rows.where(), ": two columns are named ",
            in_quotes(name));
  }
  const std::string header = abridged(comma_separated(names));
  for (std::vector<std::string> cells = rows.next(); !cells.empty(); cells = rows.next()) {
    while (cells.size() > names.size() && is_blank(cells.back())) cells.pop_back();
    require(cells.size() == names.size(), rows.where(), ": ", cells.size(), " cells, but the header (",
            header, ") has ", names.size(),
            "; the first row must name the columns, and a cell with a separator or line break needs quotes");
    if (std::ranges::equal(cells, names, {}, bare_name)) continue;  // Left where files were joined.
    Json record = Json::object();
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (!names[i].empty()) record[names[i]] = std::move(cells[i]);
    }
    visit(rows.where(), record);
  }
  return true;
}

}  // namespace legere::detail

// ==== legere/augment/news.hpp
// Reading titled articles from text files, folders of them, tables and JSON.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <unordered_map>
#include <utility>
#include <vector>

namespace legere {

struct Article {
  std::string id{};
  std::string title{};
  SharedText text{};

  friend bool operator==(const Article&, const Article&) = default;
};

/// The articles, and an account of all that was left out.
struct News {
  std::vector<Article> articles{};
  std::size_t duplicates = 0;             ///< With the title and the text of an earlier article.
  std::size_t incomplete = 0;             ///< Without a title, or without a text.
  std::size_t other_files = 0;            ///< In a folder: hidden, or not named as text.
  std::vector<std::string> unreadable{};  ///< For each text file of a folder that could not be read, why.
};

/// The fields or columns to read, in any case. An empty name stands for the usual ones.
struct NewsFields {
  std::string title{};
  std::string text{};
};

namespace augmenting {

/// In small letters, and without a final ".gz".
inline std::string extension_of(const std::filesystem::path& file) {
  const auto small = [](std::string text) {  // A file's name need not be UTF-8.
    for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    return text;
  };
  const std::string last = small(file.extension().string());
  return last == ".gz" ? small(file.stem().extension().string()) : last;
}

struct NewsFolder {
  std::vector<std::filesystem::path> texts{};  ///< Sorted, so that results do not depend on the file system.
  std::size_t others = 0;
};

inline NewsFolder list_news_folder(const std::filesystem::path& folder) {
  NewsFolder found;
  std::filesystem::path last = folder;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    last = entry->path();
    const std::string extension = extension_of(last);
    std::error_code broken_link;  // Reading it will say so.
    const std::filesystem::file_status status = entry->status(broken_link);
    const bool hidden = last.filename().string().starts_with('.');
    if (hidden) entry.disable_recursion_pending();
    if (!hidden && is_directory(status) && !entry->is_symlink()) continue;
    if (!hidden && !is_directory(status) && !is_other(status) && (extension == ".txt" || extension.empty())) {
      found.texts.push_back(last);
    } else {
      ++found.others;
    }
  }
  require(!error, last.string(), ": cannot list: ", error.message());
  std::ranges::sort(found.texts);
  return found;
}

inline std::string_view first_line(std::string_view text) {
  return text.substr(0, text.find_first_of("\r\n"));
}

class NewsCollector {
 public:
  explicit NewsCollector(const NewsFields& fields) {
    if (!fields.title.empty()) title_names_ = {lower_case(fields.title)};
    if (!fields.text.empty()) text_names_ = {lower_case(fields.text)};
  }

  void add_source(const std::filesystem::path& source) {
    const std::size_t before = news_.articles.size() + news_.duplicates;
    const std::size_t unreadable = news_.unreadable.size();
    const std::string extension = extension_of(source);
    std::error_code absent;
    const bool is_folder = is_directory(source, absent);
    if (is_folder) {
      add_folder(source);
    } else if (extension == ".txt") {
      add_text_file(source, source.filename());
    } else {
      require(extension != ".tar" && extension != ".tgz" && extension != ".zip", source.string(),
              ": is an archive; unpack it and give the folder");
      add_records(source);
    }
    if (news_.articles.size() + news_.duplicates > before) return;
    if (news_.unreadable.size() > unreadable) fail(news_.unreadable[unreadable]);
    fail(detail::input_name(source), ": holds no article with both a title and a text",
         is_folder ? " (in a folder, an article is a .txt file with its title on the first line)" : "");
  }

  News finish() && { return std::move(news_); }

 private:
  void add(const std::string& id, std::string_view title, std::string_view text) {
    std::vector<std::string> words;
    detail::append_words(words, title);
    Article article{id, "", with_plain_line_ends(trim(text))};
    for (const std::string& word : words) article.title += (article.title.empty() ? "" : " ") + word;
    if (article.title.empty() || article.text.empty()) {
      ++news_.incomplete;
    } else if (!seen_.emplace(article.title, article.text.view()).second) {
      ++news_.duplicates;
    } else {
      while (!ids_.try_emplace(article.id, 1).second) article.id = concat(id, "#", ++ids_[id]);
      news_.articles.push_back(std::move(article));
    }
  }

  void add_text_file(const std::filesystem::path& file, const std::filesystem::path& id) {
    const std::string whole = read_text(file);
    require(!whole.contains('\0'), file.string(), ": holds zero bytes; save the file as UTF-8 text");
    const std::string_view text = trim(whole);
    const std::string_view title = first_line(text);
    add(id.generic_string(), title, text.substr(title.size()));
  }

  void add_folder(const std::filesystem::path& folder) {
    const NewsFolder found = list_news_folder(folder);
    news_.other_files += found.others;
    for (const std::filesystem::path& file : found.texts) {
      try {
        add_text_file(file, file.lexically_relative(folder));
      } catch (const Error& error) {
        news_.unreadable.emplace_back(error.what());
      }
    }
  }

  /// The first of `names` that holds any text; nothing if `record` has none of them. A list holds lines.
  static std::optional<std::string> field(const Json& record, const std::vector<std::string>& names) {
    std::optional<std::string> text;
    for (const std::string& name : names) {
      for (const auto& [key, value] : record.items()) {
        if (lower_case(trim(key)) != name) continue;
        text = value.is_structured() || value.is_null() ? "" : detail::as_text(value, key);
        if (value.is_structured()) {
          for (const Json& line : detail::list_field(record, key.c_str()))
            *text += detail::as_text(line, key) + '\n';
        }
        if (name == "highlights")
          text = std::string(first_line(trim(*text)));  // The nearest thing to a title.
        if (!detail::is_blank(*text)) return text;
      }
    }
    return text;
  }

  void add_records(const std::filesystem::path& file) {
    const std::string name = detail::input_name(file);
    const std::string whole = read_text(file);
    std::size_t position = 0;
    bool has_title = false;
    bool has_text = false;
    std::vector<std::string> first_keys;
    const auto add_record = [&](const std::string& where, const Json& record) {
      detail::reading_at(where, [&] {
        const std::optional<std::string> title = field(record, title_names_);
        const std::optional<std::string> text = field(record, text_names_);
        const std::string id(trim(field(record, {"id"}).value_or("")));
        has_title |= title.has_value();
        has_text |= text.has_value();
        add(id.empty() ? std::to_string(position) : id, title.value_or(""), text.value_or(""));
      });
      if (position++ > 0) return;
      for (const auto& item : record.items()) first_keys.push_back(item.key());
    };
    const bool is_json = extension_of(file).starts_with(".json") || detail::opens_as_json(whole);
    if (is_json) {
      detail::JsonSlice(name, whole).each_record([&](const detail::JsonSlice& slice, const Json& record) {
        add_record(slice.where(), record);
      });
    } else {
      detail::each_table_record(name, whole, add_record);
    }
    if (position == 0 || (has_title && has_text)) return;
    const char* missing = has_title ? "text" : "title";
    fail(name, ": no field or column for the ", missing, " (",
         comma_separated(has_title ? text_names_ : title_names_), ") among ",
         detail::in_quotes(comma_separated(first_keys)), "; name it (--", missing, "-field in the program)",
         is_json ? "" : ", and keep the header on the first row");
  }

  std::vector<std::string> title_names_{"title", "headline", "highlights", "summary", "abstract"};
  std::vector<std::string> text_names_{"text", "article", "body", "content", "document"};
  std::set<std::pair<std::string, std::string_view>> seen_;
  std::unordered_map<std::string, std::size_t> ids_;  ///< How often each has been asked for.
  News news_;
};

}  // namespace augmenting

/// Each source is a folder of text files, one ".txt" file, or a table or JSON ("-" is standard input).
inline News read_news(const std::vector<std::filesystem::path>& sources, const NewsFields& fields = {}) {
  augmenting::NewsCollector collector(fields);
  for (const std::filesystem::path& source : sources) collector.add_source(source);
  return std::move(collector).finish();
}

}  // namespace legere

// ==== legere/augment/conllu.hpp
// The parts of speech of Universal Dependencies, and reading them from its CoNLL-U files.

#include <algorithm>
#include <array>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace legere {

/// The content words come first, up to `adv`.
enum class PartOfSpeech {
  noun,
  propn,
  verb,
  adj,
  adv,
  adp,
  aux,
  cconj,
  det,
  intj,
  num,
  part,
  pron,
  punct,
  sconj,
  sym,
  x
};

/// In the order of `PartOfSpeech`.
inline constexpr auto part_of_speech_names =
    std::to_array<std::string_view>({"NOUN", "PROPN", "VERB", "ADJ", "ADV", "ADP", "AUX", "CCONJ", "DET",
                                     "INTJ", "NUM", "PART", "PRON", "PUNCT", "SCONJ", "SYM", "X"});

struct TaggedSentence {
  std::vector<std::string> words{};
  std::vector<PartOfSpeech> tags{};
};

/// The FORM and UPOS columns. Ranges (1-2) and empty nodes (8.1) are not words, and are passed over.
inline std::vector<TaggedSentence> read_conllu(const std::filesystem::path& file) {
  const std::string name = detail::input_name(file);
  const std::string text = augmenting::with_plain_line_ends(read_text(file));
  const auto take = [](std::string_view& rest, char separator) {
    const std::string_view piece = rest.substr(0, rest.find(separator));
    rest.remove_prefix(std::min(piece.size() + 1, rest.size()));
    return trim(piece);
  };
  std::vector<TaggedSentence> sentences;
  std::size_t number = 0;
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view line = take(rest, '\n');
    ++number;
    if (line.starts_with(detail::byte_order_mark)) line.remove_prefix(detail::byte_order_mark.size());
    if (line.empty() || line.starts_with('#')) continue;
    require(std::ranges::count(line, '\t') == 9, name, ":", number,
            ": not CoNLL-U, which has ten columns with tabs between them");
    const std::string_view id = take(line, '\t');
    const std::string_view word = take(line, '\t');
    take(line, '\t');
    const std::string_view tag = take(line, '\t');
    if (id.find_first_of("-.") != std::string_view::npos) continue;
    const auto* found = std::ranges::find(part_of_speech_names, tag);
    if (found == part_of_speech_names.end()) {
      fail(name, ":", number, ": column 4 holds ", detail::in_quotes(tag), ", which is not one of ",
           comma_separated(part_of_speech_names));
    }
    require(!word.empty(), name, ":", number, ": column 2 holds no word");
    if (id == "1" || sentences.empty()) sentences.emplace_back();
    sentences.back().words.emplace_back(word);
    sentences.back().tags.push_back(static_cast<PartOfSpeech>(found - part_of_speech_names.begin()));
  }
  require(!sentences.empty(), name, ": holds no tagged words");
  return sentences;
}

}  // namespace legere

// ==== legere/augment/english.hpp
// Parts of speech for English without training: a list of function words, then capitals, endings and the
// word before.

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace legere::augmenting {

inline const std::unordered_map<std::string_view, PartOfSpeech>& english_words() {
  using enum PartOfSpeech;
  static const auto table = [] {
    std::unordered_map<std::string_view, PartOfSpeech> words;
    const auto add = [&](PartOfSpeech tag, std::string_view list) {
      for (const std::string_view word : split_words(list)) words.emplace(word, tag);
    };
    add(det, "a all an another any both each either every neither no some the these this those");
    add(pron,
        "anyone anything everyone everything he her hers herself him himself his i it its itself me mine my "
        "myself "
        "nobody nothing our ours she someone something that their theirs them themselves there they us we "
        "what "
        "which who whom whose you your yours yourself");
    add(adp,
        "about above across after against along amid among around as at before behind below between beyond "
        "by "
        "despite down during for from in inside into like near of off on onto out outside over per since "
        "than through toward towards under until up upon via with within without");
    add(aux,
        "am are be been being can could did do does had has have is may might must shall should was were "
        "will would");
    add(cconj, "and but nor or &");
    add(sconj, "although because if though unless whereas whether while");
    add(part, "not to 's \u2019s");
    add(num, "one two three four five six seven eight nine ten hundred thousand million billion");
    add(intj, "hello hi oh please yes");
    add(adv,
        "again ago ahead almost already also always away back even ever far here how however just never now "
        "often "
        "only so soon still then together too very well when where why yet");
    add(adj,
        "bad best better big early few first free full good great high large last little long low major many "
        "more "
        "most much new next old other own real same second small strong such third top worst young");
    add(verb,
        "became become began bring brought came come find found gave get gets give gives go goes gone got "
        "held keep "
        "knew know known left let lost made make makes met paid put ran said saw say says see seen sees sent "
        "sold "
        "take taken takes tell tells think thought told took want wants went won wrote");
    return words;
  }();
  return table;
}

/// `before` is the word before in small letters, with its tag.
inline PartOfSpeech english_tag(std::string_view word, std::string_view before, PartOfSpeech tag_before) {
  using enum PartOfSpeech;
  const std::string lower = lower_case(word);
  const Capitals capitals = capitals_of(word);
  const auto listed = english_words().find(lower);
  if (listed != english_words().end() && word != "US") return listed->second;
  if (word.empty() || !is_in_word(code_point_at(word, 0).value)) return punct;
  if (tokenizing::is_number(code_point_at(word, 0).value)) return num;
  if (capitals != Capitals::none) return propn;

  const auto ends = [&](std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(
        endings, [&](std::string_view e) { return lower.size() > e.size() + 2 && lower.ends_with(e); });
  };
  const auto follows = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::contains(words, before);
  };
  if (ends({"ly"})) return adv;
  if (ends({"tion", "sion", "ment", "ness", "ity", "ship", "ism"})) return noun;
  if (ends({"able", "ible", "al", "ful", "ic", "ive", "less", "ous"})) return adj;
  if (ends({"ed"})) return tag_before == det ? adj : verb;
  if (ends({"ing"})) return tag_before == det || tag_before == adj ? noun : verb;
  if (follows({"to", "can", "could", "may", "might", "must", "should", "will", "would", "not", "i", "you",
               "he", "she", "it", "we", "they", "who"}))
    return verb;
  return tag_before == propn && ends({"s"}) ? verb : noun;  // Headlines: "Labour chooses Manchester".
}

inline std::vector<PartOfSpeech> english_tags(std::span<const std::string> words) {
  std::vector<PartOfSpeech> tags;
  std::string before;
  for (const std::string& word : words) {
    tags.push_back(english_tag(word, before, tags.empty() ? PartOfSpeech::punct : tags.back()));
    before = lower_case(word);
  }
  return tags;
}

}  // namespace legere::augmenting

// ==== legere/augment/tagger.hpp
// A part-of-speech tagger: an averaged perceptron that tags from left to right.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace legere {

class Tagger {
 public:
  /// Tags by fixed rules for English.
  Tagger() = default;

  /// Learns from `sentences`. The same sentences always give the same tagger.
  explicit Tagger(std::span<const TaggedSentence> sentences) : trained_(true) {
    require(!sentences.empty(), "a tagger needs at least one sentence to learn from");
    // The mean of the weights over all T steps is w - sum(t * update at step t) / T.
    Weights timed;
    double step = 0;
    for (std::uint64_t epoch = 0; epoch < epochs; ++epoch) {
      for (const std::size_t index : permutation(sentences.size(), RandomKey{}[epoch])) {
        const TaggedSentence& sentence = sentences[index];
        require(sentence.words.size() == sentence.tags.size(), "sentence ", index, " has ",
                sentence.words.size(), " words but ", sentence.tags.size(), " tags");
        decode(sentence.words, [&](std::size_t at, const Features& features, std::size_t guess) {
          ++step;
          const auto gold = static_cast<std::size_t>(sentence.tags[at]);
          if (guess == gold) return;
          for (const std::uint64_t feature : features) {
            weights_[feature][gold] += 1;
            weights_[feature][guess] -= 1;
            timed[feature][gold] += step;
            timed[feature][guess] -= step;
          }
        });
      }
    }
    for (auto& [feature, scores] : weights_) {
      for (std::size_t tag = 0; tag < scores.size(); ++tag) scores[tag] -= timed[feature][tag] / step;
    }
  }

  std::vector<PartOfSpeech> tag(std::span<const std::string> words) const {
    if (!trained_) return augmenting::english_tags(words);
    return decode(words, [](std::size_t, const Features&, std::size_t) {});
  }

 private:
  using Scores = std::array<double, part_of_speech_names.size()>;
  using Weights = std::unordered_map<std::uint64_t, Scores>;
  using Features = std::vector<std::uint64_t>;
  static constexpr std::uint64_t epochs = 8;

  /// What the features need of a word. The default stands for the places beyond a sentence's ends.
  struct Form {
    std::uint64_t word = 0;
    std::array<std::uint64_t, 4> endings{};   ///< The last 1 to 4 bytes.
    std::array<std::uint64_t, 2> openings{};  ///< The first 1 and 3.
    std::uint64_t capitals = 0;
    std::uint64_t by_rule =
        0;  ///< Makes up for a small treebank in English; elsewhere it earns little weight.
  };

  static std::uint64_t hash(std::string_view text) {
    RandomKey key;
    for (const char byte : text) key = key[static_cast<unsigned char>(byte)];
    return key.bits;
  }

  static Form form_of(std::string_view word, PartOfSpeech by_rule) {
    const std::string lower = augmenting::lower_case(word);
    const auto last = [&](std::size_t size) {
      return hash(lower.substr(lower.size() - std::min(size, lower.size())));
    };
    return {hash(lower),
            {last(1), last(2), last(3), last(4)},
            {hash(lower.substr(0, 1)), hash(lower.substr(0, 3))},
            1 + static_cast<std::uint64_t>(augmenting::capitals_of(word)),
            1 + static_cast<std::uint64_t>(by_rule)};
  }

  /// `f` is the word's place in a padded list, and `tag1` and `tag2` are the guesses one and two words back.
  static Features features_of(const Form* f, std::uint64_t tag1, std::uint64_t tag2) {
    const auto both = [](std::uint64_t a, std::uint64_t b) { return RandomKey{a}[b].bits; };
    Features features{0,
                      f->word,
                      f->endings[0],
                      f->endings[1],
                      f->endings[2],
                      f->endings[3],
                      f->openings[0],
                      f->openings[1],
                      f->by_rule,
                      both(f->capitals, f[-1].capitals),
                      both(f->capitals, f[1].capitals),
                      tag1,
                      both(tag1, tag2),
                      both(tag1, f->word),
                      both(tag1, f->endings[1]),
                      f[-1].word,
                      f[-1].endings[2],
                      f[-2].word,
                      f[1].word,
                      f[1].endings[2],
                      f[1].by_rule,
                      both(f->word, f[1].by_rule),
                      f[2].word};
    for (std::size_t kind = 0; kind < features.size(); ++kind) features[kind] = both(kind, features[kind]);
    return features;
  }

  /// Calls `after_guess(position, features, guess)` before it moves on, which is where training corrects.
  template <class AfterGuess>
  std::vector<PartOfSpeech> decode(std::span<const std::string> words, const AfterGuess& after_guess) const {
    constexpr std::size_t padding = 2;
    std::vector<PartOfSpeech> tags = augmenting::english_tags(words);
    std::vector<Form> forms(words.size() + 2 * padding);
    for (std::size_t at = 0; at < words.size(); ++at) forms[at + padding] = form_of(words[at], tags[at]);
    std::uint64_t tag1 = part_of_speech_names.size();
    std::uint64_t tag2 = tag1;
    for (std::size_t at = 0; at < words.size(); ++at) {
      const Features features = features_of(&forms[at + padding], tag1, tag2);
      Scores scores{};
      for (const std::uint64_t feature : features) {
        const auto found = weights_.find(feature);
        if (found == weights_.end()) continue;
        for (std::size_t tag = 0; tag < scores.size(); ++tag) scores[tag] += found->second[tag];
      }
      const auto guess = static_cast<std::size_t>(std::ranges::max_element(scores) - scores.begin());
      after_guess(at, features, guess);
      tags[at] = static_cast<PartOfSpeech>(guess);
      tag2 = tag1;
      tag1 = guess;
    }
    return tags;
  }

  Weights weights_;
  bool trained_ = false;
};

}  // namespace legere

// ==== legere/augment/word_counts.hpp
// What a collection of articles says about its words: their TF-IDF, and whether their capitals are their own.
//
//   tf-idf(word, article) = count in its title and text * ln(articles / articles that hold the word)

#include <cmath>
#include <cstddef>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace legere::augmenting {

class WordCounts {
 public:
  /// Counts an article. Returns how often it holds each of `split_words(title)`, in any case.
  std::vector<std::size_t> add(std::string_view title, std::string_view text) {
    ++articles_;
    bool opens_sentence = true;
    for (const std::string_view word : split_words(text)) {
      const std::string lower = lower_case(word);
      Entry& entry = count(lower);
      if (word == lower) {
        ++entry.small;
      } else if (!opens_sentence) {
        ++entry.capitalised;
      }
      opens_sentence = word == "." || word == "!" || word == "?" || word == "\"" || word == "\u201C";
    }
    std::vector<const Entry*> entries;
    for (const std::string_view word : split_words(title)) entries.push_back(&count(lower_case(word)));
    std::vector<std::size_t> counts;
    counts.reserve(entries.size());
    for (const Entry* entry : entries) counts.push_back(entry->in_last_article);
    return counts;
  }

  double idf(std::string_view word) const {
    return std::log(static_cast<double>(articles_) /
                    static_cast<double>(entries_.at(lower_case(word)).articles));
  }

  /// `word` without capitals that it owes to its place, at the start of a sentence or in a headline.
  std::string usual_form(std::string_view word) const {
    const Capitals capitals = capitals_of(word);
    const std::string lower = lower_case(word);
    const Entry& entry = entries_.at(lower);
    const bool borrowed =
        (capitals == Capitals::first || capitals == Capitals::all) && entry.small > entry.capitalised;
    return borrowed ? lower : std::string(word);
  }

 private:
  struct Entry {
    std::size_t articles = 0;
    std::size_t last_article = 0;
    std::size_t in_last_article = 0;
    std::size_t small = 0;
    std::size_t capitalised = 0;
  };

  Entry& count(const std::string& lower) {
    Entry& entry = entries_[lower];
    if (entry.last_article != articles_) {
      ++entry.articles;
      entry.last_article = articles_;
      entry.in_last_article = 0;
    }
    ++entry.in_last_article;
    return entry;
  }

  std::unordered_map<std::string, Entry> entries_;
  std::size_t articles_ = 0;
};

}  // namespace legere::augmenting

// ==== legere/core/progress.hpp
// How long jobs report to the caller. The library itself never prints.

#include <cstdint>
#include <functional>
#include <string>

namespace legere {

struct Progress {
  enum class Unit : std::uint8_t { items, bytes };

  std::string stage{};  ///< What is being counted, such as "training" or the name of a download.
  std::uint64_t done = 0;
  std::uint64_t total = 0;  ///< 0 when unknown.
  Unit unit = Unit::items;
  std::string detail{};  ///< A short remark, such as the current loss.
};

/// Called on the caller's thread. An exception thrown from it cancels the job.
using ProgressCallback = std::function<void(const Progress&)>;

}  // namespace legere

// ==== legere/augment/augment.hpp
// Cloze questions from news (Wang et al. 2021, section 3.4). The title is the question, its best word by
// TF-IDF is the answer, and words of the same part of speech from other articles are the distractors.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

namespace legere {

struct AugmentOptions {
  std::size_t options = 5;  ///< In a question, the answer included.
  std::uint64_t seed = 0;
  ProgressCallback on_progress{};
};

/// Every article is in one of the three.
struct Augmented {
  std::vector<ClozeExample> examples{};
  std::size_t without_answer = 0;       ///< The title has no word to blank out.
  std::size_t without_distractors = 0;  ///< The other articles have too few words like the answer.
};

namespace augmenting {

/// A word that can be an option.
struct ContentWord {
  std::string_view written{};
  std::string usual{};  ///< See `WordCounts::usual_form`.
  PartOfSpeech tag{};
  std::size_t position = 0;  ///< Among all the words of its text.
};

/// The nouns, names, verbs, adjectives and adverbs among `words`.
inline std::vector<ContentWord> content_words(const std::vector<std::string_view>& words,
                                              const WordCounts& counts, const Tagger& tagger) {
  std::vector<std::string> usual;
  usual.reserve(words.size());
  for (const std::string_view word : words) usual.push_back(counts.usual_form(word));
  const std::vector<PartOfSpeech> tags = tagger.tag(usual);
  std::vector<ContentWord> found;
  for (std::size_t at = 0; at < words.size(); ++at) {
    if (tags[at] <= PartOfSpeech::adv && is_plain_word(words[at]))
      found.push_back({words[at], usual[at], tags[at], at});
  }
  return found;
}

/// `frequencies` has one count for each word of the title. Of equal scores the first wins.
inline std::optional<ContentWord> best_word(std::string_view title,
                                            const std::vector<std::size_t>& frequencies,
                                            const WordCounts& counts, const Tagger& tagger) {
  const std::vector<std::string_view> words = split_words(title);
  if (words.size() < 2 || title.contains(placeholder)) return std::nullopt;
  std::unordered_map<std::string, std::size_t> in_title;
  for (const std::string_view word : words) ++in_title[lower_case(word)];
  std::optional<ContentWord> best;
  double best_score = -1;
  for (ContentWord& word : content_words(words, counts, tagger)) {
    const double score = static_cast<double>(frequencies[word.position]) * counts.idf(word.written);
    // A word that stands twice in the title would show its own answer.
    if (score <= best_score || in_title[lower_case(word.written)] > 1) continue;
    best_score = score;
    best = std::move(word);
  }
  return best;
}

/// Words to draw distractors from, grouped by part of speech and capitals.
class WordPool {
 public:
  void add(const ContentWord& word, std::size_t article) {
    Group& group = groups_[kind_of(word)];
    const auto [source, is_new] = group.only_source.try_emplace(word.usual, article);
    if (is_new) group.words.push_back(word.usual);
    if (source->second != article) source->second = several;
  }

  /// Fills `options` towards `count` with words like `answer` from other articles than `article`.
  /// `taken` holds, in small letters, the words that must not be drawn, and grows with `options`.
  void draw(const ContentWord& answer, std::size_t article, RandomKey key, std::size_t count,
            std::unordered_set<std::string>& taken, std::vector<std::string>& options) const {
    const auto found = groups_.find(kind_of(answer));
    if (found == groups_.end()) return;
    const Group& group = found->second;
    // A Fisher-Yates shuffle that stores only the places it has changed, so a draw costs no pass over the
    // group.
    std::unordered_map<std::size_t, std::size_t> moved;
    const auto at = [&](std::size_t place) -> std::size_t& {
      return moved.try_emplace(place, place).first->second;
    };
    for (std::size_t left = group.words.size(); left > 0 && options.size() < count; --left) {
      std::swap(at(key[left].bits % left), at(left - 1));
      std::string word = group.words[at(left - 1)];
      if (group.only_source.at(word) == article) continue;
      if (answer.written != answer.usual) {
        word = with_capitals(word, capitals_of(answer.written) == Capitals::all ? word.size() : 1);
      }
      if (taken.insert(lower_case(word)).second) options.push_back(std::move(word));
    }
  }

 private:
  using Kind = std::pair<PartOfSpeech, Capitals>;
  static constexpr std::size_t several = SIZE_MAX;

  struct Group {
    std::vector<std::string> words;
    std::unordered_map<std::string, std::size_t> only_source;
  };

  static Kind kind_of(const ContentWord& word) { return {word.tag, capitals_of(word.usual)}; }

  std::map<Kind, Group> groups_;
};

/// For when the answers are too few, as in a small collection. Its size is bounded, and so is its cost.
inline WordPool reserve_pool(std::span<const Article> articles, const WordCounts& counts,
                             const Tagger& tagger) {
  constexpr std::size_t most_articles = 100;
  constexpr std::size_t most_words = 500;
  WordPool pool;
  for (std::size_t i = 0; i < std::min(articles.size(), most_articles); ++i) {
    for (const std::string_view text : {std::string_view(articles[i].title), articles[i].text.view()}) {
      for (const ContentWord& word : content_words(split_words(text, most_words), counts, tagger))
        pool.add(word, i);
    }
  }
  return pool;
}

}  // namespace augmenting

/// At most one question for each article, in their order. The seed decides only distractors and labels.
inline Augmented augment(std::span<const Article> articles, const Tagger& tagger = {},
                         const AugmentOptions& options = {}) {
  using namespace augmenting;
  require(options.options >= 2, "a question needs at least 2 options, not ", options.options);
  WordCounts counts;
  std::vector<std::vector<std::size_t>> frequencies;
  for (const Article& article : articles) {
    frequencies.push_back(
        detail::reading_at("article " + article.id, [&] { return counts.add(article.title, article.text); }));
    if (options.on_progress) options.on_progress({"counting words", frequencies.size(), articles.size()});
  }

  // Distractors are other articles' answers, so that a word's rarity does not mark it as the right one.
  std::vector<std::optional<ContentWord>> answers;
  WordPool answer_pool;
  for (std::size_t i = 0; i < articles.size(); ++i) {
    answers.push_back(best_word(articles[i].title, frequencies[i], counts, tagger));
    if (answers[i]) answer_pool.add(*answers[i], i);
  }
  const WordPool reserve = reserve_pool(articles, counts, tagger);

  Augmented result;
  for (std::size_t i = 0; i < articles.size(); ++i) {
    if (!answers[i]) {
      ++result.without_answer;
      continue;
    }
    const ContentWord& answer = *answers[i];
    const RandomKey key = RandomKey{options.seed}[i];
    std::unordered_set<std::string> taken;
    for (const std::string_view word : split_words(articles[i].title)) taken.insert(lower_case(word));
    std::vector<std::string> words{std::string(answer.written)};
    answer_pool.draw(answer, i, key[0], options.options, taken, words);
    reserve.draw(answer, i, key[1], options.options, taken, words);
    if (words.size() < options.options) {
      ++result.without_distractors;
      continue;
    }
    ClozeExample example{articles[i].id, articles[i].title, articles[i].text};
    const auto offset = static_cast<std::size_t>(answer.written.data() - articles[i].title.data());
    example.question.replace(offset, answer.written.size(), placeholder);
    for (const std::size_t from : permutation(words.size(), key[2])) {
      if (from == 0) example.label = example.options.size();
      example.options.push_back(std::move(words[from]));
    }
    result.examples.push_back(std::move(example));
  }
  return result;
}

}  // namespace legere

// ==== legere/data/dialogue.hpp
// A dialogue as the question that the encoder reads (Bachina et al. 2021, section 2.2): its turns newest
// first, each as "role: utterance", cut to 100 words as in the DialDoc shared task. So the oldest turns go
// first.

#include <algorithm>
#include <span>
#include <string>
#include <vector>

namespace legere {

struct QuestionText {
  std::string text{};
  bool cut = false;
};

/// `turns` come oldest first.
inline QuestionText dialogue_as_question(std::span<const Turn> turns) {
  constexpr std::size_t most_words = 100;
  std::vector<std::string> words;
  for (auto turn = turns.rbegin(); turn != turns.rend() && words.size() <= most_words; ++turn) {
    detail::append_words(words, turn->role + ": " + turn->utterance, most_words + 1);
  }
  QuestionText question{.cut = words.size() > most_words};
  if (question.cut) words.pop_back();
  for (const std::string& word : words) question.text.append(question.text.empty() ? "" : " ").append(word);
  return question;
}

inline QuestionText question_of(const SpanExample& example) {
  if (example.dialogue.empty()) return {example.question};
  if (example.question.empty()) return dialogue_as_question(example.dialogue);
  std::vector<Turn> turns = example.dialogue;
  turns.push_back({"user", example.question});
  return dialogue_as_question(turns);
}

namespace detail {

/// Beside a question, a field of the same name may hold anything else, and is then ignored as other fields
/// are.
inline bool is_dialogue(const Json& value) {
  return value.is_array() && std::ranges::all_of(value, [](const Json& turn) {
           return turn.is_object() && turn.contains("role");
         });
}

inline std::vector<Turn> read_dialogue(const Json& turns) {
  std::vector<Turn> dialogue;
  for (const Json& turn : turns)
    dialogue.push_back({text_field(turn, {"role"}), text_field(turn, {"utterance", "content"})});
  return dialogue;
}

}  // namespace detail
}  // namespace legere

// ==== legere/data/labels.hpp
// Checking a gold answer against its passage, so that training never learns from a shifted offset.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace legere {

/// What an annotation tool counts. The last two are code points, counted before the line ends were converted.
enum class OffsetUnit : std::uint8_t { code_points, utf16, bytes, crlf_as_one, newline_as_two };
inline constexpr std::array offset_unit_names{"code-points", "utf-16", "bytes", "crlf-as-one",
                                              "newline-as-two"};

namespace detail {

/// Unlike string_view::find, memmem takes linear time on repetitive text.
inline std::size_t find_answer(std::string_view text, std::string_view answer, std::size_t from = 0) {
  const void* found = memmem(text.data() + from, text.size() - from, answer.data(), answer.size());
  if (found == nullptr) return std::string_view::npos;
  return static_cast<std::size_t>(static_cast<const char*>(found) - text.data());
}

inline bool stands_at(std::string_view text, std::size_t byte, std::string_view answer) {
  return byte <= text.size() && text.substr(byte).starts_with(answer);
}

/// npos if the offset is past the end, or inside a character.
inline std::size_t byte_at(std::string_view text, std::size_t offset, OffsetUnit unit) {
  return byte_after(text, offset, [&](std::size_t at) {
    if (unit == OffsetUnit::bytes) return 1U;
    if (unit == OffsetUnit::utf16 && static_cast<unsigned char>(text[at]) >= 0xF0) return 2U;
    if (unit == OffsetUnit::crlf_as_one && stands_at(text, at, "\r\n")) return 0U;
    if (unit == OffsetUnit::newline_as_two && text[at] == '\n') return 2U;
    return starts_code_point(text[at]) ? 1U : 0U;
  });
}

/// An answer without a start fits in any unit.
inline bool fits(std::string_view text, const GoldAnswer& answer, OffsetUnit unit = OffsetUnit::code_points) {
  return !answer.start || stands_at(text, byte_at(text, *answer.start, unit), answer.text);
}

template <class Fits>
std::optional<OffsetUnit> first_unit(const Fits& fits_in) {
  for (std::size_t unit = 0; unit < offset_unit_names.size(); ++unit) {
    if (fits_in(static_cast<OffsetUnit>(unit))) return static_cast<OffsetUnit>(unit);
  }
  return std::nullopt;
}

inline std::string explain_offset(std::string_view text, const GoldAnswer& answer) {
  constexpr std::array counted{"code points", "UTF-16 units, not code points", "bytes, not code points",
                               "each CRLF as one character", "each line break as a CRLF"};
  if (const auto unit = first_unit([&](OffsetUnit tried) { return fits(text, answer, tried); }))
    return concat("the offset seems to count ", counted[static_cast<std::size_t>(*unit)]);
  const std::size_t first = find_answer(text, answer.text);
  if (first == std::string_view::npos) return "the answer is not in the passage";
  return concat("the answer first occurs at ", count_code_points(text.substr(0, first)));
}

inline void require_fit(std::string_view text, const GoldAnswer& answer) {
  if (fits(text, answer)) return;
  std::string found = "the end of the passage";
  if (const std::size_t begin = byte_after_code_points(text, *answer.start); begin < text.size()) {
    const std::string_view rest = text.substr(begin);
    found = concat(in_quotes(rest.substr(0, byte_after_code_points(rest, count_code_points(answer.text)))));
  }
  fail("expected ", in_quotes(answer.text), " at ", *answer.start, " but found ", found, "; ",
       explain_offset(text, answer));
}

/// Of a text that is not empty.
inline std::optional<std::size_t> only_occurrence(std::string_view text, std::string_view answer) {
  const std::size_t first = find_answer(text, answer);
  if (first == std::string_view::npos || find_answer(text, answer, first + 1) != std::string_view::npos)
    return {};
  return first;
}

/// Moves each start to the byte that `place(passage, answer)` gives, if any. Returns how many changed.
template <class Place>
std::size_t move_starts(std::span<SpanExample> examples, const Place& place) {
  std::size_t moved = 0;
  for (SpanExample& example : examples) {
    if (!example.answers) continue;
    for (GoldAnswer& answer : *example.answers) {
      const std::size_t byte = answer.start ? place(example.context.view(), answer) : std::string_view::npos;
      if (byte == std::string_view::npos) continue;
      const std::size_t start = count_code_points(example.context.substr(0, byte));
      moved += std::exchange(answer.start, start) != start ? 1 : 0;
    }
  }
  return moved;
}

}  // namespace detail

/// The bytes of the passage that the first gold answer covers. Without a start it must occur exactly once,
/// and every answer that has one must stand there. Throws otherwise, and if there is no answer.
inline TextRange locate_answer(const SpanExample& example) {
  if (!example.answers || example.answers->empty())
    fail("example ", detail::in_quotes(example.id), " has no answer");
  return detail::naming_example(example.id, [&]() -> TextRange {
    const std::string_view text = example.context;
    const auto& [answer, start] = example.answers->front();
    require(!trim(answer).empty(),
            "the answer is blank; an unanswerable question has an empty list of answers");
    for (const GoldAnswer& each : *example.answers) detail::require_fit(text, each);
    const auto begin =
        start ? detail::byte_after_code_points(text, *start) : detail::only_occurrence(text, answer);
    if (begin) return {*begin, *begin + answer.size()};
    fail(detail::in_quotes(answer), detail::find_answer(text, answer) == std::string_view::npos
                                        ? " is not in the passage"
                                        : " is in the passage more than once; give its answer_start");
  });
}

/// The first unit in which every start fits its answer.
inline std::optional<OffsetUnit> fitting_offset_unit(std::span<const SpanExample> examples) {
  return detail::first_unit([&](OffsetUnit unit) {
    return std::ranges::all_of(examples, [&](const SpanExample& example) {
      return !example.answers || std::ranges::all_of(*example.answers, [&](const GoldAnswer& answer) {
        return detail::fits(example.context, answer, unit);
      });
    });
  });
}

/// Turns starts that count in `unit` into code points.
inline void convert_offsets(std::span<SpanExample> examples, OffsetUnit unit) {
  if (unit == OffsetUnit::code_points) return;
  detail::move_starts(examples, [&](std::string_view text, const GoldAnswer& answer) {
    return detail::byte_at(text, *answer.start, unit);
  });
}

/// Moves each start that does not fit to its answer, if that occurs exactly once. Returns how many it moved.
inline std::size_t repair_offsets(std::span<SpanExample> examples) {
  return detail::move_starts(examples, [](std::string_view text, const GoldAnswer& answer) {
    if (answer.text.empty() || detail::fits(text, answer)) return std::string_view::npos;
    return detail::only_occurrence(text, answer.text).value_or(std::string_view::npos);
  });
}

}  // namespace legere

// ==== legere/data/audit.hpp
// What is wrong with a data set, or leaks from it into another, as far as that shows without a model.

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace legere {

struct Audit {
  std::size_t passages = 0;  ///< Distinct ones.
  std::size_t unlabelled = 0;
  std::size_t unanswerable = 0;
  std::vector<std::string> faults{};         ///< A message for each example that training would refuse.
  std::optional<OffsetUnit> fitting_unit{};  ///< If some offsets do not fit, a unit in which all would.
  std::vector<std::string> repeated_ids{};
  std::vector<std::string> equal_options{};  ///< The ids of questions that list an option twice.
};

/// The ids of a dev set's examples that a training set gives away.
struct Leaks {
  std::vector<std::string> shared_passages{};
  std::vector<std::string> shared_questions{};
  std::vector<std::string> shared_examples{};  ///< The same question on the same passage.
};

namespace detail {

inline void audit_one(const ClozeExample& example, Audit& audit) {
  audit.unlabelled += example.label ? 0 : 1;
  if (std::unordered_set<std::string_view>(example.options.begin(), example.options.end()).size() <
      example.options.size())
    audit.equal_options.push_back(example.id);
  naming_example(example.id, [&] {
    find_blank(example.question);
    require(
        std::ranges::none_of(example.options, [](const std::string& option) { return trim(option).empty(); }),
        "an option is blank");
  });
}

inline void audit_one(const SpanExample& example, Audit& audit) {
  naming_example(example.id, [&] {
    require_within(example.context, example.boundaries);
    for (const Document& other : example.other_documents) require_within(other.text, other.boundaries);
  });
  if (!example.answers) {
    ++audit.unlabelled;
  } else if (example.answers->empty()) {
    ++audit.unanswerable;
  } else {
    locate_answer(example);
  }
}

inline std::string question_text(const ClozeExample& example) { return std::string(trim(example.question)); }
inline std::string question_text(const SpanExample& example) {
  return std::string(trim(question_of(example).text));
}

}  // namespace detail

template <class Example>
Audit audit(const std::vector<Example>& examples) {
  Audit found;
  std::unordered_set<std::string_view> passages;
  std::unordered_map<std::string_view, int> uses_of_id;
  for (const Example& example : examples) {
    passages.insert(example.context);
    if (++uses_of_id[example.id] == 2) found.repeated_ids.push_back(example.id);
    try {
      detail::audit_one(example, found);
    } catch (const Error& error) {
      found.faults.emplace_back(error.what());
    }
  }
  found.passages = passages.size();
  if constexpr (std::is_same_v<Example, SpanExample>) {
    if (const auto unit = fitting_offset_unit(examples); unit != OffsetUnit::code_points)
      found.fitting_unit = unit;
  }
  return found;
}

/// Texts are compared without the white space at their ends.
template <class Example>
Leaks find_leaks(const std::vector<Example>& train, const std::vector<Example>& dev) {
  std::unordered_map<std::string_view, std::unordered_set<std::string>> questions_on;
  std::unordered_set<std::string> questions;
  for (const Example& example : train)
    questions_on[trim(example.context)].insert(*questions.insert(detail::question_text(example)).first);
  Leaks leaks;
  for (const Example& example : dev) {
    const std::string question = detail::question_text(example);
    if (questions.contains(question)) leaks.shared_questions.push_back(example.id);
    const auto passage = questions_on.find(trim(example.context));
    if (passage == questions_on.end()) continue;
    leaks.shared_passages.push_back(example.id);
    if (passage->second.contains(question)) leaks.shared_examples.push_back(example.id);
  }
  return leaks;
}

}  // namespace legere

// ==== legere/data/answer_words.hpp
// The words by which SQuAD's scorers compare answers (Rajpurkar et al. 2016): lower-cased, without ASCII
// punctuation and without English articles. Case, word and space mean what they do in Python 3.

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

namespace legere::detail::squad {

inline bool in_categories(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(c));
  return first <= category && category <= last;
}

inline bool is_alphanumeric(char32_t c) {
  return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO) ||
         in_categories(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

/// Whether the first character that has a say in casing is a cased letter.
template <class Iterator>
bool leads_to_cased(Iterator first, const Iterator& last) {
  first = std::find_if_not(first, last, [](char32_t c) {
    return std::u32string_view(U"'.:\u00B7\u0387\u2018\u2019\u2024\u2027").contains(c) ||
           std::ranges::any_of(std::array{UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME, UTF8PROC_CATEGORY_CF,
                                          UTF8PROC_CATEGORY_LM, UTF8PROC_CATEGORY_SK},
                               [&](auto category) { return in_categories(c, category, category); });
  });
  return first != last && in_categories(*first, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

/// Unicode's full lower case, which differs from the one-to-one mapping at dotted I and at final sigma.
inline std::u32string lower_case(std::string_view text) {
  std::u32string source;
  for (std::size_t at = 0; at < text.size(); at += code_point_at(text, at).size) {
    source += code_point_at(text, at).value;
  }
  std::u32string lower;
  for (auto c = source.begin(); c != source.end(); ++c) {
    if (*c == U'\u0130') {
      lower += U"i\u0307";
    } else if (*c == U'\u03A3' && leads_to_cased(std::reverse_iterator(c), source.rend()) &&
               !leads_to_cased(c + 1, source.end())) {
      lower += U'\u03C2';
    } else {
      lower += static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(*c)));
    }
  }
  return lower;
}

inline std::vector<std::string> answer_words(std::string_view answer) {
  std::u32string text = lower_case(answer);
  std::erase_if(text, [](char32_t c) { return c > U' ' && c < 0x7F && !is_alphanumeric(c); });

  std::string kept;
  for (auto begin = text.begin(); begin != text.end();) {
    const auto end = std::max(begin + 1, std::find_if_not(begin, text.end(), is_alphanumeric));
    std::u32string_view run(begin, end);
    if (run == U"a" || run == U"an" || run == U"the") run = U" ";
    for (const char32_t c : run) {
      std::array<utf8proc_uint8_t, 4> bytes{};
      const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(c), bytes.data());
      kept.append(bytes.begin(), bytes.begin() + size);
    }
    begin = end;
  }
  std::vector<std::string> words;
  append_words(words, kept);
  return words;
}

}  // namespace legere::detail::squad

// ==== legere/data/metrics.hpp
// Accuracy, exact match and F1 in percent, as the official scorers give them, with 95 % intervals.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace legere {

struct Interval {
  double low = 0;
  double high = 0;
};

/// One metric under its name. Of a task's measures, the last is the one that models are chosen by.
struct Measure {
  std::string name{};
  double value = 0;
  Interval interval{};
  std::vector<double> each{};
};

struct ClozeMetrics {
  std::size_t count = 0;
  double accuracy = 0;
  Interval accuracy_interval{};
  std::vector<double> accuracy_each{};  ///< For each example, from 0 to 1.

  std::vector<Measure> measures() const { return {{"accuracy", accuracy, accuracy_interval, accuracy_each}}; }
};

struct SpanMetrics {
  std::size_t count = 0;
  double exact = 0;
  double f1 = 0;
  Interval exact_interval{};
  Interval f1_interval{};
  std::size_t unanswerable = 0;      ///< Examples whose label is "no answer".
  std::vector<double> exact_each{};  ///< For each example, from 0 to 1.
  std::vector<double> f1_each{};
  std::optional<double> calibration_error{};  ///< From 0 to 1, where the answers came with confidences.

  std::vector<Measure> measures() const {
    return {{"exact", exact, exact_interval, exact_each}, {"f1", f1, f1_interval, f1_each}};
  }
};

namespace detail {

inline double mean_percent(std::span<const double> scores) {
  return 100 * std::accumulate(scores.begin(), scores.end(), 0.0) / static_cast<double>(scores.size());
}

/// Agresti and Coull's interval (1998), for any scores in [0, 1]: the normal interval of the mean once
/// z^2 / 2 zeros and as many ones are added. It keeps its width on small samples and perfect scores.
inline Interval interval_percent(std::span<const double> scores) {
  constexpr double z = 1.959963984540054;
  const double count = static_cast<double>(scores.size()) + (z * z);
  const double mean = std::accumulate(scores.begin(), scores.end(), z * z / 2) / count;
  const double mean_square =
      std::inner_product(scores.begin(), scores.end(), scores.begin(), z * z / 2) / count;
  const double margin = z * std::sqrt((mean_square - (mean * mean)) / count);
  return {100 * std::max(0.0, mean - margin), 100 * std::min(1.0, mean + margin)};
}

template <class Example, class Label>
void require_field(std::span<const Example> examples, Label Example::* label, std::string_view field) {
  require(!examples.empty(), "there are no examples");
  const auto unlabelled = [&](const Example& example) { return !(example.*label).has_value(); };
  const auto first = std::ranges::find_if(examples, unlabelled);
  if (first == examples.end()) return;
  fail(std::ranges::count_if(examples, unlabelled), " of ", examples.size(), " examples have no \"", field,
       "\"; the first is ", in_quotes(first->id));
}

/// 2c / (|a| + |b|), where c words are common to both, counted with repeats.
inline double word_f1(std::vector<std::string> a, std::vector<std::string> b) {
  std::ranges::sort(a);
  std::ranges::sort(b);
  std::vector<std::string> common;
  std::ranges::set_intersection(a, b, std::back_inserter(common));
  return common.empty() ? 0
                        : 2 * static_cast<double>(common.size()) / static_cast<double>(a.size() + b.size());
}

inline std::size_t count_unanswerable(std::span<const SpanExample> examples) {
  return static_cast<std::size_t>(std::ranges::count_if(
      examples, [](const SpanExample& example) { return example.answers && example.answers->empty(); }));
}

/// The scorers of SQuAD 1.1 and 2.0 differ only over answers that have no words left to compare.
inline SpanMetrics score_answers(std::span<const SpanExample> examples, std::span<const std::string> answers,
                                 bool version_2) {
  std::vector<double> exact(examples.size());
  std::vector<double> f1(examples.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const std::vector<std::string> predicted = squad::answer_words(answers[i]);
    bool has_gold = false;
    for (const GoldAnswer& answer : examples[i].answers.value()) {
      const std::vector<std::string> gold = squad::answer_words(answer.text);
      if (version_2 && gold.empty()) continue;
      has_gold = true;
      if (predicted == gold) exact[i] = 1;
      f1[i] = std::max(f1[i], word_f1(predicted, gold));
    }
    if (!has_gold && predicted.empty()) exact[i] = f1[i] = 1;
  }
  return {examples.size(),
          mean_percent(exact),
          mean_percent(f1),
          interval_percent(exact),
          interval_percent(f1),
          count_unanswerable(examples),
          exact,
          f1};
}

}  // namespace detail

/// The expected calibration error: the gap between mean confidence and the share that is `right`, averaged
/// over ten bins of equal width, each weighed by its number of answers.
inline double calibration_error(std::span<const double> confidences, std::span<const double> right) {
  require(confidences.size() == right.size(), confidences.size(), " confidences for ", right.size(),
          " answers");
  std::array<double, 10> gaps{};
  for (std::size_t i = 0; i < right.size(); ++i)
    gaps.at(static_cast<std::size_t>(std::clamp(confidences[i] * 10, 0.0, 9.0))) += confidences[i] - right[i];
  double error = 0;
  for (const double gap : gaps) error += std::abs(gap) / right.size();
  return error;
}

/// Throws unless there are examples and all have labels. Lets a caller refuse before a long prediction.
inline void require_labels(std::span<const ClozeExample> examples) {
  detail::require_field(examples, &ClozeExample::label, "label");
}

inline void require_labels(std::span<const SpanExample> examples) {
  detail::require_field(examples, &SpanExample::answers, "answers");
}

/// `choices[i]` is the option chosen for `examples[i]`, from 0.
inline ClozeMetrics score(std::span<const ClozeExample> examples, std::span<const std::size_t> choices) {
  require_labels(examples);
  require(choices.size() == examples.size(), choices.size(), " choices for ", examples.size(), " examples");
  std::vector<double> right(examples.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    if (choices[i] >= examples[i].options.size()) {
      fail("example ", detail::in_quotes(examples[i].id), ": the choice is ", choices[i], " but the ",
           examples[i].options.size(), " options count from 0");
    }
    right[i] = examples[i].label == choices[i] ? 1 : 0;
  }
  return {examples.size(), detail::mean_percent(right), detail::interval_percent(right), right};
}

/// `answers[i]` answers `examples[i]`; "" is no answer. The rules are those of SQuAD 2.0 if any example is
/// unanswerable, and otherwise those of SQuAD 1.1.
inline SpanMetrics score(std::span<const SpanExample> examples, std::span<const std::string> answers) {
  require_labels(examples);
  require(answers.size() == examples.size(), answers.size(), " answers for ", examples.size(), " examples");
  return detail::score_answers(examples, answers, detail::count_unanswerable(examples) > 0);
}

}  // namespace legere

// ==== legere/data/comparison.hpp
// Whether one system really beats another on the same questions, or the difference is noise.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

namespace legere {

/// The two-sided p of a paired randomisation test: if the systems were alike, each question's difference
/// could as well have the other sign. On scores of 0 and 1 it estimates McNemar's exact test. Its error is
/// below 0.004.
inline double paired_test(std::span<const double> one, std::span<const double> other) {
  require(one.size() == other.size(), "cannot pair ", one.size(), " scores with ", other.size());
  std::vector<double> differences;
  for (std::size_t i = 0; i < one.size(); ++i) {
    if (one[i] != other[i]) differences.push_back(one[i] - other[i]);
  }
  const double observed = std::abs(std::accumulate(differences.begin(), differences.end(), 0.0));
  constexpr int rounds = 20'000;
  int as_large = 1;  // The observed signs are one of the possible ones.
  for (int round = 1; round < rounds; ++round) {
    double sum = 0;
    std::uint64_t signs = 0;
    for (std::size_t i = 0; i < differences.size(); ++i, signs >>= 1U) {
      if (i % 64 == 0) signs = RandomKey{}[round][i].bits;
      sum += differences[i] * (static_cast<double>(signs & 1U) * 2 - 1);
    }
    as_large += std::abs(sum) >= observed - 1e-9 ? 1 : 0;
  }
  return static_cast<double>(as_large) / rounds;
}

/// One measure over runs that differ only in their seed.
struct SeedAverage {
  Measure mean{};  ///< Of each question's mean score.
  std::size_t seeds = 0;
  double deviation = 0;  ///< The standard deviation of the runs' values; 0 for one run.

  static SeedAverage of(std::span<const Measure> runs) {
    require(!runs.empty(), "there are no runs to average");
    std::vector<double> each(runs.front().each.size());
    for (const Measure& run : runs) {
      require(run.each.size() == each.size(), "the runs were scored on different questions");
      for (std::size_t i = 0; i < each.size(); ++i) each[i] += run.each[i] / runs.size();
    }
    SeedAverage average{{runs.front().name, detail::mean_percent(each), detail::interval_percent(each), each},
                        runs.size()};
    for (const Measure& run : runs) average.deviation += std::pow(run.value - average.mean.value, 2);
    average.deviation = runs.size() > 1 ? std::sqrt(average.deviation / (runs.size() - 1)) : 0;
    return average;
  }
};

struct Difference {
  double points = 0;
  double p = 1;
  /// Other questions could undo it (p is 0.05 or more), or other seeds could (it is within two standard
  /// errors).
  bool is_noise = true;
};

inline Difference compare(const SeedAverage& system, const SeedAverage& baseline) {
  const double points = system.mean.value - baseline.mean.value;
  const double p = paired_test(system.mean.each, baseline.mean.each);
  const auto variance = [](const SeedAverage& average) {
    return average.deviation * average.deviation / average.seeds;
  };
  return {points, p, p >= 0.05 || std::abs(points) <= 2 * std::sqrt(variance(system) + variance(baseline))};
}

}  // namespace legere

// ==== legere/data/predictions.hpp
// Scoring a file of predictions: legere's own lines, or a SQuAD, DialDoc or ReCAM submission.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

namespace legere {

template <class Metrics>
struct ScoredFile {
  Metrics metrics{};        ///< Over the examples that have a prediction.
  std::size_t missing = 0;  ///< Examples without a prediction.
  std::size_t unknown = 0;  ///< Predictions without an example.
};

namespace detail {

template <class Value>
using ValuesById = std::vector<std::pair<std::string, Value>>;

/// The line that predict writes for an example that it could not read. It counts as no prediction.
inline bool is_failure(const Json& line) {
  return line.size() == 2 && line.contains("id") && line.contains("error");
}

/// Reads records with an id and one of `keys`, or objects that map ids to values. `confidences` gets those
/// of the records that have one.
template <class Value>
ValuesById<Value> read_json_predictions(const JsonSlice& file, std::initializer_list<const char*> keys,
                                        Value (*convert)(const Json&, std::string_view),
                                        ValuesById<double>* confidences = nullptr) {
  ValuesById<Value> predictions;
  file.each_record([&](const JsonSlice& slice, const Json& record) {
    if (is_failure(record)) return;
    if (record.contains("id") || find_field(record, keys) != nullptr) {
      reading_at(slice.where(), [&] {
        predictions.emplace_back(id_of(record, predictions.size()),
                                 convert(required_field(record, keys), *keys.begin()));
        const Json* written = find_field(record, {"confidence"});
        if (confidences == nullptr || written == nullptr) return;
        const Json confidence = to_number(*written);
        if (confidence.is_number())
          confidences->emplace_back(predictions.back().first, confidence.get<double>());
      });
      return;
    }
    slice.each_member([&](const std::string& id, const JsonSlice& value) {
      const Json parsed = value.parse();
      reading_at(value.where(), [&] { predictions.emplace_back(id, convert(parsed, abridged(id))); });
    });
  });
  return predictions;
}

/// ReCAM's "id,choice" lines. Spreadsheets add a header and quotes, and separate by semicolons or tabs.
inline ValuesById<std::size_t> read_choice_table(std::string_view file, std::string_view text) {
  const auto cell = [](std::string_view raw) {
    raw = trim(raw);
    const bool quoted = raw.size() > 1 && raw.starts_with('"') && raw.ends_with('"');
    return std::string(quoted ? raw.substr(1, raw.size() - 2) : raw);
  };
  ValuesById<std::size_t> predictions;
  bool may_be_header = true;
  for (std::size_t line = 1; !text.empty(); ++line) {
    std::string_view row = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(row.size());
    text.remove_prefix(std::min<std::size_t>(text.size(), text.starts_with("\r\n") ? 2 : 1));
    row = row.substr(0, row.find_last_not_of(",;\t ") + 1);
    if (row.empty()) continue;
    const std::size_t split = row.find_last_of(",;\t");
    const std::string last = split == std::string_view::npos ? "" : cell(row.substr(split + 1));
    const std::optional<std::size_t> choice = to_index(last);
    const bool header =
        std::exchange(may_be_header, false) && row.find_first_of("0123456789") == std::string_view::npos;
    if (choice) {
      // A writer that turns the choice 2 into 2.0 or 2e+00 does the same to a numeric id.
      const std::string id = cell(row.substr(0, split));
      const std::optional<std::size_t> number = to_index(id);
      predictions.emplace_back(number && last != std::to_string(*choice) ? std::to_string(*number) : id,
                               *choice);
    } else if (!header) {
      fail(file, ":", line, ": expected \"id,choice\" but found ", in_quotes(row));
    }
  }
  return predictions;
}

template <class Example, class Value>
struct Paired {
  std::vector<Example> examples{};  ///< Those that have a prediction, in their order.
  std::vector<Value> values{};
  std::size_t unknown = 0;  ///< Predictions without an example.
};

template <class Example, class Value>
Paired<Example, Value> pair_by_id(std::span<const Example> examples, const ValuesById<Value>& predictions) {
  require(!predictions.empty(), "holds no predictions");
  Paired<Example, Value> paired;
  // Ids in the examples' own order are clear even if they repeat.
  if (std::ranges::equal(examples, predictions, {}, &Example::id, &std::pair<std::string, Value>::first)) {
    paired.examples.assign(examples.begin(), examples.end());
    for (const auto& prediction : predictions) paired.values.push_back(prediction.second);
    return paired;
  }

  std::unordered_map<std::string_view, const Value*> by_id;
  for (const auto& [id, value] : predictions) {
    if (*by_id.try_emplace(id, &value).first->second != value) {
      fail("the id ", in_quotes(id), " has two different predictions");
    }
  }
  std::unordered_set<std::string_view> seen;
  for (const Example& example : examples) {
    const auto found = by_id.find(example.id);
    if (found == by_id.end()) continue;
    if (!seen.insert(example.id).second)
      fail("the id ", in_quotes(example.id), " fits more than one example");
    paired.examples.push_back(example);
    paired.values.push_back(*found->second);
  }
  require(!paired.values.empty(), "no id is in the data: the predictions start with ",
          in_quotes(predictions.front().first), ", the examples with ", in_quotes(examples.front().id));
  paired.unknown = by_id.size() - paired.values.size();
  return paired;
}

template <class Example, class Value>
std::vector<Value> one_for_each(std::span<const Example> examples, const ValuesById<Value>& predictions) {
  Paired<Example, Value> paired = pair_by_id(examples, predictions);
  const auto first_missing =
      std::ranges::mismatch(examples, paired.examples, {}, &Example::id, &Example::id).in1;
  if (first_missing == examples.end()) return std::move(paired.values);
  fail(examples.size() - paired.values.size(), " of ", examples.size(),
       " examples have no prediction; the first is ", in_quotes(first_missing->id));
}

/// The option chosen for each id, from a file of any format.
inline ValuesById<std::size_t> read_by_id(std::span<const ClozeExample> /*task*/,
                                          const std::filesystem::path& file,
                                          ValuesById<double>& /*confidences*/) {
  const std::string name = input_name(file);
  const std::string text = read_text(file);
  return opens_as_json(text) ? read_json_predictions({name, text}, {"choice"}, as_index)
                             : read_choice_table(name, text);
}

/// Likewise, the answer's text.
inline ValuesById<std::string> read_by_id(std::span<const SpanExample> /*task*/,
                                          const std::filesystem::path& file,
                                          ValuesById<double>& confidences) {
  const std::string name = input_name(file);
  const std::string text = read_text(file);
  return read_json_predictions({name, text}, {"answer", "prediction_text"}, as_text, &confidences);
}

/// In the examples' order, or none unless each has one.
template <class Example>
std::vector<double> all_confidences(std::span<const Example> examples, const ValuesById<double>& found) {
  if (found.size() < examples.size()) return {};
  try {
    return one_for_each(examples, found);
  } catch (const Error&) {
    return {};  // A missing or ambiguous confidence is no reason to refuse the answers.
  }
}

template <class Metrics, class Example, class Score>
ScoredFile<Metrics> score_by_id(std::span<const Example> examples, const std::filesystem::path& file,
                                const Score& score_pairs) {
  require_labels(examples);
  ValuesById<double> confidences;
  const auto decisions = read_by_id(examples, file, confidences);
  return reading_at(input_name(file), [&]() -> ScoredFile<Metrics> {
    const auto paired = pair_by_id(examples, decisions);
    return {score_pairs(paired.examples, paired.values, all_confidences(examples, confidences)),
            examples.size() - paired.examples.size(), paired.unknown};
  });
}

}  // namespace detail

inline ScoredFile<ClozeMetrics> score_file(std::span<const ClozeExample> examples,
                                           const std::filesystem::path& predictions) {
  return detail::score_by_id<ClozeMetrics>(
      examples, predictions, [](const auto& matched, const auto& choices, const auto& /*confidences*/) {
        return score(matched, choices);
      });
}

inline ScoredFile<SpanMetrics> score_file(std::span<const SpanExample> examples,
                                          const std::filesystem::path& predictions) {
  const bool version_2 =
      detail::count_unanswerable(examples) > 0;  // Of the data set, whichever part is scored.
  return detail::score_by_id<SpanMetrics>(
      examples, predictions, [&](const auto& matched, const auto& answers, const auto& confidences) {
        SpanMetrics metrics = detail::score_answers(matched, answers, version_2);
        if (!confidences.empty())
          metrics.calibration_error = calibration_error(confidences, metrics.exact_each);
        return metrics;
      });
}

/// The option chosen, or the answer's text, for every example. `confidences` gets theirs, if each has one.
template <class Example>
auto read_decisions(const std::vector<Example>& examples, const std::filesystem::path& predictions,
                    std::vector<double>* confidences = nullptr) {
  detail::ValuesById<double> found;
  const auto decisions = detail::read_by_id(examples, predictions, found);
  return detail::reading_at(detail::input_name(predictions), [&] {
    if (confidences != nullptr) *confidences = detail::all_confidences(std::span(examples), found);
    return detail::one_for_each(std::span(examples), decisions);
  });
}

}  // namespace legere

// ==== legere/data/doc2dial.hpp
// Doc2Dial 1.0.1 (Feng et al. 2020) as span examples, by the rules of the DialDoc 2021 shared task.
//
// A user turn that an agent turn follows is one example. Its question is the dialogue so far, newest turn
// first; its answer runs from the first to the last span that the agent's turn refers to. The document's
// spans are the example's boundaries.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace legere::detail {

class Doc2Dial {
 public:
  /// Whether `record` is {domain: {document: [dialogue]}}, which test files give without "dial_data".
  static bool holds_dialogues(const Json& record) {
    const auto is_dialogues = [](const Json& list) {
      return list.is_array() && !list.empty() && list.front().contains("turns");
    };
    return record.contains("dial_data") || std::ranges::any_of(record, [&](const Json& domain) {
             return domain.is_object() && std::ranges::any_of(domain, is_dialogues);
           });
  }

  explicit Doc2Dial(const std::filesystem::path& documents) : name_(input_name(documents)) {
    const std::string text = read_text(documents);
    JsonSlice(name_, text).each_record([&](const JsonSlice& slice, const Json& record) {
      require(record.contains("doc_data"), name_, ": not Doc2Dial's documents, which are under \"doc_data\"");
      each_document(slice, "doc_data", [&](const Key& key, const JsonSlice& entry) {
        const Json document = entry.parse();
        reading_at(concat(entry.where(), ": ", Named{"document", key.second}),
                   [&] { documents_[key] = read_document(document, key.first); });
      });
    });
    require(!documents_.empty(), name_, ": holds no documents");
  }

  void read_dialogues(const JsonSlice& slice, const Json& record, std::vector<SpanExample>& examples) const {
    const char* wrapper = record.contains("dial_data") ? "dial_data" : nullptr;
    each_document(slice, wrapper, [&](const Key& key, const JsonSlice& dialogues) {
      const auto document = documents_.find(key);
      require(document != documents_.end(), dialogues.where(), ": ", name_, " has no document ",
              in_quotes(key.second), " in the domain ", in_quotes(key.first));
      dialogues.each_element([&](const JsonSlice& entry) {
        const Json dialogue = entry.parse();
        reading_at(entry.where(), [&] {
          const std::string id = as_id(required_field(dialogue, {"dial_id"}));
          reading_at(Named{"dialogue", id},
                     [&] { read_turns(id, list_field(dialogue, "turns"), document->second, examples); });
        });
      });
    });
  }

 private:
  using Key = std::pair<std::string, std::string>;  // Domain and document id.

  struct Source : Document {
    std::unordered_map<std::string, TextRange> spans{};  // The boundaries, by their ids.
    std::string domain{};
  };

  template <class Visit>
  static void each_document(const JsonSlice& slice, const char* wrapper, const Visit& visit) {
    slice.each_member([&](const std::string& key, const JsonSlice& value) {
      if (wrapper == nullptr) {
        value.each_member([&](const std::string& id, const JsonSlice& entry) { visit(Key(key, id), entry); });
      } else if (key == wrapper) {
        each_document(value, nullptr, visit);
      }
    });
  }

  static Source read_document(const Json& record, const std::string& domain) {
    Source document{{text_field(record, {"doc_text"})}, {}, domain};
    const std::size_t length = count_code_points(document.text);
    for (const auto& span : required_field(record, {"spans"}).items()) {
      const TextRange range{as_index(required_field(span.value(), {"start_sp"}), "start_sp"),
                            as_index(required_field(span.value(), {"end_sp"}), "end_sp")};
      require(range.begin <= range.end && range.end <= length, "span ", span.key(), " is outside the text");
      document.spans[span.key()] = range;
      document.boundaries.push_back(range);
    }
    std::ranges::sort(document.boundaries);
    return document;
  }

  static std::vector<GoldAnswer> grounding(const Json& references, const Source& document) {
    if (references.empty()) return {};
    TextRange range{std::string::npos, 0};
    for (const Json& reference : references) {
      const std::string id = as_id(required_field(reference, {"sp_id"}));
      const auto span = document.spans.find(id);
      if (span == document.spans.end()) fail("its document has no span ", in_quotes(id));
      range = {std::min(range.begin, span->second.begin), std::max(range.end, span->second.end)};
    }
    const std::string_view rest = document.text.substr(byte_after_code_points(document.text, range.begin));
    return {{std::string(rest.substr(0, byte_after_code_points(rest, range.size()))), range.begin}};
  }

  static void read_turns(const std::string& id, const Json& list, const Source& document,
                         std::vector<SpanExample>& examples) {
    const std::span<const Json> turns = list.get_ref<const Json::array_t&>();
    const std::vector<Turn> said = read_dialogue(list);
    const auto role = [&](std::size_t turn) { return said[turn].role; };
    const auto add = [&](std::size_t turn) -> SpanExample& {
      return examples.emplace_back(
          SpanExample{.id = id + "_" + as_id(required_field(turns[turn], {"turn_id"})),
                      .question = dialogue_as_question(std::span(said).first(turn + 1)).text,
                      .context = document.text,
                      .boundaries = document.boundaries,
                      .domain = document.domain});
    };
    for (std::size_t turn = 0; turn < turns.size(); ++turn) {
      if (role(turn) != "user" && role(turn) != "agent") {
        fail("the role ", in_quotes(role(turn)), " is neither \"user\" nor \"agent\"");
      }
    }
    // A test dialogue has no references and stops where the agent is to speak.
    if (std::ranges::none_of(turns, [](const Json& turn) { return turn.contains("references"); })) {
      require(!turns.empty(), "it has no turns");
      add(turns.size() - 1);
      return;
    }
    for (std::size_t turn = 0; turn + 1 < turns.size(); ++turn) {
      if (role(turn) == "user" && role(turn + 1) == "agent") {
        add(turn).answers = grounding(list_field(turns[turn + 1], "references"), document);
      }
    }
  }

  std::string name_;
  std::map<Key, Source> documents_;
};

}  // namespace legere::detail

// ==== legere/data/python_literal.hpp
// Lists and dicts in a table's cell. pandas and Hugging Face datasets write them as Python prints them:
//
//     {'text': array(["Zoë's", 'Ann'], dtype=object), 'answer_start': array([0, 9], dtype=int32)}
//     ['storm' 'strike']

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <string_view>

namespace legere::detail {

/// Respells such a literal as JSON, and leaves it to the JSON parser to refuse what is none.
class PythonLiteral {
 public:
  static std::string as_json(std::string_view literal) {
    PythonLiteral reader(literal);
    while (!reader.rest_.empty()) reader.step();
    return reader.json_;
  }

 private:
  explicit PythonLiteral(std::string_view literal) : rest_(literal) {}

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  /// NumPy puts no commas between values.
  void add_value(std::string_view text) {
    if (!json_.empty() && !std::string_view("[{,:").contains(json_.back())) json_ += ',';
    json_ += text;
  }

  void step() {
    const std::size_t word_size = rest_.find_first_of("[]{}(),:'\" \t\r\n");
    if (word_size > 0) return add_word(take(word_size));
    const std::string_view mark = take(1);
    if (mark == "'" || mark == "\"") return add_string(mark.front());
    if (mark == "[" || mark == "{") return add_value(mark);
    if (mark.find_first_of("]},:") == 0) json_ += mark;
  }

  void add_word(std::string_view word) {
    if (rest_.starts_with('(')) return;  // array(...), np.int64(...)
    if (word.starts_with("dtype=") && json_.ends_with(',')) {
      json_.pop_back();
      take(rest_.find(')'));
      return;
    }
    add_value(word == "None" ? "null" : word == "True" ? "true" : word == "False" ? "false" : word);
  }

  void add_string(char quote) {
    std::string text;
    while (!rest_.starts_with(quote)) {
      require(!rest_.empty(), "a quotation is never closed");
      const std::string_view next = take(1);
      text += next == "\\" ? unescaped() : next;
    }
    take(1);
    add_value(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  }

  std::string unescaped() {
    const std::string_view kind = take(1);
    const std::string_view digits = take(kind == "x" ? 2 : kind == "u" ? 4 : kind == "U" ? 8 : 0);
    if (digits.empty())
      return std::string(kind == "n" ? "\n" : kind == "r" ? "\r" : kind == "t" ? "\t" : kind);
    utf8proc_int32_t code = -1;
    const char* end = std::from_chars(&digits.front(), &digits.back() + 1, code, 16).ptr;
    require(end == &digits.back() + 1 && code >= 0 && utf8proc_codepoint_valid(code),
            "an escape is malformed");
    std::array<utf8proc_uint8_t, 4> bytes{};
    return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
  }

  std::string_view rest_;
  std::string json_;
};

/// A list or an object, written in JSON or in Python.
inline Json parse_literal(std::string_view text, std::string_view source) {
  if (Json::accept(text)) return parse_json(text, source);
  return parse_json(reading_at(source, [&] { return PythonLiteral::as_json(text); }), source);
}

}  // namespace legere::detail

// ==== legere/data/exports.hpp
// Records as spreadsheets and data frames export them, brought to the shape of a JSON line.

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace legere::detail {

inline constexpr std::initializer_list<const char*> passage_names{"context", "article", "passage"};

/// "Answer Start" is answer_start.
inline std::string plain_name(std::string_view name) {
  std::string plain(trim(name));
  for (char& c : plain)
    c = c == ' ' || c == '-' ? '_' : c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return plain;
}

inline bool names_questions(std::string_view name) {
  const std::string plain = plain_name(name);
  return plain == "question" || plain == "dialogue";
}

inline Json with_plain_names(const Json& record) {
  Json plain = Json::object();
  for (const auto& [name, value] : record.items()) {
    require(plain.emplace(plain_name(name), value).second, "two fields are named ",
            in_quotes(plain_name(name)));
  }
  return plain;
}

/// Every cell of a table is text. An empty one is a field left out, unless an empty text has a meaning.
inline Json record_of_row(const Json& row) {
  static const std::set<std::string_view> answers{"answer", "answer_text", "answers", "answers.text"};
  static const std::set<std::string_view> lists{
      "options",          "answers",  "answer_start", "answers.text", "answers.answer_start",
      "detected_answers", "dialogue", "boundaries",   "contexts"};
  Json record = with_plain_names(row);
  for (const auto& [name, value] : record.items()) {
    if (std::ranges::contains(passage_names, std::string_view(name))) continue;  // Offsets count its spaces.
    const std::string cell(trim(value.get_ref<const std::string&>()));
    if (lists.contains(name) && opens_as_json(cell)) {
      value = parse_literal(cell, concat(in_quotes(name)));
    } else if (cell.empty() && name != "question") {
      value = nullptr;
    } else if (name == "id" && cell.ends_with(".0") &&
               cell.find_first_not_of("0123456789") == cell.size() - 2) {
      value = cell.substr(0, cell.size() - 2);  // A column of numbers with a gap in it is written as floats.
    } else if (!answers.contains(name)) {
      value = cell;
    }
  }
  const auto is_filled = [&](const char* name) {
    const Json* value = find_field(record, {name});
    return value != nullptr && (!value->is_string() || !value->get_ref<const std::string&>().empty());
  };
  require(is_filled("question") || is_filled("dialogue") || std::ranges::any_of(passage_names, is_filled),
          "the row has neither a question nor a passage; delete it if it holds totals or notes");
  return record;
}

/// Whether `record` is {column: [values]} or, as pandas writes by default, {column: {row number: value}}.
inline bool holds_columns(const Json& record) {
  const Json* questions = find_field(record, {"question"});
  return questions != nullptr && std::ranges::all_of(record, [&](const Json& column) {
           return column.is_structured() && column.type() == questions->type() &&
                  column.size() == questions->size();
         });
}

inline void each_record_of_columns(const Json& columns, const std::function<void(const Json&)>& visit) {
  const Json& questions = columns.at("question");
  std::vector<std::string> rows;
  for (const auto& row : questions.items()) rows.push_back(row.key());
  std::ranges::sort(rows, {},
                    [](const std::string& row) { return std::pair(row.size(), std::string_view(row)); });
  for (std::size_t i = 0; i < rows.size(); ++i) {
    Json record = Json::object();
    for (const auto& [name, column] : columns.items())
      record[name] = column.is_array() ? column[i] : column.value(rows[i], Json());
    visit(record);
  }
}

}  // namespace legere::detail

// ==== legere/data/recam.hpp
// One cloze record in the layout of ReCAM (Zheng et al. 2021): article, question, option_0 ..., label.

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace legere::detail {

inline bool has_options(const Json& record) {
  return find_field(record, {"options", "option_0", "option_1"}) != nullptr;
}

inline std::vector<std::string> read_options(const Json& record) {
  std::vector<std::string> options;
  if (find_field(record, {"options"}) != nullptr) {
    for (const Json& option : list_field(record, "options")) options.push_back(as_text(option, "options"));
    require(!options.empty(), "\"options\" is empty");
    return options;
  }
  const auto key = [&] { return "option_" + std::to_string(options.size()); };
  while (const Json* option = find_field(record, {key().c_str()})) options.push_back(as_text(*option, key()));
  // An option past a gap in the numbers would be lost, and would shift the label.
  for (const auto& field : record.items()) {
    if (!field.key().starts_with("option_") || field.value().is_null()) continue;
    const std::optional<std::size_t> number = to_index(field.key().substr(field.key().find('_') + 1));
    if (number && *number >= options.size()) fail("there is \"", field.key(), "\" but no \"", key(), "\"");
  }
  return options;
}

/// Test splits leave the label out, or give it as null, "" or (in Hugging Face's data sets) -1.
inline std::optional<std::size_t> read_label(const Json& record, std::size_t options) {
  const Json* label = find_field(record, {"label"});
  if (label == nullptr || *label == -1 || *label == "-1" || as_text(*label, "label").empty())
    return std::nullopt;
  const std::size_t index = as_index(*label, "label");
  require(index < options, "the label is ", index, " but the ", options, " options count from 0");
  return index;
}

}  // namespace legere::detail

// ==== legere/data/squad.hpp
// The gold answers of one question, as SQuAD, Hugging Face's exports of it and MRQA write them, and
// where its answers may lie.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

namespace legere::detail {

/// Adds "text", {"text", "answer_start"}, {"text": [...], "answer_start": [...]}, or a list of these.
inline void append_answers(std::vector<GoldAnswer>& answers, const Json& value) {
  const auto add = [&](const Json& text, const Json* start) {
    GoldAnswer& answer = answers.emplace_back(GoldAnswer{.text = as_text(text, "answers")});
    // Beside an empty text, exporters write 0 or -1 for want of a position.
    if (start != nullptr && !start->is_null() && !answer.text.empty())
      answer.start = as_index(*start, "answer_start");
  };
  if (value.is_array()) {
    for (const Json& answer : value) append_answers(answers, answer);
    return;
  }
  if (!value.is_object()) return add(value, nullptr);
  const Json& texts = required_field(value, {"text"});
  const Json* starts = find_field(value, {"answer_start"});
  if (!texts.is_array()) return add(texts, starts);
  require(starts == nullptr || (starts->is_array() && starts->size() == texts.size()),
          "\"answer_start\" should be a list as long as \"text\"");
  for (std::size_t i = 0; i < texts.size(); ++i) add(texts[i], starts != nullptr ? &(*starts)[i] : nullptr);
}

/// MRQA's first detected answer, whose span includes its last character. Hugging Face's export
/// has {"text": [...], "char_spans": [{"start": [...], "end": [...]}]} for [{"text", "char_spans": [[a,
/// b]]}].
inline GoldAnswer first_detected(const Json& detected, std::string_view passage) {
  const bool exported = detected.is_object();
  const auto field = [&](const char* key) -> const Json& {
    return exported ? detected.at(key).at(0) : detected.at(0).at(key);
  };
  const auto edge = [&](const char* key, std::size_t side) {
    const Json& spans = field("char_spans");
    return as_index(exported ? spans.at(key).at(0) : spans.at(0).at(side), "char_spans");
  };
  GoldAnswer answer{as_text(field("text"), "text"), edge("start", 0)};
  // Some of MRQA's sets found their answers whatever the case, and give the text as it was sought.
  const std::size_t begin = byte_after_code_points(passage, *answer.start);
  const std::size_t end = byte_after_code_points(passage, edge("end", 1) + 1);
  if (begin < end && end != std::string_view::npos) {
    const std::string_view found = passage.substr(begin, end - begin);
    if (squad::answer_words(found) == squad::answer_words(answer.text)) answer.text = found;
  }
  return answer;
}

/// `answers`, or what a flat export has in its place. Null if there is neither.
inline Json gathered_answers(const Json& record) {
  const Json* texts = find_field(record, {"answers", "answers.text"});
  if (texts == nullptr) {
    texts = find_field(record, {"answer", "answer_text"});
    if (texts == nullptr || !(texts->is_number() || texts->is_string()) || as_text(*texts, "answer").empty())
      return {};
  }
  const Json* starts = find_field(record, {"answers.answer_start", "answer_start"});
  const bool bare =
      texts->is_primitive() || (texts->is_array() && std::ranges::all_of(*texts, &Json::is_primitive));
  return starts != nullptr && bare && !texts->empty() ? Json{{"text", *texts}, {"answer_start", *starts}}
                                                      : *texts;
}

inline std::optional<std::vector<GoldAnswer>> read_answers(const Json& record, std::string_view passage) {
  const Json given = gathered_answers(record);
  std::vector<GoldAnswer> answers;
  if (!given.is_null()) append_answers(answers, given);
  // MRQA lists bare texts to score against, and says apart from them where one stands.
  const Json* detected = find_field(record, {"detected_answers"});
  if (detected != nullptr &&
      !(detected->is_object() ? required_field(*detected, {"text"}) : *detected).empty()) {
    GoldAnswer first =
        reading_json("\"detected_answers\"", [&] { return first_detected(*detected, passage); });
    std::erase_if(answers, [&](const GoldAnswer& answer) { return answer.text == first.text; });
    answers.insert(answers.begin(), std::move(first));
  }

  const Json* flag = find_field(record, {"is_impossible"});
  if (flag == nullptr) return !given.is_null() || !answers.empty() ? std::optional(answers) : std::nullopt;
  if (*flag == true || *flag == 1 || *flag == "1" || *flag == "true" || *flag == "True" || *flag == "TRUE") {
    require(std::ranges::all_of(answers, [](const GoldAnswer& answer) { return answer.text.empty(); }),
            "\"is_impossible\" is true, yet there are answers");
    return std::vector<GoldAnswer>();
  }
  // Said to be answerable, so an empty list withholds the answers and must not become "no answer".
  return answers.empty() ? std::nullopt : std::optional(answers);
}

/// "boundaries": [[start, end], ...]
inline std::vector<TextRange> read_boundaries(const Json& record) {
  if (find_field(record, {"boundaries"}) == nullptr) return {};
  std::vector<TextRange> boundaries;
  for (const Json& pair : list_field(record, "boundaries")) {
    require(pair.is_array() && pair.size() == 2, "\"boundaries\" should be a list of [start, end] pairs");
    boundaries.push_back({as_index(pair[0], "boundaries"), as_index(pair[1], "boundaries")});
  }
  return boundaries;
}

}  // namespace legere::detail

// ==== legere/data/read.hpp
// Reading data sets: ReCAM, SQuAD (nested or flat), MRQA and Doc2Dial, in JSON or as a table. The layout is
// found from the fields.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

namespace legere {

using Examples = std::variant<std::vector<ClozeExample>, std::vector<SpanExample>>;

/// Reads a file's examples in its order, a piece at a time: cloze if they have options, else span.
class ExampleReader {
 public:
  /// "-" is standard input. `documents` is Doc2Dial's file of documents, which other data sets do not need.
  /// With `on_fault`, a question that cannot be read is told of and left out, where otherwise it throws.
  explicit ExampleReader(const std::filesystem::path& file, std::filesystem::path documents = {},
                         std::function<void(const std::string& message)> on_fault = {})
      : text_(file), documents_(std::move(documents)), on_fault_(std::move(on_fault)) {}

  /// Those in about `bytes` of JSON lines, or fewer if a pipe pauses. Other layouts come at once.
  /// Nothing at the end.
  std::optional<Examples> next(std::size_t bytes = at_once) {
    while (!text_.at_end() && cloze_.empty() && span_.empty()) add_piece(text_.next(bytes));
    require(position_ > 0, text_.name(), ": holds no examples");
    passages_.clear();
    if (!cloze_.empty()) return std::exchange(cloze_, {});
    if (!span_.empty()) return std::exchange(span_, {});
    return std::nullopt;
  }

  bool at_end() const { return text_.at_end(); }

 private:
  void add_piece(const detail::TextReader::Piece& piece) {
    if (piece.line > 1 || detail::opens_as_json(piece.text) || detail::is_blank(piece.text)) {
      detail::JsonSlice(text_.name(), piece.text, piece.line)
          .each_record(
              [&](const detail::JsonSlice& slice, const Json& record) { add_record(slice, record); });
      return;
    }
    const auto add_row = [&](const std::string& where, const Json& row) {
      where_ = where;
      add_or_tell([&] { add_question(detail::record_of_row(row)); });
    };
    if (detail::each_table_record(text_.name(), piece.text, add_row, detail::names_questions)) return;
    fail(text_.name(), ":1: neither JSON nor a table with a \"question\" column; it starts with ",
         detail::in_quotes(trim(piece.text)));
  }

  void add_record(const detail::JsonSlice& slice, const Json& record) {
    where_ = slice.where();
    if (record.contains("question") || !detail::Doc2Dial::holds_dialogues(record)) return add_group(record);
    require(!documents_.empty(), where_,
            ": Doc2Dial dialogues need their documents too (doc2dial_doc.json; --docs in the program)");
    detail::reading_at(where_, [&] { require_one_task(false); });
    if (!doc2dial_) doc2dial_.emplace(documents_);
    const std::size_t before = span_.size();
    doc2dial_->read_dialogues(slice, record, span_);
    position_ += span_.size() - before;
  }

  const Json& list_in(const Json& record, const char* key) const {
    return detail::reading_at(where_, [&]() -> const Json& { return detail::list_field(record, key); });
  }

  /// SQuAD nests data > paragraphs > qas, and a file may start at any of those levels.
  void add_group(const Json& record) {
    if (detail::holds_columns(record))
      return detail::each_record_of_columns(
          record, [&](const Json& row) { add_or_tell([&] { add_question(row); }); });
    if (record.contains("question") || record.contains("dialogue"))
      return add_or_tell([&] { add_question(record); });
    if (record.contains("qas")) {
      std::optional<SharedText> context;
      for (const Json& question : list_in(record, "qas"))
        add_or_tell([&] { add_question(question, record, context); });
      return;
    }
    for (const char* key : {"data", "paragraphs"}) {
      if (!record.contains(key)) continue;
      for (const Json& child : list_in(record, key)) add_group(child);
      return;
    }
    if (record.contains("header")) return;  // MRQA's first line.
    require(!record.contains("doc_data"), where_,
            ": these are Doc2Dial's documents; the examples are in its dialogues");
    add_or_tell([&] {
      for (const auto& field : record.items()) {
        if (detail::names_questions(field.key())) return add_question(detail::with_plain_names(record));
      }
      fail("no \"question\" field");
    });
  }

  void add_or_tell(const std::function<void()>& add) {
    try {
      detail::reading_at(where_, add);
    } catch (const Error& error) {
      if (!on_fault_) throw;
      on_fault_(error.what());
    }
    ++position_;
  }

  void add_question(const Json& record) {
    std::optional<SharedText> context;
    add_question(record, record, context);
  }

  /// `context` is read from `paragraph` by its first question, so that an error has an id to name.
  void add_question(const Json& record, const Json& paragraph, std::optional<SharedText>& context) {
    const std::string id = detail::id_of(record, position_);
    const bool is_cloze = detail::has_options(record);
    require_one_task(is_cloze);
    detail::naming_example(id, [&] {
      const Json* turns = detail::find_field(record, {"dialogue"});
      const bool asks = turns == nullptr || detail::find_field(record, {"question"}) != nullptr;
      std::string question = asks ? detail::text_field(record, {"question"}) : "";
      const bool lists_documents = !is_cloze &&
                                   detail::find_field(paragraph, detail::passage_names) == nullptr &&
                                   detail::find_field(record, {"contexts"}) != nullptr;
      std::vector<Document> documents = lists_documents ? read_documents(record) : std::vector<Document>{};
      if (!context || lists_documents)
        context = lists_documents ? documents.front().text : passage(paragraph);
      const Json* named = detail::find_field(record, {"domain", "subset"});
      const std::string domain = named != nullptr && named->is_string() ? named->get<std::string>() : "";
      if (is_cloze) {
        std::vector<std::string> options = detail::read_options(record);
        const std::optional<std::size_t> label = detail::read_label(record, options.size());
        cloze_.push_back({id, std::move(question), *context, std::move(options), label, domain});
        return;
      }
      SpanExample example{id, std::move(question), *context, detail::read_answers(record, *context)};
      if (!asks || (turns != nullptr && detail::is_dialogue(*turns)))
        example.dialogue = detail::read_dialogue(detail::list_field(record, "dialogue"));
      example.boundaries = lists_documents ? documents.front().boundaries : detail::read_boundaries(record);
      if (lists_documents) example.other_documents.assign(documents.begin() + 1, documents.end());
      example.domain = domain;
      span_.push_back(std::move(example));
    });
  }

  /// "contexts" lists texts, or records with a passage and its boundaries.
  std::vector<Document> read_documents(const Json& record) {
    std::vector<Document> documents;
    for (const Json& entry : detail::list_field(record, "contexts")) {
      documents.push_back(entry.is_object() ? Document{passage(entry), detail::read_boundaries(entry)}
                                            : Document{shared(detail::as_text(entry, "contexts"))});
    }
    require(!documents.empty(), "\"contexts\" is empty");
    return documents;
  }

  void require_one_task(bool is_cloze) {
    if (!is_cloze_) is_cloze_ = is_cloze;
    require(is_cloze_ == is_cloze, "questions with and without options are mixed");
  }

  /// Flat files repeat a passage for each of its questions; it is kept once.
  SharedText shared(const SharedText& text) { return passages_.try_emplace(text.view(), text).first->second; }
  SharedText passage(const Json& record) { return shared(detail::text_field(record, detail::passage_names)); }

  detail::TextReader text_;
  std::filesystem::path documents_;
  std::function<void(const std::string&)> on_fault_;
  std::optional<detail::Doc2Dial> doc2dial_;
  std::string where_;         ///< Of the record at hand.
  std::size_t position_ = 0;  ///< Of the next question in the file.
  std::optional<bool> is_cloze_;
  std::unordered_map<std::string_view, SharedText> passages_;
  std::vector<ClozeExample> cloze_;
  std::vector<SpanExample> span_;
};

namespace detail {

template <class Example>
std::vector<Example> examples_of_kind(Examples examples, const std::filesystem::path& file,
                                      std::string_view complaint) {
  require(std::holds_alternative<std::vector<Example>>(examples), input_name(file), ": ", complaint);
  return std::get<std::vector<Example>>(std::move(examples));
}

}  // namespace detail

/// All of them, as ExampleReader reads them.
inline Examples read_examples(const std::filesystem::path& file,
                              const std::filesystem::path& documents = {}) {
  return ExampleReader(file, documents).next().value();
}

inline std::vector<ClozeExample> read_cloze(const std::filesystem::path& file) {
  return detail::examples_of_kind<ClozeExample>(
      read_examples(file), file, R"(not cloze data: the questions have no "options" or "option_0")");
}

inline std::vector<SpanExample> read_span(const std::filesystem::path& file,
                                          const std::filesystem::path& documents = {}) {
  return detail::examples_of_kind<SpanExample>(read_examples(file, documents), file,
                                               "not span data: the questions have options");
}

}  // namespace legere

// ==== legere/checkpoint/config.hpp
// A file of settings in a checkpoint folder (config.json, legere.json), read with checks that name the key.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

namespace legere {

class Config {
 public:
  /// No settings at all.
  Config() = default;

  /// A released config.json has about a kilobyte.
  explicit Config(const std::filesystem::path& file, std::size_t limit = 16 << 20)
      : source_(file.string()), values_(read_json(file, limit)) {
    require(values_.is_object(), source_, ": expected a JSON object");
  }

  const std::string& source() const { return source_; }
  const Json& values() const { return values_; }

  /// Null counts as absent.
  template <class T>
  std::optional<T> find(const std::string& key) const {
    const auto found = values_.find(key);
    if (found == values_.end() || found->is_null()) return std::nullopt;
    return reading_json(source_ + ": " + key, [&] { return found->template get<T>(); });
  }

  template <class T>
  T get(const std::string& key, T fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  std::int64_t size(const std::string& key, std::int64_t fallback, std::int64_t least = 1,
                    std::int64_t most = 1 << 24) const {
    const double value = get(key, static_cast<double>(fallback));
    require(value >= least && value <= most && value == static_cast<std::int64_t>(value), source_, ": ", key,
            " must be a whole number from ", least, " to ", most, ", not ", value);
    return static_cast<std::int64_t>(value);
  }

  /// For legere's own files.
  void require_format(int newest) const {
    const auto format = size("format", newest);
    require(format <= newest, source_, ": has format ", format,
            ", from a newer legere; this one reads up to ", newest);
  }

  double rate(const std::string& key, double fallback) const {
    const double value = get(key, fallback);
    require(value >= 0 && value < 1, source_, ": ", key, " must be at least 0 and below 1, not ", value);
    return value;
  }

 private:
  std::string source_;
  Json values_ = Json::object();
};

}  // namespace legere

// ==== legere/nn/architecture.hpp
// Everything that tells one encoder family from another: sizes, small choices, and tensor names.
// The layers are built from this description, so a family needs no code of its own.

#include <optional>
#include <string>
#include <vector>

namespace legere {

/// An encoder's sizes. As a template argument, a 0 stands for the family's usual value.
struct Shape {
  Index layers = 0;
  Index hidden = 0;
  Index heads = 0;
  Index feed_forward = 0;
  Index embedding = 0;
  Index vocabulary = 0;
  Index positions = 0;
  Index token_types = 0;

  /// For a cased or multilingual model, as in Bert<Base.with_vocabulary(28996)>.
  constexpr Shape with_vocabulary(Index size) const {
    Shape shape = *this;
    shape.vocabulary = size;
    return shape;
  }

  friend constexpr bool operator==(const Shape&, const Shape&) = default;
};

namespace nn {

/// The stems of a block's tensors, after the block's own stem.
struct BlockNames {
  std::string query{}, key{}, value{}, attention_output{}, attention_norm{}, up{}, down{}, output_norm{};
};

/// The family's masked-LM head:  decoder(norm(activation(dense x))) + bias.
struct MaskedLmLayout {
  std::string dense{}, norm{}, decoder{}, bias{};
  Activation activation = Activation::gelu;
};

struct Architecture {
  std::string model_type{};    ///< Also the prefix of the encoder's tensor names.
  std::string class_prefix{};  ///< Of its classes in transformers, as in "Electra" + "ForMaskedLM".
  Shape shape{};
  Activation activation = Activation::gelu;
  double norm_epsilon = 1e-12;
  double initial_deviation = 0.02;
  Index first_position = 0;

  // A dropout that a family does not have is absent, which is not the same as a rate of 0: a rate given for
  // training replaces those that are present.
  double embedding_dropout = 0;
  double attention_dropout = 0;
  std::optional<double> attention_output_dropout{};
  std::optional<double> feed_forward_dropout{};
  std::optional<double> span_dropout{};

  std::string projection{};  ///< From the embedding size to the hidden size; empty if there is none.
  /// One for each block, in the order of use. Equal stems share their parameters.
  std::vector<std::string> block_stems{};
  BlockNames block{};
  MaskedLmLayout masked_lm{};
  bool tied_decoder = true;

  std::string in_encoder(const std::string& name) const { return model_type + "." + name; }
  std::string word_table() const { return in_encoder("embeddings.word_embeddings.weight"); }
  Index max_length() const { return shape.positions - first_position; }
};

}  // namespace nn
}  // namespace legere

// ==== legere/encoders/encoder.hpp
// The encoder axis: a policy turns a config.json into an Architecture.

#include <concepts>
#include <functional>
#include <string>

namespace legere {

template <class T>
concept Encoder = requires(const T& encoder, const Config& config) {
  { encoder.describe(config) } -> std::same_as<nn::Architecture>;
};

struct AnyEncoder {
  std::function<nn::Architecture(const Config&)> describe{};

  template <Encoder E>
  static AnyEncoder of(const E& encoder) {
    return {[encoder](const Config& config) { return encoder.describe(config); }};
  }
};

}  // namespace legere

// ==== legere/encoders/family.hpp
// What the built-in encoders share: BERT's config keys and tensor names, and sizes fixed at compile time.

#include <array>
#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace legere {

// The published sizes, as in Electra<Large>.
// NOLINTBEGIN(readability-identifier-naming): they stand among type names.
inline constexpr Shape Small{.layers = 12, .hidden = 256, .heads = 4, .feed_forward = 1024, .embedding = 128};
inline constexpr Shape Distilled{.layers = 6, .hidden = 768, .heads = 12, .feed_forward = 3072};
inline constexpr Shape Base{.layers = 12, .hidden = 768, .heads = 12, .feed_forward = 3072};
inline constexpr Shape Large{.layers = 24, .hidden = 1024, .heads = 16, .feed_forward = 4096};
inline constexpr Shape XLarge{.layers = 24, .hidden = 2048, .heads = 16, .feed_forward = 8192};
inline constexpr Shape XXLarge{.layers = 12, .hidden = 4096, .heads = 64, .feed_forward = 16384};
// NOLINTEND(readability-identifier-naming)

namespace family {

enum class Projection : std::uint8_t { never, if_sizes_differ, always };

/// The facts about a family that sizes depend on.
struct Traits {
  std::string_view model_type{};
  std::string_view class_prefix{};
  Shape usual{};  ///< What transformers assumes of a config that is silent.
  Projection projection = Projection::never;
  bool shares_blocks = false;

  /// `shape` with its zeros filled in. Only a family that always projects has an embedding size of its own.
  constexpr Shape complete(Shape shape) const {
    if (shape.embedding == 0)
      shape.embedding = projection == Projection::always ? usual.embedding : shape.hidden;
    if (shape.vocabulary == 0) shape.vocabulary = usual.vocabulary;
    if (shape.positions == 0) shape.positions = usual.positions;
    if (shape.token_types == 0) shape.token_types = usual.token_types;
    return shape;
  }

  constexpr bool projects(const Shape& shape) const {
    return projection == Projection::always || shape.embedding != shape.hidden;
  }

  /// Without a head.
  constexpr Index parameter_count(const Shape& s) const {
    const auto linear = [](Index inputs, Index outputs) { return (inputs + 1) * outputs; };
    const Index embedding = (s.vocabulary + s.positions + s.token_types + 2) * s.embedding;
    const Index block = 4 * linear(s.hidden, s.hidden) + linear(s.hidden, s.feed_forward) +
                        linear(s.feed_forward, s.hidden) + 4 * s.hidden;
    return embedding + (projects(s) ? linear(s.embedding, s.hidden) : 0) +
           (shares_blocks ? 1 : s.layers) * block;
  }
};

inline constexpr Index most_blocks = 512;

inline Activation read_activation(const Config& config, const std::string& key, const std::string& fallback) {
  const std::string name = config.get(key, fallback);
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  require(name == "relu", config.source(), ": ", key, " is \"", name,
          "\"; legere has gelu, gelu_new and relu");
  return Activation::relu;
}

/// stem + "0.", stem + "1.", and so on.
inline std::vector<std::string> numbered(const std::string& stem, Index count) {
  std::vector<std::string> stems;
  stems.reserve(count);
  for (Index i = 0; i < count; ++i) stems.push_back(concat(stem, i, "."));
  return stems;
}

/// The keys that every family spells alike.
inline nn::Architecture describe_common(const Config& config, const Traits& traits) {
  for (const char* key : {"is_decoder", "add_cross_attention"}) {
    require(!config.get(key, false), config.source(), ": ", key, " is set, but legere runs only encoders");
  }
  const auto positions = config.get<std::string>("position_embedding_type", "absolute");
  require(positions == "absolute", config.source(), ": position_embedding_type is \"", positions,
          "\"; legere has only \"absolute\"");
  return {.model_type = std::string(traits.model_type),
          .class_prefix = std::string(traits.class_prefix),
          .shape = {.vocabulary = config.size("vocab_size", traits.usual.vocabulary),
                    .positions = config.size("max_position_embeddings", 512)},
          .initial_deviation = config.get("initializer_range", 0.02),
          .tied_decoder = config.get("tie_word_embeddings", true)};
}

/// BERT's keys and names, from which ELECTRA, RoBERTa and ALBERT differ in a few places.
inline nn::Architecture describe_like_bert(const Config& config, const Traits& traits,
                                           const std::string& usual_activation = "gelu",
                                           double usual_dropout = 0.1) {
  nn::Architecture a = describe_common(config, traits);
  a.shape.layers = config.size("num_hidden_layers", traits.usual.layers, 1, most_blocks);
  a.shape.hidden = config.size("hidden_size", traits.usual.hidden);
  a.shape.heads = config.size("num_attention_heads", traits.usual.heads);
  a.shape.feed_forward = config.size("intermediate_size", traits.usual.feed_forward);
  a.shape.embedding = traits.projection == Projection::never
                          ? a.shape.hidden
                          : config.size("embedding_size", traits.usual.embedding);
  a.shape.token_types = config.size("type_vocab_size", 2);
  a.activation = read_activation(config, "hidden_act", usual_activation);
  a.norm_epsilon = config.rate("layer_norm_eps", 1e-12);
  a.embedding_dropout = config.rate("hidden_dropout_prob", usual_dropout);
  a.attention_dropout = config.rate("attention_probs_dropout_prob", usual_dropout);
  a.attention_output_dropout = a.embedding_dropout;
  a.feed_forward_dropout = a.embedding_dropout;
  a.block_stems = numbered("encoder.layer.", a.shape.layers);
  a.block = {.query = "attention.self.query",
             .key = "attention.self.key",
             .value = "attention.self.value",
             .attention_output = "attention.output.dense",
             .attention_norm = "attention.output.LayerNorm",
             .up = "intermediate.dense",
             .down = "output.dense",
             .output_norm = "output.LayerNorm"};
  return a;
}

inline void require_fixed_shape(const Config& config, const nn::Architecture& found, const Traits& traits,
                                const Shape& fixed) {
  constexpr std::array<std::pair<const char*, Index Shape::*>, 8> sizes{
      {{"layers", &Shape::layers},
       {"hidden", &Shape::hidden},
       {"heads", &Shape::heads},
       {"feed_forward", &Shape::feed_forward},
       {"embedding", &Shape::embedding},
       {"vocabulary", &Shape::vocabulary},
       {"positions", &Shape::positions},
       {"token_types", &Shape::token_types}}};
  for (const auto& [name, size] : sizes) {
    require(found.shape.*size == fixed.*size, config.source(), ": the checkpoint has ", name, " = ",
            found.shape.*size, ", but the pipeline's type fixes it at ", fixed.*size);
  }
  const std::set<std::string> distinct(found.block_stems.begin(), found.block_stems.end());
  require(!traits.shares_blocks || distinct.size() == 1, config.source(), ": the checkpoint has ",
          distinct.size(), " distinct blocks, but a fixed shape has one");
}

/// An encoder policy for a family, with the sizes S, or with the checkpoint's if S is empty.
template <class Family, Shape S>
struct Sized {
  static constexpr std::string_view name = Family::traits.model_type;
  static constexpr bool fixed = S != Shape{};
  /// These three are 0 unless the shape is fixed.
  static constexpr Shape shape = fixed ? Family::traits.complete(S) : Shape{};
  static constexpr Index parameter_count = fixed ? Family::traits.parameter_count(shape) : 0;
  static constexpr Index weight_bytes(DType type = DType::fp32) { return parameter_count * size_of(type); }

  static_assert(!fixed || (S.layers > 0 && S.hidden > 0 && S.heads > 0 && S.feed_forward > 0 &&
                           S.embedding >= 0 && S.vocabulary >= 0 && S.positions >= 0 && S.token_types >= 0),
                "A shape needs positive layers, hidden, heads and feed_forward, and no negative size.");
  static_assert(S.heads <= 0 || S.hidden % S.heads == 0, "The number of heads must divide the hidden size.");
  static_assert(Family::traits.projection != Projection::never || shape.embedding == shape.hidden,
                "Only ELECTRA and ALBERT can have an embedding size other than the hidden size.");

  static nn::Architecture describe(const Config& config) {
    const auto model_type = config.get<std::string>("model_type", "");
    require(model_type == name, config.source(), ": model_type is \"", model_type,
            "\", but the pipeline's encoder is \"", name, "\"");
    const nn::Architecture a = Family::describe(config);
    require(a.shape.hidden % a.shape.heads == 0, config.source(), ": ", a.shape.heads,
            " heads do not divide the hidden size ", a.shape.hidden);
    if constexpr (fixed) require_fixed_shape(config, a, Family::traits, shape);
    return a;
  }
};

}  // namespace family
}  // namespace legere

// ==== legere/encoders/albert.hpp
// ALBERT (Lan et al. 2020): narrow embeddings, and the same few blocks applied again and again.

namespace legere {
namespace family {

struct Albert {
  static constexpr Traits traits{.model_type = "albert",
                                 .class_prefix = "Albert",
                                 .usual = {12, 4096, 64, 16384, 128, 30000, 512, 2},
                                 .projection = Projection::always,
                                 .shares_blocks = true};

  static nn::Architecture describe(const Config& config) {
    nn::Architecture a = describe_like_bert(config, traits, "gelu_new", 0);
    a.projection = "encoder.embedding_hidden_mapping_in";
    a.feed_forward_dropout.reset();

    // Each layer runs all the blocks of its group. Released models have one group of one block.
    const Index groups = config.size("num_hidden_groups", 1, 1, a.shape.layers);
    const Index blocks_in_group = config.size("inner_group_num", 1, 1, most_blocks / a.shape.layers);
    a.block_stems.clear();
    for (Index layer = 0; layer < a.shape.layers; ++layer) {
      const Index group = layer * groups / a.shape.layers;
      const auto stems =
          numbered(concat("encoder.albert_layer_groups.", group, ".albert_layers."), blocks_in_group);
      a.block_stems.append_range(stems);
    }
    a.block = {.query = "attention.query",
               .key = "attention.key",
               .value = "attention.value",
               .attention_output = "attention.dense",
               .attention_norm = "attention.LayerNorm",
               .up = "ffn",
               .down = "ffn_output",
               .output_norm = "full_layer_layer_norm"};
    a.masked_lm = {.dense = "predictions.dense",
                   .norm = "predictions.LayerNorm",
                   .decoder = "predictions.decoder",
                   .bias = "predictions.bias",
                   .activation = a.activation};
    return a;
  }
};

}  // namespace family

template <Shape S = Shape{}>
struct Albert : family::Sized<family::Albert, S> {};

}  // namespace legere

// ==== legere/encoders/bert.hpp
// BERT (Devlin et al. 2019), and the models that share its layout, such as MiniLM.

namespace legere {
namespace family {

struct Bert {
  static constexpr Traits traits{
      .model_type = "bert", .class_prefix = "Bert", .usual = {12, 768, 12, 3072, 768, 30522, 512, 2}};

  static nn::Architecture describe(const Config& config) {
    nn::Architecture a = describe_like_bert(config, traits);
    a.masked_lm = {.dense = "cls.predictions.transform.dense",
                   .norm = "cls.predictions.transform.LayerNorm",
                   .decoder = "cls.predictions.decoder",
                   .bias = "cls.predictions.bias",
                   .activation = a.activation};
    return a;
  }
};

}  // namespace family

template <Shape S = Shape{}>
struct Bert : family::Sized<family::Bert, S> {};

}  // namespace legere

// ==== legere/encoders/distilbert.hpp
// DistilBERT (Sanh et al. 2019): half of BERT's layers and no token types, under names of its own.

namespace legere {
namespace family {

struct DistilBert {
  static constexpr Traits traits{.model_type = "distilbert",
                                 .class_prefix = "DistilBert",
                                 .usual = {6, 768, 12, 3072, 768, 30522, 512, 0}};

  static nn::Architecture describe(const Config& config) {
    nn::Architecture a = describe_common(config, traits);
    a.shape.layers = config.size("n_layers", traits.usual.layers, 1, most_blocks);
    a.shape.hidden = config.size("dim", traits.usual.hidden);
    a.shape.heads = config.size("n_heads", traits.usual.heads);
    a.shape.feed_forward = config.size("hidden_dim", traits.usual.feed_forward);
    a.shape.embedding = a.shape.hidden;
    a.activation = read_activation(config, "activation", "gelu");
    a.embedding_dropout = config.rate("dropout", 0.1);
    a.attention_dropout = config.rate("attention_dropout", 0.1);
    a.feed_forward_dropout = a.embedding_dropout;
    a.span_dropout = config.rate("qa_dropout", 0.1);
    a.block_stems = numbered("transformer.layer.", a.shape.layers);
    a.block = {.query = "attention.q_lin",
               .key = "attention.k_lin",
               .value = "attention.v_lin",
               .attention_output = "attention.out_lin",
               .attention_norm = "sa_layer_norm",
               .up = "ffn.lin1",
               .down = "ffn.lin2",
               .output_norm = "output_layer_norm"};
    a.masked_lm = {.dense = "vocab_transform",
                   .norm = "vocab_layer_norm",
                   .decoder = "vocab_projector",
                   .bias = "vocab_projector.bias",
                   .activation = a.activation};
    return a;
  }
};

}  // namespace family

template <Shape S = Shape{}>
struct DistilBert : family::Sized<family::DistilBert, S> {};

}  // namespace legere

// ==== legere/encoders/electra.hpp
// ELECTRA (Clark et al. 2020): BERT with embeddings that may be narrower, trained to spot replaced tokens.

namespace legere {
namespace family {

struct Electra {
  static constexpr Traits traits{.model_type = "electra",
                                 .class_prefix = "Electra",
                                 .usual = {12, 256, 4, 1024, 128, 30522, 512, 2},
                                 .projection = Projection::if_sizes_differ};

  static nn::Architecture describe(const Config& config) {
    nn::Architecture a = describe_like_bert(config, traits);
    // The config decides, never the file: a file may hold a projection that its model does not use.
    if (traits.projects(a.shape)) a.projection = "embeddings_project";
    a.masked_lm = {.dense = "generator_predictions.dense",
                   .norm = "generator_predictions.LayerNorm",
                   .decoder = "generator_lm_head",
                   .bias = "generator_lm_head.bias"};
    return a;
  }
};

}  // namespace family

template <Shape S = Shape{}>
struct Electra : family::Sized<family::Electra, S> {};

}  // namespace legere

// ==== legere/encoders/roberta.hpp
// RoBERTa (Liu et al. 2019): BERT with one token type, and positions that count on from the padding id.

namespace legere {
namespace family {

struct Roberta {
  static constexpr Traits traits{
      .model_type = "roberta", .class_prefix = "Roberta", .usual = {12, 768, 12, 3072, 768, 50265, 514, 1}};

  static nn::Architecture describe(const Config& config) {
    nn::Architecture a = describe_like_bert(config, traits);
    a.first_position = config.size("pad_token_id", 1, 0) + 1;
    a.masked_lm = {.dense = "lm_head.dense",
                   .norm = "lm_head.layer_norm",
                   .decoder = "lm_head.decoder",
                   .bias = "lm_head.bias"};
    return a;
  }
};

}  // namespace family

template <Shape S = Shape{}>
struct Roberta : family::Sized<family::Roberta, S> {};

}  // namespace legere

// ==== legere/nn/arena.hpp
// Memory for activations: handed out by moving a cursor, and taken back by resetting it. Blocks are kept,
// so a steady step allocates nothing.

#include <algorithm>
#include <vector>

namespace legere::nn {

class Arena {
  struct Cursor {
    std::size_t block = 0;
    Index used = 0;
  };

 public:
  explicit Arena(const Device& device) : device_(&device) {}

  Tensor take(DType type, Index rows, Index columns) {
    const Index bytes = round_up(std::max<Index>(rows * columns, 1) * size_of(type), alignment);
    if (cursor_.used > 0 && cursor_.used + bytes > blocks_[cursor_.block].bytes)
      cursor_ = {cursor_.block + 1, 0};
    if (cursor_.block == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[cursor_.block];
    if (block.bytes < bytes) {
      block = {};  // Nothing lives in it; free it before its replacement is allocated.
      const Index size = std::max(bytes, block_bytes);
      block = {device_->allocate(size), size};
    }
    void* data = static_cast<std::byte*>(block.storage.get()) + cursor_.used;
    cursor_.used += bytes;
    return {data, type, rows, columns, columns};
  }

  /// Takes back, at its end, all that was handed out during its life.
  class Scope {
   public:
    explicit Scope(Arena& arena, bool active = true)
        : arena_(active ? &arena : nullptr), start_(arena.cursor_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (arena_ != nullptr) arena_->cursor_ = start_;
    }

   private:
    Arena* arena_;
    Cursor start_;
  };

 private:
  struct Block {
    Buffer storage;
    Index bytes = 0;
  };

  static constexpr Index alignment = 256;
  /// Large enough that the unused ends of blocks are a small share. Pages never touched cost no host memory.
  static constexpr Index block_bytes = Index{128} << 20;

  const Device* device_;
  std::vector<Block> blocks_;
  Cursor cursor_;
};

}  // namespace legere::nn

// ==== legere/core/spares.hpp
// Working memory that serves again. The system clears each fresh page, which can take longer than the work.

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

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

// ==== legere/nn/parameter_table.hpp
// The list of a model's parameters: their names in a checkpoint, shapes and roles. It holds no values.

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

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

// ==== legere/nn/parameters.hpp
// The values of a model's parameters on a device, in two forms: packed for prediction, and flat for training.

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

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

// ==== legere/nn/pass.hpp
// What every layer is handed during one pass over one batch, and the contract that layers share.

#include <concepts>
#include <optional>
#include <span>

namespace legere::nn {

/// Whose rows a matrix holds.
struct RowLayout {
  Segments segments{};
  Tensor identities{};  ///< int32 [1, rows]; see DropoutMask.
};

/// For each segment of queries, the tokens that it attends to. A token may stand in several segments.
struct KeyRows {
  Segments segments{};
  Tensor rows{};  ///< int32 [1, keys]
};

/// A batch on the device. Tokens are packed, never padded: the sequences lie one after another.
struct Batch {
  Tensor ids{};        ///< int32 [1, tokens], as are the next two.
  Tensor positions{};  ///< Rows of the position table.
  Tensor types{};
  RowLayout tokens{};
  Tensor read_rows{};  ///< int32 [1, rows that the head reads]. Absent when it reads them all.
  RowLayout read{};
  RowLayout sequences{};  ///< One row for each; for a model that fuses windows, for each set of windows.

  // Only for a model that fuses windows. Where k windows each have r rows that are read:
  Tensor across_rows{};  ///< int32; the read rows, ordered so that a token's k windows are neighbours.
  RowLayout across{};    ///< Those rows, in r segments of k.
  RowLayout fused{};     ///< One segment of r rows.

  // Only where copies of a question share a passage. Otherwise each segment attends to itself.
  KeyRows keys{};       ///< For the segments of `tokens`.
  KeyRows read_keys{};  ///< For those of `read`.
};

/// Activations: [rows, width], and whose they are.
struct Rows {
  Tensor values{};
  const RowLayout* layout = nullptr;
};

/// The randomness of one training step.
struct Noise {
  RandomKey key{};
  std::optional<double> rate{};  ///< In place of every layer's own dropout rate.
};

/// What a forward pass keeps of its activations, for a backward pass.
enum class Keep : std::uint8_t {
  nothing,
  block_inputs,  ///< The backward pass computes each block again: a third more time, and one block's memory.
  all,
};

class Pass {
 public:
  /// Without `noise`, dropout is off.
  Pass(const Device& device, std::span<const ParameterViews> parameters, Arena& arena, const Batch& batch,
       Keep keep, std::optional<Noise> noise)
      : device_(&device),
        parameters_(parameters),
        arena_(&arena),
        batch_(&batch),
        keep_(keep),
        noise_(noise) {}

  const Device& device() const { return *device_; }
  const Batch& batch() const { return *batch_; }
  Arena& arena() const { return *arena_; }
  bool keeps() const { return keep_ != Keep::nothing; }
  bool recomputes() const { return keep_ == Keep::block_inputs; }
  const ParameterViews& operator[](ParameterId id) const { return parameters_[id]; }

  /// Uninitialised, in the activation type.
  Tensor activations(Index rows, Index columns) const {
    return arena_->take(device_->info().activation_type, rows, columns);
  }
  Tensor like(Tensor other) const { return activations(other.rows, other.columns); }
  /// Uninitialised, in the master type.
  Tensor precise(Index rows, Index columns) const {
    return arena_->take(device_->info().master_type, rows, columns);
  }

  /// Each call is another site, numbered in the order of the forward pass.
  DropoutMask next_dropout(double rate, const RowLayout& rows) {
    if (!noise_) return {};
    return DropoutMask::make(noise_->rate.value_or(rate), noise_->key[sites_++], rows.identities);
  }
  /// A layer that runs again from the same site draws the same masks.
  std::uint64_t site() const { return sites_; }
  void go_to_site(std::uint64_t site) { sites_ = site; }

 private:
  const Device* device_;
  std::span<const ParameterViews> parameters_;
  Arena* arena_;
  const Batch* batch_;
  Keep keep_;
  std::optional<Noise> noise_;
  std::uint64_t sites_ = 0;
};

/// `forward` fills a cache that the caller owns. `backward` takes the gradient of the output, which it may
/// overwrite, adds to the gradients of its parameters, and returns the gradient of the input.
template <class T>
concept Layer = requires(const T& layer, Pass& pass, Rows x, Tensor d_y, typename T::Cache& cache) {
  { layer.forward(pass, x, cache) } -> std::same_as<Rows>;
  { layer.backward(pass, d_y, cache) } -> std::same_as<Tensor>;
};

}  // namespace legere::nn

// ==== legere/nn/linear.hpp
// A linear layer with an optional activation.
//
//     y = f(x Wᵀ + b)                 x [rows, inputs],  W [outputs, inputs]
//     d_z = d_y f'(x Wᵀ + b)          d_x = d_z W,   d_W += d_zᵀ x,   d_b += Σ_rows d_z

#include <string>
#include <vector>

namespace legere::nn {

/// The parameter named `suffix` under each stem.
inline std::vector<std::string> names_under(std::vector<std::string> stems, const std::string& suffix) {
  for (std::string& stem : stems) stem += suffix;
  return stems;
}

class Linear {
 public:
  using Cache = LinearArguments;

  /// Several stems give one layer with their outputs side by side. `outputs` counts them all.
  Linear(ParameterTable& table, const std::vector<std::string>& stems, Index inputs, Index outputs,
         Activation activation = Activation::none)
      : Linear(table, {.names = names_under(stems, ".weight"), .rows = outputs, .columns = inputs},
               {.names = names_under(stems, ".bias"), .role = Role::bias, .columns = outputs}, activation) {}

  Linear(ParameterTable& table, const Parameter& weight, const Parameter& bias,
         Activation activation = Activation::none)
      : weight_(table.declare(weight)),
        bias_(table.declare(bias)),
        outputs_(weight.rows),
        activation_(activation) {}

  /// The same layer with its output in the master type. Logits rounded to bf16 would tie.
  Linear as_logits() const {
    Linear layer = *this;
    layer.precise_ = true;
    return layer;
  }

  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    const Index rows = x.values.rows;
    const bool keeps_input_of_activation = pass.keeps() && activation_ != Activation::none;
    cache = {.x = x.values,
             .weight = &pass[weight_].operand,
             .bias = pass[bias_].value,
             .activation = activation_,
             .before_activation = keeps_input_of_activation ? pass.activations(rows, outputs_) : Tensor{},
             .y = precise_ ? pass.precise(rows, outputs_) : pass.activations(rows, outputs_)};
    pass.device().linear(cache);
    return {cache.y, x.layout};
  }

  /// With `add_to`, the input's gradient is added to that: where paths join, this saves a pass over memory.
  Tensor backward(Pass& pass, Tensor d_y, const Cache& cache, Tensor add_to = {}) const {
    const Tensor d_x = add_to ? add_to : pass.like(cache.x);
    pass.device().linear_backward(cache, {.y = d_y,
                                          .x = d_x,
                                          .add_to_x = static_cast<bool>(add_to),
                                          .weight = pass[weight_].gradient,
                                          .bias = pass[bias_].gradient});
    return d_x;
  }

 private:
  ParameterId weight_;
  ParameterId bias_;
  Index outputs_;
  Activation activation_;
  bool precise_ = false;
};

}  // namespace legere::nn

// ==== legere/nn/attention.hpp
// Multi-head attention with its four projections. Queries may be fewer rows than keys and values.
//
//     y = Output(dropout(softmax(Query(queries) Key(x)ᵀ / sqrt(hidden / heads))) Value(x))

#include <array>
#include <optional>
#include <string>

namespace legere::nn {

class Attention {
 public:
  struct Cache {
    Linear::Cache query, key_value, output;
    AttentionArguments mixing;
    Tensor key_rows;
  };

  Attention(ParameterTable& table, const Shape& shape, const std::string& stem, const BlockNames& names,
            std::optional<double> dropout)
      : hidden_(shape.hidden),
        heads_(shape.heads),
        dropout_(dropout),
        query_(table, {stem + names.query}, hidden_, hidden_),
        key_value_(table, {stem + names.key, stem + names.value}, hidden_, 2 * hidden_),
        output_(table, {stem + names.attention_output}, hidden_, hidden_) {}

  /// Without `keys`, each segment of the queries attends to its segment of x.
  Rows forward(Pass& pass, Rows queries, Rows x, Cache& cache, const KeyRows& keys = {}) const {
    const Tensor q = query_.forward(pass, queries, cache.query).values;
    key_value_.forward(pass, x, cache.key_value);
    cache.key_rows = keys.rows;
    cache.mixing = {.heads = heads_,
                    .queries = queries.layout->segments,
                    .keys = keys.rows ? keys.segments : x.layout->segments,
                    .q = q,
                    .dropout = dropout_ ? pass.next_dropout(*dropout_, *queries.layout) : DropoutMask{},
                    .log_sums = pass.keeps() ? pass.precise(heads_, q.rows) : Tensor{},
                    .y = pass.like(q),
                    .quantized = cache.query.weight->quantized};
    {
      const Arena::Scope gathered(pass.arena());
      pass.device().attention(with_keys(pass, cache));
    }
    return output_.forward(pass, {cache.mixing.y, queries.layout}, cache.output);
  }

  /// Adds to the gradients of the two inputs, which may be one tensor.
  void backward(Pass& pass, Tensor d_y, const Cache& cache, Tensor d_queries, Tensor d_x) const {
    const Tensor d_q = pass.like(cache.query.y);
    const Tensor d_kv = pass.like(cache.key_value.y);
    const Tensor d_mixed = output_.backward(pass, d_y, cache.output);
    const Tensor d_keys = cache.key_rows ? pass.activations(cache.key_rows.columns, d_kv.columns) : d_kv;
    pass.device().attention_backward(with_keys(pass, cache), {.y = d_mixed,
                                                              .q = d_q,
                                                              .k = d_keys.column_range(0, hidden_),
                                                              .v = d_keys.column_range(hidden_, hidden_)});
    if (cache.key_rows) {
      pass.device().zero(d_kv);
      pass.device().scatter_add(d_keys, {d_kv, cache.key_rows});
    }
    query_.backward(pass, d_q, cache.query, d_queries);
    key_value_.backward(pass, d_kv, cache.key_value, d_x);
  }

 private:
  /// Gathered keys and values are several times the tokens, so the backward pass gathers them again.
  AttentionArguments with_keys(Pass& pass, const Cache& cache) const {
    Tensor kv = cache.key_value.y;
    if (cache.key_rows) {
      kv = pass.activations(cache.key_rows.columns, kv.columns);
      pass.device().gather(std::array{Lookup{cache.key_value.y, cache.key_rows}}, kv);
    }
    AttentionArguments arguments = cache.mixing;
    arguments.k = kv.column_range(0, hidden_);
    arguments.v = kv.column_range(hidden_, hidden_);
    return arguments;
  }

  Index hidden_;
  Index heads_;
  std::optional<double> dropout_;
  Linear query_, key_value_, output_;
};

}  // namespace legere::nn

// ==== legere/nn/layer_norm.hpp
// LayerNorm, alone or closing a residual branch:  y = LayerNorm(dropout(branch) + residual).

#include <optional>
#include <string>

namespace legere::nn {

class LayerNorm {
 public:
  using Cache = NormArguments;

  /// `dropout` is the rate on the branch; a model that has no dropout there leaves it out.
  LayerNorm(ParameterTable& table, const std::string& stem, Index width, double epsilon,
            std::optional<double> dropout = {})
      : gain_(table.declare({.names = {stem + ".weight"}, .role = Role::gain, .columns = width})),
        shift_(table.declare({.names = {stem + ".bias"}, .role = Role::bias, .columns = width})),
        epsilon_(epsilon),
        dropout_(dropout) {}

  /// Writes to `y` if it is given. A pass that keeps its activations overwrites `branch` with the sum.
  Rows forward(Pass& pass, Rows branch, Cache& cache, Tensor residual = {}, Tensor y = {}) const {
    cache = {.x = branch.values,
             .residual = residual,
             .dropout = dropout_ ? pass.next_dropout(*dropout_, *branch.layout) : DropoutMask{},
             .gain = pass[gain_].value,
             .shift = pass[shift_].value,
             .epsilon = epsilon_,
             .statistics = pass.keeps() ? pass.precise(branch.values.rows, 2) : Tensor{},
             .y = y ? y : pass.like(branch.values)};
    pass.device().norm(cache);
    return {cache.y, branch.layout};
  }

  /// Returns the gradient of the branch, and turns `d_y` into the gradient of the residual.
  Tensor backward(Pass& pass, Tensor d_y, const Cache& cache) const {
    const Tensor d_branch = cache.residual || cache.dropout.enabled() ? pass.like(d_y) : Tensor{};
    pass.device().norm_backward(
        cache, {.y = d_y, .x = d_branch, .gain = pass[gain_].gradient, .shift = pass[shift_].gradient});
    return d_branch ? d_branch : d_y;
  }

 private:
  ParameterId gain_;
  ParameterId shift_;
  double epsilon_;
  std::optional<double> dropout_;
};

}  // namespace legere::nn

// ==== legere/nn/block.hpp
// One post-norm transformer block.
//
//     h = LayerNorm(x + dropout(Attention(x)))
//     y = LayerNorm(h + dropout(Down(activation(Up(h)))))
//
// A block that prunes computes only the rows that the head reads. All rows still serve as keys and values.

#include <array>
#include <string>

namespace legere::nn {

class Block {
 public:
  struct Cache {
    Tensor kept_rows;
    Attention::Cache attention;
    LayerNorm::Cache attention_norm, output_norm;
    Linear::Cache up, down;
  };

  Block(ParameterTable& table, const Architecture& a, const std::string& stem, bool prunes)
      : prunes_(prunes),
        attention_(table, a.shape, stem, a.block, a.attention_dropout),
        attention_norm_(table, stem + a.block.attention_norm, a.shape.hidden, a.norm_epsilon,
                        a.attention_output_dropout),
        up_(table, {stem + a.block.up}, a.shape.hidden, a.shape.feed_forward, a.activation),
        down_(table, {stem + a.block.down}, a.shape.feed_forward, a.shape.hidden),
        output_norm_(table, stem + a.block.output_norm, a.shape.hidden, a.norm_epsilon,
                     a.feed_forward_dropout) {}

  /// Unless the pass keeps its activations, the output overwrites x, and every block reuses the same memory.
  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    const Arena::Scope temporaries(pass.arena(), !pass.keeps());
    cache.kept_rows = prunes_ ? pass.batch().read_rows : Tensor{};
    Rows queries = x;
    if (cache.kept_rows) {
      queries = {pass.activations(cache.kept_rows.columns, x.values.columns), &pass.batch().read};
      pass.device().gather(std::array{Lookup{x.values, cache.kept_rows}}, queries.values);
    }
    const Tensor in_place = pass.keeps() ? Tensor{} : queries.values;
    Rows h;
    {
      const Arena::Scope attention_temporaries(pass.arena(), !pass.keeps());
      const Rows attended = attention_.forward(pass, queries, x, cache.attention,
                                               cache.kept_rows ? pass.batch().read_keys : pass.batch().keys);
      h = attention_norm_.forward(pass, attended, cache.attention_norm, queries.values, in_place);
    }
    const Rows fed = down_.forward(pass, up_.forward(pass, h, cache.up), cache.down);
    return output_norm_.forward(pass, fed, cache.output_norm, h.values,
                                pass.keeps() ? Tensor{} : x.values.row_range(0, h.values.rows));
  }

  /// `gradient` follows the residual path, and each branch adds to it within its last product.
  Tensor backward(Pass& pass, Tensor gradient, const Cache& cache) const {
    Tensor d_x = gradient;
    if (cache.kept_rows) {
      d_x = pass.like(cache.attention.key_value.x);
      pass.device().zero(d_x);
    }
    const Arena::Scope temporaries(pass.arena());
    const Tensor d_fed = output_norm_.backward(pass, gradient, cache.output_norm);
    up_.backward(pass, down_.backward(pass, d_fed, cache.down), cache.up, gradient);
    const Tensor d_attended = attention_norm_.backward(pass, gradient, cache.attention_norm);
    attention_.backward(pass, d_attended, cache.attention, gradient, d_x);
    if (cache.kept_rows) pass.device().scatter_add(gradient, {d_x, cache.kept_rows});
    return d_x;
  }

 private:
  bool prunes_;
  Attention attention_;
  LayerNorm attention_norm_;
  Linear up_, down_;
  LayerNorm output_norm_;
};

}  // namespace legere::nn

// ==== legere/nn/chain.hpp
// Layers of any types, applied one after another. A chain is itself a layer.

#include <any>
#include <functional>
#include <vector>

namespace legere::nn {

class Chain {
 public:
  using Cache = std::vector<std::any>;

  template <Layer L>
  Chain& add(const L& layer) {
    using Saved = typename L::Cache;
    links_.push_back({[layer](Pass& pass, Rows x, std::any& cache) {
                        return layer.forward(pass, x, cache.emplace<Saved>());
                      },
                      [layer](Pass& pass, Tensor d_y, const std::any& cache) {
                        return layer.backward(pass, d_y, std::any_cast<const Saved&>(cache));
                      }});
    return *this;
  }

  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    cache.resize(links_.size());
    for (std::size_t i = 0; i < links_.size(); ++i) x = links_[i].forward(pass, x, cache[i]);
    return x;
  }

  Tensor backward(Pass& pass, Tensor d_y, const Cache& cache) const {
    for (std::size_t i = links_.size(); i-- > 0;) d_y = links_[i].backward(pass, d_y, cache[i]);
    return d_y;
  }

 private:
  struct Link {
    std::function<Rows(Pass&, Rows, std::any&)> forward;
    std::function<Tensor(Pass&, Tensor, const std::any&)> backward;
  };

  std::vector<Link> links_;
};

}  // namespace legere::nn

// ==== legere/nn/dropout.hpp
// Dropout as a layer of its own:  y = mask ∘ x / (1 - rate),  and the same for the gradient.

namespace legere::nn {

struct Dropout {
  using Cache = DropoutMask;

  double rate = 0;

  Rows forward(Pass& pass, Rows x, Cache& mask) const {
    mask = pass.next_dropout(rate, *x.layout);
    if (!mask.enabled()) return x;
    const Tensor y = pass.like(x.values);
    pass.device().dropout(x.values, mask, y);
    return {y, x.layout};
  }

  static Tensor backward(Pass& pass, Tensor d_y, const Cache& mask) {
    if (mask.enabled()) pass.device().dropout(d_y, mask, d_y);
    return d_y;
  }
};

}  // namespace legere::nn

// ==== legere/nn/embedding.hpp
// From token ids to the first hidden states.
//
//     x = project(dropout(LayerNorm(word[id] + position[p] + type[t])))       [tokens, hidden]

#include <vector>

namespace legere::nn {

class Embedding {
 public:
  using Cache = Chain::Cache;

  Embedding(ParameterTable& table, const Architecture& a) : width_(a.shape.embedding) {
    const auto add_table = [&](const std::string& name, Index rows, Tensor Batch::* indices,
                               std::string alias = {}) {
      const Parameter parameter{
          .names = {name}, .role = Role::table, .rows = rows, .columns = width_, .alias = std::move(alias)};
      tables_.push_back({table.declare(parameter), indices});
    };
    add_table(a.word_table(), a.shape.vocabulary, &Batch::ids,
              a.tied_decoder ? a.masked_lm.decoder + ".weight" : "");
    add_table(a.in_encoder("embeddings.position_embeddings.weight"), a.shape.positions, &Batch::positions);
    if (a.shape.token_types > 0) {
      add_table(a.in_encoder("embeddings.token_type_embeddings.weight"), a.shape.token_types, &Batch::types);
    }
    rest_.add(LayerNorm(table, a.in_encoder("embeddings.LayerNorm"), width_, a.norm_epsilon));
    rest_.add(Dropout{a.embedding_dropout});
    if (!a.projection.empty()) rest_.add(Linear(table, {a.in_encoder(a.projection)}, width_, a.shape.hidden));
  }

  Rows forward(Pass& pass, Cache& cache) const {
    const Batch& batch = pass.batch();
    std::vector<Lookup> lookups;
    lookups.reserve(tables_.size());
    for (const Table& table : tables_) lookups.push_back({pass[table.id].value, batch.*table.indices});
    const Tensor sum = pass.activations(batch.ids.columns, width_);
    pass.device().gather(lookups, sum);
    return rest_.forward(pass, {sum, &batch.tokens}, cache);
  }

  void backward(Pass& pass, Tensor d_y, const Cache& cache) const {
    const Tensor d_sum = rest_.backward(pass, d_y, cache);
    for (const Table& table : tables_) {
      pass.device().scatter_add(d_sum, {pass[table.id].gradient, pass.batch().*table.indices});
    }
  }

 private:
  struct Table {
    ParameterId id;
    Tensor Batch::* indices;
  };

  Index width_;
  std::vector<Table> tables_;
  Chain rest_;
};

}  // namespace legere::nn

// ==== legere/nn/recomputed.hpp
// A layer whose activations are computed again in the backward pass, where the pass keeps only blocks' inputs
// (Chen et al. 2016). The gradients are the same, bit for bit. The layer must leave its input as it is, and
// give no more rows than it takes.

namespace legere::nn {

template <Layer L>
struct Recomputed {
  struct Cache {
    typename L::Cache inner;
    Rows x;
    std::uint64_t site = 0;
  };

  L layer;

  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    if (!pass.recomputes()) return layer.forward(pass, x, cache.inner);
    cache.x = x;
    cache.site = pass.site();
    const Tensor room = pass.like(x.values);
    const Arena::Scope activations(pass.arena());
    const Rows y = layer.forward(pass, x, cache.inner);
    const Tensor kept = room.row_range(0, y.values.rows);
    pass.device().copy(y.values, kept);
    return {kept, y.layout};
  }

  Tensor backward(Pass& pass, Tensor d_y, const Cache& cache) const {
    if (!pass.recomputes()) return layer.backward(pass, d_y, cache.inner);
    const Tensor d_x = d_y.rows == cache.x.values.rows ? d_y : pass.like(cache.x.values);
    const Arena::Scope activations(pass.arena());
    typename L::Cache again;
    pass.go_to_site(cache.site);
    layer.forward(pass, cache.x, again);
    const Tensor found = layer.backward(pass, d_y, again);
    if (found.data != d_x.data) pass.device().copy(found, d_x);
    return d_x;
  }
};

}  // namespace legere::nn

// ==== legere/nn/model.hpp
// The whole network: the encoder (embedding and blocks), and on top of it a head. It describes the
// computation and holds no values, so one model serves prediction and training, on any device.

#include <algorithm>
#include <functional>
#include <utility>

namespace legere::nn {

using HeadBuilder = std::function<Chain(ParameterTable&, const Architecture&)>;

class Model {
 public:
  struct EncoderCache {
    Embedding::Cache embedding;
    Chain::Cache blocks;
  };

  /// With `build_fusion`, its layers join the windows of one passage before the head reads them.
  Model(Architecture architecture, const HeadBuilder& build_head, const HeadBuilder& build_fusion = {})
      : architecture_(std::move(architecture)), embedding_(table_, architecture_), fuses_(build_fusion) {
    const auto& stems = architecture_.block_stems;
    for (std::size_t i = 0; i < stems.size(); ++i) {
      blocks_.add(Recomputed<Block>{
          Block(table_, architecture_, architecture_.in_encoder(stems[i]), i + 1 == stems.size())});
    }
    table_.begin_head();
    // Declared first, so that one seed draws the same new head with a fusion and without.
    const Chain head = build_head(table_, architecture_);
    if (fuses_) top_.add(build_fusion(table_, architecture_));
    top_.add(head);
    for (const Parameter& parameter : table_) {
      if (parameter.multiplied && (parameter.in_head || parameter.role == Role::table))
        widest_in_head_ = std::max(widest_in_head_, parameter.rows);
    }
  }

  const Architecture& architecture() const { return architecture_; }
  const ParameterTable& table() const { return table_; }
  bool fuses() const { return fuses_; }
  /// The most outputs of a layer of the head: the vocabulary, if it decodes.
  Index widest_in_head() const { return widest_in_head_; }

  /// The hidden states of the rows that the head reads.
  Rows encode(Pass& pass, EncoderCache& cache) const {
    return blocks_.forward(pass, embedding_.forward(pass, cache.embedding), cache.blocks);
  }

  void encode_backward(Pass& pass, Tensor d_states, const EncoderCache& cache) const {
    embedding_.backward(pass, blocks_.backward(pass, d_states, cache.blocks), cache.embedding);
  }

  /// From those states to the logits: a row for each, or for each sequence if the head pools.
  const Chain& top() const { return top_; }

 private:
  Architecture architecture_;
  ParameterTable table_;
  Embedding embedding_;
  bool fuses_;
  Chain blocks_, top_;
  Index widest_in_head_ = 0;
};

}  // namespace legere::nn

// ==== legere/task/softmax.hpp
// The softmax on the host, for the few logits that losses and decoders see.

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace legere {

/// ln Σ exp(x), without overflow. `values` must not be empty.
inline double log_sum_exp(std::span<const double> values) {
  const double largest = *std::ranges::max_element(values);
  double sum = 0;
  for (const double value : values) sum += std::exp(value - largest);
  return largest + std::log(sum);
}

inline std::vector<double> softmax(std::span<const double> values) {
  const double total = log_sum_exp(values);
  std::vector<double> probabilities(values.size());
  std::ranges::transform(values, probabilities.begin(),
                         [&](double value) { return std::exp(value - total); });
  return probabilities;
}

/// -ln softmax(logits)[target], whose gradient is softmax(logits) - one_hot(target).
inline double softmax_loss(std::span<const double> logits, std::size_t target, std::span<double> gradient) {
  const double total = log_sum_exp(logits);
  std::ranges::transform(logits, gradient.begin(), [&](double logit) { return std::exp(logit - total); });
  gradient[target] -= 1;
  return total - logits[target];
}

}  // namespace legere

// ==== legere/text/encoding.hpp
// What a tokenizer hands out: ids with their places in the text, and the control ids around a pair.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace legere {

/// One text's tokens, without those of the template.
struct Encoding {
  std::vector<std::int32_t> ids{};
  std::vector<TextRange> offsets{};  ///< Bytes of the untouched text; never part of a code point.
};

/// A pair of texts is read as: prefix A middle B suffix.
struct PairTemplate {
  std::vector<std::int32_t> prefix{};
  std::vector<std::int32_t> middle{};
  std::vector<std::int32_t> suffix{};
  std::int32_t second_type = 0;  ///< The token type of B and the suffix. All before them has type 0.

  friend bool operator==(const PairTemplate&, const PairTemplate&) = default;
};

/// Byte ranges, in any order, as code point ranges. Takes time linear in the text plus the ranges.
inline std::vector<TextRange> to_code_points(std::string_view text, std::span<const TextRange> byte_ranges) {
  constexpr std::size_t block = 16;
  std::vector<std::size_t> before_block(text.size() / block + 1);
  for (std::size_t i = 1; i < before_block.size(); ++i) {
    before_block[i] = before_block[i - 1] + count_code_points(text.substr((i - 1) * block, block));
  }
  const auto convert = [&](std::size_t byte) {
    require(byte <= text.size(), "byte ", byte, " is past the end of a text of ", text.size(), " bytes");
    return before_block[byte / block] + count_code_points(text.substr(byte - byte % block, byte % block));
  };
  std::vector<TextRange> ranges;
  ranges.reserve(byte_ranges.size());
  for (const TextRange& range : byte_ranges) ranges.push_back({convert(range.begin), convert(range.end)});
  return ranges;
}

/// The reverse. The ranges must lie in the text.
inline std::vector<TextRange> to_bytes(std::string_view text, std::span<const TextRange> code_point_ranges) {
  std::vector<std::size_t> starts;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    if (at == text.size() || starts_code_point(text[at])) starts.push_back(at);
  }
  std::vector<TextRange> ranges;
  ranges.reserve(code_point_ranges.size());
  for (const auto [begin, end] : code_point_ranges) ranges.push_back({starts.at(begin), starts.at(end)});
  return ranges;
}

namespace tokenizing {

inline void append_token(Encoding& encoding, std::int32_t id, TextRange range) {
  encoding.ids.push_back(id);
  encoding.offsets.push_back(range);
}

}  // namespace tokenizing
}  // namespace legere

// ==== legere/text/spec.hpp
// A tokenizer as plain data: what the files are read into, the models are built from, and `save` writes.

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

namespace legere::tokenizing {

enum class Algorithm : std::uint8_t { wordpiece, bpe, unigram };

struct Piece {
  std::string text{};
  std::int32_t id = 0;
  double score = 0;  ///< Unigram's log probability.
};

struct Vocabulary {
  std::vector<Piece> pieces{};
  std::vector<std::string> merges{};  ///< BPE's, as "left right", by rank.
};

struct AddedToken {
  std::string content{};
  std::int32_t id = 0;
  bool special = false;      ///< A control token, which no text yields.
  bool normalized = false;   ///< Matched after normalising, not before.
  bool single_word = false;  ///< Not matched next to a word character.
  bool lstrip = false;       ///< Swallows the white space before it.
  bool rstrip = false;       ///< Swallows the white space after it.
};

/// The steps of normalisation, in the order in which they apply.
struct NormalizerSpec {
  bool fold_quotes = false;    ///< `` and '' become ".
  bool clean = false;          ///< Controls go and white space becomes U+0020.
  bool isolate_han = false;    ///< Spaces go around each Han character.
  bool strip_accents = false;  ///< NFD less the nonspacing marks, or see `compatibility`.
  bool compatibility = false;  ///< Stripping accents means NFKD less all marks.
  bool lowercase = false;
  std::string charsmap{};  ///< SentencePiece's, in base64.
  bool squeeze_spaces = false;
};

struct TokenizerSpec {
  Algorithm algorithm = Algorithm::wordpiece;
  std::string source{};  ///< The file that errors in the vocabulary are blamed on.
  Vocabulary vocabulary{};
  std::vector<AddedToken> added_tokens{};     ///< By id. Includes every control token.
  std::map<std::string, AddedToken> roles{};  ///< Control tokens by their keys, such as "mask_token".
  NormalizerSpec normalizer{};
  PairTemplate pair_template{};
  std::optional<std::uint32_t> model_max_length{};  ///< Only passed on to transformers.

  std::int32_t unknown_id = 0;        ///< WordPiece and Unigram.
  std::string continuation = "##";    ///< WordPiece.
  std::size_t max_word_length = 100;  ///< WordPiece, in characters.
  bool add_prefix_space = false;      ///< BPE and Unigram.
  bool trim_offsets = false;          ///< BPE.
  bool split_white_space = false;     ///< Unigram: white space is dropped, not kept in the next token.
};

/// The ids that the models leave out of their tables, so that no text can spell them.
inline std::unordered_set<std::int32_t> control_ids(const TokenizerSpec& spec) {
  std::unordered_set<std::int32_t> ids;
  for (const AddedToken& token : spec.added_tokens) {
    if (token.special) ids.insert(token.id);
  }
  return ids;
}

}  // namespace legere::tokenizing

// ==== legere/text/pair_map.hpp
// A flat hash table keyed by two integers: the edges of a trie, or the merges of BPE.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace legere::tokenizing {

/// Open addressing with linear probing, at most half full. Keys are not negative.
template <class Value>
class PairMap {
 public:
  explicit PairMap(std::size_t expected_size = 0) { rehash(std::bit_ceil(2 * expected_size + 2)); }

  /// Null where the pair is absent.
  const Value* find(std::int32_t first, std::int32_t second) const {
    const Slot& slot = slots_[position(key_of(first, second))];
    return slot.key == vacant ? nullptr : &slot.value;
  }

  /// Adds `value` unless the pair is present. The reference lasts until the next insertion.
  Value& insert(std::int32_t first, std::int32_t second, const Value& value) {
    if (2 * (size_ + 1) > slots_.size()) rehash(2 * slots_.size());
    const std::uint64_t key = key_of(first, second);
    Slot& slot = slots_[position(key)];
    if (slot.key == vacant) {
      slot = {key, value};
      ++size_;
    }
    return slot.value;
  }

  std::size_t size() const { return size_; }

 private:
  static constexpr std::uint64_t vacant = ~std::uint64_t{0};
  struct Slot {
    std::uint64_t key = vacant;
    Value value{};
  };

  static std::uint64_t key_of(std::int32_t first, std::int32_t second) {
    return static_cast<std::uint64_t>(first) << 32U | static_cast<std::uint64_t>(second);
  }

  /// The slot that holds `key`, or the vacant one where it belongs.
  std::size_t position(std::uint64_t key) const {
    constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    std::size_t at = ((key ^ key >> 29U) * golden_ratio) >> shift_;
    while (slots_[at].key != key && slots_[at].key != vacant) at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  void rehash(std::size_t capacity) {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(capacity));
    shift_ = 64 - std::countr_zero(capacity);
    for (const Slot& slot : old) {
      if (slot.key != vacant) slots_[position(slot.key)] = slot;
    }
  }

  std::vector<Slot> slots_;
  std::size_t size_ = 0;
  int shift_ = 0;
};

}  // namespace legere::tokenizing

// ==== legere/text/trie.hpp
// A byte trie from strings to integers, for the prefix searches of WordPiece, Unigram and added tokens.

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace legere::tokenizing {

/// Bounds the work at each position of a text. RoBERTa's longest piece has 256 bytes.
constexpr std::size_t max_piece_bytes = 1024;

inline void require_piece_limit(std::string_view piece) {
  require(piece.size() <= max_piece_bytes, "a token has ", piece.size(), " bytes, over the limit of ",
          max_piece_bytes);
}

class Trie {
 public:
  struct Match {
    std::int32_t value = -1;
    std::size_t size = 0;  ///< In bytes; 0 for no match.
  };

  /// `value` is not negative. It replaces the key's earlier one. An empty key never matches.
  void insert(std::string_view key, std::int32_t value) {
    require_piece_limit(key);
    require(edges_.size() <= max_edges, "the tokens have more distinct prefixes than the limit of ",
            max_edges);
    std::int32_t node = 0;
    for (std::size_t i = 0; i < key.size(); ++i) {
      const Edge fresh{.child = static_cast<std::int32_t>(edges_.size() + 1)};
      Edge& edge = edges_.insert(node, static_cast<unsigned char>(key[i]), fresh);
      if (i + 1 == key.size()) edge.value = value;
      node = edge.child;
    }
  }

  /// Calls `visit(Match)` for each key that `text` starts with, shortest first.
  template <class Visit>
  void for_each_prefix(std::string_view text, const Visit& visit) const {
    std::int32_t node = 0;
    for (std::size_t i = 0; i < text.size(); ++i) {
      const Edge* edge = edges_.find(node, static_cast<unsigned char>(text[i]));
      if (edge == nullptr) return;
      if (edge->value >= 0) visit(Match{edge->value, i + 1});
      node = edge->child;
    }
  }

  Match longest_prefix(std::string_view text) const {
    Match longest;
    for_each_prefix(text, [&](Match match) { longest = match; });
    return longest;
  }

  bool empty() const { return edges_.size() == 0; }

 private:
  static constexpr std::size_t max_edges = 8'000'000;  ///< 256 MiB of table.

  struct Edge {
    std::int32_t child = 0;
    std::int32_t value = -1;  ///< Of the key that ends with this edge.
  };

  PairMap<Edge> edges_;
};

}  // namespace legere::tokenizing

// ==== legere/text/added_tokens.hpp
// Words added to a vocabulary after training. They are cut out of the text before the model sees it.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace legere::tokenizing {

class AddedTokens {
 public:
  /// `pattern` is the token as it appears in the text to be split, which may be a normalised one.
  void add(std::string_view pattern, const AddedToken& token) {
    patterns_.insert(pattern, static_cast<std::int32_t>(tokens_.size()));
    tokens_.push_back(token);
  }

  /// Calls `on_token(id, range)` for the leftmost longest matches and `on_text(range)` for the non-empty
  /// stretches between them, in order.
  template <class OnText, class OnToken>
  void split(std::string_view text, const OnText& on_text, const OnToken& on_token) const {
    std::size_t done = 0;
    for (std::size_t at = patterns_.empty() ? text.size() : 0; at < text.size();) {
      const Trie::Match match = patterns_.longest_prefix(text.substr(at));
      if (match.size == 0) {
        ++at;
        continue;
      }
      const AddedToken& token = tokens_[static_cast<std::size_t>(match.value)];
      TextRange range{at, at + match.size};
      at = range.end;
      if (token.single_word && touches_word(text, range)) continue;
      if (token.lstrip) range.begin = start_of_run(text, done, range.begin, is_white_space);
      if (token.rstrip) range.end = end_of_run(text, range.end, is_white_space);
      if (done < range.begin) on_text(TextRange{done, range.begin});
      on_token(token.id, range);
      at = done = range.end;
    }
    if (done < text.size()) on_text(TextRange{done, text.size()});
  }

 private:
  /// `\w` of Unicode regular expressions.
  static bool is_word_character(char32_t c) {
    return is_letter(c) || is_mark(c) || is_joiner(c) || has_category(c, UTF8PROC_CATEGORY_PC) ||
           has_category(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NL);
  }

  static bool touches_word(std::string_view text, TextRange range) {
    return (range.begin > 0 && is_word_character(code_point_before(text, range.begin).value)) ||
           (range.end < text.size() && is_word_character(code_point_at(text, range.end).value));
  }

  Trie patterns_;
  std::vector<AddedToken> tokens_;
};

}  // namespace legere::tokenizing

// ==== legere/text/byte_bpe.hpp
// Byte-level BPE (RoBERTa; Radford et al. 2019): within each word, starting from its bytes, merge the
// adjacent pair of lowest rank, leftmost first, until no pair has a rank.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory_resource>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace legere::tokenizing {

/// Where the word that starts at `at` ends, by GPT-2's pattern:
///   's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
inline std::size_t end_of_gpt2_word(std::string_view text, std::size_t at) {
  if (text[at] == '\'') {
    for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
      if (text.substr(at).starts_with(ending)) return at + ending.size();
    }
  }
  const std::size_t body = text[at] == ' ' && at + 1 < text.size() ? at + 1 : at;
  const char32_t first = code_point_at(text, body).value;
  if (is_letter(first)) return end_of_run(text, body, [](char32_t c) { return is_letter(c); });
  if (is_number(first)) return end_of_run(text, body, is_number);
  if (!is_white_space(first)) {
    return end_of_run(text, body,
                      [](char32_t c) { return !is_white_space(c) && !is_letter(c) && !is_number(c); });
  }
  const std::size_t end = end_of_run(text, body, is_white_space);
  const std::size_t last = end - code_point_before(text, end).size;
  return end < text.size() && last > at ? last : end;
}

class ByteBpe {
 public:
  explicit ByteBpe(const TokenizerSpec& spec)
      : merges_(spec.vocabulary.merges.size()),
        add_prefix_space_(spec.add_prefix_space),
        trim_offsets_(spec.trim_offsets) {
    std::pmr::monotonic_buffer_resource arena;
    PieceIds ids(spec.vocabulary.pieces.size(), &arena);
    for (const Piece& piece : spec.vocabulary.pieces) ids[piece.text] = piece.id;
    index_bytes(ids);
    index_merges(spec, ids);
  }

  /// Appends the tokens of `text` from byte `begin` on.
  void encode(std::string_view text, std::size_t begin, Encoding& out) const {
    // Positions in `words` are ahead of those in `stretch` by the added space.
    const std::string_view stretch = text.substr(begin);
    const std::size_t added = add_prefix_space_ && !stretch.starts_with(' ') ? 1 : 0;
    const std::string prefixed = added == 1 ? std::string(1, ' ').append(stretch) : std::string();
    const std::string_view words = added == 1 ? prefixed : stretch;
    Scratch scratch;
    for (std::size_t at = 0; at < words.size();) {
      const std::string_view word = words.substr(at, end_of_gpt2_word(words, at) - at);
      merge(word, scratch);
      for (std::size_t i = 0; i < word.size(); i = scratch.symbols[i].next) {
        const TextRange bytes{begin + std::max(at + i, added) - added,
                              begin + at + scratch.symbols[i].next - added};
        append_token(out, scratch.symbols[i].id, offsets(text, bytes));
      }
      at += word.size();
    }
  }

 private:
  using PieceIds = std::pmr::unordered_map<std::string_view, std::int32_t>;
  static constexpr std::int32_t no_id = -1;

  struct Merge {
    std::uint32_t rank = 0;
    std::int32_t id = no_id;
  };

  /// A token in the making, stored at the position of its first byte in the word.
  struct Symbol {
    std::int32_t id = no_id;
    std::uint32_t previous = 0;
    std::uint32_t next = 0;
    Merge with_next{};
  };

  struct Scratch {
    std::vector<Symbol> symbols{};
    std::vector<std::uint64_t> queue{};  ///< A heap of rank << 32 | position, least first.
  };

  /// Pieces spell a printable byte as the character of that number, and the other 68 as U+0100 onwards.
  void index_bytes(const PieceIds& ids) {
    char32_t stand_in = 0x100;
    for (char32_t byte = 0; byte < byte_ids_.size(); ++byte) {
      const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      std::string spelling;
      append_utf8(spelling, printable ? byte : stand_in++);
      const auto found = ids.find(spelling);
      byte_ids_[byte] = found == ids.end() ? no_id : found->second;
    }
  }

  void index_merges(const TokenizerSpec& spec, const PieceIds& ids) {
    const auto controls = control_ids(spec);
    std::string joined;
    std::uint32_t rank = 0;
    for (const std::string_view line : spec.vocabulary.merges) {
      ++rank;
      const auto id_of = [&](std::string_view piece) {
        const auto found = ids.find(piece);
        require(found != ids.end(), "merge ", rank, " needs the piece '", piece,
                "', which the vocabulary lacks");
        return found->second;
      };
      const std::size_t space = line.find(' ');
      require(space != std::string_view::npos, "merge ", rank, " is not two pieces with a space between");
      const std::int32_t left = id_of(line.substr(0, space));
      const std::int32_t right = id_of(line.substr(space + 1));
      const Merge merge{rank, id_of(joined.assign(line).erase(space, 1))};
      // A pair that is listed twice takes its later rank, as in Hugging Face.
      if (!controls.contains(merge.id)) merges_.insert(left, right, merge) = merge;
    }
  }

  /// Leaves the word's tokens in `scratch.symbols`, linked from position 0. O(n log n) for n bytes.
  void merge(std::string_view word, Scratch& scratch) const {
    std::vector<Symbol>& symbols = scratch.symbols;
    std::vector<std::uint64_t>& queue = scratch.queue;
    const auto size = static_cast<std::uint32_t>(word.size());
    if (symbols.size() < size) symbols.resize(size);
    for (std::uint32_t i = 0; i < size; ++i) {
      const int byte = static_cast<unsigned char>(word[i]);
      symbols[i] = {.id = byte_ids_[static_cast<std::size_t>(byte)], .previous = i - 1, .next = i + 1};
      require(symbols[i].id != no_id, "the text holds the byte ", byte, ", which the vocabulary lacks");
    }
    const auto offer = [&](std::uint32_t at) {
      Symbol& symbol = symbols[at];
      const Merge* merge = symbol.next < size ? merges_.find(symbol.id, symbols[symbol.next].id) : nullptr;
      symbol.with_next = merge != nullptr ? *merge : Merge{};
      if (merge == nullptr) return;
      queue.push_back(std::uint64_t{merge->rank} << 32U | at);
      std::ranges::push_heap(queue, std::greater{});
    };
    for (std::uint32_t i = 0; i + 1 < size; ++i) offer(i);
    while (!queue.empty()) {
      std::ranges::pop_heap(queue, std::greater{});
      const std::uint64_t best = queue.back();
      queue.pop_back();
      const auto at = static_cast<std::uint32_t>(best);
      Symbol& left = symbols[at];
      if (left.with_next.rank != best >> 32U) continue;  // An earlier merge took one of the two.
      Symbol& right = symbols[left.next];
      right.with_next = {};
      left.id = left.with_next.id;
      left.next = right.next;
      if (left.next < size) symbols[left.next].previous = at;
      offer(at);
      if (at > 0) offer(left.previous);
    }
  }

  /// Widens a token's bytes to whole characters, less the spaces at its ends if offsets are trimmed.
  TextRange offsets(std::string_view text, TextRange range) const {
    if (trim_offsets_) {
      while (range.begin < range.end && text[range.begin] == ' ') ++range.begin;
      while (range.begin < range.end && text[range.end - 1] == ' ') --range.end;
    } else if (range.size() == 0) {
      ++range.end;  // The added space, alone, stands for the first character.
    }
    while (range.begin < range.end && !starts_code_point(text[range.begin])) --range.begin;
    while (range.end < text.size() && !starts_code_point(text[range.end])) ++range.end;
    return range;
  }

  std::array<std::int32_t, 256> byte_ids_{};
  PairMap<Merge> merges_;  ///< Ranks count from 1, so that 0 is no merge.
  bool add_prefix_space_;
  bool trim_offsets_;
};

}  // namespace legere::tokenizing

// ==== legere/text/charsmap.hpp
// SentencePiece's precompiled character map: a double-array trie from UTF-8 strings to their replacements.
// Layout: the trie's size in bytes and its cells, all u32 little-endian; then NUL-terminated replacements.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace legere::tokenizing {

class Charsmap {
 public:
  explicit Charsmap(std::string_view base64) {
    const std::string bytes = decode_base64(base64);
    require(bytes.size() >= 4, corrupt);
    const std::size_t trie_bytes = word_at(bytes, 0);
    require(trie_bytes >= 4 && trie_bytes % 4 == 0 && trie_bytes <= bytes.size() - 4, corrupt);
    cells_.reserve(trie_bytes / 4);
    for (std::size_t at = 4; at <= trie_bytes; at += 4) cells_.push_back(word_at(bytes, at));
    replacements_ = bytes.substr(4 + trie_bytes);
    check_replacements();
  }

  /// The replacement of the shortest key that `text` starts with, as Hugging Face chooses it.
  std::optional<std::string_view> find(std::string_view text) const {
    std::size_t at = offset(cells_[0]);
    for (const char byte : text) {
      const auto label = static_cast<unsigned char>(byte);
      at ^= label;
      if (label == 0 || at >= cells_.size() || (cells_[at] & (value_flag | 0xFFU)) != label) break;
      const std::uint32_t cell = cells_[at];
      at ^= offset(cell);
      if ((cell & leaf_flag) != 0) return replacement_at(at);
    }
    return std::nullopt;
  }

 private:
  static constexpr std::string_view corrupt = "the precompiled_charsmap is corrupt";
  static constexpr std::uint32_t value_flag = 1U << 31U;
  static constexpr std::uint32_t leaf_flag = 1U << 8U;
  static constexpr std::uint32_t far_flag = 1U << 9U;
  /// Bounds how much a text can grow. NFKC's longest expansion has 33 bytes.
  static constexpr std::size_t max_replacement_bytes = 128;

  static std::size_t offset(std::uint32_t cell) {
    return (cell >> 10U) << ((cell & far_flag) != 0 ? 8U : 0U);
  }

  static std::uint32_t word_at(std::string_view bytes, std::size_t at) {
    std::uint32_t word = 0;
    for (std::size_t i = 4; i-- > 0;) word = word << 8U | static_cast<unsigned char>(bytes[at + i]);
    return word;
  }

  static std::string decode_base64(std::string_view text) {
    constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string bytes;
    std::size_t bits = 0;
    unsigned bit_count = 0;
    for (const char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
      const std::size_t value = digits.find(digit);
      require(value != std::string_view::npos, corrupt);
      bits = bits << 6U | value;
      bit_count += 6;
      if (bit_count >= 8) {
        bit_count -= 8;
        bytes.push_back(static_cast<char>(bits >> bit_count));
      }
    }
    return bytes;
  }

  void check_replacements() const {
    for (std::size_t at = 0; at < replacements_.size();) {
      const std::size_t end = std::min(replacements_.find('\0', at), replacements_.size());
      require(end - at <= max_replacement_bytes, corrupt);
      at = end + 1;
    }
    try {
      require_utf8(replacements_);
    } catch (const Error&) {
      fail(corrupt);
    }
  }

  std::string_view replacement_at(std::size_t cell) const {
    require(cell < cells_.size(), corrupt);
    const std::size_t begin = cells_[cell] & ~value_flag;
    require(begin < replacements_.size() && starts_code_point(replacements_[begin]), corrupt);
    return replacements_.c_str() + begin;
  }

  std::vector<std::uint32_t> cells_;
  std::string replacements_;
};

}  // namespace legere::tokenizing

// ==== legere/text/normalizer.hpp
// BERT's and ALBERT's normalisation, remembering which character of the source each byte came from.

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace legere::tokenizing {

/// Text in which every byte knows where its source character starts.
class AlignedText {
 public:
  explicit AlignedText(std::size_t expected_size) {
    text_.reserve(expected_size);
    origins_.reserve(expected_size);
  }

  void append_byte(char byte, std::size_t origin) {
    text_.push_back(byte);
    origins_.push_back(static_cast<std::uint32_t>(origin));
  }

  void append(char32_t c, std::size_t origin) {
    append_utf8(text_, c);
    origins_.resize(text_.size(), static_cast<std::uint32_t>(origin));
  }

  std::string_view text() const { return text_; }
  std::size_t origin(std::size_t byte) const { return origins_[byte]; }

  /// From the start of the first character's source to the end of the last one's. `range` is not empty.
  TextRange in_source(std::string_view source, TextRange range) const {
    const std::size_t last = origins_[range.end - 1];
    return {origins_[range.begin], last + code_point_at(source, last).size};
  }

  /// Sorts the combining characters from byte `begin` on into canonical order. Origins keep their order.
  void sort_combining(std::size_t begin) {
    std::vector<char32_t> marks;
    std::vector<std::size_t> origins;
    for (std::size_t at = begin; at < text_.size(); at += code_point_at(text_, at).size) {
      marks.push_back(code_point_at(text_, at).value);
      origins.push_back(origins_[at]);
    }
    std::ranges::stable_sort(marks, {}, [](char32_t c) { return properties(c).combining_class; });
    text_.resize(begin);
    origins_.resize(begin);
    for (std::size_t i = 0; i < marks.size(); ++i) append(marks[i], origins[i]);
  }

 private:
  std::string text_;
  std::vector<std::uint32_t> origins_;
};

class Normalizer {
 public:
  explicit Normalizer(NormalizerSpec spec) : spec_(std::move(spec)) {
    if (!spec_.charsmap.empty()) charsmap_.emplace(spec_.charsmap);
    for (char32_t c = 0; c < ascii_end; ++c) {
      const auto byte = static_cast<char>(c);
      const bool has_rule = (spec_.clean && (c < ' ' || c > '~')) || (spec_.fold_quotes && is_quote(c));
      ascii_image_[c] = has_rule ? '\0' : static_cast<char>(spec_.lowercase && is_letter(c) ? c | 0x20U : c);
      ascii_unmapped_[c] = charsmap_ && byte != '\r' && !charsmap_->find({&byte, 1});
    }
  }

  /// `source` is UTF-8 and shorter than 4 GiB.
  AlignedText operator()(std::string_view source) const {
    AlignedText text = map_characters(source);
    if (charsmap_) text = apply_charsmap(text, *charsmap_);
    if (spec_.squeeze_spaces) text = squeeze_spaces(text);
    return text;
  }

 private:
  /// Text being written, with the byte at which its last run of combining characters starts, if still open.
  struct Output {
    AlignedText text;
    std::optional<std::size_t> combining_run{};

    void end_combining_run() {
      if (combining_run) text.sort_combining(*combining_run);
      combining_run.reset();
    }
  };

  static bool is_quote(char32_t c) { return c == '`' || c == '\''; }

  static bool is_control(char32_t c) {
    return c == 0xFFFD || (has_category(c, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO) &&  //
                           c != '\t' && c != '\n' && c != '\r');
  }

  /// Hugging Face's blocks, which miss U+2B820 to U+2B91F.
  static bool is_han(char32_t c) {
    static constexpr auto blocks = std::to_array<CodeBlock>({{0x4E00, 0x9FFF},
                                                             {0x3400, 0x4DBF},
                                                             {0xF900, 0xFAFF},
                                                             {0x20000, 0x2A6DF},
                                                             {0x2A700, 0x2B81F},
                                                             {0x2B920, 0x2CEAF},
                                                             {0x2F800, 0x2FA1F}});
    return is_in(blocks, c);
  }

  /// All the steps before the charsmap, in one pass.
  AlignedText map_characters(std::string_view source) const {
    Output out{AlignedText(source.size())};
    for (std::size_t at = 0; at < source.size();) {
      const CodePoint c = code_point_at(source, at);
      if (c.value < ascii_end && ascii_image_[c.value] != '\0' && !out.combining_run) {
        out.text.append_byte(ascii_image_[c.value], at);
      } else if (spec_.fold_quotes && is_quote(c.value) && source.substr(at + 1).starts_with(source[at])) {
        decompose('"', ++at, out);
      } else {
        clean(c.value, at, out);
      }
      at += c.size;
    }
    out.end_combining_run();
    return std::move(out.text);
  }

  void clean(char32_t c, std::size_t origin, Output& out) const {
    if (spec_.clean && is_control(c)) return;
    const bool isolated = spec_.isolate_han && is_han(c);
    if (isolated) decompose(' ', origin, out);
    decompose(spec_.clean && is_white_space(c) ? U' ' : c, origin, out);
    if (isolated) decompose(' ', origin, out);
  }

  void decompose(char32_t c, std::size_t origin, Output& out) const {
    if (!spec_.strip_accents) {
      change_case(c, origin, out.text);
      return;
    }
    std::array<utf8proc_int32_t, 18> parts{};  // Unicode promises that no decomposition is longer.
    const auto options = spec_.compatibility ? UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT : +UTF8PROC_DECOMPOSE;
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(c), parts.data(), parts.size(),
                                               static_cast<utf8proc_option_t>(options), nullptr);
    for (const utf8proc_int32_t value : std::span(parts).first(static_cast<std::size_t>(count))) {
      const auto part = static_cast<char32_t>(value);
      const bool combines = properties(part).combining_class != 0;
      if (!combines) out.end_combining_run();
      if (spec_.compatibility ? is_mark(part) : has_category(part, UTF8PROC_CATEGORY_MN)) continue;
      if (combines && !out.combining_run) out.combining_run = out.text.text().size();
      change_case(part, origin, out.text);
    }
  }

  void change_case(char32_t c, std::size_t origin, AlignedText& out) const {
    if (!spec_.lowercase) {
      out.append(c, origin);
      return;
    }
    out.append(static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(c))), origin);
    // The capital I with a dot is the one character whose full lower case is longer than its simple one.
    if (c == 0x0130) out.append(0x0307, origin);
  }

  /// A grapheme cluster of under six bytes with a match is replaced whole; others go character by character.
  AlignedText apply_charsmap(const AlignedText& in, const Charsmap& charsmap) const {
    const std::string_view text = in.text();
    const auto is_ascii = [&](std::size_t at) { return static_cast<unsigned char>(text[at]) < ascii_end; };
    AlignedText out(text.size());
    for (std::size_t at = 0; at < text.size();) {
      if (is_ascii(at) && ascii_unmapped_[static_cast<unsigned char>(text[at])] &&
          (at + 1 == text.size() || is_ascii(at + 1))) {
        out.append_byte(text[at], in.origin(at));
        ++at;
        continue;
      }
      const std::size_t end = end_of_cluster(text, at);
      const bool whole = end - at < 6 && charsmap.find(text.substr(at, end - at));
      while (at < end) {
        const std::string_view old = text.substr(at, whole ? end - at : code_point_at(text, at).size);
        replace(in, {at, at + old.size()}, charsmap.find(old).value_or(old), out);
        at += old.size();
      }
    }
    return out;
  }

  static std::size_t end_of_cluster(std::string_view text, std::size_t at) {
    const CodePoint first = code_point_at(text, at);
    auto previous = static_cast<utf8proc_int32_t>(first.value);
    utf8proc_int32_t state = 0;
    return end_of_run(text, at + first.size, [&](char32_t c) {
      const auto next = static_cast<utf8proc_int32_t>(c);
      return !utf8proc_grapheme_break_stateful(std::exchange(previous, next), next, &state);
    });
  }

  /// Character i of the replacement has the origin of character i of `old`, or of its last.
  static void replace(const AlignedText& in, TextRange old, std::string_view replacement, AlignedText& out) {
    for (std::size_t at = 0; at < replacement.size();) {
      const CodePoint c = code_point_at(replacement, at);
      out.append(c.value, in.origin(old.begin));
      at += c.size;
      const std::size_t next = old.begin + code_point_at(in.text(), old.begin).size;
      if (next < old.end) old.begin = next;
    }
  }

  /// Keeps the last space of each run.
  static AlignedText squeeze_spaces(const AlignedText& in) {
    const std::string_view text = in.text();
    AlignedText out(text.size());
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (!text.substr(at).starts_with("  ")) out.append_byte(text[at], in.origin(at));
    }
    return out;
  }

  NormalizerSpec spec_;
  std::optional<Charsmap> charsmap_;
  std::array<char, ascii_end> ascii_image_{};     ///< What `map_characters` writes; NUL for the slow path.
  std::array<bool, ascii_end> ascii_unmapped_{};  ///< Before more ASCII, the charsmap leaves it alone.
};

}  // namespace legere::tokenizing

// ==== legere/text/unigram.hpp
// Unigram (ALBERT; Kudo 2018): each word is split into the pieces whose scores have the greatest sum.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace legere::tokenizing {

/// U+2581, which stands for the space before a word in SentencePiece's pieces.
constexpr std::string_view metaspace = "\xE2\x96\x81";

class Unigram {
 public:
  /// A piece's id is its position in the vocabulary.
  explicit Unigram(const TokenizerSpec& spec)
      : unknown_id_(spec.unknown_id),
        add_prefix_space_(spec.add_prefix_space),
        split_white_space_(spec.split_white_space) {
    constexpr double unknown_penalty = 10;
    const auto controls = control_ids(spec);
    for (const Piece& piece : spec.vocabulary.pieces) {
      scores_.push_back(piece.score);
      if (!controls.contains(piece.id)) pieces_.insert(piece.text, piece.id);
    }
    unknown_score_ = std::ranges::min(scores_) - unknown_penalty;
  }

  /// Appends the tokens of `text` from byte `at` on.
  void encode(std::string_view text, std::size_t at, Encoding& out) const {
    const auto is_dropped = [this](char32_t c) { return split_white_space_ && is_white_space(c); };
    const auto is_space = [](char32_t c) { return c == ' ' || c == 0x2581; };
    Scratch scratch;
    while ((at = end_of_run(text, at, is_dropped)) < text.size()) {
      const CodePoint first = code_point_at(text, at);
      const std::size_t body = is_space(first.value) ? at + first.size : at;
      const std::size_t end =
          end_of_run(text, body, [&](char32_t c) { return !is_space(c) && !is_dropped(c); });
      const std::size_t lead = body > at || add_prefix_space_ ? metaspace.size() : 0;
      scratch.word.assign(metaspace.substr(0, lead)).append(text.substr(body, end - body));
      find_best_paths(scratch);
      // The metaspace has the range of the space it replaces, or else of the word's first character.
      trace_back(scratch, out, [&](TextRange piece) {
        return TextRange{piece.begin < lead ? at : body + piece.begin - lead,
                         piece.end == lead ? at + first.size : body + piece.end - lead};
      });
      at = end;
    }
  }

 private:
  /// The best split of the word's first bytes, and its last piece.
  struct Path {
    double score = -std::numeric_limits<double>::infinity();
    std::int32_t id = 0;
    std::uint32_t size = 0;
  };

  struct Scratch {
    std::string word{};
    std::vector<Path> paths{};  ///< By the byte at which they end.
  };

  /// Viterbi. Starts go left to right and only a strictly better path wins, which settles ties.
  void find_best_paths(Scratch& scratch) const {
    const std::string_view word = scratch.word;
    scratch.paths.assign(word.size() + 1, Path{});
    scratch.paths[0].score = 0;
    for (std::size_t at = 0; at < word.size();) {
      const double so_far = scratch.paths[at].score;
      const auto extend = [&](std::int32_t id, std::size_t size, double score) {
        Path& path = scratch.paths[at + size];
        if (path.size == 0 || so_far + score > path.score) {
          path = {so_far + score, id, static_cast<std::uint32_t>(size)};
        }
      };
      const std::size_t character = code_point_at(word, at).size;
      bool known = false;
      pieces_.for_each_prefix(word.substr(at), [&](Trie::Match match) {
        extend(match.value, match.size, scores_[static_cast<std::size_t>(match.value)]);
        known = known || match.size == character;
      });
      if (!known) extend(unknown_id_, character, unknown_score_);
      at += character;
    }
  }

  /// Adjacent unknown characters become one token.
  template <class InText>
  void trace_back(const Scratch& scratch, Encoding& out, const InText& in_text) const {
    const std::vector<Path>& paths = scratch.paths;
    const auto first_token = static_cast<std::ptrdiff_t>(out.ids.size());
    for (std::size_t end = scratch.word.size(); end > 0;) {
      const std::int32_t id = paths[end].id;
      std::size_t begin = end - paths[end].size;
      while (id == unknown_id_ && begin > 0 && paths[begin].id == id) begin -= paths[begin].size;
      append_token(out, id, in_text(TextRange{begin, end}));
      end = begin;
    }
    std::reverse(out.ids.begin() + first_token, out.ids.end());
    std::reverse(out.offsets.begin() + first_token, out.offsets.end());
  }

  Trie pieces_;
  std::vector<double> scores_;
  double unknown_score_ = 0;
  std::int32_t unknown_id_;
  bool add_prefix_space_;
  bool split_white_space_;
};

}  // namespace legere::tokenizing

// ==== legere/text/vocabulary_files.hpp
// The large parts of tokenizer files: pieces and merges, from tokenizer.json or from the bare files.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace legere::tokenizing {

/// RoBERTa's tokenizer.json has 1.3 MiB and 100,000 entries: pieces, merges and other values.
constexpr std::size_t max_file_bytes = std::size_t{64} << 20U;
constexpr std::size_t max_file_entries = 2'000'000;

inline void require_entry_limit(std::size_t count) {
  require(count <= max_file_entries, "more entries than the limit of ", max_file_entries);
}

/// Runs `read`, putting `source` before the message of whatever goes wrong.
template <class Read>
decltype(auto) blaming(const std::string& source, const Read& read) {
  return reading_json(source, [&]() -> decltype(auto) { return detail::reading_at(source, read); });
}

inline std::int32_t token_id(const Json& value) {
  require(value.is_number_integer() && value >= 0 && value < std::numeric_limits<std::int32_t>::max(),
          "a token id is not a whole number from 0 to 2147483646");
  return value.get<std::int32_t>();
}

/// Receives a parser's events and builds the document, except that the entries of `model.vocab` and
/// `model.merges` go straight to a Vocabulary and leave those two empty. A tree of them would take longer
/// to build than all the rest of loading.
class VocabularyParser {
 public:
  /// With `bare`, the document itself is the vocabulary, as in vocab.json.
  VocabularyParser(Json& document, Vocabulary& vocabulary, bool bare)
      : document_(&document), vocabulary_(&vocabulary), bare_(bare) {}

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(Json::number_integer_t value) { return scalar(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) { return scalar(value); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Json::value_t::object); }
  bool start_array(std::size_t /*size*/) { return open(Json::value_t::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    key_ = name;
    return true;
  }

  bool string(const std::string& value) {
    if (table_ == Table::none) return scalar(value);
    count_entry();
    if (table_ == Table::merges && !in_entry_) {
      vocabulary_->merges.push_back(value);
    } else if (table_ == Table::merges) {
      vocabulary_->merges.back().append(field_++ == 0 ? "" : " ").append(value);
    } else {
      require(in_entry_ && field_++ == 0, malformed);
      vocabulary_->pieces.back().text = value;
    }
    return true;
  }

  template <class Exception>
  static bool parse_error(std::size_t /*byte*/, const std::string& /*token*/, const Exception& error) {
    throw error;
  }

 private:
  /// Being read: {piece: id}, [[piece, score]], or merges as ["a b"] or [["a", "b"]].
  enum class Table : std::uint8_t { none, ids, scores, merges };
  static constexpr std::string_view malformed = "an entry of the vocabulary or the merges is malformed";

  /// The fields of a piece or a merge do not count.
  void count_entry() {
    if (!in_entry_) require_entry_limit(++entries_);
  }

  Json& place(Json value) {
    if (open_.empty()) return *document_ = std::move(value);
    Json& parent = *open_.back();
    return parent.is_object() ? parent[key_] = std::move(value) : parent.emplace_back(std::move(value));
  }

  bool scalar(Json value) {
    count_entry();
    if (table_ == Table::none) {
      place(std::move(value));
    } else if (table_ == Table::ids) {
      vocabulary_->pieces.push_back({.text = key_, .id = token_id(value)});
    } else {
      require(table_ == Table::scores && in_entry_ && field_++ == 1 && value.is_number(), malformed);
      vocabulary_->pieces.back().score = value.get<double>();
    }
    return true;
  }

  bool open(Json::value_t type) {
    count_entry();
    const bool is_array = type == Json::value_t::array;
    if (table_ != Table::none) {
      require(table_ != Table::ids && is_array && !in_entry_, malformed);
      in_entry_ = true;
      field_ = 0;
      if (table_ == Table::merges) {
        vocabulary_->merges.emplace_back();
      } else {
        vocabulary_->pieces.push_back({.id = static_cast<std::int32_t>(vocabulary_->pieces.size())});
      }
      return true;
    }
    require(open_.size() < max_json_depth, "nested deeper than the limit of ", max_json_depth);
    if (open_.size() == 1) in_model_ = key_ == "model" && !is_array;
    const bool in_model = in_model_ && open_.size() == 2;
    if (bare_ || (in_model && key_ == "vocab")) {
      table_ = is_array && !bare_ ? Table::scores : Table::ids;
      vocabulary_->pieces.clear();
    } else if (in_model && key_ == "merges") {
      table_ = Table::merges;
    }
    open_.push_back(&place(Json(type)));
    return true;
  }

  bool close() {
    if (std::exchange(in_entry_, false)) {
      require(field_ == 2, malformed);
    } else {
      table_ = Table::none;
      open_.pop_back();
    }
    return true;
  }

  Json* document_;
  Vocabulary* vocabulary_;
  bool bare_;
  std::vector<Json*> open_;
  std::string key_;
  bool in_model_ = false;
  Table table_ = Table::none;
  bool in_entry_ = false;
  int field_ = 0;
  std::size_t entries_ = 0;
};

/// Fills `vocabulary`, and returns the rest of the file, which must be an object.
inline Json read_vocabulary_json(const std::filesystem::path& path, Vocabulary& vocabulary, bool bare) {
  const std::string bytes = read_regular_file(path, max_file_bytes);
  return blaming(path.string(), [&] {
    Json document;
    VocabularyParser parser(document, vocabulary, bare);
    require(Json::sax_parse(bytes, &parser) && document.is_object(), "not a JSON object");
    return document;
  });
}

/// Lines without their LF or CRLF, and without a byte-order mark.
inline std::vector<std::string> read_lines(const std::filesystem::path& path) {
  const std::string bytes = read_regular_file(path, max_file_bytes);
  std::string_view rest = bytes;
  if (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);
  std::vector<std::string> lines;
  while (!rest.empty()) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    try {
      require_entry_limit(lines.size() + 1);
      require_utf8(line);
    } catch (const Error& error) {
      fail(path.string(), ":", lines.size() + 1, ": ", error.what());
    }
    lines.emplace_back(line);
  }
  return lines;
}

/// vocab.txt: a piece a line, whose number from 0 is its id.
inline Vocabulary read_wordpiece_files(const std::filesystem::path& folder) {
  Vocabulary vocabulary;
  for (std::string& line : read_lines(folder / "vocab.txt")) {
    const auto id = static_cast<std::int32_t>(vocabulary.pieces.size());
    vocabulary.pieces.push_back({.text = std::move(line), .id = id});
  }
  return vocabulary;
}

/// vocab.json and merges.txt. Only the version line is a comment: a merge may start with '#'.
inline Vocabulary read_bpe_files(const std::filesystem::path& folder) {
  Vocabulary vocabulary;
  read_vocabulary_json(folder / "vocab.json", vocabulary, /*bare=*/true);
  vocabulary.merges = read_lines(folder / "merges.txt");
  std::erase_if(vocabulary.merges,
                [](const std::string& line) { return line.empty() || line.starts_with("#version"); });
  return vocabulary;
}

}  // namespace legere::tokenizing

// ==== legere/text/components.hpp
// The components of tokenizer.json, read into a spec. Whatever is not understood is refused by name.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace legere::tokenizing {

inline Json component(const char* type) { return Json::object({{"type", type}}); }

inline Json replace_step(const char* kind, const char* pattern, const char* content) {
  return {{"type", "Replace"}, {"pattern", Json::object({{kind, pattern}})}, {"content", content}};
}

/// ALBERT's normalisers as tokenizer.json spells them, in the one order that is supported.
inline Json albert_steps(const NormalizerSpec& spec) {
  Json steps = Json::array();
  if (spec.fold_quotes) {
    steps.push_back(replace_step("String", "``", "\""));
    steps.push_back(replace_step("String", "''", "\""));
  }
  if (spec.strip_accents) {
    steps.push_back(component("NFKD"));
    steps.push_back(component("StripAccents"));
  }
  if (spec.lowercase) steps.push_back(component("Lowercase"));
  if (!spec.charsmap.empty()) {
    steps.push_back({{"type", "Precompiled"}, {"precompiled_charsmap", spec.charsmap}});
  }
  if (spec.squeeze_spaces) steps.push_back(replace_step("Regex", " {2,}", " "));
  return steps;
}

inline std::string type_of(const Json& step) { return step.at("type").get<std::string>(); }

/// The steps of the component `name`, which may be null, one step or a Sequence with them under `list`.
inline Json steps_of(const Json& file, const std::string& name, const std::string& list) {
  const Json whole = value_or(file, name, Json());
  if (whole.is_null()) return Json::array();
  return type_of(whole) == "Sequence" ? Json(whole.at(list).get<Json::array_t>()) : Json::array({whole});
}

inline std::string names_of(const Json& steps) {
  std::string names;
  for (const Json& step : steps) names.append(names.empty() ? "" : " + ").append(type_of(step));
  return names.empty() ? "none" : names;
}

/// Refuses an option of a component unless it is absent, null or `supported`.
inline void require_option(const Json& step, std::string_view name, const std::string& key,
                           const Json& supported) {
  const Json value = value_or(step, key, supported);
  require(value == supported, name, " with ", key, " = ", value.dump(), " is not supported");
}

inline AddedToken read_added_token(const Json& token, std::int32_t id) {
  const bool special = value_or(token, "special", false);
  return {.content = token.at("content").get<std::string>(),
          .id = id,
          .special = special,
          .normalized = value_or(token, "normalized", !special),
          .single_word = value_or(token, "single_word", false),
          .lstrip = value_or(token, "lstrip", false),
          .rstrip = value_or(token, "rstrip", false)};
}

/// What tokenizer.json says that can be settled only after reading tokenizer_config.json.
struct FileDefaults {
  std::optional<PairTemplate> pair_template{};
  std::optional<std::string> unknown_token{};
  std::optional<bool> strip_accents{};  ///< Unset, it follows lower-casing in WordPiece.
};

inline void read_wordpiece(const Json& model, const Json& normalizers, const Json& splitters,
                           TokenizerSpec& spec, FileDefaults& defaults) {
  spec.algorithm = Algorithm::wordpiece;
  spec.continuation = value_or(model, "continuing_subword_prefix", spec.continuation);
  spec.max_word_length = value_or(model, "max_input_chars_per_word", spec.max_word_length);
  defaults.unknown_token = value_or<std::string>(model, "unk_token", "[UNK]");
  require(names_of(splitters) == "BertPreTokenizer", "the pre-tokenizer ", names_of(splitters),
          " is not supported with WordPiece");
  if (normalizers.empty()) return;
  require(names_of(normalizers) == "BertNormalizer", "the normalizer ", names_of(normalizers),
          " is not supported with WordPiece");
  const Json& bert = normalizers[0];
  spec.normalizer.clean = value_or(bert, "clean_text", true);
  spec.normalizer.isolate_han = value_or(bert, "handle_chinese_chars", true);
  spec.normalizer.lowercase = value_or(bert, "lowercase", true);
  const Json strip_accents = value_or(bert, "strip_accents", Json());
  if (!strip_accents.is_null()) defaults.strip_accents = strip_accents.get<bool>();
}

inline void read_bpe(const Json& model, const Json& normalizers, const Json& splitters, TokenizerSpec& spec) {
  spec.algorithm = Algorithm::bpe;
  require(normalizers.empty(), "the normalizer ", names_of(normalizers), " is not supported with BPE");
  require(names_of(splitters) == "ByteLevel", "the pre-tokenizer ", names_of(splitters),
          " is not supported with BPE");
  require_option(model, "BPE", "dropout", 0);
  require_option(model, "BPE", "continuing_subword_prefix", "");
  require_option(model, "BPE", "end_of_word_suffix", "");
  require_option(model, "BPE", "ignore_merges", false);
  require_option(splitters[0], "ByteLevel", "use_regex", true);
  spec.add_prefix_space = value_or(splitters[0], "add_prefix_space", true);
}

inline NormalizerSpec read_albert_normalizers(const Json& file_steps) {
  NormalizerSpec spec{.compatibility = true};
  Json steps = Json::array();
  for (const Json& step : file_steps) {
    const std::string type = type_of(step);
    if (type == "Precompiled") {
      spec.charsmap = value_or<std::string>(step, "precompiled_charsmap", "");
      if (spec.charsmap.empty()) continue;
    }
    if (type == "Replace")
      (step.at("pattern").contains("Regex") ? spec.squeeze_spaces : spec.fold_quotes) = true;
    if (type == "NFKD") spec.strip_accents = true;
    if (type == "Lowercase") spec.lowercase = true;
    steps.push_back(step);
  }
  require(steps == albert_steps(spec), "the normalizer ", names_of(steps),
          " is not supported with Unigram, which takes ALBERT's steps in ALBERT's order");
  return spec;
}

inline void read_unigram(const Json& model, const Json& normalizers, const Json& splitters,
                         TokenizerSpec& spec, FileDefaults& defaults) {
  spec.algorithm = Algorithm::unigram;
  spec.normalizer = read_albert_normalizers(normalizers);
  spec.split_white_space = names_of(splitters) == "WhitespaceSplit + Metaspace";
  require(spec.split_white_space || names_of(splitters) == "Metaspace", "the pre-tokenizer ",
          names_of(splitters), " is not supported with Unigram");
  const Json& spaces = splitters.back();
  require_option(spaces, "Metaspace", "replacement", metaspace);
  require_option(spaces, "Metaspace", "split", true);
  const bool never = value_or<std::string>(spaces, "prepend_scheme", "always") == "never";
  if (!never) require_option(spaces, "Metaspace", "prepend_scheme", "always");
  spec.add_prefix_space = !never && value_or(spaces, "add_prefix_space", true);
  require_option(model, "Unigram", "byte_fallback", false);
  const Json unknown = value_or(model, "unk_id", Json());
  require(unknown.is_number_unsigned() && unknown < spec.vocabulary.pieces.size(),
          "Unigram's unk_id is not in the vocabulary");
  defaults.unknown_token = spec.vocabulary.pieces[unknown.get<std::size_t>()].text;
}

/// [CLS] A [SEP] B [SEP] with a second token type, or RoBERTa's <s> A </s> </s> B </s> with one.
inline PairTemplate standard_template(std::int32_t cls, std::int32_t sep, bool roberta) {
  return roberta ? PairTemplate{{cls}, {sep, sep}, {sep}, 0} : PairTemplate{{cls}, {sep}, {sep}, 1};
}

inline PairTemplate read_template(const Json& processor) {
  constexpr std::string_view unsupported =
      "TemplateProcessing is supported only as: tokens, A and tokens of type 0, then B and tokens of one "
      "type";
  PairTemplate pair;
  std::vector<std::int32_t>* part = &pair.prefix;
  for (const Json& item : processor.at("pair")) {
    const bool is_text = item.contains("Sequence");
    const Json& fields = item.at(is_text ? "Sequence" : "SpecialToken");
    const auto name = fields.at("id").get<std::string>();
    const std::int32_t type = token_id(fields.at("type_id"));
    if (is_text) {
      require(name == "A" ? part == &pair.prefix : part == &pair.middle, unsupported);
      part = name == "A" ? &pair.middle : &pair.suffix;
      if (name != "A") pair.second_type = type;
    } else {
      const Json& ids = processor.at("special_tokens").at(name).at("ids");
      require(ids.size() == 1, "TemplateProcessing with several ids for one token is not supported");
      part->push_back(token_id(ids.at(0)));
    }
    require(type == pair.second_type, unsupported);
  }
  require(part == &pair.suffix, unsupported);
  return pair;
}

inline void read_post_processors(const Json& steps, TokenizerSpec& spec, FileDefaults& defaults) {
  for (const Json& step : steps) {
    const std::string type = type_of(step);
    const bool roberta = type == "RobertaProcessing";
    if (type == "TemplateProcessing") {
      defaults.pair_template = read_template(step);
    } else if (roberta || type == "BertProcessing") {
      defaults.pair_template =
          standard_template(token_id(step.at("cls").at(1)), token_id(step.at("sep").at(1)), roberta);
    } else {
      require(type == "ByteLevel", "the post-processor ", type, " is not supported");
    }
    if (spec.algorithm == Algorithm::bpe && (roberta || type == "ByteLevel")) {
      spec.trim_offsets = value_or(step, "trim_offsets", true);
    }
  }
}

/// Truncation and padding only record the last call before saving, and the decoder is of no use here.
inline FileDefaults read_components(const Json& file, TokenizerSpec& spec) {
  const Json& model = file.at("model");
  const bool has_scores = model.at("vocab").is_array();
  const char* untyped = has_scores ? "Unigram" : "WordPiece";  // Files of 2020 do not name their model.
  const auto type = value_or<std::string>(model, "type", model.contains("merges") ? "BPE" : untyped);
  const Json normalizers = steps_of(file, "normalizer", "normalizers");
  const Json splitters = steps_of(file, "pre_tokenizer", "pretokenizers");
  FileDefaults defaults;
  if (type == "WordPiece") {
    read_wordpiece(model, normalizers, splitters, spec, defaults);
  } else if (type == "BPE") {
    read_bpe(model, normalizers, splitters, spec);
  } else {
    require(type == "Unigram", "the model ", type, " is not supported");
    require(has_scores, "Unigram's vocabulary is not a list of pieces and scores");
    read_unigram(model, normalizers, splitters, spec, defaults);
  }
  read_post_processors(steps_of(file, "post_processor", "processors"), spec, defaults);
  for (const Json& token : value_or(file, "added_tokens", Json::array())) {
    spec.added_tokens.push_back(read_added_token(token, token_id(token.at("id"))));
  }
  return defaults;
}

}  // namespace legere::tokenizing

// ==== legere/text/read_spec.hpp
// Reading a tokenizer's folder. A key of tokenizer_config.json overrides tokenizer.json; an absent key
// leaves the file's value, or transformers' default where there is only a bare vocabulary.

#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace legere::tokenizing {

/// The control tokens that transformers' class for each algorithm assumes.
inline std::map<std::string, std::string> default_roles(Algorithm algorithm) {
  if (algorithm == Algorithm::bpe) {
    return {{"bos_token", "<s>"},   {"eos_token", "</s>"},  {"cls_token", "<s>"},    {"sep_token", "</s>"},
            {"pad_token", "<pad>"}, {"unk_token", "<unk>"}, {"mask_token", "<mask>"}};
  }
  std::map<std::string, std::string> roles{
      {"cls_token", "[CLS]"}, {"sep_token", "[SEP]"}, {"mask_token", "[MASK]"}};
  if (algorithm == Algorithm::wordpiece) {
    roles.insert({{"pad_token", "[PAD]"}, {"unk_token", "[UNK]"}});
  } else {
    roles.insert(
        {{"pad_token", "<pad>"}, {"unk_token", "<unk>"}, {"bos_token", "[CLS]"}, {"eos_token", "[SEP]"}});
  }
  return roles;
}

class SpecReader {
 public:
  explicit SpecReader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  TokenizerSpec read() && {
    const Json config = read_settings("tokenizer_config.json");
    if (has("tokenizer.json")) {
      spec_.source = path("tokenizer.json");
      const Json file = read_vocabulary_json(spec_.source, spec_.vocabulary, /*bare=*/false);
      defaults_ = blaming(spec_.source, [&] { return read_components(file, spec_); });
    } else {
      read_bare_vocabulary(config);
    }
    role_names_ = default_roles(spec_.algorithm);
    if (defaults_.unknown_token) role_names_["unk_token"] = *defaults_.unknown_token;
    blaming(path("tokenizer_config.json"), [&] {
      read_options(config);
      read_control_names(config);
      read_added_tokens_decoder(config);
    });
    if (!config.contains("added_tokens_decoder")) read_older_files();
    blaming(spec_.source, [&] { resolve_control_tokens(); });
    return std::move(spec_);
  }

 private:
  std::string path(const char* name) const { return (folder_ / name).string(); }

  /// A broken link counts, so that reading it reports the cause.
  bool has(const char* name) const {
    std::error_code ignored;
    return std::filesystem::exists(std::filesystem::symlink_status(folder_ / name, ignored));
  }

  /// An optional file. The vocabulary's parser reads it for the sake of its limits on size and depth.
  Json read_settings(const char* name) const {
    Vocabulary unused;
    return has(name) ? read_vocabulary_json(folder_ / name, unused, /*bare=*/false) : Json::object();
  }

  void read_bare_vocabulary(const Json& config) {
    if (has("vocab.txt")) {
      require_class(config, {"Bert", "DistilBert", "Electra"});
      spec_.source = path("vocab.txt");
      spec_.vocabulary = read_wordpiece_files(folder_);
      spec_.normalizer = {.clean = true, .isolate_han = true, .lowercase = true};
    } else if (has("vocab.json")) {
      require_class(config, {"Roberta"});
      spec_.algorithm = Algorithm::bpe;
      spec_.source = path("vocab.json") + " with merges.txt";
      spec_.vocabulary = read_bpe_files(folder_);
      spec_.trim_offsets = true;
    } else {
      require(!has("spiece.model"), path("spiece.model"),
              ": SentencePiece's own format is not supported; add the model's tokenizer.json beside it");
      fail(folder_.string(),
           ": no tokenizer: expected tokenizer.json, vocab.txt, or vocab.json with merges.txt");
    }
  }

  /// Other classes keep their vocabularies under the same names but split text by rules of their own.
  void require_class(const Json& config, const std::set<std::string>& families) const {
    blaming(path("tokenizer_config.json"), [&] {
      const auto name = value_or<std::string>(config, "tokenizer_class", "");
      require(name.empty() || families.contains(name.substr(0, name.find("Tokenizer"))), name,
              " is not supported without a tokenizer.json");
    });
  }

  void read_options(const Json& config) {
    NormalizerSpec& normalizer = spec_.normalizer;
    if (spec_.algorithm != Algorithm::bpe) {
      normalizer.lowercase = value_or(config, "do_lower_case", normalizer.lowercase);
    }
    if (spec_.algorithm != Algorithm::wordpiece) {
      spec_.add_prefix_space = value_or(config, "add_prefix_space", spec_.add_prefix_space);
    }
    switch (spec_.algorithm) {
      case Algorithm::wordpiece:
        // Null is a value here: accents go if case does.
        normalizer.strip_accents = config.contains("strip_accents")
                                       ? value_or(config, "strip_accents", normalizer.lowercase)
                                       : defaults_.strip_accents.value_or(normalizer.lowercase);
        normalizer.isolate_han = value_or(config, "tokenize_chinese_chars", normalizer.isolate_han);
        break;
      case Algorithm::bpe:
        spec_.trim_offsets = value_or(config, "trim_offsets", spec_.trim_offsets);
        break;
      case Algorithm::unigram:
        normalizer.strip_accents = !value_or(config, "keep_accents", !normalizer.strip_accents);
        break;
    }
    const double length = value_or(config, "model_max_length", 0.0);  // About 1e30 when unset.
    if (length >= 1 && length <= std::numeric_limits<std::uint32_t>::max()) {
      spec_.model_max_length = static_cast<std::uint32_t>(length);
    }
  }

  void read_control_names(const Json& settings) {
    const auto content = [](const Json& token) {
      return (token.is_object() ? token.at("content") : token).get<std::string>();
    };
    for (const char* role :
         {"bos_token", "eos_token", "cls_token", "sep_token", "pad_token", "unk_token", "mask_token"}) {
      const Json token = value_or(settings, role, Json());
      if (!token.is_null()) role_names_[role] = content(token);
    }
    for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
      for (const Json& token : value_or(settings, list, Json())) control_names_.push_back(content(token));
    }
  }

  void read_added_tokens_decoder(const Json& config) {
    const Json tokens = value_or(config, "added_tokens_decoder", Json::object());
    for (const auto& [id, token] : tokens.items()) {
      spec_.added_tokens.push_back(read_added_token(token, token_id(parse_json(id, "an added token's id"))));
    }
  }

  /// The files that `added_tokens_decoder` replaced. tokenizer.json knows its added tokens better.
  void read_older_files() {
    const Json names = read_settings("special_tokens_map.json");
    blaming(path("special_tokens_map.json"), [&] { read_control_names(names); });
    const Json ids = read_settings("added_tokens.json");
    std::vector<AddedToken> tokens;
    blaming(path("added_tokens.json"), [&] {
      for (const auto& [content, id] : ids.items()) {
        tokens.push_back({.content = content, .id = token_id(id), .normalized = true});
      }
    });
    spec_.added_tokens.insert(spec_.added_tokens.begin(), tokens.begin(), tokens.end());
  }

  /// The added tokens, one an id (the last listed), with every piece that is named as a control token or
  /// used by the file's template, all of those marked special.
  std::map<std::int32_t, AddedToken> mark_control_tokens() const {
    std::set<std::string_view> names(control_names_.begin(), control_names_.end());
    for (const auto& [role, name] : role_names_) names.insert(name);
    const PairTemplate pair = defaults_.pair_template.value_or(PairTemplate{});
    std::set<std::int32_t> ids;
    for (const auto* part : {&pair.prefix, &pair.middle, &pair.suffix})
      ids.insert(part->begin(), part->end());
    const auto is_control = [&](std::string_view name, std::int32_t id) {
      return names.contains(name) || ids.contains(id);
    };

    std::map<std::int32_t, AddedToken> tokens;
    for (const Piece& piece : spec_.vocabulary.pieces) {
      if (is_control(piece.text, piece.id)) tokens[piece.id] = {.content = piece.text, .id = piece.id};
    }
    for (const AddedToken& token : spec_.added_tokens) tokens[token.id] = token;
    for (auto& [id, token] : tokens) token.special = token.special || is_control(token.content, id);
    for (const std::int32_t id : ids) {
      require(tokens.contains(id), "the template's id ", id, " is not in the vocabulary");
    }
    return tokens;
  }

  void resolve_control_tokens() {
    const std::map<std::int32_t, AddedToken> tokens = mark_control_tokens();
    spec_.added_tokens.clear();
    for (const auto& [id, token] : tokens) {
      spec_.added_tokens.push_back(token);
      for (const auto& [role, name] : role_names_) {
        if (name == token.content) spec_.roles[role] = token;
      }
    }
    const auto id_of = [&](const std::string& role) {
      require(spec_.roles.contains(role), "the vocabulary lacks the ", role, " ", role_names_[role]);
      return spec_.roles[role].id;
    };
    const bool is_bpe = spec_.algorithm == Algorithm::bpe;
    if (!is_bpe) spec_.unknown_id = id_of("unk_token");
    if (defaults_.pair_template) {
      spec_.pair_template = *defaults_.pair_template;
    } else {
      const std::int32_t cls = id_of("cls_token");
      spec_.pair_template = standard_template(cls, id_of("sep_token"), is_bpe);
    }
  }

  std::filesystem::path folder_;
  TokenizerSpec spec_;
  FileDefaults defaults_;
  std::map<std::string, std::string> role_names_;
  std::vector<std::string> control_names_;  ///< Control tokens without a role.
};

}  // namespace legere::tokenizing

// ==== legere/text/wordpiece.hpp
// WordPiece (BERT, ELECTRA, DistilBERT): each word is covered from the left by the longest piece that fits.

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace legere::tokenizing {

class WordPiece {
 public:
  explicit WordPiece(const TokenizerSpec& spec)
      : unknown_id_(spec.unknown_id), max_word_length_(spec.max_word_length) {
    const auto controls = control_ids(spec);
    for (const Piece& piece : spec.vocabulary.pieces) {
      if (controls.contains(piece.id)) continue;
      const std::string_view text = piece.text;
      first_pieces_.insert(text, piece.id);
      if (text.starts_with(spec.continuation)) {
        later_pieces_.insert(text.substr(spec.continuation.size()), piece.id);
      }
    }
  }

  /// Appends the tokens of `text` from byte `at` on. White space parts words; a punctuation mark is one.
  void encode(std::string_view text, std::size_t at, Encoding& out) const {
    const auto is_in_word = [](char32_t c) {
      return (c >= 'a' && c <= 'z') || (!is_white_space(c) && !is_punctuation(c));
    };
    while (at < text.size()) {
      const CodePoint first = code_point_at(text, at);
      std::size_t end = at + first.size;
      if (is_in_word(first.value)) end = end_of_run(text, end, is_in_word);
      if (!is_white_space(first.value)) encode_word(text.substr(0, end), at, out);
      at = end;
    }
  }

 private:
  /// The word runs from `begin` to the end of `text`. If any part has no piece, all of it is unknown.
  void encode_word(std::string_view text, std::size_t begin, Encoding& out) const {
    const std::string_view word = text.substr(begin);
    const std::size_t token_count = out.ids.size();
    bool known = word.size() <= max_word_length_ || count_code_points(word) <= max_word_length_;
    for (std::size_t at = begin; known && at < text.size();) {
      const Trie::Match match = (at == begin ? first_pieces_ : later_pieces_).longest_prefix(text.substr(at));
      known = match.size > 0;
      append_token(out, match.value, {at, at + match.size});
      at += match.size;
    }
    if (known) return;
    out.ids.resize(token_count);
    out.offsets.resize(token_count);
    append_token(out, unknown_id_, {begin, text.size()});
  }

  Trie first_pieces_;
  Trie later_pieces_;
  std::int32_t unknown_id_;
  std::size_t max_word_length_;
};

}  // namespace legere::tokenizing

// ==== legere/text/write_spec.hpp
// Writing tokenizer.json and tokenizer_config.json in agreement, since transformers takes parts from each.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace legere::tokenizing {

/// The name of an added token, as all control tokens are.
inline const std::string& name_of(const TokenizerSpec& spec, std::int32_t id) {
  return std::ranges::lower_bound(spec.added_tokens, id, {}, &AddedToken::id)->content;
}

inline Json template_json(const TokenizerSpec& spec) {
  Json items = Json::array();
  Json tokens = Json::object();
  const auto add = [&](const char* kind, const std::string& name, std::int32_t type) {
    items.push_back(Json::object({{kind, {{"id", name}, {"type_id", type}}}}));
  };
  const auto add_tokens = [&](const std::vector<std::int32_t>& ids, std::int32_t type) {
    for (const std::int32_t id : ids) {
      const std::string& name = name_of(spec, id);
      add("SpecialToken", name, type);
      tokens[name] = {{"id", name}, {"ids", Json::array({id})}, {"tokens", Json::array({name})}};
    }
  };
  const PairTemplate& pair = spec.pair_template;
  add_tokens(pair.prefix, 0);
  add("Sequence", "A", 0);
  const Json opening = items;
  add_tokens(pair.suffix, 0);
  const Json single = std::exchange(items, opening);
  add_tokens(pair.middle, 0);
  add("Sequence", "B", pair.second_type);
  add_tokens(pair.suffix, pair.second_type);
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", items}, {"special_tokens", tokens}};
}

inline Json piece_ids(const Vocabulary& vocabulary) {
  Json ids = Json::object();
  for (const Piece& piece : vocabulary.pieces) ids[piece.text] = piece.id;
  return ids;
}

inline void describe_wordpiece(const TokenizerSpec& spec, Json& file, Json& config) {
  const NormalizerSpec& normalizer = spec.normalizer;
  // Left null where it can be, so that it still follows a user's later change of case.
  const Json strip_accents =
      normalizer.strip_accents == normalizer.lowercase ? Json() : Json(normalizer.strip_accents);
  file["normalizer"] = {{"type", "BertNormalizer"},
                        {"clean_text", normalizer.clean},
                        {"handle_chinese_chars", normalizer.isolate_han},
                        {"strip_accents", strip_accents},
                        {"lowercase", normalizer.lowercase}};
  file["pre_tokenizer"] = component("BertPreTokenizer");
  file["decoder"] = {{"type", "WordPiece"}, {"prefix", spec.continuation}, {"cleanup", true}};
  file["model"] = {{"type", "WordPiece"},
                   {"unk_token", name_of(spec, spec.unknown_id)},
                   {"continuing_subword_prefix", spec.continuation},
                   {"max_input_chars_per_word", spec.max_word_length},
                   {"vocab", piece_ids(spec.vocabulary)}};
  config["do_lower_case"] = normalizer.lowercase;
  config["strip_accents"] = strip_accents;
  config["tokenize_chinese_chars"] = normalizer.isolate_han;
  const TokenizerSpec usual;
  if (normalizer.clean && spec.continuation == usual.continuation &&
      spec.max_word_length == usual.max_word_length) {
    config["tokenizer_class"] = "BertTokenizer";
  }
}

inline void describe_bpe(const TokenizerSpec& spec, Json& file, Json& config) {
  const Json options = {{"add_prefix_space", spec.add_prefix_space}, {"trim_offsets", spec.trim_offsets}};
  Json byte_level = component("ByteLevel");
  byte_level.update(options);
  file["pre_tokenizer"] = file["decoder"] = byte_level;
  file["post_processor"] = {{"type", "Sequence"}, {"processors", {byte_level, file["post_processor"]}}};
  file["model"] = {
      {"type", "BPE"}, {"vocab", piece_ids(spec.vocabulary)}, {"merges", spec.vocabulary.merges}};
  config.update(options);
  config["tokenizer_class"] = "RobertaTokenizer";
}

inline void describe_unigram(const TokenizerSpec& spec, Json& file, Json& config) {
  const NormalizerSpec& normalizer = spec.normalizer;
  const Json spaces = {{"type", "Metaspace"},
                       {"replacement", metaspace},
                       {"prepend_scheme", spec.add_prefix_space ? "always" : "never"},
                       {"split", true}};
  file["normalizer"] = {{"type", "Sequence"}, {"normalizers", albert_steps(normalizer)}};
  file["pre_tokenizer"] = file["decoder"] = spaces;
  if (spec.split_white_space) {
    file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {component("WhitespaceSplit"), spaces}}};
  }
  Json pieces = Json::array();
  for (const Piece& piece : spec.vocabulary.pieces) pieces.push_back(Json::array({piece.text, piece.score}));
  file["model"] = {{"type", "Unigram"}, {"unk_id", spec.unknown_id}, {"vocab", std::move(pieces)}};
  config["do_lower_case"] = normalizer.lowercase;
  config["keep_accents"] = !normalizer.strip_accents;
  config["add_prefix_space"] = spec.add_prefix_space;
  if (normalizer.fold_quotes && !normalizer.squeeze_spaces && spec.split_white_space &&
      spec.unknown_id == 1) {
    config["tokenizer_class"] = "AlbertTokenizer";
  }
}

/// Whether a family's class in transformers would add no token and arrive at the same template.
inline bool has_usual_control_tokens(const TokenizerSpec& spec) {
  const auto is_filled = [&](const auto& role) { return spec.roles.contains(role.first); };
  return std::ranges::all_of(default_roles(spec.algorithm), is_filled) &&
         spec.pair_template == standard_template(spec.roles.at("cls_token").id, spec.roles.at("sep_token").id,
                                                 spec.algorithm == Algorithm::bpe);
}

inline void describe_added_tokens(const TokenizerSpec& spec, Json& file, Json& config) {
  Json& listed = file["added_tokens"] = Json::array();
  // With this key present, readers ignore any special_tokens_map.json or added_tokens.json left behind.
  Json& by_id = config["added_tokens_decoder"] = Json::object();
  for (const AddedToken& token : spec.added_tokens) {
    Json entry = {{"content", token.content},       {"special", token.special},
                  {"normalized", token.normalized}, {"single_word", token.single_word},
                  {"lstrip", token.lstrip},         {"rstrip", token.rstrip}};
    by_id[std::to_string(token.id)] = entry;
    entry["id"] = token.id;
    listed.push_back(std::move(entry));
  }
  for (const auto& [role, token] : spec.roles) config[role] = token.content;
}

inline void write_spec(const TokenizerSpec& spec, const std::filesystem::path& folder) {
  Json file = {{"version", "1.0"}, {"normalizer", nullptr}, {"post_processor", template_json(spec)}};
  Json config = Json::object();
  if (spec.algorithm == Algorithm::wordpiece) describe_wordpiece(spec, file, config);
  if (spec.algorithm == Algorithm::bpe) describe_bpe(spec, file, config);
  if (spec.algorithm == Algorithm::unigram) describe_unigram(spec, file, config);
  describe_added_tokens(spec, file, config);
  // A family's class rebuilds the usual pipeline whatever the file says. This one obeys the file.
  if (!config.contains("tokenizer_class") || !has_usual_control_tokens(spec)) {
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
  }
  // Not every class returns token types unasked, and a model that gets none takes type 0 throughout.
  if (spec.pair_template.second_type != 0 && config["tokenizer_class"] != "BertTokenizer") {
    config["model_input_names"] = {"input_ids", "token_type_ids", "attention_mask"};
  }
  if (spec.model_max_length) config["model_max_length"] = *spec.model_max_length;

  std::error_code error;
  std::filesystem::create_directories(folder, error);
  require(!error, folder.string(), ": cannot create: ", error.message());
  write_file(folder / "tokenizer.json", file.dump());
  write_json(folder / "tokenizer_config.json", config);
}

}  // namespace legere::tokenizing

// ==== legere/text/tokenizer.hpp
// Text to token ids, with offsets into the untouched text: WordPiece, byte-level BPE or Unigram.
// The steps are Hugging Face's: cut out added tokens, normalise, split into words, run the model on each.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

namespace legere {

/// Immutable, so any number of threads may share one. Copies share their tables.
class Tokenizer {
 public:
  static constexpr std::size_t max_text_bytes = std::size_t{1} << 30U;

  /// Reads tokenizer.json, else vocab.txt, else vocab.json with merges.txt; then tokenizer_config.json.
  static Tokenizer load(const std::filesystem::path& folder) {
    tokenizing::TokenizerSpec spec = tokenizing::SpecReader(folder).read();
    const std::string source = spec.source;
    return Tokenizer(
        tokenizing::blaming(source, [&] { return std::make_shared<const State>(std::move(spec)); }));
  }

  /// "[SEP]", "<mask>" and the like are plain text here. Throws where `text` is not UTF-8.
  Encoding encode(std::string_view text) const {
    require(text.size() <= max_text_bytes, "the text has ", text.size(), " bytes, over the limit of 1 GiB");
    require_utf8(text);
    const std::size_t expected_tokens = text.size() / 4 + 4;
    Encoding out;
    out.ids.reserve(expected_tokens);
    out.offsets.reserve(expected_tokens);
    split(state_->raw_tokens, text, out, [&](TextRange stretch) { encode_stretch(text, stretch, out); });
    // The text's own first space stands in for the prefix space, and Hugging Face leaves it untrimmed.
    const tokenizing::TokenizerSpec& spec = state_->spec;
    if (spec.trim_offsets && spec.add_prefix_space && text.starts_with(' ') && out.offsets[0].begin == 1) {
      out.offsets[0] = {0, out.offsets[0].size() == 0 ? 0 : out.offsets[0].end};
    }
    return out;
  }

  const PairTemplate& pair_template() const { return state_->spec.pair_template; }

  std::optional<std::int32_t> mask_id() const {
    const auto found = state_->spec.roles.find("mask_token");
    if (found == state_->spec.roles.end()) return std::nullopt;
    return found->second.id;
  }

  /// The largest id plus one.
  std::size_t vocabulary_size() const { return static_cast<std::size_t>(state_->largest_id) + 1; }

  /// Writes tokenizer.json and tokenizer_config.json, which `load` and transformers' AutoTokenizer read.
  void save(const std::filesystem::path& folder) const { tokenizing::write_spec(state_->spec, folder); }

 private:
  using Model = std::variant<tokenizing::WordPiece, tokenizing::ByteBpe, tokenizing::Unigram>;

  struct State {
    explicit State(tokenizing::TokenizerSpec description)
        : spec(std::move(description)), normalizer(spec.normalizer), model(make_model(spec)) {
      for (const tokenizing::Piece& piece : spec.vocabulary.pieces)
        largest_id = std::max(largest_id, piece.id);
      for (const tokenizing::AddedToken& token : spec.added_tokens) {
        largest_id = std::max(largest_id, token.id);
        tokenizing::require_piece_limit(token.content);
        if (token.special) continue;
        if (token.normalized) {
          normalized_tokens.add(normalizer(token.content).text(), token);
        } else {
          raw_tokens.add(token.content, token);
        }
      }
    }

    tokenizing::TokenizerSpec spec;
    tokenizing::Normalizer normalizer;
    Model model;
    tokenizing::AddedTokens raw_tokens;
    tokenizing::AddedTokens normalized_tokens;
    std::int32_t largest_id = 0;
  };

  explicit Tokenizer(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  static Model make_model(const tokenizing::TokenizerSpec& spec) {
    if (spec.algorithm == tokenizing::Algorithm::wordpiece) return tokenizing::WordPiece(spec);
    if (spec.algorithm == tokenizing::Algorithm::bpe) return tokenizing::ByteBpe(spec);
    return tokenizing::Unigram(spec);
  }

  /// Appends the `tokens` found in `text`, and leaves the stretches between them to `on_text`.
  template <class OnText>
  void split(const tokenizing::AddedTokens& tokens, std::string_view text, Encoding& out,
             const OnText& on_text) const {
    tokens.split(text, on_text, [&](std::int32_t id, TextRange range) {
      tokenizing::append_token(out, id, state_->spec.trim_offsets ? trim(text, range) : range);
    });
  }

  void encode_stretch(std::string_view text, TextRange stretch, Encoding& out) const {
    const std::string_view source = text.substr(stretch.begin, stretch.size());
    const std::size_t first_token = out.offsets.size();
    if (state_->spec.algorithm == tokenizing::Algorithm::bpe) {
      encode_normalized(source, out);
    } else {
      const tokenizing::AlignedText normalized = state_->normalizer(source);
      encode_normalized(normalized.text(), out);
      for (TextRange& range : std::span(out.offsets).subspan(first_token)) {
        range = normalized.in_source(source, range);
      }
    }
    for (TextRange& range : std::span(out.offsets).subspan(first_token)) {
      range = {stretch.begin + range.begin, stretch.begin + range.end};
    }
  }

  /// Appends tokens with offsets into `text`.
  void encode_normalized(std::string_view text, Encoding& out) const {
    split(state_->normalized_tokens, text, out, [&](TextRange stretch) {
      std::visit([&](const auto& model) { model.encode(text.substr(0, stretch.end), stretch.begin, out); },
                 state_->model);
    });
  }

  std::shared_ptr<const State> state_;
};

}  // namespace legere

// ==== legere/task/sequence.hpp
// One input of the encoder, and the head's output for it.

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

namespace legere {

using TokenIds = std::vector<std::int32_t>;

/// Half-open positions in a list of tokens.
struct TokenRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
  bool contains(TokenRange other) const { return begin <= other.begin && other.end <= end; }
  friend auto operator<=>(const TokenRange&, const TokenRange&) = default;
};

inline std::span<const std::int32_t> slice(const TokenIds& ids, TokenRange range) {
  return std::span(ids).subspan(range.begin, range.size());
}

/// Tokens of a sequence that are numbered from position 0, and all attend to the same tokens.
struct Strand {
  TokenRange tokens{};
  TokenRange read{};  ///< Counted from its own first token.
  RandomKey key{};
};

struct Sequence {
  TokenIds ids{};
  std::size_t passage_begin = 0;  ///< Tokens from here on have `passage_type`, and those before it type 0.
  std::int32_t passage_type = 0;
  TokenRange read{};  ///< The rows that the head reads.
  RandomKey key{};    ///< Its identity under dropout.
  /// For a model that fuses windows: this is another window of the sequence before it, and shares its logits.
  bool continues = false;
  /// Further copies of the question, at the end of `ids`. Each attends to itself and to the passage, and has
  /// logits of its own in place of the sequence's. Nothing else attends to it.
  std::vector<Strand> copies{};

  /// The question and the passage, without the copies.
  Strand trunk() const {
    return copies.empty() ? Strand{{0, ids.size()}, read, key}
                          : Strand{{0, copies.front().tokens.begin}, {}, key};
  }

  std::size_t count_logits() const { return continues ? 0 : std::max<std::size_t>(copies.size(), 1); }

  void add_copy(const PairTemplate& frame, std::span<const std::int32_t> question, TokenRange rows,
                RandomKey own) {
    const std::size_t begin = ids.size();
    append({frame.prefix, question, frame.middle});
    copies.push_back({{begin, ids.size()}, rows, own});
  }

  void append(std::initializer_list<std::span<const std::int32_t>> parts) {
    for (const auto part : parts) ids.append_range(part);
  }

  static std::size_t control_tokens(const PairTemplate& frame) {
    return frame.prefix.size() + frame.middle.size() + frame.suffix.size();
  }

  /// As in [CLS] question [SEP] passage [SEP]. Control tokens come only from the template, never from text.
  static Sequence pair(const PairTemplate& frame, std::span<const std::int32_t> question,
                       std::span<const std::int32_t> passage) {
    Sequence sequence{.passage_begin = frame.prefix.size() + question.size() + frame.middle.size(),
                      .passage_type = frame.second_type};
    sequence.ids.reserve(sequence.passage_begin + passage.size() + frame.suffix.size());
    sequence.append({frame.prefix, question, frame.middle, passage, frame.suffix});
    sequence.read = {0, sequence.ids.size()};
    return sequence;
  }
};

/// A sequence's logits, [rows, width], on the host.
struct Logits {
  std::span<const double> values{};
  std::span<double> gradient{};  ///< In training: zeros of the same shape, for the loss to add to.
  std::size_t width = 1;
  std::span<std::optional<double>> log_sums{};  ///< For each row, once it has been needed.

  std::size_t rows() const { return values.size() / width; }
  std::span<const double> row(std::size_t index) const { return values.subspan(index * width, width); }
  double& gradient_at(std::size_t row, std::size_t column) const { return gradient[row * width + column]; }

  /// ln softmax(row)[column]. A row's sum is taken once, however many options ask.
  double log_probability(std::size_t index, std::size_t column) const {
    if (!log_sums[index]) log_sums[index] = log_sum_exp(row(index));
    return row(index)[column] - *log_sums[index];
  }
};

}  // namespace legere

// ==== legere/task/cloze.hpp
// What cloze heads are given and give back.

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace legere {

/// A question's tokens, and those among them that stand in its blank.
struct FilledQuestion {
  TokenIds ids{};
  TokenRange blank{};
  bool cut = false;
};

/// Puts the option in the text before tokenizing, so that its pieces are those it has in that sentence
/// (with a leading space, under byte-level BPE). A question above `limit` tokens keeps those around the
/// blank.
inline FilledQuestion fill_blank(const Tokenizer& tokenizer, std::string_view question,
                                 std::string_view option, std::size_t limit) {
  const std::size_t at = find_blank(question);
  const Encoding encoding = tokenizer.encode(std::string(question).replace(at, placeholder.size(), option));

  TokenRange blank;
  for (std::size_t i = 0; i < encoding.ids.size(); ++i) {
    const TextRange token = encoding.offsets[i];
    if (std::max(token.begin, at) >= std::min(token.end, at + option.size())) continue;
    blank = {blank.size() == 0 ? i : blank.begin, i + 1};
  }
  require(blank.size() > 0 && !trim(option).empty(), "an option is blank");
  require(blank.size() <= limit, "an option has ", blank.size(), " tokens, and the whole question may have ",
          limit);

  const std::size_t length = std::min(encoding.ids.size(), limit);
  const std::size_t first = std::min(blank.begin - std::min(blank.begin, (length - blank.size()) / 2),
                                     encoding.ids.size() - length);
  const auto kept = slice(encoding.ids, {first, first + length});
  return {{kept.begin(), kept.end()}, {blank.begin - first, blank.end - first}, length < encoding.ids.size()};
}

/// The question as a head shows it to the encoder. Options with equal probes share their passes.
struct Probe {
  TokenIds ids{};
  /// The tokens of `ids` whose hidden states the head reads. If empty, it reads the sequence's first token.
  TokenRange read{};

  friend auto operator<=>(const Probe&, const Probe&) = default;
};

/// A head's output for one option in one window.
struct OptionOutput {
  Logits logits{};
  std::span<const std::int32_t> pieces{};  ///< The option's tokens.
  bool gold = false;                       ///< In training.
};

/// Each option's score in one window of the passage, or in all of them where they are fused.
struct WindowScores {
  TextRange bytes{};
  std::vector<double> scores{};
};

/// The answer to a cloze question.
struct Choice {
  std::size_t index = 0;  ///< Of the best option; the first, among equals.
  std::string option{};
  std::vector<double> logits{};         ///< For each option, as the head gave it.
  std::vector<double> scores{};         ///< The same, with higher always better.
  std::vector<double> probabilities{};  ///< The softmax of the scores.
  bool question_cut = false;
  std::string head{};                   ///< Its name, by which an ensemble knows whose logits it may average.
  std::string error{};                  ///< Under `keep_going`, why there is no choice.
  std::vector<WindowScores> windows{};  ///< Only under `window_scores`.

  static Choice from_logits(std::span<const std::string> options, std::vector<double> logits,
                            bool higher_is_better) {
    Choice choice{.logits = std::move(logits)};
    for (const double logit : choice.logits) choice.scores.push_back(higher_is_better ? logit : -logit);
    choice.probabilities = softmax(choice.scores);
    choice.index = std::ranges::max_element(choice.scores) - choice.scores.begin();
    choice.option = options[choice.index];
    return choice;
  }
};

}  // namespace legere

// ==== legere/task/kinds.hpp
// The words in which policies say what they are for, so that a wrong pairing can be refused.

#include <concepts>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace legere {

enum class Task : std::uint8_t { cloze, span };

constexpr std::string_view name_of(Task task) { return task == Task::cloze ? "cloze" : "span"; }

/// What a head asks its loss to judge. A binary logit x comes as the two logits (0, x).
enum class Decision : std::uint8_t { binary, multi_class };

/// Returns the loss for logits whose right class is `target`, and writes its gradient.
using LossFunction =
    std::function<double(std::span<const double> logits, std::size_t target, std::span<double> gradient)>;

/// Every policy but a backend has a name, by which the program and saved models know it.
template <class T>
concept Named = requires(const T& policy) {
  { policy.name } -> std::convertible_to<std::string_view>;
};

/// A head, loss or optimizer may have a member `record()` that gives its settings as a JSON object. A run
/// then refuses to resume under other settings.
template <class Policy>
Json record_of(const Policy& policy) {
  if constexpr (requires { policy.record(); }) return policy.record();
  if constexpr (requires { policy.recorded; }) return policy.recorded;  // It is erased already.
  return Json::object();
}

}  // namespace legere

// ==== legere/task/span.hpp
// What the span task is set to do, and what it answers.

#include <array>
#include <cstdint>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace legere {

/// The pieces of a passage that an answer is made of.
enum class Boundaries : std::uint8_t {
  given,  ///< The example's own `boundaries`, where it has any.
  sentences,
  none,
};
inline constexpr std::array boundaries_names{"given", "sentences", "none"};

/// What is left unset comes from the saved model, or else from the default.
struct SpanSettings {
  std::optional<int> max_answer_length{};  ///< In tokens. 64, and training raises it to fit its data.
  std::optional<bool> no_answer{};         ///< May abstain. Off, until trained on unanswerable questions.
  std::optional<bool> whole_words{};       ///< Answers never start or end inside a word. On.
  std::optional<Boundaries> boundaries{};  ///< In decoding and in training. Those given.
};

struct SpanPlace {
  std::size_t document = 0;
  TextRange bytes{};

  friend auto operator<=>(const SpanPlace&, const SpanPlace&) = default;
};

/// One piece of a passage, or "no answer", which has an empty text.
struct Candidate {
  std::string text{};
  std::size_t start = 0;     ///< In code points of the caller's untouched passage.
  std::size_t end = 0;       ///< Exclusive.
  TextRange bytes{};         ///< The same place in bytes.
  double score = 0;          ///< Start logit + end logit. It compares across windows and passages.
  double confidence = 0;     ///< See Calibration. If that was fitted, the chance of an exact match.
  std::size_t document = 0;  ///< 0 is the example's `context`, and 1 the first of its `other_documents`.

  bool found() const { return !text.empty(); }
  SpanPlace place() const { return {document, bytes}; }
};

/// The answer to a span question.
struct Answer : Candidate {
  /// The `top_k` best spans, best first. They are spans even where the answer is "no answer".
  std::vector<Candidate> spans{};
  bool question_cut = false;
  std::string error{};  ///< Under `keep_going`, why there is no answer.
  double no_answer_score = 0;
  double no_answer_confidence = 0;  ///< 0 where the model may not abstain.
};

/// Of spans that come best first, keeps those that overlap none that is kept.
inline void drop_overlapping(std::vector<Candidate>& spans) {
  std::set<SpanPlace> kept;
  std::erase_if(spans, [&](const Candidate& span) {
    const auto overlaps = [&](const SpanPlace& other) {
      return other.document == span.document && other.bytes.begin < span.bytes.end &&
             span.bytes.begin < other.bytes.end;
    };
    const auto next = kept.lower_bound(span.place());
    if ((next != kept.end() && overlaps(*next)) || (next != kept.begin() && overlaps(*std::prev(next))))
      return true;
    kept.insert(next, span.place());
    return false;
  });
}

}  // namespace legere

// ==== legere/heads/head.hpp
// The head axis. A head is a few layers on the encoder's output, and the meaning of their logits.

#include <algorithm>
#include <concepts>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace legere {

/// Options that share one loss.
using OptionGroup = std::vector<std::size_t>;

inline OptionGroup all_options(std::size_t count) {
  OptionGroup all(count);
  std::ranges::iota(all, 0UZ);
  return all;
}

inline std::size_t gold_among(std::span<const OptionOutput> group) {
  return std::ranges::find(group, true, &OptionOutput::gold) - group.begin();
}

template <class T>
concept Head =
    Named<T> && requires(const T& head, nn::ParameterTable& table, const nn::Architecture& architecture) {
      { head.decision } -> std::convertible_to<Decision>;
      { head.network(table, architecture) } -> std::same_as<nn::Chain>;
      // The end of the name of transformers' class for it, such as "ForMaskedLM"; "Model" if there is none.
      { head.transformers_class(architecture) } -> std::convertible_to<std::string>;
    };

/// With a member `shares_longest_probe` that is true, training reads all options of a sample from the probe
/// with the most rows, in one pass.
template <class T>
concept ClozeHead =
    Head<T> && requires(const T& head, const FilledQuestion& question, const Tokenizer& tokenizer,
                        const OptionOutput& output, std::span<const OptionOutput> group,
                        const LossFunction& loss, std::size_t count, std::size_t gold) {
      { head.probe(question, tokenizer) } -> std::same_as<Probe>;
      { head.logit(output) } -> std::convertible_to<double>;
      { head.higher_is_better } -> std::convertible_to<bool>;
      // The training samples that a question of `count` options gives.
      { head.samples(count, gold) } -> std::same_as<std::vector<OptionGroup>>;
      // The loss of one of them; it adds its gradient to the outputs' logits.
      { head.loss(group, loss) } -> std::convertible_to<double>;
    };

/// Its network gives a start logit and an end logit for every token.
template <class T>
concept SpanHead = Head<T> && requires(const T& head) {
  { head.settings() } -> std::same_as<SpanSettings>;
};

/// What the erased heads of both tasks share.
struct AnyHead {
  std::string name{};
  Decision decision = Decision::multi_class;
  nn::HeadBuilder network{};
  std::function<std::string(const nn::Architecture&)> transformers_class{};
  Json recorded = Json::object();

  template <Head H>
  static AnyHead of(const H& head) {
    return {std::string(head.name), head.decision,
            [head](auto& table, const auto& architecture) { return head.network(table, architecture); },
            [head](const auto& architecture) { return head.transformers_class(architecture); },
            record_of(head)};
  }
};

struct AnyClozeHead : AnyHead {
  std::function<Probe(const FilledQuestion&, const Tokenizer&)> probe{};
  std::function<double(const OptionOutput&)> logit{};
  bool higher_is_better = true;
  std::function<std::vector<OptionGroup>(std::size_t, std::size_t)> samples{};
  std::function<double(std::span<const OptionOutput>, const LossFunction&)> loss{};
  bool shares_longest_probe = false;

  template <ClozeHead H>
  static AnyClozeHead of(const H& head) {
    AnyClozeHead erased{
        AnyHead::of(head),
        [head](const auto& question, const auto& tokenizer) { return head.probe(question, tokenizer); },
        [head](const auto& output) { return head.logit(output); },
        head.higher_is_better,
        [head](std::size_t count, std::size_t gold) { return head.samples(count, gold); },
        [head](auto group, const auto& loss) { return head.loss(group, loss); }};
    if constexpr (requires { head.shares_longest_probe; })
      erased.shares_longest_probe = head.shares_longest_probe;
    return erased;
  }
};

struct AnySpanHead : AnyHead {
  SpanSettings given{};

  SpanSettings settings() const { return given; }

  template <SpanHead H>
  static AnySpanHead of(const H& head) {
    return {AnyHead::of(head), head.settings()};
  }
};

}  // namespace legere

// ==== legere/nn/mean_rows.hpp
// One row for each sequence: the mean of its rows.   [rows, width] -> [sequences, width]

namespace legere::nn {

struct MeanRows {
  using Cache = Rows;

  static Rows forward(Pass& pass, Rows x, Cache& input) {
    input = x;
    const Tensor y = pass.activations(x.layout->segments.count(), x.values.columns);
    pass.device().mean_rows(x.values, x.layout->segments, y);
    return {y, &pass.batch().sequences};
  }

  static Tensor backward(Pass& pass, Tensor d_y, const Cache& input) {
    const Tensor d_x = pass.like(input.values);
    pass.device().mean_rows_backward(d_y, input.layout->segments, d_x);
    return d_x;
  }
};

}  // namespace legere::nn

// ==== legere/heads/discriminator.hpp
// Choosing the word for a blank with ELECTRA's discriminator (Wang et al. 2021, section 3.1).
//
// Each option is written into the blank, and the head that ELECTRA was pretrained with says whether that
// word looks replaced. The gold option has label 0 ("original"), so the lowest logit wins.
//
//     H = F([question with the option; passage])          (1)
//     logit = D(H^p)                                      (2)   H^p: the mean over the option's pieces
//     L = BCE(sigmoid(logit), label)                      (3)

#include <array>

namespace legere {

struct Discriminator {
  static constexpr std::string_view name = "discriminator";
  static constexpr Decision decision = Decision::binary;
  static constexpr bool higher_is_better = false;

  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    const Index hidden = a.shape.hidden;
    nn::Chain layers;
    layers.add(nn::MeanRows{});
    layers.add(nn::Linear(table, {"discriminator_predictions.dense"}, hidden, hidden, a.activation));
    layers.add(nn::Linear(table, {"discriminator_predictions.dense_prediction"}, hidden, 1).as_logits());
    return layers;
  }

  static std::string transformers_class(const nn::Architecture& a) {
    return a.model_type == "electra" ? "ForPreTraining" : "Model";
  }

  static Probe probe(const FilledQuestion& question, const Tokenizer& /*unused*/) {
    return {question.ids, question.blank};
  }

  static double logit(const OptionOutput& output) { return output.logits.values[0]; }

  /// Each (question, option) pair is a sample of its own.
  static std::vector<OptionGroup> samples(std::size_t count, std::size_t /*gold*/) {
    std::vector<OptionGroup> groups(count);
    for (std::size_t option = 0; option < count; ++option) groups[option] = {option};
    return groups;
  }

  static double loss(std::span<const OptionOutput> group, const LossFunction& judge) {
    const OptionOutput& output = group.front();
    std::array<double, 2> gradient{};
    const double value = judge(std::array{0.0, logit(output)}, output.gold ? 0 : 1, gradient);
    output.logits.gradient_at(0, 0) += gradient[1];
    return value;
  }
};

}  // namespace legere

// ==== legere/heads/masked_lm.hpp
// Choosing the word for a blank with a masked language model (PET: Schick and Schütze 2020; the baseline of
// Wang et al. 2021, section 5.1).
//
// The blank holds one mask for each piece o_j of the option, and q_j is the softmax over the whole vocabulary
// at mask j. Options of equal length share one pass.
//
//     logit = s(o) = Σ_j ln q_j(o_j)
//
// Wang et al. train on the gold option alone, and PET on all options, from one pass with the longest one's
// masks:
//
//     L = -mean_j ln q_j(gold_j)              L = Σ_(o ≠ gold) max(0, 1 - s(gold) + s(o))
//
// Where every option is one piece, PET takes the cross-entropy over the options in place of that hinge.

#include <algorithm>
#include <array>
#include <vector>

namespace legere {

struct MaskedLm {
  enum class Objective : std::uint8_t { gold, all_options };
  static constexpr std::array objective_names{"gold", "all-options"};

  Objective objective = Objective::gold;

  static constexpr std::string_view name = "masked-lm";
  static constexpr Decision decision = Decision::multi_class;
  static constexpr bool higher_is_better = true;
  static constexpr bool shares_longest_probe = true;

  Json record() const { return {{"objective", json_of(objective_names, objective)}}; }

  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    const nn::MaskedLmLayout& names = a.masked_lm;
    const Shape& shape = a.shape;
    nn::Chain layers;
    layers.add(nn::Linear(table, {names.dense}, shape.hidden, shape.embedding, names.activation));
    layers.add(nn::LayerNorm(table, names.norm, shape.embedding, a.norm_epsilon));

    // The bias has two names. When the decoder is tied, the head's own is the trained one.
    const std::string decoder_bias = names.decoder + ".bias";
    const nn::Parameter weight{.names = {a.tied_decoder ? a.word_table() : names.decoder + ".weight"},
                               .rows = shape.vocabulary,
                               .columns = shape.embedding};
    const nn::Parameter bias{.names = {a.tied_decoder ? names.bias : decoder_bias},
                             .role = nn::Role::bias,
                             .columns = shape.vocabulary,
                             .alias = a.tied_decoder ? decoder_bias : names.bias};
    layers.add(nn::Linear(table, weight, bias).as_logits());
    return layers;
  }

  static std::string transformers_class(const nn::Architecture& /*unused*/) { return "ForMaskedLM"; }

  static Probe probe(const FilledQuestion& question, const Tokenizer& tokenizer) {
    require(tokenizer.mask_id().has_value(), "the masked-lm head needs a tokenizer with a mask token");
    Probe masked{question.ids, question.blank};
    std::ranges::fill(std::span(masked.ids).subspan(masked.read.begin, masked.read.size()),
                      *tokenizer.mask_id());
    return masked;
  }

  static double logit(const OptionOutput& output) {
    double sum = 0;
    for (std::size_t j = 0; j < output.pieces.size(); ++j) {
      sum += output.logits.log_probability(j, output.pieces[j]);
    }
    return sum;
  }

  std::vector<OptionGroup> samples(std::size_t count, std::size_t gold) const {
    return {objective == Objective::gold ? OptionGroup{gold} : all_options(count)};
  }

  double loss(std::span<const OptionOutput> group, const LossFunction& judge) const {
    return objective == Objective::gold ? loss_over_vocabulary(group.front(), judge)
                                        : loss_over_options(group, judge);
  }

 private:
  static double loss_over_vocabulary(const OptionOutput& output, const LossFunction& judge) {
    const auto& [logits, pieces, gold] = output;
    const auto count = static_cast<double>(pieces.size());
    std::vector<double> gradient(logits.width);
    double total = 0;
    for (std::size_t j = 0; j < pieces.size(); ++j) {
      total += judge(logits.row(j), pieces[j], gradient);
      for (std::size_t word = 0; word < logits.width; ++word)
        logits.gradient_at(j, word) += gradient[word] / count;
    }
    return total / count;
  }

  static double hinge(std::span<const double> scores, std::size_t gold, std::span<double> gradient) {
    double total = 0;
    for (std::size_t option = 0; option < scores.size(); ++option) {
      const double shortfall = 1 - scores[gold] + scores[option];
      if (option == gold || shortfall <= 0) continue;
      total += shortfall;
      gradient[option] += 1;
      gradient[gold] -= 1;
    }
    return total;
  }

  static double loss_over_options(std::span<const OptionOutput> group, const LossFunction& judge) {
    std::vector<double> scores(group.size());
    std::ranges::transform(group, scores.begin(), logit);
    std::vector<double> d_scores(group.size());
    const bool single_pieces =
        std::ranges::all_of(group, [](const auto& output) { return output.pieces.size() == 1; });
    const double value = (single_pieces ? judge : LossFunction(hinge))(scores, gold_among(group), d_scores);

    // The slope of ln q_j(o_j) in the logits of mask j is one_hot(o_j) - q_j.
    for (std::size_t option = 0; option < group.size(); ++option) {
      const auto& [logits, pieces, gold] = group[option];
      for (std::size_t j = 0; j < pieces.size(); ++j) {
        logits.gradient_at(j, pieces[j]) += d_scores[option];
        for (std::size_t word = 0; word < logits.width; ++word)
          logits.gradient_at(j, word) -= d_scores[option] * std::exp(logits.log_probability(j, word));
      }
    }
    return value;
  }
};

}  // namespace legere

// ==== legere/heads/ranker.hpp
// Ranking the options, as in multiple choice (the baseline "ELECTRA Rank" of Wang et al. 2021, section 3.1).
// Each option is written into the blank, and a new linear layer scores the sequence's first token.
//
//     logit_o = w · H_0([question with option o; passage]) + b          L = -ln softmax(logits)[gold]

#include <algorithm>
#include <vector>

namespace legere {

struct Ranker {
  static constexpr std::string_view name = "ranker";
  static constexpr Decision decision = Decision::multi_class;
  static constexpr bool higher_is_better = true;

  /// Not "classifier": transformers' multiple-choice head of that name has a further layer below it.
  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    return nn::Chain().add(nn::Linear(table, {"ranker"}, a.shape.hidden, 1).as_logits());
  }

  static std::string transformers_class(const nn::Architecture& /*unused*/) { return "Model"; }

  static Probe probe(const FilledQuestion& question, const Tokenizer& /*unused*/) { return {question.ids}; }

  static double logit(const OptionOutput& output) { return output.logits.values[0]; }

  static std::vector<OptionGroup> samples(std::size_t count, std::size_t /*gold*/) {
    return {all_options(count)};
  }

  static double loss(std::span<const OptionOutput> group, const LossFunction& judge) {
    std::vector<double> logits(group.size());
    std::ranges::transform(group, logits.begin(), logit);
    std::vector<double> gradient(group.size());
    const double value = judge(logits, gold_among(group), gradient);
    for (std::size_t i = 0; i < group.size(); ++i) group[i].logits.gradient_at(0, 0) += gradient[i];
    return value;
  }
};

}  // namespace legere

// ==== legere/heads/span.hpp
// Finding the span that answers a question or a dialogue (Bachina et al. 2021, section 5).
//
//     (start_i, end_i) = W H_i + b   for every token i;     a span from s to e scores start_s + end_e

namespace legere {

/// The fields are those of SpanSettings.
struct Span {
  std::optional<int> max_answer_length{};
  std::optional<bool> no_answer{};
  std::optional<bool> whole_words{};
  std::optional<Boundaries> boundaries{};

  static constexpr std::string_view name = "span";
  static constexpr Decision decision = Decision::multi_class;

  SpanSettings settings() const { return {max_answer_length, no_answer, whole_words, boundaries}; }

  static nn::Chain network(nn::ParameterTable& table, const nn::Architecture& a) {
    nn::Chain layers;
    if (a.span_dropout) layers.add(nn::Dropout{*a.span_dropout});
    layers.add(nn::Linear(table, {"qa_outputs"}, a.shape.hidden, 2).as_logits());
    return layers;
  }

  static std::string transformers_class(const nn::Architecture& /*unused*/) { return "ForQuestionAnswering"; }
};

}  // namespace legere

// ==== legere/task/o2u_settings.hpp
// The settings of O2U (Huang et al. 2019), which a long-input policy hands to training. See train/o2u.hpp.

#include <array>
#include <cstdint>
#include <optional>

namespace legere {

struct O2u {
  /// The samples that may be dropped.
  enum class Candidates : std::uint8_t {
    fragments,  ///< Those that call one fragment of several right; each question keeps its least suspect one.
    all,        ///< Any, for data whose labels themselves are noisy.
  };
  static constexpr std::array candidates_names{"fragments", "all"};

  double max_rate = 5e-5;
  double min_rate = 1e-6;
  int cycle_epochs = 5;
  int cycles = 1;
  double drop = 0.1;  ///< A share of the candidates.
  Candidates candidates = Candidates::fragments;
  std::optional<int> batch_size{};  ///< In the cycles. Half of the run's own.

  void check() const {
    require(0 <= min_rate && min_rate <= max_rate,
            "O2U's rates must not be negative, nor the least above the most");
    require(cycle_epochs >= 1 && cycles >= 1 && batch_size.value_or(1) >= 1,
            "O2U's cycles, their epochs and their batch size must each be at least 1");
    require(drop >= 0 && drop < 1, "the share that O2U drops must be at least 0 and below 1, not ", drop);
  }

  Json record() const {
    return {{"max_rate", max_rate},
            {"min_rate", min_rate},
            {"cycle_epochs", cycle_epochs},
            {"cycles", cycles},
            {"drop", drop},
            {"candidates", json_of(candidates_names, candidates)},
            {"batch_size", json_of(batch_size)}};
  }
};

}  // namespace legere

// ==== legere/task/windows.hpp
// How a sequence's length is shared between question and passage, and how a passage is cut into windows.

#include <algorithm>
#include <ranges>
#include <vector>

namespace legere {

/// What a long-input policy is asked to cut. In tokens; `overlap` is always below `room`.
struct Passage {
  std::size_t length = 0;
  std::size_t room = 0;  ///< The most that fit beside the question.
  std::size_t overlap = 0;
};

/// Every token is in a window, and every run of up to overlap + 1 tokens is whole in one.
/// An empty passage has one empty window.
inline std::vector<TokenRange> covering_windows(const Passage& passage) {
  namespace views = std::views;
  // A window that starts within the last `overlap` tokens would add none.
  const std::size_t starts = std::max(passage.length, passage.overlap + 1) - passage.overlap;
  return views::iota(std::size_t{0}, starts) | views::stride(passage.room - passage.overlap) |
         views::transform([&](std::size_t begin) {
           return TokenRange{begin, std::min(begin + passage.room, passage.length)};
         }) |
         std::ranges::to<std::vector>();
}

/// Checked once, so that no later input can make the windows impossible.
class LengthBudget {
 public:
  LengthBudget(int max_length, int overlap, Index model_limit, const PairTemplate& frame)
      : max_length_(max_length), overlap_(overlap) {
    const auto controls = static_cast<Index>(Sequence::control_tokens(frame));
    const Index shortest = controls + 8;
    require(max_length >= shortest && max_length <= model_limit, "the maximum length must be from ", shortest,
            " to ", model_limit, " tokens for this model, not ", max_length);
    usable_ = max_length - controls;
    const Index most_overlap = usable_ * 3 / 4;
    require(overlap >= 0 && overlap <= most_overlap, "the overlap must be from 0 to ", most_overlap,
            " tokens at a maximum length of ", max_length, ", not ", overlap);
  }

  int max_length() const { return max_length_; }
  int overlap() const { return overlap_; }

  /// Two thirds of what the overlap leaves, so that windows always advance by at least the other third.
  std::size_t longest_question() const { return (usable_ - overlap_) * 2 / 3; }

  Passage passage(std::size_t length, std::size_t question_length) const {
    return {length, usable_ - question_length, static_cast<std::size_t>(overlap_)};
  }

 private:
  int max_length_;
  int overlap_;
  Index usable_ = 0;
};

}  // namespace legere

// ==== legere/long_input/long_input.hpp
// The long-input axis: which windows of a passage the encoder reads. Over several windows, a cloze option
// keeps its best score and a span question its best span.

#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace legere {

/// A policy may also have these members:
///   only        the one Task that it serves
///   max_length  tokens in a sequence; if unset, the saved model's, or else 512 or the model's limit
///   overlap     tokens that neighbouring windows share; if unset, the saved model's, or else the default
/// and, for cloze, at most one of these:
///   fusion(table, architecture)  a Chain from the rows `read` of a Batch to its rows `fused`
///   o2u                          an O2u: training labels every window, and filters the labels
///   shares_passage               if true, each window is read once for all options
/// or, for span:
///   one_softmax                  if true, training takes one softmax over all of a question's windows
template <class T>
concept LongInput = Named<T> && requires(const T& policy, const Passage& passage) {
  { policy.windows(passage) } -> std::same_as<std::vector<TokenRange>>;
};

struct AnyLongInput {
  std::string name{};
  std::optional<Task> only{};
  std::optional<int> max_length{};
  std::optional<int> overlap{};
  std::function<std::vector<TokenRange>(const Passage&)> windows{};
  nn::HeadBuilder fusion{};
  std::optional<O2u> o2u{};
  bool shares_passage = false;
  bool one_softmax = false;

  template <LongInput L>
  static AnyLongInput of(const L& policy) {
    AnyLongInput erased{.name = std::string(policy.name), .overlap = 0};
    if constexpr (requires { policy.only; }) erased.only = policy.only;
    if constexpr (requires { policy.max_length; }) erased.max_length = policy.max_length;
    if constexpr (requires { policy.overlap; }) erased.overlap = policy.overlap;
    if constexpr (requires { policy.o2u; }) erased.o2u = policy.o2u;
    if constexpr (requires { policy.shares_passage; }) erased.shares_passage = policy.shares_passage;
    if constexpr (requires { policy.one_softmax; }) erased.one_softmax = policy.one_softmax;
    if constexpr (std::is_same_v<L, AnyLongInput>) {
      erased.fusion = policy.fusion;
    } else if constexpr (requires { &L::fusion; }) {
      erased.fusion = [policy](auto& table, const auto& architecture) {
        return policy.fusion(table, architecture);
      };
    }
    erased.windows = [policy](const Passage& passage) {
      std::vector<TokenRange> windows = policy.windows(passage);
      const auto fits = [&](TokenRange w) {
        return w.begin <= w.end && w.end <= passage.length && w.size() <= passage.room;
      };
      require(!windows.empty() && std::ranges::all_of(windows, fits), policy.name,
              " must give at least one window, each within the passage and the room");
      return windows;
    };
    return erased;
  }
};

}  // namespace legere

// ==== legere/long_input/auto_denoise.hpp
// Auto denoising (Wang et al. 2021, section 3.2). Every fragment of the passage is a sample with its option's
// label, which is wrong for the fragments that lack the evidence. O2U finds and drops the worst of those, and
// the paper trains on the rest with the BiTempered loss. Prediction is as WindowMin's.
//
//     logit = min_i D(F([question with the option; fragment i]))          (4)

namespace legere {

struct AutoDenoise {
  std::optional<int> max_length{};
  std::optional<int> overlap{};
  O2u o2u{};

  static constexpr std::string_view name = "auto-denoise";
  static constexpr Task only = Task::cloze;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere

// ==== legere/long_input/global_softmax.hpp
// SlidingWindow's windows, trained with one softmax over all of them (Clark and Gardner 2018's shared
// normalisation), where Bachina et al. 2021 give each window its own. The loss then compares windows, and
// documents, just as the decoder does.
//
//     L = -ln softmax(start logits of all tokens in all windows)[gold start],   and the same for the end
//
// A token in two windows counts once, at its higher logit. "No answer" counts once, in the window where it
// scores least.

namespace legere {

struct GlobalSoftmax {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "global-softmax";
  static constexpr Task only = Task::span;
  static constexpr bool one_softmax = true;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere

// ==== legere/long_input/shared_passage.hpp
// Reads each window of the passage once for all options, where Wang et al. 2021 read it once for each. It is
// not from the paper, and is another function than the paper's: a model is trained for it and saved with it.
//
//     tokens                                     positions                  attend to
//     [CLS] question with a mask [SEP] window    from 0                     each other
//     [CLS] question with option o [SEP]         from 0, for each option    themselves, and the window
//
// The window never sees an option, and no option sees another, so a score is the same whichever other options
// there are. Over several windows each option keeps its best, as under WindowMin.

namespace legere {

struct SharedPassage {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "shared-passage";
  static constexpr Task only = Task::cloze;
  static constexpr bool shares_passage = true;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere

// ==== legere/long_input/truncate.hpp
// Reads the start of the passage and ignores the rest: the baseline of Wang et al. 2021, section 3.1.

#include <algorithm>

namespace legere {

struct Truncate {
  std::optional<int> max_length{};

  static constexpr std::string_view name = "truncate";

  static std::vector<TokenRange> windows(const Passage& passage) {
    return {{0, std::min(passage.length, passage.room)}};
  }
};

}  // namespace legere

// ==== legere/long_input/upper_attention.hpp
// Upper attention (Wang et al. 2021, section 3.2): one layer of self-attention, without residual, over the
// blank's hidden states in the k windows of a passage. The head reads the mean of its k outputs.
//
//     H_fuse = mean(A(H_1, ..., H_k))          (5)          [k, hidden] -> [1, hidden], for each row read
//
// It starts with W_Q = 0 and W_V = W_O = I, which is exactly the mean of the H_i. Random values would feed a
// pretrained head noise.

#include <array>

namespace legere {
namespace nn {

class AttentionAcrossWindows {
 public:
  using Cache = Attention::Cache;

  AttentionAcrossWindows(ParameterTable& table, const Shape& shape)
      : attention_(table, shape, "upper_attention.", {"query", "key", "value", "output"}, std::nullopt) {
    table.set_start("upper_attention.query.weight", Start::zero);
    table.set_start("upper_attention.value.weight", Start::identity);
    table.set_start("upper_attention.output.weight", Start::identity);
  }

  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    const Batch& batch = pass.batch();
    const Rows across{pass.like(x.values), &batch.across};
    pass.device().gather(std::array{Lookup{x.values, batch.across_rows}}, across.values);
    const Rows attended = attention_.forward(pass, across, across, cache);
    const Tensor y = pass.activations(batch.across.segments.count(), x.values.columns);
    pass.device().mean_rows(attended.values, batch.across.segments, y);
    return {y, &batch.fused};
  }

  Tensor backward(Pass& pass, Tensor d_y, const Cache& cache) const {
    const Batch& batch = pass.batch();
    const Tensor d_attended = pass.like(cache.output.y);
    const Tensor d_across = pass.like(d_attended);
    const Tensor d_x = pass.like(d_attended);
    pass.device().zero(d_across);
    pass.device().zero(d_x);
    pass.device().mean_rows_backward(d_y, batch.across.segments, d_attended);
    attention_.backward(pass, d_attended, cache, d_across, d_across);
    pass.device().scatter_add(d_across, {d_x, batch.across_rows});
    return d_x;
  }

 private:
  Attention attention_;
};

}  // namespace nn

struct UpperAttention {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "upper-attention";
  static constexpr Task only = Task::cloze;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }

  static nn::Chain fusion(nn::ParameterTable& table, const nn::Architecture& a) {
    return nn::Chain().add(nn::AttentionAcrossWindows(table, a.shape));
  }
};

}  // namespace legere

// ==== legere/losses/loss.hpp
// The loss axis. A loss judges one classification, on the host, and gives value and gradient in one call.

#include <concepts>
#include <optional>
#include <span>
#include <string>

namespace legere {

/// A loss may also have a member `only`, the one Decision that it serves.
template <class T>
concept Loss = Named<T> && requires(const T& loss, std::span<const double> logits, std::size_t target,
                                    std::span<double> gradient) {
  { loss.evaluate(logits, target, gradient) } -> std::convertible_to<double>;
};

struct AnyLoss {
  std::string name{};
  std::optional<Decision> only{};
  LossFunction evaluate{};
  Json recorded = Json::object();

  template <Loss L>
  static AnyLoss of(const L& loss) {
    AnyLoss erased{.name = std::string(loss.name),
                   .evaluate = [loss](auto logits, std::size_t target,
                                      auto gradient) { return loss.evaluate(logits, target, gradient); },
                   .recorded = record_of(loss)};
    if constexpr (requires { loss.only; }) erased.only = loss.only;
    return erased;
  }
};

}  // namespace legere

// ==== legere/losses/bi_tempered.hpp
// The bi-tempered logistic loss (Amid et al. 2019), with the settings of Wang et al. 2021, section 4.2.
// t1 < 1 bounds the loss of a wrong label, and t2 > 1 gives the softmax heavier tails.
//
//     log_t x = (x^(1-t) - 1) / (1 - t)          exp_t x = max(0, 1 + (1 - t) x)^(1 / (1-t))
//     p_i = exp_t2(a_i - c),  with c such that Σ p = 1
//     L = Σ_i y_i (log_t1 y_i - log_t1 p_i) - (y_i^(2-t1) - p_i^(2-t1)) / (2 - t1)
//     ∂L/∂a_i = δ_i - e_i Σ δ,          δ_i = (p_i - y_i) p_i^(t2-t1),          e_i = p_i^t2 / Σ p^t2
//
// At t1 = t2 = 1 it is the Kullback-Leibler divergence.

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

namespace legere {

struct BiTempered {
  double t1 = 0.9;
  double t2 = 1.5;
  /// The share of the label that the wrong classes divide. A binary label becomes 0.9 or 0.1.
  double label_smoothing = 0.1;
  /// Of the authors' search for c, who stop at 5. Unset, c is exact.
  std::optional<int> iterations{};

  static constexpr std::string_view name = "bi-tempered";

  Json record() const {
    return {
        {"t1", t1}, {"t2", t2}, {"label_smoothing", label_smoothing}, {"iterations", json_of(iterations)}};
  }

  void check() const {
    require(t1 >= 0 && t1 <= 1 && t2 > 0 && std::isfinite(t2),
            "the bi-tempered loss needs t1 from 0 to 1 and a positive t2, not ", t1, " and ", t2);
    require(t1 < 1 || t2 >= 1, "with t2 below 1 a probability can be 0, so t1 must be below 1 too");
    require(label_smoothing >= 0 && label_smoothing < 0.5,
            "label smoothing must be at least 0 and below 0.5, not ", label_smoothing);
    require(iterations.value_or(1) >= 1, "the bi-tempered loss needs at least 1 iteration");
  }

  double evaluate(std::span<const double> logits, std::size_t target, std::span<double> gradient) const {
    const auto others = static_cast<double>(logits.size() - 1);
    std::vector<double> labels(logits.size(), others > 0 ? label_smoothing / others : 0);
    labels[target] = others > 0 ? 1 - label_smoothing : 1;
    return divergence(logits, labels, gradient);
  }

  /// The loss for any distribution of labels, as it is given.
  double divergence(std::span<const double> logits, std::span<const double> labels,
                    std::span<double> gradient) const {
    check();
    const std::vector<double> log_p = log_probabilities(logits);
    double loss = 0;
    double sum_of_deltas = 0;
    double sum_of_escorts = 0;
    for (std::size_t i = 0; i < logits.size(); ++i) {
      const double y = labels[i];
      if (y > 0) loss += y * (log_t(std::log(y), t1) - log_t(log_p[i], t1)) - std::pow(y, 2 - t1) / (2 - t1);
      loss += std::exp((2 - t1) * log_p[i]) / (2 - t1);
      gradient[i] = std::isinf(log_p[i]) ? 0 : (std::exp(log_p[i]) - y) * std::exp((t2 - t1) * log_p[i]);
      sum_of_deltas += gradient[i];
      sum_of_escorts += std::exp(t2 * log_p[i]);
    }
    for (std::size_t i = 0; i < logits.size(); ++i)
      gradient[i] -= std::exp(t2 * log_p[i]) / sum_of_escorts * sum_of_deltas;
    return loss;
  }

  /// ln p. Logarithms keep the loss finite at t2 = 1, where p itself may underflow.
  std::vector<double> log_probabilities(std::span<const double> logits) const {
    const double largest = *std::ranges::max_element(logits);
    std::vector<double> z(logits.begin(), logits.end());
    for (double& value : z) value -= largest;
    const double c = !iterations || t2 == 1 ? by_newton(z) : t2 > 1 ? by_fixed_point(z) : by_bisection(z);
    for (double& value : z) value = log_of_exp_t2(value - c);
    return z;
  }

 private:
  /// log_t x, from ln x.
  static double log_t(double log_x, double t) {
    return t == 1 ? log_x : std::expm1((1 - t) * log_x) / (1 - t);
  }

  double log_of_exp_t2(double x) const {
    if (t2 == 1) return x;
    return (1 - t2) * x <= -1 ? -std::numeric_limits<double>::infinity()
                              : std::log1p((1 - t2) * x) / (1 - t2);
  }

  /// Σ exp_t2(scale z - c)^power
  double total(std::span<const double> z, double scale, double c, double power = 1) const {
    double sum = 0;
    for (const double value : z) sum += std::exp(power * log_of_exp_t2(scale * value - c));
    return sum;
  }

  /// Newton's method on  log_t2 Σp = 0, which is linear in c where the logits are equal. So it needs only
  /// a few steps over a whole vocabulary, where the authors' searches need dozens or hundreds.
  double by_newton(std::span<const double> z) const {
    double c = 0;
    for (int i = 0; i < 100; ++i) {
      const double sum = total(z, 1, c);
      const double step = log_t(std::log(sum), t2) * std::pow(sum, t2) / total(z, 1, c, t2);
      c += step;
      if (std::abs(step) <= 1e-10 * (1 + c)) break;
    }
    return c;
  }

  double by_fixed_point(std::span<const double> z) const {
    double sum = total(z, 1, 0);
    for (int i = 0; i < *iterations; ++i) sum = total(z, std::pow(sum, 1 - t2), 0);
    return -log_t(-std::log(sum), t2);
  }

  double by_bisection(std::span<const double> z) const {
    const auto in_support = std::ranges::count_if(z, [&](double value) { return value > -1 / (1 - t2); });
    double low = 0;
    double high = -log_t(-std::log(in_support), t2);
    for (int i = 0; i < *iterations; ++i) {
      const double middle = (low + high) / 2;
      (total(z, 1, middle) < 1 ? high : low) = middle;
    }
    return (low + high) / 2;
  }
};

}  // namespace legere

// ==== legere/optimizers/optimizer.hpp
// The optimizer axis. An optimizer of Adam's family gives each step's coefficients to one fused update, and
// so runs at full speed on every backend. One with a formula of its own runs on the host.

#include <cmath>
#include <concepts>
#include <functional>
#include <span>
#include <string>

namespace legere {

/// One parameter at one step.
struct Update {
  Index step = 1;  ///< From 1.
  Index total_steps = 1;
  double learning_rate = 0;  ///< After warm-up and decay.
  bool decays = true;        ///< False for biases and LayerNorm's gains.
  bool pretrained = true;    ///< False for a tensor that this run drew at random.
  double peak_learning_rate = 0;
};

/// What Adam's family shares, from the settings beta1, beta2, epsilon and weight_decay. It corrects the step
/// for the moments' start at 0, but not epsilon.
template <class Settings>
AdamCoefficients bias_corrected(const Settings& s, const Update& update) {
  require(s.beta1 >= 0 && s.beta1 < 1 && s.beta2 >= 0 && s.beta2 < 1 && s.epsilon > 0 && s.weight_decay >= 0,
          s.name, " needs betas in [0, 1), a positive epsilon and a weight decay that is not negative");
  const auto t = static_cast<double>(update.step);
  return {.beta1 = s.beta1,
          .beta2 = s.beta2,
          .epsilon = s.epsilon,
          .step = update.learning_rate * std::sqrt(1 - std::pow(s.beta2, t)) / (1 - std::pow(s.beta1, t)),
          .decay = update.decays ? update.learning_rate * s.weight_decay : 0};
}

template <class Settings>
Json record_adam_family(const Settings& s) {
  return {{"beta1", s.beta1}, {"beta2", s.beta2}, {"epsilon", s.epsilon}, {"weight_decay", s.weight_decay}};
}

/// One parameter's elements on the host, for an optimizer to change.
struct ParameterState {
  std::span<double> values{};
  std::span<const double> gradients{};  ///< After clipping.
  std::span<double> first_moments{};    ///< Both start at 0, and are saved with the run.
  std::span<double> second_moments{};
  std::span<const double> anchors{};  ///< The starting values, if the optimizer is anchored.
};

template <class T>
concept FusedOptimizer = requires(const T& optimizer, const Update& update) {
  { optimizer.coefficients(update) } -> std::same_as<AdamCoefficients>;
};

template <class T>
concept HostOptimizer = requires(const T& optimizer, const Update& update, const ParameterState& state) {
  optimizer.apply(update, state);
};

/// An optimizer that pulls towards the starting values must also have a member `anchored` that is true. That
/// costs one more copy of the weights.
template <class T>
concept Optimizer = Named<T> && (FusedOptimizer<T> || HostOptimizer<T>);

struct AnyOptimizer {
  std::string name{};
  std::function<AdamCoefficients(const Update&)> coefficients{};
  bool anchored = false;
  Json recorded = Json::object();
  std::function<void(const Update&, const ParameterState&)> apply{};  ///< In place of `coefficients`.

  template <Optimizer O>
  static AnyOptimizer of(const O& optimizer) {
    if constexpr (std::is_same_v<O, AnyOptimizer>) return optimizer;
    AnyOptimizer erased{std::string(optimizer.name)};
    if constexpr (FusedOptimizer<O>) {
      erased.coefficients = [optimizer](const Update& update) { return optimizer.coefficients(update); };
    } else {
      erased.apply = [optimizer](const Update& update, const ParameterState& state) {
        optimizer.apply(update, state);
      };
    }
    if constexpr (requires { optimizer.anchored; }) erased.anchored = optimizer.anchored;
    erased.recorded = record_of(optimizer);
    return erased;
  }
};

}  // namespace legere

// ==== legere/optimizers/rec_adam.hpp
// RecAdam (Chen et al. 2020), as Wang et al. 2021 use it in section 3.3: Adam, with a pull back towards the
// pretrained values θ* that fades as the weight λ(t) of the new task rises from 0 to 1.
//
//     θ = θ - λ(t) s m / (sqrt(v) + ε),      s = η sqrt(1 - β2^t) / (1 - β1^t)
//     θ = θ - η (1 - λ(t)) γ (θ - θ*)
//     θ = θ - η weight_decay θ
//
// A new tensor has nothing to recall, so its λ is 1.

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

namespace legere {

struct RecAdam {
  ///     sigmoid: λ = 1 / (1 + exp(-k (t - t0)))      linear: λ = min(1, t / t0)      constant: λ = 1
  enum class Annealing : std::uint8_t { sigmoid, linear, constant };
  static constexpr std::array annealing_names{"sigmoid", "linear", "constant"};

  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double gamma = 5000;
  Annealing annealing = Annealing::sigmoid;
  /// A run much shorter than t0 would learn almost nothing, so by default t0 is a fifth of the steps and k is
  /// 5 / t0: the proportions of the paper's 500 and 0.01.
  std::optional<double> t0{};
  std::optional<double> k{};

  static constexpr std::string_view name = "recadam";
  static constexpr bool anchored = true;

  Json record() const {
    Json settings = record_adam_family(*this);
    settings.update({{"gamma", gamma},
                     {"annealing", json_of(annealing_names, annealing)},
                     {"t0", json_of(t0)},
                     {"k", json_of(k)}});
    return settings;
  }

  double task_weight(const Update& update) const {
    if (!update.pretrained || annealing == Annealing::constant) return 1;
    const auto t = static_cast<double>(update.step);
    const double middle = t0.value_or(static_cast<double>(update.total_steps) / 5);
    if (annealing == Annealing::linear) return std::min(1.0, t / middle);
    return 1 / (1 + std::exp(-k.value_or(5 / middle) * (t - middle)));
  }

  AdamCoefficients coefficients(const Update& update) const {
    require(gamma >= 0 && t0.value_or(1) > 0 && k.value_or(0) >= 0,
            "RecAdam needs a positive t0, and a gamma and a k that are not negative");
    // The pull multiplies θ - θ* by 1 - η (1 - λ) γ.
    require(annealing == Annealing::constant || update.peak_learning_rate * gamma < 2,
            "RecAdam diverges unless learning rate x gamma is below 2, and it is ", update.peak_learning_rate,
            " x ", gamma);
    AdamCoefficients c = bias_corrected(*this, update);
    const double weight = task_weight(update);
    const double pull = update.learning_rate * (1 - weight) * gamma;
    // Each of the three lines acts on what the one before it left.
    c.step *= weight * (1 - pull) * (1 - c.decay);
    c.pull = pull * (1 - c.decay);
    return c;
  }
};

}  // namespace legere

// ==== legere/backend/cpu/simd.hpp
// Vectors of the width that the compiler flags allow: loads and stores in any storage type.
// Arithmetic is in fp32 (or fp64); bf16 exists only in memory.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>
#include <xsimd/xsimd.hpp>

namespace legere::cpu {

/// The type in which values stored as T are computed.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<const T, const double>, double, float>;

template <class T>
using Vector = xsimd::batch<RealOf<T>>;

template <class T>
inline constexpr Index lanes = Vector<T>::size;

/// A load that straddles two cache lines costs twice.
template <class T>
using AlignedVector = std::vector<T, xsimd::aligned_allocator<T, 64>>;

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Bfloat16>) {
    return value.value();
  } else if constexpr (std::is_same_v<To, Bfloat16>) {
    return Bfloat16::from(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// xsimd converts between widths through memory, so bf16 uses the compilers' own vectors.
using Halves = std::uint16_t __attribute__((vector_size(2 * lanes<float>)));
using Words = std::uint32_t __attribute__((vector_size(4 * lanes<float>)));
using SignedWords = std::int32_t __attribute__((vector_size(sizeof(Words))));

/// A whole vector of any kind, from unaligned memory.
template <class To>
[[gnu::always_inline]] inline To load_bits(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
[[gnu::always_inline]] inline void store_bits(void* to, const From& value) {
  std::memcpy(to, &value, sizeof value);
}

/// Words of two bf16 each, cut off and not rounded.
[[gnu::always_inline]] inline Words upper_halves(const Vector<float>& low, const Vector<float>& high) {
  return std::bit_cast<Words>(low) >> 16 | (std::bit_cast<Words>(high) & 0xFFFF0000U);
}

[[gnu::always_inline]] inline Vector<float> to_floats(SignedWords integers) {
  using Floats = float __attribute__((vector_size(sizeof(Words))));
  return std::bit_cast<Vector<float>>(__builtin_convertvector(integers, Floats));
}

template <class T>
[[gnu::always_inline]] inline Vector<T> load_vector(const T* from) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    return std::bit_cast<Vector<float>>(__builtin_convertvector(load_bits<Halves>(from), Words) << 16);
  } else {
    return Vector<T>::load_unaligned(from);
  }
}

template <class T>
[[gnu::always_inline]] inline void store_vector(T* to, const Vector<T>& values) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
#ifdef __AVX512BF16__
    store_bits(to, _mm512_cvtneps_pbh(values));  // NOLINT(portability-simd-intrinsics)
#else
    store_bits(to, __builtin_convertvector(round_to_upper_half(std::bit_cast<Words>(values)) >> 16, Halves));
#endif
  } else {
    values.store_unaligned(to);
  }
}

/// One vector's worth of a row. The last one may be short: it loads zeros and stores nothing past the end.
struct Lanes {
  Index first;
  Index count;

  template <class T>
  [[gnu::always_inline]] Vector<T> of(const T* row) const {
    if (count == lanes<T>) [[likely]] {
      return load_vector(row + first);
    }
    std::array<T, lanes<T>> padded{};
    std::memcpy(padded.data(), row + first, count * sizeof(T));
    return load_vector(padded.data());
  }

  template <class T>
  [[gnu::always_inline]] void put(T* row, const Vector<T>& values) const {
    if (count == lanes<T>) [[likely]] {
      return store_vector(row + first, values);
    }
    std::array<T, lanes<T>> padded;
    store_vector(padded.data(), values);
    std::memcpy(row + first, padded.data(), count * sizeof(T));
  }

  /// `values`, with zeros past the end of the row.
  template <class Real>
  [[gnu::always_inline]] xsimd::batch<Real> within(const xsimd::batch<Real>& values) const {
    std::array<Real, lanes<Real>> each;
    store_vector(each.data(), values);
    return Lanes{0, count}.of(each.data());
  }
};

/// Calls `body(Lanes)` along a row. The body is inlined twice, so the loop over whole vectors has no
/// branches.
template <class T, class Body>
[[gnu::flatten]] inline void for_lanes(Index columns, const Body& body) {
  Index first = 0;
  for (; first + lanes<T> <= columns; first += lanes<T>) body(Lanes{first, lanes<T>});
  if (first < columns) body(Lanes{first, columns - first});
}

/// Calls `body` with the constants 0 to Count - 1. Unlike a loop, this lets an array stay in registers.
template <int Count, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

/// Calls `body(T{})` with the type that `type` names, which must be Stored or its RealOf.
template <class Stored, class Body>
void with_element_type(DType type, const Body& body) {
  if (type == dtype_of<Stored>) return body(Stored{});
  require(type == dtype_of<RealOf<Stored>>, "a ", name_of(dtype_of<Stored>), " device cannot compute on ",
          name_of(type));
  body(RealOf<Stored>{});
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/threads.hpp
// Parallel loops on OpenMP, with a thread count for each call instead of a process-wide setting.

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <vector>

namespace legere::cpu {

/// Sets the thread count that libraries see on this thread, until the end of the scope.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) : before_(omp_get_max_threads()) { omp_set_num_threads(threads); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_;
};

/// Hands out the tasks 0 to count - 1. Each thread has a stretch of them, and then helps the others. Tasks go
/// in the order of their rows, so a core mostly reads what it wrote in the operation before: fetching that
/// from a core with another last cache is slow.
class TaskShares {
 public:
  TaskShares(int threads, Index count) : shares_(threads) {
    for (int i = 0; i < threads; ++i) {
      shares_[i].next = count * i / threads;
      shares_[i].end = count * (i + 1) / threads;
    }
  }

  /// Negative once none is left. `share` starts as the thread's number.
  Index take(int& share) {
    const auto count = static_cast<int>(shares_.size());
    for (int tried = 0; tried < count; ++tried, share = (share + 1) % count) {
      Share& from = shares_[share];
      if (from.next >= from.end) continue;  // Reading alone leaves its cache line shared.
      if (const Index task = from.next++; task < from.end) return task;
    }
    return -1;
  }

 private:
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };

  std::vector<Share> shares_;
};

/// Calls `work(0)`, and `work` on as many of the numbers up to threads - 1 as there are threads to be had.
inline void on_team(int threads, const std::function<void(int)>& work) {
  std::exception_ptr failure;  // An exception must not leave a parallel region.
  const auto guarded = [&](int member) {
    try {
      const ThreadCount alone(1);
      work(member);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  };
  if (threads == 1) {
    guarded(0);
  } else if (omp_in_parallel() != 0) {
#pragma omp taskgroup
    {
      for (int member = 1; member < threads; ++member) {
#pragma omp task firstprivate(member) shared(guarded)
        guarded(member);
      }
      guarded(0);
    }
  } else {
#pragma omp parallel num_threads(threads)
    guarded(omp_get_thread_num());
  }
  if (failure) std::rethrow_exception(failure);
}

/// Calls `make_worker()` once on each thread, then hands the workers the tasks 0 to count - 1. Libraries
/// called from a task run on its thread alone. Within another parallel loop, only its idle threads join in.
template <class MakeWorker>
void run_workers(int threads, Index count, const MakeWorker& make_worker) {
  TaskShares tasks(threads, count);
  on_team(count > 1 ? threads : 1, [&](int share) {
    if (Index task = tasks.take(share); task >= 0) {
      for (auto worker = make_worker(); task >= 0; task = tasks.take(share)) worker(task);
    }
  });
}

/// Calls `body(first, count)` on consecutive chunks of 0 to total - 1. The chunks do not depend on the thread
/// count, and so neither does a sum taken chunk by chunk.
template <class Body>
void for_chunks(int threads, Index total, Index chunk, const Body& body) {
  run_workers(threads, divide_up(total, chunk),
              [&] { return [&](Index task) { body(task * chunk, std::min(chunk, total - task * chunk)); }; });
}

inline constexpr Index rows_per_task = 32;

template <class Body>
void for_rows(int threads, Index rows, const Body& body) {
  for_chunks(threads, rows, rows_per_task, [&](Index first, Index count) {
    for (Index row = first; row < first + count; ++row) body(row);
  });
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/dropout.hpp
// Dropout masks, as rows of factors.

#include <algorithm>
#include <cstdint>

namespace legere::cpu {

/// factors[i] is the mask's scale or 0, for the elements where `key` crosses each of `other_keys`.
template <class Real>
void dropout_factors(const DropoutMask& mask, std::uint32_t key, const std::uint32_t* other_keys, Index count,
                     Real* factors) {
  const DropoutMask local = mask;  // The stores below could otherwise alias it.
  const auto scale = static_cast<Real>(mask.scale);
#pragma omp simd
  for (Index i = 0; i < count; ++i) factors[i] = local.keeps(key, other_keys[i]) ? scale : Real{0};
}

/// The mask of a [rows, columns] matrix, one row at a time. Each thread needs its own.
template <class Real>
class RowMask {
 public:
  RowMask(const DropoutMask& mask, Index columns) : mask_(mask), factors_(columns, Real{1}) {
    if (!mask.enabled()) return;
    column_keys_.resize(columns);
    for (Index column = 0; column < columns; ++column) {
      column_keys_[column] = mask.column_key(static_cast<std::uint32_t>(column));
    }
  }

  /// Valid until the next call. All ones when the mask is off.
  const Real* factors(Index row) {
    if (mask_.enabled()) {
      dropout_factors(mask_, mask_.row_key(mask_.identities.row<std::uint32_t>(0)[row]), column_keys_.data(),
                      std::ssize(factors_), factors_.data());
    }
    return factors_.data();
  }

 private:
  DropoutMask mask_;
  AlignedVector<std::uint32_t> column_keys_;
  AlignedVector<Real> factors_;
};

/// Calls `body(row, factors)` for each row of x, in the chunks of `for_rows`.
template <class Real, class Body>
void for_masked_rows(int threads, Tensor x, const DropoutMask& mask, const Body& body) {
  run_workers(threads, divide_up(x.rows, rows_per_task), [&] {
    return [&, row_mask = RowMask<Real>(mask, x.columns)](Index task) mutable {
      const Index end = std::min(x.rows, (task + 1) * rows_per_task);
      for (Index row = task * rows_per_task; row < end; ++row) body(row, row_mask.factors(row));
    };
  });
}

template <class T>
void dropout(int threads, Tensor x, const DropoutMask& mask, Tensor y) {
  require_shape("dropout", y, x.rows, x.columns);
  for_masked_rows<RealOf<T>>(threads, x, mask, [&](Index row, const RealOf<T>* factors) {
    const T* in = x.row<T>(row);
    T* out = y.row<T>(row);
    for_lanes<T>(x.columns, [=](Lanes at) { at.put(out, at.of(in) * at.of(factors)); });
  });
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/libraries.hpp
// xtensor and xtensor-blas under one spelling: xtensor's headers moved into subfolders in version 0.26.

// First, because it turns on the CBLAS driver; without it xtensor-blas multiplies with plain loops.
#include <xtensor-blas/xblas_config.hpp>
// Then the rest.
#include <xtensor-blas/xblas.hpp>

#if __has_include(<xtensor/containers/xtensor.hpp>)
#include <xtensor/containers/xtensor.hpp>
#else
#include <xtensor/xtensor.hpp>
#endif

#include <xsimd/xsimd.hpp>

extern "C" char* openblas_get_corename();

namespace legere::cpu {

/// Uninitialised working memory, aligned to cache lines.
template <class T>
class Scratch {
 public:
  Scratch(Index rows, Index columns)
      : values_(Matrix::from_shape({static_cast<std::size_t>(rows), static_cast<std::size_t>(columns)})) {}

  Index stride() const { return static_cast<Index>(values_.shape(1)); }
  T* operator[](Index row) { return values_.data() + row * stride(); }
  Tensor view() {
    return {values_.data(), dtype_of<T>, static_cast<Index>(values_.shape(0)), stride(), stride()};
  }

 private:
  using Matrix = xt::xtensor<T, 2, xt::layout_type::row_major, xsimd::aligned_allocator<T, 64>>;
  Matrix values_;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/math.hpp
// The elementary functions on vectors that core/formulas.hpp asks for.

#include <bit>
#include <numbers>
#include <type_traits>

namespace legere::cpu {

/// The fp32 forms are good to a few parts in 10^7.
template <class Real>
struct Math {
  using V = xsimd::batch<Real>;

  static V constant(double value) { return V(static_cast<Real>(value)); }
  static V sqrt(const V& x) { return xsimd::sqrt(x); }
  static V step(const V& x) { return xsimd::select(x > constant(0), constant(1), constant(0)); }

  /// For x up to 80. In fp32 it is 0 below -50, which keeps slow subnormal numbers out of the products.
  static V exp(const V& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return xsimd::exp(x);
    } else {
      return exp_by_series(x, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720);
    }
  }

  static V sigmoid(const V& x) {
    const V small = exp(-xsimd::abs(x));
    return xsimd::select(x < constant(0), small, constant(1)) / (constant(1) + small);
  }

  /// Φ(x). The fp32 form is a minimax fit up to ±5.3, beyond which it leaves [0, 1] for good. It does without
  /// exp(-x² / 2), whose long chain of steps would keep the processor waiting.
  static V normal_cdf(const V& x, const V& /*bell*/) {
    if constexpr (std::is_same_v<Real, double>) {
      return constant(0.5) + constant(0.5) * xsimd::erf(x * constant(1 / std::numbers::sqrt2));
    } else {
      const V square = xsimd::min(x * x, constant(36));
      const V above = polynomial(square, 0.398942254, 0.0329358614, 0.00462799883, 0.000160335404,
                                 6.37907574e-06, 2.40502761e-08);
      const V below =
          polynomial(square, 1.0, 0.24922419, 0.0281388701, 0.00183657651, 7.13526599e-05, 1.23716871e-06);
      return half_plus(x, above / below);
    }
  }

 protected:
  /// 1/2 + x slope, kept within [0, 1].
  static V half_plus(const V& x, const V& slope) {
    return xsimd::min(xsimd::max(xsimd::fma(x, slope, constant(0.5)), constant(0)), constant(1));
  }

  /// e^x = 2^n e^r with |r| <= ln 2 / 2, given a polynomial for e^r.
  template <class... Coefficients>
  static V exp_by_series(const V& x, Coefficients... series) {
    const V rounder =
        constant(0x1.8p23 + 127);  // Adding it rounds, and leaves 2^n's exponent in the lowest bits.
    const V shifted = xsimd::fma(x, constant(std::numbers::log2e), rounder);
    const V r = xsimd::fma(shifted - rounder, constant(-std::numbers::ln2), x);
    const V power = std::bit_cast<V>(std::bit_cast<Words>(shifted) << 23);
    return xsimd::select(x < constant(-50), constant(0), polynomial(r, series...) * power);
  }

  /// Horner's rule, lowest coefficient first.
  template <class... Higher>
  static V polynomial([[maybe_unused]] const V& x, double lowest, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
      return constant(lowest);
    } else {
      return xsimd::fma(polynomial(x, higher...), x, constant(lowest));
    }
  }
};

/// For values that are about to be rounded to integers, which hides errors of 1e-4.
struct QuickMath : Math<float> {
  static V exp(const V& x) { return exp_by_series(x, 1.0, 1.0001959, 0.50413124, 0.16517984); }

  /// A minimax fit up to ±4.3, which gives GELU to within 5e-5.
  static V normal_cdf(const V& x, const V& /*bell*/) {
    return half_plus(
        x, polynomial(x * x, 0.398852986, -0.0662256331, 0.00973095831, -0.00108065491, 8.84825472e-05,
                      -5.1254857e-06, 1.96353253e-07, -4.41987979e-09, 4.39695478e-11));
  }
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/small_product.hpp
// Products of matrices that fit in a core's cache, as one head's attention needs them. At these sizes a
// BLAS call spends much of its time packing; this kernel reads its operands where they lie.

#include <algorithm>

namespace legere::cpu {

/// The fewest columns that a small product computes at once. Its operands are padded to a multiple of it.
template <class Real>
inline constexpr Index panel_width = 2 * lanes<Real>;

/// Element (r, c) is data[r * row_step + c * column_step], which makes a transpose free.
template <class Real>
struct Strided {
  const Real* data;
  Index row_step;
  Index column_step;

  static Strided of(Tensor matrix, bool transposed) {
    return {matrix.row<Real>(0), transposed ? 1 : matrix.stride, transposed ? matrix.stride : 1};
  }
  Strided from(Index row, Index column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
};

/// Six rows of two vectors leave four of AVX2's sixteen registers for operands.
inline constexpr int block_rows = 6;

/// Covers the rows with blocks, and calls `body(height as a constant, first row)` on each.
template <class Body>
void for_row_blocks(Index rows, const Body& body) {
  Index row = 0;
  const auto take = [&](auto height) {
    for (; row + height() <= rows; row += height()) body(height, row);
  };
  take(std::integral_constant<int, block_rows>{});
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 2>{});
  take(std::integral_constant<int, 1>{});
}

/// The arithmetic of a block: where its sums start, how they grow, and what they give to c.
template <class Real>
struct RealSums {
  static constexpr Index width = lanes<Real>;
  static constexpr int vectors = lanes<float> == 16 ? 4 : 2;  ///< Across a block. AVX-512 has 32 registers.
  using Element = Real;
  using Result = Real;
  using Sum = Vector<Real>;

  /// Calls `body`, which uses these sums.
  template <class Body>
  [[gnu::always_inline]] static void run(Body body) {
    body();
  }

  template <class Row>
  static void load(Row& into, const void* many) {
    into = load_bits<Row>(many);
  }
  static void start(Sum& sum, const Real* c, bool add) { sum = add ? load_vector(c) : Sum(0); }
  static void step(Sum& sum, Real a, const Sum& b) { sum = xsimd::fma(Sum(a), b, sum); }
  static void finish(const Sum& sum, Real* c, bool /*add*/) { store_vector(c, sum); }
};

/// One block of c, held in registers.
template <int Rows, int Vectors, class Sums, class Element = typename Sums::Element,
          class Result = typename Sums::Result>
[[gnu::always_inline]] inline void multiply_block(Sums sums, Strided<Element> a, const Element* b,
                                                  Index b_stride, Result* c, Index c_stride, Index depth,
                                                  bool add) {
  Sums::run([=]() __attribute__((always_inline)) {
    typename Sums::Sum block[Rows * Vectors];  // NOLINT(modernize-avoid-c-arrays)
    const auto place = [=](int i) { return c + i / Vectors * c_stride + i % Vectors * Sums::width; };
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) sums.start(block[i], place(i), add);
    const Element* column = a.data;
    const Element* line = b;
    const auto step = [&]() __attribute__((always_inline)) {
      typename Sums::Sum row[Vectors];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums.load(row[v], line + v * Sums::width);
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i)
        sums.step(block[i], column[i / Vectors * a.row_step], row[i % Vectors]);
      column += a.column_step;
      line += b_stride;
    };
    if constexpr (Sums::vectors == 2) {
#pragma GCC unroll 4
      for (Index k = 0; k < depth; ++k) step();
    } else {
      for (Index k = 0; k < depth; ++k) step();
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) sums.finish(block[i], place(i), add);
  });
}

/// The rows of b that one block sums over. They stay in the first cache.
inline constexpr Index depth_at_once = 64;

/// c = a b, or with `add`, c += a b, where a is [c.rows, b.rows].
template <class Sums>
void small_product(Sums sums, Strided<typename Sums::Element> a, Tensor b, Tensor c, bool add) {
  using Real = typename Sums::Result;
  for (Index k = 0; k < b.rows; k += depth_at_once) {
    const Index depth = std::min(depth_at_once, b.rows - k);
    for_row_blocks(c.rows, [&]<int Rows>(std::integral_constant<int, Rows>, Index row) {
      Index column = 0;
      unrolled<3>([&](auto halvings) {
        constexpr int vectors = Sums::vectors >> halvings();
        if constexpr (constexpr Index width = vectors * Sums::width; width >= panel_width<Real>) {
          for (; column + width <= c.columns; column += width) {
            multiply_block<Rows, vectors>(sums, a.from(row, k), b.row<typename Sums::Element>(k) + column,
                                          b.stride, c.row<Real>(row) + column, c.stride, depth, add || k > 0);
          }
        }
      });
    });
  }
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/plain_factor.hpp
// One side of a small product: a matrix, and whether the product sums along its rows or down its columns.
// This form reads the matrix where it lies. pair_factor.hpp has the other, which rounds it.

namespace legere::cpu {

/// For a side that is rounded to integers: their largest, and a bound on the values, if one is known.
struct Rounding {
  int steps = 0;
  double bound = 0;
};

template <class Real>
class PlainFactor {
 public:
  using Functions = Math<Real>;

  /// The largest matrix that it will be given.
  PlainFactor(Index /*rows*/, Index /*columns*/) {}

  /// The columns are whole panels.
  void along_rows(Tensor matrix, Rounding /*unused*/) { *this = {matrix, false}; }
  /// `depth` is the other side's; rows that this one lacks count as zeros.
  void down_columns(Tensor matrix, Index /*depth*/, Rounding /*unused*/) { *this = {matrix, true}; }

  /// c = this b, or with `add`, c += this b. The sums run down b's columns.
  void multiply(const PlainFactor& b, Tensor c, bool add) const {
    small_product(RealSums<Real>{}, Strided<Real>::of(matrix_, down_), b.matrix_, c, add);
  }

 private:
  PlainFactor(Tensor matrix, bool down) : matrix_(matrix), down_(down) {}

  Tensor matrix_{};
  bool down_ = false;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/memory.hpp
// Allocating, copying and converting on the host.

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace legere::cpu {

inline Buffer allocate(Index bytes) {
  // Huge pages cut the faults of a first touch 500-fold, and the address translations of a product.
  constexpr Index huge_page = 2 << 20;
  const Index alignment = bytes >= huge_page ? huge_page : 64;
  void* memory = std::aligned_alloc(alignment, round_up(std::max<Index>(bytes, 1), alignment));
  require(memory != nullptr, "out of memory: cannot allocate ", bytes >> 20, " MiB more");
#ifdef MADV_HUGEPAGE
  if (alignment == huge_page) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [](void* owned) { std::free(owned); }};
}

/// Starts to bring a few rows into the cache, where their stride would keep the processor from doing so
/// itself.
[[gnu::always_inline]] inline void prefetch(const Tensor& rows) {
  const Index element = size_of(rows.type);
  const auto* first = static_cast<const std::byte*>(rows.data);
  for (Index at = 0; at < rows.columns * element; at += 64) {
    for (Index row = 0; row < rows.rows; ++row) __builtin_prefetch(first + row * rows.stride * element + at);
  }
}

/// Brings a matrix without gaps into the second cache, a share at a time, while other work goes on.
class Lookahead {
 public:
  Lookahead(const Tensor& matrix, Index shares)
      : first_(static_cast<const std::byte*>(matrix.data)),
        bytes_(matrix.size() * size_of(matrix.type)),
        share_(std::min(divide_up(bytes_, shares), largest_share)) {}

  void advance() {
    for (const Index end = std::min(done_ + share_, bytes_); done_ < end; done_ += 64)
      __builtin_prefetch(first_ + done_, 0, 2);
  }

 private:
  static constexpr Index largest_share = 8192;  ///< More would stall the processor until it had arrived.

  const std::byte* first_;
  Index bytes_;
  Index share_;
  Index done_ = 0;
};

template <class From, class To>
void convert_row(const From* from, To* to, Index count) {
#pragma omp simd
  for (Index i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
}

template <class Body>
void with_floating_type(DType type, const Body& body) {
  if (type == DType::fp64) return body(double{});
  with_element_type<Bfloat16>(type, body);
}

/// On the calling thread.
inline void copy(Tensor from, Tensor to) {
  require_shape("copy", to, from.rows, from.columns);
  if (from.size() == 0) return;
  if (from.type == to.type) {
    for (Index row = 0; row < from.rows; ++row) {
      std::memcpy(to.row_range(row, 1).data, from.row_range(row, 1).data, from.columns * size_of(from.type));
    }
    return;
  }
  with_floating_type(from.type, [&]<class From>(From) {
    with_floating_type(to.type, [&]<class To>(To) {
      for (Index row = 0; row < from.rows; ++row)
        convert_row(from.row<From>(row), to.row<To>(row), from.columns);
    });
  });
}

inline void zero(Tensor tensor) {
  for (Index row = 0; row < tensor.rows; ++row) {
    std::memset(tensor.row_range(row, 1).data, 0, tensor.columns * size_of(tensor.type));
  }
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/rows.hpp
// Moving and summing rows: look-ups, means of segments and sums of columns.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace legere::cpu {

/// to += factor * from
template <class From, class To>
void add_row(const From* from, To* to, Index columns, RealOf<To> factor = 1) {
  for_lanes<To>(columns, [=](Lanes at) { at.put(to, at.of(to) + at.of(from) * Vector<To>(factor)); });
}

inline Index index_at(Tensor indices, Index position) { return indices.row<std::int32_t>(0)[position]; }

/// Row r of y = the sum that `add_terms(r, sum)` builds, rounded once.
template <class T, class AddTerms>
void sum_into_rows(int threads, Tensor y, const AddTerms& add_terms) {
  for_chunks(threads, y.rows, rows_per_task, [&](Index first, Index count) {
    std::vector<RealOf<T>> sum;
    for (Index row = first; row < first + count; ++row) {
      sum.assign(y.columns, 0);
      add_terms(row, sum.data());
      convert_row(sum.data(), y.row<T>(row), y.columns);
    }
  });
}

template <class T>
void gather(int threads, std::span<const Lookup> lookups, Tensor y) {
  using Narrowest = std::conditional_t<std::is_same_v<T, double>, double, Bfloat16>;
  const auto looked_up = [](const Lookup& lookup, Index row) {
    const Index index = index_at(lookup.indices, row);
    require(index >= 0 && index < lookup.table.rows, "gather: no row ", index, " in a table of ",
            lookup.table.rows);
    return index;
  };
  if (lookups.size() == 1 && lookups[0].table.type == y.type) {
    return for_rows(threads, y.rows, [&](Index row) {
      std::copy_n(lookups[0].table.row<T>(looked_up(lookups[0], row)), y.columns, y.row<T>(row));
    });
  }
  sum_into_rows<T>(threads, y, [&](Index row, RealOf<T>* sum) {
    for (const Lookup& lookup : lookups) {
      const Index index = looked_up(lookup, row);
      with_element_type<Narrowest>(lookup.table.type, [&]<class Entry>(Entry) {
        add_row(lookup.table.row<Entry>(index), sum, y.columns);
      });
    }
  });
}

/// Threads own columns, not rows, so repeated indices need no atomics and add in order.
inline constexpr Index columns_per_task = 128;

template <class T>
void scatter_add(int threads, Tensor rows, const Lookup& into) {
  with_element_type<T>(into.table.type, [&]<class Entry>(Entry) {
    for_chunks(threads, rows.columns, columns_per_task, [&](Index left, Index width) {
      for (Index row = 0; row < rows.rows; ++row) {
        add_row(rows.row<T>(row) + left, into.table.row<Entry>(index_at(into.indices, row)) + left, width);
      }
    });
  });
}

/// sums[0, c] += Σ_r x[r, c], on the calling thread.
template <class T>
void add_column_sums(Tensor x, Tensor sums) {
  require_shape("column sums", sums, 1, x.columns);
  for (Index row = 0; row < x.rows; ++row) add_row(x.row<T>(row), sums.row<RealOf<T>>(0), x.columns);
}

/// The same on several threads. `prepare(r)` may first change row r, which is then still in the cache.
template <class T, class Prepare>
void add_column_sums(int threads, Tensor x, Tensor sums, const Prepare& prepare) {
  constexpr Index chunk = 2 * rows_per_task;
  Scratch<RealOf<T>> partial(divide_up(x.rows, chunk), x.columns);
  for_chunks(threads, x.rows, chunk, [&](Index first, Index count) {
    zero(partial.view().row_range(first / chunk, 1));
    for (Index row = first; row < first + count; ++row) {
      prepare(row);
      add_row(x.row<T>(row), partial[first / chunk], x.columns);
    }
  });
  add_column_sums<RealOf<T>>(partial.view(), sums);
}

template <class T>
void mean_rows(int threads, Tensor x, const Segments& segments, Tensor y) {
  require_shape("mean of rows", y, segments.count(), x.columns);
  sum_into_rows<T>(threads, y, [&](Index segment, RealOf<T>* sum) {
    const Index begin = index_at(segments.offsets, segment);
    const Index end = index_at(segments.offsets, segment + 1);
    for (Index row = begin; row < end; ++row)
      add_row(x.row<T>(row), sum, x.columns, RealOf<T>{1} / (end - begin));
  });
}

template <class T>
void mean_rows_backward(int threads, Tensor d_y, const Segments& segments, Tensor d_x) {
  require_shape("mean of rows, backward", d_y, segments.count(), d_x.columns);
  zero(d_x);
  for_rows(threads, d_y.rows, [&](Index segment) {
    const Index begin = index_at(segments.offsets, segment);
    const Index end = index_at(segments.offsets, segment + 1);
    for (Index row = begin; row < end; ++row) {
      add_row(d_y.row<T>(segment), d_x.row<T>(row), d_x.columns, RealOf<T>{1} / (end - begin));
    }
  });
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/shuffle.hpp
// Moving values between the lanes of vectors: butterflies, sums, and the transpose of a matrix.

#include <array>
#include <bit>
#include <functional>
#include <type_traits>
#include <utility>

namespace legere::cpu {

/// Lane i of the result is lane Source(i) of `a` and `b` laid end to end.
template <auto Source, class Real>
[[gnu::always_inline]] inline xsimd::batch<Real> shuffled(const xsimd::batch<Real>& a,
                                                          const xsimd::batch<Real>& b) {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef Real Native __attribute__((vector_size(sizeof(xsimd::batch<Real>))));
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return std::bit_cast<xsimd::batch<Real>>(
        __builtin_shufflevector(std::bit_cast<Native>(a), std::bit_cast<Native>(b), Source(Lane)...));
  }(std::make_integer_sequence<int, lanes<Real>>{});
}

template <int Distance, int Lanes>
struct LanePairs {
  static constexpr int partner(int lane) { return lane ^ Distance; }
  static constexpr int lower_of_both(int lane) {
    return (lane & Distance) == 0 ? lane : Lanes + lane - Distance;
  }
  static constexpr int upper_of_both(int lane) { return lower_of_both(lane) + Distance; }
  static constexpr int upper_from_second(int lane) { return (lane & Distance) == 0 ? lane : Lanes + lane; }
};

/// Calls `body(LanePairs{})` for the distances 1, 2, 4 and so on, up to half a vector.
template <class Real, int Distance = 1, class Body>
[[gnu::always_inline]] inline void for_lane_pairs(const Body& body) {
  if constexpr (Distance < lanes<Real>) {
    body(LanePairs<Distance, lanes<Real>>{});
    for_lane_pairs<Real, 2 * Distance>(body);
  }
}

/// Every lane of the result has all lanes of `values`, combined.
template <class Real, class Combine>
[[gnu::flatten]] inline xsimd::batch<Real> across_lanes(xsimd::batch<Real> values, const Combine& combine) {
  for_lane_pairs<Real>(
      [&]<class Pairs>(Pairs) { values = combine(values, shuffled<Pairs::partner>(values, values)); });
  return values;
}

template <class Real>
Real sum_of_lanes(const xsimd::batch<Real>& values) {
  return across_lanes(values, std::plus{}).get(0);
}

/// The sum of `term(Lanes)` along a row, in four parts so that an addition does not wait for the one before.
template <class T, class Term>
[[gnu::flatten]] inline RealOf<T> sum_along(Index columns, const Term& term) {
  std::array<Vector<T>, 4> parts;
  unrolled<4>([&](auto i) { parts[i] = Vector<T>(0); });
  Index first = 0;
  for (; first + 4 * lanes<T> <= columns; first += 4 * lanes<T>)
    unrolled<4>([&](auto i) { parts[i] += term(Lanes{first + i * lanes<T>, lanes<T>}); });
  Vector<T> total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  for_lanes<T>(columns - first, [&](Lanes at) { total += term(Lanes{first + at.first, at.count}); });
  return sum_of_lanes(total);
}

/// Calls `write(i, column i)` on the square whose rows are `read(i)`.
template <class Real, class Read, class Write>
[[gnu::flatten]] inline void transpose_square(const Read& read, const Write& write) {
  constexpr int side = lanes<Real>;
  std::array<Vector<Real>, side> square;
  unrolled<side>([&](auto i) { square[i] = read(i); });
  for_lane_pairs<Real>([&]<class Pairs>(Pairs) {
    unrolled<side>([&](auto i) {
      if constexpr (Pairs::partner(i) > i) {
        const Vector<Real> lower = shuffled<Pairs::lower_of_both>(square[i], square[Pairs::partner(i)]);
        square[Pairs::partner(i)] = shuffled<Pairs::upper_of_both>(square[i], square[Pairs::partner(i)]);
        square[i] = lower;
      }
    });
  });
  unrolled<side>([&](auto i) { write(i, square[i]); });
}

/// The square whose rows are the Words `read(i)`.
template <class Read>
[[gnu::flatten]] inline void transpose_words(const Read& read, std::uint32_t* to, Index stride) {
  transpose_square<float>([&](Index i) { return std::bit_cast<Vector<float>>(read(i)); },
                          [=](Index i, const Vector<float>& column) { store_bits(to + i * stride, column); });
}

/// Both sides are multiples of a vector.
inline void transpose_words(Tensor from, Tensor to) {
  for (Index top = 0; top < from.rows; top += lanes<float>) {
    for (Index left = 0; left < from.columns; left += lanes<float>) {
      transpose_words([=](Index i) { return load_bits<Words>(from.row<std::uint32_t>(top + i) + left); },
                      to.row<std::uint32_t>(left) + top, to.stride);
    }
  }
}

/// to = (factor * from)ᵀ, on the calling thread.
template <class T>
[[gnu::flatten]] void transpose(Tensor from, Tensor to, RealOf<T> factor = 1) {
  using Real = RealOf<T>;
  constexpr Index side = lanes<T>;
  const Index whole_rows = from.rows - from.rows % side;
  const Index whole_columns = from.columns - from.columns % side;
  for (Index left = 0; left < whole_columns; left += side) {
    for (Index top = 0; top < whole_rows; top += side) {
      transpose_square<Real>(
          [=](Index i) { return load_vector(from.row<T>(top + i) + left) * Vector<T>(factor); },
          [=](Index i, const Vector<T>& column) { store_vector(to.row<Real>(left + i) + top, column); });
    }
  }
  for (Index row = whole_columns < from.columns ? 0 : whole_rows; row < from.rows; ++row) {
    for (Index column = row < whole_rows ? whole_columns : 0; column < from.columns; ++column)
      to.row<Real>(column)[row] = factor * convert<Real>(from.row<T>(row)[column]);
  }
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/attention.hpp
// Ragged attention, and its forward pass. A task is one head of one sequence, and works through its queries
// in blocks, so the score matrix never leaves the core's cache and is never stored.
//
// Scores are held transposed, [keys, queries]. A vector then spans queries: the softmax needs no sums across
// lanes, and any number of keys needs no mask. With Q scaled by 1 / sqrt(head size) and M the dropout
// factors:
//
//     Pᵀ = softmax(K Qᵀ)           Y = (Pᵀ ∘ M)ᵀ V

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace legere::cpu {

/// One thread's working memory, and the steps that both passes share. Factor is PlainFactor or PairFactor.
template <class T, class Factor>
class AttentionWorker {
 protected:
  using Real = RealOf<T>;
  using V = Vector<T>;
  static constexpr Index block = 64;
  using PerQuery = std::array<Real, block>;
  // The steps of integers. Softmax weights span a far wider range than the states that they mix.
  static constexpr int compared_steps = 4095;
  static constexpr int weight_steps = 16383;
  static constexpr int mixed_steps = 1023;

  explicit AttentionWorker(const AttentionArguments& arguments)
      : a_(arguments),
        size_(a_.q.columns / a_.heads),
        padded_size_(round_up(size_, panel_width<Real>)),
        scale_(1 / std::sqrt(static_cast<Real>(size_))),
        keys_(a_.keys.longest, padded_size_),
        values_(a_.keys.longest, padded_size_),
        scores_(a_.keys.longest, block),
        transposed_(size_, block),
        padded_(block, padded_size_),
        compared_keys_(a_.keys.longest, padded_size_),
        mixed_(a_.keys.longest, padded_size_),
        weights_(a_.keys.longest, block),
        of_queries_(block, padded_size_) {
    if (size_ < padded_size_) {
      for (auto* matrix : {&keys_, &values_, &padded_}) zero(matrix->view());
    }
    factors_.fill(1);
  }

  void load_keys_and_values(Index task) {
    const Index sequence = task / a_.heads;
    head_ = task % a_.heads;
    first_key_ = index_at(a_.keys.offsets, sequence);
    key_count_ = index_at(a_.keys.offsets, sequence + 1) - first_key_;
    widen(own_keys(a_.k), filled(keys_));
    widen(own_keys(a_.v), filled(values_));
    compared_keys_.along_rows(padded(keys_), {compared_steps});
  }

  /// Calls `visit()` for each block of a task's queries, with its scores ready.
  template <class Visit>
  void for_blocks(Index task, const Visit& visit) {
    const Index sequence = task / a_.heads;
    const Index end = index_at(a_.queries.offsets, sequence + 1);
    for (first_query_ = index_at(a_.queries.offsets, sequence); first_query_ < end; first_query_ += block) {
      query_count_ = std::min(block, end - first_query_);
      width_ = round_up(query_count_, panel_width<Real>);
      if (a_.dropout.enabled()) {
        const auto* identities = a_.dropout.identities.template row<std::uint32_t>(0) + first_query_;
        for (Index i = 0; i < query_count_; ++i) {
          query_keys_[i] = a_.dropout.row_key(identities[i], static_cast<std::uint32_t>(head_));
        }
      }
      prefetch(own_queries(a_.q));
      key_products(compared_keys_, a_.q, scale_, scores_);
      visit();
    }
  }

  /// A head's rows are short and far apart: too short for a call to memcpy, and too far to arrive unasked.
  static void widen(Tensor from, Tensor to) {
    constexpr Index ahead = 8;
    for (Index row = 0; row < from.rows; ++row) {
      if (row + ahead < from.rows) prefetch(from.row_range(row + ahead, 1));
      for_lanes<T>(from.columns,
                   [in = from.row<T>(row), out = to.row<Real>(row)](Lanes at) { at.put(out, at.of(in)); });
    }
  }

  Tensor own_keys(Tensor t) const {
    return t.row_range(first_key_, key_count_).column_range(head_ * size_, size_);
  }
  Tensor own_queries(Tensor t) const {
    return t.row_range(first_query_, query_count_).column_range(head_ * size_, size_);
  }
  /// The part in use of a [keys, padded head size] matrix, with and without its padding.
  Tensor padded(Scratch<Real>& matrix) const { return matrix.view().row_range(0, key_count_); }
  Tensor filled(Scratch<Real>& matrix) const { return padded(matrix).column_range(0, size_); }
  /// The part in use of a [keys, block] matrix.
  Tensor used(Scratch<Real>& matrix) const {
    return matrix.view().row_range(0, key_count_).column_range(0, width_);
  }

  /// out [keys, queries] = per_key (factor * per_query)ᵀ
  void key_products(const Factor& per_key, Tensor per_query, Real factor, Scratch<Real>& out) {
    const Tensor to = transposed_.view().column_range(0, width_);
    if (query_count_ < width_) zero(to);
    transpose<T>(own_queries(per_query), to, factor);
    of_queries_.down_columns(to, padded_size_, {compared_steps});
    per_key.multiply(of_queries_, used(out), false);
  }

  /// Chooses what `sum_over_keys` mixes.
  void mix(Scratch<Real>& per_key) { mixed_.down_columns(padded(per_key), key_count_, {mixed_steps}); }

  /// per_query = factors ∘ (weightsᵀ mixed), where weights is [keys, queries]. `bound` is theirs, or 0.
  void sum_over_keys(Scratch<Real>& weights, double bound, const PerQuery& factors, Tensor per_query) {
    const Tensor to = own_queries(per_query);
    weights_.down_columns(used(weights), key_count_, {weight_steps, bound});
    weights_.multiply(mixed_, padded_.view().row_range(0, query_count_), false);
    for (Index query = 0; query < to.rows; ++query) {
      for_lanes<T>(size_, [from = padded_[query], out = to.row<T>(query),
                           factor = V(factors[query])](Lanes at) { at.put(out, at.of(from) * factor); });
    }
  }

  /// The dropout factors of one key, for each query of the block.
  const Real* factors_of(Index key) {
    if (a_.dropout.enabled()) {
      dropout_factors(a_.dropout, a_.dropout.column_key(static_cast<std::uint32_t>(key)), query_keys_.data(),
                      width_, factors_.data());
    }
    return factors_.data();
  }

  Real* own_log_sums() const { return a_.log_sums.template row<Real>(head_) + first_query_; }

  AttentionArguments a_;
  Index size_;
  Index padded_size_;
  Real scale_;
  Scratch<Real> keys_, values_, scores_, transposed_, padded_;
  Factor compared_keys_, mixed_, weights_, of_queries_;
  Index head_ = 0, first_key_ = 0, key_count_ = 0, first_query_ = 0, query_count_ = 0, width_ = 0;

 private:
  alignas(64) std::array<std::uint32_t, block> query_keys_{};
  alignas(64) PerQuery factors_{};
};

template <class T, class Factor>
class AttentionForward : AttentionWorker<T, Factor> {
 public:
  explicit AttentionForward(const AttentionArguments& arguments) : Worker(arguments) {}

  void operator()(Index task) {
    this->load_keys_and_values(task);
    this->mix(this->values_);
    this->for_blocks(task, [this] { attend(); });
  }

 private:
  using Real = RealOf<T>;
  using Worker = AttentionWorker<T, Factor>;
  using PerQuery = typename Worker::PerQuery;
  using Worker::block;

  /// A panel of queries at a time, so that its maxima and sums stay in registers.
  [[gnu::flatten]] void exponentiate(PerQuery& maxima, PerQuery& sums) {
    using V = Vector<T>;
    const Tensor scores = this->used(this->scores_);
    for (Index left = 0; left < scores.columns; left += panel_width<Real>) {
      const Index right = left + lanes<T>;
      Real* const end = scores.row<Real>(scores.rows);
      V left_max(-std::numeric_limits<Real>::infinity());
      V right_max = left_max;
      for (const Real* row = scores.row<Real>(0); row < end; row += block) {
        left_max = xsimd::max(left_max, load_vector(row + left));
        right_max = xsimd::max(right_max, load_vector(row + right));
      }
      V left_sum(0);
      V right_sum(0);
      for (Real* row = scores.row<Real>(0); row < end; row += block) {
        const V left_weight = Factor::Functions::exp(load_vector(row + left) - left_max);
        const V right_weight = Factor::Functions::exp(load_vector(row + right) - right_max);
        left_sum += left_weight;
        right_sum += right_weight;
        store_vector(row + left, left_weight);
        store_vector(row + right, right_weight);
      }
      store_vector(&maxima[left], left_max);
      store_vector(&maxima[right], right_max);
      store_vector(&sums[left], left_sum);
      store_vector(&sums[right], right_sum);
    }
    if (!this->a_.dropout.enabled()) return;
    for (Index key = 0; key < scores.rows; ++key) {
      Real* row = scores.row<Real>(key);
      const Real* factors = this->factors_of(key);
      for (Index i = 0; i < scores.columns; i += lanes<T>)
        store_vector(row + i, load_vector(row + i) * load_vector(factors + i));
    }
  }

  void attend() {
    alignas(64) PerQuery maxima{};
    alignas(64) PerQuery sums{};
    exponentiate(maxima, sums);
    for (Index i = 0; i < this->query_count_; ++i) {
      if (this->a_.log_sums) this->own_log_sums()[i] = maxima[i] + std::log(sums[i]);
      sums[i] = 1 / sums[i];  // Dividing the few outputs is cheaper than dividing the many weights.
    }
    this->sum_over_keys(this->scores_, this->a_.dropout.scale, sums, this->a_.y);
  }
};

inline Index attention_tasks(const AttentionArguments& a) {
  require(a.heads > 0 && a.q.columns % a.heads == 0 && a.queries.count() == a.keys.count(),
          "attention: ", a.heads, " heads of ", a.q.columns, " columns, over ", a.queries.count(), " and ",
          a.keys.count(), " sequences");
  require_shape("attention", a.v, a.k.rows, a.q.columns);
  require_shape("attention", a.y, a.q.rows, a.k.columns);
  return a.queries.count() * a.heads;
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/attention_backward.hpp
// The backward pass of attention, which computes the scores again. In the terms of attention.hpp:
//
//     dV = (Pᵀ ∘ M) dY             dSᵀ = Pᵀ ∘ ((V dYᵀ) ∘ M - δ),  δ = the row sums of dY ∘ Y
//     dK = dSᵀ Q                   dQ = dS K / sqrt(head size)

#include <limits>

namespace legere::cpu {

template <class T, class Factor>
class AttentionBackward : AttentionWorker<T, Factor> {
 public:
  AttentionBackward(const AttentionArguments& arguments, const AttentionGradients& gradients)
      : Worker(arguments),
        d_(gradients),
        d_scores_(arguments.keys.longest, block),
        d_keys_(arguments.keys.longest, this->padded_size_),
        d_values_(arguments.keys.longest, this->padded_size_),
        compared_values_(arguments.keys.longest, this->padded_size_) {}

  void operator()(Index task) {
    zero(d_keys_.view());
    zero(d_values_.view());
    this->load_keys_and_values(task);
    compared_values_.along_rows(this->padded(this->values_), {Worker::compared_steps});
    this->mix(this->keys_);
    this->for_blocks(task, [this] { differentiate(); });
    copy(this->filled(d_keys_), this->own_keys(d_.k));
    copy(this->filled(d_values_), this->own_keys(d_.v));
  }

 private:
  using Real = RealOf<T>;
  using Worker = AttentionWorker<T, Factor>;
  using PerQuery = typename Worker::PerQuery;
  using Worker::block;

  /// Turns the scores into Pᵀ ∘ M, and V dYᵀ into dSᵀ / sqrt(head size).
  [[gnu::flatten]] void softmax_backward() {
    alignas(64) PerQuery log_sums;
    log_sums.fill(std::numeric_limits<Real>::infinity());  // Padding gets no weight, so it sets no scale.
    alignas(64) PerQuery deltas{};
    const Tensor y = this->own_queries(this->a_.y);
    const Tensor d_y = this->own_queries(d_.y);
    for (Index query = 0; query < y.rows; ++query) {
      deltas[query] = sum_along<T>(
          y.columns, [&](Lanes at) { return at.of(y.row<T>(query)) * at.of(d_y.row<T>(query)); });
      log_sums[query] = this->own_log_sums()[query];
    }
    const Tensor scores = this->used(this->scores_);
    const Vector<T> scale(this->scale_);
    for (Index key = 0; key < scores.rows; ++key) {
      Real* row = scores.row<Real>(key);
      Real* d_row = d_scores_[key];
      const Real* factors = this->factors_of(key);
      for (Index i = 0; i < scores.columns; i += lanes<T>) {
        const Vector<T> weight = Factor::Functions::exp(load_vector(row + i) - load_vector(&log_sums[i]));
        store_vector(row + i, weight * load_vector(factors + i));
        store_vector(
            d_row + i,
            weight * (load_vector(d_row + i) * load_vector(factors + i) - load_vector(&deltas[i])) * scale);
      }
    }
  }

  /// per_key += weights per_query, where weights is [keys, queries].
  void sum_over_queries(Scratch<Real>& weights, Tensor per_query, Scratch<Real>& per_key) {
    const Tensor rows = this->padded_.view().row_range(0, this->query_count_);
    this->widen(this->own_queries(per_query), rows.column_range(0, this->size_));
    this->of_queries_.down_columns(rows, this->width_, {Worker::mixed_steps});
    this->weights_.along_rows(this->used(weights), {Worker::weight_steps});
    this->weights_.multiply(this->of_queries_, this->padded(per_key), true);
  }

  void differentiate() {
    this->key_products(compared_values_, d_.y, 1, d_scores_);
    softmax_backward();
    sum_over_queries(this->scores_, d_.y, d_values_);
    sum_over_queries(d_scores_, this->a_.q, d_keys_);
    PerQuery ones;
    ones.fill(1);
    this->sum_over_keys(d_scores_, 0, ones, d_.q);
  }

  AttentionGradients d_;
  Scratch<Real> d_scores_, d_keys_, d_values_;
  Factor compared_values_;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/lines.hpp
// The vectors along which a product sums: the rows of a matrix, or its columns.

#include <algorithm>

namespace legere::cpu {

struct Lines {
  Tensor matrix{};
  bool are_columns = false;

  Index count() const { return are_columns ? matrix.columns : matrix.rows; }
  Index length() const { return are_columns ? matrix.rows : matrix.columns; }

  /// A stretch of every line.
  Lines part(Index first, Index size) const {
    return {are_columns ? matrix.row_range(first, size) : matrix.column_range(first, size), are_columns};
  }
};

/// Gives lines as rows of fp32. Rows may be bf16, as a table is that also serves as weights. Each thread
/// needs its own.
class LineReader {
 public:
  /// The padding keeps the copies' rows from sharing their places in the cache.
  explicit LineReader(const Lines& lines)
      : lines_(lines), copies_(are_ready(lines) ? 0 : at_once, round_up(lines.length(), 32) + 16) {}

  /// Calls `body(first line, a row for each of some lines)` on `count` lines from `first` on.
  template <class Body>
  void read(Index first, Index count, const Body& body) {
    if (are_ready(lines_)) return body(first, lines_.matrix.row_range(first, count));
    for (Index line = first; line < first + count; line += at_once) {
      const Index taken = std::min(at_once, first + count - line);
      const Tensor rows = copies_.view().row_range(0, taken).column_range(0, lines_.length());
      if (lines_.are_columns) {
        copy_columns(line, taken);
      } else {
        copy(lines_.matrix.row_range(line, taken), rows);
      }
      body(line, rows);
    }
  }

 private:
  static constexpr Index at_once = 32;  ///< Two cache lines of each row.

  static bool are_ready(const Lines& lines) { return !lines.are_columns && lines.matrix.type == DType::fp32; }

  void copy_columns(Index first, Index count) {
    constexpr Index step = lanes<float>;
    constexpr Index ahead = 32;
    const Tensor from = lines_.matrix.column_range(first, count);
    for (Index top = 0; top < from.rows; top += step) {
      if (top + ahead + step <= from.rows) prefetch(from.row_range(top + ahead, step));
      const Index rows = std::min(step, from.rows - top);
      transpose<float>(from.row_range(top, rows), copies_.view().column_range(top, rows));
    }
  }

  Lines lines_;
  Scratch<float> copies_;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/product.hpp
// The matrix product that linear layers are made of, and what a library must offer to compute it.

#include <algorithm>
#include <string>

namespace legere::cpu {

/// c = activation(op(a) op(b) + bias), or with `add`, c += op(a) op(b).
struct Product {
  Tensor a{};
  bool transpose_a = false;
  Tensor b{};
  bool transpose_b = false;
  const void* b_packing = nullptr;
  Tensor c{};
  bool add = false;
  Tensor bias{};  ///< Optional, [1, c.columns].
  Activation activation = Activation::none;
  Tensor before_activation{};  ///< Written if present.
  bool quantized = false;      ///< In int8, on a multiplier that has it.

  Index depth() const { return transpose_a ? a.rows : a.columns; }
  Lines left() const { return {a, transpose_a}; }
  Lines right() const { return {b, !transpose_b}; }

  void check_shapes() const {
    require_shape("product", a, transpose_a ? depth() : c.rows, transpose_a ? c.rows : depth());
    require_shape("product", b, transpose_b ? c.columns : depth(), transpose_b ? depth() : c.columns);
  }
};

/// Calls `body` on products over stretches of the sum, which add up to `whole`. That has neither a bias nor
/// an activation.
template <class Body>
void for_parts(const Product& whole, Index longest, const Body& body) {
  const Index step =
      std::min(longest, round_up(divide_up(whole.depth(), divide_up(whole.depth(), longest)), 256));
  Product part = whole;
  for (Index first = 0; first < whole.depth(); first += step, part.add = true) {
    const Index depth = std::min(step, whole.depth() - first);
    part.a = whole.left().part(first, depth).matrix;
    part.b = whole.right().part(first, depth).matrix;
    body(part);
  }
}

class Multiplier {
 public:
  Multiplier() = default;
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;
  virtual ~Multiplier() = default;

  virtual std::string description() const = 0;
  /// Prepares a weight matrix to be the transposed `b` of many products.
  virtual Operand pack(const OwnedTensor& weight) const = 0;
  virtual Operand pack_unquantized(const OwnedTensor& weight) const { return pack(weight); }
  /// Whether products by packed weights run well within a parallel loop.
  virtual bool nests() const { return false; }
  virtual void multiply(const Product& product) const = 0;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/tiles.hpp
// How a product on packed weights is shared out. The weights are cut into strips of output columns that fit
// in a core's second cache. A task takes one strip past many rows, and finishes the sums while they are hot.

#include <algorithm>

namespace legere::cpu {

struct Tiling {
  Index strip_width = 0;
  Index row_multiple = 0;  ///< The rows that the kernel takes at once.
  Index most_rows = 0;     ///< A multiple of that.
};

struct Tile {
  Index top = 0;
  Index rows = 0;
  Index strip = 0;
  Index left = 0;
  Index columns = 0;
};

/// Calls `body(tile, sums)` for each tile of c, where sums is the thread's own [most_rows, strip_width].
template <class Sum, class Body>
void for_tiles(int threads, Tensor c, const Tiling& tiling, const Body& body) {
  constexpr Index tasks_per_thread = 8;  // Enough that the last ones end nearly together.
  const Index strips = divide_up(c.columns, tiling.strip_width);
  const Index sharing = omp_in_parallel() != 0 ? 1 : threads;
  Index bands = std::max(divide_up(c.rows, tiling.most_rows), divide_up(tasks_per_thread * sharing, strips));
  // Each thread then has rows of its own, if there are enough to repay its reading all the weights.
  if (c.rows >= 128 * sharing) bands = round_up(bands, sharing);
  const Index height = round_up(divide_up(c.rows, bands), tiling.row_multiple);
  run_workers(threads, divide_up(c.rows, height) * strips, [&] {
    return [&, sums = Scratch<Sum>(height, tiling.strip_width)](Index task) mutable {
      const Index top = task / strips * height;
      const Index left = task % strips * tiling.strip_width;
      body(Tile{top, std::min(height, c.rows - top), task % strips, left,
                std::min(tiling.strip_width, c.columns - left)},
           sums.view());
    };
  });
}

/// c = activation(product + bias), or c += product, on a tile, where `product(row of the tile, Lanes)` gives
/// one vector.
template <class Out, class Functions, class Source>
[[gnu::flatten]] void finish_tile(const Product& p, const Tile& tile, const Source& product) {
  const float* bias = p.bias ? p.bias.row<float>(0) + tile.left : nullptr;
  const auto own = [&](const Tensor& matrix) { return matrix.row<Out>(tile.top) + tile.left; };
  Out* const out = own(p.c);
  const Index stride = p.c.stride;
  const Index rows = tile.rows;
  if (p.add) {
    return for_lanes<float>(tile.columns, [=](Lanes at) {
      for (Index row = 0; row < rows; ++row)
        at.put(out + row * stride, at.of(out + row * stride) + product(row, at));
    });
  }
  Out* const before = p.before_activation ? own(p.before_activation) : nullptr;
  with_activation(p.activation, [=, before_stride = p.before_activation.stride](auto kind) {
    for_lanes<float>(tile.columns, [=](Lanes at) {
      const Vector<float> own_bias = bias != nullptr ? at.of(bias) : Vector<float>(0);
      for (Index row = 0; row < rows; ++row) {
        const Vector<float> sum = product(row, at) + own_bias;
        if (kind() != Activation::none && before != nullptr) at.put(before + row * before_stride, sum);
        at.put(out + row * stride, activate<kind(), Functions>(sum).value);
      }
    });
  });
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/strip_kernel.hpp
// Products of matrices of words, of two bf16 or four 8-bit integers each. The right side is packed into
// strips of columns, and a kernel multiplies some rows of the left side by one strip.

#include <algorithm>
#include <cstdint>
#include <string>

namespace legere::cpu {

enum class Elements : std::uint8_t { bf16, int8 };

/// A sum is padded to a multiple of this many words.
inline constexpr Index word_multiple = 16;

/// Its matrices are int32 tensors.
class StripKernel {
 public:
  /// Unless a kernel packs them otherwise, strips are made of panels [words, panel_columns].
  static constexpr Index panel_columns = 64;

  StripKernel() = default;
  StripKernel(const StripKernel&) = delete;
  StripKernel& operator=(const StripKernel&) = delete;
  virtual ~StripKernel() = default;

  virtual std::string description() const = 0;
  virtual Tiling tiling() const { return {panel_columns, block_rows, 96 * block_rows}; }
  /// The most rows of one call to `multiply`.
  virtual Index rows_at_once() const { return block_rows; }
  /// The rows that a call on so many may read and write.
  virtual Index padded_rows(Index rows) const { return rows; }
  virtual Index strip_words(Index words) const { return tiling().strip_width * words; }

  /// `lines` is [strip_width, words].
  virtual void pack_strip(Tensor lines, Tensor strip) const {
    for (Index left = 0; left < lines.rows; left += panel_columns)
      transpose_words(lines.row_range(left, panel_columns), panel(strip, left, lines.columns));
  }

  /// sums [rows, strip_width] = a linesᵀ, where the rows of both have no gaps. `upcoming` is what the caller
  /// writes next, for the kernel to fetch meanwhile.
  virtual void multiply(const Tensor& a, const Tensor& strip, const Tensor& sums,
                        const Tensor& upcoming) const = 0;

  static Tensor panel(Tensor strip, Index left, Index words) {
    return strip.column_range(left * words, panel_columns * words).reshaped(words, panel_columns);
  }
};

template <class Sums>
class PanelKernel final : public StripKernel {
 public:
  std::string description() const override { return concat("our own, on ", Sums::name); }

  void multiply(const Tensor& a, const Tensor& strip, const Tensor& sums,
                const Tensor& upcoming) const override {
    using Element = typename Sums::Element;
    prefetch(upcoming);
    for_row_blocks(a.rows, [&](auto rows, Index row) {
      for (Index left = 0; left < panel_columns; left += Sums::vectors * Sums::width) {
        multiply_block<rows(), Sums::vectors>(
            Sums{}, Strided<Element>{a.row<Element>(row), a.columns, 1}, strip.row<Element>(0) + left,
            panel_columns, sums.row<typename Sums::Result>(row) + left, panel_columns, a.columns, false);
      }
    });
  }
};

/// A row for each strip of a right side with so many lines.
inline OwnedTensor strips_for(const StripKernel& kernel, Index lines, Index words,
                              const SpareMatrices& from) {
  return from.borrow(DType::int32, divide_up(lines, kernel.tiling().strip_width), kernel.strip_words(words));
}

/// Calls `finish(tile, sums)` on the tiles of c, a few rows at a time. `a` has the kernel's padding.
template <class Finish>
void multiply_by_strips(int threads, const StripKernel& kernel, Tensor a, Tensor strips, Tensor c,
                        const Finish& finish) {
  const Index step = kernel.rows_at_once();
  for_tiles<std::int32_t>(threads, c, kernel.tiling(), [&](const Tile& tile, Tensor sums) {
    const Index end = tile.top + tile.rows;
    const Tensor own = c.column_range(tile.left, tile.columns);
    const Tensor strip = strips.row_range(tile.strip, 1);
    Lookahead next(strips.row_range((tile.strip + 1) % strips.rows, 1), divide_up(tile.rows, step));
    for (Index top = tile.top; top < end; top += step) {
      const Index rows = std::min(step, end - top);
      next.advance();
      kernel.multiply(a.row_range(top, rows), strip, sums,
                      own.row_range(top + rows, std::min(step, end - top - rows)));
      for (Index row = 0; row < rows; row += block_rows) {
        const Index count = std::min<Index>(block_rows, rows - row);
        if (rows > block_rows)
          prefetch(own.row_range(top + row + count, std::min(count, rows - row - count)));
        finish(Tile{top + row, count, tile.strip, tile.left, tile.columns}, sums.row_range(row, count));
      }
    }
  });
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/bf16_multiplier.hpp
// Products in bf16, summed in fp32. A word holds two neighbours of a sum, so a row of bf16 is a row of words
// as it lies, and columns become words by interleaving two rows.

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace legere::cpu {

class Bf16Multiplier final : public Multiplier {
 public:
  /// The kernel's strips are made of panels.
  Bf16Multiplier(int threads, std::unique_ptr<const StripKernel> kernel)
      : threads_(threads), kernel_(std::move(kernel)), strip_width_(kernel_->tiling().strip_width) {}

  std::string description() const override { return "bf16: " + kernel_->description(); }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const auto strips = std::make_shared<const OwnedTensor>(strips_of_rows(w, SpareMatrices(allocate)));
    return {.matrix = {strips->view.data, DType::bf16, w.rows, w.columns, w.columns}, .packing = strips};
  }

  bool nests() const override { return true; }

  void multiply(const Product& p) const override {
    p.check_shapes();
    if (p.c.size() == 0) return;
    if (p.b_packing != nullptr)
      return multiply(p, p.left(), static_cast<const OwnedTensor*>(p.b_packing)->view);
    if (p.transpose_b) return multiply(p, p.left(), strips_of_rows(p.b, right_sides_).view);
    // The gradient of an input is in bf16, and would be rounded after each part.
    for_parts(p, p.transpose_a ? 2048 : p.depth(),
              [&](const Product& part) { multiply(part, part.left(), strips_of_columns(part.b).view); });
  }

 private:
  static constexpr Index side = lanes<float>;

  static Index words_for(Index length) { return round_up(divide_up(length, 2), word_multiple); }

  /// `count` rows of words, with zeros beyond the matrix. They are the matrix itself where it can serve.
  OwnedTensor words_of_rows(Tensor matrix, Index count) const {
    const Index words = words_for(matrix.columns);
    const bool whole = count == matrix.rows && matrix.columns == 2 * words;
    OwnedTensor pairs{matrix};
    if (!whole || matrix.type != DType::bf16 || matrix.stride != matrix.columns) {
      pairs = left_sides_.borrow(DType::bf16, count, 2 * words);
      zero(matrix.columns < 2 * words ? pairs.view : pairs.view.row_range(matrix.rows, count - matrix.rows));
      copy(matrix, pairs.view.row_range(0, matrix.rows).column_range(0, matrix.columns));
    }
    return {{pairs.view.data, DType::int32, count, words, words}, pairs.storage};
  }

  OwnedTensor strips_of_rows(Tensor b, const SpareMatrices& room) const {
    OwnedTensor strips = strips_for(*kernel_, b.rows, words_for(b.columns), room);
    for_chunks(threads_, b.rows, strip_width_, [&](Index first, Index count) {
      kernel_->pack_strip(words_of_rows(b.row_range(first, count), strip_width_).view,
                          strips.view.row_range(first / strip_width_, 1));
    });
    return strips;
  }

  /// Calls `body(first word, left, read)` on squares that cover `columns` columns of words, where `read(i)`
  /// gives row i of the square. Beyond the matrix they are zeros.
  template <class Body>
  void for_squares(Tensor matrix, Index columns, const Body& body) const {
    require(matrix.type == DType::bf16, "a bf16 device cannot sum down columns of ", name_of(matrix.type));
    for_chunks(threads_, words_for(matrix.rows), word_multiple, [&](Index first, Index) {
      for (Index word = first; word < first + word_multiple; word += side) {
        for (Index left = 0; left < columns; left += side) {
          if (2 * (word + side) <= matrix.rows && left + side <= matrix.columns) {
            body(word, left, [top = matrix.row<Bfloat16>(2 * word) + left, stride = matrix.stride](Index i) {
              return upper_halves(load_vector(top + 2 * i * stride), load_vector(top + (2 * i + 1) * stride));
            });
            continue;
          }
          const auto row = [&](Index index) {
            if (index >= matrix.rows || left >= matrix.columns) return Vector<float>(0);
            return Lanes{left, std::min(side, matrix.columns - left)}.of(matrix.row<Bfloat16>(index));
          };
          std::array<Words, side> edge{};
          for (Index i = 0; i < side; ++i)
            edge[i] = upper_halves(row(2 * (word + i)), row(2 * (word + i) + 1));
          body(word, left, [&](Index i) { return edge[i]; });
        }
      }
    });
  }

  OwnedTensor strips_of_columns(Tensor b) const {
    constexpr Index width = StripKernel::panel_columns;
    const Index words = words_for(b.rows);
    OwnedTensor strips = strips_for(*kernel_, b.columns, words, right_sides_);
    auto* const panels = strips.view.row<std::uint32_t>(0);
    for_squares(b, strips.view.rows * strip_width_, [=](Index word, Index left, const auto& read) {
      std::uint32_t* to = panels + (left / width * words + word) * width + left % width;
      for (Index i = 0; i < side; ++i) store_bits(to + i * width, read(i));
    });
    return strips;
  }

  OwnedTensor words_of_columns(Tensor a) const {
    OwnedTensor lines =
        left_sides_.borrow(DType::int32, round_up(kernel_->padded_rows(a.columns), side), words_for(a.rows));
    for_squares(a, lines.view.rows, [to = lines.view](Index word, Index left, const auto& read) {
      transpose_words(read, to.row<std::uint32_t>(left) + word, to.stride);
    });
    return lines;
  }

  void multiply(const Product& p, const Lines& a, Tensor strips) const {
    const OwnedTensor words =
        a.are_columns ? words_of_columns(a.matrix) : words_of_rows(a.matrix, kernel_->padded_rows(a.count()));
    with_element_type<Bfloat16>(p.c.type, [&]<class Out>(Out) {
      multiply_by_strips(threads_, *kernel_, words.view, strips, p.c, [&](const Tile& tile, Tensor sums) {
        finish_tile<Out, QuickMath>(
            p, tile, [=](Index row, Lanes at) { return load_vector(sums.row<float>(row) + at.first); });
      });
    });
  }

  int threads_;
  std::unique_ptr<const StripKernel> kernel_;
  Index strip_width_;
  SpareMatrices left_sides_{allocate}, right_sides_{allocate};
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/activation.hpp
// Activations along rows, forward and backward.

namespace legere::cpu {

/// y = activation(x), on the calling thread. `y` may be `x`.
template <class T>
void activate_rows(Activation kind, Tensor x, Tensor y) {
  with_activation(kind, [&](auto constant) {
    for (Index row = 0; row < x.rows; ++row) {
      const T* in = x.row<T>(row);
      T* out = y.row<T>(row);
      for_lanes<T>(x.columns, [=](Lanes at) { at.put(out, activate<constant(), Math<T>>(at.of(in)).value); });
    }
  });
}

/// gradient *= activation'(x), on the calling thread.
template <class T, class Functions>
void activate_rows_backward(Activation kind, Tensor x, Tensor gradient) {
  with_activation(kind, [&](auto constant) {
    for (Index row = 0; row < x.rows; ++row) {
      const T* in = x.row<T>(row);
      T* d = gradient.row<T>(row);
      for_lanes<T>(x.columns,
                   [=](Lanes at) { at.put(d, at.of(d) * activate<constant(), Functions>(at.of(in)).slope); });
    }
  });
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/blas_multiplier.hpp
// Products on OpenBLAS, through xtensor-blas.
//
// The result is cut into one tile for each thread, and each tile is one single-threaded call. Threads then
// meet only at the end, and each applies the activation to what it has just written.

#include <algorithm>
#include <string>

namespace legere::cpu {

template <class Real>
class BlasMultiplier final : public Multiplier {
 public:
  explicit BlasMultiplier(int threads) : threads_(threads) {}

  std::string description() const override {
    return concat("OpenBLAS, ", openblas_get_corename(), " kernels");
  }

  Operand pack(const OwnedTensor& weight) const override { return {weight.view, weight.storage}; }

  void multiply(const Product& p) const override {
    p.check_shapes();
    if (p.c.size() == 0) return;
    const auto [height, width] = tile_shape(p.c.rows, p.c.columns);
    const Index across = divide_up(p.c.columns, width);
    for_chunks(threads_, divide_up(p.c.rows, height) * across, 1,
               [&, height = height, width = width](Index task, Index) {
                 const Index top = task / across * height;
                 const Index left = task % across * width;
                 const Index rows = std::min(height, p.c.rows - top);
                 const Index columns = std::min(width, p.c.columns - left);
                 Product tile = p;
                 tile.a = p.transpose_a ? p.a.column_range(top, rows) : p.a.row_range(top, rows);
                 tile.b = p.transpose_b ? p.b.row_range(left, columns) : p.b.column_range(left, columns);
                 tile.c = p.c.row_range(top, rows).column_range(left, columns);
                 if (p.before_activation)
                   tile.before_activation =
                       p.before_activation.row_range(top, rows).column_range(left, columns);
                 if (p.bias) tile.bias = p.bias.column_range(left, columns);
                 multiply_tile(tile);
               });
  }

 private:
  /// A tile packs its rows of a and its columns of b, so the grid with the least height + width wins.
  std::pair<Index, Index> tile_shape(Index rows, Index columns) const {
    std::pair best{rows, columns};
    for (int down = 1; down <= threads_; ++down) {
      if (threads_ % down != 0) continue;
      const Index height = round_up(divide_up(rows, down), 4);
      const Index width = round_up(divide_up(columns, threads_ / down), 16);
      if (height + width < best.first + best.second) best = {height, width};
    }
    return best;
  }

  static void multiply_tile(const Product& p) {
    const Tensor c = p.before_activation ? p.before_activation : p.c;
    // BLAS clears c before it adds to it; starting from the bias instead costs no further pass.
    if (p.bias) {
      for (Index row = 0; row < c.rows; ++row) copy(p.bias, c.row_range(row, 1));
    }
    const auto operation = [](bool transpose) { return transpose ? cxxblas::Trans : cxxblas::NoTrans; };
    cxxblas::gemm<int>(cxxblas::RowMajor, operation(p.transpose_a), operation(p.transpose_b),
                       static_cast<int>(c.rows), static_cast<int>(c.columns), static_cast<int>(p.depth()),
                       Real{1}, p.a.row<const Real>(0), static_cast<int>(p.a.stride), p.b.row<const Real>(0),
                       static_cast<int>(p.b.stride), p.add || p.bias ? Real{1} : Real{0}, c.row<Real>(0),
                       static_cast<int>(c.stride));
    if (p.activation != Activation::none) activate_rows<Real>(p.activation, c, p.c);
  }

  int threads_;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/control_groups.hpp
// The Linux control groups that limit this process, as a container or a batch scheduler sets them.

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

namespace legere::cpu {

/// The folders of the process's group and of each above it, in version 1 or 2. Some may not exist, since a
/// container may have its own group mounted as the root.
inline std::vector<std::filesystem::path> control_groups(std::string_view controller,
                                                         const std::filesystem::path& root) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  for (std::string group; std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
                          std::getline(groups, group);) {
    const bool unified = controllers.empty();
    if (!unified && !concat(",", controllers, ",").contains(concat(",", controller, ","))) continue;
    for (auto path = std::filesystem::path(group).relative_path();; path = path.parent_path()) {
      folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller) / path);
      if (path.empty()) break;
    }
  }
  return folders;
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/free_memory.hpp
// How much more memory this process may take: the least that the system, its container and its limits allow.

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace legere::cpu {

/// The number after the word `key` in a file of the kernel's; without a key, the file's first.
inline std::optional<Index> kernel_figure(const std::filesystem::path& file, const std::string& key = "") {
  std::ifstream in(file);
  for (std::string word; word != key && in >> word;) continue;
  Index figure = 0;
  return in >> figure ? std::optional(figure) : std::nullopt;
}

/// Cached files do not count as used, since the kernel evicts them before it refuses memory.
inline std::optional<Index> room_in_cgroup(const std::filesystem::path& group) {
  const auto room = [&](const char* limit_file, const char* used_key) -> std::optional<Index> {
    const std::optional<Index> limit = kernel_figure(group / limit_file);
    if (!limit) return std::nullopt;
    return *limit - kernel_figure(group / "memory.stat", used_key).value_or(0);
  };
  const std::optional<Index> version_2 = room("memory.max", "anon");
  return version_2 ? version_2 : room("memory.limit_in_bytes", "total_rss");
}

inline Index free_memory(const std::filesystem::path& root = "/") {
  Index least = std::numeric_limits<Index>::max();
  if (const auto kibibytes = kernel_figure(root / "proc/meminfo", "MemAvailable:")) least = *kibibytes << 10;
  for (const std::filesystem::path& group : control_groups("memory", root))
    least = std::min(least, room_in_cgroup(group).value_or(least));
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    const Index mapped = kernel_figure(root / "proc/self/status", "VmSize:").value_or(0) << 10;
    least = std::min(least, static_cast<Index>(limit.rlim_cur) - mapped);
  }
  return std::max<Index>(least, 0);
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/panel_multiplier.hpp
// fp32 products on weights that are packed once. BLAS packs both operands in every call; here the weights
// wait in panels of [inputs, one block's width], and the activations are read where they lie.
// Every output is summed in the same order, so a row's result does not depend on the other rows.
// Training's weights change at each step, and stay with BLAS.

#include <algorithm>
#include <string>

namespace legere::cpu {

class PanelMultiplier final : public Multiplier {
 public:
  explicit PanelMultiplier(int threads) : threads_(threads), blas_(threads) {}

  /// Whether this build's vectors are the processor's widest. If not, BLAS wins, as it chooses at run time.
  static bool suits_processor() {
#ifdef __x86_64__
    return lanes<float> == (__builtin_cpu_supports("avx512f") ? 16 : 8) && __builtin_cpu_supports("fma");
#else
    return false;
#endif
  }

  std::string description() const override {
    return blas_.description() + ", in training; our own on packed weights in prediction";
  }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const Buffer storage = allocate(round_up(w.rows, width) * w.columns * size_of(DType::fp32));
    const Tensor matrix{storage.get(), DType::fp32, w.rows, w.columns, w.columns};
    // Two threads that touch one fresh huge page would each wait for it to be cleared.
    const Index chunk = round_up(divide_up(w.rows, threads_), width);
    for_chunks(threads_, w.rows, chunk, [&](Index first, Index count) {
      for (Index output = first; output < first + count; output += width) {
        const Index outputs = std::min(width, w.rows - output);
        if (outputs < width) zero(panel(matrix, output));
        with_element_type<Bfloat16>(w.type, [&]<class Entry>(Entry) {
          transpose<Entry>(w.row_range(output, outputs), panel(matrix, output));
        });
      }
    });
    return {matrix, storage, storage};
  }

  bool nests() const override { return true; }

  void multiply(const Product& p) const override {
    if (p.b_packing == nullptr) return blas_.multiply(p);
    p.check_shapes();
    if (p.c.size() == 0) return;
    for_tiles<float>(threads_, p.c, {strip_width, block_rows, 128 * block_rows},
                     [&](const Tile& tile, Tensor sums) { multiply_tile(p, tile, sums); });
  }

 private:
  using Sums = RealSums<float>;
  static constexpr Index width = Sums::vectors * Sums::width;
  static constexpr Index strip_width = 64;
  static constexpr Index most_depth = 768;  ///< 192 KiB of a strip, and 18 KiB of a block's rows.

  static Tensor panel(Tensor packed, Index first_output) {
    return packed.row_range(first_output, width).reshaped(packed.columns, width);
  }

  static void multiply_tile(const Product& p, const Tile& tile, Tensor sums) {
    const Index step = divide_up(p.depth(), divide_up(p.depth(), most_depth));
    const Index next = tile.left + strip_width < p.c.columns ? tile.left + strip_width : 0;
    Lookahead upcoming(p.b.row_range(next, std::min(strip_width, p.c.columns - next)),
                       divide_up(tile.rows, block_rows) * divide_up(p.depth(), step));
    for (Index k = 0; k < p.depth(); k += step) {
      const Index depth = std::min(step, p.depth() - k);
      for_row_blocks(tile.rows, [&](auto rows, Index row) {
        upcoming.advance();
        const Strided<float> a{p.a.row<float>(tile.top + row) + k, p.a.stride, 1};
        if (k + depth == p.depth())
          prefetch(p.c.row_range(tile.top + row, rows()).column_range(tile.left, tile.columns));
        for (Index column = 0; column < tile.columns; column += width) {
          multiply_block<rows(), Sums::vectors>(Sums{}, a,
                                                panel(p.b, tile.left + column).template row<float>(k), width,
                                                sums.row<float>(row) + column, sums.stride, depth, k > 0);
        }
        if (k + depth == p.depth())
          finish(p, {tile.top + row, rows(), tile.strip, tile.left, tile.columns},
                 sums.row_range(row, rows()));
      });
    }
  }

  [[gnu::noinline]] static void finish(const Product& p, const Tile& part, Tensor sums) {
    finish_tile<float, Math<float>>(
        p, part, [=](Index row, Lanes at) { return load_vector(sums.row<float>(row) + at.first); });
  }

  int threads_;
  BlasMultiplier<float> blas_;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/quantizer.hpp
// Rows of fp32 as rows of 8-bit integers with one scale each: a token's activations, or a channel's weights.
//
// A few input channels of a trained encoder are tens of times larger than the rest, and would take the whole
// range. Both operands are therefore changed first, in a way that leaves their product as it was:
//
//     x' = H (x ∘ d)        w' = H (w / d) / n        x' · w' = x · w
//
// H is the Hadamard transform on blocks of n channels, which spreads an outlier over its block (Ashkboos et
// al. 2024, QuaRot). d shrinks the channels that the weights make little use of, and has random signs,
// without which H would gather a row's mean into one place.
//
// The scale leaves room for arithmetic in 16 bits. A row is cut into runs of 64 integers, each of two halves:
//   - every integer is within ±127;
//   - every half has a length (2-norm) of at most 181, so by Cauchy and Schwarz the dot product of two
//     halves is within ±32,761;
//   - the weights i and i + 16 of a half sum to within ±128, so their dot product with two unsigned bytes is
//     within ±32,640.
// Word i of a run's 16 holds the integers i, i + 16, i + 32 and i + 48, from its lowest byte up.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

namespace legere::cpu {

inline constexpr Index run_length = 64;
inline constexpr Index words_per_run = run_length / 4;
/// Four activations of zero. Activations are stored unsigned, with 128 added; weights are signed.
inline constexpr std::uint32_t zero_activations = 0x80808080U;

constexpr Index words_for(Index columns) { return divide_up(columns, run_length) * words_per_run; }

/// The n of the Hadamard transform.
constexpr Index rotation_size(Index columns) {
  const Index padded = round_up(columns, run_length);
  return std::min<Index>(padded & -padded, 256);
}

/// The factors by which each input channel is multiplied before the rotation.
struct ChannelFactors {
  AlignedVector<float> of_activations{};  ///< d
  AlignedVector<float> of_weights{};      ///< 1 / (d n)

  /// `squares` are the sums of each input channel's squared weights.
  static ChannelFactors balancing(const std::vector<float>& squares) {
    const float largest = std::max(*std::ranges::max_element(squares), std::numeric_limits<float>::min());
    ChannelFactors factors = signs(std::ssize(squares));
    for (std::size_t i = 0; i < squares.size(); ++i) {
      // The column's length to the power 3/4. The best power is 1/2 if the activations are all of one size,
      // and 1 if they are large just where the weights are small.
      const float size = std::pow(std::max(squares[i] / largest, 1e-12F), 0.375F);
      factors.of_activations[i] *= size;
      factors.of_weights[i] /= size;
    }
    return factors;
  }

  static ChannelFactors signs(Index channels) {
    const auto n = static_cast<float>(rotation_size(channels));
    ChannelFactors factors;
    for (Index i = 0; i < channels; ++i) {
      const float d = (RandomKey{}[i].bits & 1U) != 0 ? 1 : -1;
      factors.of_activations.push_back(d);
      factors.of_weights.push_back(d / n);
    }
    return factors;
  }
};

/// Each thread needs its own.
class Quantizer {
 public:
  explicit Quantizer(const ChannelFactors& factors)
      : factors_(&factors),
        columns_(std::ssize(factors.of_weights)),
        rotated_(std::clamp<Index>(2048 / columns_, 1, 8), round_up(columns_, run_length)) {}

  /// These two give each row `words_for(columns)` words and a scale, which is NaN if the row is not finite.
  void activations(Tensor rows, Tensor words, float* scales) { quantize<false>(rows, words, scales); }
  void weights(Tensor rows, Tensor words, float* scales) { quantize<true>(rows, words, scales); }

 private:
  using V = Vector<float>;
  static constexpr Index width = lanes<float>;
  static constexpr Index quarter = words_per_run;

  /// A scale ends a long chain of steps, so short rows go through each stage a few at a time.
  template <bool Weights>
  void quantize(Tensor rows, Tensor words, float* scales) {
    const float* factors = (Weights ? factors_->of_weights : factors_->of_activations).data();
    const Index at_once = rotated_.view().rows;
    for (Index first = 0; first < rows.rows; first += at_once) {
      const Index count = std::min(at_once, rows.rows - first);
      for (Index i = 0; i < count; ++i) rotate(rows.row<float>(first + i), factors, rotated_[i]);
      for (Index i = 0; i < count; ++i) scales[first + i] = scale<Weights>(rotated_[i]);
      for (Index i = 0; i < count; ++i)
        round(rotated_[i], scales[first + i], Weights ? zero_activations : 0,
              words.row<std::uint32_t>(first + i));
    }
  }

  /// The transform across `Count` vectors, which lie `step` apart in `out`. All stay in registers.
  template <int Count, class Read>
  static void butterflies(const Read& read, float* out, Index step) {
    std::array<V, Count> values;
    unrolled<Count>([&](auto i) { values[i] = read(i); });
    unrolled<std::countr_zero(unsigned{Count})>([&](auto stage) {
      unrolled<Count>([&](auto i) {
        if constexpr (constexpr int partner = i ^ (1 << stage); partner > i) {
          const V sum = values[i] + values[partner];
          values[partner] = values[i] - values[partner];
          values[i] = sum;
        }
      });
    });
    unrolled<Count>([&](auto i) { store_vector(out + i * step, values[i]); });
  }

  static void rotate_run(const float* in, const float* factors, float* out) {
    const auto within_vector = [=](Index i) {
      V v = load_vector(in + i * width) * load_vector(factors + i * width);
      for_lane_pairs<float>([&]<class Pairs>(Pairs) {
        v = xsimd::fma(v, shuffled<Pairs::upper_from_second>(V(1), V(-1)), shuffled<Pairs::partner>(v, v));
      });
      return v;
    };
    butterflies<run_length / width>(within_vector, out, width);
  }

  /// The last stages of the transform, across each `Runs` runs.
  template <int Runs>
  void join_runs(float* row) const {
    float* const end = row + rotated_.stride();
    for (float* block = row; block < end; block += Runs * run_length) {
      for (float* at = block; at < block + run_length; at += width)
        butterflies<Runs>([=](Index i) { return load_vector(at + i * run_length); }, at, run_length);
    }
  }

  [[gnu::flatten]] void rotate(const float* row, const float* factors, float* out) const {
    const Index whole = columns_ - columns_ % run_length;
    for (Index first = 0; first < whole; first += run_length)
      rotate_run(row + first, factors + first, out + first);
    if (whole < columns_) {
      std::array<float, 2 * run_length> padded{};
      std::copy(row + whole, row + columns_, padded.begin());
      std::copy(factors + whole, factors + columns_, padded.begin() + run_length);
      rotate_run(padded.data(), padded.data() + run_length, out + whole);
    }
    if (rotation_size(columns_) == 2 * run_length) join_runs<2>(out);
    if (rotation_size(columns_) == 4 * run_length) join_runs<4>(out);
  }

  /// The least scale that keeps the bounds. Rounding adds up to sqrt(32) / 2 to a length, and 1 to a pair.
  template <bool BoundsPairs>
  [[gnu::flatten]] float scale(const float* row) const {
    V largest(0);  // All three are of squares.
    V longest(0);
    V total(0);
    const float* const end = row + rotated_.stride();
    const auto squares_of = [&](const float* half) {
      V squares(0);
      V own_largest(0);
      unrolled<quarter / width>([&](auto i) {
        const V first = load_vector(half + i * width);
        const V second = load_vector(half + quarter + i * width);
        const V first_square = first * first;
        const V second_square = second * second;
        V most = xsimd::max(first_square, second_square);
        if constexpr (BoundsPairs) most = xsimd::max(most, (first + second) * (first + second));
        squares = i == 0 ? first_square + second_square : squares + (first_square + second_square);
        own_largest = i == 0 ? most : xsimd::max(own_largest, most);
      });
      largest = xsimd::max(largest, own_largest);
      return squares;
    };
    for (const float* run = row; run < end; run += run_length) {
      // The two halves go into the even and the odd lanes of one vector, and are summed together.
      using Neighbours = LanePairs<1, width>;
      const V lower = squares_of(run);
      const V upper = squares_of(run + 2 * quarter);
      V squares = shuffled<Neighbours::lower_of_both>(lower, upper) +
                  shuffled<Neighbours::upper_of_both>(lower, upper);
      for_lane_pairs<float, 2>(
          [&]<class Pairs>(Pairs) { squares += shuffled<Pairs::partner>(squares, squares); });
      longest = xsimd::max(longest, squares);
      total += squares;
    }
    const V scale =
        xsimd::sqrt(across_lanes(xsimd::max(largest * V(1.0F / (127 * 127)), longest * V(1.0F / (178 * 178))),
                                 [](const V& a, const V& b) { return xsimd::max(a, b); }));
    constexpr float least = 1e-18F;  // What is too small to be squared must round to 0.
    return std::isfinite(total.get(0) + total.get(1)) ? std::max(scale.get(0), least)
                                                      : std::numeric_limits<float>::quiet_NaN();
  }

  [[gnu::flatten]] void round(const float* row, float scale, std::uint32_t flipped_bits,
                              std::uint32_t* words) const {
    const V inverse(1 / scale);
    const V rounder(0x1p23F + 128);  // Adding it leaves the integer, plus 128, in the lowest byte.
    const float* const end = row + rotated_.stride();
    for (const float* run = row; run < end; run += run_length, words += words_per_run) {
#pragma GCC unroll 4
      for (Index i = 0; i < quarter; i += width) {
        const auto byte = [&](Index j) {
          return std::bit_cast<Words>(xsimd::fma(load_vector(run + j * quarter + i), inverse, rounder));
        };
        store_bits(words + i,
                   ((byte(0) & 0xFFU) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24) ^ flipped_bits);
      }
    }
  }

  const ChannelFactors* factors_;
  Index columns_;
  Scratch<float> rotated_;
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/int8_multiplier.hpp
// Products in int8: weights with a scale for each output channel, fixed when they are packed, and activations
// with a scale for each token. The integer sums are exact, so a row's result does not depend on the other
// rows, on the threads or on the kernel.
//
// Training's weights change at each step, so its products round both sides as they go. The forward product is
// prediction's. The gradient of the weights sums over tokens, and so has its scales for each channel.

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace legere::cpu {

class Int8Multiplier final : public Multiplier {
 public:
  Int8Multiplier(int threads, std::unique_ptr<const StripKernel> kernel)
      : threads_(threads), kernel_(std::move(kernel)), tiling_(kernel_->tiling()), in_fp32_(threads) {}

  std::string description() const override { return "int8: " + kernel_->description(); }

  Operand pack(const OwnedTensor& weight) const override {
    const Tensor& w = weight.view;
    const auto packing = std::make_shared<const Packing>(
        packed({w}, ChannelFactors::balancing(column_squares(w)), SpareMatrices(allocate)));
    return {.matrix = {packing->strips.view.data, DType::int32, w.rows, w.columns, w.columns},
            .packing = packing,
            .quantized = true};
  }

  Operand pack_unquantized(const OwnedTensor& weight) const override { return in_fp32_.pack(weight); }

  bool nests() const override { return true; }

  void multiply(const Product& p) const override {
    if (!p.quantized) return in_fp32_.multiply(p);
    p.check_shapes();
    if (p.c.size() == 0) return;
    if (p.b_packing != nullptr) return multiply(p, *static_cast<const Packing*>(p.b_packing));
    if (p.transpose_b)
      return multiply(p, packed(p.right(), ChannelFactors::balancing(column_squares(p.b)), right_sides_));
    // Gradients gain nothing from balancing. A long sum goes in parts, which fit the cache and have finer
    // scales.
    for_parts(p, 2048, [&](const Product& part) {
      multiply(part, packed(part.right(), ChannelFactors::signs(part.depth()), right_sides_));
    });
  }

 private:
  /// The b of a product. Its vectors are padded to whole strips.
  struct Packing {
    ChannelFactors factors;
    OwnedTensor strips;
    AlignedVector<float> scales{};
    AlignedVector<std::int32_t> excess{};  ///< The kernel's sums where every activation is zero.
  };

  Packing packed(const Lines& b, ChannelFactors factors, const SpareMatrices& room) const {
    const Index words = words_for(b.length());
    const Index width = tiling_.strip_width;
    Packing packing{std::move(factors), strips_for(*kernel_, b.count(), words, room)};
    const Tensor strips = packing.strips.view;
    packing.scales.resize(strips.rows * width);
    packing.excess.resize(strips.rows * width);
    Scratch<std::uint32_t> zeros(kernel_->padded_rows(1), words);
    std::fill_n(zeros[0], zeros.view().size(), zero_activations);
    run_workers(threads_, strips.rows, [&] {
      return [&, quantizer = Quantizer(packing.factors), reader = LineReader(b),
              integers = Scratch<std::uint32_t>(width, words),
              sums = Scratch<std::int32_t>(zeros.view().rows, width)](Index strip) mutable {
        const Index count = std::min(width, b.count() - strip * width);
        if (count < width) zero(integers.view());
        reader.read(strip * width, count, [&](Index line, Tensor values) {
          quantizer.weights(values, integers.view().row_range(line % width, values.rows),
                            &packing.scales[line]);
        });
        kernel_->pack_strip(integers.view(), strips.row_range(strip, 1));
        kernel_->multiply(zeros.view().row_range(0, 1), strips.row_range(strip, 1), sums.view(), {});
        std::copy_n(sums[0], width, &packing.excess[strip * width]);
      };
    });
    return packing;
  }

  void multiply(const Product& p, const Packing& b) const {
    const Lines a = p.left();
    const Index padding = kernel_->padded_rows(a.count()) - a.count();
    const OwnedTensor integers = left_sides_.borrow(DType::int32, a.count() + padding, words_for(a.length()));
    zero(integers.view.row_range(a.count(), padding));
    std::vector<float> scales(a.count());
    run_workers(threads_, divide_up(a.count(), rows_per_task), [&] {
      return [&, quantizer = Quantizer(b.factors), reader = LineReader(a)](Index task) mutable {
        const Index first = task * rows_per_task;
        reader.read(first, std::min(rows_per_task, a.count() - first), [&](Index line, Tensor values) {
          quantizer.activations(values, integers.view.row_range(line, values.rows), &scales[line]);
        });
      };
    });

    multiply_by_strips(
        threads_, *kernel_, integers.view, b.strips.view, p.c, [&](const Tile& tile, Tensor sums) {
          finish_tile<float, QuickMath>(
              p, tile,
              [sums = sums.row<std::int32_t>(0), stride = sums.stride, of_rows = &scales[tile.top],
               of_columns = &b.scales[tile.left], excess = &b.excess[tile.left]](Index row, Lanes at) {
                return to_floats(load_bits<SignedWords>(sums + row * stride + at.first) -
                                 load_bits<SignedWords>(excess + at.first)) *
                       (load_vector(of_columns + at.first) * Vector<float>(of_rows[row]));
              });
        });
  }

  std::vector<float> column_squares(Tensor w) const {
    std::vector<float> squares(w.columns);
    const Index chunk = std::max<Index>(round_up(divide_up(w.columns, threads_), 16), 128);
    with_element_type<Bfloat16>(w.type, [&]<class Entry>(Entry) {
      for_chunks(threads_, w.columns, chunk, [&](Index left, Index count) {
        float* sums = &squares[left];
        for (Index row = 0; row < w.rows; ++row) {
          const Entry* values = w.row<Entry>(row) + left;
          for_lanes<float>(
              count, [=](Lanes at) { at.put(sums, xsimd::fma(at.of(values), at.of(values), at.of(sums))); });
        }
      });
    });
    return squares;
  }

  int threads_;
  std::unique_ptr<const StripKernel> kernel_;
  Tiling tiling_;
  PanelMultiplier in_fp32_;
  SpareMatrices left_sides_{allocate}, right_sides_{allocate};
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/avx512_sums.hpp
// The arithmetic of small products on AVX-512's dot products, which are two to four times as fast as AVX2's.
// Every x86 build has them, whatever its flags, and asks the processor before it uses them. Their members are
// those of RealSums.
//
// `run` inlines a block into a function that may use the instructions. Vectors pass by reference,
// since a build that inlines nothing would otherwise call between two conventions.

#ifdef __x86_64__

#include <immintrin.h>

#include <cstdint>

namespace legere::cpu {

// NOLINTBEGIN(portability-simd-intrinsics): xsimd has no widening products.
/// Lane is what the instruction sums in. If a sum changed its type within a loop, GCC would spill it.
template <class Lane>
struct Avx512Sums {
  static constexpr Index width = 16;
  static constexpr int vectors = 4;
  using Element = std::int32_t;
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef Lane Bits __attribute__((vector_size(64)));

  struct alignas(64) Sum {
    Bits bits;
  };

  [[gnu::target("avx512f")]] static void load(Sum& into, const void* many) {
    into.bits = reinterpret_cast<Bits>(_mm512_loadu_si512(many));
  }
  [[gnu::target("avx512f")]] static void start(Sum& sum, const void* c, bool add) {
    sum.bits = add ? reinterpret_cast<Bits>(_mm512_loadu_si512(c)) : Bits{};
  }
  [[gnu::target("avx512f")]] static void finish(const Sum& sum, void* c, bool /*add*/) {
    _mm512_storeu_si512(c, reinterpret_cast<__m512i>(sum.bits));
  }
};

/// Two bf16 to a word.
struct Bf16Sums : Avx512Sums<float> {
  static constexpr const char* name = "AVX512-BF16";
  using Result = float;

  static bool suits_processor() { return __builtin_cpu_supports("avx512bf16"); }

  template <class Body>
  [[gnu::target("avx512bw,avx512bf16"), gnu::flatten]] static void run(Body body) {
    body();
  }

  [[gnu::target("avx512bw,avx512bf16")]] static void step(Sum& sum, Element a, const Sum& b) {
    sum.bits = _mm512_dpbf16_ps(sum.bits, reinterpret_cast<__m512bh>(_mm512_set1_epi32(a)),
                                reinterpret_cast<__m512bh>(b.bits));
  }
};

struct VnniSums : Avx512Sums<std::int32_t> {
  static constexpr const char* name = "AVX512-VNNI";

  static bool suits_processor() { return __builtin_cpu_supports("avx512vnni"); }

  template <class Body>
  [[gnu::target("avx512bw,avx512vnni"), gnu::flatten]] static void run(Body body) {
    body();
  }
};

/// Four bytes to a word: unsigned on the left, signed on the right.
struct ByteSums : VnniSums {
  using Result = std::int32_t;

  [[gnu::target("avx512bw,avx512vnni")]] static void step(Sum& sum, Element a, const Sum& b) {
    sum.bits = reinterpret_cast<Bits>(_mm512_dpbusd_epi32(
        reinterpret_cast<__m512i>(sum.bits), _mm512_set1_epi32(a), reinterpret_cast<__m512i>(b.bits)));
  }
};

/// Two 16-bit integers to a word.
struct ShortSums : VnniSums {
  using Result = float;

  float unit;  ///< What 1 in a sum stands for.

  [[gnu::target("avx512bw,avx512vnni")]] static void start(Sum& sum, const float* /*c*/, bool /*add*/) {
    sum.bits = Bits{};
  }
  [[gnu::target("avx512bw,avx512vnni")]] static void step(Sum& sum, Element a, const Sum& b) {
    sum.bits = reinterpret_cast<Bits>(_mm512_dpwssd_epi32(
        reinterpret_cast<__m512i>(sum.bits), _mm512_set1_epi32(a), reinterpret_cast<__m512i>(b.bits)));
  }
  [[gnu::target("avx512bw,avx512vnni")]] void finish(const Sum& sum, float* c, bool add) const {
    const __m512 whole = __builtin_convertvector(sum.bits, __m512);
    _mm512_storeu_ps(
        c, _mm512_fmadd_ps(whole, _mm512_set1_ps(unit), add ? _mm512_loadu_ps(c) : _mm512_setzero_ps()));
  }
};
// NOLINTEND(portability-simd-intrinsics)

}  // namespace legere::cpu

#endif

// ==== legere/backend/cpu/integer_kernel.hpp
// Exact products of the integers that a Quantizer makes, on processors without VNNI.
//
// AVX2 multiplies bytes only into sums of two, in 16 bits. The usual kernel widens each such sum at once,
// which takes a second multiplication, and saturates where the pair is too large. The quantizer's bounds rule
// out saturation, and let a whole run be added up in 16 bits before it is widened. Those sums wrap around on
// the way, which does no harm, because they end within range.

#include <array>
#include <bit>
#include <cstdint>
#include <string>

namespace legere::cpu {

using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Words))));
using SignedShorts = std::int16_t __attribute__((vector_size(sizeof(Words))));

/// `step` adds the products of unsigned and signed bytes to partial sums, and `widen` gives each word's
/// total.
struct PortableSteps {
  static constexpr const char* name = "16-bit vectors";
  using Partial = Shorts;

  static Partial step(Partial sums, Words activations, Words weights) {
    const auto a = std::bit_cast<Shorts>(activations);
    const auto w = std::bit_cast<Shorts>(weights);
    const auto upper = [](Shorts pairs) {
      return std::bit_cast<Shorts>(std::bit_cast<SignedShorts>(pairs) >> 8);
    };
    return sums + (a & 0xFF) * upper(w << 8) + (a >> 8) * upper(w);
  }
  static SignedWords widen(Partial sums) {
    const auto both = std::bit_cast<Words>(sums);
    return (std::bit_cast<SignedWords>(both << 16) >> 16) + (std::bit_cast<SignedWords>(both) >> 16);
  }
};

#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
// NOLINTBEGIN(portability-simd-intrinsics): xsimd has no widening products.
struct NativeSteps {
  using Partial = Shorts;
#ifdef __AVX512BW__
  static constexpr const char* name = "AVX-512";
  using Register = __m512i;
  static Register pairs(Register a, Register w) { return _mm512_maddubs_epi16(a, w); }
  static Register totals(Register sums) { return _mm512_madd_epi16(sums, _mm512_set1_epi16(1)); }
#else
  static constexpr const char* name = "AVX2";
  using Register = __m256i;
  static Register pairs(Register a, Register w) { return _mm256_maddubs_epi16(a, w); }
  static Register totals(Register sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }
#endif

  static Partial step(Partial sums, Words activations, Words weights) {
    sums +=
        std::bit_cast<Shorts>(pairs(std::bit_cast<Register>(activations), std::bit_cast<Register>(weights)));
    asm("" : "+v"(sums));  // Or the compiler regroups the sums, and runs out of registers.
    return sums;
  }
  static SignedWords widen(Partial sums) {
    return std::bit_cast<SignedWords>(totals(std::bit_cast<Register>(sums)));
  }
};
// NOLINTEND(portability-simd-intrinsics)
#elif defined(__ARM_FEATURE_DOTPROD)
struct NativeSteps {
  static constexpr const char* name = "Arm's dot products";
  using Partial = SignedWords;

  static Partial step(Partial sums, Words activations, Words weights) {
    return std::bit_cast<Partial>(vdotq_s32(std::bit_cast<int32x4_t>(sums),
                                            std::bit_cast<int8x16_t>(activations ^ zero_activations),
                                            std::bit_cast<int8x16_t>(weights)));
  }
  static SignedWords widen(Partial sums) { return sums; }
};
#else
using NativeSteps = PortableSteps;
#endif

/// A strip is a row of panels. For each run a panel holds the values from which its partial sums start, which
/// take the activations' 128 off again, and then each of the run's words for every column.
template <class Steps>
class VectorIntegerKernel final : public StripKernel {
 public:
  std::string description() const override { return concat("our own, on ", Steps::name); }
  Tiling tiling() const override { return {strip_width, block_rows, 64 * block_rows}; }
  Index strip_words(Index words) const override { return strip_width * with_starts(words); }

  [[gnu::flatten]] void pack_strip(Tensor weights, Tensor strip) const override {
    auto* to = strip.row<std::uint32_t>(0);
    for (Index left = 0; left < strip_width; left += width) {
      for (Index first = 0; first < weights.columns; first += words_per_run, to += run_size) {
        for (const Index side : {Index{0}, lanes<float>}) {
          for (Index word = 0; word < words_per_run; word += lanes<float>) {
            transpose_words(
                [=](Index i) {
                  return load_bits<Words>(weights.row<std::uint32_t>(left + side + i) + first + word);
                },
                to + (word + 1) * width + side, width);
          }
          Partial excess{};
          for (Index i = 1; i <= words_per_run; ++i)
            excess = Steps::step(excess, Words{} + zero_activations, load_bits<Words>(to + i * width + side));
          store_bits(to + side, -excess);
        }
      }
    }
  }

  [[gnu::flatten]] void multiply(const Tensor& activations, const Tensor& strip, const Tensor& sums,
                                 const Tensor& upcoming) const override {
    for_row_blocks(activations.rows, [&](auto rows, Index row) {
      for (Index left = 0; left < strip_width; left += width) {
        // A few lines at a time: the processor would stall on more misses than it can track.
        if (left < upcoming.columns)
          prefetch(upcoming.column_range(left, std::min(width, upcoming.columns - left)));
        multiply_panel<rows()>(activations.row<std::uint32_t>(row), activations.columns,
                               strip.row<std::uint32_t>(0) + left * with_starts(activations.columns),
                               sums.row<std::int32_t>(row) + left);
      }
    });
  }

 private:
  using Partial = typename Steps::Partial;
  static constexpr Index strip_width = 64;
  static constexpr Index width = panel_width<float>;
  static constexpr Index run_size = (words_per_run + 1) * width;

  static constexpr Index with_starts(Index words) { return words + words / words_per_run; }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_panel(const std::uint32_t* a, Index words,
                                                             const std::uint32_t* panel, std::int32_t* sums) {
    SignedWords totals[Rows][2];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) totals[r][0] = totals[r][1] = SignedWords{};
    for (const std::uint32_t* const end = a + words; a < end; a += words_per_run, panel += run_size) {
      Partial left[Rows];   // NOLINT(modernize-avoid-c-arrays)
      Partial right[Rows];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        left[r] = load_bits<Partial>(panel);
        right[r] = load_bits<Partial>(panel + lanes<float>);
      }
#pragma GCC unroll 16
      for (Index i = 0; i < words_per_run; ++i) {
        const auto w_left = load_bits<Words>(panel + (i + 1) * width);
        const auto w_right = load_bits<Words>(panel + (i + 1) * width + lanes<float>);
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) {
          const Words four = Words{} + a[r * words + i];
          left[r] = Steps::step(left[r], four, w_left);
          right[r] = Steps::step(right[r], four, w_right);
        }
      }
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        totals[r][0] += Steps::widen(left[r]);
        totals[r][1] += Steps::widen(right[r]);
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      store_bits(sums + r * strip_width, totals[r][0]);
      store_bits(sums + r * strip_width + lanes<float>, totals[r][1]);
    }
  }
};

}  // namespace legere::cpu

// ==== legere/backend/cpu/onednn_kernel.hpp
// Strips on oneDNN, for the instructions that we have no kernel for: AMX, and VNNI without AVX-512. Each tile
// is one single-threaded call. Tiles have only a few shapes, because a primitive takes a millisecond to make
// and 100 KB to keep.

#ifdef LEGERE_WITH_ONEDNN

#include <map>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <type_traits>
#include <utility>

namespace legere::cpu {

class OnednnKernel final : public StripKernel {
 public:
  explicit OnednnKernel(Elements elements) : in_bytes_(elements == Elements::int8) {}

  /// Only for x86.
  static bool processor_has(dnnl::cpu_isa instructions) {
    // These instruction sets are bit masks that include the sets which they extend.
    const auto wanted = static_cast<unsigned>(instructions);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
  }

  std::string description() const override {
    return concat("oneDNN ", dnnl::version()->major, ".", dnnl::version()->minor, ", ",
                  plan_for(most_rows, 16 * word_multiple).shapes.impl_info_str());
  }
  Tiling tiling() const override { return {strip_width, row_multiple, most_rows}; }
  Index rows_at_once() const override { return most_rows; }
  Index padded_rows(Index rows) const override { return round_up(rows, row_multiple); }

  void multiply(const Tensor& a, const Tensor& strip, const Tensor& sums,
                const Tensor& /*upcoming*/) const override {
    const Plan& plan = plan_for(padded_rows(a.rows), a.columns);
    guarded([&] {
      // A scratchpad of the caller's own lets several threads run one primitive at once.
      const Buffer scratchpad = allocate(static_cast<Index>(plan.scratchpad.get_size()));
      dnnl::stream stream(engine_);
      plan.primitive.execute(stream, {{DNNL_ARG_SRC, {plan.a, engine_, a.data}},
                                      {DNNL_ARG_WEIGHTS, {plan.b, engine_, strip.data}},
                                      {DNNL_ARG_DST, {plan.c, engine_, sums.data}},
                                      {DNNL_ARG_SCRATCHPAD, {plan.scratchpad, engine_, scratchpad.get()}}});
      stream.wait();
    });
  }

 private:
  using Layout = dnnl::memory::desc;
  using Type = dnnl::memory::data_type;
  using Tag = dnnl::memory::format_tag;
  static constexpr Index strip_width = 2 * panel_columns;
  static constexpr Index row_multiple = 32;
  static constexpr Index most_rows = 256;

  struct Plan {
    dnnl::matmul::primitive_desc shapes;
    Layout a, b, c, scratchpad;
    dnnl::matmul primitive;
  };

  /// On this thread alone, and with our errors.
  template <class Body>
  static std::invoke_result_t<Body> guarded(const Body& body) {
    const ThreadCount alone(1);
    try {
      return body();
    } catch (const dnnl::error& error) {
      fail("oneDNN: ", error.what());
    }
  }

  Plan make_plan(Index rows, Index words) const {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const Index depth = words * (in_bytes_ ? 4 : 2);
    const Layout a({rows, depth}, in_bytes_ ? Type::u8 : Type::bf16, Tag::ab);
    // These two tags are our panels.
    const Layout b({depth, strip_width}, in_bytes_ ? Type::s8 : Type::bf16,
                   in_bytes_ ? Tag::BA16a64b4a : Tag::BA16a64b2a);
    const Layout c({rows, strip_width}, in_bytes_ ? Type::s32 : Type::f32, Tag::ab);
    const dnnl::matmul::primitive_desc shapes(engine_, a, b, c, attributes);
    return {shapes, a, b, c, shapes.scratchpad_desc(), dnnl::matmul(shapes)};
  }

  const Plan& plan_for(Index rows, Index words) const {
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find({rows, words}); found != plans_.end()) return found->second;
    return plans_[{rows, words}] = guarded([&] { return make_plan(rows, words); });
  }

  bool in_bytes_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  mutable std::mutex mutex_;
  mutable std::map<std::pair<Index, Index>, Plan> plans_;
};

}  // namespace legere::cpu

#endif

// ==== legere/backend/cpu/word_sums.hpp
// The arithmetic of small products on words of 32 bits that hold several elements of a sum, in the vectors
// that the build's flags allow. Their members are those of RealSums.

#include <bit>
#include <cstdint>

namespace legere::cpu {

/// Two bf16 to a word, for a processor that cannot multiply them.
struct WidenedBf16Sums : RealSums<float> {
  static constexpr const char* name = "values widened to fp32";
  using Element = std::uint32_t;

  static void step(Sum& sum, Element a, const Sum& b) {
    const auto lower = [](Words pairs) { return std::bit_cast<Sum>(pairs << 16); };
    const auto upper = [](Words pairs) { return std::bit_cast<Sum>(pairs & 0xFFFF0000U); };
    const auto pairs = std::bit_cast<Words>(b);
    sum = xsimd::fma(lower(Words{} + a), lower(pairs), xsimd::fma(upper(Words{} + a), upper(pairs), sum));
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
/// Two 16-bit integers to a word.
struct Avx2ShortSums : RealSums<float> {
  using Element = std::int32_t;
  using Sum = SignedWords;

  float unit;  ///< What 1 in a sum stands for.

  static void start(Sum& sum, const float* /*c*/, bool /*add*/) { sum = Sum{}; }
  static void step(Sum& sum, Element a, const Sum& b) {
    // NOLINTNEXTLINE(portability-simd-intrinsics): xsimd has no widening products.
    sum += std::bit_cast<Sum>(_mm256_madd_epi16(_mm256_set1_epi32(a), std::bit_cast<__m256i>(b)));
    asm("" : "+v"(sum));  // Or the compiler regroups the sums, and runs out of registers.
  }
  void finish(const Sum& sum, float* c, bool add) const {
    store_vector(c, xsimd::fma(to_floats(sum), Vector<float>(unit), add ? load_vector(c) : Vector<float>(0)));
  }
};
#endif

}  // namespace legere::cpu

// ==== legere/backend/cpu/kernel_choice.hpp
// Which kernel multiplies in bf16 and in int8, given the processor and the build.

#include <memory>

namespace legere::cpu {

/// Plain AVX-512 could only emulate it, slower than fp32.
inline bool has_native_bf16() {
#ifdef __x86_64__
  return Bf16Sums::suits_processor();
#else
  return false;
#endif
}

inline std::unique_ptr<const StripKernel> own_kernel(Elements elements) {
#ifdef __x86_64__
  if (elements == Elements::bf16 && Bf16Sums::suits_processor())
    return std::make_unique<PanelKernel<Bf16Sums>>();
  if (elements == Elements::int8 && ByteSums::suits_processor())
    return std::make_unique<PanelKernel<ByteSums>>();
#endif
  if (elements == Elements::bf16) return std::make_unique<PanelKernel<WidenedBf16Sums>>();
  return std::make_unique<VectorIntegerKernel<NativeSteps>>();
}

/// On the same instructions ours is the faster, as it finishes its sums while they are in the first cache.
inline std::unique_ptr<const StripKernel> fastest_kernel(Elements elements) {
#if defined(LEGERE_WITH_ONEDNN) && defined(__x86_64__)
  const bool has_short_vnni_only =
      OnednnKernel::processor_has(dnnl::cpu_isa::avx2_vnni) && !ByteSums::suits_processor();
  if (OnednnKernel::processor_has(dnnl::cpu_isa::avx512_core_amx) ||
      (elements == Elements::int8 && has_short_vnni_only))
    return std::make_unique<OnednnKernel>(elements);
#endif
  return own_kernel(elements);
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/norm.hpp
// Dropout, residual and LayerNorm in one visit to each row, forward and backward.
//
//     s = dropout(x) + residual       n = (s - mean) / deviation       y = gain n + shift
//     d_n = gain d_y                  d_s = (d_n - mean(d_n) - n mean(d_n n)) / deviation

#include <algorithm>
#include <array>
#include <cmath>

namespace legere::cpu {

/// One thread's part of the forward pass. Each of a row's two sums ends in a long chain of steps, so a few
/// rows go through each stage together. They wait in the first cache, unrounded.
template <class T>
class NormWorker {
 public:
  explicit NormWorker(const NormArguments& arguments)
      : a_(arguments), mask_(a_.dropout, a_.x.columns), sums_(at_once, round_up(a_.x.columns, lanes<T>)) {}

  void operator()(Index task) {
    const Index end = std::min(a_.x.rows, (task + 1) * rows_per_task);
    for (Index first = task * rows_per_task; first < end; first += at_once)
      normalize(first, std::min(at_once, end - first));
  }

 private:
  using Real = RealOf<T>;
  using V = Vector<T>;
  static constexpr Index at_once = 4;

  [[gnu::flatten]] void normalize(Index first, Index count) {
    const Index columns = a_.x.columns;
    const auto mean_of = [columns](const auto& term) {
      return sum_along<T>(columns, term) / static_cast<Real>(columns);
    };
    std::array<Real, at_once> means{};
    std::array<Real, at_once> scales{};
    for (Index i = 0; i < count; ++i) {
      const T* residual = a_.residual ? a_.residual.row<T>(first + i) : nullptr;
      means[i] = mean_of(
          [=, x = a_.x.row<T>(first + i), factors = mask_.factors(first + i), s = sums_[i]](Lanes at) {
            const V branch = at.of(x) * at.of(factors);
            const V sum = residual != nullptr ? branch + at.of(residual) : branch;
            at.put(s, sum);
            return sum;
          });
    }
    for (Index i = 0; i < count; ++i) {
      const Real variance = mean_of([s = sums_[i], mean = V(means[i])](Lanes at) {
        const V centred = at.within(at.of(s) - mean);
        return centred * centred;
      });
      scales[i] = 1 / std::sqrt(variance + static_cast<Real>(a_.epsilon));
    }
    const Real* gain = a_.gain.row<Real>(0);
    const Real* shift = a_.shift.row<Real>(0);
    for (Index i = 0; i < count; ++i) {
      T* kept = a_.statistics ? a_.x.row<T>(first + i) : nullptr;
      for_lanes<T>(columns, [=, s = sums_[i], y = a_.y.row<T>(first + i), mean = V(means[i]),
                             scale = V(scales[i])](Lanes at) {
        if (kept != nullptr) at.put(kept, at.of(s));
        at.put(y, (at.of(s) - mean) * scale * at.of(gain) + at.of(shift));
      });
      if (kept == nullptr) continue;
      a_.statistics.row<Real>(first + i)[0] = means[i];
      a_.statistics.row<Real>(first + i)[1] = scales[i];
    }
  }

  NormArguments a_;
  RowMask<Real> mask_;
  Scratch<Real> sums_;
};

template <class T>
void norm(int threads, const NormArguments& a) {
  require_shape("norm", a.y, a.x.rows, a.x.columns);
  require_shape("norm", a.gain, 1, a.x.columns);
  run_workers(threads, divide_up(a.x.rows, rows_per_task), [&] { return NormWorker<T>(a); });
}

template <class T>
void norm_backward(int threads, const NormArguments& a, const NormGradients& d) {
  using Real = RealOf<T>;
  using V = Vector<T>;
  const Index columns = a.x.columns;
  require_shape("norm, backward", d.y, a.x.rows, columns);
  const Real* gain = a.gain.row<Real>(0);

  // Each chunk of rows sums the gradients of gain and shift into a row of its own.
  Scratch<Real> partial(divide_up(a.x.rows, rows_per_task), 2 * columns);
  zero(partial.view());

  for_masked_rows<Real>(threads, a.x, a.dropout, [&](Index row, const Real* factors) {
    const T* s = a.x.row<T>(row);
    T* d_y = d.y.row<T>(row);
    T* d_x = d.x ? d.x.row<T>(row) : nullptr;
    Real* d_gain = partial[row / rows_per_task];
    Real* d_shift = d_gain + columns;
    const V mean(a.statistics.row<Real>(row)[0]);
    const V scale(a.statistics.row<Real>(row)[1]);

    V plain(0);
    V weighted(0);
    for_lanes<T>(columns, [&](Lanes at) {
      const V n = (at.of(s) - mean) * scale;
      const V incoming = at.of(d_y);
      at.put(d_gain, at.of(d_gain) + incoming * n);
      at.put(d_shift, at.of(d_shift) + incoming);
      plain += incoming * at.of(gain);
      weighted += incoming * at.of(gain) * n;
    });
    const V plain_mean(sum_of_lanes(plain) / static_cast<Real>(columns));
    const V weighted_mean(sum_of_lanes(weighted) / static_cast<Real>(columns));

    for_lanes<T>(columns, [=](Lanes at) {
      const V n = (at.of(s) - mean) * scale;
      const V d_s = (at.of(d_y) * at.of(gain) - plain_mean - n * weighted_mean) * scale;
      at.put(d_y, d_s);
      if (d_x != nullptr) at.put(d_x, d_s * at.of(factors));
    });
  });
  add_column_sums<Real>(partial.view().column_range(0, columns), d.gain);
  add_column_sums<Real>(partial.view().column_range(columns, columns), d.shift);
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/pair_factor.hpp
// Small products on words of two 16-bit numbers, of which x86 multiplies two where it would one float: bf16
// on a bf16 device, and integers for the attention of a quantized encoder.
//
// A word holds elements i and i + depth / 2 of a sum, so packing a matrix moves nothing between lanes.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace legere::cpu {

/// Its members are those of PlainFactor. Pairs is a way to round one matrix.
template <class Pairs>
class PairFactor {
 public:
  using Functions = QuickMath;

  PairFactor(Index rows, Index columns) : storage_(1, divide_up(rows, 2) * columns) {}

  void along_rows(Tensor matrix, Rounding rounding) {
    const Index half = matrix.columns / 2;
    round(matrix.column_range(0, half), matrix.column_range(half, half), Pairs(matrix, rounding));
    down_ = false;
  }

  void down_columns(Tensor matrix, Index depth, Rounding rounding) {
    const Index half = divide_up(depth, 2);
    const Index upper = std::min(half, matrix.rows);
    round(matrix.row_range(0, upper), matrix.row_range(upper, matrix.rows - upper), Pairs(matrix, rounding));
    down_ = true;
  }

  void multiply(const PairFactor& b, Tensor c, bool add) const {
    pairs_.with_sums(b.pairs_, [&]<class Sums>(Sums sums) {
      small_product(sums, Strided<typename Sums::Element>::of(words_, down_), b.words_, c, add);
    });
  }

 private:
  /// `high` may lack rows at its end.
  [[gnu::flatten]] void round(Tensor low, Tensor high, Pairs pairs) {
    pairs_ = pairs;
    words_ = storage_.view().column_range(0, low.size()).reshaped(low.rows, low.columns);
    for (Index row = 0; row < low.rows; ++row) {
      const float* first = low.row<float>(row);
      const float* second = row < high.rows ? high.row<float>(row) : nullptr;
      auto* to = words_.row<std::int32_t>(row);
#pragma GCC unroll 2
      for (Index i = 0; i < low.columns; i += lanes<float>)
        store_bits(to + i, pairs(load_vector(first + i),
                                 second != nullptr ? load_vector(second + i) : Vector<float>(0)));
    }
  }

  Scratch<std::int32_t> storage_;
  Tensor words_{};
  Pairs pairs_{};
  bool down_ = false;
};

struct Bf16Pairs {
  Bf16Pairs() = default;
  Bf16Pairs(Tensor /*matrix*/, Rounding /*unused*/) {}

  /// Ties round away from zero.
  Words operator()(const Vector<float>& low, const Vector<float>& high) const {
    const auto raised = [](const Vector<float>& values) {
      return std::bit_cast<Vector<float>>(std::bit_cast<Words>(values) + 0x8000U);
    };
    return upper_halves(raised(low), raised(high));
  }

  /// Calls `body` with the arithmetic for a product with another matrix.
  template <class Body>
  static void with_sums(Bf16Pairs /*other*/, const Body& body) {
#ifdef __x86_64__
    if (Bf16Sums::suits_processor()) return body(Bf16Sums{});
#endif
    body(WidenedBf16Sums{});
  }
};

using Bf16Factor = PairFactor<Bf16Pairs>;

// On Arm, and on AVX-512 without VNNI, pairs of integers are no faster than floats.
#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))

/// A matrix has one scale, which comes from its largest magnitude. A block adds up 128 products in 32 bits,
/// so the steps of the two sides may multiply to 2^24.
class ShortPairs {
 public:
  ShortPairs() = default;
  ShortPairs(Tensor matrix, Rounding rounding) {
    constexpr float least = 1e-18F;  // Keeps the product of two units a normal number.
    const float bound = rounding.bound > 0 ? static_cast<float>(rounding.bound) : largest_magnitude(matrix);
    unit_ = std::max(bound / static_cast<float>(rounding.steps), least);
    inverse_ = 1 / unit_;
  }

  Words operator()(const Vector<float>& low, const Vector<float>& high) const {
    const auto integers = [this](const Vector<float>& values) {
      const Vector<float> rounder(0x1.8p23F);  // Adding it leaves the integer in the lowest bits.
      return std::bit_cast<Words>(xsimd::fma(values, Vector<float>(inverse_), rounder));
    };
    return (integers(low) & 0xFFFFU) | integers(high) << 16;
  }

  template <class Body>
  void with_sums(ShortPairs other, const Body& body) const {
#ifndef __AVX512VNNI__
    if (!ShortSums::suits_processor()) return body(Avx2ShortSums{{}, unit_ * other.unit_});
#endif
    body(ShortSums{{}, unit_ * other.unit_});
  }

 private:
  /// Not finite if some value is not. As integers, the bits of magnitudes keep their order, with NaN on top.
  [[gnu::flatten]] static float largest_magnitude(Tensor matrix) {
    using Bits = xsimd::batch<std::int32_t>;
    Bits largest(0);
    for (Index row = 0; row < matrix.rows; ++row) {
      const float* values = matrix.row<float>(row);
#pragma GCC unroll 2
      for (Index i = 0; i < matrix.columns; i += lanes<float>)
        largest = xsimd::max(largest, std::bit_cast<Bits>(xsimd::abs(load_vector(values + i))));
    }
    const auto each = std::bit_cast<std::array<std::int32_t, lanes<float>>>(largest);
    return std::bit_cast<float>(*std::ranges::max_element(each));
  }

  float unit_ = 0;
  float inverse_ = 0;
};

using ShortFactor = PairFactor<ShortPairs>;

#else

struct ShortFactor : PlainFactor<float> {
  using Functions = QuickMath;
  using PlainFactor::PlainFactor;
};

#endif

}  // namespace legere::cpu

// ==== legere/backend/cpu/update.hpp
// The optimizer's two passes over the flat buffers: the gradient's norm, and the update.

#include <numeric>
#include <vector>

namespace legere::cpu {

inline constexpr Index elements_per_task = 1 << 15;

template <class Real>
double sum_of_squares(int threads, Tensor flat) {
  std::vector<double> partial(divide_up(flat.columns, elements_per_task));
  for_chunks(threads, flat.columns, elements_per_task, [&](Index first, Index count) {
    const Real* values = flat.row<Real>(0) + first;
    partial[first / elements_per_task] =
        sum_along<Real>(count, [=](Lanes at) { return at.of(values) * at.of(values); });
  });
  return std::accumulate(partial.begin(), partial.end(), 0.0);
}

template <class T>
void adam(int threads, const AdamArguments& a) {
  using Real = RealOf<T>;
  using V = Vector<T>;
  for_chunks(threads, a.values.columns, elements_per_task, [&](Index first, Index count) {
    Real* gradients = a.gradients.row<Real>(0) + first;
    Real* first_moments = a.first_moments.row<Real>(0) + first;
    Real* second_moments = a.second_moments.row<Real>(0) + first;
    Real* values = a.values.row<Real>(0) + first;
    const Real* anchors = a.anchors ? a.anchors.row<Real>(0) + first : values;
    T* rounded = a.rounded ? a.rounded.row<T>(0) + first : nullptr;
    const V scale = Math<Real>::constant(a.gradient_scale);
    const V negligible = Math<Real>::constant(1e-30);
    for_lanes<T>(count, [=, coefficients = a.coefficients](Lanes at) {
      V m = at.of(first_moments);
      V v = at.of(second_moments);
      V value = at.of(values);
      adam_update<Math<Real>>(coefficients, at.of(gradients) * scale, at.of(anchors), m, v, value);
      // The moments of a rare word decay for ever, and would end up as slow subnormal numbers.
      at.put(first_moments, xsimd::select(xsimd::abs(m) < negligible, V(0), m));
      at.put(second_moments, xsimd::select(v < negligible, V(0), v));
      at.put(values, value);
      at.put(gradients, V(0));
      if (rounded != nullptr) at.put(rounded, value);
    });
  });
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/usable_threads.hpp
// How many threads a process should run. OpenMP respects its affinity, but not a container's CPU quota, and
// threads beyond the quota stop each other at every barrier.

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace legere::cpu {

/// `cores`, or fewer if the process's control group or one above it has a quota, in version 1 or 2.
inline int within_cpu_quota(int cores, const std::filesystem::path& root = "/") {
  Index allowed = cores;
  for (const std::filesystem::path& group : control_groups("cpu", root)) {
    Index quota = 0;  // No limit is "max" or -1.
    Index period = 0;
    std::ifstream(group / "cpu.max") >> quota >> period;
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) allowed = std::min(allowed, divide_up(quota, period));
  }
  return static_cast<int>(allowed);
}

inline int usable_threads() {
  const int usual = omp_get_max_threads();
  return std::getenv("OMP_NUM_THREADS") != nullptr ? usual : within_cpu_quota(usual);
}

}  // namespace legere::cpu

// ==== legere/backend/cpu/cpu.hpp
// The CPU backend: its policy, and the device that maps each operation to its kernel.

#include <algorithm>
#include <atomic>
#include <memory>
#include <type_traits>
#include <utility>

namespace legere {
namespace cpu {

/// T is the type of the activations. Usual is the arithmetic of attention and activations, and Rough is that
/// around products in int8, on a device that has them.
template <class T, class Usual = PlainFactor<T>, class Rough = Usual>
class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, std::unique_ptr<const Multiplier> multiplier, bool trains_quantized = false)
      : threads_(threads),
        multiplier_(std::move(multiplier)),
        info_{.name = "cpu",
              .activation_type = dtype_of<T>,
              .master_type = dtype_of<RealOf<T>>,
              .threads = threads,
              .token_budget = std::clamp<Index>(Index{512} * threads, trains_quantized ? 4096 : 2048,
                                                quantized ? 4096 : 8192),
              .products = multiplier_->description(),
              .row_kernels = concat("xsimd, ", xsimd::default_arch::name(), ", ", lanes<T>, " lanes"),
              .quantized = quantized,
              .trains_quantized = trains_quantized,
              .lanes = multiplier_->nests() && threads <= most_lanes ? threads : 1} {}

  const DeviceInfo& info() const override { return info_; }

  Index free_memory() const override { return cpu::free_memory(); }
  Buffer allocate(Index bytes) const override { return cpu::allocate(bytes); }
  void zero(Tensor tensor) const override { cpu::zero(tensor); }
  void upload(Tensor host, Tensor to) const override { cpu::copy(host, to); }
  void download(Tensor from, Tensor host) const override { cpu::copy(from, host); }
  void copy(Tensor from, Tensor to) const override { cpu::copy(from, to); }
  Operand pack(const OwnedTensor& weight) const override { return multiplier_->pack(weight); }
  Operand pack_unquantized(const OwnedTensor& weight) const override {
    return multiplier_->pack_unquantized(weight);
  }

  void gather(std::span<const Lookup> lookups, Tensor y) const override {
    cpu::gather<T>(threads_, lookups, y);
  }
  void scatter_add(Tensor rows, const Lookup& into) const override {
    cpu::scatter_add<T>(threads_, rows, into);
  }
  void mean_rows(Tensor x, const Segments& segments, Tensor y) const override {
    cpu::mean_rows<T>(threads_, x, segments, y);
  }
  void mean_rows_backward(Tensor d_y, const Segments& segments, Tensor d_x) const override {
    cpu::mean_rows_backward<T>(threads_, d_y, segments, d_x);
  }
  void dropout(Tensor x, const DropoutMask& mask, Tensor y) const override {
    cpu::dropout<T>(threads_, x, mask, y);
  }

  void linear(const LinearArguments& a) const override {
    multiplier_->multiply({.a = a.x,
                           .b = a.weight->matrix,
                           .transpose_b = true,
                           .b_packing = a.weight->packing.get(),
                           .c = a.y,
                           .bias = a.bias,
                           .activation = a.activation,
                           .before_activation = a.before_activation,
                           .quantized = a.weight->quantized});
  }

  void linear_backward(const LinearArguments& a, const LinearGradients& d) const override {
    with_arithmetic(a.weight->quantized, [&]<class Factor>(std::type_identity<Factor>) {
      add_column_sums<T>(threads_, d.y, d.bias, [&](Index row) {
        if (a.activation == Activation::none) return;
        activate_rows_backward<T, typename Factor::Functions>(
            a.activation, a.before_activation.row_range(row, 1), d.y.row_range(row, 1));
      });
    });
    multiplier_->multiply({.a = d.y,
                           .transpose_a = true,
                           .b = a.x,
                           .c = d.weight,
                           .add = true,
                           .quantized = a.weight->quantized});
    multiplier_->multiply(
        {.a = d.y, .b = a.weight->matrix, .c = d.x, .add = d.add_to_x, .quantized = a.weight->quantized});
  }

  void norm(const NormArguments& a) const override { cpu::norm<T>(threads_, a); }
  void norm_backward(const NormArguments& a, const NormGradients& d) const override {
    cpu::norm_backward<T>(threads_, a, d);
  }

  void attention(const AttentionArguments& a) const override {
    with_arithmetic(a.quantized, [&]<class Factor>(std::type_identity<Factor>) {
      run_workers(threads_, attention_tasks(a), [&] { return AttentionForward<T, Factor>(a); });
    });
  }
  void attention_backward(const AttentionArguments& a, const AttentionGradients& d) const override {
    with_arithmetic(a.quantized, [&]<class Factor>(std::type_identity<Factor>) {
      run_workers(threads_, attention_tasks(a), [&] { return AttentionBackward<T, Factor>(a, d); });
    });
  }

  double sum_of_squares(Tensor flat) const override { return cpu::sum_of_squares<RealOf<T>>(threads_, flat); }
  void adam(const AdamArguments& a) const override { cpu::adam<T>(threads_, a); }

  void for_each_load(std::size_t count, const std::function<void(std::size_t)>& load) const override {
    constexpr int most_threads = 4;  // Each holds a matrix in fp32 while it packs it.
    for_chunks(std::min(threads_, most_threads), static_cast<Index>(count), 1,
               [&](Index i, Index) { load(i); });
  }

  void side_by_side(std::size_t count, const std::function<void(std::size_t, int)>& pass) const override {
    std::atomic<int> lanes = 0;
    run_workers(info_.lanes, static_cast<Index>(count),
                [&] { return [&, lane = lanes++](Index i) { pass(i, lane); }; });
  }

 private:
  static constexpr int most_lanes = 8;  ///< Each holds the activations of a sequence.
  static constexpr bool quantized = !std::is_same_v<Rough, Usual>;

  template <class Body>
  static void with_arithmetic(bool rough, const Body& body) {
    if (rough) return body(std::type_identity<Rough>{});
    body(std::type_identity<Usual>{});
  }

  int threads_;
  std::unique_ptr<const Multiplier> multiplier_;
  DeviceInfo info_;
};

template <class T, class Products = BlasMultiplier<T>>
std::shared_ptr<const Device> open_on(int threads) {
  return std::make_shared<CpuDevice<T>>(threads, std::make_unique<Products>(threads));
}

inline std::shared_ptr<const Device> open_in_bf16(int threads, std::unique_ptr<const StripKernel> kernel) {
  return std::make_shared<CpuDevice<Bfloat16, Bf16Factor>>(
      threads, std::make_unique<Bf16Multiplier>(threads, std::move(kernel)));
}

inline std::shared_ptr<const Device> open_in_int8(int threads, std::unique_ptr<const StripKernel> kernel,
                                                  bool in_training) {
  return std::make_shared<CpuDevice<float, PlainFactor<float>, ShortFactor>>(
      threads, std::make_unique<Int8Multiplier>(threads, std::move(kernel)), in_training);
}

}  // namespace cpu

/// Runs on the processor, in the precision given or else in bf16 where it is native and otherwise in fp32.
/// Int8 is for prediction: such a pipeline trains in fp32. Int8Training also trains in int8.
template <Precision P = Precision::automatic>
struct Cpu {
  static_assert(P != Fp8, "Only the GPU has fp8: use Cuda<Fp8>.");

  int threads = 0;  ///< 0 is OMP_NUM_THREADS, or else the cores that affinity and CPU quota allow.

  std::shared_ptr<const Device> open() const;
};

template <Precision P>
std::shared_ptr<const Device> Cpu<P>::open() const {
  constexpr int most_threads = 1024;
  require(threads >= 0 && threads <= most_threads, "threads must be from 0 to ", most_threads, ", not ",
          threads);
  const int count = threads > 0 ? threads : cpu::usable_threads();
  if constexpr (P == Precision::automatic) {
    if (cpu::has_native_bf16()) return Cpu<Bf16>{count}.open();
  }
  if constexpr (P == Precision::bf16) {
    return cpu::open_in_bf16(count, cpu::fastest_kernel(cpu::Elements::bf16));
  } else if constexpr (P == Precision::fp64) {
    return cpu::open_on<double>(count);
  } else if constexpr (P == Int8 || P == Int8Training) {
    return cpu::open_in_int8(count, cpu::fastest_kernel(cpu::Elements::int8), P == Int8Training);
  } else {
    return cpu::PanelMultiplier::suits_processor() ? cpu::open_on<float, cpu::PanelMultiplier>(count)
                                                   : cpu::open_on<float>(count);
  }
}

#ifdef LEGERE_PRECOMPILED
extern template struct Cpu<Precision::automatic>;
extern template struct Cpu<Fp32>;
extern template struct Cpu<Bf16>;
extern template struct Cpu<Fp64>;
extern template struct Cpu<Int8>;
extern template struct Cpu<Int8Training>;
#endif

}  // namespace legere

// ==== legere/long_input/sliding_window.hpp
// Reads the passage in overlapping windows, and takes the best span of any (Bachina et al. 2021,
// section 2.2). What the paper calls the stride is the overlap. In training, a window that lacks the whole
// answer points at its first token, which stands for "no answer".

namespace legere {

struct SlidingWindow {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "sliding-window";
  static constexpr Task only = Task::span;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere

// ==== legere/long_input/window_min.hpp
// Reads every fragment of the passage, and keeps each option's best (Wang et al. 2021, equation 4).
//
//     logit = min_i D(F([question with the option; fragment i]))
//
// The loss is taken on that same fragment, so a fragment without the evidence is never labelled as having it.

namespace legere {

struct WindowMin {
  std::optional<int> max_length{};
  std::optional<int> overlap{};

  static constexpr std::string_view name = "window-min";
  static constexpr Task only = Task::cloze;

  static std::vector<TokenRange> windows(const Passage& passage) { return covering_windows(passage); }
};

}  // namespace legere

// ==== legere/losses/bce.hpp
// Binary cross-entropy (Wang et al. 2021, equation 3).
//
//     L = -y ln σ(x) - (1 - y) ln(1 - σ(x))
//
// σ(x) is the softmax of (0, x), which is how a binary head passes its logit.

namespace legere {

struct Bce {
  static constexpr std::string_view name = "bce";
  static constexpr Decision only = Decision::binary;

  static double evaluate(std::span<const double> logits, std::size_t target, std::span<double> gradient) {
    return softmax_loss(logits, target, gradient);
  }
};

}  // namespace legere

// ==== legere/losses/cross_entropy.hpp
// Cross-entropy over options, words or token positions.
//
//     L = -ln softmax(logits)[target]

namespace legere {

struct CrossEntropy {
  static constexpr std::string_view name = "cross-entropy";
  static constexpr Decision only = Decision::multi_class;

  static double evaluate(std::span<const double> logits, std::size_t target, std::span<double> gradient) {
    return softmax_loss(logits, target, gradient);
  }
};

}  // namespace legere

// ==== legere/optimizers/adam.hpp
// Adam (Kingma and Ba 2015) with decoupled weight decay (Loshchilov and Hutter 2019), as PyTorch's AdamW.
//
//     θ = θ - η λ θ - η m̂ / (sqrt(v̂) + ε),      m̂ = m / (1 - β1^t),  v̂ = v / (1 - β2^t)

#include <cmath>

namespace legere {

struct Adam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;

  static constexpr std::string_view name = "adam";

  Json record() const { return record_adam_family(*this); }

  AdamCoefficients coefficients(const Update& update) const {
    AdamCoefficients c = bias_corrected(*this, update);
    c.epsilon *= std::sqrt(1 - std::pow(beta2, static_cast<double>(update.step)));  // It is added to sqrt(v̂).
    return c;
  }
};

}  // namespace legere

// ==== legere/pipeline/pairing.hpp
// The one rule for which policies go together, used by the compiler and by the program.

#include <optional>
#include <string>
#include <type_traits>

namespace legere {

/// A policy that names the `only` kind it serves pairs with that kind; one that does not pairs with any.
template <class Kind>
constexpr bool serves(std::optional<Kind> only, Kind asked) {
  return !only || *only == asked;
}

/// For policies chosen at run time: why they cannot go together, if they cannot.
inline std::optional<std::string> pairing_problem(Task task, const AnyHead& head, const AnyLoss& loss,
                                                  const AnyLongInput& long_input) {
  if (!serves(loss.only, head.decision))
    return concat("the loss ", loss.name, " does not suit the head ", head.name);
  if (long_input.shares_passage && (long_input.fusion || long_input.o2u))
    return concat("the long-input policy ", long_input.name,
                  " cannot share a passage and also fuse or denoise its windows");
  const bool for_cloze = long_input.fusion || long_input.o2u || long_input.shares_passage;
  if (!serves(long_input.only, task) || (task == Task::span ? for_cloze : long_input.one_softmax)) {
    return concat("the long-input policy ", long_input.name, " does not suit the ", name_of(task), " task");
  }
  return std::nullopt;
}

/// What a type says of itself at compile time, in a static member. An erased policy has an ordinary member
/// instead, and says nothing until it is loaded.
template <class Kind, class Policy>
constexpr std::optional<Kind> only_of() {
  if constexpr (requires { requires std::is_pointer_v<decltype(&Policy::only)>; }) {
    return Policy::only;
  } else {
    return std::nullopt;
  }
}

/// Likewise, the decision that a head asks of its loss.
template <class H>
constexpr std::optional<Decision> decision_of() {
  if constexpr (requires { requires std::is_pointer_v<decltype(&H::decision)>; }) {
    return H::decision;
  } else {
    return std::nullopt;
  }
}

/// False only if the head is known to ask for `decision`, and the loss known not to serve it.
template <class H, class L>
constexpr bool loss_fits(Decision decision) {
  return decision_of<H>() != decision || serves(only_of<Decision, L>(), decision);
}

}  // namespace legere

// ==== legere/pipeline/defaults.hpp
// The policy that an axis has when it is left out.

#include <type_traits>

namespace legere {

template <class H>
using DefaultLoss = std::conditional_t<decision_of<H>() == Decision::binary, Bce, CrossEntropy>;

/// Both read the whole text.
template <class H>
using DefaultLongInput = std::conditional_t<SpanHead<H>, SlidingWindow, WindowMin>;

using DefaultOptimizer = Adam;
using DefaultBackend = Cpu<>;

}  // namespace legere

// ==== legere/core/ranks.hpp
// The processes that share one job. Each runs the same program on the same data, and takes a share of the
// work. By default there is one; train/mpi.hpp connects several.

#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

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

// ==== legere/checkpoint/bytes.hpp
// Reading numbers out of bytes that nobody has vouched for.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace legere::detail::weight_files {

static_assert(std::endian::native == std::endian::little, "Checkpoints need a little-endian processor.");

/// Checkpoint files promise no alignment.
template <class T>
T load_unaligned(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

/// Hands out bytes from the front, and throws rather than pass the end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(std::uint64_t count) {
    require(count <= rest_.size(), "cut short or corrupt: ", count, " bytes are needed where ", rest_.size(),
            " remain");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T number() {
    return load_unaligned<T>(&take(sizeof(T)).front());
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

}  // namespace legere::detail::weight_files

// ==== legere/checkpoint/mapped_file.hpp
// A file mapped read-only, whose pages load on first use and can be given back.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <filesystem>
#include <string_view>
#include <utility>

namespace legere::detail::weight_files {

/// An open file descriptor, closed with its owner.
class Descriptor {
 public:
  Descriptor(const std::filesystem::path& path, int flags)
      : number_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (number_ < 0) fail_with_errno(path, "cannot open");
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { ::close(number_); }

  int number() const { return number_; }

  struct stat status() const {
    struct stat status = {};
    ::fstat(number_, &status);
    return status;
  }

 private:
  int number_;
};

class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path) : path_(std::move(path)) {
    const Descriptor file(path_, O_RDONLY | O_NONBLOCK);  // Opening a named pipe would otherwise wait.
    const auto status = file.status();
    require(S_ISREG(status.st_mode), path_.string(), ": not a regular file");
    require(status.st_size > 0, path_.string(), ": the file is empty");
    size_ = static_cast<std::size_t>(status.st_size);
    void* start = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
    if (start == MAP_FAILED) fail_with_errno(path_, "cannot map");
    start_ = static_cast<char*>(start);
  }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() { ::munmap(start_, size_); }

  const std::filesystem::path& path() const { return path_; }
  std::string_view bytes() const { return {start_, size_}; }

  /// Drops every page that `part` of bytes() touches. Pages are never written, so a neighbour that shares
  /// one, even in use on another thread, only reads it from the file again.
  void release(std::string_view part) const {
    if (part.empty()) return;
    const auto offset = static_cast<std::size_t>(part.data() - start_);
    const std::size_t into_page = offset % static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    ::madvise(start_ + offset - into_page, into_page + part.size(), MADV_DONTNEED);
  }

 private:
  std::filesystem::path path_;
  char* start_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace legere::detail::weight_files

// ==== legere/checkpoint/tensor_layout.hpp
// Where a tensor's elements lie in a file and how they are encoded: what every format's parser returns.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace legere::detail::weight_files {

inline constexpr std::size_t max_rank = 16;
inline constexpr std::size_t max_name_size = 1024;
/// Leaves room to count a tensor's bits in 64-bit arithmetic.
inline constexpr std::int64_t max_elements = std::int64_t{1} << 48;

/// IEEE half precision: a sign, 5 bits of exponent biased by 15, and 10 bits of fraction.
inline float half_to_float(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t magnitude = half & 0x7FFFU;
  // Subnormals go through an integer, so that a flush-to-zero mode cannot lose them.
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t new_bias = magnitude >= 0x7C00U ? 255 - 31 : 127 - 15;
  const std::uint32_t normal = (magnitude << 13) + (new_bias << 23);
  return std::bit_cast<float>(sign | (magnitude < 0x0400U ? subnormal : normal));
}

/// Converts `out.size()` elements that lie `stride` elements apart.
using Decode = void (*)(const char* from, std::int64_t stride, std::span<float> out);

template <class Stored, auto to_float>
void decode_as(const char* from, std::int64_t stride, std::span<float> out) {
  const std::size_t step = static_cast<std::size_t>(stride) * sizeof(Stored);
  for (std::size_t i = 0; i < out.size(); ++i) out[i] = to_float(load_unaligned<Stored>(from + i * step));
}

template <class Stored>
float cast_to_float(Stored value) {
  return static_cast<float>(value);
}

inline float bfloat16_to_float(Bfloat16 value) { return value.value(); }

inline void decode_float(const char* from, std::int64_t stride, std::span<float> out) {
  if (stride == 1) {
    std::memcpy(out.data(), from, out.size_bytes());
  } else {
    decode_as<float, cast_to_float<float>>(from, stride, out);
  }
}

struct ElementType {
  std::string_view name{};  ///< As safetensors spells it.
  std::int64_t bits = 0;
  std::string_view torch_storage{};  ///< The class in module `torch` that a pickle names.
  Decode decode = nullptr;           ///< Null for types that are listed but cannot be read.
};

inline constexpr std::array<ElementType, 22> element_types{{
    {"F32", 32, "FloatStorage", decode_float},
    {"F16", 16, "HalfStorage", decode_as<std::uint16_t, half_to_float>},
    {"BF16", 16, "BFloat16Storage", decode_as<Bfloat16, bfloat16_to_float>},
    {"F64", 64, "DoubleStorage", decode_as<double, cast_to_float<double>>},
    {"I64", 64, "LongStorage"},
    {"I32", 32, "IntStorage"},
    {"I16", 16, "ShortStorage"},
    {"I8", 8, "CharStorage"},
    {"U8", 8, "ByteStorage"},
    {"BOOL", 8, "BoolStorage"},
    {"U64", 64},
    {"U32", 32},
    {"U16", 16},
    {"C64", 64},
    {"F8_E4M3", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2", 8},
    {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
}};

/// The type whose `spelling` is `name`, or null.
inline const ElementType* find_element_type(std::string_view ElementType::* spelling, std::string_view name) {
  const auto* found = std::ranges::find(element_types, name, spelling);
  return name.empty() || found == element_types.end() ? nullptr : found;
}

/// Element (i, j, ...) lies i * strides[0] + j * strides[1] + ... elements into `bytes`.
struct TensorLayout {
  std::string name{};
  const ElementType* type = nullptr;
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};  ///< Empty for a tensor that is contiguous and row-major.
  std::string_view bytes{};             ///< From the first element to the end of the last.
};

/// The product of `shape`. Refuses a tensor that is past the limits above.
inline std::int64_t count_elements(std::string_view name, std::span<const std::int64_t> shape) {
  require(name.size() <= max_name_size, "the name of tensor ", in_quotes(name),
          " is longer than the limit of ", max_name_size, " bytes");
  require(shape.size() <= max_rank, "tensor ", in_quotes(name), " has more than ", max_rank, " dimensions");
  std::int64_t product = 1;  // Leaves zeros out, so that an empty tensor's other sizes are bounded too.
  for (const std::int64_t size : shape) {
    require(size >= 0 && size <= max_elements / product, "tensor ", in_quotes(name),
            " has an impossible shape");
    product *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::contains(shape, 0) ? 0 : product;
}

}  // namespace legere::detail::weight_files

// ==== legere/checkpoint/safetensors_reader.hpp
// The safetensors format: a 64-bit length, that many bytes of JSON, then the data.
//
// The JSON maps each name to {dtype, shape, data_offsets: [begin, end]}. Offsets count from the start of the
// data, and the ranges must cover it exactly.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace legere::detail::weight_files {

inline constexpr std::uint64_t max_header_size = 100'000'000;  ///< The format's own limit.
inline constexpr std::size_t max_header_items = std::size_t{1} << 21;
inline constexpr std::string_view metadata_key = "__metadata__";

inline std::vector<std::int64_t> whole_numbers(std::string_view name, const Json& list) {
  require(list.is_array() && std::ranges::all_of(list, &Json::is_number_unsigned),
          "the shape and offsets of tensor ", in_quotes(name), " must be lists of whole numbers");
  return list.get<std::vector<std::int64_t>>();
}

inline TensorLayout safetensors_entry(const std::string& name, const Json& entry, std::string_view data) {
  const auto type_name = entry.at("dtype").get<std::string>();
  TensorLayout tensor{.name = name,
                      .type = find_element_type(&ElementType::name, type_name),
                      .shape = whole_numbers(name, entry.at("shape"))};
  require(tensor.type != nullptr, "tensor ", in_quotes(name), " has the unknown type ", in_quotes(type_name));
  const std::int64_t bits = count_elements(name, tensor.shape) * tensor.type->bits;
  const std::vector<std::int64_t> range = whole_numbers(name, entry.at("data_offsets"));
  require(range.size() == 2 && range[0] >= 0 && range[0] <= range[1] && bits % 8 == 0 &&
              range[1] - range[0] == bits / 8,
          "the offsets of tensor ", in_quotes(name), " do not fit its shape and type");
  require(range[1] <= std::ssize(data), "cut short: tensor ", in_quotes(name), " ends at byte ", range[1],
          " of the data, but there are ", data.size());
  tensor.bytes = data.substr(static_cast<std::size_t>(range[0]), static_cast<std::size_t>(bits / 8));
  return tensor;
}

/// Takes each entry as the parser finishes it. A whole document would hide a repeated name, and would be
/// built before its size and depth could be refused.
inline std::vector<TensorLayout> safetensors_entries(std::string_view header, std::string_view data) {
  using Event = Json::parse_event_t;
  std::vector<TensorLayout> tensors;
  std::string name;
  std::size_t items = 0;
  const auto visit = [&](int depth, Event event, const Json& parsed) {
    require(++items <= max_header_items, "the header has more than the limit of ", max_header_items,
            " items");
    require((event != Event::object_start || depth <= 1) && (event != Event::array_start || depth == 2),
            "the header is not nested as safetensors prescribes");
    if (depth != 1 || event == Event::object_start) return true;
    if (event == Event::key) {
      name = parsed.get<std::string>();
      return true;
    }
    if (name != metadata_key) tensors.push_back(safetensors_entry(name, parsed, data));
    return false;
  };
  reading_json("the header is corrupt", [&] { return Json::parse(header, visit); });
  return tensors;
}

inline std::vector<TensorLayout> parse_safetensors(std::string_view file) {
  ByteReader reader(file);
  const auto header_size = reader.number<std::uint64_t>();
  require(header_size <= max_header_size && reader.rest().starts_with('{'), "not a safetensors file");
  const std::string_view header = reader.take(header_size);
  const std::string_view data = reader.rest();
  std::vector<TensorLayout> tensors = safetensors_entries(header, data);

  std::ranges::sort(tensors, {}, [](const TensorLayout& tensor) {
    return std::pair(tensor.bytes.data(), tensor.bytes.size());
  });
  std::size_t covered = 0;
  for (const TensorLayout& tensor : tensors) {
    require(tensor.bytes.data() == data.data() + covered, "tensor ", in_quotes(tensor.name),
            " overlaps another or follows a gap");
    covered += tensor.bytes.size();
  }
  require(covered == data.size(), data.size() - covered, " bytes follow the last tensor");
  return tensors;
}

}  // namespace legere::detail::weight_files

// ==== legere/checkpoint/stored_tensor.hpp
// One tensor of a mapped checkpoint file, read as fp32 in row-major order whatever its type and strides.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace legere {

/// Immutable, so any number of threads may use one at once. It keeps its file mapped.
class StoredTensor {
 public:
  StoredTensor(std::shared_ptr<const detail::weight_files::MappedFile> file,
               detail::weight_files::TensorLayout layout)
      : file_(std::move(file)),
        layout_(std::move(layout)),
        size_(detail::weight_files::count_elements(layout_.name, layout_.shape)) {}

  const std::vector<std::int64_t>& shape() const { return layout_.shape; }
  std::int64_t size() const { return size_; }

  /// True for F32, F16, BF16 and F64, the types that `read` accepts.
  bool is_floating() const { return layout_.type->decode != nullptr; }

  /// Fills `out` with the elements from `first_element` on, counted in row-major order.
  void read(std::int64_t first_element, std::span<float> out) const {
    const detail::Quoted name = detail::in_quotes(layout_.name);
    require(is_floating(), file_->path().native(), ": tensor ", name, " holds ", layout_.type->name,
            ", but only F32, F16, BF16 and F64 can be read");
    require(first_element >= 0 && std::ssize(out) <= size_ - first_element, file_->path().native(),
            ": tensor ", name, " has ", size_, " elements, so ", out.size(), " cannot be read from position ",
            first_element);
    if (out.empty()) return;
    if (layout_.strides.empty()) {
      decode(first_element, 1, out);
      return;
    }
    const std::int64_t columns = layout_.shape.back();
    for (std::int64_t element = first_element; !out.empty();) {
      const std::int64_t run = std::min<std::int64_t>(columns - element % columns, std::ssize(out));
      decode(stored_position(element), layout_.strides.back(), out.first(static_cast<std::size_t>(run)));
      out = out.subspan(static_cast<std::size_t>(run));
      element += run;
    }
  }

  /// Drops this tensor's pages from resident memory. Reading it again still works.
  void release() const { file_->release(layout_.bytes); }

 private:
  std::int64_t stored_position(std::int64_t element) const {
    std::int64_t position = 0;
    for (std::size_t axis = layout_.shape.size(); axis-- > 0;) {
      position += element % layout_.shape[axis] * layout_.strides[axis];
      element /= layout_.shape[axis];
    }
    return position;
  }

  void decode(std::int64_t position, std::int64_t stride, std::span<float> out) const {
    layout_.type->decode(layout_.bytes.data() + position * layout_.type->bits / 8, stride, out);
  }

  std::shared_ptr<const detail::weight_files::MappedFile> file_;
  detail::weight_files::TensorLayout layout_;
  std::int64_t size_;
};

}  // namespace legere

// ==== legere/checkpoint/mapped_zip.hpp
// The uncompressed entries of a zip archive in memory, as views of it rather than copies.
//
// libzip reads the directory and the headers, but has no call that tells where an entry's data start. So it
// reads the archive through a source of ours, and we watch where it fetches the entry's first byte from.

#include <zip.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace legere::detail::weight_files {

class MappedZip {
 public:
  explicit MappedZip(std::string_view bytes) : bytes_(bytes) {
    zip_error_init(&error_);
    zip_source_t* source = zip_source_function_create(serve, this, &error_);
    if (source != nullptr) archive_.reset(zip_open_from_source(source, ZIP_RDONLY, &error_));
    if (archive_) return;
    zip_source_free(source);
    const std::string cause = zip_error_strerror(&error_);
    zip_error_fini(&error_);
    fail("cut short or corrupt: cannot read the zip directory (", cause, ")");
  }
  MappedZip(const MappedZip&) = delete;
  MappedZip& operator=(const MappedZip&) = delete;
  ~MappedZip() = default;

  std::string first_name() const {
    const char* name = zip_get_name(archive_.get(), 0, ZIP_FL_ENC_GUESS);
    return name != nullptr ? name : "";
  }

  bool contains(const std::string& name) const {
    return zip_name_locate(archive_.get(), name.c_str(), 0) >= 0;
  }

  std::string_view entry(const std::string& name) {
    zip_stat_t status;
    require(zip_stat(archive_.get(), name.c_str(), 0, &status) == 0, "the zip archive lacks ",
            in_quotes(name));
    require(status.comp_method == ZIP_CM_STORE, "the zip entry ", in_quotes(name),
            " is compressed, which torch.save never does");
    if (status.size == 0) return {};
    const std::unique_ptr<zip_file_t, Close> file(zip_fopen_index(archive_.get(), status.index, 0));
    first_byte_position_ = bytes_.size();
    require(file && zip_fread(file.get(), &first_byte_, 1) == 1 &&
                status.size <= bytes_.size() - first_byte_position_,
            "cut short or corrupt: cannot read the zip entry ", in_quotes(name));
    return bytes_.substr(first_byte_position_, status.size);
  }

 private:
  struct Close {
    void operator()(zip_t* archive) const { zip_discard(archive); }
    void operator()(zip_file_t* file) const { zip_fclose(file); }
  };

  /// A seekable read-only source, as zip_source_function(3) describes.
  static zip_int64_t serve(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    MappedZip& self = *static_cast<MappedZip*>(state);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_OPEN:
        self.position_ = 0;
        return 0;
      case ZIP_SOURCE_READ: {
        if (data == &self.first_byte_) self.first_byte_position_ = self.position_;
        const std::size_t count = self.bytes_.copy(static_cast<char*>(data), length, self.position_);
        self.position_ += count;
        return static_cast<zip_int64_t>(count);
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target =
            zip_source_seek_compute_offset(self.position_, self.bytes_.size(), data, length, &self.error_);
        if (target < 0) return -1;
        self.position_ = static_cast<std::size_t>(target);
        return 0;
      }
      case ZIP_SOURCE_TELL:
        return static_cast<zip_int64_t>(self.position_);
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        zip_stat_init(status);
        status->size = self.bytes_.size();
        status->valid = ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      }
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&self.error_, data, length);
      default:  // Closing and freeing, which need nothing.
        return 0;
    }
  }

  std::string_view bytes_;
  std::size_t position_ = 0;
  char first_byte_ = 0;
  std::size_t first_byte_position_ = 0;
  zip_error_t error_{};
  std::unique_ptr<zip_t, Close> archive_;
};

}  // namespace legere::detail::weight_files

// ==== legere/checkpoint/pickle.hpp
// Python's pickle format, read as plain data. Nothing is imported or called: a global is only a name, and a
// call only a record of that name and its arguments. It covers what torch.save writes for a state dict.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <ios>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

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

// ==== legere/checkpoint/torch_reader.hpp
// The two formats of torch.save. Both hold a pickled state dict whose tensors are strided views of storages.
//
//   zip (PyTorch 1.6 on)  <folder>/data.pkl, and <folder>/data/<key> for each storage
//   legacy                five pickles (magic number, version, machine, state dict, keys), then for each key
//                         a 64-bit count of elements and the elements

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace legere::detail::weight_files {

/// A view with a stride of 0 can claim any size over a few bytes, and callers allocate by that size.
inline constexpr std::int64_t max_expanded_elements = std::int64_t{1} << 24;
/// A pickle can repeat a long name and its tensor in a few bytes.
inline constexpr std::size_t max_pickled_tensors = std::size_t{1} << 16;

inline bool is_state_dict_global(std::string_view module, std::string_view name) {
  if (module == "torch") return find_element_type(&ElementType::torch_storage, name) != nullptr;
  if (module == "collections") return name == "OrderedDict";
  return module == "torch._utils" &&
         (name == "_rebuild_tensor_v2" || name == "_rebuild_tensor" || name == "_rebuild_parameter");
}

/// The tensors of a pickled state dict, and the storages whose bytes the file format must supply.
class StateDict {
 public:
  using Kind = PickleValue::Kind;

  struct Storage {
    const ElementType* type = nullptr;
    std::int64_t count = 0;
    std::string_view bytes{};

    std::size_t size_of(std::int64_t elements) const {
      return static_cast<std::size_t>(elements * type->bits / 8);
    }
  };

  explicit StateDict(ByteReader& in) {
    const Pickle pickle(in, is_state_dict_global);
    const PickleValue& dict = pickle.root();
    require(dict.kind == Kind::dict, "not a state dict: the pickle holds no dict");
    for (std::size_t i = 0; i < dict.items.size(); i += 2) {
      // Like transformers, pass over entries that are not tensors, such as an epoch count.
      if (dict.at(i + 1).kind == Kind::call) add_view(dict.at(i).as(Kind::text).text, dict.at(i + 1));
    }
    require(!views_.empty(),
            "not a state dict: its top level has no tensors; save model.state_dict() itself");
  }

  std::map<std::string_view, Storage>& storages() { return storages_; }

  std::vector<TensorLayout> layouts() const {
    for (const auto& [key, storage] : storages_) {
      require(storage.bytes.size() == storage.size_of(storage.count), "corrupt: storage ", in_quotes(key),
              " has ", storage.bytes.size(), " bytes instead of ", storage.size_of(storage.count));
    }
    std::vector<TensorLayout> tensors;
    for (const View& view : views_) {
      const Storage& storage = *view.storage;
      tensors.push_back(view.layout);
      tensors.back().bytes = storage.bytes.substr(storage.size_of(view.offset), storage.size_of(view.extent));
    }
    return tensors;
  }

 private:
  struct View {
    TensorLayout layout{};
    const Storage* storage = nullptr;
    std::int64_t offset = 0;  ///< In elements, as is the extent.
    std::int64_t extent = 0;  ///< From the first element to just past the last.
  };

  static std::int64_t size_in(const PickleValue& value) {
    const std::int64_t size = value.as(Kind::integer).integer;
    require(size >= 0 && size <= max_elements, "corrupt: the pickle has the impossible size ", size);
    return size;
  }

  static std::vector<std::int64_t> sizes_in(const PickleValue& tuple) {
    std::vector<std::int64_t> sizes;
    for (const PickleValue* item : tuple.as(Kind::tuple).items) sizes.push_back(size_in(*item));
    return sizes;
  }

  /// The persistent id is ("storage", type, key, device, count), and None after that in the legacy format.
  const Storage& add_storage(const PickleValue& stored) {
    const PickleValue& id = stored.as(Kind::stored).at(0).as(Kind::tuple);
    const std::string_view key = id.at(2).as(Kind::text).text;
    const Storage storage{find_element_type(&ElementType::torch_storage, id.at(1).as(Kind::global).text),
                          size_in(id.at(4))};
    require(id.at(0).text == "storage" && storage.type != nullptr && key.size() <= max_name_size &&
                (id.items.size() == 5 || (id.items.size() == 6 && id.at(5).kind == Kind::none)),
            "storage ", in_quotes(key), " is of a kind that legere cannot read");
    const Storage& known = storages_.try_emplace(key, storage).first->second;
    require(known.type == storage.type && known.count == storage.count, "corrupt: storage ", in_quotes(key),
            " is described in two ways");
    return known;
  }

  /// The arguments of a tensor begin (storage, offset, shape, strides); those of a parameter, with its
  /// tensor.
  void add_view(std::string_view name, const PickleValue& call) {
    require(views_.size() < max_pickled_tensors, "holds more than the limit of ", max_pickled_tensors,
            " tensors");
    const PickleValue& tensor =
        call.at(0).text == "_rebuild_parameter" ? call.at(1).at(0).as(Kind::call) : call;
    require(tensor.at(0).text.starts_with("_rebuild_tensor"), in_quotes(name), " is not a tensor");
    const PickleValue& arguments = tensor.at(1);
    const Storage& storage = add_storage(arguments.at(0));
    const std::int64_t offset = size_in(arguments.at(1));
    const std::vector<std::int64_t> shape = sizes_in(arguments.at(2));
    std::vector<std::int64_t> strides = sizes_in(arguments.at(3));
    const std::int64_t size = count_elements(name, shape);
    require(strides.size() == shape.size(), "tensor ", in_quotes(name),
            " does not have a stride per dimension");

    std::int64_t extent = 0;
    if (size > 0) {
      extent = 1;
      bool contiguous = true;
      for (std::size_t axis = shape.size(); axis-- > 0;) {
        if (shape[axis] == 1) continue;
        contiguous = contiguous && strides[axis] == extent;
        // Capping the stride keeps the product from overflowing, and still fails the check below.
        extent += (shape[axis] - 1) * std::min(strides[axis], max_elements / (shape[axis] - 1) + 1);
      }
      require(offset + extent <= storage.count, "tensor ", in_quotes(name), " reaches past its storage");
      require(size <= std::max(extent, max_expanded_elements), "tensor ", in_quotes(name), " expands ",
              extent, " stored elements to more than the limit of ", max_expanded_elements);
      if (contiguous) strides.clear();
    }
    views_.push_back(
        {{std::string(name), storage.type, shape, strides}, &storage, size > 0 ? offset : 0, extent});
  }

  std::map<std::string_view, Storage> storages_;
  std::vector<View> views_;
};

inline std::vector<TensorLayout> parse_torch_zip(std::string_view file) {
  MappedZip zip(file);
  const std::string first = zip.first_name();
  const std::string folder = first.substr(0, first.find('/') + 1);
  require(!zip.contains(folder + "byteorder") || zip.entry(folder + "byteorder") == "little",
          "saved on a big-endian machine");
  ByteReader pickled(zip.entry(folder + "data.pkl"));
  StateDict dict(pickled);
  for (auto& [key, storage] : dict.storages()) storage.bytes = zip.entry(concat(folder, "data/", key));
  return dict.layouts();
}

inline std::vector<TensorLayout> parse_torch_legacy(std::string_view file) {
  using Kind = PickleValue::Kind;
  constexpr std::string_view magic_number = "\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
  constexpr std::int64_t version = 1001;
  ByteReader in(file);
  require(file.starts_with('\x80') && Pickle(in, is_state_dict_global).root().text == magic_number &&
              Pickle(in, is_state_dict_global).root().integer == version,
          "not a file written by torch.save");
  const Pickle machine(in, is_state_dict_global);
  for (std::size_t i = 0; i < machine.root().as(Kind::dict).items.size(); i += 2) {
    require(machine.root().at(i).text != "little_endian" || machine.root().at(i + 1).integer == 1,
            "saved on a big-endian machine");
  }
  StateDict dict(in);
  const Pickle keys(in, is_state_dict_global);
  for (const PickleValue* key : keys.root().as(Kind::list).items) {
    // Only the state dict tells the size of a storage's elements, so an unknown one cannot be stepped over.
    const auto found = dict.storages().find(key->as(Kind::text).text);
    require(found != dict.storages().end(), "not a plain state dict: storage ", in_quotes(key->text),
            " belongs to no tensor at its top level");
    StateDict::Storage& storage = found->second;
    require(in.number<std::int64_t>() == storage.count, "corrupt: storage ", in_quotes(key->text),
            " has the wrong size");
    storage.bytes = in.take(storage.size_of(storage.count));
  }
  return dict.layouts();
}

inline std::vector<TensorLayout> parse_torch(std::string_view file) {
  return file.starts_with("PK\x03\x04") ? parse_torch_zip(file) : parse_torch_legacy(file);
}

}  // namespace legere::detail::weight_files

// ==== legere/checkpoint/weight_index.hpp
// Which files of a checkpoint hold its weights: one file, or the shards that an index names.

#include <array>
#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace legere::detail::weight_files {

/// In the order in which transformers prefers them.
inline constexpr std::array<std::string_view, 4> weight_file_names{
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"};
inline constexpr std::string_view any_weight_file = "model.safetensors, pytorch_model.bin or index of shards";

inline constexpr std::size_t max_index_size = std::size_t{16} << 20;

inline bool is_index(const std::filesystem::path& file) { return file.extension() == ".json"; }

/// A clone made without Git LFS has three lines of text in place of each large file.
inline void refuse_lfs_pointer(const MappedFile& file) {
  require(!file.bytes().starts_with("version https://git-lfs"), file.path().string(),
          ": a Git LFS pointer, not the file itself; run `git lfs pull` in its folder");
}

/// The names of the tensors in each shard, by the shard's file name.
inline std::map<std::string, std::vector<std::string>> read_index(const std::filesystem::path& path) {
  const MappedFile file(path);
  refuse_lfs_pointer(file);
  require(file.bytes().size() <= max_index_size, path.string(), ": larger than the limit of ",
          max_index_size >> 20, " MiB");
  const Json index = parse_json(file.bytes(), path.string());
  std::map<std::string, std::vector<std::string>> shards;
  reading_json(path.string(), [&] {
    for (const auto& [tensor, shard] : index.at("weight_map").get_ref<const Json::object_t&>()) {
      shards[shard.get<std::string>()].push_back(tensor);
    }
  });
  constexpr std::string_view forbidden("/\\\n\r\0", 5);
  for (const auto& [shard, tensors] : shards) {
    require(!shard.empty() && shard != "." && shard != ".." &&
                shard.find_first_of(forbidden) == std::string::npos,
            path.string(), ": the shard ", in_quotes(shard), " is not a file beside the index");
  }
  return shards;
}

}  // namespace legere::detail::weight_files

// ==== legere/checkpoint/weights.hpp
// The tensors of a checkpoint folder, by name. Opening checks the files' structure and reads no tensor.

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace legere {
namespace detail::weight_files {

using TensorsByName = std::map<std::string, StoredTensor, std::less<>>;

/// Checkpoints converted from TensorFlow call a norm's weight gamma and its bias beta.
inline std::string modern_name(const std::string& name) {
  const std::string owner = name.substr(0, name.rfind('.'));
  if (name.ends_with(".gamma")) return owner + ".weight";
  if (name.ends_with(".beta")) return owner + ".bias";
  return name;
}

inline TensorsByName read_weight_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  refuse_lfs_pointer(*file);
  TensorsByName tensors;
  try {
    const auto parse = path.extension() == ".safetensors" ? parse_safetensors : parse_torch;
    for (TensorLayout& layout : parse(file->bytes())) {
      const std::string name = modern_name(layout.name);
      require(tensors.try_emplace(name, file, std::move(layout)).second, "two tensors are named ",
              in_quotes(name));
    }
  } catch (const Error& error) {
    // The JSON parser quotes the last token, which may be the whole header.
    fail(path.string(), ": ", std::string_view(error.what()).substr(0, 1000));
  }
  file->release(file->bytes());  // The system maps the pages around each header that was read.
  return tensors;
}

inline TensorsByName read_shards(const std::filesystem::path& index) {
  TensorsByName tensors;
  for (const auto& [shard, names] : read_index(index)) {
    const std::filesystem::path path = index.parent_path() / shard;
    TensorsByName in_shard = read_weight_file(path);
    for (const std::string& name : names) {
      auto tensor = in_shard.extract(modern_name(name));
      require(!tensor.empty(), path.native(), ": lacks tensor ", in_quotes(name),
              ", which the index puts there");
      require(tensors.insert(std::move(tensor)).inserted, index.native(), ": two tensors are named ",
              in_quotes(modern_name(name)));
    }
  }
  return tensors;
}

inline std::filesystem::path find_weight_file(const std::filesystem::path& folder) {
  std::error_code ignored;
  require(std::filesystem::is_directory(folder, ignored), folder.string(), ": no such folder");
  for (const std::string_view name : weight_file_names) {
    // A broken link counts, so that it is reported rather than passed over.
    if (std::filesystem::exists(std::filesystem::symlink_status(folder / name, ignored)))
      return folder / name;
  }
  fail(folder.string(), ": has no ", any_weight_file);
}

}  // namespace detail::weight_files

/// Immutable and cheap to copy. The files stay mapped while a copy lives, and must not be changed in place.
class Weights {
 public:
  static Weights open(const std::filesystem::path& folder) {
    return open_file(detail::weight_files::find_weight_file(folder));
  }

  /// A weights file, or the index of several.
  static Weights open_file(const std::filesystem::path& source) {
    namespace files = detail::weight_files;
    return Weights(
        {source, files::is_index(source) ? files::read_shards(source) : files::read_weight_file(source)});
  }

  /// Null if there is none. Names are as stored, but a final .gamma reads .weight and a final .beta .bias.
  const StoredTensor* find(std::string_view name) const {
    const auto found = contents_->tensors.find(name);
    return found == contents_->tensors.end() ? nullptr : &found->second;
  }

  /// Sorted.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(contents_->tensors.size());
    for (const auto& [name, tensor] : contents_->tensors) names.push_back(name);
    return names;
  }

  /// The weights file, or the index of the shards.
  const std::filesystem::path& source() const { return contents_->source; }

 private:
  struct Contents {
    std::filesystem::path source;
    detail::weight_files::TensorsByName tensors;
  };

  explicit Weights(Contents contents) : contents_(std::make_shared<const Contents>(std::move(contents))) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace legere

// ==== legere/checkpoint/safetensors_writer.hpp
// Writing fp32 tensors as a safetensors file that transformers loads.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace legere {

struct TensorToWrite {
  std::string name{};
  std::vector<std::int64_t> shape{};
  std::function<void(std::span<float>)> fill{};  ///< Writes every element, in row-major order.
};

/// Holds one tensor in memory at a time, and calls each `fill` once, in order. The file appears whole or not
/// at all, and a Weights that maps the file it replaces keeps its old values.
inline void write_safetensors(const std::filesystem::path& file, const std::vector<TensorToWrite>& tensors) {
  namespace format = detail::weight_files;
  Json entries = {{format::metadata_key, {{"format", "pt"}}}};
  std::vector<std::size_t> sizes;
  std::size_t begin = 0;
  for (const TensorToWrite& tensor : tensors) {
    require(!entries.contains(tensor.name), file.string(), ": the name ", detail::in_quotes(tensor.name),
            " is used twice");
    sizes.push_back(static_cast<std::size_t>(format::count_elements(tensor.name, tensor.shape)));
    const std::size_t end = begin + sizes.back() * sizeof(float);
    entries[tensor.name] = {{"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
    begin = end;
  }

  // The format lets the header end in spaces. They put the data on a cache line.
  constexpr std::size_t alignment = 64;
  std::string header = reading_json(file.string(), [&] { return entries.dump(); });
  header.append(alignment - (sizeof(std::uint64_t) + header.size()) % alignment, ' ');
  const std::uint64_t header_size = header.size();

  AtomicFile out(file);
  out.write({reinterpret_cast<const char*>(&header_size), sizeof(header_size)});
  out.write(header);
  std::vector<float> values;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    values.assign(sizes[i], 0.0F);
    tensors[i].fill(values);
    if (!values.empty()) out.write({reinterpret_cast<const char*>(values.data()), sizes[i] * sizeof(float)});
  }
  out.commit();
}

}  // namespace legere

// ==== legere/train/parameter_files.hpp
// A model's parameters to and from a weights file, under the names that a checkpoint gives them.

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

namespace legere {

/// `prefix` goes before each name, so that one file can hold several sets of values.
inline void add_parameters(std::vector<TensorToWrite>& tensors, const nn::ParameterTable& table,
                           const nn::ValueSource& values, const std::string& prefix = "") {
  for (nn::ParameterId id = 0; id < table.size(); ++id) {
    Index first = 0;
    for (const std::string& name : table[id].names) {
      tensors.push_back({prefix + name, table[id].stored_shape(),
                         [values, id, first](std::span<float> out) { values(id, first, out); }});
      first += table[id].part_size();
    }
  }
}

/// Calls `read(part, first, piece)` on each piece of `out` that lies in one of the parameter's named parts.
template <class Read>
void for_each_part(const nn::Parameter& parameter, Index first, std::span<float> out, const Read& read) {
  while (!out.empty()) {
    const Index within = first % parameter.part_size();
    const auto piece = out.first(std::min(std::ssize(out), parameter.part_size() - within));
    read(static_cast<std::size_t>(first / parameter.part_size()), within, piece);
    first += std::ssize(piece);
    out = out.subspan(piece.size());
  }
}

/// A tensor is read from front to back, and its pages are of no use after that.
inline void read_once(const StoredTensor& tensor, Index first, std::span<float> out) {
  tensor.read(first, out);
  if (first + std::ssize(out) == tensor.size()) tensor.release();
}

/// What `add_parameters` wrote. The result must not outlive the table.
inline nn::ValueSource stored_parameters(const Weights& weights, const nn::ParameterTable& table,
                                         const std::string& prefix = "") {
  return [weights, &table, prefix](nn::ParameterId id, Index first, std::span<float> out) {
    for_each_part(table[id], first, out, [&](std::size_t part, Index within, std::span<float> piece) {
      const std::string name = prefix + table[id].names[part];
      const StoredTensor* tensor = weights.find(name);
      require(tensor != nullptr && tensor->shape() == table[id].stored_shape(), weights.source().string(),
              ": lacks ", name, " in this model's shape");
      read_once(*tensor, within, piece);
    });
  };
}

}  // namespace legere

// ==== legere/pipeline/binding.hpp
// Matching a model's parameters with a checkpoint's tensors, by name and shape.

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace legere {

/// A bare encoder is saved without the family's prefix, and one with a head has it.
inline std::string stored_name(const Weights& weights, const nn::Architecture& architecture,
                               const std::string& name) {
  const std::string prefix = architecture.in_encoder("");
  return weights.find(name) == nullptr && name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

/// Whether the file's masked-LM decoder is a matrix of its own, whatever the config says about tying.
inline bool has_own_decoder(const Weights& weights, const nn::Architecture& architecture) {
  const StoredTensor* words = weights.find(stored_name(weights, architecture, architecture.word_table()));
  const StoredTensor* decoder = weights.find(architecture.masked_lm.decoder + ".weight");
  if (words == nullptr || decoder == nullptr || words->shape() != decoder->shape()) return false;
  std::vector<float> one(1 << 14);
  std::vector<float> other(one.size());
  for (Index first = 0; first < words->size() && one == other; first += std::ssize(one)) {
    const Index count = std::min(std::ssize(one), words->size() - first);
    words->read(first, std::span(one).first(count));
    decoder->read(first, std::span(other).first(count));
  }
  decoder->release();
  return one != other;
}

class Binding {
 public:
  /// Throws if a tensor of the encoder is missing, or any has the wrong shape.
  Binding(Weights weights, const nn::Model& model)
      : weights_(std::move(weights)), initial_deviation_(model.architecture().initial_deviation) {
    const nn::Architecture& architecture = model.architecture();
    const std::vector<std::string> stored = weights_.names();
    std::set<std::string> unused(stored.begin(), stored.end());
    unused.erase(stored_name(weights_, architecture, architecture.in_encoder("embeddings.position_ids")));

    for (const nn::Parameter& parameter : model.table()) {
      Bound& bound = bound_.emplace_back(Bound{parameter, {}, {}});
      for (const std::string& name : parameter.names) {
        std::string found = stored_name(weights_, architecture, name);
        if (weights_.find(found) == nullptr) found = parameter.alias;
        unused.erase(found);
        unused.erase(parameter.alias);
        bound.starts.push_back(model.table().start_of(name));
        bound.parts.push_back(weights_.find(found));
        if (bound.parts.back() != nullptr) {
          check(*bound.parts.back(), found, parameter.stored_shape());
        } else {
          require(parameter.in_head, weights_.source().string(), ": lacks the encoder's tensor ", name);
          missing_.push_back(name);
        }
      }
    }
    unused_.assign(unused.begin(), unused.end());
  }

  const std::vector<std::string>& missing() const { return missing_; }
  const std::vector<std::string>& unused() const { return unused_; }

  /// The checkpoint's own values, and for a missing tensor new ones drawn from `key`.
  nn::ValueSource source(RandomKey key) const {
    return [self = std::make_shared<const Binding>(*this), key](nn::ParameterId id, Index first,
                                                                std::span<float> out) {
      const Bound& bound = self->bound_[id];
      for_each_part(bound.parameter, first, out, [&](std::size_t part, Index within, std::span<float> piece) {
        if (bound.parts[part] != nullptr) return read_once(*bound.parts[part], within, piece);
        for (float& value : piece) value = self->new_value(bound, part, within++, key[id]);
      });
    };
  }

 private:
  struct Bound {
    nn::Parameter parameter;
    std::vector<const StoredTensor*> parts;  ///< Null where missing.
    std::vector<nn::Start> starts;
  };

  static std::string spelled(const std::vector<Index>& shape) { return "[" + comma_separated(shape) + "]"; }

  void check(const StoredTensor& tensor, const std::string& name, const std::vector<Index>& shape) const {
    if (tensor.shape() != shape) {
      fail(weights_.source().string(), ": ", name, " has shape ", spelled(tensor.shape()),
           ", but the config calls for ", spelled(shape));
    }
    require(tensor.is_floating(), weights_.source().string(), ": ", name,
            " does not hold floating-point numbers");
  }

  float new_value(const Bound& bound, std::size_t part, Index element, RandomKey key) const {
    const nn::Parameter& parameter = bound.parameter;
    if (parameter.role == nn::Role::gain) return 1;
    if (parameter.role == nn::Role::bias || bound.starts[part] == nn::Start::zero) return 0;
    if (bound.starts[part] == nn::Start::identity)
      return element / parameter.columns == element % parameter.columns ? 1 : 0;
    return static_cast<float>(initial_deviation_ * key[part * parameter.part_size() + element].normal());
  }

  Weights weights_;
  double initial_deviation_;
  std::vector<Bound> bound_;
  std::vector<std::string> missing_, unused_;
};

}  // namespace legere

// ==== legere/checkpoint/hub_settings.hpp
// The environment variables that every Hugging Face client honours.

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <string>

namespace legere::detail::hub {

/// The first of the variables that is set and not empty, else `fallback`.
inline std::string variable(std::initializer_list<const char*> names, const std::string& fallback = {}) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

inline std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

inline std::string without_blanks(const std::string& text) {
  constexpr const char* blanks = " \t\r\n";
  const std::size_t begin = text.find_first_not_of(blanks);
  return begin == std::string::npos ? "" : text.substr(begin, text.find_last_not_of(blanks) + 1 - begin);
}

inline bool flag_variable(std::initializer_list<const char*> names) {
  const std::string value = lower_case(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// A leading ~ stands for the home folder, since service and container files expand none.
inline std::filesystem::path path_variable(std::initializer_list<const char*> names,
                                           const std::filesystem::path& fallback) {
  const std::string path = variable(names, fallback.string());
  return path.starts_with("~/") ? variable({"HOME"}, ".") + path.substr(1) : path;
}

inline long seconds_variable(const char* name) {
  constexpr long one_day = 86'400;  // libcurl refuses the huge values that people set to mean "never".
  const std::string text = variable({name}, "10");
  char* end = nullptr;
  const long seconds = std::strtol(text.c_str(), &end, 10);
  require(*end == '\0' && seconds > 0, name, " must be a positive whole number of seconds");
  return std::min(seconds, one_day);
}

inline std::string read_token(const std::filesystem::path& home) {
  if (flag_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const std::filesystem::path file = path_variable({"HF_TOKEN_PATH"}, home / "token");
  // A shared HF_HOME often holds another user's token, which is no reason to refuse public models.
  if (token.empty() && ::access(file.c_str(), R_OK) == 0) token = read_file(file, std::size_t{1} << 20);
  token = without_blanks(token);
  require(token.find_first_of("\r\n") == std::string::npos, "the hub token has more than one line");
  return token;
}

struct Settings {
  std::filesystem::path cache{};
  std::string endpoint{};  ///< Without a final slash.
  std::string token{};
  std::string certificates{};  ///< A bundle file; empty for libcurl's own.
  bool offline = false;
  long lookup_seconds = 0;  ///< For the whole of a HEAD request.
  long stall_seconds = 0;   ///< For a download that receives nothing.

  static Settings from_environment() {
    const auto home =
        path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
    std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
    endpoint.erase(endpoint.find_last_not_of('/') + 1);
    return {.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
            .endpoint = endpoint,
            .token = read_token(home),
            .certificates = variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE"}),
            .offline = flag_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
            .lookup_seconds = seconds_variable("HF_HUB_ETAG_TIMEOUT"),
            .stall_seconds = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT")};
  }
};

}  // namespace legere::detail::hub

// ==== legere/checkpoint/hub_cache.hpp
// One repository's part of the hub cache, laid out as Python's huggingface_hub has it:
//
//   models--<owner>--<name>/refs/<revision>               the commit
//                           blobs/<etag>                  a file's content
//                           snapshots/<commit>/<file>     a relative link to the blob
//                           .no_exist/<commit>/<file>     the hub said that the commit has no such file
//                           .not_served/<commit>/<file>   ours alone: the endpoint that did not serve it
//   .locks/models--<owner>--<name>/<etag>.lock            held while the blob downloads

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace legere::detail::hub {

inline bool is_hex(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

inline bool is_commit(std::string_view text) { return text.size() == 40 && is_hex(text); }

struct ModelId {
  std::string repository{};  ///< "name" or "owner/name".
  std::string revision{};

  /// Nothing unless `text` is "repository" or "repository@revision" by the hub's rules, which also keep both
  /// parts from leading out of the cache.
  static std::optional<ModelId> parse(const std::string& text) {
    const std::size_t at = text.find('@');
    const ModelId id{text.substr(0, at), at == std::string::npos ? "main" : text.substr(at + 1)};
    const bool valid = is_name(id.repository, "") && std::ranges::count(id.repository, '/') <= 1 &&
                       !id.repository.contains("--") && is_name(id.revision, "+=,");
    return valid ? std::optional(id) : std::nullopt;
  }

 private:
  static bool is_name(const std::string& name, const std::string& more_characters) {
    const std::string allowed =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./" + more_characters;
    const std::string framed = "/" + name + "/";
    return name.size() <= 200 && name.find_first_not_of(allowed) == std::string::npos &&
           std::ranges::none_of(std::initializer_list<const char*>{"//", "..", "/.", "./", "/-", "-/"},
                                [&](const char* part) { return framed.contains(part); });
  }
};

/// Returns `file`, for which there is now a folder.
inline std::filesystem::path with_folder(std::filesystem::path file) {
  std::error_code error;
  std::filesystem::create_directories(file.parent_path(), error);
  require(!error, file.parent_path().string(), ": cannot create the folder: ", error.message());
  return file;
}

/// Follows links, so a snapshot whose blob was deleted does not have the file.
inline bool is_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

class Cache {
 public:
  Cache(const std::filesystem::path& root, const ModelId& id) : revision_(id.revision) {
    std::string name = "models--" + id.repository;
    if (const std::size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
    folder_ = root / name;
    locks_ = root / ".locks" / name;
  }

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  std::filesystem::path lock(const std::string& etag) const { return locks_ / (etag + ".lock"); }

  /// The commit that the revision named when it was last looked up; empty if it never was.
  std::string known_commit() const {
    if (is_commit(revision_)) return revision_;
    const std::string commit = read_note(folder_ / "refs" / revision_);
    return is_commit(commit) ? commit : "";
  }

  void note_commit(const std::string& commit) const {
    if (known_commit() != commit) write_note(folder_ / "refs" / revision_, commit);
  }

  bool is_known_absent(const std::string& commit, const std::string& file,
                       const std::string& endpoint) const {
    return is_file(folder_ / ".no_exist" / commit / file) ||
           read_note(folder_ / ".not_served" / commit / file) == endpoint;
  }

  void note_absent(const std::string& commit, const std::string& file) const {
    write_note(folder_ / ".no_exist" / commit / file, "");
  }

  /// A mirror's bare 403 or 404 says nothing of the repository, so no other client or endpoint may rely on
  /// it.
  void note_not_served(const std::string& commit, const std::string& file,
                       const std::string& endpoint) const {
    write_note(folder_ / ".not_served" / commit / file, endpoint);
  }

  void link(const std::string& commit, const std::string& file, const std::string& etag) const {
    const std::filesystem::path target = with_folder(snapshot(commit) / file);
    const std::filesystem::path temporary = temporary_sibling(blob(etag));
    std::error_code error;
    std::filesystem::create_symlink("../../blobs/" + etag, temporary, error);
    if (error) std::filesystem::copy_file(blob(etag), temporary, error);  // Some file systems have no links.
    if (!error) std::filesystem::rename(temporary, target, error);
    require(!error, target.string(), ": cannot write: ", error.message());
  }

 private:
  static std::string read_note(const std::filesystem::path& file) {
    return is_file(file) ? without_blanks(read_file(file, std::size_t{1} << 20)) : "";
  }

  /// Notes only save requests, and a read-only cache must still serve, so failing to write one is no error.
  static bool write_note(const std::filesystem::path& file, std::string_view text) {
    try {
      write_file(with_folder(file), text);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  std::string revision_;
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

/// The hub could not be reached or would not answer, so the cache may stand in for it.
class Unavailable : public Error {
 public:
  using Error::Error;
};

}  // namespace legere::detail::hub

// ==== legere/checkpoint/hub_blob.hpp
// A file on its way into the hub cache. One process at a time writes it, a later one continues where an
// earlier one stopped, and it takes its name only once its size and hash are right.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#ifdef LEGERE_WITH_OPENSSL
#include <openssl/evp.h>
#endif

#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace legere::detail::hub {

using weight_files::Descriptor;

/// The lock that Python's filelock takes, held until the result is destroyed.
inline std::unique_ptr<Descriptor> lock_file(const std::filesystem::path& path,
                                             const std::function<void()>& while_waiting) {
  for (;;) {
    auto file = std::make_unique<Descriptor>(with_folder(path), O_RDWR | O_CREAT);
    if (::flock(file->number(), LOCK_EX | LOCK_NB) == 0) {
      if (file->status().st_nlink > 0)
        return file;  // Else its last holder removed it, and it guards nothing.
    } else if (errno != EWOULDBLOCK) {
      fail_with_errno(path, "cannot lock");
    }
    while_waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

inline std::optional<std::uint64_t> size_on_disk(const std::filesystem::path& path) {
  std::error_code error;
  const std::uint64_t size = std::filesystem::file_size(path, error);
  return error ? std::nullopt : std::optional(size);
}

#ifdef LEGERE_WITH_OPENSSL
/// The hub's etag is a large file's SHA-256, or a small one's SHA-1 as a git blob. A mirror's etag of any
/// other length cannot be checked.
inline bool matches_etag(const std::filesystem::path& path, std::uint64_t size, const std::string& etag) {
  const bool git_blob = etag.size() == 40;
  if (!git_blob && etag.size() != 64) return true;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require(hash && EVP_DigestInit_ex(hash.get(), git_blob ? EVP_sha1() : EVP_sha256(), nullptr) == 1,
          "OpenSSL cannot compute hashes");
  const std::string prefix = git_blob ? "blob " + std::to_string(size) + '\0' : "";
  EVP_DigestUpdate(hash.get(), prefix.data(), prefix.size());
  const Descriptor file(path, O_RDONLY);
  std::vector<char> block(std::size_t{1} << 18);
  while (const ssize_t count = ::read(file.number(), block.data(), block.size())) {
    if (count < 0) fail_with_errno(path, "cannot read");
    EVP_DigestUpdate(hash.get(), block.data(), static_cast<std::size_t>(count));
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr);
  for (std::size_t i = 0; i < etag.size() / 2; ++i) {
    if (digest[i] != std::stoi(etag.substr(2 * i, 2), nullptr, 16)) return false;
  }
  return true;
}
#else
inline bool matches_etag(const std::filesystem::path& /*path*/, std::uint64_t /*size*/,
                         const std::string& /*etag*/) {
  return true;
}
#endif

/// The caller holds the blob's lock.
class PartialBlob {
 public:
  static std::filesystem::path path_for(const std::filesystem::path& blob) {
    return blob.string() + ".incomplete";
  }

  explicit PartialBlob(std::filesystem::path blob)
      : blob_(std::move(blob)),
        path_(with_folder(path_for(blob_))),
        file_(path_, O_WRONLY | O_CREAT | O_APPEND),
        size_(static_cast<std::uint64_t>(file_.status().st_size)) {}

  std::uint64_t size() const { return size_; }

  void append(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t count = ::write(file_.number(), bytes.data(), bytes.size());
      if (count < 0) fail_with_errno(path_, "cannot write");
      bytes.remove_prefix(static_cast<std::size_t>(count));
      size_ += static_cast<std::uint64_t>(count);
    }
  }

  void clear() {
    if (::ftruncate(file_.number(), 0) != 0) fail_with_errno(path_, "cannot write");
    size_ = 0;
  }

  /// Gives the blob its name, or discards the content and returns false if that name is not its hash.
  bool commit() {
    if (!matches_etag(path_, size_, blob_.filename().string())) {
      clear();
      return false;
    }
    if (::fsync(file_.number()) != 0 || std::rename(path_.c_str(), blob_.c_str()) != 0) {
      fail_with_errno(blob_, "cannot write");
    }
    return true;
  }

 private:
  std::filesystem::path blob_;
  std::filesystem::path path_;
  Descriptor file_;
  std::uint64_t size_;
};

}  // namespace legere::detail::hub

// ==== legere/checkpoint/hub_http.hpp
// HTTP for the hub client, over libcurl. Redirects are followed here, so that each hop is judged by itself:
// the token goes only to the endpoint's own scheme, host and port.

#ifdef LEGERE_WITH_CURL

#include <curl/curl.h>

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace legere::detail::hub {

struct FreeCurl {
  void operator()(CURL* handle) const { curl_easy_cleanup(handle); }
  void operator()(CURLU* url) const { curl_url_cleanup(url); }
  void operator()(curl_slist* list) const { curl_slist_free_all(list); }
  void operator()(char* text) const { curl_free(text); }
};

inline std::string take_curl_text(char* text) {
  const std::unique_ptr<char, FreeCurl> owner(text);
  return text != nullptr ? text : "";
}

struct Url {
  std::string scheme{};  ///< Empty if the text is no URL.
  std::string host{};
  std::string port{};

  static Url parse(const std::string& text) {
    const std::unique_ptr<CURLU, FreeCurl> url(curl_url());
    if (curl_url_set(url.get(), CURLUPART_URL, text.c_str(), 0) != CURLUE_OK) return {};
    const auto part = [&](CURLUPart which) {
      char* value = nullptr;
      curl_url_get(url.get(), which, &value, CURLU_DEFAULT_PORT);
      return lower_case(take_curl_text(value));
    };
    return {part(CURLUPART_SCHEME), part(CURLUPART_HOST), part(CURLUPART_PORT)};
  }

  friend bool operator==(const Url&, const Url&) = default;
};

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers{};  ///< By lower-case name.
  std::string redirect{};                        ///< The absolute URL that a redirect leads to.
  std::string failure{};                         ///< Why the exchange broke off, if it did.

  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }

  std::optional<std::uint64_t> number(const std::string& name) const {
    const std::string text = header(name);
    std::uint64_t value = 0;
    const bool read = std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc();
    return read ? std::optional(value) : std::nullopt;
  }

  bool has_content() const { return status == 200 || status == 206; }
  bool is_worth_retrying() const {
    return !failure.empty() || status == 408 || status == 429 || status >= 500;
  }
};

/// Keeps its connections open between requests.
class Http {
 public:
  /// Gets the body of a 200 or 206 response piece by piece. What it throws ends the request.
  using Receive = std::function<void(const Response&, std::string_view)>;

  explicit Http(Settings settings)
      : settings_(std::move(settings)), origin_(Url::parse(settings_.endpoint)), handle_(curl_easy_init()) {
    require(handle_ != nullptr, "cannot start libcurl");
    require(origin_.scheme == "https" || origin_.scheme == "http",
            "HF_ENDPOINT must be an http or https URL");
  }

  std::string escape(const std::string& text) const {
    return take_curl_text(curl_easy_escape(handle_.get(), text.c_str(), static_cast<int>(text.size())));
  }

  /// Stops at a redirect to a storage host, because it is the hub's own answer that describes the file.
  Response head(const std::string& path) { return follow(path, 0, {}); }

  /// Asks for the bytes from `offset` on. A server may ignore that, and answer 200 with them all.
  Response get(const std::string& path, std::uint64_t offset, const Receive& receive) {
    return follow(path, offset, receive);
  }

 private:
  struct Exchange {
    CURL* handle;
    const Receive* receive;
    Response response{};
    std::exception_ptr thrown{};  ///< No exception may pass through libcurl.
  };

  Response follow(const std::string& path, std::uint64_t offset, const Receive& receive) {
    constexpr int max_redirects = 20;
    std::string url = settings_.endpoint + path;
    for (int hop = 0; hop <= max_redirects; ++hop) {
      Response response = send(url, offset, receive);
      if (response.redirect.empty()) return response;
      const Url next = Url::parse(response.redirect);
      if (next.scheme != "https" && next.scheme != origin_.scheme) {
        throw Unavailable(concat(origin_.host, " redirects to a URL that is not https"));
      }
      const bool on_hub = next.host == origin_.host || next.host == "huggingface.co" || next.host == "hf.co";
      if (!receive && !on_hub) return response;
      url = response.redirect;
    }
    throw Unavailable(concat(origin_.host, " redirects more than ", max_redirects, " times"));
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    const CURLcode code = curl_easy_setopt(handle_.get(), option, value);
    require(code == CURLE_OK, "libcurl refuses option ", option, ": ", curl_easy_strerror(code));
  }

  Response send(const std::string& url, std::uint64_t offset, const Receive& receive) {
    Exchange exchange{handle_.get(), &receive};
    std::array<char, CURL_ERROR_SIZE> message{};
    // With compression, the size and the etag would not be the file's.
    const std::unique_ptr<curl_slist, FreeCurl> headers(
        curl_slist_append(nullptr, "Accept-Encoding: identity"));
    if (!settings_.token.empty() && Url::parse(url) == origin_) {
      curl_slist_append(headers.get(), ("Authorization: Bearer " + settings_.token).c_str());
    }
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_HTTPHEADER, headers.get());
    set(CURLOPT_USERAGENT, "legere");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_ERRORBUFFER, message.data());
    set(CURLOPT_HEADERFUNCTION, on_header);
    set(CURLOPT_HEADERDATA, &exchange);
    set(CURLOPT_WRITEFUNCTION, on_body);
    set(CURLOPT_WRITEDATA, &exchange);
    if (!settings_.certificates.empty()) set(CURLOPT_CAINFO, settings_.certificates.c_str());
    if (offset > 0) set(CURLOPT_RANGE, (std::to_string(offset) + "-").c_str());
    if (receive) {
      set(CURLOPT_CONNECTTIMEOUT, settings_.stall_seconds);
      set(CURLOPT_LOW_SPEED_TIME, settings_.stall_seconds);
      set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    } else {
      set(CURLOPT_NOBODY, 1L);
      set(CURLOPT_TIMEOUT, settings_.lookup_seconds);
    }

    const CURLcode code = curl_easy_perform(handle_.get());
    Response& response = exchange.response;
    const char* redirect = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &response.status);
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response.redirect = redirect;
    if (code != CURLE_OK) response.failure = message[0] != '\0' ? message.data() : curl_easy_strerror(code);
    curl_easy_reset(handle_.get());  // The options point into this frame.
    if (exchange.thrown) std::rethrow_exception(exchange.thrown);
    return response;
  }

  static std::size_t on_header(char* data, std::size_t /*one*/, std::size_t size, void* state) noexcept {
    auto& headers = static_cast<Exchange*>(state)->response.headers;
    const std::string line(data, size);
    if (line.starts_with("HTTP/")) {
      headers.clear();  // They belonged to a proxy's or an interim response.
    } else if (const std::size_t colon = line.find(':'); colon != std::string::npos) {
      headers[lower_case(line.substr(0, colon))] = without_blanks(line.substr(colon + 1));
    }
    return size;
  }

  static std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, void* state) noexcept {
    Exchange& exchange = *static_cast<Exchange*>(state);
    curl_easy_getinfo(exchange.handle, CURLINFO_RESPONSE_CODE, &exchange.response.status);
    try {
      if (exchange.response.has_content()) (*exchange.receive)(exchange.response, {data, size});
      return size;
    } catch (...) {
      exchange.thrown = std::current_exception();
      return 0;
    }
  }

  Settings settings_;
  Url origin_;
  std::unique_ptr<CURL, FreeCurl> handle_;
};

}  // namespace legere::detail::hub

#endif

// ==== legere/checkpoint/hub_client.hpp
// Fetching one repository's files from the hub into the cache.
//
// HEAD <endpoint>/<repository>/resolve/<revision>/<file> tells the commit and the file's etag and size; GET
// of the same URL brings the content.

#ifdef LEGERE_WITH_CURL

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace legere::detail::hub {

/// Tries in a row that bring nothing new, before a request is given up.
inline constexpr int max_attempts = 3;

inline void pause_after(int failures) {
  std::this_thread::sleep_for(std::chrono::milliseconds(100) * (failures * failures * failures));
}

class Client {
 public:
  /// Finds the commit that the revision names. That takes one request, or none if it is a commit already.
  Client(const Settings& settings, const ModelId& id, ProgressCallback on_progress)
      : endpoint_(settings.endpoint.substr(settings.endpoint.rfind('@') + 1)),
        repository_(id.repository),
        cache_(settings.cache, id),
        http_(settings),
        on_progress_(std::move(on_progress)),
        commit_(id.revision) {
    if (is_commit(commit_)) return;
    // With a copy in the cache, a hub that is down should cost as little time as it can.
    const Response response = look_up(id.revision, config, cache_.known_commit().empty() ? max_attempts : 1);
    commit_ = describe(config, response).commit;
  }

  const std::string& commit() const { return commit_; }

  /// Brings `file` into the commit's snapshot. False if the repository does not have it.
  bool fetch(const std::string& file) {
    if (is_file(cache_.snapshot(commit_) / file)) return true;
    if (cache_.is_known_absent(commit_, file, endpoint_)) return false;
    const Response response = look_up(commit_, file, max_attempts);
    const std::string code = response.header("x-error-code");
    if (code == "EntryNotFound" && response.header("x-repo-commit") == commit_) {
      cache_.note_absent(commit_, file);
      return false;
    }
    const bool refused = (response.status == 403 || response.status == 404) && file != config;
    if (refused && (code.empty() || code == "EntryNotFound")) {
      not_served_.push_back(file);
      return false;
    }
    const Remote remote = describe(file, response);
    if (remote.commit != commit_)
      throw Unavailable(concat(endpoint_, " sent ", file, " from another commit"));
    download(remote);
    cache_.link(commit_, file, remote.etag);
    return true;
  }

  /// Called once all files are in. Until then the revision keeps naming its last complete snapshot, and a
  /// refusal may yet prove to be a mirror's bad moment.
  void finish() const {
    for (const std::string& file : not_served_) cache_.note_not_served(commit_, file, endpoint_);
    cache_.note_commit(commit_);
  }

 private:
  struct Remote {
    std::string file;
    std::string commit;
    std::string etag;
    std::optional<std::uint64_t> size;
  };

  static constexpr const char* config = "config.json";  ///< The one file that every checkpoint has.

  std::string path_of(const std::string& revision, const std::string& file) const {
    return concat("/", repository_, "/resolve/", http_.escape(revision), "/", http_.escape(file));
  }

  Response look_up(const std::string& revision, const std::string& file, int attempts) {
    for (int attempt = 1;; ++attempt) {
      Response response = http_.head(path_of(revision, file));
      if (!response.is_worth_retrying() || attempt == attempts) return response;
      pause_after(attempt);
    }
  }

  [[noreturn]] void refuse(const std::string& file, const Response& response) const {
    if (!response.failure.empty()) {
      throw Unavailable(concat("cannot get ", file, " from ", endpoint_, ": ", response.failure));
    }
    const std::string code = response.header("x-error-code");
    const std::string answer = concat(endpoint_, " answered ", response.status, " for ", file);
    // These two are the hub's last word, which an old copy in the cache must not hide.
    require(code != "RevisionNotFound", repository_, ": ", answer, ": the repository has no such revision");
    require(code != "EntryNotFound", repository_, ": ", answer, ": the repository has no such file");
    if (code == "GatedRepo") {
      throw Unavailable(answer + ": the model is gated; accept its terms on the hub and set HF_TOKEN");
    }
    if (code == "RepoNotFound" || response.status == 401 || response.status == 403 ||
        response.status == 404) {
      throw Unavailable(answer + ": it has no such model, or shows it only to a valid HF_TOKEN");
    }
    throw Unavailable(answer);
  }

  Remote describe(const std::string& file, const Response& response) const {
    const bool redirected = !response.redirect.empty();
    if (!response.failure.empty() || (response.status != 200 && !redirected)) refuse(file, response);
    Remote remote{file, response.header("x-repo-commit"), response.header("x-linked-etag"),
                  response.number("x-linked-size")};
    if (remote.etag.empty()) remote.etag = response.header("etag");
    if (remote.etag.starts_with("W/")) remote.etag.erase(0, 2);
    std::erase(remote.etag, '"');
    if (!remote.size && !redirected) remote.size = response.number("content-length");
    // Both become paths.
    if (!is_commit(remote.commit) || !is_hex(remote.etag) || remote.etag.size() > 128) {
      throw Unavailable(
          concat(endpoint_, " gave no valid commit and etag for ", file, "; is it a model hub?"));
    }
    return remote;
  }

  void report(const Remote& remote, std::uint64_t done, const std::string& remark = {}) const {
    if (on_progress_)
      on_progress_({remote.file, done, remote.size.value_or(0), Progress::Unit::bytes, remark});
  }

  bool is_cached(const Remote& remote) const {
    const std::optional<std::uint64_t> size = size_on_disk(cache_.blob(remote.etag));
    return size && remote.size.value_or(*size) == *size;
  }

  void download(const Remote& remote) {
    if (is_cached(remote)) return;
    const std::filesystem::path blob = cache_.blob(remote.etag);
    const auto lock = lock_file(cache_.lock(remote.etag), [&] {
      report(remote, size_on_disk(PartialBlob::path_for(blob)).value_or(0), "waiting for another download");
    });
    if (!is_cached(remote)) {
      PartialBlob partial(blob);
      const bool inherited = partial.size() > 0;
      transfer(remote, partial);
      bool intact = partial.commit();
      if (!intact && inherited) {  // A crash may have damaged what an earlier run left.
        transfer(remote, partial);
        intact = partial.commit();
      }
      require(intact, repository_, ": ", remote.file, " arrived damaged from ", endpoint_,
              ": its hash is not the one announced");
    }
    report(remote, size_on_disk(blob).value_or(0));
  }

  /// Asks again for as long as each try gets further than those before it.
  void transfer(const Remote& remote, PartialBlob& partial) {
    if (partial.size() > remote.size.value_or(0)) partial.clear();
    report(remote, partial.size());
    std::uint64_t furthest = partial.size();
    for (int failures = 0; partial.size() != remote.size;) {
      Response response = request_rest(remote, partial);
      if (response.has_content() && response.failure.empty()) {
        if (partial.size() == remote.size.value_or(partial.size())) return;
        response.failure = concat("only ", partial.size(), " of ", remote.size.value_or(0), " bytes arrived");
      }
      failures = partial.size() > furthest ? 0 : failures + 1;
      furthest = std::max(furthest, partial.size());
      if (!response.is_worth_retrying() || failures == max_attempts) refuse(remote.file, response);
      pause_after(failures);
    }
  }

  Response request_rest(const Remote& remote, PartialBlob& partial) {
    constexpr std::uint64_t report_every = std::uint64_t{1} << 18;
    bool first = true;
    const auto receive = [&](const Response& response, std::string_view bytes) {
      if (std::exchange(first, false)) {
        if (response.status == 200) partial.clear();
        require(
            response.status == 200 ||
                response.header("content-range").starts_with("bytes " + std::to_string(partial.size()) + "-"),
            repository_, ": ", endpoint_, " sent the wrong part of ", remote.file);
      }
      const std::uint64_t before = partial.size();
      if (remote.size && bytes.size() > *remote.size - before) {
        partial.clear();
        fail(repository_, ": ", endpoint_, " sent more of ", remote.file, " than the ", *remote.size,
             " bytes announced");
      }
      partial.append(bytes);
      if (partial.size() / report_every > before / report_every && partial.size() != remote.size) {
        report(remote, partial.size());
      }
    };
    return http_.get(path_of(commit_, remote.file), partial.size(), receive);
  }

  std::string endpoint_;  ///< For messages and notes, so without any user and password.
  std::string repository_;
  Cache cache_;
  Http http_;
  ProgressCallback on_progress_;
  std::string commit_;
  std::vector<std::string> not_served_;
};

}  // namespace legere::detail::hub

#endif

// ==== legere/checkpoint/hub.hpp
// From what a user calls a model, a folder or a hub id, to a folder that holds its files.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace legere {

enum class CheckpointFiles : std::uint8_t { all, without_weights };

namespace detail::hub {

/// Asks `obtain` to put each file of a checkpoint into `snapshot`. Returns what could not be had, or "".
/// Optional files come first, so that a snapshot whose download was cut off never passes for complete.
inline std::string gather(const std::filesystem::path& snapshot, CheckpointFiles files,
                          const std::function<bool(const std::string&)>& obtain) {
  if (!obtain("config.json")) return "config.json";
  for (const char* optional :
       {"legere.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}) {
    obtain(optional);
  }
  if (!obtain("tokenizer.json") && !obtain("vocab.txt") && !(obtain("vocab.json") && obtain("merges.txt"))) {
    return "tokenizer.json, vocab.txt or vocab.json with merges.txt";
  }
  if (files == CheckpointFiles::without_weights) return "";
  for (const std::string_view name : weight_files::weight_file_names) {
    if (!obtain(std::string(name))) continue;
    if (weight_files::is_index(name)) {
      for (const auto& [shard, tensors] : weight_files::read_index(snapshot / name)) {
        if (!obtain(shard)) return shard;
      }
    }
    return "";
  }
  return std::string(weight_files::any_weight_file);
}

inline std::filesystem::path from_hub([[maybe_unused]] const Settings& settings,
                                      [[maybe_unused]] const ModelId& id,
                                      [[maybe_unused]] CheckpointFiles files,
                                      [[maybe_unused]] const ProgressCallback& on_progress) {
  if (settings.offline) throw Unavailable("offline mode (HF_HUB_OFFLINE) forbids a download");
#ifdef LEGERE_WITH_CURL
  Client client(settings, id, on_progress);
  std::filesystem::path snapshot = Cache(settings.cache, id).snapshot(client.commit());
  const std::string missing =
      gather(snapshot, files, [&](const std::string& file) { return client.fetch(file); });
  require(missing.empty(), id.repository, ": the hub has no ", missing, " for this model");
  client.finish();
  return snapshot;
#else
  throw Unavailable("this build cannot download, as it was made without libcurl (LEGERE_WITH_CURL)");
#endif
}

/// `cause` says why the hub could not serve.
inline std::filesystem::path from_cache(const std::string& name, const Cache& cache, CheckpointFiles files,
                                        std::string_view cause) {
  const std::string commit = cache.known_commit();
  require(!commit.empty(), name, ": no such folder exists; as a hub id it is not in the cache, and ", cause);
  std::filesystem::path snapshot = cache.snapshot(commit);
  const std::string missing =
      gather(snapshot, files, [&](const std::string& file) { return is_file(snapshot / file); });
  require(missing.empty(), name, ": ", snapshot.string(), " has no ", missing, ", and ", cause);
  return snapshot;
}

}  // namespace detail::hub

/// Returns an existing folder as it is. Any other name is a hub id, "owner/name" or "owner/name@revision",
/// and gives that model's snapshot in the hub cache, after downloading the files that it lacks. When the hub
/// cannot be reached, the snapshot last used serves.
inline std::filesystem::path resolve_checkpoint(const std::string& folder_or_id,
                                                const ProgressCallback& on_progress = {},
                                                CheckpointFiles files = CheckpointFiles::all) {
  namespace hub = detail::hub;
  require(!folder_or_id.empty(), "the model's name is empty; give a folder or a hub id");
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(folder_or_id, error);
  if (std::filesystem::is_directory(status)) return folder_or_id;
  require(!std::filesystem::exists(status), folder_or_id, ": is a file; give the checkpoint's folder");
  const std::optional<hub::ModelId> id = hub::ModelId::parse(folder_or_id);
  if (!id) {
    require(std::filesystem::status_known(status), folder_or_id, ": cannot open: ", error.message());
    fail(folder_or_id, ": no such folder exists");
  }

  const auto settings = hub::Settings::from_environment();
  try {
    return hub::from_hub(settings, *id, files, on_progress);
  } catch (const hub::Unavailable& cause) {
    return hub::from_cache(folder_or_id, hub::Cache(settings.cache, *id), files, cause.what());
  }
}

}  // namespace legere

// ==== legere/pipeline/checkpoint.hpp
// A checkpoint folder, opened: its config, legere's own settings, its tokenizer and its mapped weights.

#include <filesystem>
#include <string>

namespace legere {

inline constexpr const char* settings_file = "legere.json";
inline constexpr int settings_format = 1;

struct Checkpoint {
  std::string name;  ///< As the user gave it.
  Config config;
  Config settings;  ///< Empty unless legere saved the model.
  Tokenizer tokenizer;
  Weights weights;

  static Checkpoint open(const std::string& folder_or_id, const ProgressCallback& on_progress = {}) {
    const std::filesystem::path folder = resolve_checkpoint(folder_or_id, on_progress);
    const Config config(folder / "config.json");
    const Config settings =
        std::filesystem::exists(folder / settings_file) ? Config(folder / settings_file) : Config();
    settings.require_format(settings_format);
    return {folder_or_id, config, settings, Tokenizer::load(folder), Weights::open(folder)};
  }

  /// Settings saved for the other task say nothing about this one.
  Config settings_for(Task task) const {
    return settings.get<std::string>("task", "") == name_of(task) ? settings : Config();
  }
};

}  // namespace legere

// ==== legere/task/batch_logits.hpp
// A batch's logits on their way from the device, which may still be computing them, to the host.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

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

// ==== legere/task/packing.hpp
// Sequences laid end to end as one batch, and sent to the device in one piece.

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace legere {

class PackedBatch {
 public:
  /// The parts of the model that the batch is to go through.
  enum class For : std::uint8_t { encoder, top, both };

  PackedBatch(std::span<const Sequence> sequences, const nn::Model& model, For parts) {
    const bool gathers =
        std::ranges::any_of(sequences, [](const Sequence& one) { return !one.copies.empty(); });
    for (const Sequence& sequence : sequences) {
      const Strand trunk = sequence.trunk();
      for (const Strand& strand : sequence.copies.empty() ? std::span(&trunk, 1) : std::span(sequence.copies))
        add_read(strand, parts != For::encoder && !sequence.continues);
      if (parts == For::top) continue;
      if (gathers) add_keys(sequence);
      add_tokens(sequence, trunk, model.architecture());
      for (const Strand& copy : sequence.copies) add_tokens(sequence, copy, model.architecture());
    }
    for (std::size_t first = 0, end = 0; parts != For::encoder && model.fuses() && first < sequences.size();
         first = end) {
      for (++end; end < sequences.size() && sequences[end].continues;) ++end;
      add_windows(first, end);
    }
  }

  Index read_count() const { return std::ssize(read_.entries); }

  nn::Batch upload(const Device& device, nn::Arena& arena) const {
    nn::Batch batch;
    std::vector<std::pair<const Numbers*, Tensor*>> lists{{&ids_, &batch.ids},
                                                          {&positions_, &batch.positions},
                                                          {&types_, &batch.types},
                                                          {&across_rows_, &batch.across_rows}};
    if (read_rows_.size() < ids_.size()) lists.emplace_back(&read_rows_, &batch.read_rows);
    const auto place = [&](const Layout& layout, Segments& segments, Tensor& entries) {
      segments.longest = layout.longest;
      lists.emplace_back(&layout.offsets, &segments.offsets);
      lists.emplace_back(&layout.entries, &entries);
    };
    for (const auto& [layout, placed] : {std::pair{&tokens_, &batch.tokens},
                                         {&read_, &batch.read},
                                         {&sequences_, &batch.sequences},
                                         {&across_, &batch.across},
                                         {&fused_, &batch.fused}}) {
      place(*layout, placed->segments, placed->identities);
    }
    if (!keys_.entries.empty()) {
      place(keys_, batch.keys.segments, batch.keys.rows);
      place(read_keys_, batch.read_keys.segments, batch.read_keys.rows);
    }

    Numbers all;
    for (const auto& [numbers, placed] : lists) all.append_range(*numbers);
    const Tensor room = arena.take(DType::int32, 1, std::ssize(all));
    device.upload(host_tensor(all), room);
    Index first = 0;
    for (const auto& [numbers, placed] : lists) {
      *placed = room.column_range(first, std::ssize(*numbers));
      first += placed->columns;
    }
    return batch;
  }

  /// Where each sequence's rows begin among `rows`, which came from `batch`; and where the last ends.
  std::span<const std::int32_t> offsets_of(const nn::Rows& rows, const nn::Batch& batch) const {
    return (rows.layout == &batch.sequences ? sequences_
            : rows.layout == &batch.fused   ? fused_
                                            : read_)
        .offsets;
  }

 private:
  using Numbers = std::vector<std::int32_t>;

  /// Segments of rows' identities, or of their numbers.
  struct Layout {
    Numbers offsets{0};
    Numbers entries;
    Index longest = 0;

    void add(std::int32_t entry) { entries.push_back(entry); }
    void end_segment() {
      longest = std::max(longest, std::ssize(entries) - offsets.back());
      offsets.push_back(static_cast<std::int32_t>(entries.size()));
    }
  };

  static std::int32_t identity(const Strand& strand, std::size_t token) {
    return static_cast<std::int32_t>(mix32(static_cast<std::uint32_t>(strand.key.bits + token)));
  }

  void add_read(const Strand& strand, bool has_logits) {
    require(strand.read.begin < strand.read.end && strand.read.end <= strand.tokens.size(),
            "a head must read at least one token, and only tokens of its sequence");
    for (std::size_t i = strand.read.begin; i < strand.read.end; ++i) read_.add(identity(strand, i));
    read_.end_segment();
    if (!has_logits) return;
    sequences_.add(static_cast<std::int32_t>(strand.key.bits >> 32));
    sequences_.end_segment();
  }

  void add_tokens(const Sequence& sequence, const Strand& strand, const nn::Architecture& architecture) {
    require(std::cmp_less_equal(strand.tokens.size(), architecture.max_length()), "a sequence of ",
            strand.tokens.size(), " tokens exceeds the model's limit of ", architecture.max_length());
    const auto last_type = static_cast<std::int32_t>(std::max<Index>(architecture.shape.token_types - 1, 0));
    const bool is_copy = strand.tokens.begin > 0;
    for (std::size_t i = 0; i < strand.tokens.size(); ++i) {
      if (strand.read.contains({i, i + 1})) read_rows_.push_back(static_cast<std::int32_t>(ids_.size()));
      ids_.push_back(sequence.ids[strand.tokens.begin + i]);
      positions_.push_back(static_cast<std::int32_t>(architecture.first_position + i));
      types_.push_back(is_copy || i < sequence.passage_begin ? 0
                                                             : std::min(sequence.passage_type, last_type));
      tokens_.add(identity(strand, i));
    }
    tokens_.end_segment();
  }

  /// Before the sequence's tokens are added.
  void add_keys(const Sequence& sequence) {
    const auto add = [first = ids_.size()](Layout& keys, std::initializer_list<TokenRange> ranges) {
      for (const auto [begin, end] : ranges) {
        for (std::size_t i = begin; i < end; ++i) keys.add(static_cast<std::int32_t>(first + i));
      }
      keys.end_segment();
    };
    const TokenRange trunk = sequence.trunk().tokens;
    add(keys_, {trunk});
    if (sequence.copies.empty()) add(read_keys_, {trunk});
    for (const Strand& copy : sequence.copies) {
      for (Layout* keys : {&keys_, &read_keys_})
        add(*keys, {copy.tokens, {sequence.passage_begin, trunk.end}});
    }
  }

  /// The sequences from `first` up to `end` are windows of one passage, so each has as many rows that are
  /// read.
  void add_windows(std::size_t first, std::size_t end) {
    for (std::int32_t row = 0; row < read_.offsets[first + 1] - read_.offsets[first]; ++row) {
      for (std::size_t window = first; window < end; ++window) {
        across_rows_.push_back(read_.offsets[window] + row);
        across_.add(read_.entries[across_rows_.back()]);
      }
      across_.end_segment();
      fused_.add(read_.entries[read_.offsets[first] + row]);
    }
    fused_.end_segment();
  }

  Numbers ids_, positions_, types_, read_rows_, across_rows_;
  Layout tokens_, read_, sequences_, across_, fused_, keys_, read_keys_;
};

}  // namespace legere

// ==== legere/task/runner.hpp
// Runs sequences through a model: forward for their logits, and backward for a loss on them.
// A runner owns the activations' memory, so each thread has its own; the model and its values are shared.
//
// Sequences that share one loss, or whose windows are fused, may together exceed the token budget. The
// encoder then takes them in parts, and only the few rows that the head reads are kept. For the gradient,
// each part is encoded a second time. So memory depends on the budget alone.
//
// Prediction on a processor also takes a batch in parts, one for each core at a time. Cores then neither wait
// for each other after every operation, nor read what another has just written.

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace legere {

/// How a batch is cut to fit in memory. It changes the result by rounding only.
struct MicroBatching {
  Index token_budget = 0;
  bool recompute = false;  ///< Keep only each block's input for the backward pass.
};

class Runner {
 public:
  /// Receives one Logits for each sequence, each copy of a question, or each set of fused windows.
  using Reader = std::function<void(std::span<const Logits>)>;

  /// One for whole batches, and then one for each lane.
  using Arenas = std::vector<nn::Arena>;

  /// `before_pass` may throw, to stop long work soon. More `lanes` than 1 are for packed weights. `arenas`
  /// may be those of an earlier runner on the device.
  Runner(const Device& device, const nn::Model& model, std::span<const nn::ParameterViews> parameters,
         MicroBatching batching, std::function<void()> before_pass = {}, int lanes = 1,
         std::shared_ptr<Arenas> arenas = std::make_shared<Arenas>())
      : device_(&device),
        model_(&model),
        parameters_(parameters),
        batching_(batching),
        before_pass_(std::move(before_pass)),
        arenas_(std::move(arenas)) {
    arenas_->resize(1 + lanes, nn::Arena(device));
  }

  Index token_budget() const { return batching_.token_budget; }

  /// A sequence's share of the budget: its tokens, unless its logits take more memory than those.
  Index load_of(const Sequence& sequence) const {
    constexpr Index logits_per_token = 512;
    auto rows = static_cast<Index>(sequence.trunk().read.size());
    for (const Strand& copy : sequence.copies) rows += static_cast<Index>(copy.read.size());
    return std::max(std::ssize(sequence.ids), rows * model_->widest_in_head() / logits_per_token);
  }

  /// A forward pass that returns without waiting for the device.
  BatchLogits start(std::span<const Sequence> sequences, const std::optional<nn::Noise>& noise) {
    return run(sequences, noise, nullptr);
  }

  /// `differentiate` fills in the logits' gradients, which then add to those of the parameters.
  void forward_backward(std::span<const Sequence> sequences, const std::optional<nn::Noise>& noise,
                        const Reader& differentiate) {
    run(sequences, noise, &differentiate);
  }

 private:
  using Part = std::span<const Sequence>;
  static constexpr Index lane_tokens = 512;

  /// Sequences on the device, and a pass over them. Their activations last as long as it does.
  struct Loaded {
    Loaded(const Runner& runner, nn::Arena& arena, Part sequences, PackedBatch::For parts, bool backward,
           const std::optional<nn::Noise>& noise)
        : memory(arena),
          packed(sequences, *runner.model_, parts),
          batch(packed.upload(*runner.device_, arena)),
          pass(*runner.device_, runner.parameters_, arena, batch, runner.keep(backward), noise) {}

    nn::Arena::Scope memory;
    PackedBatch packed;
    nn::Batch batch;
    nn::Pass pass;
    nn::Model::EncoderCache cache;
  };

  nn::Keep keep(bool backward) const {
    return !backward ? nn::Keep::nothing : batching_.recompute ? nn::Keep::block_inputs : nn::Keep::all;
  }

  static std::vector<Part> split(Part sequences, Index budget) {
    std::vector<Part> parts;
    while (!sequences.empty()) {
      std::size_t count = 1;
      for (Index tokens = std::ssize(sequences[0].ids); count < sequences.size(); ++count) {
        tokens += std::ssize(sequences[count].ids);
        if (tokens > budget) break;
      }
      parts.push_back(sequences.first(count));
      sequences = sequences.subspan(count);
    }
    return parts;
  }

  /// Encodes each part, and calls `use` with it, its states, and the rows of `all` that correspond to them.
  template <class Use>
  void encode_each(std::span<const Part> parts, bool backward, const std::optional<nn::Noise>& noise,
                   Tensor all, const Use& use) {
    Index first = 0;
    for (const Part sequences : parts) {
      if (before_pass_) before_pass_();
      Loaded part(*this, arenas_->front(), sequences, PackedBatch::For::encoder, backward, noise);
      const Tensor states = model_->encode(part.pass, part.cache).values;
      use(part, states, all.row_range(first, states.rows));
      first += states.rows;
    }
  }

  /// Not if that would leave a lane empty, or let the lanes together hold far more than the budget.
  bool suits_lanes(Part sequences) const {
    const Index lanes = std::ssize(*arenas_) - 1;
    const auto fits = [&](const Sequence& one) { return std::ssize(one.ids) * lanes <= 2 * token_budget(); };
    return lanes > 1 && std::ranges::all_of(sequences, fits) &&
           std::ssize(split(sequences, lane_tokens)) >= lanes;
  }

  /// Fills `all` with the states of the parts.
  void encode_in_lanes(std::span<const Part> parts, Tensor all) {
    Index first = 0;
    for (const Part part : parts) {
      if (before_pass_) before_pass_();
      const std::vector<Part> pieces = split(part, lane_tokens);
      std::vector<Tensor> places;
      for (const Part piece : pieces) {
        places.push_back(
            all.row_range(first, PackedBatch(piece, *model_, PackedBatch::For::encoder).read_count()));
        first += places.back().rows;
      }
      device_->side_by_side(pieces.size(), [&](std::size_t i, int lane) {
        Loaded piece(*this, (*arenas_)[1 + lane], pieces[i], PackedBatch::For::encoder, false, {});
        device_->copy(model_->encode(piece.pass, piece.cache).values, places[i]);
      });
    }
  }

  BatchLogits run(Part sequences, const std::optional<nn::Noise>& noise, const Reader* differentiate) {
    const std::vector<Part> parts = split(sequences, token_budget());
    const bool in_lanes = !noise && differentiate == nullptr && suits_lanes(sequences);
    const bool at_once = parts.size() == 1 && !in_lanes;
    if (at_once && before_pass_) before_pass_();
    Loaded whole(*this, arenas_->front(), sequences, at_once ? PackedBatch::For::both : PackedBatch::For::top,
                 differentiate != nullptr, noise);
    nn::Pass& pass = whole.pass;

    nn::Rows states;
    if (at_once) {
      states = model_->encode(pass, whole.cache);
    } else {
      states = {pass.activations(whole.packed.read_count(), model_->architecture().shape.hidden),
                &whole.batch.read};
      if (in_lanes) {
        encode_in_lanes(parts, states.values);
      } else {
        encode_each(parts, false, noise, states.values, [&](const Loaded& part, Tensor found, Tensor place) {
          device_->copy(found, place);
          pass.go_to_site(part.pass.site());
        });
      }
    }
    nn::Chain::Cache top;
    const nn::Rows output = model_->top().forward(pass, states, top);
    BatchLogits logits(*device_, output.values, whole.packed.offsets_of(output, whole.batch));
    if (differentiate == nullptr) return logits;

    logits.fetch();
    (*differentiate)(logits.by_sequence(true));
    const Tensor d_logits = pass.like(output.values);
    device_->upload(host_tensor(logits.gradient()).reshaped(d_logits.rows, d_logits.columns), d_logits);
    const Tensor d_states = model_->top().backward(pass, d_logits, top);
    if (at_once) {
      model_->encode_backward(pass, d_states, whole.cache);
    } else {
      encode_each(parts, true, noise, d_states, [&](Loaded& part, Tensor, Tensor d_own) {
        model_->encode_backward(part.pass, d_own, part.cache);
      });
    }
    return logits;
  }

  const Device* device_;
  const nn::Model* model_;
  std::span<const nn::ParameterViews> parameters_;
  MicroBatching batching_;
  std::function<void()> before_pass_;
  std::shared_ptr<Arenas> arenas_;
};

}  // namespace legere

// ==== legere/task/batch_queue.hpp
// Collects work until it fills the token budget, then runs it as one batch. Memory therefore depends on the
// budget alone, however much is added. Readers are called in the order in which they were added.
// A forward batch is read only when the next is full, so that the host prepares one while a GPU runs another.

#include <algorithm>
#include <functional>
#include <future>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

namespace legere {

class BatchQueue {
 public:
  enum class Purpose : std::uint8_t { logits, loss, gradient };

  explicit BatchQueue(Runner& runner, std::optional<nn::Noise> noise = {}, Purpose purpose = Purpose::logits)
      : runner_(&runner), noise_(noise), purpose_(purpose) {}

  /// From here on a batch may be read on another thread, while the next runs. No reader outlasts the call
  /// that started it.
  void read_in_parallel() { parallel_ = true; }

  /// The sequences of one call stay together in one batch, and `read` sees them all.
  void add(std::vector<Sequence> sequences, Runner::Reader read) {
    Index tokens = 0;
    std::size_t logits = 0;
    for (const Sequence& sequence : sequences) {
      tokens += runner_->load_of(sequence);
      logits += sequence.count_logits();
    }
    if (tokens_ + tokens > runner_->token_budget()) run_waiting();
    tokens_ += tokens;
    readers_.emplace_back(logits, std::move(read));
    std::ranges::move(sequences, std::back_inserter(sequences_));
  }

  void add(Sequence sequence, std::function<void(const Logits&)> read) {
    std::vector<Sequence> alone;
    alone.push_back(std::move(sequence));
    add(std::move(alone), [read = std::move(read)](std::span<const Logits> logits) { read(logits.front()); });
  }

  /// Calls `done` once all that was added before it has been read.
  void then(std::function<void()> done) {
    if (readers_.empty()) return done();  // A batch starts only when more is added, so none is running.
    readers_.emplace_back(0, [done = std::move(done)](std::span<const Logits>) { done(); });
  }

  /// Runs what is waiting. Call it after the last `add`.
  void flush() {
    run_waiting();
    if (running_) run_waiting();
  }

 private:
  /// Each with the number of its Logits.
  using Readers = std::vector<std::pair<std::size_t, Runner::Reader>>;

  struct Running {
    BatchLogits logits;
    Readers readers;
  };

  static void hand_out(const Readers& readers, std::span<const Logits> logits) {
    for (const auto& [count, read] : readers) {
      read(logits.first(count));
      logits = logits.subspan(count);
    }
  }

  /// Starts what is waiting, if anything is, and reads the batch before it.
  void run_waiting() {
    std::optional<Running> finished = std::exchange(running_, std::nullopt);
    if (finished) finished->logits.fetch();
    const bool overlap = parallel_ && finished && !sequences_.empty();
    auto reading = std::async(overlap ? std::launch::async : std::launch::deferred, [&] {
      if (finished) hand_out(finished->readers, finished->logits.by_sequence(purpose_ == Purpose::loss));
    });
    if (!sequences_.empty()) {
      Readers readers = std::exchange(readers_, {});
      if (purpose_ != Purpose::gradient) {
        running_ = Running{runner_->start(sequences_, noise_), std::move(readers)};
      } else {
        runner_->forward_backward(sequences_, noise_, [&](auto logits) { hand_out(readers, logits); });
      }
      sequences_.clear();
      tokens_ = 0;
    }
    reading.get();
  }

  Runner* runner_;
  std::optional<nn::Noise> noise_;
  Purpose purpose_;
  bool parallel_ = false;
  std::vector<Sequence> sequences_;
  Readers readers_;
  std::optional<Running> running_;
  Index tokens_ = 0;
};

}  // namespace legere

// ==== legere/task/training_set.hpp
// What a task hands to the training loop.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace legere {

/// Some sequences, and one loss on their logits.
struct Sample {
  std::vector<Sequence> sequences{};
  /// Returns the loss, and adds its gradient to the logits'.
  std::function<double(std::span<const Logits>)> loss{};
};

/// What is known of a sample before it is built.
struct SampleOrigin {
  std::size_t example = 0;              ///< The position of its example in the data.
  std::optional<std::size_t> option{};  ///< If it judges one option alone.
  std::size_t window = 0;               ///< If it is tied to one.
  std::size_t windows = 1;              ///< Of the whole passage.
  bool gold = false;                    ///< It says that its window supports the right answer.
  Index tokens = 0;                     ///< Its cost, in tokens that go forward and backward.
  std::size_t batch_share = 1;          ///< How many of what a batch size counts, pairs or windows, it holds.
};

/// Samples are built when their step comes, so the set holds each passage's tokens only once.
struct TrainingSet {
  std::vector<SampleOrigin> origins{};
  /// Builds the samples with the given numbers. It may consult the model through `scout`, which runs forward
  /// under the step's own dropout. Sequences take their keys from their sample's number.
  std::function<std::vector<Sample>(std::span<const std::size_t> numbers, BatchQueue& scout)> build{};
  /// Labelled answers that lie whole in no window, so that no sample teaches them.
  std::size_t unreachable = 0;
  Index longest_sequence = 0;
  Index most_copies = 0;  ///< Of the question, in one sequence.

  std::size_t size() const { return origins.size(); }

  /// The samples that fill a batch, on average. So an epoch has about as many steps under every policy.
  int samples_in(int batch_size) const {
    double shares = 0;
    for (const SampleOrigin& origin : origins) shares += origin.batch_share;
    return shares == 0 ? batch_size
                       : std::max(1, static_cast<int>(std::lround(batch_size / shares * size())));
  }

  std::vector<std::size_t> all_numbers() const {
    std::vector<std::size_t> all(size());
    std::ranges::iota(all, 0UZ);
    return all;
  }
};

}  // namespace legere

// ==== legere/train/learner.hpp
// A model's trainable values, and the gradient of a batch's loss with respect to them.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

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

// ==== legere/pipeline/network.hpp
// A model with values on a device: what a pipeline holds, whatever its task and policies.
// It is immutable and cheap to copy; training gives a new one.

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace legere {

class Network {
 public:
  Network(Checkpoint checkpoint, const AnyEncoder& encoder, const AnyHead& head,
          std::shared_ptr<const Device> device, const nn::HeadBuilder& fusion = {})
      : checkpoint_(std::move(checkpoint)),
        device_(std::move(device)),
        model_(std::make_shared<const nn::Model>(describe(checkpoint_, encoder), head.network, fusion)) {
    const Binding binding(checkpoint_.weights, *model_);
    missing_ = binding.missing();
    unused_ = binding.unused();
    values_ = [binding](RandomKey key) { return binding.source(key); };
    if (!missing_.empty()) {
      unready_ = concat(checkpoint_.name, " has no trained ", head.name, " head",
                        fusion ? " over fused windows" : "", " (it lacks ", missing_.front(),
                        "); fine-tune it first, or use a checkpoint that has one");
    } else if (!fusion && checkpoint_.settings.get("fuses_windows", false)) {
      unready_ =
          concat(checkpoint_.name, " was trained with the long-input policy ",
                 checkpoint_.settings.get<std::string>("long_input", ""),
                 ", and its head reads what that gives; load it with that policy, or fine-tune it first");
    }
  }

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const Tokenizer& tokenizer() const { return checkpoint_.tokenizer; }
  const Device& device() const { return *device_; }
  const nn::Model& model() const { return *model_; }
  const std::vector<std::string>& missing_tensors() const { return missing_; }
  const std::vector<std::string>& unused_tensors() const { return unused_; }
  bool is_ready() const { return unready_.empty(); }

  /// The unrounded values. Refuses a head that was never trained.
  nn::ValueSource values() const {
    require(is_ready(), unready_);
    return values_({});
  }

  /// Where training starts. `key` draws the tensors that the checkpoint lacks.
  nn::ValueSource starting_values(RandomKey key) const { return values_(key); }

  /// The weights as prediction uses them. They are packed at the first call, since training has no use for
  /// them.
  const nn::PackedParameters& packed() const {
    const std::scoped_lock lock(packed_->mutex);
    if (!packed_->parameters) packed_->parameters.emplace(*device_, model_->table(), values());
    return *packed_->parameters;
  }

  /// For prediction; it must not outlive the network.
  Runner runner(std::function<void()> before_pass = {}) const {
    return {*device_,
            *model_,
            packed().views(),
            {device_->info().token_budget},
            std::move(before_pass),
            device_->info().lanes,
            // A GPU has a pool of its own, from which training could use the memory.
            device_->info().on_host ? packed_->arenas.borrow() : std::make_shared<Runner::Arenas>()};
  }

  /// For training; it must not outlive the network.
  Learner learner(RandomKey key, std::optional<MicroBatching> batching = {},
                  std::function<void()> before_pass = {}) const {
    return {*device_,
            *model_,
            values_(key),
            missing_,
            batching.value_or(MicroBatching{device_->info().token_budget}),
            std::move(before_pass)};
  }

  Network without_packed_weights() const {
    Network same = *this;
    same.packed_ = std::make_shared<Packed>();
    return same;
  }

  /// The same model with trained values, which must not change while the result is in use.
  Network with_values(nn::ValueSource source) const {
    Network trained = without_packed_weights();
    trained.missing_.clear();
    trained.unready_.clear();
    trained.values_ = [source = std::move(source)](RandomKey) { return source; };
    return trained;
  }

 private:
  struct Packed {
    std::mutex mutex;
    std::optional<nn::PackedParameters> parameters;
    Spares<Runner::Arenas> arenas;
  };

  static nn::Architecture describe(const Checkpoint& checkpoint, const AnyEncoder& encoder) {
    nn::Architecture architecture = encoder.describe(checkpoint.config);
    architecture.tied_decoder =
        architecture.tied_decoder && !has_own_decoder(checkpoint.weights, architecture);
    require(std::cmp_less_equal(checkpoint.tokenizer.vocabulary_size(), architecture.shape.vocabulary),
            checkpoint.name, ": the tokenizer has ", checkpoint.tokenizer.vocabulary_size(),
            " tokens, but the model only ", architecture.shape.vocabulary);
    return architecture;
  }

  Checkpoint checkpoint_;
  std::shared_ptr<const Device> device_;
  std::shared_ptr<const nn::Model> model_;
  std::vector<std::string> missing_, unused_;
  std::string unready_;  ///< Why it can neither predict nor be saved, if so.
  std::function<nn::ValueSource(RandomKey)> values_;
  std::shared_ptr<Packed> packed_ = std::make_shared<Packed>();
};

}  // namespace legere

// ==== legere/pipeline/passages.hpp
// What is made of each passage, made once for all its questions, in whatever order they come.

#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace legere {

/// It lets go of a passage at its last question, so memory holds few where a passage's questions are
/// neighbours.
template <class Prepared>
class Passages {
 public:
  /// The examples must outlive it.
  template <class Example>
  explicit Passages(std::span<const Example> examples) {
    for (const Example& example : examples) {
      for (std::size_t i = 0; i < count_documents(example); ++i)
        ++slots_[document_of(example, i).view()].uses_left;
    }
  }

  template <class Prepare>
  std::shared_ptr<const Prepared> get(std::string_view text, const Prepare& prepare) {
    Slot& slot = slots_.at(text);
    if (!slot.prepared) slot.prepared = std::make_shared<const Prepared>(prepare());
    return --slot.uses_left > 0 ? slot.prepared : std::exchange(slot.prepared, nullptr);
  }

 private:
  struct Slot {
    std::size_t uses_left = 0;
    std::shared_ptr<const Prepared> prepared;
  };

  std::unordered_map<std::string_view, Slot> slots_;
};

}  // namespace legere

// ==== legere/pipeline/reading.hpp
// What the two tasks share: their options, their lengths, and the loop of prediction.

#include <algorithm>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace legere {

struct PredictOptions {
  int top_k = 1;  ///< For span: how many of the best spans an Answer lists.
  ProgressCallback on_progress{};
  Ranks ranks{};            ///< Each predicts a share of the examples, and all get every result.
  bool keep_going = false;  ///< A malformed example gets a result with an `error`, and the others their own.
  bool disjoint = false;    ///< For span: the `top_k` spans do not overlap.
  /// Asked before each batch. On true, prediction throws Interrupted.
  std::function<bool()> should_stop{};
  bool window_scores = false;  ///< For cloze: also give each option's score in each window.
};

inline int usual_max_length(const nn::Architecture& architecture) {
  return static_cast<int>(std::min<Index>(512, architecture.max_length()));
}

inline int usual_overlap(Task task, int max_length) {
  return task == Task::span ? std::min(128, max_length / 3) : 0;
}

/// A long-input policy with its settings resolved: its own, else the saved model's, else the defaults.
class Windowing {
 public:
  Windowing(AnyLongInput policy, Task task, const Network& network)
      : policy_(std::move(policy)), task_(task), budget_(resolve(policy_, task, network)) {}

  const AnyLongInput& policy() const { return policy_; }
  std::size_t longest_question() const { return budget_.longest_question(); }

  std::vector<TokenRange> windows(std::size_t passage_length, std::size_t question_length) const {
    return policy_.windows(budget_.passage(passage_length, question_length));
  }

  Json to_save() const {
    Json settings{{"task", name_of(task_)},
                  {"long_input", policy_.name},
                  {"max_length", budget_.max_length()},
                  {"overlap", budget_.overlap()}};
    if (policy_.shares_passage) settings["shares_passage"] = true;
    return settings;
  }

 private:
  static LengthBudget resolve(const AnyLongInput& policy, Task task, const Network& network) {
    const Config saved = network.checkpoint().settings_for(task);
    const nn::Architecture& architecture = network.model().architecture();
    const int saved_length = saved.get("max_length", usual_max_length(architecture));
    const int length = policy.max_length.value_or(saved_length);
    int overlap = usual_overlap(task, length);
    if (saved.get<std::string>("long_input", "") == policy.name) {
      overlap = saved.get("overlap", overlap);
      if (length < saved_length) overlap = std::min(overlap, length / 3);
    }
    return {length, policy.overlap.value_or(overlap), architecture.max_length(),
            network.tokenizer().pair_template()};
  }

  AnyLongInput policy_;
  Task task_;
  LengthBudget budget_;
};

template <class Example>
void require_utf8_texts(std::span<const Example> examples) {
  const char* latest_passage = nullptr;
  for (const Example& example : examples) {
    detail::naming_example(example.id, [&] {
      require_utf8(example.question);
      if (std::exchange(latest_passage, example.context.view().data()) != example.context.view().data()) {
        require_utf8(example.context);
      }
    });
  }
}

/// The loop of prediction. `prepare(example)` tokenizes, and `enqueue(example, prepared, queue, result)` adds
/// the work that fills in one result. While the model reads one block of examples, another thread prepares
/// the next, and a third decodes the batch before.
template <class Result, class Example, class Prepare, class Enqueue>
std::vector<Result> predict_each(const Network& network, std::span<const Example> examples,
                                 const PredictOptions& options, const Prepare& prepare,
                                 const Enqueue& enqueue) {
  const auto prepare_block = [&](std::size_t first) {
    constexpr std::size_t block_bytes = 1 << 16;
    std::vector<std::invoke_result_t<Prepare, const Example&>> block;
    for (std::size_t i = first, bytes = 0; i < examples.size() && bytes < block_bytes; ++i) {
      block.push_back(prepare(examples[i]));
      bytes += 64 + text_size(examples[i]);
    }
    return block;
  };

  Runner runner = network.runner([&] {
    if (options.should_stop && options.should_stop()) throw Interrupted();
  });
  const bool has_threads = network.device().info().threads > 1;
  BatchQueue queue(runner);
  if (has_threads) queue.read_in_parallel();
  std::vector<Result> results(examples.size());
  std::size_t done = 0;
  const auto tell = [&] {
    if (options.on_progress)
      options.on_progress({.stage = "predicting", .done = done, .total = examples.size()});
  };
  tell();
  auto block = prepare_block(0);
  for (std::size_t i = 0; i < examples.size();) {
    const bool ahead = i + block.size() < examples.size() && has_threads;
    auto next =
        std::async(ahead ? std::launch::async : std::launch::deferred, prepare_block, i + block.size());
    for (const auto& prepared : block) {
      const std::size_t before = done;
      enqueue(examples[i], prepared, queue, results[i]);
      queue.then([&done] { ++done; });
      if (++i == examples.size()) queue.flush();
      if (done > before) tell();
    }
    block = next.get();
  }
  return results;
}

}  // namespace legere

// ==== legere/pipeline/cloze_reader.hpp
// From a cloze question to the sequences that the encoder reads, and from their logits to each option's
// score.
//
// A view is what gives an option one logit: a window, or under a policy that fuses windows, all of them.

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace legere {

struct ClozeQuestion {
  std::vector<Probe> probes{};          ///< The distinct ones.
  std::vector<std::size_t> probe_of{};  ///< For each option, as are the pieces.
  std::vector<TokenIds> pieces{};
  bool cut = false;
  std::shared_ptr<const TokenIds> passage{};
  std::vector<TokenRange> windows{};
  bool fused = false;
  TokenIds masked{};  ///< If the options share the passage, the question that it is read with.

  /// What stands beside a window. It is one length for all options, so that they see the same fragments.
  std::size_t length() const {
    if (!masked.empty()) return masked.size();
    std::size_t longest = 0;
    for (const Probe& probe : probes) longest = std::max(longest, probe.ids.size());
    return longest;
  }

  std::size_t views() const { return fused ? 1 : windows.size(); }
  std::span<const TokenRange> windows_of(std::size_t view) const {
    return fused ? std::span(windows) : std::span(windows).subspan(view, 1);
  }
};

/// An option, the probe that it is read from, and its best view so far.
struct OptionReading {
  std::size_t option = 0;
  std::size_t probe = 0;
  std::size_t view = 0;
  double score = -std::numeric_limits<double>::infinity();
  std::vector<double> in_each_view{};  ///< Filled if it has room.

  void observe(std::size_t in_view, double found) {
    if (in_view < in_each_view.size()) in_each_view[in_view] = found;
    if (found <= score) return;
    view = in_view;
    score = found;
  }
};

class ClozeReader {
 public:
  using Readings = std::vector<OptionReading>;
  using Bundle = std::vector<std::size_t>;  ///< Numbers of probes: one, or all that share a passage.

  ClozeReader(AnyClozeHead head, AnyLongInput long_input, const Network& network)
      : head_(std::move(head)),
        windowing_(std::move(long_input), Task::cloze, network),
        tokenizer_(network.tokenizer()) {}

  const AnyClozeHead& head() const { return head_; }
  const Windowing& windowing() const { return windowing_; }
  double sign() const { return head_.higher_is_better ? 1 : -1; }

  /// The question's own part: all but the passage and its windows.
  ClozeQuestion pose(const ClozeExample& example) const {
    return detail::naming_example(example.id, [&] {
      require(!example.options.empty(), "the question has no options");
      ClozeQuestion question{.fused = static_cast<bool>(windowing_.policy().fusion)};
      std::map<Probe, std::size_t> numbers;
      for (const std::string& option : example.options) {
        const FilledQuestion filled =
            fill_blank(tokenizer_, example.question, option, windowing_.longest_question());
        const auto [probe, is_new] = numbers.try_emplace(head_.probe(filled, tokenizer_), numbers.size());
        if (is_new) question.probes.push_back(probe->first);
        question.probe_of.push_back(probe->second);
        const auto pieces = slice(filled.ids, filled.blank);
        question.pieces.emplace_back(pieces.begin(), pieces.end());
        question.cut = question.cut || filled.cut;
      }
      if (windowing_.policy().shares_passage) question.masked = with_one_mask(example.question);
      return question;
    });
  }

  std::shared_ptr<const ClozeQuestion> prepare(const ClozeExample& example,
                                               Passages<TokenIds>& passages) const {
    ClozeQuestion question = pose(example);
    question.passage = passages.get(example.context, [&] {
      return detail::naming_example(example.id, [&] { return tokenizer_.encode(example.context).ids; });
    });
    question.windows = windowing_.windows(question.passage->size(), question.length());
    return std::make_shared<const ClozeQuestion>(std::move(question));
  }

  /// `probes`, in the groups that go through the encoder together.
  std::vector<Bundle> bundles(const ClozeQuestion& question, const std::set<std::size_t>& probes) const {
    // Each copy gathers the passage's keys, so their number and length are bounded, and memory with them.
    constexpr std::size_t most_copies = 8;
    std::vector<Bundle> all;
    std::size_t tokens = 0;
    for (const std::size_t probe : probes) {
      const std::size_t length = question.probes[probe].ids.size();
      if (all.empty() || question.masked.empty() || all.back().size() == most_copies ||
          tokens + length > 2 * windowing_.longest_question()) {
        all.emplace_back();
        tokens = 0;
      }
      all.back().push_back(probe);
      tokens += length;
    }
    return all;
  }

  /// They give one Logits for each probe of the bundle.
  std::vector<Sequence> sequences(const ClozeQuestion& question, const Bundle& bundle, std::size_t view,
                                  RandomKey sample) const {
    const PairTemplate& frame = tokenizer_.pair_template();
    const auto rows_read = [&](std::size_t probe) {
      const auto [begin, end] = question.probes[probe].read;
      return begin < end ? TokenRange{begin + frame.prefix.size(), end + frame.prefix.size()}
                         : TokenRange{0, 1};
    };
    const bool shared = !question.masked.empty();
    std::vector<Sequence> all;
    for (const TokenRange& window : question.windows_of(view)) {
      const std::size_t number = &window - question.windows.data();
      Sequence& sequence = all.emplace_back(
          Sequence::pair(frame, shared ? question.masked : question.probes[bundle.front()].ids,
                         slice(*question.passage, window)));
      sequence.read = rows_read(bundle.front());
      sequence.key = sample[shared ? question.probes.size() : bundle.front()][number];
      sequence.continues = all.size() > 1;
      for (const std::size_t probe : shared ? bundle : Bundle{})
        sequence.add_copy(frame, question.probes[probe].ids, rows_read(probe), sample[probe][number]);
    }
    return all;
  }

  /// Adds the work that leaves each of `readings` at its best view. Options with one probe share their
  /// passes.
  void find_best_views(BatchQueue& queue, const std::shared_ptr<const ClozeQuestion>& question,
                       const std::shared_ptr<Readings>& readings, RandomKey sample) const {
    std::multimap<std::size_t, OptionReading*> by_probe;
    for (OptionReading& reading : *readings) by_probe.emplace(reading.probe, &reading);
    for (const Bundle& bundle : bundles(*question, probes_of(*readings))) {
      std::vector<std::pair<std::size_t, OptionReading*>> served;  // Each with the place of its logits.
      for (std::size_t place = 0; place < bundle.size(); ++place) {
        for (auto [each, end] = by_probe.equal_range(bundle[place]); each != end; ++each)
          served.emplace_back(place, each->second);
      }
      for (std::size_t view = 0; view < question->views(); ++view) {
        queue.add(sequences(*question, bundle, view, sample), [this, question, readings, served,
                                                               view](std::span<const Logits> logits) {
          for (const auto& [place, reading] : served)
            reading->observe(view, sign() * head_.logit({logits[place], question->pieces[reading->option]}));
        });
      }
    }
  }

  static std::set<std::size_t> probes_of(const Readings& readings) {
    std::set<std::size_t> probes;
    for (const OptionReading& reading : readings) probes.insert(reading.probe);
    return probes;
  }

  /// The bytes of the passage that each view covers.
  std::vector<TextRange> places_of_views(const ClozeExample& example, const ClozeQuestion& question) const {
    const std::vector<TextRange> offsets = tokenizer_.encode(example.context).offsets;
    std::vector<TextRange> places(question.views());
    for (std::size_t view = 0; view < places.size(); ++view) {
      const TokenRange tokens{question.windows_of(view).front().begin, question.windows_of(view).back().end};
      if (tokens.begin < tokens.end)
        places[view] = {offsets[tokens.begin].begin, offsets[tokens.end - 1].end};
    }
    return places;
  }

 private:
  /// The same tokens whatever the options are.
  TokenIds with_one_mask(std::string_view question) const {
    require(tokenizer_.mask_id().has_value(), windowing_.policy().name,
            " needs a tokenizer with a mask token");
    auto [ids, blank, cut] = fill_blank(tokenizer_, question, "a", windowing_.longest_question());
    *std::prev(ids.erase(ids.begin() + blank.begin + 1, ids.begin() + blank.end)) = *tokenizer_.mask_id();
    return ids;
  }

  AnyClozeHead head_;
  Windowing windowing_;
  Tokenizer tokenizer_;
};

}  // namespace legere

// ==== legere/pipeline/cloze_lessons.hpp
// Training samples for the cloze task. A lesson is a group of options that share one loss; or, where the
// options share the passage, all of a question's groups, with the mean of their losses.

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace legere {

class ClozeLessons {
 public:
  /// The set refers to `reader`, which must outlive it.
  static TrainingSet training_set(const ClozeReader& reader, std::span<const ClozeExample> examples,
                                  const LossFunction& loss) {
    const auto lessons = std::make_shared<ClozeLessons>(reader, loss);
    TrainingSet set;
    Passages<TokenIds> passages(examples);
    for (std::size_t i = 0; i < examples.size(); ++i) lessons->add(examples[i], i, passages, set);
    set.build = [lessons](std::span<const std::size_t> numbers, BatchQueue& scout) {
      return lessons->build(numbers, scout);
    };
    return set;
  }

  ClozeLessons(const ClozeReader& reader, LossFunction loss) : reader_(&reader), loss_(std::move(loss)) {}

 private:
  using Readings = ClozeReader::Readings;

  struct Lesson {
    std::shared_ptr<const ClozeQuestion> question;
    Readings readings;  ///< Of one group after another.
    std::vector<std::size_t> group_sizes;
    std::size_t gold;
    bool seeks_best_view;
  };

  Readings readings_of(const ClozeQuestion& question, const OptionGroup& group, std::size_t view) const {
    const auto rows = [&](std::size_t option) {
      return question.probes[question.probe_of[option]].read.size();
    };
    const std::size_t longest = std::ranges::max(group, {}, rows);
    Readings readings;
    for (const std::size_t option : group)
      readings.push_back(
          {option, question.probe_of[reader_->head().shares_longest_probe ? longest : option], view});
    return readings;
  }

  void add(const ClozeExample& example, std::size_t position, Passages<TokenIds>& passages,
           TrainingSet& set) {
    const auto question = reader_->prepare(example, passages);
    const std::size_t gold = *example.label;
    require(gold < example.options.size(), "example ", detail::in_quotes(example.id), ": the label is ", gold,
            ", but there are ", example.options.size(), " options, counted from 0");
    const bool labels_each_view = reader_->windowing().policy().o2u.has_value();
    const std::vector<OptionGroup> all = reader_->head().samples(example.options.size(), gold);
    const std::size_t each = question->masked.empty() ? 1 : all.size();
    for (std::size_t first = 0; first < all.size(); first += each) {
      for (std::size_t view = 0; view < (labels_each_view ? question->views() : 1); ++view) {
        Lesson& lesson =
            lessons_.emplace_back(Lesson{question, {}, {}, gold, !labels_each_view && question->views() > 1});
        for (const OptionGroup& group : std::span(all).subspan(first, each)) {
          std::ranges::copy(readings_of(*question, group, view), std::back_inserter(lesson.readings));
          lesson.group_sizes.push_back(group.size());
        }
        const Readings& readings = lesson.readings;
        set.origins.push_back(
            {.example = position,
             .option = readings.size() == 1 ? std::optional(readings[0].option) : std::nullopt,
             .window = view,
             .windows = question->windows.size(),
             .gold = std::ranges::contains(readings, gold, &OptionReading::option),
             .batch_share = each});
        measure(lesson, set);
      }
    }
  }

  /// A forward pass alone costs a third.
  void measure(const Lesson& lesson, TrainingSet& set) const {
    const ClozeQuestion& question = *lesson.question;
    const auto bundles = reader_->bundles(question, ClozeReader::probes_of(lesson.readings));
    const auto count = [&](std::size_t view) {
      Index tokens = 0;
      for (const ClozeReader::Bundle& bundle : bundles) {
        for (const Sequence& sequence : reader_->sequences(question, bundle, view, {})) {
          set.longest_sequence = std::max(set.longest_sequence, std::ssize(sequence.ids));
          set.most_copies = std::max(set.most_copies, std::ssize(sequence.copies));
          tokens += std::ssize(sequence.ids);
        }
      }
      return tokens;
    };
    Index scouted = 0;
    for (std::size_t view = 0; lesson.seeks_best_view && view < question.views(); ++view)
      scouted += count(view);
    set.origins.back().tokens = count(lesson.readings.front().view) + scouted / 3;
  }

  /// Only an option's best window has a gradient. Finding it first, by forward passes alone, keeps a sample
  /// small however long its passage is.
  std::vector<Sample> build(std::span<const std::size_t> numbers, BatchQueue& scout) const {
    std::vector<std::shared_ptr<Readings>> readings;
    for (const std::size_t number : numbers) {
      const Lesson& lesson = lessons_[number];
      readings.push_back(std::make_shared<Readings>(lesson.readings));
      if (lesson.seeks_best_view)
        reader_->find_best_views(scout, lesson.question, readings.back(), RandomKey{number});
    }
    scout.flush();
    std::vector<Sample> samples;
    samples.reserve(numbers.size());
    for (std::size_t i = 0; i < numbers.size(); ++i)
      samples.push_back(sample(lessons_[numbers[i]], *readings[i], RandomKey{numbers[i]}));
    return samples;
  }

  Sample sample(const Lesson& lesson, const Readings& readings, RandomKey key) const {
    std::map<std::size_t, std::set<std::size_t>> probes_by_view;
    for (const OptionReading& reading : readings) probes_by_view[reading.view].insert(reading.probe);
    Sample result;
    std::map<std::pair<std::size_t, std::size_t>, std::size_t> places;  // Of the logits, by view and probe.
    for (const auto& [view, probes] : probes_by_view) {
      for (const std::size_t probe : probes) places.try_emplace({view, probe}, places.size());
      for (const ClozeReader::Bundle& bundle : reader_->bundles(*lesson.question, probes))
        std::ranges::move(reader_->sequences(*lesson.question, bundle, view, key),
                          std::back_inserter(result.sequences));
    }
    std::vector<std::size_t> place_of;
    for (const OptionReading& reading : readings)
      place_of.push_back(places.at({reading.view, reading.probe}));
    result.loss = [this, &lesson, place_of](std::span<const Logits> logits) {
      return loss(lesson, place_of, logits);
    };
    return result;
  }

  double loss(const Lesson& lesson, std::span<const std::size_t> place_of,
              std::span<const Logits> logits) const {
    std::vector<OptionOutput> outputs;
    for (std::size_t i = 0; i < place_of.size(); ++i) {
      const std::size_t option = lesson.readings[i].option;
      outputs.push_back({logits[place_of[i]], lesson.question->pieces[option], option == lesson.gold});
    }
    double total = 0;
    for (std::span rest(outputs); const std::size_t size : lesson.group_sizes) {
      total += reader_->head().loss(rest.first(size), loss_);
      rest = rest.subspan(size);
    }
    const auto groups = static_cast<double>(lesson.group_sizes.size());
    for (const Logits& each : groups > 1 ? logits : logits.first(0)) {
      for (double& slope : each.gradient) slope /= groups;
    }
    return total / groups;
  }

  const ClozeReader* reader_;
  LossFunction loss_;
  std::vector<Lesson> lessons_;
};

}  // namespace legere

// ==== legere/text/sentences.hpp
// Cutting a text into sentences, by its punctuation and line breaks. In doubt it cuts: an answer may cover
// several sentences, but never part of one.

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

namespace legere {
namespace tokenizing {

/// Of scripts without spaces, where the next sentence follows at once.
inline bool is_wide_stop(char32_t c) { return c == U'。' || c == U'！' || c == U'？'; }

inline bool is_stop(char32_t c) { return is_wide_stop(c) || std::u32string_view(U".!?…؟۔।").contains(c); }

inline bool closes_sentence(char32_t c) {
  return is_stop(c) || c == '"' || c == '\'' || has_category(c, UTF8PROC_CATEGORY_PE) ||
         has_category(c, UTF8PROC_CATEGORY_PF);
}

/// Whether the full stop at byte `at` ends an initial or a title.
inline bool abbreviates(std::string_view text, std::size_t at) {
  constexpr std::array<std::string_view, 8> titles{"Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Gen", "vs"};
  const std::size_t begin = start_of_run(text, 0, at, is_letter);
  const std::string_view word = text.substr(begin, at - begin);
  return text[at] == '.' &&
         ((word.size() == 1 && word[0] >= 'A' && word[0] <= 'Z') || std::ranges::contains(titles, word));
}

}  // namespace tokenizing

/// In bytes, without the white space between them.
inline std::vector<TextRange> split_sentences(std::string_view text) {
  using namespace tokenizing;
  std::vector<TextRange> sentences;
  std::size_t begin = 0;
  const auto cut = [&](std::size_t end) {
    if (const TextRange sentence = trim(text, {begin, end}); sentence.size() > 0)
      sentences.push_back(sentence);
    begin = end;
  };
  for (std::size_t at = 0; at < text.size();) {
    const auto [c, size] = code_point_at(text, at);
    if (!is_stop(c) && c != '\n') {
      at += size;
      continue;
    }
    const std::size_t end = end_of_run(text, at, closes_sentence);
    const std::size_t next = end_of_run(text, end, is_white_space);
    const bool goes_on =
        next < text.size() && has_category(code_point_at(text, next).value, UTF8PROC_CATEGORY_LL);
    const bool blank_line = std::ranges::count(text.substr(end, next - end), '\n') > 1;
    if (is_wide_stop(c) || blank_line || (next > end && !goes_on && !abbreviates(text, at))) cut(end);
    at = next;
  }
  cut(text.size());
  return sentences;
}

}  // namespace legere

// ==== legere/text/words.hpp
// Where an answer may begin or end without cutting a word or a character in two.

#include <array>
#include <cstddef>
#include <string_view>

namespace legere {
namespace tokenizing {

/// Whether `c` belongs to the character before it. Variation selectors are marks.
inline bool attaches(char32_t c) {
  static constexpr auto emoji_parts = std::to_array<CodeBlock>({
      {0x1F3FB, 0x1F3FF},  // skin tones
      {0xE0020, 0xE007F},  // tags of regional flags
  });
  return is_mark(c) || is_joiner(c) || is_in(emoji_parts, c);
}

/// Whether `c` is a letter or digit of a script that puts spaces between its words.
inline bool is_in_spaced_word(char32_t c) {
  static constexpr auto unspaced = std::to_array<CodeBlock>({
      {0x0E00, 0x109F},    // Thai, Lao, Tibetan, Myanmar
      {0x1780, 0x17FF},    // Khmer
      {0x3000, 0x312F},    // ideographic signs, kana, Bopomofo
      {0x3190, 0x9FFF},    // kana extensions, Han
      {0xA9E0, 0xA9FF},    // Myanmar
      {0xAA60, 0xAA7F},    // Myanmar
      {0xF900, 0xFAFF},    // Han compatibility forms
      {0xFF66, 0xFF9F},    // half-width kana
      {0x1AFF0, 0x1B16F},  // historic kana
      {0x20000, 0x3FFFF},  // Han
  });
  return (is_letter(c) || is_number(c)) && (c < ascii_end || !is_in(unspaced, c));
}

}  // namespace tokenizing

/// False inside a character (with its marks, joiners and modifiers) and inside a word of a spaced script.
/// Each character of an unspaced script, such as Han, kana or Thai, counts as a word.
inline bool is_word_boundary(std::string_view text, std::size_t byte) {
  if (byte == 0 || byte >= text.size()) return true;
  if (!starts_code_point(text[byte])) return false;
  const char32_t next = code_point_at(text, byte).value;
  if (tokenizing::attaches(next) || code_point_before(text, byte).value == tokenizing::zero_width_joiner) {
    return false;
  }
  const std::size_t base_end = tokenizing::start_of_run(text, 0, byte, tokenizing::attaches);
  return base_end == 0 || !tokenizing::is_in_spaced_word(next) ||
         !tokenizing::is_in_spaced_word(code_point_before(text, base_end).value);
}

}  // namespace legere

// ==== legere/pipeline/tokenized_passage.hpp
// A passage's tokens, and the text that a span of them stands for.

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace legere {

/// Where answers may start and end. Boundaries, where there are any, decide alone.
struct AnswerEdges {
  bool whole_words = true;
  Boundaries boundaries = Boundaries::none;
};

class TokenizedPassage {
 public:
  /// Where a token lies in the text, without white space, and whether an answer may begin or end with it.
  struct Token {
    TextRange bytes{};
    bool may_start = false;
    bool may_end = false;
  };

  /// `given` are the caller's boundaries, in code points.
  TokenizedPassage(const Tokenizer& tokenizer, SharedText text, AnswerEdges edges,
                   std::span<const TextRange> given = {})
      : text_(std::move(text)), given_(given.begin(), given.end()) {
    const bool whole_words = edges.whole_words;
    Encoding encoding = tokenizer.encode(text_);
    ids_ = std::move(encoding.ids);
    const std::vector<TextRange>& offsets = encoding.offsets;
    tokens_.reserve(offsets.size());
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      TextRange bytes = trim(text_, offsets[i]);
      const bool visible = bytes.size() > 0;
      // Characters that the tokenizer deleted, such as an accent, belong to the word that they touch.
      const std::size_t earliest = i > 0 ? offsets[i - 1].end : 0;
      const std::size_t latest = i + 1 < offsets.size() ? offsets[i + 1].begin : text_.size();
      while (visible && bytes.begin > earliest && !is_word_boundary(text_, bytes.begin)) --bytes.begin;
      while (visible && bytes.end < latest && !is_word_boundary(text_, bytes.end)) ++bytes.end;
      tokens_.push_back({bytes, visible && (!whole_words || is_word_boundary(text_, bytes.begin)),
                         visible && (!whole_words || is_word_boundary(text_, bytes.end))});
    }
    if (edges.boundaries == Boundaries::sentences) bound_by(split_sentences(text_));
    if (given.empty()) return;
    require_within(text_, given);
    bound_by(to_bytes(text_, given));
  }

  const SharedText& text() const { return text_; }
  const TokenIds& ids() const { return ids_; }
  const std::vector<Token>& tokens() const { return tokens_; }
  const std::vector<TextRange>& given_boundaries() const { return given_; }
  bool is_bounded() const { return bounded_; }

  /// The tokens that an answer's bytes touch, if any. Where several tokens share the first or last character,
  /// the innermost is taken, as transformers' examples do.
  std::optional<TokenRange> tokens_of(TextRange answer) const {
    answer = trim(text_, answer);
    const auto position = [&](const auto& before) {
      return static_cast<std::size_t>(std::ranges::partition_point(tokens_, before) - tokens_.begin());
    };
    std::size_t first = position([&](const Token& token) { return token.bytes.end <= answer.begin; });
    std::size_t end = position([&](const Token& token) { return token.bytes.begin < answer.end; });
    if (first >= end) return std::nullopt;
    while (first + 1 < end && tokens_[first + 1].bytes.begin <= answer.begin) ++first;
    while (first + 1 < end && tokens_[end - 2].bytes.end >= answer.end) --end;
    return TokenRange{first, end};
  }

  /// The tokens of `window` whose logits count for an answer that starts (side 0) or ends (side 1) at
  /// `token`. Under boundaries they are its whole piece, so a model that points anywhere into a piece chooses
  /// it.
  TokenRange speaking_for(std::size_t token, std::size_t side, TokenRange window) const {
    TokenRange piece{token, token + 1};
    const auto joined = [&](std::size_t next) {
      return bounded_ && !tokens_[next - 1].may_end && !tokens_[next].may_start;
    };
    while (side == 0 && piece.end < window.end && joined(piece.end)) ++piece.end;
    while (side == 1 && piece.begin > window.begin && joined(piece.begin)) --piece.begin;
    return piece;
  }

  /// The least range around `range` that keeps to the boundaries, if there is one.
  std::optional<TokenRange> widened(TokenRange range) const {
    if (!bounded_) return range;
    while (range.begin > 0 && !tokens_[range.begin].may_start) --range.begin;
    while (range.end < tokens_.size() && !tokens_[range.end - 1].may_end) ++range.end;
    return tokens_[range.begin].may_start && tokens_[range.end - 1].may_end ? std::optional(range)
                                                                            : std::nullopt;
  }

 private:
  /// A boundary inside a token moves out to the token's edge.
  void bound_by(std::span<const TextRange> pieces) {
    bounded_ = true;
    for (Token& token : tokens_) token.may_start = token.may_end = false;
    for (const TextRange piece : pieces) {
      const TextRange visible = trim(text_, piece);
      const std::optional<TokenRange> range = visible.size() > 0 ? tokens_of(visible) : std::nullopt;
      if (range) tokens_[range->begin].may_start = tokens_[range->end - 1].may_end = true;
    }
  }

  SharedText text_;
  std::vector<TextRange> given_;
  bool bounded_ = false;
  TokenIds ids_;
  std::vector<Token> tokens_;
};

using TokenizedDocuments = std::vector<std::shared_ptr<const TokenizedPassage>>;

struct DocumentWindow {
  std::size_t document = 0;
  TokenRange tokens{};

  /// Of some of its tokens, in a sequence that has its first at `first_row`.
  TokenRange rows_of(TokenRange some, std::size_t first_row) const {
    return {first_row + some.begin - tokens.begin, first_row + some.end - tokens.begin};
  }
};

/// ln Σ exp over some rows' logits on one side: under a softmax, the sum of their probabilities.
inline double pooled_logit(const Logits& logits, TokenRange rows, std::size_t side) {
  if (rows.size() == 1) return logits.row(rows.begin)[side];
  std::vector<double> values(rows.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = logits.row(rows.begin + i)[side];
  return log_sum_exp(values);
}

/// Start logit + end logit of a sequence's first token.
inline double no_answer_score(const Logits& logits) { return logits.row(0)[0] + logits.row(0)[1]; }

}  // namespace legere

// ==== legere/pipeline/survey.hpp
// How an example meets a pipeline's limits, found without running the model.

#include <algorithm>
#include <span>
#include <string>
#include <vector>

namespace legere {

struct Survey {
  std::size_t question_tokens = 0;  ///< After any cut.
  std::size_t passage_tokens = 0;
  std::size_t windows = 0;
  bool question_cut = false;
  bool passage_cut = false;  ///< Its end is in no window.
  /// What a perfect model would score, from 0 to 1; 0 if unlabelled. For cloze, both are the accuracy.
  double best_exact = 0;
  double best_f1 = 0;

  static Survey of_lengths(std::size_t question, bool question_cut, std::size_t passage,
                           std::span<const TokenRange> windows) {
    return {question, passage, windows.size(), question_cut, windows.empty() || windows.back().end < passage};
  }
};

/// The best that the decoder's legal spans can score against a gold text, among those that touch it.
class AnswerReach {
 public:
  AnswerReach(const TokenizedPassage& passage, std::span<const TokenRange> windows,
              std::size_t max_answer_length, Survey& survey)
      : passage_(&passage), windows_(windows), max_length_(max_answer_length), survey_(&survey) {}

  /// A scorer sees only text, so the answer counts wherever it stands.
  void add(const GoldAnswer& answer) {
    constexpr int most_places = 16;
    gold_ = detail::squad::answer_words(answer.text);
    const std::string_view text = passage_->text();
    if (trim(answer.text).empty()) return;
    if (answer.start && detail::fits(text, answer))
      try_place(detail::byte_after_code_points(text, *answer.start), answer);
    std::size_t from = 0;
    for (int place = 0; place < most_places && survey_->best_exact < 1; ++place) {
      const std::size_t found = detail::find_answer(text, answer.text, from);
      if (found == std::string_view::npos) break;
      try_place(found, answer);
      from = found + 1;
    }
  }

 private:
  void try_place(std::size_t byte, const GoldAnswer& answer) {
    const std::optional<TokenRange> gold = passage_->tokens_of({byte, byte + answer.text.size()});
    for (const TokenRange window : windows_) {
      if (gold && window.begin < gold->end && gold->begin < window.end) try_window(*gold, window);
    }
  }

  /// From each legal start, the last few legal ends up to the gold end. The very last may not be the best,
  /// since a scorer's word, such as "re-entry", may hold several.
  void try_window(TokenRange gold, TokenRange window) {
    constexpr int ends_tried = 4;
    const auto& tokens = passage_->tokens();
    std::size_t start = std::max(gold.begin, window.begin);
    while (start > window.begin && !tokens[start].may_start) --start;
    for (; start < std::min(gold.end, window.end) && survey_->best_exact < 1; ++start) {
      if (!tokens[start].may_start) continue;
      const std::size_t limit = std::min(window.end, start + max_length_);
      std::size_t end = std::min(gold.end, limit);
      while (end < limit && !tokens[end - 1].may_end) ++end;
      for (int tried = 0; end > start && tried < ends_tried; --end) {
        if (!tokens[end - 1].may_end) continue;
        try_span({start, end});
        ++tried;
      }
    }
  }

  void try_span(TokenRange span) {
    const std::size_t begin = passage_->tokens()[span.begin].bytes.begin;
    const std::size_t end = passage_->tokens()[span.end - 1].bytes.end;
    const std::vector<std::string> words =
        detail::squad::answer_words(passage_->text().substr(begin, end - begin));
    if (words == gold_) survey_->best_exact = 1;
    survey_->best_f1 = std::max(survey_->best_f1, detail::word_f1(words, gold_));
  }

  const TokenizedPassage* passage_;
  std::span<const TokenRange> windows_;
  std::size_t max_length_;
  Survey* survey_;
  std::vector<std::string> gold_;
};

}  // namespace legere

// ==== legere/pipeline/cloze_task.hpp
// The cloze task, as the engine sees it: from examples to choices, scores or training samples.

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace legere {

class ClozeTask {
 public:
  using Example = ClozeExample;
  using Result = Choice;
  using Metrics = ClozeMetrics;
  using ErasedHead = AnyClozeHead;
  static constexpr Task kind = Task::cloze;
  static constexpr int usual_batch_size = 32;

  ClozeTask(AnyClozeHead head, AnyLongInput long_input, const Network& network)
      : reader_(std::move(head), std::move(long_input), network) {}

  const AnyHead& head() const { return reader_.head(); }
  const AnyLongInput& long_input() const { return reader_.windowing().policy(); }
  Json to_save() const { return reader_.windowing().to_save(); }

  /// Refuses a bad example now, and not after an hour's work on those before it.
  void check(std::span<const Example> examples) const {
    require_utf8_texts(examples);
    for (const Example& example : examples) reader_.pose(example);
  }

  std::vector<Choice> predict(const Network& network, std::span<const Example> examples,
                              const PredictOptions& options) const {
    Passages<TokenIds> passages(examples);
    const auto prepare = [&](const Example& example) { return reader_.prepare(example, passages); };
    const auto enqueue = [&](const Example& example, const std::shared_ptr<const ClozeQuestion>& question,
                             BatchQueue& queue, Choice& choice) {
      const auto readings = std::make_shared<ClozeReader::Readings>();
      for (const std::size_t option : all_options(example.options.size()))
        readings->push_back(
            {.option = option,
             .probe = question->probe_of[option],
             .in_each_view = std::vector<double>(options.window_scores ? question->views() : 0)});
      if (options.window_scores) {
        for (const TextRange bytes : reader_.places_of_views(example, *question))
          choice.windows.push_back({bytes});
      }
      reader_.find_best_views(queue, question, readings, {});
      queue.then([this, &example, &choice, readings, cut = question->cut] {
        std::vector<double> logits;
        for (const OptionReading& reading : *readings) logits.push_back(reader_.sign() * reading.score);
        std::vector<WindowScores> windows = std::move(choice.windows);
        for (std::size_t view = 0; view < windows.size(); ++view) {
          for (const OptionReading& reading : *readings)
            windows[view].scores.push_back(reading.in_each_view[view]);
        }
        choice = Choice::from_logits(example.options, std::move(logits), reader_.head().higher_is_better);
        choice.windows = std::move(windows);
        choice.question_cut = cut;
        choice.head = head().name;
      });
    };
    return predict_each<Choice>(network, examples, options, prepare, enqueue);
  }

  /// Of options that the model cannot tell apart, it chooses the first.
  std::vector<Survey> survey(std::span<const Example> examples) const {
    Passages<TokenIds> passages(examples);
    std::vector<Survey> surveys;
    for (const Example& example : examples) {
      const auto question = reader_.prepare(example, passages);
      Survey& survey = surveys.emplace_back(Survey::of_lengths(question->length(), question->cut,
                                                               question->passage->size(), question->windows));
      if (!example.label) continue;
      const auto first = std::ranges::find(question->pieces, question->pieces.at(*example.label));
      survey.best_exact = survey.best_f1 =
          std::cmp_equal(first - question->pieces.begin(), *example.label) ? 1 : 0;
    }
    return surveys;
  }

  static Metrics score(std::span<const Example> examples, std::span<const Choice> choices) {
    std::vector<std::size_t> indices(choices.size());
    std::ranges::transform(choices, indices.begin(), &Choice::index);
    return legere::score(examples, indices);
  }

  /// Training data has nothing to say about this task's settings.
  ClozeTask fitted_to(std::span<const Example> /*examples*/, const Json& /*begun*/) const { return *this; }

  /// The set refers to this task, which must outlive it.
  TrainingSet training_set(std::span<const Example> examples, const LossFunction& loss) const {
    require_labels(examples);
    return ClozeLessons::training_set(reader_, examples, loss);
  }

 private:
  ClozeReader reader_;
};

}  // namespace legere

// ==== legere/pipeline/save.hpp
// Writing a model as a checkpoint folder that legere and transformers both load.

#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace legere {

struct SaveOptions {
  /// A model that legere saved is always replaced. With this, so are other files of the same names.
  bool overwrite = false;
};

namespace detail {

/// legere has no use for a pooler, but transformers' bare encoders expect theirs.
inline void add_pooler(const Network& network, std::vector<TensorToWrite>& tensors) {
  const nn::Architecture& architecture = network.model().architecture();
  const Weights& weights = network.checkpoint().weights;
  for (const char* suffix : {"pooler.dense.weight", "pooler.dense.bias", "pooler.weight", "pooler.bias"}) {
    const std::string name = architecture.in_encoder(suffix);
    if (const StoredTensor* tensor = weights.find(stored_name(weights, architecture, name))) {
      tensors.push_back({name, tensor->shape(), [tensor](std::span<float> out) { tensor->read(0, out); }});
    }
  }
}

inline Json config_to_save(const Network& network, const std::string& transformers_class) {
  const nn::Architecture& architecture = network.model().architecture();
  Json config = network.checkpoint().config.values();
  // The labels of a classifier that the checkpoint once had would set the width of transformers' span head.
  for (const char* key :
       {"_name_or_path", "torch_dtype", "num_labels", "_num_labels", "id2label", "label2id"}) {
    config.erase(key);
  }
  config["architectures"] = {architecture.class_prefix + transformers_class};
  config["dtype"] = "float32";
  if (!architecture.tied_decoder) config["tie_word_embeddings"] = false;
  return config;
}

/// Files are written here first, so a failure (a full disk, say) leaves the destination as it was.
class StagingFolder {
 public:
  explicit StagingFolder(const std::filesystem::path& destination)
      : path_(temporary_sibling(destination / "model")) {
    std::filesystem::create_directories(path_);
  }
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  void move_files_up(bool overwrite) const {
    const std::vector<std::filesystem::path> files{std::filesystem::directory_iterator(path_), {}};
    const auto target = [&](const std::filesystem::path& file) {
      return path_.parent_path() / file.filename();
    };
    for (const auto& file : files) {
      require(overwrite || !std::filesystem::exists(target(file)), target(file).string(),
              ": exists, and is not part of a model that legere saved; choose another folder, or allow "
              "overwriting");
    }
    for (const auto& file : files) std::filesystem::rename(file, target(file));
    sync_folder(path_.parent_path());
  }

 private:
  std::filesystem::path path_;
};

}  // namespace detail

inline void save_checkpoint(const Network& network, const AnyHead& head, Json settings,
                            const std::filesystem::path& folder, const SaveOptions& options) {
  const nn::Model& model = network.model();
  const std::string transformers_class =
      model.fuses() ? "Model" : head.transformers_class(model.architecture());
  std::vector<TensorToWrite> tensors;
  add_parameters(tensors, model.table(), network.values());
  if (transformers_class == "Model") detail::add_pooler(network, tensors);
  settings["format"] = settings_format;
  settings["head"] = head.name;
  if (model.fuses()) settings["fuses_windows"] = true;
  try {
    const detail::StagingFolder staging(folder);
    write_safetensors(staging.path() / "model.safetensors", tensors);
    write_json(staging.path() / "config.json", detail::config_to_save(network, transformers_class));
    write_json(staging.path() / settings_file, settings);
    network.tokenizer().save(staging.path());
    staging.move_files_up(options.overwrite || std::filesystem::exists(folder / settings_file));
  } catch (const std::filesystem::filesystem_error& error) {
    fail(folder.string(), ": cannot save: ", error.code().message());
  }
}

}  // namespace legere

// ==== legere/pipeline/sharding.hpp
// Prediction over several ranks: each takes a share of the examples, and all get every result.

#include <span>
#include <vector>

namespace legere {

// Results travel between ranks whole, as JSON.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TextRange, begin, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Candidate, text, start, end, bytes, score, confidence, document)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answer, text, start, end, bytes, score, confidence, document, spans,
                                   question_cut, no_answer_score, no_answer_confidence)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WindowScores, bytes, scores)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Choice, index, option, logits, scores, probabilities, question_cut, head,
                                   windows)

template <class TaskType>
auto predict_in_shares(const TaskType& task, const Network& network,
                       std::span<const typename TaskType::Example> examples, const PredictOptions& options) {
  if (options.ranks.count() == 1) return task.predict(network, examples, options);
  const auto own = options.ranks.share(examples, [](const auto& example) { return 1 + text_size(example); });
  std::vector<typename TaskType::Result> results;
  for (const Json& share :
       options.ranks.together([&] { return Json(task.predict(network, own, options)); })) {
    for (const Json& result : share) result.get_to(results.emplace_back());
  }
  return results;
}

}  // namespace legere

// ==== legere/task/calibration.hpp
// From a question's raw span scores to confidences, and to the decision to abstain.
//
//     confidence = ceiling * softmax(scores / temperature)
//
// The softmax is over the 20 best spans and "no answer", whose score is first lowered by a constant. Both
// steps keep the order of the candidates, and their confidences never sum to more than 1.

#include <algorithm>
#include <cmath>
#include <vector>

namespace legere {

struct Calibration {
  static constexpr std::size_t rivals = 20;

  double temperature = 1;
  double ceiling = 1;    ///< The chance that any of the candidates is right.
  double threshold = 0;  ///< By how much "no answer" must outscore the best span.
  double discount = 0;   ///< In its place where the model may not abstain, and "no answer" only casts doubt.

  friend bool operator==(const Calibration&, const Calibration&) = default;

  static Calibration read(const Config& saved) {
    const Calibration read{saved.get("temperature", 1.0), saved.get("confidence_ceiling", 1.0),
                           saved.get("no_answer_threshold", 0.0), saved.get("no_answer_discount", 0.0)};
    require(read.temperature > 0 && read.ceiling > 0 && read.ceiling <= 1, saved.source(),
            ": temperature must be above 0, and confidence_ceiling above 0 and at most 1");
    return read;
  }

  Json to_save() const {
    if (*this == Calibration{}) return Json::object();
    return {{"temperature", temperature},
            {"confidence_ceiling", ceiling},
            {"no_answer_threshold", threshold},
            {"no_answer_discount", discount}};
  }

  double lowered_no_answer(const Answer& raw, bool may_abstain) const {
    return raw.no_answer_score - (may_abstain ? threshold : discount);
  }

  /// ln of the softmax's denominator. "No answer" always takes part, so that a lone span is not certain for
  /// being alone.
  double log_total(const Answer& raw, bool may_abstain) const {
    std::vector<double> scores{lowered_no_answer(raw, may_abstain) / temperature};
    for (std::size_t i = 0; i < std::min(rivals, raw.spans.size()); ++i)
      scores.push_back(raw.spans[i].score / temperature);
    return log_sum_exp(scores);
  }

  bool abstains(const Answer& raw, bool may_abstain) const {
    return raw.spans.empty() || (may_abstain && raw.no_answer_score - threshold > raw.spans.front().score);
  }

  /// The score that `apply` would give its answer.
  double winning_score(const Answer& raw, bool may_abstain) const {
    return abstains(raw, may_abstain) ? lowered_no_answer(raw, may_abstain) : raw.spans.front().score;
  }

  double confidence(double score, double total) const {
    return ceiling * std::exp(score / temperature - total);
  }

  /// Chooses the answer, and sets every confidence. `answer` lists at least the 20 best spans that there are.
  void apply(Answer& answer, bool may_abstain) const {
    const double total = log_total(answer, may_abstain);
    for (Candidate& span : answer.spans) span.confidence = confidence(span.score, total);
    const Candidate none{.score = answer.no_answer_score,
                         .confidence = confidence(lowered_no_answer(answer, may_abstain), total)};
    answer.no_answer_confidence = may_abstain || answer.spans.empty() ? none.confidence : 0;
    static_cast<Candidate&>(answer) = abstains(answer, may_abstain) ? none : answer.spans.front();
  }
};

}  // namespace legere

// ==== legere/pipeline/calibrate.hpp
// Fitting a Calibration to a model's answers on labelled questions: first the threshold, for the best F1, and
// then the other values, so that a confidence is the chance of an exact match.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace legere {
namespace detail {

/// Midway between two questions' margins; among equals, the nearest to 0.
inline double best_threshold(std::span<const SpanExample> examples, std::span<const Answer> answers) {
  std::vector<std::string> texts(answers.size());
  const std::vector<double> abstaining = score(examples, texts).f1_each;
  for (std::size_t i = 0; i < answers.size(); ++i)
    texts[i] = answers[i].spans.empty() ? "" : answers[i].spans[0].text;
  const std::vector<double> answering = score(examples, texts).f1_each;

  std::vector<std::pair<double, double>> margins;  // With what answering gains.
  for (std::size_t i = 0; i < answers.size(); ++i) {
    if (answers[i].spans.empty()) continue;
    margins.emplace_back(answers[i].no_answer_score - answers[i].spans[0].score,
                         answering[i] - abstaining[i]);
  }
  if (margins.empty()) return 0;
  std::ranges::sort(margins);
  double best = std::min(0.0, margins.front().first - 1);
  double best_gain = 0;
  double gain = 0;
  for (std::size_t i = 0; i < margins.size(); ++i) {
    gain += margins[i].second;
    const double low = margins[i].first;
    const double high = i + 1 < margins.size() ? margins[i + 1].first : std::max(low + 2, 1.0);
    const double threshold = low <= 0 && 0 < high ? 0 : (low + high) / 2;
    const bool ties = std::abs(gain - best_gain) < 1e-9;
    if (low < high && (ties ? std::abs(threshold) < std::abs(best) : gain > best_gain)) {
      best = threshold;
      best_gain = gain;
    }
  }
  return best;
}

/// The ceiling of least log loss, by bisection on the loss's slope, and that loss.
inline std::pair<double, double> best_ceiling(std::span<const double> shares,
                                              std::span<const double> targets) {
  double low = 0;
  double high = 1;
  for (int round = 0; round < 20; ++round) {
    const double ceiling = (low + high) / 2;
    double slope = 0;
    for (std::size_t i = 0; i < shares.size(); ++i)
      slope += (1 - targets[i]) * shares[i] / (1 - ceiling * shares[i]) - targets[i] / ceiling;
    (slope > 0 ? high : low) = ceiling;
  }
  const double ceiling = (low + high) / 2;
  double loss = 0;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    const double confidence = std::max(ceiling * shares[i], 1e-300);
    loss -= targets[i] * std::log(confidence) + (1 - targets[i]) * std::log1p(-confidence);
  }
  return {ceiling, loss};
}

}  // namespace detail

/// `answers` list their 20 best spans. The threshold stays 0 unless the model may abstain, and `examples` has
/// questions both with and without an answer.
inline Calibration fit_calibration(std::span<const SpanExample> examples, std::span<const Answer> answers,
                                   bool may_abstain) {
  Calibration best;
  const std::size_t unanswerable = detail::count_unanswerable(examples);
  if (may_abstain && unanswerable > 0 && unanswerable < examples.size())
    best.threshold = detail::best_threshold(examples, answers);

  std::vector<std::string> texts;
  texts.reserve(answers.size());
  for (const Answer& answer : answers)
    texts.push_back(best.abstains(answer, may_abstain) ? "" : answer.spans[0].text);
  // Platt's targets, just short of 0 and 1, keep a small dev set from teaching certainty.
  std::vector<double> targets = score(examples, texts).exact_each;
  const auto right = static_cast<double>(std::ranges::count(targets, 1.0));
  for (double& target : targets)
    target = target == 1 ? (right + 1) / (right + 2) : 1 / (answers.size() - right + 2);

  double least_loss = std::numeric_limits<double>::infinity();
  std::vector<double> shares(answers.size());
  // The last discount leaves "no answer" out.
  for (const double discount : may_abstain ? std::vector{0.0} : std::vector{0.0, 2.0, 4.0, 8.0, 100.0}) {
    for (int sixths = -18; sixths <= 36; ++sixths) {
      const Calibration tried{std::exp2(sixths / 6.0), 1, best.threshold, discount};
      std::ranges::transform(answers, shares.begin(), [&](const Answer& answer) {
        return tried.confidence(tried.winning_score(answer, may_abstain),
                                tried.log_total(answer, may_abstain));
      });
      if (const auto [ceiling, loss] = detail::best_ceiling(shares, targets); loss < least_loss) {
        least_loss = loss;
        best = {tried.temperature, ceiling, tried.threshold, discount};
      }
    }
  }
  return best;
}

}  // namespace legere

// ==== legere/pipeline/span_decoder.hpp
// The one span decoder, for evaluation in training, the library and the program.
//
// It is exact: of all spans from s to e that lie in one window, are at most the longest allowed and start and
// end where answers may, it keeps the best by the raw score  start_s + end_e.  Raw scores compare across
// windows and documents, which a softmax for each window would not. A piece of text counts once, at its best
// score. "No answer" scores  start_0 + end_0  in the window where that is least.
// Under boundaries, start_s and end_e each pool the logits of their piece.

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

namespace legere {

/// Takes one question's windows one at a time, in memory that does not grow with their number.
class SpanDecoder {
 public:
  struct Rules {
    std::size_t max_answer_length = 64;
    bool no_answer = false;
    std::size_t top_k = 1;
    bool disjoint = false;  ///< Each of the top k is the best that overlaps none before it.
    Calibration calibration{};
  };

  SpanDecoder(TokenizedDocuments documents, const Rules& rules)
      : documents_(std::move(documents)),
        rules_(rules),
        capacity_(std::max(candidates_needed(rules), Calibration::rivals)) {}

  /// `logits` is [sequence length, 2], and the window's first token is its row `first_row`.
  void add_window(const Logits& logits, DocumentWindow in, std::size_t first_row) {
    null_score_ = std::min(null_score_, no_answer_score(logits));
    const TokenRange window = in.tokens;
    const auto& tokens = documents_[in.document]->tokens();
    const auto logit = [&](std::size_t token, std::size_t side) {
      return pooled_logit(
          logits, in.rows_of(documents_[in.document]->speaking_for(token, side, window), first_row), side);
    };
    std::vector<double> end_logits(window.size());
    for (std::size_t end = window.begin; end < window.end; ++end) {
      if (tokens[end].may_end) end_logits[end - window.begin] = logit(end, 1);
    }
    for (std::size_t start = window.begin; start < window.end; ++start) {
      if (!tokens[start].may_start) continue;
      const double start_logit = logit(start, 0);
      const std::size_t limit = std::min(window.end, start + rules_.max_answer_length);
      for (std::size_t end = start; end < limit; ++end) {
        const double score = start_logit + end_logits[end - window.begin];
        if (score >= threshold_ && tokens[end].may_end)
          keep({score, {in.document, {tokens[start].bytes.begin, tokens[end].bytes.end}}});
      }
    }
  }

  Answer finish() const {
    Answer answer;
    answer.no_answer_score = null_score_;
    for (const auto& [score, place] : best_)
      answer.spans.push_back({.bytes = place.bytes, .score = score, .document = place.document});
    rules_.calibration.apply(answer, rules_.no_answer);
    if (rules_.disjoint) drop_overlapping(answer.spans);
    answer.spans.resize(std::min(answer.spans.size(), rules_.top_k));
    answer.spans.shrink_to_fit();
    add_texts(answer.spans);
    if (answer.bytes.size() > 0) static_cast<Candidate&>(answer) = answer.spans.front();
    return answer;
  }

 private:
  void add_texts(std::vector<Candidate>& spans) const {
    std::map<std::size_t, std::vector<Candidate*>> by_document;
    for (Candidate& span : spans) by_document[span.document].push_back(&span);
    for (const auto& [document, own] : by_document) {
      const std::string_view text = documents_[document]->text();
      std::vector<TextRange> bytes(own.size());
      std::ranges::transform(own, bytes.begin(), &Candidate::bytes);
      const std::vector<TextRange> code_points = to_code_points(text, bytes);
      for (std::size_t i = 0; i < own.size(); ++i) {
        own[i]->text = text.substr(bytes[i].begin, bytes[i].size());
        own[i]->start = code_points[i].begin;
        own[i]->end = code_points[i].end;
      }
    }
  }

  /// A span of up to L tokens overlaps fewer than 2 L² others. The margin is for tokens that share a
  /// character.
  static std::size_t candidates_needed(const Rules& rules) {
    if (!rules.disjoint) return rules.top_k;
    const double overlapped = 2 * std::pow(rules.max_answer_length + 4.0, 2);
    return static_cast<std::size_t>(std::min(1 + (rules.top_k - 1) * overlapped, 1e18));
  }

  struct Scored {
    double score;
    SpanPlace place;

    /// Best first; among equals, the earlier and then the shorter.
    bool operator<(const Scored& other) const {
      return score != other.score ? score > other.score : place < other.place;
    }
  };

  void keep(const Scored& span) {
    const auto [known, is_new] = scores_.try_emplace(span.place, span.score);
    if (!is_new) {
      if (known->second >= span.score) return;
      best_.erase({std::exchange(known->second, span.score), span.place});
    }
    best_.insert(span);
    if (best_.size() > capacity_) scores_.erase(best_.extract(std::prev(best_.end())).value().place);
    if (best_.size() == capacity_) threshold_ = best_.rbegin()->score;
  }

  TokenizedDocuments documents_;
  Rules rules_;
  std::size_t capacity_;
  std::set<Scored> best_;
  std::map<SpanPlace, double> scores_;  ///< Of the spans in `best_`.
  double threshold_ = -std::numeric_limits<double>::infinity();
  double null_score_ = std::numeric_limits<double>::infinity();
};

}  // namespace legere

// ==== legere/pipeline/span_reader.hpp
// From a span question to the sequences that the encoder reads: a window of one document in each.

#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace legere {

struct SpanQuestion {
  TokenIds ids{};
  bool cut = false;
  TokenizedDocuments documents{};
  std::vector<DocumentWindow> windows{};
};

class SpanReader {
 public:
  using Cache = Passages<TokenizedPassage>;

  SpanReader(AnyLongInput long_input, const Network& network, AnswerEdges edges)
      : windowing_(std::move(long_input), Task::span, network),
        tokenizer_(network.tokenizer()),
        edges_(edges) {}

  const Windowing& windowing() const { return windowing_; }
  const AnswerEdges& edges() const { return edges_; }
  void set_boundaries(Boundaries boundaries) { edges_.boundaries = boundaries; }

  SpanQuestion prepare(const SpanExample& example, Cache& passages) const {
    return detail::naming_example(example.id, [&] {
      const auto [text, cut] = question_of(example);
      SpanQuestion question{
          tokenizer_.encode(std::string_view(text).substr(trim(text, {0, text.size()}).begin)).ids, cut};
      // A dialogue comes newest turn first, so its oldest turns are the ones cut.
      if (question.ids.size() > windowing_.longest_question()) {
        question.ids.resize(windowing_.longest_question());
        question.cut = true;
      }
      add_document(question, example.context, example.boundaries, passages);
      for (const Document& other : example.other_documents)
        add_document(question, other.text, other.boundaries, passages);
      return question;
    });
  }

  Sequence sequence(const SpanQuestion& question, DocumentWindow window) const {
    return Sequence::pair(tokenizer_.pair_template(), question.ids,
                          slice(question.documents[window.document]->ids(), window.tokens));
  }

  Index sequence_length(const SpanQuestion& question, DocumentWindow window) const {
    return static_cast<Index>(Sequence::control_tokens(tokenizer_.pair_template()) + question.ids.size() +
                              window.tokens.size());
  }

 private:
  void add_document(SpanQuestion& question, const SharedText& text, std::span<const TextRange> boundaries,
                    Cache& passages) const {
    if (edges_.boundaries != Boundaries::given) boundaries = {};
    const auto tokenize = [&] { return TokenizedPassage(tokenizer_, text, edges_, boundaries); };
    auto passage = passages.get(text, tokenize);
    // Questions on one text may each bring their own boundaries.
    if (!std::ranges::equal(passage->given_boundaries(), boundaries))
      passage = std::make_shared<const TokenizedPassage>(tokenize());
    for (const TokenRange tokens : windowing_.windows(passage->ids().size(), question.ids.size()))
      question.windows.push_back({question.documents.size(), tokens});
    question.documents.push_back(std::move(passage));
  }

  Windowing windowing_;
  Tokenizer tokenizer_;
  AnswerEdges edges_;
};

}  // namespace legere

// ==== legere/pipeline/span_lessons.hpp
// Training samples for the span task. A lesson is the windows that share one softmax: a single window, or all
// of a question's.
//
//     L = (loss of the start + loss of the end) / 2
//
// The classes are "no answer", which is a sequence's first token, and the tokens that answers may start or
// end with. A lone window without boundaries has all its tokens for classes, as in transformers.

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace legere {

/// The tokens of the first document that training points at: the gold answer, widened to the boundaries.
/// Nothing, for an unanswerable question.
inline std::optional<TokenRange> gold_tokens(const SpanExample& example, const SpanQuestion& question) {
  if (example.answers->empty()) return std::nullopt;
  const TextRange bytes = locate_answer(example);
  return detail::naming_example(example.id, [&] {
    const TokenizedPassage& passage = *question.documents.front();
    const std::optional<TokenRange> tokens = passage.tokens_of(bytes);
    require(tokens.has_value(), "the answer holds nothing that the tokenizer keeps");
    const std::optional<TokenRange> widened = passage.widened(*tokens);
    require(widened.has_value(), "the answer lies outside the example's boundaries");
    return widened;
  });
}

class SpanLessons {
 public:
  /// The set refers to `reader`, which must outlive it.
  static TrainingSet training_set(const SpanReader& reader, std::span<const SpanExample> examples,
                                  const LossFunction& loss) {
    const auto lessons = std::make_shared<SpanLessons>(reader, loss);
    TrainingSet set;
    SpanReader::Cache passages(examples);
    for (std::size_t i = 0; i < examples.size(); ++i) lessons->add(examples[i], i, passages, set);
    set.build = [lessons](std::span<const std::size_t> numbers, BatchQueue&) {
      std::vector<Sample> samples;
      samples.reserve(numbers.size());
      for (const std::size_t number : numbers) samples.push_back(lessons->sample(number));
      return samples;
    };
    return set;
  }

  SpanLessons(const SpanReader& reader, LossFunction loss) : reader_(&reader), loss_(std::move(loss)) {}

 private:
  struct Lesson {
    std::shared_ptr<const SpanQuestion> question;
    std::span<const DocumentWindow> windows;
    std::optional<TokenRange> answer;  ///< Only if it lies whole in one of the windows.
  };

  /// The rows whose pooled logits are a class's.
  struct Place {
    std::size_t window = 0;
    TokenRange rows{};
  };

  struct Classes {
    std::vector<Place> places{};
    std::size_t target = 0;
  };

  bool one_softmax() const { return reader_->windowing().policy().one_softmax; }

  void add(const SpanExample& example, std::size_t position, SpanReader::Cache& passages, TrainingSet& set) {
    const auto question = std::make_shared<const SpanQuestion>(reader_->prepare(example, passages));
    const std::optional<TokenRange> answer = gold_tokens(example, *question);
    const auto holds_answer = [&](DocumentWindow window) {
      return answer && window.document == 0 && window.tokens.contains(*answer);
    };
    const std::span all(question->windows);
    if (answer && std::ranges::none_of(all, holds_answer)) {
      ++set.unreachable;
      if (one_softmax()) return;  // It would teach that the whole passage has no answer.
    }
    const std::size_t each = one_softmax() ? all.size() : 1;
    for (std::size_t first = 0; first < all.size(); first += each) {
      const auto windows = all.subspan(first, each);
      lessons_.push_back(
          {question, windows, std::ranges::any_of(windows, holds_answer) ? answer : std::nullopt});
      SampleOrigin& origin = set.origins.emplace_back(SampleOrigin{.example = position, .batch_share = each});
      for (const DocumentWindow window : windows) {
        const Index length = reader_->sequence_length(*question, window);
        origin.tokens += length;
        set.longest_sequence = std::max(set.longest_sequence, length);
      }
    }
  }

  /// `side` is 0 for the start and 1 for the end. Every window's first token is its row `first_row`.
  Classes classes(const Lesson& lesson, std::span<const Logits> logits, std::size_t first_row,
                  std::size_t side) const {
    const TokenizedDocuments& documents = lesson.question->documents;
    const std::size_t gold = !lesson.answer ? 0 : side == 0 ? lesson.answer->begin : lesson.answer->end - 1;
    Classes found;
    if (!one_softmax() && !documents[lesson.windows.front().document]->is_bounded()) {
      for (std::size_t row = 0; row < logits.front().rows(); ++row)
        found.places.push_back({0, {row, row + 1}});
      if (lesson.answer) found.target = first_row + gold - lesson.windows.front().tokens.begin;
      return found;
    }

    const auto logit = [&](Place place) { return pooled_logit(logits[place.window], place.rows, side); };
    found.places.push_back(
        {static_cast<std::size_t>(std::ranges::min_element(logits, {}, no_answer_score) - logits.begin()),
         {0, 1}});
    std::map<std::pair<std::size_t, std::size_t>, std::size_t> class_of;  // By document and token.
    for (std::size_t w = 0; w < lesson.windows.size(); ++w) {
      const auto [document, tokens] = lesson.windows[w];
      for (std::size_t token = tokens.begin; token < tokens.end; ++token) {
        const TokenizedPassage::Token& edges = documents[document]->tokens()[token];
        const bool is_gold = lesson.answer && document == 0 && token == gold;
        if (!is_gold && !(side == 0 ? edges.may_start : edges.may_end)) continue;
        const Place place{
            w, lesson.windows[w].rows_of(documents[document]->speaking_for(token, side, tokens), first_row)};
        const auto [known, is_new] = class_of.try_emplace({document, token}, found.places.size());
        if (is_new) found.places.push_back(place);
        if (logit(place) > logit(found.places[known->second])) found.places[known->second] = place;
        if (is_gold) found.target = known->second;
      }
    }
    return found;
  }

  double loss(const Lesson& lesson, std::span<const Logits> logits, std::size_t first_row) const {
    double total = 0;
    for (std::size_t side = 0; side < 2; ++side) {
      const auto [places, target] = classes(lesson, logits, first_row, side);
      std::vector<double> values;
      values.reserve(places.size());
      for (const auto& [window, rows] : places) values.push_back(pooled_logit(logits[window], rows, side));
      std::vector<double> gradient(places.size());
      total += loss_(values, target, gradient);
      for (std::size_t i = 0; i < places.size(); ++i) {
        const Logits& own = logits[places[i].window];
        for (std::size_t row = places[i].rows.begin; row < places[i].rows.end; ++row)
          own.gradient_at(row, side) += gradient[i] / 2 * std::exp(own.row(row)[side] - values[i]);
      }
    }
    return total / 2;
  }

  Sample sample(std::size_t number) const {
    const Lesson& lesson = lessons_[number];
    Sample result;
    for (std::size_t w = 0; w < lesson.windows.size(); ++w) {
      result.sequences.push_back(reader_->sequence(*lesson.question, lesson.windows[w]));
      result.sequences.back().key = RandomKey{number}[w];
    }
    result.loss = [this, &lesson, first_row = result.sequences.front().passage_begin](
                      std::span<const Logits> logits) { return loss(lesson, logits, first_row); };
    return result;
  }

  const SpanReader* reader_;
  LossFunction loss_;
  std::vector<Lesson> lessons_;
};

}  // namespace legere

// ==== legere/pipeline/span_task.hpp
// The span task, as the engine sees it: from examples to answers, scores or training samples.

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace legere {

class SpanTask {
 public:
  using Example = SpanExample;
  using Result = Answer;
  using Metrics = SpanMetrics;
  using ErasedHead = AnySpanHead;
  static constexpr Task kind = Task::span;
  static constexpr int usual_batch_size = 16;

  SpanTask(AnySpanHead head, AnyLongInput long_input, const Network& network)
      : head_(std::move(head)),
        reader_(std::move(long_input), network,
                edges_of(head_.given, network.checkpoint().settings_for(kind))) {
    const Config saved = network.checkpoint().settings_for(kind);
    max_answer_length_ = head_.given.max_answer_length.value_or(saved.get("max_answer_length", 64));
    no_answer_ = head_.given.no_answer.value_or(saved.get("no_answer", false));
    calibration_ = Calibration::read(saved);
    require(max_answer_length_ >= 1, "the maximum answer length must be at least 1 token, not ",
            max_answer_length_);
  }

  const AnyHead& head() const { return head_; }
  const AnyLongInput& long_input() const { return reader_.windowing().policy(); }

  Json to_save() const {
    Json settings = reader_.windowing().to_save();
    settings.update({{"max_answer_length", max_answer_length_},
                     {"no_answer", no_answer_},
                     {"whole_words", reader_.edges().whole_words},
                     {"boundaries", json_of(boundaries_names, reader_.edges().boundaries)}});
    settings.update(calibration_.to_save());
    return settings;
  }

  /// Any text is a valid question and a valid passage.
  void check(std::span<const Example> examples) const {
    require_utf8_texts(examples);
    for (const Example& example : examples) {
      detail::naming_example(example.id, [&] {
        question_of(example);
        check_boundaries(example.context, example.boundaries);
        for (const Document& other : example.other_documents) {
          require_utf8(other.text);
          check_boundaries(other.text, other.boundaries);
        }
      });
    }
  }

  std::vector<Answer> predict(const Network& network, std::span<const Example> examples,
                              const PredictOptions& options) const {
    require(options.top_k >= 1, "top_k must be at least 1, not ", options.top_k);
    const SpanDecoder::Rules rules{static_cast<std::size_t>(max_answer_length_), no_answer_,
                                   static_cast<std::size_t>(options.top_k), options.disjoint, calibration_};
    SpanReader::Cache passages(examples);
    const auto enqueue = [&](const Example&, const SpanQuestion& question, BatchQueue& queue,
                             Answer& answer) {
      const auto decoder = std::make_shared<SpanDecoder>(question.documents, rules);
      for (const DocumentWindow window : question.windows) {
        Sequence input = reader_.sequence(question, window);
        const std::size_t first_row = input.passage_begin;
        queue.add(std::move(input),
                  [=](const Logits& logits) { decoder->add_window(logits, window, first_row); });
      }
      queue.then([&answer, decoder, cut = question.cut] {
        answer = decoder->finish();
        answer.question_cut = cut;
      });
    };
    return predict_each<Answer>(
        network, examples, options,
        [&](const Example& example) { return reader_.prepare(example, passages); }, enqueue);
  }

  /// Of each example's own `context`.
  std::vector<Survey> survey(std::span<const Example> examples) const {
    SpanReader::Cache passages(examples);
    std::vector<Survey> surveys;
    for (const Example& example : examples) {
      const SpanQuestion question = reader_.prepare(example, passages);
      const TokenizedPassage& passage = *question.documents.front();
      const std::vector<TokenRange> windows =
          reader_.windowing().windows(passage.ids().size(), question.ids.size());
      Survey& survey = surveys.emplace_back(
          Survey::of_lengths(question.ids.size(), question.cut, passage.ids().size(), windows));
      if (!example.answers) continue;
      if (example.answers->empty() && (no_answer_ || passage.ids().empty()))
        survey.best_exact = survey.best_f1 = 1;
      AnswerReach reach(passage, windows, max_answer_length_, survey);
      for (const GoldAnswer& answer : *example.answers) reach.add(answer);
    }
    return surveys;
  }

  static Metrics score(std::span<const Example> examples, std::span<const Answer> answers) {
    std::vector<std::string> texts(answers.size());
    std::vector<double> confidences(answers.size());
    std::ranges::transform(answers, texts.begin(), &Answer::text);
    std::ranges::transform(answers, confidences.begin(), &Answer::confidence);
    Metrics metrics = legere::score(examples, texts);
    metrics.calibration_error = calibration_error(confidences, metrics.exact_each);
    return metrics;
  }

  /// The task as it should decode after training on `examples`. Settings that the head gave stay as they are.
  /// `begun` is the identity of the run that this one goes on with, if any.
  SpanTask fitted_to(std::span<const Example> examples, const Json& begun) const {
    require_labels(examples);
    SpanTask fitted = calibrated_as({});
    if (!head_.given.boundaries && !begun.empty() && !begun.contains("boundaries"))
      fitted.reader_.set_boundaries(Boundaries::none);
    SpanReader::Cache passages(examples);
    for (const Example& example : examples) {
      const std::optional<TokenRange> answer =
          gold_tokens(example, fitted.reader_.prepare(example, passages));
      if (!answer && !head_.given.no_answer) fitted.no_answer_ = true;
      if (answer && !head_.given.max_answer_length)
        fitted.max_answer_length_ = std::max(fitted.max_answer_length_, static_cast<int>(answer->size()));
    }
    return fitted;
  }

  /// The task calibrated on these answers, which it then decides again. They list their 20 best spans.
  SpanTask calibrated_on(std::span<const Example> examples, std::span<Answer> answers) const {
    SpanTask calibrated = *this;
    calibrated.calibration_ = fit_calibration(examples, answers, no_answer_);
    for (Answer& answer : answers) calibrated.calibration_.apply(answer, no_answer_);
    return calibrated;
  }

  SpanTask calibrated_as(const Config& saved) const {
    SpanTask calibrated = *this;
    calibrated.calibration_ = Calibration::read(saved);
    return calibrated;
  }

  /// The set refers to this task, which must outlive it.
  TrainingSet training_set(std::span<const Example> examples, const LossFunction& loss) const {
    require_labels(examples);
    return SpanLessons::training_set(reader_, examples, loss);
  }

 private:
  /// A saved model that names no boundaries was trained without.
  static AnswerEdges edges_of(const SpanSettings& given, const Config& saved) {
    const auto name = saved.get<std::string>("boundaries", saved.values().empty() ? "given" : "none");
    const auto* const found = std::ranges::find(boundaries_names, name);
    require(found != boundaries_names.end(), saved.source(), ": boundaries must be one of ",
            comma_separated(boundaries_names));
    return {given.whole_words.value_or(saved.get("whole_words", true)),
            given.boundaries.value_or(static_cast<Boundaries>(found - boundaries_names.begin()))};
  }

  void check_boundaries(std::string_view text, std::span<const TextRange> boundaries) const {
    if (reader_.edges().boundaries == Boundaries::given) require_within(text, boundaries);
  }

  AnySpanHead head_;
  SpanReader reader_;
  int max_answer_length_ = 0;
  bool no_answer_ = false;
  Calibration calibration_;
};

}  // namespace legere

// ==== legere/train/gradient_check.hpp
// Looking at gradients, and checking them against finite differences: the test for a new head or loss.

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace legere {

struct Gradients {
  double loss = 0;                                       ///< The mean over all samples.
  std::map<std::string, std::vector<double>> by_name{};  ///< Under the checkpoint's names, row-major.
};

/// The worst disagreement that was found, relative to the gradient's size.
struct GradientCheck {
  double error = 0;
  std::string tensor{};
};

namespace detail {

inline double whole_loss(Learner& learner, const TrainingSet& set, const std::optional<nn::Noise>& noise) {
  const double weight = 1.0 / set.size();
  return weight * learner.accumulate(set, set.all_numbers(), weight, noise).sum();
}

/// The elements of one of a parameter's named parts.
inline Tensor part_of(Tensor whole, const nn::Parameter& parameter, std::size_t part) {
  return whole.reshaped(1, whole.size())
      .column_range(static_cast<Index>(part) * parameter.part_size(), parameter.part_size());
}

}  // namespace detail

inline Gradients compute_gradients(Learner& learner, const TrainingSet& set,
                                   const std::optional<nn::Noise>& noise) {
  learner.device().zero(learner.parameters().gradients());
  Gradients result{.loss = detail::whole_loss(learner, set, noise)};
  for (nn::ParameterId id = 0; id < learner.table().size(); ++id) {
    const nn::Parameter& parameter = learner.table()[id];
    for (std::size_t part = 0; part < parameter.names.size(); ++part) {
      const Tensor gradient = detail::part_of(learner.parameters().views()[id].gradient, parameter, part);
      result.by_name[parameter.names[part]] = learner.device().downloaded(gradient);
    }
  }
  return result;
}

/// Moves each tensor along a random direction d, with dropout on, and compares  gradient · d  with
/// (L(θ + h d) - L(θ - h d)) / 2h.  In fp64 a right gradient agrees to about 1e-6.
inline GradientCheck check_gradients(Learner& learner, const TrainingSet& set, RandomKey key) {
  const Device& device = learner.device();
  require(device.info().activation_type == DType::fp64, "checking gradients needs the backend Cpu<Fp64>");
  constexpr double h = 1e-6;
  constexpr double smallest_scale = 1e-3;  // Below it, the rounding of the two losses would show.
  const nn::Noise noise{key[0]};
  const Gradients gradients = compute_gradients(learner, set, noise);

  GradientCheck worst;
  for (nn::ParameterId id = 0; id < learner.table().size(); ++id) {
    const nn::Parameter& parameter = learner.table()[id];
    for (std::size_t part = 0; part < parameter.names.size(); ++part) {
      const Tensor value = detail::part_of(learner.parameters().views()[id].value, parameter, part);
      const std::vector<double> start = device.downloaded(value);
      std::vector<double> direction(start.size());
      for (std::size_t i = 0; i < start.size(); ++i) direction[i] = key[1][id][part][i].normal();

      const auto loss_at = [&](double distance) {
        std::vector<double> moved = start;
        for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += distance * direction[i];
        device.upload(host_tensor(moved), value);
        const double loss = detail::whole_loss(learner, set, noise);
        device.upload(host_tensor(start), value);
        return loss;
      };
      const double measured = (loss_at(h) - loss_at(-h)) / (2 * h);
      const std::vector<double>& gradient = gradients.by_name.at(parameter.names[part]);
      const double claimed = std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0);
      const double error =
          std::abs(measured - claimed) / std::max({std::abs(measured), std::abs(claimed), smallest_scale});
      if (!(error <= worst.error)) worst = {error, parameter.names[part]};
    }
  }
  return worst;
}

}  // namespace legere

// ==== legere/train/report.hpp
// What a training run tells its caller: before the first step, on the way, and at the end.

#include <optional>
#include <string>
#include <vector>

namespace legere {

struct FitPlan {
  MicroBatching batching{};
  Index bytes = 0;       ///< The estimated peak on the device.
  Index steps = 0;       ///< In all stages.
  Index steps_done = 0;  ///< More than 0 when the run resumes.
  double seconds = 0;    ///< For the steps that are left, from a short trial. Dev scores come on top.
};

struct DevScore {
  Index step = 0;
  double score = 0;              ///< Accuracy or F1, in percent.
  std::optional<double> loss{};  ///< Only if the run keeps the model of least loss.
};

/// A training sample as O2U ranks it.
struct Suspect {
  std::string id{};
  std::size_t example = 0;              ///< Its position in the data.
  std::optional<std::size_t> option{};  ///< If the sample judges one option alone.
  std::size_t window = 0;
  bool gold = false;       ///< The sample says that its window supports the labelled option.
  double excess_loss = 0;  ///< Its loss less the mean loss, summed over the cycles' epochs.
  bool dropped = false;
};

/// Under O2U, the losses and scores are those of the last stage.
struct FitReport {
  std::size_t samples = 0;
  std::vector<double> losses{};  ///< The mean over each step's samples.
  std::vector<DevScore> dev_scores{};
  std::size_t unreachable = 0;     ///< Span answers that lie whole in no window, and so were not taught.
  std::optional<DevScore> kept{};  ///< That of the resulting model.
  bool stopped_early = false;
  std::vector<Suspect> suspects{};  ///< The most suspect first.
  double seconds = 0;               ///< Over all sittings of a resumed run.
};

}  // namespace legere

// ==== legere/train/options.hpp
// What a user asks of a training run.

#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace legere {

/// Where a run saves itself as it goes. The same call goes on from the last save, and the folder ends as a
/// checkpoint.
struct RunFolderOptions {
  std::filesystem::path path{};     ///< If empty, the run lives in memory alone.
  std::optional<int> save_every{};  ///< In steps. Unset, every five minutes or so.
  bool overwrite = false;           ///< Allow a folder that holds another run or model, and replace that.
  bool reuse = false;               ///< If the folder holds this very run, finished, take its result.
};

struct FitOptions {
  /// Which of the models that were scored on the dev set is the result. Among equals it is the later.
  enum class Keep : std::uint8_t { best_score, least_loss, last };
  static constexpr std::array keep_names{"best-score", "least-loss", "last"};

  int epochs = 3;
  double learning_rate = 2e-5;  ///< The peak, reached after the warm-up; it then falls linearly towards 0.
  /// Samples in an update: (question, option) pairs for the discriminator, questions for other cloze heads,
  /// windows for span. 32, or 16 for span.
  std::optional<int> batch_size{};
  std::optional<int> max_steps{};   ///< Ends the run, and its schedule, before the epochs do.
  std::optional<double> dropout{};  ///< In place of the checkpoint's rates.
  std::uint64_t seed = 0;
  double warm_up = 0.1;  ///< A share of all steps.
  double clip_norm = 1;  ///< The largest norm of the whole gradient; 0 turns clipping off.
  ProgressCallback on_progress{};
  std::function<void(const DevScore&)> on_dev_score{};

  Keep keep = Keep::best_score;
  std::optional<int> dev_every{};  ///< In steps. Unset, after each epoch. The last step is always scored.
  std::optional<int> patience{};   ///< Stop after this many dev scores in a row that are no better.
  std::optional<double> memory{};  ///< The most to use on the device, in GB. Unset, what is free.
  RunFolderOptions folder{};
  Ranks ranks{};
  /// Asked before each micro-batch. On true, the run saves itself and throws Interrupted.
  std::function<bool()> should_stop{};
  std::function<void(const FitPlan&)> on_plan{};  ///< Before the first step.
  std::function<void(const std::string&)> on_warning{};
  bool calibrate = true;  ///< For span, with a dev set: fit the confidence and the no-answer threshold on it.

  void check() const {
    const auto at_least_one = [](const char* what, std::optional<int> value) {
      require(value.value_or(1) >= 1, what, " must be at least 1, not ", value.value_or(1));
    };
    at_least_one("epochs", epochs);
    at_least_one("the batch size", batch_size);
    at_least_one("the maximum of steps", max_steps);
    at_least_one("the steps between dev scores", dev_every);
    at_least_one("the steps between saves", folder.save_every);
    at_least_one("the patience", patience);
    require(std::isfinite(learning_rate) && learning_rate >= 0,
            "the learning rate must not be negative, and is ", learning_rate);
    const double rate = dropout.value_or(0);
    require(rate >= 0 && rate < 1, "dropout must be at least 0 and below 1, not ", rate);
    require(warm_up >= 0 && warm_up < 1, "the warm-up must be a share of at least 0 and below 1, not ",
            warm_up);
    require(clip_norm >= 0, "the clipping norm must not be negative, and is ", clip_norm);
    require(memory.value_or(1) > 0, "the memory must be more than 0 GB, not ", memory.value_or(1));
  }

  /// Those that decide the result.
  Json record() const {
    return {{"epochs", epochs},
            {"learning_rate", learning_rate},
            {"batch_size", json_of(batch_size)},
            {"max_steps", json_of(max_steps)},
            {"dropout", json_of(dropout)},
            {"seed", seed},
            {"warm_up", warm_up},
            {"clip_norm", clip_norm},
            {"keep", json_of(keep_names, keep)},
            {"dev_every", json_of(dev_every)},
            {"patience", json_of(patience)}};
  }

  void stop_if_asked() const {
    if (should_stop && should_stop()) throw Interrupted();
  }
};

}  // namespace legere

// ==== legere/pipeline/engine.hpp
// Predicting, training and saving, over erased policies. Policies are called once for each sample or step,
// where an indirect call costs nothing, so this is compiled once for each task and not for each pipeline.
// The long members are defined outside the class, which lets a build compile them just once; those
// that learn are in engine_training.hpp.

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace legere {

struct LoadOptions {
  ProgressCallback on_progress{};  ///< Of downloads.
  bool for_training = false;  ///< Leave the packing of the weights to the first prediction, if there is one.
};

/// The interface of every Pipeline. Its const members may be called from any number of threads.
template <class TaskType>
class Engine {
 public:
  using Example = typename TaskType::Example;
  using Result = typename TaskType::Result;
  using Metrics = typename TaskType::Metrics;
  using Member = Engine;  ///< What an ensemble holds of a pipeline.

  /// Finds or downloads a checkpoint, for a caller that wants to look at it before it loads a pipeline.
  static Checkpoint open_checkpoint(const std::filesystem::path& folder_or_id,
                                    const LoadOptions& options = {});

  Result predict(const Example& example, const PredictOptions& options = {}) const {
    return std::move(predict(std::span(&example, 1), options).front());
  }

  /// In the order of the examples. Faster than one at a time when the texts are short.
  std::vector<Result> predict(std::span<const Example> examples, const PredictOptions& options = {}) const;

  /// The official metrics, on labelled examples.
  Metrics evaluate(std::span<const Example> examples, const PredictOptions& options = {}) const;

  /// The official metrics of results already at hand.
  static Metrics score(std::span<const Example> examples, std::span<const Result> results);

  /// Fine-tunes from the unrounded values. If it throws, the pipeline is as it was.
  FitReport fit(std::span<const Example> examples, const FitOptions& options = {}) {
    return fit(examples, {}, options);
  }

  /// The same, scoring `dev` on the way, and keeping the model that does best on it.
  FitReport fit(std::span<const Example> examples, std::span<const Example> dev, FitOptions options);

  /// For span: fits the confidence and the no-answer threshold on labelled examples, as `fit` does on its dev
  /// set. Returns the metrics on them that result.
  Metrics calibrate(std::span<const Example> dev, const PredictOptions& options = {});

  /// Writes a checkpoint folder: weights in fp32, config, tokenizer, and the settings in legere.json.
  void save(const std::filesystem::path& folder, const SaveOptions& options = {}) const;

  /// Throws what `predict` would throw about these examples, without running the model.
  void check(std::span<const Example> examples) const;

  /// Likewise for `fit`, which also needs every label to be there and to match its text.
  void check_for_training(std::span<const Example> examples) const;

  /// Each example's lengths, and the best score that the windows and the answer limit allow.
  std::vector<Survey> survey(std::span<const Example> examples) const;

  /// The mean loss over all samples of `examples` and its gradients, with dropout off.
  Gradients gradients(std::span<const Example> examples) const;

  /// Compares every tensor's gradient with finite differences. Needs Cpu<Fp64>, and suits tiny models.
  GradientCheck check_gradients(std::span<const Example> examples, std::uint64_t seed = 0) const;

  /// The head's tensors that the checkpoint lacks. `fit` makes them; until then `predict` and `save` refuse.
  const std::vector<std::string>& new_tensors() const { return network_.missing_tensors(); }
  /// The checkpoint's tensors that this model has no use for.
  const std::vector<std::string>& unused_tensors() const { return network_.unused_tensors(); }
  const Shape& shape() const { return network_.model().architecture().shape; }
  const DeviceInfo& device() const { return network_.device().info(); }
  /// The lengths and decoding rules in force, as `save` writes them.
  Json settings() const { return task_.to_save(); }

 protected:
  struct Policies {
    AnyEncoder encoder{};
    typename TaskType::ErasedHead head{};
    AnyLoss loss{};
    AnyOptimizer optimizer{};
    AnyLongInput long_input{};
    std::shared_ptr<const Device> device{};
    bool for_training = false;
    bool long_input_is_default = false;  ///< The caller gave no value of it.
  };

  Engine(const Checkpoint& checkpoint, const Policies& policies);

 private:
  struct DevResult {
    TaskType task;
    Metrics metrics;
  };

  static DevResult score_dev(const TaskType& task, const Network& network, std::span<const Example> dev,
                             PredictOptions options, bool calibrates);
  Json identity(const TaskType& task, std::span<const Example> examples, std::span<const Example> dev) const;

  AnyLoss loss_;
  AnyOptimizer optimizer_;
  Network network_;
  TaskType task_;
};

template <class T>
Engine<T>::Engine(const Checkpoint& checkpoint, const Policies& policies)
    : loss_(policies.loss),
      optimizer_(policies.optimizer),
      network_(checkpoint, policies.encoder, policies.head, policies.device, policies.long_input.fusion),
      task_(policies.head, policies.long_input, network_) {
  if (const auto problem = pairing_problem(T::kind, policies.head, loss_, policies.long_input))
    fail(*problem);
  require(
      !policies.long_input_is_default || policies.long_input.shares_passage ||
          !checkpoint.settings_for(T::kind).get("shares_passage", false),
      checkpoint.name,
      " was trained with SharedPassage; name that policy, or pass load a value of another to read with it");
  if (network_.is_ready() && !policies.for_training) network_.packed();
}

template <class T>
Checkpoint Engine<T>::open_checkpoint(const std::filesystem::path& folder_or_id, const LoadOptions& options) {
  return Checkpoint::open(folder_or_id.string(), options.on_progress);
}

template <class T>
auto Engine<T>::predict(std::span<const Example> examples, const PredictOptions& options) const
    -> std::vector<Result> {
  if (!options.keep_going) {
    check(examples);
    return predict_in_shares(task_, network_, examples, options);
  }
  std::vector<Result> results(examples.size());
  std::vector<Example> sound;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    try {
      check(examples.subspan(i, 1));
      sound.push_back(examples[i]);
    } catch (const Error& error) {
      results[i].error = error.what();
    }
  }
  std::vector<Result> answered = predict_in_shares(task_, network_, std::span<const Example>(sound), options);
  auto next = answered.begin();
  for (Result& result : results) {
    if (result.error.empty()) result = std::move(*next++);
  }
  return results;
}

template <class T>
auto Engine<T>::evaluate(std::span<const Example> examples, const PredictOptions& options) const -> Metrics {
  require_labels(examples);
  return score(examples, predict(examples, options));
}

template <class T>
auto Engine<T>::score(std::span<const Example> examples, std::span<const Result> results) -> Metrics {
  for (const Result& result : results) require(result.error.empty(), result.error);
  return T::score(examples, results);
}

template <class T>
void Engine<T>::save(const std::filesystem::path& folder, const SaveOptions& options) const {
  save_checkpoint(network_, task_.head(), task_.to_save(), folder, options);
}

template <class T>
void Engine<T>::check(std::span<const Example> examples) const {
  task_.check(examples);
}

template <class T>
std::vector<Survey> Engine<T>::survey(std::span<const Example> examples) const {
  check(examples);
  return task_.survey(examples);
}

#ifdef LEGERE_PRECOMPILED
extern template class Engine<ClozeTask>;
extern template class Engine<SpanTask>;
#endif

}  // namespace legere

// ==== legere/pipeline/run_identity.hpp
// What makes a training run the same run: its settings by name, and fingerprints of its data and weights.
// They guard against mistakes, not against forgery.

#include <zlib.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace legere {

class Fingerprint {
 public:
  Fingerprint& add(std::string_view text) {
    const std::uint64_t size = text.size();  // Or moving a letter from one text to the next would not show.
    return add_bytes(&size, sizeof size).add_bytes(text.data(), text.size());
  }

  Fingerprint& add(const ClozeExample& example) {
    add(example.id).add(example.question).add(example.context.view()).add(concat(example.label.value_or(-1)));
    for (const std::string& option : example.options) add(option);
    return *this;
  }

  Fingerprint& add(const SpanExample& example) {
    add(example.id).add(example.question).add(example.context.view());
    for (const Document& other : example.other_documents) add(other.text.view());
    for (const Turn& turn : example.dialogue) add(turn.role).add(turn.utterance);
    for (const GoldAnswer& answer : example.answers.value_or(std::vector<GoldAnswer>{}))
      add(answer.text).add(concat(answer.start.value_or(-1)));
    return *this;
  }

  template <class Example>
  static std::string of(std::span<const Example> examples) {
    Fingerprint fingerprint;
    for (const Example& example : examples) fingerprint.add(example);
    return fingerprint.text();
  }

  /// Apart from the texts', since only some runs read them.
  static std::string of_boundaries(std::span<const SpanExample> examples) {
    Fingerprint fingerprint;
    const auto add_list = [&](std::span<const TextRange> list) {
      fingerprint.add(concat(list.size())).add_bytes(list.data(), list.size_bytes());
    };
    for (const SpanExample& example : examples) {
      add_list(example.boundaries);
      for (const Document& other : example.other_documents) add_list(other.boundaries);
    }
    return fingerprint.text();
  }

  /// Of the tensors that the checkpoint has; new ones follow from the seed.
  static std::string of_weights(const Network& network) {
    const nn::ParameterTable& table = network.model().table();
    const nn::ValueSource values = network.starting_values({});
    Fingerprint fingerprint;
    std::vector<float> piece(1 << 16);
    for (nn::ParameterId id = 0; id < table.size(); ++id) {
      if (std::ranges::contains(network.missing_tensors(), table[id].names.front())) continue;
      for (Index first = 0; first < table[id].size(); first += std::ssize(piece)) {
        const auto used = std::span(piece).first(std::min(std::ssize(piece), table[id].size() - first));
        values(id, first, used);
        fingerprint.add_bytes(used.data(), used.size_bytes());
      }
    }
    return fingerprint.text();
  }

  std::string text() const { return concat("#", std::hex, crc_); }

 private:
  Fingerprint& add_bytes(const void* bytes, std::size_t size) {
    if (size > 0) crc_ = crc32_z(crc_, static_cast<const Bytef*>(bytes), size);
    return *this;
  }

  uLong crc_ = 0;
};

/// Adds a policy's name under `axis`, and its settings after that.
inline void add_policy(Json& identity, const std::string& axis, const std::string& name,
                       const Json& settings) {
  identity[axis] = name;
  for (const auto& [key, value] : settings.items()) identity[name + " " + key] = value;
}

}  // namespace legere

// ==== legere/train/memory_plan.hpp
// Choosing the micro-batches that let a run fit in memory, or refusing it before anything is allocated.

#include <algorithm>
#include <iomanip>
#include <limits>
#include <optional>

namespace legere {

/// What a run asks of memory, beside its model.
struct MemoryNeeds {
  int weight_copies = 4;  ///< In the master type: values, gradients, two moments, and any others.
  Index longest_sequence = 0;
  Index batch_tokens = 0;  ///< No batch has more.
  Index key_copies = 0;    ///< The most segments that gather one token's keys and values, if any do.
};

/// The activations that a forward and a backward pass over `tokens` tokens take from the arena.
inline Index activation_bytes(const Shape& s, const DeviceInfo& device, Index tokens, bool recompute) {
  const Index element = size_of(device.activation_type);
  // q, k, v, their mixture, two branches and two norms; the feed-forward layer before and after its
  // activation.
  const Index block =
      (8 * s.hidden + 2 * s.feed_forward) * element + (s.heads + 4) * size_of(device.master_type);
  const Index blocks = recompute ? block + s.layers * s.hidden * element : s.layers * block;
  const Index embedding_and_gradients = (4 * s.embedding + 9 * s.hidden + s.feed_forward) * element;
  return tokens * (blocks + embedding_and_gradients);
}

class MemoryPlan {
 public:
  /// `available` is in bytes.
  MemoryPlan(const nn::Model& model, const DeviceInfo& device, const MemoryNeeds& needs, Index available)
      : shape_(model.architecture().shape), device_(device), needs_(needs), available_(available) {
    const Index rounded = device.activation_type == device.master_type ? 0 : size_of(device.activation_type);
    for (const nn::Parameter& parameter : model.table())
      fixed_ += parameter.size() * (needs.weight_copies * size_of(device.master_type) + rounded);
  }

  Index bytes(MicroBatching batching) const { return fixed_ + activations(batching); }
  bool fits(MicroBatching batching) const { return bytes(batching) <= available_; }

  /// The largest micro-batches that fit; with recomputation only if not even one sequence does without.
  MicroBatching choose() const {
    // A processor is as fast on a few hundred tokens as on thousands, so it leaves the memory to others.
    const Index modest =
        device_.on_host ? std::max<Index>(16, device_.threads) << 26 : std::numeric_limits<Index>::max();
    MicroBatching batching;
    for (const bool recompute : {false, true}) {
      batching = {device_.token_budget, recompute};
      while (batching.token_budget > needs_.longest_sequence &&
             (!fits(batching) || activations(batching) > modest)) {
        batching.token_budget = std::max(needs_.longest_sequence, batching.token_budget - 64);
      }
      if (fits(batching)) return batching;
    }
    fail("training needs at least ", std::setprecision(3), bytes(batching) / 1e9,
         " GB of memory, and may have ", available_ / 1e9, " GB; all but ", activations(batching) / 1e9,
         " GB is for the weights and the optimizer, whatever the batch size and length");
  }

 private:
  Index activations(MicroBatching batching) const {
    const Index tokens =
        std::max(needs_.longest_sequence, std::min(batching.token_budget, needs_.batch_tokens));
    const Index gathered = needs_.key_copies * 4 * shape_.hidden * size_of(device_.activation_type);
    return activation_bytes(shape_, device_, tokens, batching.recompute) + tokens * gathered;
  }

  Shape shape_;
  DeviceInfo device_;
  MemoryNeeds needs_;
  Index available_;
  Index fixed_ =
      300'000'000;  ///< Libraries' buffers, the data, a head's logits, and a tensor on its way to a file.
};

}  // namespace legere

// ==== legere/train/schedule.hpp
// The learning rate: linear from 0 to the peak over the warm-up, then linear towards 0, as in transformers.

namespace legere {

/// The share of the peak rate for the step that follows `done` earlier ones.
constexpr double warm_up_then_decay(Index done, Index total, double warm_up_share) {
  // Rounded down, so that a run of very few steps does not spend one of them at a rate of 0.
  const auto warm_up = static_cast<Index>(static_cast<double>(total) * warm_up_share + 1e-9);
  return done < warm_up ? static_cast<double>(done) / static_cast<double>(warm_up)
                        : static_cast<double>(total - done) / static_cast<double>(total - warm_up);
}

}  // namespace legere

// ==== legere/train/stage.hpp
// A stretch of training with one optimizer and one schedule. An ordinary run is one stage, and O2U has three.
// All of a step follows from its number, which is why a run can resume from any.

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace legere {

/// The independent streams of randomness that a run's seed gives.
struct RunKeys {
  explicit RunKeys(std::uint64_t seed)
      : new_tensors(RandomKey{seed}[0]), order(RandomKey{seed}[1]), dropout(RandomKey{seed}[2]) {}
  RandomKey new_tensors, order, dropout;
};

struct Stage {
  std::string name{};
  std::vector<bool> uses{};  ///< For each sample of the set.
  Index batch_size = 1;
  RunKeys keys{0};
  AnyOptimizer optimizer{};
  Index steps = 0;
  double peak_rate = 0;
  std::function<double(Index steps_done)> rate{};

  Index samples() const { return std::ranges::count(uses, true); }
  Index epoch_steps() const { return divide_up(samples(), batch_size); }

  std::vector<std::size_t> order(Index epoch) const {
    std::vector<std::size_t> numbers = permutation(uses.size(), keys.order[epoch]);
    std::erase_if(numbers, [&](std::size_t number) { return !uses[number]; });
    return numbers;
  }
};

/// Ordinary training. `options.batch_size` must be set.
inline Stage fitting(std::string name, std::vector<bool> uses, const AnyOptimizer& optimizer,
                     const FitOptions& options) {
  Stage stage{std::move(name), std::move(uses), *options.batch_size, RunKeys(options.seed), optimizer};
  require(stage.samples() > 0, "there is nothing to train on");
  stage.steps = options.epochs * stage.epoch_steps();
  if (options.max_steps) stage.steps = std::min<Index>(*options.max_steps, stage.steps);
  stage.peak_rate = options.learning_rate;
  stage.rate = [peak = stage.peak_rate, total = stage.steps, warm_up = options.warm_up](Index done) {
    return peak * warm_up_then_decay(done, total, warm_up);
  };
  return stage;
}

}  // namespace legere

// ==== legere/train/o2u.hpp
// O2U (Huang et al. 2019), as Wang et al. 2021 use it in section 3.2, to find mislabelled samples.
//
// After an ordinary fit, the learning rate is cycled, so that the model swings between overfitting and
// underfitting. It forgets a wrong label first, so such a sample gathers the most loss. The worst are
// dropped, and training starts again from the pretrained values.
//
//     r(e) = (1 - s) r_max + s r_min,    s = (1 + e mod c) / c
//     S_i = Σ_e (loss_i(e) - mean_j loss_j(e))

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <span>
#include <vector>

namespace legere {

/// The rate throughout an epoch of the cycles, counted from 0.
inline double cyclic_rate(const O2u& o2u, Index epoch) {
  const double s = static_cast<double>(1 + epoch % o2u.cycle_epochs) / o2u.cycle_epochs;
  return (1 - s) * o2u.max_rate + s * o2u.min_rate;
}

/// The cycles go over the samples that the first fit saw, which is all unless `max_steps` cut its first
/// epoch.
inline Stage cycling(const Stage& first_fit, const O2u& o2u) {
  Stage stage{.name = "O2U cycle",
              .uses = std::vector<bool>(first_fit.uses.size()),
              .batch_size = o2u.batch_size.value_or(divide_up(first_fit.batch_size, 2)),
              .keys = RunKeys(first_fit.keys.order.bits),
              .optimizer = AnyOptimizer::of(Adam{}),
              .peak_rate = o2u.max_rate};
  std::vector<std::size_t> seen = first_fit.order(0);
  seen.resize(std::min(std::ssize(seen), first_fit.steps * first_fit.batch_size));
  for (const std::size_t number : seen) stage.uses[number] = true;
  const Index epoch_steps = stage.epoch_steps();
  stage.steps = epoch_steps * o2u.cycle_epochs * o2u.cycles;
  stage.rate = [o2u, epoch_steps](Index done) { return cyclic_rate(o2u, done / epoch_steps); };
  return stage;
}

struct Denoised {
  std::vector<Suspect> suspects{};  ///< The most suspect first, without their ids.
  std::vector<bool> keeps{};        ///< For each sample of the set.
};

/// `totals` has each sample's loss summed over the epochs, and `cycled` says which took part.
inline Denoised denoise(std::span<const SampleOrigin> origins, const std::vector<bool>& cycled,
                        std::span<const double> totals, const O2u& o2u) {
  std::vector<std::size_t> ranked;
  for (std::size_t number = 0; number < origins.size(); ++number) {
    if (cycled[number]) ranked.push_back(number);
  }
  std::ranges::stable_sort(ranked, std::greater{}, [&](std::size_t number) { return totals[number]; });
  const double mean = std::accumulate(totals.begin(), totals.end(), 0.0) / ranked.size();

  const bool any = o2u.candidates == O2u::Candidates::all;
  const auto is_candidate = [&](std::size_t number) {
    return any || (origins[number].gold && origins[number].windows > 1);
  };
  std::map<std::size_t, Index> candidates_left;  // By example.
  for (const std::size_t number : ranked)
    candidates_left[origins[number].example] += is_candidate(number) ? 1 : 0;
  const Index candidates = std::ranges::count_if(ranked, is_candidate);
  Index to_drop = candidates - static_cast<Index>(std::floor((1 - o2u.drop) * candidates + 1e-9));

  Denoised result{.keeps = std::vector<bool>(origins.size(), true)};
  for (const std::size_t number : ranked) {
    const SampleOrigin& origin = origins[number];
    const bool dropped =
        to_drop > 0 && is_candidate(number) && (any || --candidates_left[origin.example] > 0);
    to_drop -= dropped ? 1 : 0;
    result.keeps[number] = !dropped;
    result.suspects.push_back(
        {"", origin.example, origin.option, origin.window, origin.gold, totals[number] - mean, dropped});
  }
  return result;
}

}  // namespace legere

// ==== legere/train/run_state.hpp
// Where a run stands between two steps. With the weights and the optimizer's moments, this is all that it
// needs to go on: the order of the data and dropout follow from the seed, and RecAdam's anchor is the
// starting model.

#include <algorithm>
#include <optional>
#include <vector>

namespace legere {

struct RunState {
  int stage = 0;
  std::vector<double> losses{};  ///< Of the stage's steps so far.
  std::vector<DevScore> dev_scores{};
  std::vector<double> cycle_losses{};  ///< O2U's total for each sample.
  MicroBatching batching{};            ///< Other micro-batches would round differently.
  double seconds = 0;

  Index step() const { return std::ssize(losses); }

  /// The dev score of the model to keep, so far.
  std::optional<DevScore> kept(FitOptions::Keep keep) const {
    if (dev_scores.empty()) return std::nullopt;
    if (keep == FitOptions::Keep::last) return dev_scores.back();
    return *std::ranges::max_element(dev_scores.rbegin(), dev_scores.rend(), {}, merit);
  }

  bool out_of_patience(std::optional<int> patience) const {
    return patience && dev_scores.end() - std::ranges::max_element(dev_scores, {}, merit) > *patience;
  }

  Json to_save() const {
    Json scores = Json::array();
    for (const DevScore& score : dev_scores) scores.push_back(record(score));
    return {{"stage", stage},
            {"losses", losses},
            {"dev_scores", scores},
            {"cycle_losses", cycle_losses},
            {"token_budget", batching.token_budget},
            {"recompute", batching.recompute},
            {"seconds", seconds}};
  }

  static RunState from_saved(const Json& saved) {
    RunState state{.stage = saved.at("stage"),
                   .losses = saved.at("losses"),
                   .cycle_losses = saved.at("cycle_losses"),
                   .batching = {saved.at("token_budget"), saved.at("recompute")},
                   .seconds = saved.at("seconds")};
    for (const Json& score : saved.at("dev_scores")) {
      state.dev_scores.push_back({score.at("step"), score.at("dev_score")});
      if (score.contains("dev_loss")) state.dev_scores.back().loss = score["dev_loss"].get<double>();
    }
    return state;
  }

  static Json record(const DevScore& score) {
    Json fields{{"step", score.step}, {"dev_score", score.score}};
    if (score.loss) fields["dev_loss"] = *score.loss;
    return fields;
  }

 private:
  static double merit(const DevScore& score) { return score.loss ? -*score.loss : score.score; }
};

}  // namespace legere

// ==== legere/train/course.hpp
// What a run is to learn from, and the stages that this gives.

#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace legere {

struct Course {
  TrainingSet set{};
  AnyOptimizer optimizer{};
  std::optional<O2u> o2u{};
  std::function<double(const Learner&, Index step)> score_dev{};  ///< If there is a dev set.
  std::optional<TrainingSet> dev_set{};                           ///< If its loss is wanted too.

  /// O2U's first fit is stage 0, its cycles are stage 1, and the fit that gives the result is the last.
  int last_stage() const { return o2u ? 2 : 0; }
  bool is_cycle(int stage) const { return o2u && stage == 1; }

  /// Until the cycles are done, the last stage is taken to drop nothing.
  Stage stage(int number, const RunState& state, const FitOptions& options) const {
    const std::vector<bool> all(set.size(), true);
    if (is_cycle(number)) return cycling(stage(0, state, options), *o2u);
    if (number < last_stage()) return fitting("O2U first fit", all, optimizer, options);
    return fitting("training", o2u && state.stage == number ? denoised(state, options).keeps : all, optimizer,
                   options);
  }

  MemoryNeeds memory_needs(const FitOptions& options) const {
    // A dev score is taken on packed weights, exactly as a prediction is later.
    const bool best_in_memory =
        score_dev && options.keep != FitOptions::Keep::last && options.folder.path.empty();
    require(set.size() > 0, "there is nothing to train on");
    const Index costliest = std::ranges::max(set.origins, {}, &SampleOrigin::tokens).tokens;
    return {4 + (optimizer.anchored ? 1 : 0) + (score_dev ? 1 : 0) + (best_in_memory ? 1 : 0),
            std::max(set.longest_sequence, dev_set ? dev_set->longest_sequence : 0),
            costliest * std::max(*options.batch_size, o2u ? o2u->batch_size.value_or(1) : 1),
            set.most_copies > 0 ? set.most_copies + 1 : 0};
  }

  /// Of a run that has ended.
  FitReport report(const RunState& state, const FitOptions& options) const {
    return {.samples = set.size(),
            .losses = state.losses,
            .dev_scores = state.dev_scores,
            .unreachable = set.unreachable,
            .kept = state.kept(options.keep),
            .stopped_early = state.step() < stage(last_stage(), state, options).steps,
            .suspects = o2u ? denoised(state, options).suspects : std::vector<Suspect>{},
            .seconds = state.seconds};
  }

 private:
  Denoised denoised(const RunState& state, const FitOptions& options) const {
    return denoise(set.origins, stage(1, state, options).uses, state.cycle_losses, *o2u);
  }
};

}  // namespace legere

// ==== legere/train/run_folder.hpp
// The folder of a training run. All that is not the finished model lies in one folder within it:
//
//     legere-run/run.json        what the run is, and its last whole save
//     legere-run/*.safetensors   the tensors of that save
//     legere-run/log.jsonl       a line for each step and dev score; also the lock
//
// A save writes its tensors under new names, and then replaces run.json. That rename is the moment at which
// it counts, so a kill or a full disk at any point leaves the save before it whole. Among several ranks the
// first does all the writing. Each must construct the folder and call `commit`.

#include <sys/file.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace legere {

class RunFolder {
 public:
  static constexpr int format = 1;

  static std::filesystem::path own_part(const std::filesystem::path& folder) { return folder / "legere-run"; }
  static std::filesystem::path log_of(const std::filesystem::path& folder) {
    return own_part(folder) / log_name;
  }

  /// Refuses, without writing, a folder that no run could have with these options.
  static void require_usable(const RunFolderOptions& options) {
    namespace fs = std::filesystem;
    fs::path existing = fs::absolute(options.path);
    while (!fs::exists(existing)) existing = existing.parent_path();
    require(fs::is_directory(existing), existing.string(), ": is not a folder");
    if (access(existing.c_str(), W_OK | X_OK) != 0) fail_with_errno(existing, "cannot write");
    const Config found = read(options.path);
    if (found.values().empty() || (found.get("finished", false) && !options.reuse)) require_vacant(options);
  }

  /// The identity of the run that these options would go on with; empty if there is none.
  static Json begun(const RunFolderOptions& options) {
    const Config found = options.path.empty() ? Config() : read(options.path);
    const bool goes_on = found.find<Json>("state") && (options.reuse || !found.get("finished", false));
    return goes_on ? found.get("identity", Json::object()) : Json::object();
  }

  /// `identity` holds, by name, all that decides the result, and under "job" what kind of run this is. A text
  /// that starts with # is a fingerprint.
  RunFolder(RunFolderOptions options, Json identity, Ranks ranks)
      : options_(std::move(options)), identity_(std::move(identity)), ranks_(std::move(ranks)) {
    record_ = ranks_.ask_first([&] { return guarded([&] { return claim(); }); });
  }

  const std::filesystem::path& path() const { return options_.path; }
  std::filesystem::path file(const std::string& name) const { return own_part(path()) / name; }
  bool finished() const { return record_.at("finished"); }
  /// What the last save was given; null if there has been none.
  const Json& saved() const { return record_.at("state"); }

  /// The tensor files that `state` needs are written already. All others are deleted.
  void commit(Json state, const std::vector<std::string>& files, bool finished = false) {
    record_.update({{"state", std::move(state)}, {"files", files}, {"finished", finished}});
    ranks_.on_first([&] {
      if (fsync(fileno(log_.get())) != 0) fail_with_errno(file(log_name), "cannot write");
      record_["log_bytes"] = std::filesystem::file_size(file(log_name));
      write_json(file(record_name), record_);
      prune();
    });
  }

  /// Deletes the tensor files that the last save does not need, but for `spared`. Only on the first rank.
  void prune(const std::string& spared = "") const {
    for (const std::filesystem::path& found : entries(own_part(path()))) {
      const std::string name = found.filename().string();
      if (found.extension() == ".safetensors" && name != spared &&
          !std::ranges::contains(record_.at("files"), Json(name)))
        std::filesystem::remove(found);
    }
  }

  /// Writes a file of the result. It is made in the run's own part, where the next start clears up after a
  /// kill. Only on the first rank.
  void publish(const std::string& name, std::string_view bytes) const {
    write_file(file(name), bytes);
    if (std::rename(file(name).c_str(), (path() / name).c_str()) != 0)
      fail_with_errno(path() / name, "cannot write");
    sync_folder(path());
  }

  void log(const Json& line) const {
    if (!log_) return;
    const std::string text = line.dump() + '\n';
    if (std::fputs(text.c_str(), log_.get()) < 0 || std::fflush(log_.get()) != 0)
      fail_with_errno(file(log_name), "cannot write");
  }

 private:
  static constexpr const char* record_name = "run.json";
  static constexpr const char* log_name = "log.jsonl";

  static std::vector<std::filesystem::path> entries(const std::filesystem::path& folder) {
    if (!std::filesystem::exists(folder)) return {};
    return {std::filesystem::directory_iterator(folder), {}};
  }

  static Config read(const std::filesystem::path& folder) {
    const std::filesystem::path file = own_part(folder) / record_name;
    const Config found = std::filesystem::exists(file) ? Config(file, 1 << 30) : Config();
    found.require_format(format);
    return found;
  }

  static void require_vacant(const RunFolderOptions& options) {
    const auto is_ours = [&](const std::filesystem::path& entry) { return entry == own_part(options.path); };
    require(options.overwrite || std::ranges::all_of(entries(options.path), is_ours), options.path.string(),
            ": is not empty; choose another folder, or allow overwriting (--overwrite)");
  }

  template <class Work>
  Json guarded(const Work& work) const {
    try {
      return reading_json(file(record_name).string(), work);
    } catch (const std::filesystem::filesystem_error& error) {
      fail(error.path1().string(), ": ", error.code().message());
    }
  }

  /// A later legere may know more settings than the one that saved the run, so only the shared names count.
  std::vector<std::string> changes_since(Json before) const {
    std::vector<std::string> changes;
    if (before.empty()) return changes;
    if (before.value("job", Json()) != identity_.at("job"))
      return {concat("it is that of ", before.value("job", "another job"))};
    before.emplace("boundaries", "none");  // A run that names none has none.
    for (const auto& [name, now] : identity_.items()) {
      if (!before.contains(name) || before[name] == now) continue;
      const auto spelled = [](const Json& value) { return value.is_null() ? "unset" : value.dump(); };
      changes.push_back(now.dump().starts_with("\"#")
                            ? name + " has changed"
                            : concat(name, " was ", spelled(before[name]), " and is now ", spelled(now)));
    }
    return changes;
  }

  /// The kernel releases the lock however the process ends.
  void lock() {
    std::filesystem::create_directories(own_part(path()));
    sync_folder(path());
    log_.reset(std::fopen(file(log_name).c_str(), "ae"));
    if (!log_) fail_with_errno(file(log_name), "cannot write");
    if (flock(fileno(log_.get()), LOCK_EX | LOCK_NB) == 0) return;
    require(errno != EWOULDBLOCK, path().string(), ": another run is using this folder");
    fail_with_errno(file(log_name), "cannot lock");
  }

  Json claim() {
    require_usable(options_);
    lock();
    record_ = read(path()).values();
    const std::vector<std::string> changes = changes_since(record_.value("identity", Json::object()));
    if (record_.empty() || !changes.empty() || (finished() && !options_.reuse)) {
      require(options_.overwrite || changes.empty() || saved().is_null(), path().string(),
              ": holds a run with other data or settings (", comma_separated(changes),
              "); give those again to go on, choose another folder, or allow overwriting (--overwrite)");
      remove_partial_files();
      require_vacant(options_);
      record_ = {{"format", format}, {"identity", identity_},  {"finished", false},
                 {"state", nullptr}, {"files", Json::array()}, {"log_bytes", 0}};
      write_json(file(record_name), record_);
    }
    remove_partial_files();
    prune();
    // The steps since the last save will be taken, and logged, again.
    std::filesystem::resize_file(file(log_name), std::min(record_.at("log_bytes").get<std::uintmax_t>(),
                                                          std::filesystem::file_size(file(log_name))));
    return record_;
  }

  /// What a kill left of a save, or of the model on its way into the folder.
  void remove_partial_files() const {
    for (const std::filesystem::path& found : entries(own_part(path()))) {
      if (found.extension() == ".partial") std::filesystem::remove(found);
    }
    for (const std::filesystem::path& found : entries(path())) {
      if (found.filename().string().starts_with(".model.") && found.extension() == ".partial")
        std::filesystem::remove_all(found);
    }
  }

  RunFolderOptions options_;
  Json identity_;
  Ranks ranks_;
  detail::FileHandle log_;
  Json record_;
};

}  // namespace legere

// ==== legere/train/updater.hpp
// One optimizer step over the flat buffers: clipping by the global norm, then the update.

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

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

// ==== legere/train/saver.hpp
// What a run puts aside: its whole state from time to time, and the best model so far. Without a folder there
// are no saves, and the best model stays in memory.

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

namespace legere {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

class Saver {
 public:
  /// `folder` may be null.
  Saver(RunFolder* folder, const Learner& learner, const FitOptions& options)
      : folder_(folder), learner_(&learner), options_(&options) {}

  /// By the clock, saving takes at most a twentieth of the time.
  bool is_due(Index step) const {
    if (folder_ == nullptr) return false;
    if (const std::optional<int> every = options_->folder.save_every) return step % *every == 0;
    return since_save_.seconds() >= std::max(300.0, 20 * save_seconds_);
  }

  void save(const RunState& state, const Updater& updater) {
    if (folder_ == nullptr) return;
    const Stopwatch saving;
    std::vector<std::string> files{state_file(state)};
    options_->ranks.on_first([&] {
      std::vector<TensorToWrite> tensors;
      add_parameters(tensors, table(), parameters().source());
      for (const auto& [prefix, moments] : updater.moments())
        add_parameters(tensors, table(), parameters().read(moments), prefix);
      write_safetensors(folder_->file(files.front()), tensors);
    });
    if (const auto kept = state.kept(options_->keep)) files.push_back(best_file(kept->step));
    folder_->commit(state.to_save(), files);
    save_seconds_ = saving.seconds();
    since_save_ = {};
  }

  void restore(const RunState& state, const Updater& updater) const {
    read(state_file(state), [&](const Weights& weights) {
      parameters().assign(stored_parameters(weights, table()));
      for (const auto& [prefix, moments] : updater.moments())
        parameters().write(stored_parameters(weights, table(), prefix), moments.view);
    });
  }

  void keep_as_best(Index step) {
    if (folder_ == nullptr) {
      if (!best_.view) best_ = parameters().zeros();
      return learner_->device().copy(parameters().values(), best_.view);
    }
    options_->ranks.on_first([&] {
      std::vector<TensorToWrite> tensors;
      add_parameters(tensors, table(), parameters().source());
      write_safetensors(folder_->file(best_file(step)), tensors);
      folder_->prune(best_file(step));
    });
  }

  void return_to_best(Index step) const {
    if (folder_ == nullptr) return parameters().assign(parameters().read(best_));
    read(best_file(step),
         [&](const Weights& weights) { parameters().assign(stored_parameters(weights, table())); });
  }

 private:
  static std::string state_file(const RunState& state) {
    return concat("state-", state.stage, "-", state.step(), ".safetensors");
  }
  static std::string best_file(Index step) { return concat("best-", step, ".safetensors"); }

  const nn::ParameterTable& table() const { return learner_->table(); }
  const nn::TrainableParameters& parameters() const { return learner_->parameters(); }

  /// No rank goes on, and so none deletes the file, until all have read it.
  void read(const std::string& name, const std::function<void(const Weights&)>& use) const {
    options_->ranks.together([&] {
      use(Weights::open_file(folder_->file(name)));
      return Json();
    });
  }

  RunFolder* folder_;
  const Learner* learner_;
  const FitOptions* options_;
  OwnedTensor best_;
  Stopwatch since_save_;
  double save_seconds_ = 0;
};

}  // namespace legere

// ==== legere/train/estimate.hpp
// How long a run will take, from a trial on a few samples.

#include <algorithm>
#include <vector>

namespace legere {

/// Fills in the steps and the time. It leaves the learner as it was.
inline void estimate_time(FitPlan& plan, Learner& learner, const Course& course, const RunState& state,
                          const FitOptions& options) {
  const TrainingSet& set = course.set;
  double samples_left = 0;
  for (int number = 0; number <= course.last_stage(); ++number) {
    const Stage stage = course.stage(number, state, options);
    const Index done = number < state.stage ? stage.steps : number == state.stage ? state.step() : 0;
    plan.steps += stage.steps;
    plan.steps_done += done;
    samples_left += static_cast<double>(stage.steps - done) * stage.samples() / stage.epoch_steps();
  }

  // A GPU shows its speed only on a full micro-batch.
  const Index enough = learner.device().info().on_host ? 256 : plan.batching.token_budget;
  std::vector<std::size_t> trial;
  double trial_tokens = 0;
  double all_tokens = 0;
  for (const std::size_t number : permutation(set.size(), {})) {
    all_tokens += set.origins[number].tokens;
    if (trial_tokens >= enough || std::ssize(trial) == *options.batch_size) continue;
    trial.push_back(number);
    trial_tokens += set.origins[number].tokens;
  }

  const Tensor gradients = learner.parameters().gradients();
  const Stopwatch passes;
  learner.accumulate(set, trial, 1, nn::Noise{{}, options.dropout});
  learner.device().sum_of_squares(gradients.column_range(0, 1));  // Waits for the device.
  const double token_seconds = passes.seconds() / trial_tokens;
  const Stopwatch two_sweeps;
  learner.device().zero(gradients);
  learner.device().sum_of_squares(gradients);
  const double update_seconds = 4.5 * two_sweeps.seconds();  // It reads five buffers and writes four.
  plan.seconds = samples_left * all_tokens / set.size() * token_seconds / options.ranks.count() +
                 (plan.steps - plan.steps_done) * update_seconds;
}

}  // namespace legere

// ==== legere/train/chance.hpp
// Noticing a run that does not learn: its loss stays that of a model that ignores its input.

#include <algorithm>
#include <iomanip>
#include <optional>
#include <string>
#include <utility>

namespace legere {

class ChanceWatch {
 public:
  explicit ChanceWatch(Index total_steps)
      : total_steps_(total_steps), stretch_(std::max<Index>(30, total_steps / 10)) {}

  /// Gives a warning once, at the end of a stretch of steps that is past the first quarter of the run.
  std::optional<std::string> observe(Index step, double loss, double by_chance) {
    loss_ += loss;
    by_chance_ += by_chance;
    if (++steps_ < stretch_) return std::nullopt;
    const double mean = std::exchange(loss_, 0) / stretch_;
    const double chance = std::exchange(by_chance_, 0) / stretch_;
    steps_ = 0;
    if (4 * step < total_steps_ || mean < 0.98 * chance || std::exchange(warned_, true)) return std::nullopt;
    return concat(
        "the loss is stuck at chance: ", std::setprecision(3), mean, " over steps ", step - stretch_ + 1,
        " to ", step, ", where ignoring the input gives ", chance,
        "; try another learning rate or seed, or a checkpoint with a trained head, and check the labels");
  }

 private:
  Index total_steps_;
  Index stretch_;
  Index steps_ = 0;
  double loss_ = 0;
  double by_chance_ = 0;
  bool warned_ = false;
};

}  // namespace legere

// ==== legere/train/loop.hpp
// The training loop: stages of shuffled epochs of batches, one update each.
//
// Each rank takes a share of a batch, and one sum of the flat gradient gives all of them the same update. The
// weights change only after that, so a step that is interrupted is simply abandoned.

#include <algorithm>
#include <iomanip>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace legere {

class Trainer {
 public:
  /// The learner has its starting values. `folder` may be null; if it holds a save, `state` is that save's.
  Trainer(Learner& learner, const Course& course, const FitOptions& options, RunFolder* folder,
          RunState state)
      : learner_(&learner),
        course_(&course),
        options_(&options),
        folder_(folder),
        saver_(folder, learner, options),
        state_(std::move(state)),
        seconds_before_(state_.seconds) {}

  /// Leaves the learner with the values to keep.
  RunState run() {
    bool resuming = folder_ != nullptr && !folder_->saved().is_null();
    for (;; ++state_.stage) {
      run_stage(course_->stage(state_.stage, state_, *options_), std::exchange(resuming, false));
      if (state_.stage == course_->last_stage()) break;
      if (course_->is_cycle(state_.stage)) learner_->return_to_start();  // These values have seen the noise.
      state_.losses.clear();
    }
    const std::optional<DevScore> kept = state_.kept(options_->keep);
    if (kept && kept->step < state_.step()) saver_.return_to_best(kept->step);
    return timed_state();
  }

 private:
  struct Step {
    std::vector<double> losses;  ///< Of the batch's samples.
    double by_chance = 0;
    bool save = false;
  };

  const Ranks& ranks() const { return options_->ranks; }

  const RunState& timed_state() {
    state_.seconds = seconds_before_ + sitting_.seconds();
    return state_;
  }

  void run_stage(const Stage& stage, bool resuming) {
    const Updater updater(*learner_, stage.optimizer, options_->clip_norm);
    if (resuming) saver_.restore(state_, updater);
    if (course_->is_cycle(state_.stage)) state_.cycle_losses.resize(course_->set.size());
    try {
      take_steps(stage, updater);
    } catch (const Interrupted&) {
      if (folder_ == nullptr) throw;
      saver_.save(timed_state(), updater);
      throw Interrupted(concat("interrupted, and saved after step ", state_.step(), " of ", stage.steps, " (",
                               stage.name, "); the same command goes on from there"));
    }
  }

  void take_steps(const Stage& stage, const Updater& updater) {
    const bool is_last = state_.stage == course_->last_stage();
    const Index epoch_steps = stage.epoch_steps();
    const Index dev_every = options_->dev_every.value_or(epoch_steps);
    ChanceWatch watch(stage.steps);
    std::vector<std::size_t> order;
    tell(stage, "");
    for (bool save = false;;) {
      const Index done = state_.step();
      const Index scored = state_.dev_scores.empty() ? 0 : state_.dev_scores.back().step;
      if (is_last && course_->score_dev && done > scored && (done % dev_every == 0 || done == stage.steps))
        score_dev(done == stage.steps);
      if (done >= stage.steps || state_.out_of_patience(options_->patience)) return;
      if (save) saver_.save(timed_state(), updater);

      if (order.empty() || done % epoch_steps == 0) order = stage.order(done / epoch_steps);
      const auto rest = std::span(order).subspan(done % epoch_steps * stage.batch_size);
      const Step step = take_step(stage, updater, rest.first(std::min(std::ssize(rest), stage.batch_size)));
      save = step.save;
      const auto warning = watch.observe(done + 1, state_.losses.back(), step.by_chance / step.losses.size());
      if (is_last && warning) warn(*warning);
    }
  }

  std::span<const std::size_t> own_share(const TrainingSet& set, std::span<const std::size_t> numbers) const {
    return ranks().share(numbers, [&](std::size_t number) { return set.origins[number].tokens; });
  }

  Step accumulate(const Stage& stage, std::span<const std::size_t> batch) {
    Step step;
    for (const Json& part : ranks().together([&] {
           options_->stop_if_asked();  // A rank's share may be empty.
           const nn::Noise noise{stage.keys.dropout[state_.step()], options_->dropout};
           const BatchLosses own =
               learner_->accumulate(course_->set, own_share(course_->set, batch), 1.0 / batch.size(), noise);
           return Json::array({own.each, own.by_chance, saver_.is_due(state_.step() + 1)});
         })) {
      for (const Json& loss : part[0]) step.losses.push_back(loss);
      step.by_chance += part[1].get<double>();
      step.save = step.save || part[2].get<bool>();
    }
    ranks().sum(learner_->device(), learner_->parameters().gradients());
    return step;
  }

  Step take_step(const Stage& stage, const Updater& updater, std::span<const std::size_t> batch) {
    const Stopwatch stopwatch;
    Step step = accumulate(stage, batch);
    const double rate = stage.rate(state_.step());
    const double norm = updater.step({.step = state_.step() + 1,
                                      .total_steps = stage.steps,
                                      .learning_rate = rate,
                                      .peak_learning_rate = stage.peak_rate});
    state_.losses.push_back(std::accumulate(step.losses.begin(), step.losses.end(), 0.0) / batch.size());
    Index tokens = 0;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      tokens += course_->set.origins[batch[i]].tokens;
      if (course_->is_cycle(state_.stage)) state_.cycle_losses[batch[i]] += step.losses[i];
    }

    log({{"stage", stage.name},
         {"step", state_.step()},
         {"loss", state_.losses.back()},
         {"learning_rate", rate},
         {"gradient_norm", norm},
         {"tokens", tokens},
         {"seconds", timed_state().seconds}});
    // One batch's loss is too noisy to watch.
    const auto recent = std::span(state_.losses).last(std::min<Index>(state_.step(), 20));
    tell(stage,
         concat("loss ", std::fixed, std::setprecision(4),
                std::reduce(recent.begin(), recent.end()) / recent.size(), ", rate ", std::scientific,
                std::setprecision(1), rate, ", ", std::lround(tokens / stopwatch.seconds()), " tokens/s"));
    return step;
  }

  void score_dev(bool at_end) {
    DevScore score{state_.step(), course_->score_dev(*learner_, state_.step())};
    if (const std::optional<TrainingSet>& set = course_->dev_set) {
      const std::vector<std::size_t> all = set->all_numbers();
      score.loss = 0;
      for (const Json& part :
           ranks().together([&] { return learner_->total_loss(*set, own_share(*set, all)); }))
        *score.loss += part.get<double>() / all.size();
    }
    state_.dev_scores.push_back(score);
    if (!at_end && options_->keep != FitOptions::Keep::last &&
        state_.kept(options_->keep)->step == score.step)
      saver_.keep_as_best(score.step);
    log(RunState::record(score));
    if (options_->on_dev_score) options_->on_dev_score(score);
  }

  void tell(const Stage& stage, const std::string& detail) const {
    if (!options_->on_progress) return;
    options_->on_progress({.stage = stage.name,
                           .done = state_.losses.size(),
                           .total = static_cast<std::uint64_t>(stage.steps),
                           .detail = detail});
  }

  void warn(const std::string& warning) const {
    log({{"step", state_.step()}, {"warning", warning}});
    if (options_->on_warning) options_->on_warning(warning);
  }

  void log(const Json& line) const {
    if (folder_ != nullptr) ranks().on_first([&] { folder_->log(line); });
  }

  Learner* learner_;
  const Course* course_;
  const FitOptions* options_;
  RunFolder* folder_;
  Saver saver_;
  RunState state_;
  double seconds_before_;
  Stopwatch sitting_;
};

}  // namespace legere

// ==== legere/pipeline/fit.hpp
// One call of `fit`, around the loop: planning its memory, opening its folder, and leaving the model there.

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>

namespace legere {

/// What only the task knows.
struct FitJob {
  Course course{};
  std::function<Json()> identity{};  ///< Of the data and the policies.
  std::function<std::string(std::size_t example)> id_of{};
  std::function<void(const Network& trained, const FitReport&)> finish{};  ///< On every rank, before saving.
  std::function<void(const Network& trained)> save{};
};

struct Fitted {
  Network network;
  FitReport report;
  bool reused = false;  ///< The folder held this run, finished.
};

namespace detail {

inline Json whole_identity(const Network& start, const FitJob& job, const FitOptions& options) {
  Json identity = job.identity();
  identity.update(options.record());
  identity.update(
      {{"job", "one model"},
       {"precision", start.device().info().precision()},
       {"the number of samples", job.course.set.size()},
       {"the starting model", Fingerprint::of_weights(start)},
       {"the model's config", Fingerprint().add(start.checkpoint().config.values().dump()).text()}});
  for (const Json& other : options.ranks.together([&] { return identity; })) {
    for (const auto& [name, value] : identity.items())
      require(other.at(name) == value, "the ranks differ in ", name);
  }
  return identity;
}

/// At its strongest pull: the peak rate, at the start of a long run. It refuses bad settings here too, before
/// anything is written.
inline void check_optimizer(const AnyOptimizer& optimizer, const FitOptions& options) {
  if (!optimizer.coefficients) return;
  const double rate = options.learning_rate;
  const double pull =
      optimizer.coefficients({.total_steps = 1'000'000, .learning_rate = rate, .peak_learning_rate = rate})
          .pull;
  if (pull > 1 && options.on_warning)
    options.on_warning(
        concat(optimizer.name,
               " may pull the weights past their starting values; lower its strength or the learning rate"));
}

inline MemoryPlan plan_memory(const Network& start, const Course& course, const FitOptions& options) {
  const DeviceInfo& device = start.device().info();
  Index available = start.device().free_memory() / (device.on_host ? options.ranks.count_on_machine() : 1);
  if (options.memory) available = static_cast<Index>(std::min<double>(available, *options.memory * 1e9));
  return {start.model(), device, course.memory_needs(options), available};
}

inline RunState saved_state(const RunFolder& folder, const Course& course) {
  const std::string source = folder.file("run.json").string();
  RunState state = reading_json(source, [&] { return RunState::from_saved(folder.saved()); });
  require(state.stage >= 0 && state.stage <= course.last_stage() && state.batching.token_budget > 0 &&
              state.cycle_losses.size() == (state.stage > 0 ? course.set.size() : 0),
          source, ": is damaged");
  return state;
}

inline FitReport report_of(const FitJob& job, const RunState& state, const FitOptions& options) {
  FitReport report = job.course.report(state, options);
  for (Suspect& suspect : report.suspects) suspect.id = job.id_of(suspect.example);
  return report;
}

inline void write_suspects(const std::filesystem::path& file, std::span<const Suspect> suspects) {
  if (suspects.empty())
    return static_cast<void>(std::filesystem::remove(file));  // Of a run that this one replaces.
  AtomicFile out(file);
  for (const Suspect& suspect : suspects) {
    const OrderedJson line{
        {"id", suspect.id},     {"option", json_of(suspect.option)},  {"window", suspect.window},
        {"gold", suspect.gold}, {"excess_loss", suspect.excess_loss}, {"dropped", suspect.dropped}};
    out.write(line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
  }
  out.commit();
}

}  // namespace detail

/// `options` are checked, and have their batch size.
inline Fitted fit_network(const Network& start, const FitJob& job, const FitOptions& options) {
  const Course& course = job.course;
  const bool has_folder = !options.folder.path.empty();
  require(!has_folder || start.device().info().master_type == DType::fp32,
          "a run in fp64 cannot be saved, so it takes no folder");
  detail::check_optimizer(course.optimizer, options);
  const MemoryPlan memory = detail::plan_memory(start, course, options);
  RunState state;
  options.ranks.together([&] {
    state.batching = memory.choose();
    return Json();
  });

  const Json identity =
      has_folder || options.ranks.count() > 1 ? detail::whole_identity(start, job, options) : Json();
  std::optional<RunFolder> folder;
  if (has_folder) folder.emplace(options.folder, identity, options.ranks);
  if (folder && !folder->saved().is_null()) {
    const MicroBatching chosen = state.batching;
    state = detail::saved_state(*folder, course);
    if (!memory.fits(state.batching)) state.batching = chosen;
  }
  if (folder && folder->finished()) {
    return {start.with_values(stored_parameters(Weights::open(folder->path()), start.model().table())),
            detail::report_of(job, state, options), true};
  }

  Learner learner =
      start.learner(RunKeys(options.seed).new_tensors, state.batching, [&] { options.stop_if_asked(); });
  if (options.on_plan) {
    FitPlan plan{state.batching, memory.bytes(state.batching)};
    options.ranks.together([&] {
      estimate_time(plan, learner, course, state, options);
      return Json();
    });
    options.on_plan(plan);
  }
  state = Trainer(learner, course, options, folder ? &*folder : nullptr, state).run();

  Fitted fitted{start.with_values(learner.parameters().source()), detail::report_of(job, state, options)};
  job.finish(fitted.network, fitted.report);
  if (folder) {
    options.ranks.on_first([&] {
      job.save(fitted.network);
      detail::write_suspects(folder->file("suspects.jsonl"), fitted.report.suspects);
    });
    folder->commit(state.to_save(), {}, true);
  }
  return fitted;
}

}  // namespace legere

// ==== legere/pipeline/engine_training.hpp
// The members of Engine that learn from labels: fitting, calibrating and gradients.

#include <map>
#include <span>
#include <utility>
#include <vector>

namespace legere {

template <class T>
auto Engine<T>::score_dev(const T& task, const Network& network, std::span<const Example> dev,
                          PredictOptions options, [[maybe_unused]] bool calibrates) -> DevResult {
  options.top_k = Calibration::rivals;
  options.disjoint = false;
  std::vector<Result> results = predict_in_shares(task, network, dev, options);
  if constexpr (T::kind == Task::span) {
    if (calibrates) return {task.calibrated_on(dev, results), score(dev, results)};
  }
  return {task, score(dev, results)};
}

template <class T>
auto Engine<T>::calibrate(std::span<const Example> dev, const PredictOptions& options) -> Metrics {
  require(T::kind == Task::span, "only a span model has a confidence and a threshold to calibrate");
  require_labels(dev);
  check(dev);
  DevResult result = score_dev(task_, network_, dev, options, true);
  task_ = result.task;
  return std::move(result.metrics);
}

template <class T>
FitReport Engine<T>::fit(std::span<const Example> examples, std::span<const Example> dev,
                         FitOptions options) {
  options.check();
  require(!options.patience || !dev.empty(), "stopping early needs a dev set");
  if (!dev.empty()) require_labels(dev);
  check(dev);
  const T task = task_.fitted_to(examples, RunFolder::begun(options.folder));
  const bool calibrates = T::kind == Task::span && options.calibrate && !dev.empty();
  std::map<Index, T> calibrated;  // By the step at which the model was scored.
  T result = task;
  FitJob job{
      .course = {task.training_set(examples, loss_.evaluate), optimizer_, task.long_input().o2u},
      .identity = [&] { return identity(task, examples, dev); },
      .id_of = [&](std::size_t example) { return examples[example].id; },
      .finish =
          [&](const Network& trained, const FitReport& report) {
            if (!calibrates) return;
            const auto known = calibrated.find(report.kept->step);  // Unless the run resumed since.
            result = known != calibrated.end()
                         ? known->second
                         : score_dev(task, trained, dev,
                                     {.on_progress = options.on_progress, .ranks = options.ranks}, true)
                               .task;
          },
      .save =
          [&](const Network& trained) {
            save_checkpoint(trained, task.head(), result.to_save(), options.folder.path, {.overwrite = true});
          }};
  options.batch_size = job.course.set.samples_in(options.batch_size.value_or(T::usual_batch_size));
  if (job.course.o2u) job.course.o2u->check();
  if (!dev.empty()) {
    const auto on_progress = [&options](const Progress& progress) {
      options.stop_if_asked();
      if (options.on_progress) options.on_progress(progress);
    };
    job.course.score_dev = [&, on_progress](const Learner& learner, Index step) {
      const DevResult scored = score_dev(task, network_.with_values(learner.parameters().source()), dev,
                                         {.on_progress = on_progress, .ranks = options.ranks}, calibrates);
      calibrated.insert_or_assign(step, scored.task);
      return scored.metrics.measures().back().value;
    };
    if (options.keep == FitOptions::Keep::least_loss)
      job.course.dev_set = task.training_set(dev, loss_.evaluate);
  }

  network_ = network_.without_packed_weights();  // Training needs their memory.
  Fitted fitted = fit_network(network_, job, options);
  if constexpr (T::kind == Task::span) {
    if (fitted.reused) result = task.calibrated_as(Config(options.folder.path / settings_file));
  }
  network_ = fitted.network;
  task_ = result;
  return std::move(fitted.report);
}

template <class T>
Json Engine<T>::identity(const T& task, std::span<const Example> examples,
                         std::span<const Example> dev) const {
  Json identity = task.to_save();
  identity.update({{"the training data", Fingerprint::of(examples)}, {"the dev data", Fingerprint::of(dev)}});
  if constexpr (T::kind == Task::span) {
    if (identity.at("boundaries") == "given")
      identity["the boundaries"] = Fingerprint::of_boundaries(examples) + Fingerprint::of_boundaries(dev);
  }
  add_policy(identity, "head", task.head().name, task.head().recorded);
  add_policy(identity, "loss", loss_.name, loss_.recorded);
  add_policy(identity, "optimizer", optimizer_.name, optimizer_.recorded);
  if (const std::optional<O2u>& o2u = task.long_input().o2u)
    add_policy(identity, "denoising", "O2U", o2u->record());
  return identity;
}

template <class T>
void Engine<T>::check_for_training(std::span<const Example> examples) const {
  task_.training_set(examples, loss_.evaluate);
}

template <class T>
Gradients Engine<T>::gradients(std::span<const Example> examples) const {
  Learner learner = network_.learner({});
  return compute_gradients(learner, task_.training_set(examples, loss_.evaluate), std::nullopt);
}

template <class T>
GradientCheck Engine<T>::check_gradients(std::span<const Example> examples, std::uint64_t seed) const {
  Learner learner = network_.learner({});
  return legere::check_gradients(learner, task_.training_set(examples, loss_.evaluate), RandomKey{seed});
}

}  // namespace legere

// ==== legere/pipeline/pipeline.hpp
// Composing policies into a type: Pipeline<Electra<Large>, Discriminator, Truncate>.

#include <filesystem>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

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

// ==== legere/pipeline/by_name.hpp
// The built-in policies by their names, and the pipelines over erased policies that hold them: for programs
// that learn only at run time what they are to do.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace legere {

/// A list of policies on one axis, erased to `Any`.
template <class Any, class... Policies>
struct Catalogue {
  static std::vector<std::string> names() { return {std::string(Policies::name)...}; }

  /// `configure` may change the chosen policy's settings before it is erased.
  template <class Configure = std::identity>
  static std::optional<Any> find(std::string_view name, const Configure& configure = {}) {
    std::optional<Any> found;
    const auto consider = [&](auto policy) {
      if (policy.name != name) return;
      static_cast<void>(configure(policy));
      found = Any::of(policy);
    };
    (consider(Policies{}), ...);
    return found;
  }

  static std::string listed() { return comma_separated(names()); }
};

using Encoders = Catalogue<AnyEncoder, Electra<>, Roberta<>, Albert<>, Bert<>, DistilBert<>>;
using ClozeHeads = Catalogue<AnyClozeHead, Discriminator, Ranker, MaskedLm>;
using Losses = Catalogue<AnyLoss, Bce, CrossEntropy, BiTempered>;
using Optimizers = Catalogue<AnyOptimizer, Adam, RecAdam>;
using LongInputs = Catalogue<AnyLongInput, WindowMin, SlidingWindow, Truncate, AutoDenoise, UpperAttention,
                             SharedPassage, GlobalSoftmax>;

/// Whichever built-in encoder the checkpoint's model_type names.
struct AutoEncoder {
  static nn::Architecture describe(const Config& config) {
    const auto model_type = config.get<std::string>("model_type", "");
    const std::optional<AnyEncoder> encoder = Encoders::find(model_type);
    require(encoder.has_value(), config.source(), ": model_type is \"", model_type, "\"; legere has ",
            Encoders::listed());
    return encoder->describe(config);
  }
};

struct AnyBackend {
  std::function<std::shared_ptr<const Device>()> open{};

  template <Backend B>
  static AnyBackend of(const B& backend) {
    return {[backend] { return backend.open(); }};
  }
};

using AnyClozePipeline = Pipeline<AutoEncoder, AnyClozeHead, AnyLoss, AnyOptimizer, AnyLongInput, AnyBackend>;
using AnySpanPipeline = AnyClozePipeline::with<AnySpanHead>;

inline AnyLoss default_loss(Decision decision) {
  return decision == Decision::binary ? AnyLoss::of(DefaultLoss<Discriminator>{})
                                      : AnyLoss::of(DefaultLoss<Span>{});
}

/// The cloze head that a checkpoint was saved with or has the tensors for; failing that, a new discriminator.
inline AnyClozeHead own_cloze_head(const Checkpoint& checkpoint) {
  if (const auto name = checkpoint.settings_for(Task::cloze).find<std::string>("head")) {
    const std::optional<AnyClozeHead> head = ClozeHeads::find(*name);
    require(head.has_value(), checkpoint.settings.source(), ": the head \"", *name, "\" is not one of ",
            ClozeHeads::listed());
    return *head;
  }
  const nn::Architecture architecture = AutoEncoder::describe(checkpoint.config);
  for (const std::string& name : ClozeHeads::names()) {
    AnyClozeHead head = *ClozeHeads::find(name);
    if (Binding(checkpoint.weights, nn::Model(architecture, head.network)).missing().empty()) return head;
  }
  return AnyClozeHead::of(Discriminator{});
}

}  // namespace legere

// ==== legere/pipeline/combine.hpp
// An ensemble's result from its members' results for one example. The members' order never matters, and
// copies of one member give that member's result.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <tuple>
#include <vector>

namespace legere {

/// What the members of an ensemble average.
enum class Average : std::uint8_t {
  /// For cloze, logits where the members share their head, and otherwise probabilities: logits are on one
  /// scale only under one head. For span, nothing: the most confident member answers.
  automatic,
  logits,  ///< For cloze.
  probabilities,
  votes,  ///< For span, as is the next.
  most_confident,
};
inline constexpr std::array average_names{"auto", "logits", "probabilities", "votes", "most-confident"};

/// Throws unless the rule suits the task.
inline void require_rule(Task task, Average average) {
  require(task == Task::span ? average != Average::logits : average < Average::votes, "an ensemble for ",
          name_of(task), " cannot go by ", average_names.at(static_cast<std::size_t>(average)));
}

namespace detail {

/// The same bits in any order, and exact for equal values.
inline double steady_mean(std::vector<double> values) {
  std::ranges::sort(values);
  double excess = 0;
  for (const double value : values) excess += value - values.front();
  return values.front() + excess / values.size();
}

/// ln mean(exp(x)), which a probability of 0 would make infinite.
inline double log_mean_exp(std::vector<double> values) {
  const double largest = std::ranges::max(values);
  for (double& value : values) value = std::exp(value - largest);
  return largest + std::log(steady_mean(values));
}

inline bool more_confident(const Candidate& one, const Candidate& other) {
  return std::tuple(one.confidence, one.score, other.place()) >
         std::tuple(other.confidence, other.score, one.place());
}

/// Best first, each piece of text once.
inline std::vector<Candidate> by_highest_confidence(std::span<const Answer> members) {
  std::vector<Candidate> all(members.begin(), members.end());
  for (const Answer& member : members) all.append_range(member.spans);
  std::ranges::sort(all, more_confident);
  std::set<SpanPlace> listed;
  std::erase_if(all, [&](const Candidate& span) { return !listed.insert(span.place()).second; });
  return all;
}

/// Likewise, where a member that does not list a span gives it 0. Votes, if they count, come before that.
inline std::vector<Candidate> by_mean_confidence(std::span<const Answer> members, bool count_votes) {
  struct Tally {
    std::vector<double> confidences;
    int votes = 0;
  };
  std::map<SpanPlace, Tally> tallies;
  std::vector<Candidate> all = by_highest_confidence(members);
  for (const Answer& member : members) {
    ++tallies[member.place()].votes;
    for (const Candidate& span : member.spans) tallies[span.place()].confidences.push_back(span.confidence);
    tallies[{}].confidences.push_back(member.found() ? member.no_answer_confidence : member.confidence);
  }
  if (std::ranges::all_of(all, &Candidate::found) && std::ranges::max(tallies[{}].confidences) > 0)
    all.push_back({.score = std::ranges::max(members, {}, &Answer::no_answer_score).no_answer_score});
  for (Candidate& span : all) {
    std::vector<double>& confidences = tallies[span.place()].confidences;
    confidences.resize(members.size());
    span.confidence = steady_mean(confidences);
  }
  std::ranges::sort(all, more_confident);
  if (count_votes)
    std::ranges::stable_sort(all, std::greater{},
                             [&](const Candidate& span) { return tallies[span.place()].votes; });
  return all;
}

inline void shorten_list(Choice& /*has none*/, bool /*disjoint*/, std::size_t /*top_k*/) {}

inline void shorten_list(Answer& answer, bool disjoint, std::size_t top_k) {
  if (disjoint) drop_overlapping(answer.spans);
  answer.spans.resize(std::min(top_k, answer.spans.size()));
}

}  // namespace detail

/// By averaged outputs (Wang et al. 2021, section 4.3). With probabilities, the logits are their logarithms.
inline Choice combine(const ClozeExample& example, std::span<const Choice> members,
                      Average average = Average::automatic) {
  require(!members.empty(), "an ensemble needs a member");
  require_rule(Task::cloze, average);
  const auto all = [&](const auto& holds) { return std::ranges::all_of(members, holds); };
  require(all([&](const Choice& member) { return member.scores.size() == example.options.size(); }),
          "every member must score the question's ", example.options.size(), " options");
  const bool one_head = all([&](const Choice& member) { return member.head == members.front().head; });
  const bool by_logits = average == Average::logits || (average == Average::automatic && one_head);
  const bool lower_is_better =
      by_logits && one_head && !all([](const Choice& member) { return member.logits == member.scores; });

  std::vector<double> normalisers;
  for (const Choice& member : members) normalisers.push_back(by_logits ? 0 : log_sum_exp(member.scores));
  std::vector<double> logits;
  for (std::size_t option = 0; option < example.options.size(); ++option) {
    std::vector<double> scores(members.size());
    for (std::size_t i = 0; i < members.size(); ++i) scores[i] = members[i].scores[option] - normalisers[i];
    const double score = by_logits ? detail::steady_mean(scores) : detail::log_mean_exp(scores);
    logits.push_back(lower_is_better ? -score : score);
  }
  Choice choice = Choice::from_logits(example.options, logits, !lower_is_better);
  choice.question_cut = std::ranges::any_of(members, &Choice::question_cut);
  choice.head = by_logits && one_head ? members.front().head : "";
  return choice;
}

/// The most confident member's answer (Bachina et al. 2021, section 4); or the span with the highest mean
/// confidence; or that with the most votes. Spans are compared by their place in the text, so the members
/// need not share a tokenizer.
inline Answer combine(const SpanExample& /*example*/, std::span<const Answer> members,
                      Average average = Average::automatic) {
  require(!members.empty(), "an ensemble needs a member");
  require_rule(Task::span, average);
  const bool pooled = average == Average::probabilities || average == Average::votes;
  Answer answer;
  answer.spans = pooled ? detail::by_mean_confidence(members, average == Average::votes)
                        : detail::by_highest_confidence(members);
  static_cast<Candidate&>(answer) = answer.spans.front();
  answer.question_cut = std::ranges::any_of(members, &Answer::question_cut);
  std::vector<double> scores, confidences;
  std::size_t top_k = 0;
  for (const Answer& member : members) {
    scores.push_back(member.no_answer_score);
    confidences.push_back(member.no_answer_confidence);
    top_k = std::max(top_k, member.spans.size());
  }
  answer.no_answer_score = detail::steady_mean(scores);
  answer.no_answer_confidence = detail::steady_mean(confidences);
  std::erase_if(answer.spans, [](const Candidate& span) { return !span.found(); });
  detail::shorten_list(answer, false, top_k);
  return answer;
}

/// `members[m][i]` is member m's result for `examples[i]`. With `disjoint`, a listed span that overlaps a
/// better one, as another member's may, is dropped. At most `top_k` stay.
template <class Examples, class Result>
std::vector<Result> combine_all(const Examples& examples, const std::vector<std::vector<Result>>& members,
                                Average average = Average::automatic, bool disjoint = false,
                                std::size_t top_k = std::numeric_limits<std::size_t>::max()) {
  for (const auto& member : members)
    require(member.size() == examples.size(), member.size(), " results for ", examples.size(), " examples");
  std::vector<Result> combined;
  std::vector<Result> row(members.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    for (std::size_t m = 0; m < members.size(); ++m) row[m] = members[m][i];
    const auto failed = std::ranges::find_if(row, [](const Result& result) { return !result.error.empty(); });
    combined.push_back(failed != row.end() ? *failed : combine(examples[i], row, average));
    detail::shorten_list(combined.back(), disjoint, top_k);
  }
  return combined;
}

/// The positions of the `count` highest dev scores, best first (Wang et al. 2021, section 4.3).
inline std::vector<std::size_t> best_members(std::span<const double> scores, std::size_t count) {
  require(count >= 1 && count <= scores.size(), "cannot choose the best ", count, " of ", scores.size(),
          " members");
  std::vector<std::size_t> order(scores.size());
  std::ranges::iota(order, 0UZ);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t member) { return scores[member]; });
  order.resize(count);
  return order;
}

}  // namespace legere

// ==== legere/pipeline/ensemble.hpp
// Pipelines of one task, whatever their other policies, answering as one.
//
//     const Ensemble readers(Pipeline<Roberta<>, Span>::load("a"), Pipeline<Albert<>, Span>::load("b"));

#include <filesystem>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

namespace legere {

/// The results of `count` members as one. `predict(member, options)` gives those of each.
template <class Examples, class Predict>
auto predict_together(const Examples& examples, std::size_t count, Average average,
                      const PredictOptions& options, const Predict& predict) {
  PredictOptions for_members = options;
  if (average == Average::probabilities || average == Average::votes) {
    // A span's mean confidence needs each member's whole list.
    for_members.top_k = options.top_k < 1 ? options.top_k : std::max<int>(options.top_k, Calibration::rivals);
    for_members.disjoint = false;
  }
  std::vector<decltype(predict(0, options))> results;
  results.reserve(count);
  for (std::size_t member = 0; member < count; ++member) results.push_back(predict(member, for_members));
  return combine_all(examples, results, average, options.disjoint, options.top_k);
}

/// A member is a pipeline, or an ensemble, whose members it then takes as its own.
template <class First, class... Others>
class Ensemble {
 public:
  using Member = typename First::Member;
  using Example = typename Member::Example;
  using Result = typename Member::Result;
  using Metrics = typename Member::Metrics;
  static_assert((std::is_same_v<Member, typename Others::Member> && ...),
                "The members of an ensemble must all be for cloze, or all for span.");

  explicit Ensemble(const First& first, const Others&... others) {
    add(first);
    (add(others), ...);
  }

  /// Any number of one type, such as the models of k folds.
  explicit Ensemble(const std::vector<First>& members) {
    require(!members.empty(), "an ensemble needs a member");
    for (const First& member : members) add(member);
  }

  /// A folder or hub id for each member, with the settings that it was saved with.
  static Ensemble load(const std::filesystem::path& first,
                       const std::conditional_t<true, std::filesystem::path, Others>&... others) {
    return Ensemble(First::load(first), Others::load(others)...);
  }

  const std::vector<Member>& members() const { return members_; }

  Ensemble averaging(Average average) const {
    require_rule(std::is_same_v<Result, Answer> ? Task::span : Task::cloze, average);
    Ensemble changed = *this;
    changed.average_ = average;
    return changed;
  }

  /// The `count` members that score highest on `dev`.
  Ensemble best(std::size_t count, std::span<const Example> dev, const PredictOptions& options = {}) const {
    std::vector<double> scores;
    scores.reserve(members_.size());
    for (const Member& member : members_)
      scores.push_back(member.evaluate(dev, options).measures().back().value);
    Ensemble chosen = *this;
    chosen.members_.clear();
    for (const std::size_t member : best_members(scores, count)) chosen.add(members_[member]);
    return chosen;
  }

  Result predict(const Example& example, const PredictOptions& options = {}) const {
    return std::move(predict(std::span(&example, 1), options).front());
  }

  std::vector<Result> predict(std::span<const Example> examples, const PredictOptions& options = {}) const {
    return predict_together(examples, members_.size(), average_, options,
                            [&](std::size_t member, const PredictOptions& own) {
                              return members_[member].predict(examples, own);
                            });
  }

  Metrics evaluate(std::span<const Example> examples, const PredictOptions& options = {}) const {
    require_labels(examples);
    return Member::score(examples, predict(examples, options));
  }

 private:
  void add(const Member& member) { members_.push_back(member); }

  template <class... Inner>
  void add(const Ensemble<Inner...>& inner) {
    for (const Member& member : inner.members()) add(member);
  }

  std::vector<Member> members_;
  Average average_ = Average::automatic;
};

}  // namespace legere

// ==== legere/pipeline/prediction_files.hpp
// Results as files: legere's own lines, which can be read back whole, and the three tasks' submissions.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

namespace legere {

enum class PredictionFormat : std::uint8_t { jsonl, squad, dialdoc, recam };

namespace detail {

inline OrderedJson span_fields(const Candidate& span) {
  OrderedJson fields{{"answer", span.text},
                     {"start", span.start},
                     {"end", span.end},
                     {"score", span.score},
                     {"confidence", span.confidence}};
  if (span.document > 0) fields["document"] = span.document;
  return fields;
}

inline Candidate read_span_fields(const Json& line, const SpanExample& example) {
  Candidate span{text_field(line, {"answer"}),
                 as_index(required_field(line, {"start"}), "start"),
                 as_index(required_field(line, {"end"}), "end"),
                 {},
                 required_field(line, {"score"}),
                 required_field(line, {"confidence"}),
                 as_index(line.value("document", Json(0U)), "document")};
  const std::string_view passage = document_of(example, span.document);
  const std::size_t begin = byte_after_code_points(passage, span.start);
  require(begin <= passage.size() && passage.substr(begin).starts_with(span.text),
          "the passage does not have ", in_quotes(span.text), " at ", span.start);
  span.bytes = {begin, begin + span.text.size()};
  return span;
}

/// Calls `read(example, line)` in the examples' order.
template <class Example, class Read>
void for_each_prediction_line(std::span<const Example> examples, const std::filesystem::path& file,
                              const Read& read) {
  const std::string name = input_name(file);
  const std::string text = read_text(file);
  ValuesById<Json> lines;
  JsonSlice(name, text).each_record([&](const JsonSlice& slice, const Json& line) {
    if (is_failure(line)) return;
    require(line.contains("logits") || line.contains("confidence"), slice.where(),
            ": is not a line as predict writes it by default; a submission lacks the scores");
    lines.emplace_back(reading_at(slice.where(), [&] { return id_of(line, lines.size()); }), line);
  });
  const std::vector<Json> ordered = reading_at(name, [&] { return one_for_each(examples, lines); });
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const std::string place = concat(name, ": example ", in_quotes(examples[i].id));
    reading_json(place, [&] { reading_at(place, [&] { read(examples[i], ordered[i]); }); });
  }
}

}  // namespace detail

inline OrderedJson prediction_line(const std::string& id, const Answer& answer, int top_k = 1) {
  if (!answer.error.empty()) return {{"id", id}, {"error", answer.error}};
  OrderedJson line{{"id", id}};
  line.update(detail::span_fields(answer));
  if (top_k > 1) {
    line["spans"] = OrderedJson::array();
    for (const Candidate& span : answer.spans) line["spans"].push_back(detail::span_fields(span));
    if (answer.no_answer_confidence > 0) {
      line["no_answer_score"] = answer.no_answer_score;
      line["no_answer_confidence"] = answer.no_answer_confidence;
    }
  }
  if (answer.question_cut) line["question_cut"] = true;
  return line;
}

inline OrderedJson prediction_line(const std::string& id, const Choice& choice, int /*top_k*/ = 1) {
  if (!choice.error.empty()) return {{"id", id}, {"error", choice.error}};
  OrderedJson line{{"id", id},
                   {"choice", choice.index},
                   {"option", choice.option},
                   {"logits", choice.logits},
                   {"probabilities", choice.probabilities}};
  // Those two can be told apart by whether the lowest logit or the highest was chosen.
  if (!choice.head.empty() && choice.head != Discriminator::name && choice.head != MaskedLm::name)
    line["head"] = choice.head;
  if (choice.question_cut) line["question_cut"] = true;
  return line;
}

/// Refuses a format that cannot hold these examples' results. Lets a caller do so before a long prediction.
template <class Example>
void require_format(const std::vector<Example>& examples, PredictionFormat format) {
  if (format == PredictionFormat::jsonl) return;
  constexpr bool cloze = std::is_same_v<Example, ClozeExample>;
  require(cloze == (format == PredictionFormat::recam), "the submission formats for ",
          cloze ? "cloze are: recam" : "span are: squad, dialdoc");
  std::unordered_set<std::string_view> ids;
  for (const Example& example : examples) {
    require(ids.insert(example.id).second, "the id ", detail::in_quotes(example.id),
            " repeats, which a submission cannot hold");
    // ReCAM's scorer knows no quoting, and a spreadsheet would run such an id as a formula.
    require(!cloze || (example.id.find_first_of(",;\"\t\r\n") == std::string::npos &&
                       trim(example.id).find_first_of("=+-@") != 0),
            "the id ", detail::in_quotes(example.id), " cannot stand in a ReCAM submission");
  }
}

template <class Example, class Result>
std::string predictions_as_text(const std::vector<Example>& examples, const std::vector<Result>& results,
                                PredictionFormat format = PredictionFormat::jsonl, int top_k = 1) {
  require(results.size() == examples.size(), results.size(), " results for ", examples.size(), " examples");
  require_format(examples, format);
  const bool squad = format == PredictionFormat::squad;
  const bool one_document = squad || format == PredictionFormat::dialdoc;
  std::string text;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const std::string& id = examples[i].id;
    require(format == PredictionFormat::jsonl || results[i].error.empty(), results[i].error);
    if (format == PredictionFormat::jsonl) {
      text += prediction_line(id, results[i], top_k).dump();
    } else if constexpr (std::is_same_v<Result, Choice>) {
      text += concat(id, ",", results[i].index);
    } else if (squad) {
      text += Json(id).dump() + ": " + Json(results[i].text).dump();
    } else {
      text += OrderedJson{{"id", id},
                          {"prediction_text", results[i].text},
                          {"no_answer_probability", results[i].found() ? 0.0 : 1.0}}
                  .dump();
    }
    text += one_document && i + 1 < examples.size() ? ",\n" : "\n";
  }
  return !one_document ? text : squad ? "{\n" + text + "}\n" : "[\n" + text + "]\n";
}

/// legere's own lines, one for each example.
inline std::vector<Choice> read_predictions(std::span<const ClozeExample> examples,
                                            const std::filesystem::path& file) {
  std::vector<Choice> choices;
  bool higher_is_better = true;
  detail::for_each_prediction_line(examples, file, [&](const ClozeExample& example, const Json& line) {
    const std::vector<double> logits = detail::list_field(line, "logits");
    const std::size_t index = detail::as_index(detail::required_field(line, {"choice"}), "choice");
    require(logits.size() == example.options.size() && index < logits.size() &&
                line.value("option", example.options[index]) == example.options[index],
            "the prediction is for other options");
    higher_is_better = higher_is_better && logits[index] == std::ranges::max(logits);
    choices.push_back({.logits = logits,
                       .question_cut = line.value("question_cut", false),
                       .head = line.value("head", "")});
  });
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const Choice read = choices[i];
    choices[i] = Choice::from_logits(examples[i].options, read.logits, higher_is_better);
    choices[i].question_cut = read.question_cut;
    choices[i].head = !read.head.empty() ? std::string_view(read.head)
                      : higher_is_better ? MaskedLm::name
                                         : Discriminator::name;
  }
  return choices;
}

inline std::vector<Answer> read_predictions(std::span<const SpanExample> examples,
                                            const std::filesystem::path& file) {
  std::vector<Answer> answers;
  detail::for_each_prediction_line(examples, file, [&](const SpanExample& example, const Json& line) {
    Answer& answer = answers.emplace_back(Answer{detail::read_span_fields(line, example)});
    for (const Json& span : line.value("spans", Json::array()))
      answer.spans.push_back(detail::read_span_fields(span, example));
    if (answer.spans.empty() && answer.found()) answer.spans.push_back(answer);
    answer.question_cut = line.value("question_cut", false);
    answer.no_answer_score = line.value("no_answer_score", 0.0);
    answer.no_answer_confidence = line.value("no_answer_confidence", 0.0);
  });
  return answers;
}

}  // namespace legere

// ==== legere/report/markup.hpp
// Numbers as text, and users' text made to stay text: on a terminal, in a page and in a spreadsheet.

#include <iomanip>
#include <string>
#include <string_view>

namespace legere::markup {

inline std::string decimals(double value, int places) {
  return concat(std::fixed, std::setprecision(places), value);
}

/// Control characters become spaces, so that a text stays on its line and cannot steer a terminal.
inline std::string one_line(std::string_view text) {
  std::string line;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    // U+0080 to U+009F are controls too.
    const bool two_byte_control =
        byte == 0xC2 && at + 1 < text.size() && static_cast<unsigned char>(text[at + 1]) < 0xA0;
    line += byte < 0x20 || byte == 0x7F || two_byte_control ? ' ' : text[at];
    if (two_byte_control) ++at;
  }
  return line;
}

/// For an element's content or a quoted attribute, in HTML or SVG.
inline std::string in_html(std::string_view text) {
  std::string escaped;
  for (const char c : one_line(text)) {
    const bool special = std::string_view("&<>\"'").contains(c);
    special ? escaped += concat("&#", static_cast<int>(c), ";") : escaped += c;
  }
  return escaped;
}

/// A spreadsheet would run a cell that starts as a formula does, so that gets an apostrophe.
inline std::string in_csv(std::string_view text) {
  const std::string line = one_line(text);
  std::string cell = trim(line).find_first_of("=+-@") == 0 ? "\"'" : "\"";
  for (const char c : line) cell.append(c == '"' ? 2 : 1, c);
  return cell + '"';
}

}  // namespace legere::markup

// ==== legere/report/chart.hpp
// A line chart as SVG, for a page or a file of its own.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

namespace legere {

struct Chart {
  struct Point {
    double x = 0;
    double y = 0;
  };

  struct Line {
    std::string name{};  ///< For the legend.
    std::vector<Point> points{};
  };

  std::string title{};
  std::string x_label{};
  std::string y_label{};
  std::vector<Line> lines{};

  std::string svg() const {
    const Axis x = axis(&Point::x, 56, 444);
    const Axis y = axis(&Point::y, 236, 34);
    std::string body = text(230, 20, "middle", title, R"( font-weight="bold" font-size="13")") +
                       text(250, 270, "middle", x_label) +
                       text(-135, 14, "middle", y_label, R"x( transform="rotate(-90)")x");
    for (const double tick : x.ticks) body += text(x.at(tick), 252, "middle", concat(tick));
    for (const double tick : y.ticks) {
      body += concat(R"(<path stroke="#e3e3e3" d="M56 )", y.at(tick), R"(H444"/>)") +
              text(50, y.at(tick) + 4, "end", concat(tick));
    }
    int height = 280;
    for (std::size_t i = 0; i < lines.size(); ++i) {
      const char* colour = colours.at(i % colours.size());
      body += drawn(lines[i], x, y, colour);
      if (lines[i].name.empty()) continue;
      body += concat(R"(<path stroke-width="3" stroke=")", colour, R"(" d="M56 )", height + 4, R"(h18"/>)") +
              text(80, height + 8, "start", lines[i].name);
      height += 16;
    }
    return concat(R"(<svg xmlns="http://www.w3.org/2000/svg" role="img" width="460" viewBox="0 0 460 )",
                  height + 4, R"(" font-family="sans-serif" font-size="11"><title>)", markup::in_html(title),
                  R"(</title><rect width="100%" height="100%" fill="white"/>)", "\n", body, "</svg>\n");
  }

 private:
  /// Okabe and Ito's, which colour-blind readers can tell apart.
  static constexpr std::array colours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

  struct Axis {
    std::vector<double> ticks;
    double first_pixel;
    double last_pixel;

    double at(double value) const {
      const double share = (value - ticks.front()) / (ticks.back() - ticks.front());
      return std::round(10 * std::lerp(first_pixel, last_pixel, share)) / 10;
    }
  };

  /// Ticks at multiples of 1, 2 or 5 times a power of ten, around all the points.
  Axis axis(double Point::* coordinate, double first_pixel, double last_pixel) const {
    double low = std::numeric_limits<double>::infinity();
    double high = -low;
    for (const Line& line : lines) {
      for (const Point& point : line.points) {
        require(std::abs(point.*coordinate) < 1e100, "a chart cannot show the value ", point.*coordinate);
        low = std::min(low, point.*coordinate);
        high = std::max(high, point.*coordinate);
      }
    }
    if (low > high) low = high = 0;
    if (high - low <= 1e-6 * std::max(1e-6, std::abs(high))) high = low + std::max(1.0, std::abs(low) / 10);
    const double rough = (high - low) / 5;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    Axis found{{}, first_pixel, last_pixel};
    for (auto i = std::llround(std::floor(low / step));
         found.ticks.empty() || found.ticks.back() < high - step / 1e6; ++i)
      found.ticks.push_back(i * step);
    return found;
  }

  static std::string text(double x, double y, const char* anchor, const std::string& words,
                          const char* style = "") {
    return concat(R"(<text x=")", x, R"(" y=")", y, R"(" text-anchor=")", anchor, '"', style, ">",
                  markup::in_html(words), "</text>\n");
  }

  static std::string drawn(const Line& line, const Axis& x, const Axis& y, const char* colour) {
    constexpr std::size_t most_dots = 20;
    std::string corners;
    std::string dots;
    for (const Point& point : line.points) {
      corners += concat(x.at(point.x), ",", y.at(point.y), " ");
      if (line.points.size() <= most_dots)
        dots += concat(R"(<circle r="3" cx=")", x.at(point.x), R"(" cy=")", y.at(point.y), R"(" fill=")",
                       colour, R"("/>)");
    }
    return concat(R"(<polyline fill="none" stroke-width="1.8" stroke=")", colour, R"(" points=")", corners,
                  R"("/>)", dots, "\n");
  }
};

}  // namespace legere

// ==== legere/report/curves.hpp
// A report's charts: of a run's log, and of how far confidence can be trusted.

#include <algorithm>
#include <filesystem>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <vector>

namespace legere::reporting {

inline constexpr std::size_t most_points = 200;

/// The means of neighbouring points.
inline std::vector<Chart::Point> thinned(std::span<const Chart::Point> points) {
  const std::size_t each = (points.size() + most_points - 1) / most_points;
  std::vector<Chart::Point> means;
  for (std::size_t first = 0; first < points.size(); first += each) {
    const auto part = points.subspan(first, std::min(each, points.size() - first));
    Chart::Point& mean = means.emplace_back();
    for (const auto [x, y] : part) mean = {mean.x + x / part.size(), mean.y + y / part.size()};
  }
  return means;
}

/// The loss in each stage, and the dev score if there is one. The run may still be going.
inline std::vector<Chart> run_charts(const std::filesystem::path& folder) {
  const std::filesystem::path file = RunFolder::log_of(folder);
  require(std::filesystem::exists(file), folder.string(), ": holds no run; give a folder that train wrote");
  const std::string log = read_regular_file(file, std::size_t{1} << 30);
  std::map<std::string, std::vector<Chart::Point>> losses;
  std::vector<Chart::Point> scores;
  const std::string name = file.string();
  detail::JsonSlice(name, std::string_view(log).substr(0, log.rfind('\n') + 1))
      .each_record([&](const detail::JsonSlice& slice, const Json& line) {
        reading_json(slice.where(), [&] {
          const double step = line.at("step");
          if (line.contains("loss")) losses[line.at("stage")].push_back({step, line["loss"]});
          if (line.contains("dev_loss")) losses["dev"].push_back({step, line["dev_loss"]});
          if (line.contains("dev_score")) scores.push_back({step, line["dev_score"]});
        });
      });
  std::vector<Chart> charts{{"Loss", "step", "loss"}};
  for (const auto& [stage, points] : losses) charts[0].lines.push_back({stage, thinned(points)});
  if (!scores.empty()) charts.push_back({"Dev score", "step", "accuracy or F1, %", {{"", thinned(scores)}}});
  return charts;
}

/// The share that is right among the most confident answers. Equal confidences enter together.
inline Chart precision_against_coverage(std::span<const double> confidences, std::span<const double> right) {
  std::vector<std::size_t> order(right.size());
  std::ranges::iota(order, 0UZ);
  std::ranges::sort(order, std::greater{}, [&](std::size_t i) { return confidences[i]; });
  std::vector<Chart::Point> points;
  double sum = 0;
  for (std::size_t taken = 1; taken <= order.size(); ++taken) {
    sum += right[order[taken - 1]];
    const double coverage = 100.0 * taken / order.size();
    const bool due = coverage >= (points.empty() ? 2 : points.back().x + 100.0 / most_points);
    if (taken == order.size() || (due && confidences[order[taken]] < confidences[order[taken - 1]]))
      points.push_back({coverage, 100 * sum / taken});
  }
  return {"Precision against coverage",
          "answers kept, the most confident first, %",
          "exactly right, %",
          {{"", points}}};
}

}  // namespace legere::reporting

// ==== legere/report/misses.hpp
// Why an answer was wrong, and the miss laid out for a person to read.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace legere::reporting {

using markup::in_html;

enum class Cause : std::uint8_t {
  out_of_reach,    ///< No model could be right within the windows, the boundaries and the answer limit.
  wrong_boundary,  ///< The answer overlaps a gold one.
  wrong_place,
  abstained,
  should_abstain,
  wrong_option,
};
inline constexpr std::array cause_names{"out of reach", "wrong boundary", "wrong place",
                                        "abstained",    "should abstain", "wrong option"};

/// Where a gold answer stands; without a start that fits, its first occurrence that ends after byte `from`.
inline std::optional<TextRange> place_of(std::string_view text, const GoldAnswer& gold,
                                         std::size_t from = 0) {
  const std::size_t begin =
      gold.start && detail::fits(text, gold)
          ? detail::byte_after_code_points(text, *gold.start)
          : detail::find_answer(text, gold.text,
                                std::min(text.size(), from - std::min(from, gold.text.size() - 1)));
  if (begin == std::string_view::npos || gold.text.empty()) return std::nullopt;
  return trim(text, {begin, begin + gold.text.size()});
}

/// The gold answer that `answer` overlaps, if any.
inline std::optional<TextRange> overlapped_gold(const SpanExample& example, const Answer& answer) {
  if (!answer.found() || answer.document > 0) return std::nullopt;
  for (const GoldAnswer& gold : *example.answers) {
    const std::optional<TextRange> place = place_of(example.context, gold, answer.bytes.begin);
    if (place && place->begin < answer.bytes.end && answer.bytes.begin < place->end) return place;
  }
  return std::nullopt;
}

inline Cause cause_of(const SpanExample& example, const Answer& answer, bool within_reach) {
  if (example.answers->empty()) return Cause::should_abstain;
  const auto stands = [&](const GoldAnswer& gold) { return place_of(example.context, gold).has_value(); };
  if (!within_reach || std::ranges::none_of(*example.answers, stands)) return Cause::out_of_reach;
  if (!answer.found()) return Cause::abstained;
  return overlapped_gold(example, answer) ? Cause::wrong_boundary : Cause::wrong_place;
}

inline Cause cause_of(const ClozeExample& /*example*/, const Choice& /*choice*/, bool within_reach) {
  return within_reach ? Cause::wrong_option : Cause::out_of_reach;
}

/// What the page's heading and the CSV say of one result.
struct Verdict {
  std::string question{};
  std::string gold{};
  std::string predicted{};
  double confidence = 0;
};

inline Verdict verdict_of(const SpanExample& example, const Answer& answer) {
  return {question_of(example).text, example.answers->empty() ? "" : example.answers->front().text,
          answer.text, answer.confidence};
}

inline Verdict verdict_of(const ClozeExample& example, const Choice& choice) {
  return {example.question, example.options.at(*example.label), choice.option,
          choice.probabilities.at(choice.index)};
}

/// A stretch of text, less its middle if it is long. Its start and its end are each kept on request.
inline std::string excerpt(std::string_view text, bool keeps_start, bool keeps_end,
                           std::size_t margin = 160) {
  if (text.size() <= (keeps_start && keeps_end ? 3 : 2) * margin) return in_html(text);
  std::size_t head = keeps_start ? margin : 0;
  std::size_t tail = text.size() - (keeps_end ? margin : 0);
  while (head > 0 && !is_word_boundary(text, head)) --head;
  while (tail < text.size() && !is_word_boundary(text, tail)) ++tail;
  return in_html(text.substr(0, head)) + R"(<span class="cut"> […] </span>)" + in_html(text.substr(tail));
}

/// An empty range marks nothing.
inline std::string marked_passage(std::string_view text, TextRange gold, TextRange predicted) {
  std::set<std::size_t> cuts{0, gold.begin, gold.end, predicted.begin, predicted.end, text.size()};
  std::string html;
  for (auto end = std::next(cuts.begin()); end != cuts.end(); ++end) {
    const std::size_t begin = *std::prev(end);
    const auto in = [&](TextRange range) { return range.begin <= begin && *end <= range.end; };
    const std::string_view piece = text.substr(begin, *end - begin);
    html += in(gold) || in(predicted)
                ? concat(R"(<mark class=")", in(gold) ? "gold " : "", in(predicted) ? "predicted" : "",
                         R"(">)", excerpt(piece, true, true, 1000), "</mark>")
                : excerpt(piece, begin > 0 || *end == text.size(), *end < text.size());
  }
  return "<blockquote>" + html + "</blockquote>";
}

inline std::string evidence(const SpanExample& example, const Answer& answer) {
  std::optional<TextRange> gold = overlapped_gold(example, answer);
  for (const GoldAnswer& each : *example.answers) gold = gold ? gold : place_of(example.context, each);
  std::string html = marked_passage(example.context, gold.value_or(TextRange{}),
                                    answer.document == 0 ? answer.bytes : TextRange{});
  if (answer.document > 0) html += marked_passage(document_of(example, answer.document), {}, answer.bytes);
  if (!gold && !example.answers->empty())
    html += concat(R"(<p>Not in the passage: <mark class="gold">)",
                   excerpt(example.answers->front().text, true, true), "</mark></p>");
  return html;
}

/// Each option's score in each window, with its best in bold.
inline std::string evidence(const ClozeExample& example, const Choice& choice) {
  std::string html = R"(<div class="wide"><table><tr><th>Window</th>)";
  for (std::size_t option = 0; option < example.options.size(); ++option) {
    html += concat(R"(<th><mark class=")",
                   option == example.label  ? "gold"
                   : option == choice.index ? "predicted"
                                            : "",
                   R"(">)", excerpt(example.options[option], true, false), "</mark></th>");
  }
  const std::vector<WindowScores> whole{{{0, example.context.size()}, choice.scores}};
  const std::vector<WindowScores>& windows = choice.windows.empty() ? whole : choice.windows;
  std::vector<double> best = windows.front().scores;
  for (const WindowScores& window : windows)
    std::ranges::transform(best, window.scores, best.begin(), std::ranges::max);
  for (const auto& [bytes, scores] : windows) {
    html +=
        "</tr><tr><td>" + excerpt(example.context.substr(bytes.begin, bytes.size()), true, true) + "</td>";
    for (std::size_t option = 0; option < scores.size(); ++option)
      html += concat(scores[option] == best[option] ? R"(<td class="best">)" : "<td>",
                     markup::decimals(scores[option], 2), "</td>");
  }
  return html + "</tr></table></div>";
}

}  // namespace legere::reporting

// ==== legere/report/slices.hpp
// Scores by length, domain and answerability, each with its interval.

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace legere::reporting {

struct Slice {
  std::string name{};
  std::vector<std::size_t> examples{};
};

/// Up to four of about equal size, from pairs of a length and an example. Equal lengths stay together.
inline std::vector<Slice> by_quartile(std::vector<std::pair<std::size_t, std::size_t>> lengths,
                                      const char* unit) {
  std::ranges::sort(lengths);
  std::vector<Slice> slices;
  for (std::size_t quarter = 1, first = 0; first < lengths.size(); ++quarter) {
    std::size_t end = std::max(first + 1, lengths.size() * std::min<std::size_t>(quarter, 4) / 4);
    while (end < lengths.size() && lengths[end].first == lengths[end - 1].first) ++end;
    const std::size_t least = lengths[first].first;
    const std::size_t most = lengths[end - 1].first;
    slices.push_back({concat(least, least < most ? concat(" to ", most) : "", " ", unit)});
    for (; first < end; ++first) slices.back().examples.push_back(lengths[first].second);
  }
  return slices;
}

/// Of a list with a name for each example.
inline std::vector<Slice> by_name(std::span<const std::string> names) {
  std::map<std::string, std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < names.size(); ++i) groups[names[i]].push_back(i);
  std::vector<Slice> slices;
  slices.reserve(groups.size());
  for (auto& [name, examples] : groups) slices.push_back({name, std::move(examples)});
  return slices;
}

/// Each way to slice the examples, under its heading.
template <class Example>
std::vector<std::pair<std::string, std::vector<Slice>>> slicings(std::span<const Example> examples) {
  std::vector<std::pair<std::size_t, std::size_t>> passages, answers;
  std::vector<std::string> domains, kinds;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const Example& example = examples[i];
    passages.emplace_back(count_code_points(example.context), i);
    domains.push_back(example.domain.empty() ? "none given" : example.domain);
    if constexpr (std::is_same_v<Example, SpanExample>) {
      kinds.emplace_back(example.answers->empty() ? "unanswerable" : "answerable");
      if (!example.answers->empty())
        answers.emplace_back(count_code_points(example.answers->front().text), i);
    }
  }
  return {{"", by_name(std::vector<std::string>(examples.size(), "All"))},
          {"Passage length", by_quartile(passages, "characters")},
          {"Answer length", by_quartile(answers, "characters")},
          {"Domain", by_name(domains)},
          {"Answerability", by_name(kinds)}};
}

inline std::string slice_row(const Slice& slice, std::span<const Measure> measures) {
  std::string html =
      concat("<tr><td>", markup::in_html(slice.name), "</td><td>", slice.examples.size(), "</td>");
  for (const Measure& measure : measures) {
    std::vector<double> scores(slice.examples.size());
    std::ranges::transform(slice.examples, scores.begin(), [&](std::size_t i) { return measure.each[i]; });
    const auto [low, high] = detail::interval_percent(scores);
    using markup::decimals;
    html +=
        concat(R"(<td class="best">)", decimals(detail::mean_percent(scores), 1), "</td><td>",
               decimals(low, 1), " to ", decimals(high, 1), R"(</td><td><div class="bar"><i style="left:)",
               decimals(low, 1), "%;width:", decimals(high - low, 1), R"(%"></i></div></td>)");
  }
  return html + "</tr>\n";
}

template <class Example>
std::string slice_table(std::span<const Example> examples, std::span<const Measure> measures) {
  std::string html = R"(<div class="wide"><table><tr><th></th><th>Questions</th>)";
  for (const Measure& measure : measures)
    html += "<th>" + measure.name + "</th><th>95 % interval</th><th></th>";
  html += "</tr>\n";
  for (const auto& [heading, slices] : slicings(examples)) {
    if (!heading.empty() && !slices.empty()) html += R"(<tr><th colspan="8">)" + heading + "</th></tr>\n";
    for (const Slice& slice : slices) html += slice_row(slice, measures);
  }
  return html + "</table></div>\n";
}

}  // namespace legere::reporting

// ==== legere/report/report.hpp
// One HTML page on a run, on a set of predictions, or on both. It has no script and loads nothing, and its
// content security policy would forbid both.

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace legere {

class Report {
 public:
  /// The page lists at most `listed` misses of each cause, the most confident first.
  explicit Report(std::string title, std::size_t listed = 100) : title_(std::move(title)), listed_(listed) {}

  /// The curves of a folder that `fit` wrote, or is writing.
  void add_run(const std::filesystem::path& folder) {
    body_ += "<h2>Training: " + markup::in_html(folder.string()) + "</h2>\n";
    for (const Chart& chart : reporting::run_charts(folder)) body_ += chart.svg();
  }

  /// Once. Without the pipeline's `survey`, only an answer that is not in its passage counts as out of reach.
  template <class Example, class Result>
  void add_predictions(const std::vector<Example>& examples, const std::vector<Result>& results,
                       std::span<const Survey> survey = {}) {
    require(survey.empty() || survey.size() == examples.size(), survey.size(), " surveys for ",
            examples.size(), " examples");
    using TaskType = std::conditional_t<std::is_same_v<Example, SpanExample>, SpanTask, ClozeTask>;
    const std::vector<Measure> measures = Engine<TaskType>::score(examples, results).measures();
    const std::vector<double>& right = measures.front().each;
    std::vector<double> confidences;
    std::vector<Miss> misses;
    for (std::size_t i = 0; i < examples.size(); ++i) {
      reporting::Verdict verdict = reporting::verdict_of(examples[i], results[i]);
      confidences.push_back(verdict.confidence);
      if (right[i] == 1) continue;
      const bool within_reach = survey.empty() || survey[i].best_exact == 1;
      misses.push_back({i, examples[i].id, reporting::cause_of(examples[i], results[i], within_reach),
                        std::move(verdict)});
    }
    body_ += "<h2>Scores</h2>\n" + reporting::slice_table(std::span(examples), measures) +
             "<h2>Confidence</h2>\n" + reporting::precision_against_coverage(confidences, right).svg() +
             "<p>Calibration error: " + markup::decimals(calibration_error(confidences, right), 3) + "</p>\n";
    add_misses(std::move(misses),
               [&](std::size_t i) { return reporting::evidence(examples[i], results[i]); });
  }

  std::string html() const {
    std::string filters;
    for (std::size_t cause = 0; cause < reporting::cause_names.size(); ++cause)
      filters += concat("#only-", cause, ":checked ~ article:not(.cause-", cause, ") { display: none }\n");
    const std::string title = markup::in_html(title_);
    return concat(head, filters, "</style>\n<title>", title, "</title>\n<h1>", title, "</h1>\n", body_,
                  "</html>\n");
  }

  /// Every miss. The byte order mark tells spreadsheets that it is UTF-8.
  std::string csv() const { return "\xEF\xBB\xBFid,cause,confidence,question,gold,predicted\n" + rows_; }

 private:
  struct Miss {
    std::size_t example;
    std::string id;
    reporting::Cause cause;
    reporting::Verdict verdict;
  };

  void add_misses(std::vector<Miss> misses, const std::function<std::string(std::size_t example)>& evidence) {
    using namespace markup;
    std::ranges::stable_sort(misses, std::greater{},
                             [](const Miss& miss) { return miss.verdict.confidence; });
    std::array<std::size_t, reporting::cause_names.size()> counts{};
    std::string articles;
    for (const auto& [example, id, cause, verdict] : misses) {
      const auto number = static_cast<std::size_t>(cause);
      const char* name = reporting::cause_names.at(number);
      rows_ +=
          concat(in_csv(id), ",", name, ",", decimals(verdict.confidence, 4), ",", in_csv(verdict.question),
                 ",", in_csv(verdict.gold), ",", in_csv(verdict.predicted), "\n");
      if (++counts.at(number) > listed_) continue;
      articles +=
          concat(R"(<article class="cause-)", number, R"("><header><b>)", name, "</b> · confidence ",
                 decimals(verdict.confidence, 2), " · ", in_html(id), "</header><p>",
                 reporting::excerpt(verdict.question, true, true), "</p>", evidence(example), "</article>\n");
    }
    const auto filter = [](const std::string& id, const char* name, std::size_t count, const char* state) {
      return concat(R"(<input type="radio" name="cause" id=")", id, '"', state, R"(><label for=")", id,
                    R"(">)", name, " (", count, ")</label>\n");
    };
    body_ += concat(
        R"(<h2>Misses</h2><p><mark class="gold">Gold</mark> and <mark class="predicted">predicted</mark>; )",
        "up to ", listed_, " of each cause, the most confident first.</p>\n",
        filter("all", "all", misses.size(), " checked"));
    for (std::size_t cause = 0; cause < counts.size(); ++cause) {
      if (counts.at(cause) > 0)
        body_ += filter(concat("only-", cause), reporting::cause_names.at(cause), counts.at(cause), "");
    }
    body_ += articles;
  }

  static constexpr const char* head = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 62rem;
       margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem }
h2 { font-size: 1.15rem; margin-top: 1.8rem; border-bottom: 1px solid #ddd }
svg { max-width: 100%; vertical-align: top }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .1rem .6rem; text-align: right; vertical-align: top; white-space: nowrap }
td:first-child, th:first-child { text-align: left; white-space: normal; min-width: 15rem }
article td { border-top: 1px solid #eee }
.best { font-weight: 600 }
.bar { position: relative; width: 6rem; height: .5rem; margin-top: .5rem; background: #eee }
.bar i { position: absolute; height: 100%; min-width: 2px; background: #0072b2 }
label { margin-right: 1rem; cursor: pointer }
article { border: 1px solid #ddd; border-radius: 6px; margin: .8rem 0; padding: .6rem .9rem }
article header, .cut { color: #666 }
article p { margin: .3rem 0 }
blockquote { margin: .4rem 0; padding-left: .8rem; border-left: 3px solid #ddd; unicode-bidi: plaintext }
mark { background: none; color: inherit }
mark.gold { background: #bfebd3 }
mark.predicted { text-decoration: underline 3px #d55e00; text-decoration-skip-ink: none }
)";

  std::string title_;
  std::size_t listed_;
  std::string body_;
  std::string rows_;
};

}  // namespace legere

// ==== legere/train/folds.hpp
// k-fold cross-validation (Wang et al. 2021, section 4.3). Questions about one passage stay in one fold, or a
// model would be scored on text that it was trained on.

#include <algorithm>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

namespace legere {

/// Each example's fold. The folds are of about equal size.
template <class Example>
std::vector<std::size_t> assign_folds(const std::vector<Example>& examples, int folds,
                                      std::uint64_t seed = 0) {
  std::unordered_map<std::string_view, std::size_t> passages;
  std::vector<std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const auto [passage, is_new] = passages.try_emplace(examples[i].context.view(), groups.size());
    if (is_new) groups.emplace_back();
    groups[passage->second].push_back(i);
  }
  require(folds >= 2 && std::cmp_less_equal(folds, groups.size()),
          "the folds must be at least 2, and no more than the ", groups.size(), " different passages, not ",
          folds);

  std::vector<std::size_t> order = permutation(groups.size(), RandomKey{seed}[3]);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t group) { return groups[group].size(); });
  std::vector<std::size_t> sizes(folds);
  std::vector<std::size_t> fold_of(examples.size());
  for (const std::size_t group : order) {
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += groups[group].size();
    for (const std::size_t i : groups[group]) fold_of[i] = smallest - sizes.begin();
  }
  return fold_of;
}

/// Calls `fit_and_predict(fold, train, held_out)` for each fold, which returns the results for `held_out`.
/// Gives those out-of-fold results in the order of `examples`.
template <class Example, class FitAndPredict>
auto cross_validate(const std::vector<Example>& examples, int folds, std::uint64_t seed,
                    const FitAndPredict& fit_and_predict) {
  const std::vector<std::size_t> fold_of = assign_folds(examples, folds, seed);
  std::invoke_result_t<FitAndPredict, int, const std::vector<Example>&, const std::vector<Example>&> results(
      examples.size());
  for (int fold = 0; fold < folds; ++fold) {
    const auto is_held_out = [&](std::size_t i) { return std::cmp_equal(fold_of[i], fold); };
    std::vector<Example> train;
    std::vector<Example> held_out;
    for (std::size_t i = 0; i < examples.size(); ++i)
      (is_held_out(i) ? held_out : train).push_back(examples[i]);
    auto own = fit_and_predict(fold, std::as_const(train), std::as_const(held_out));
    require(own.size() == held_out.size(), own.size(), " results for ", held_out.size(),
            " held-out examples");
    for (std::size_t i = 0, next = 0; i < examples.size(); ++i) {
      if (is_held_out(i)) results[i] = std::move(own[next++]);
    }
  }
  return results;
}

}  // namespace legere

// ==== legere/train/nccl.hpp
// Summing gradients from GPU to GPU with NCCL, in a build that defines LEGERE_WITH_NCCL.

#ifdef LEGERE_WITH_NCCL
#include <cuda_runtime.h>
#include <nccl.h>

#include <cstring>
#include <memory>
#include <string>
#include <utility>

namespace legere {

class NcclSum {
 public:
  /// False, on every rank, if two of them share a GPU, which NCCL does not allow.
  bool sum(const Transport& transport, const Device& device, Tensor flat) {
    // A download waits for the device's stream, and makes its GPU this thread's current one.
    float first = 0;
    device.download(flat.column_range(0, 1), host_tensor(std::span(&first, 1)));
    if (!std::exchange(tried_, true)) connect(transport);
    if (!communicator_) return false;
    check(
        ncclAllReduce(flat.data, flat.data, flat.size(), ncclFloat32, ncclSum, communicator_.get(), nullptr));
    const cudaError_t status = cudaStreamSynchronize(nullptr);
    require(status == cudaSuccess, "CUDA: cannot sum the gradients: ", cudaGetErrorString(status));
    return true;
  }

 private:
  static void check(ncclResult_t result) {
    require(result == ncclSuccess, "NCCL: ", ncclGetErrorString(result));
  }

  void connect(const Transport& transport) {
    ncclUniqueId id{};
    if (transport.index == 0) check(ncclGetUniqueId(&id));
    std::memcpy(id.internal, transport.gather(std::string(id.internal, sizeof id.internal)).front().data(),
                sizeof id.internal);
    ncclComm_t communicator = nullptr;
    const ncclResult_t result = ncclCommInitRank(&communicator, transport.count, id, transport.index);
    if (result == ncclInvalidUsage) return;
    check(result);
    communicator_.reset(communicator);
  }

  bool tried_ = false;
  // Abort, unlike destroy, does not wait for ranks that may be gone.
  std::unique_ptr<ncclComm, decltype(&ncclCommAbort)> communicator_{nullptr, ncclCommAbort};
};

}  // namespace legere
#endif

// ==== legere/train/mpi.hpp
// Ranks over MPI, in a build that defines LEGERE_WITH_MPI (CMake: link legere::mpi). The caller starts and
// ends MPI. With LEGERE_WITH_NCCL too, gradients go from GPU to GPU; without it, they pass through the hosts.

#ifdef LEGERE_WITH_MPI
#include <mpi.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

namespace legere {
namespace mpi {

// MPI's default handler ends the job on any error, so no call's result needs a check.

inline std::vector<std::string> gather(MPI_Comm world, int count, const std::string& own) {
  const auto size = static_cast<std::int64_t>(own.size());
  std::vector<std::int64_t> wide_sizes(count);
  MPI_Allgather(&size, 1, MPI_INT64_T, wide_sizes.data(), 1, MPI_INT64_T, world);
  const std::int64_t total = std::reduce(wide_sizes.begin(), wide_sizes.end());
  require(total <= std::numeric_limits<int>::max(), "the ranks' results exceed 2 GiB; split the data");
  const std::vector<int> sizes(wide_sizes.begin(), wide_sizes.end());
  std::vector<int> starts(count);
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
  std::string all(total, '\0');
  MPI_Allgatherv(own.data(), static_cast<int>(size), MPI_BYTE, all.data(), sizes.data(), starts.data(),
                 MPI_BYTE, world);
  std::vector<std::string> texts(count);
  for (int rank = 0; rank < count; ++rank) texts[rank] = all.substr(starts[rank], sizes[rank]);
  return texts;
}

/// In pieces, since MPI counts in int and takes scratch memory in proportion to a call.
inline void sum_through_hosts(MPI_Comm world, const Device& device, Tensor flat) {
  constexpr Index piece_size = Index{1} << 22;
  const bool on_host = device.info().on_host;
  std::vector<std::byte> staging(on_host ? 0 : piece_size * size_of(flat.type));
  for (Index first = 0; first < flat.columns; first += piece_size) {
    const Tensor piece = flat.column_range(first, std::min(piece_size, flat.columns - first));
    Tensor host = piece;
    if (!on_host) host.data = staging.data();
    if (!on_host) device.download(piece, host);
    MPI_Allreduce(MPI_IN_PLACE, host.data, static_cast<int>(host.columns),
                  flat.type == DType::fp64 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, world);
    if (!on_host) device.upload(host, piece);
  }
}

}  // namespace mpi

/// For FitOptions and PredictOptions. Every rank of `world` must call it.
inline Ranks mpi_ranks(MPI_Comm world = MPI_COMM_WORLD) {
  Transport transport;
  MPI_Comm_rank(world, &transport.index);
  MPI_Comm_size(world, &transport.count);
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &transport.index_on_machine);
  MPI_Comm_size(machine, &transport.count_on_machine);
  MPI_Comm_free(&machine);
  transport.gather = [world, count = transport.count](const std::string& own) {
    return mpi::gather(world, count, own);
  };
  transport.sum = [world](const Device& device, Tensor flat) { mpi::sum_through_hosts(world, device, flat); };
#ifdef LEGERE_WITH_NCCL
  transport.sum = [hosts = transport, nccl = std::make_shared<NcclSum>()](const Device& device, Tensor flat) {
    if (device.info().on_host || !nccl->sum(hosts, device, flat)) hosts.sum(device, flat);
  };
#endif
  return Ranks(transport);
}

}  // namespace legere
#endif

// ==== legere/legere.hpp
// legere: fine-tunes and runs encoder models for reading comprehension. This header is the whole library.

// Its message must come before the errors that it explains.

#endif
