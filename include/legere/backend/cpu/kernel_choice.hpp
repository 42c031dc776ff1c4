// Which kernel multiplies in bf16 and in int8, given the processor and the build.
#pragma once

#include <memory>

#include "legere/backend/cpu/avx512_sums.hpp"
#include "legere/backend/cpu/integer_kernel.hpp"
#include "legere/backend/cpu/onednn_kernel.hpp"
#include "legere/backend/cpu/word_sums.hpp"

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
