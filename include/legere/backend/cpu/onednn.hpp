// What the two users of oneDNN share: asking what the processor has, and turning its errors into ours.
#pragma once

#ifdef LEGERE_WITH_ONEDNN

#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <type_traits>

#include "legere/backend/cpu/threads.hpp"

namespace legere::cpu::onednn {

inline bool processor_has([[maybe_unused]] dnnl::cpu_isa x86_instructions) {
#ifdef __x86_64__
  // These instruction sets are bit masks that include the sets which they extend.
  const auto wanted = static_cast<unsigned>(x86_instructions);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
#else
  return false;
#endif
}

inline std::string describe(const dnnl::matmul::primitive_desc& product) {
  return concat("oneDNN ", dnnl::version()->major, ".", dnnl::version()->minor, ", ",
                product.impl_info_str());
}

template <class Body>
std::invoke_result_t<Body> on_threads(int threads, const Body& body) {
  const ThreadCount count(threads);
  try {
    return body();
  } catch (const dnnl::error& error) {
    fail("oneDNN: ", error.what());
  }
}

inline void reorder(dnnl::memory from, dnnl::memory to) {
  dnnl::stream stream(from.get_engine());
  dnnl::reorder(from, to).execute(stream, from, to);
  stream.wait();
}

}  // namespace legere::cpu::onednn

#endif
