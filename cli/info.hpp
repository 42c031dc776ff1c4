// legere info: the device, kernels and precision that a run would use.
#pragma once

#include "model_flags.hpp"

namespace legere::cli {

struct Info {
  static constexpr const char* name = "info";
  static constexpr const char* summary = "Show the device, kernels and precision in use";

  DeviceFlags device;

  void add_to(CLI::App& command) { device.add_to(command); }

  void run(ProgressBar& /*unused*/) const {
    const DeviceInfo info = device.backend().open()->info();
    const auto row = [](const char* label, const auto& value) {
      std::cout << std::left << std::setw(13) << label << value << '\n';
    };
    row("legere", LEGERE_VERSION);
    row("device", info.name);
    row("threads", info.threads);
    row("precision", info.precision());
    row("products", info.products);
    row("row kernels", info.row_kernels);
    row("token budget", info.token_budget);
    const gpu::Survey gpus = survey_gpus();
    if (gpus.cards.empty()) row("gpu", "none: " + gpus.why_none);
    for (const gpu::Card& card : gpus.cards) {
      row("gpu", concat(card.index, ": ", card.problem(Bf16).value_or(card.name), ", compute capability ",
                        card.capability / 10, ".", card.capability % 10, ", ", card.memory >> 20, " MiB"));
    }
#ifndef LEGERE_WITH_ONEDNN
    row("note", "built without oneDNN 3, so the CPU uses neither AMX nor AVX-VNNI");
#endif
#ifndef LEGERE_WITH_CURL
    row("note", "built without libcurl, so checkpoints cannot be downloaded");
#endif
  }
};

}  // namespace legere::cli
