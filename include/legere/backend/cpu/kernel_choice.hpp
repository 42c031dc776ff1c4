// Which kernel multiplies in bf16 and in int8, given the processor and the build.
#pragma once

#include <memory>

#include "legere/backend/cpu/integer_kernel.hpp"
#include "legere/backend/cpu/onednn_kernel.hpp"
#include "legere/backend/cpu/word_sums.hpp"

namespace legere::cpu {

inline bool has_native_bf16() {
#ifdef LEGERE_WITH_ONEDNN
  if (OnednnKernel::is_native(Elements::bf16)) return true;
#endif
  return Bf16Sums::native;
}

/// The best of ours that the build's flags allow.
inline std::unique_ptr<const StripKernel> own_kernel(Elements elements) {
  if (elements == Elements::bf16)
    return std::make_unique<PanelKernel<Bf16Sums>>(Bf16Sums::native ? "AVX512-BF16"
                                                                    : "values widened to fp32");
#ifdef __AVX512VNNI__
  return std::make_unique<PanelKernel<ByteSums>>("AVX512-VNNI");
#else
  return std::make_unique<VectorIntegerKernel<NativeSteps>>();
#endif
}

/// On the same instructions ours is the faster, as it finishes its sums while they are in the first cache.
inline std::unique_ptr<const StripKernel> fastest_kernel(Elements elements) {
#ifdef LEGERE_WITH_ONEDNN
#ifdef __AVX512VNNI__
  const bool ours_is_native = elements == Elements::int8 || Bf16Sums::native;
#else
  const bool ours_is_native = elements == Elements::bf16 && Bf16Sums::native;
#endif
  const bool has_tiles = OnednnKernel::processor_has(OnednnKernel::Instructions::avx512_core_amx);
  if (has_tiles || (!ours_is_native && OnednnKernel::is_native(elements)))
    return std::make_unique<OnednnKernel>(elements);
#endif
  return own_kernel(elements);
}

}  // namespace legere::cpu
