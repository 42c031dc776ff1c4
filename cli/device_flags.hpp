// The flags that choose a device and a precision, and the backend that they make.
#pragma once

#include <optional>
#include <string>

#include "flags.hpp"
#include "gpu.hpp"

namespace legere::cli {

struct DeviceFlags {
  std::string device = "auto";
  std::string precision = "auto";
  int threads = 0;
  int token_budget = 0;

  void add_to(CLI::App& command) {
    const auto add = [&](auto&&... arguments) { return command.add_option(arguments...)->group("Device"); };
    add("--device", device, "Where to run; auto is the GPU if there is one")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
    add("--precision", precision,
        "auto is bf16 where the hardware has it, and otherwise fp32; int8 predicts fastest on a CPU, and "
        "trains in fp32; int8-training trains in int8 too")
        ->check(CLI::IsMember({"auto", "fp32", "bf16", "int8", "int8-training", "fp8"}));
    add("--threads", threads, "CPU threads (default: all usable cores)")
        ->check(CLI::Range(1, 1024).description(""));
    add("--token-budget", token_budget, "Tokens in one pass on a GPU (default: by its memory)")
        ->check(CLI::Range(1, gpu::largest_token_budget).description(""));
  }

  /// With `shape`, auto takes a GPU only if it can run that model.
  AnyBackend backend(const std::optional<Shape>& shape = {}) const {
    if (device == "cpu" && precision == "fp8") throw UsageError("--precision fp8 needs a GPU");
    if (device == "cuda" && precision.starts_with("int8"))
      throw UsageError(concat("--precision ", precision, " runs on the CPU only"));
    if (precision == "int8") return AnyBackend::of(Cpu<Int8>{threads});
    if (precision == "int8-training") return AnyBackend::of(Cpu<Int8Training>{threads});
    if (device != "cpu") {
      const Precision wanted = precision == "fp32" ? Fp32 : precision == "fp8" ? Fp8 : Bf16;
      const std::optional<std::string> problem = gpu_problem(wanted, shape);
      if (!problem) return gpu_backend(wanted, token_budget);
      require(device == "auto" && wanted != Fp8,
              device == "cuda" ? "--device cuda: " : "--precision fp8: ", *problem);
    }
    if (precision == "fp32") return AnyBackend::of(Cpu<Fp32>{threads});
    if (precision == "bf16") return AnyBackend::of(Cpu<Bf16>{threads});
    return AnyBackend::of(Cpu<>{threads});
  }
};

}  // namespace legere::cli
