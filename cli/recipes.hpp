// The papers' settings, as the flags that they stand for. Both papers read 512 tokens, the span paper with an
// overlap of 128; those are the defaults, which a recipe restores over a saved model's lengths.
#pragma once

#include <map>
#include <string>

namespace legere::cli {

inline const std::map<std::string, std::string>& recipes() {
  // Wang et al. 2021, section 4.2; their ranker needs ten epochs (section 5.3).
  static const std::string cloze = " --learning-rate 1e-5 --batch-size 32";
  static const std::string disc = "--head discriminator --epochs 5" + cloze;
  static const std::map<std::string, std::string> all{
      {"pet", "--head masked-lm --long-input truncate --epochs 5" + cloze},
      {"rank", "--head ranker --long-input truncate --epochs 10" + cloze},
      {"disc", disc + " --long-input truncate"},
      {"disc-recadam", disc + " --long-input truncate --optimizer recadam"},
      {"disc-upper", disc + " --long-input upper-attention"},
      {"disc-upper-recadam", disc + " --long-input upper-attention --optimizer recadam"},
      {"disc-denoise-recadam", disc + " --long-input auto-denoise --loss bi-tempered --optimizer recadam"},
      // Bachina et al. 2021, section 5, and where that is silent the shared task's baseline.
      {"dialdoc",
       "--head span --long-input sliding-window --learning-rate 3e-5 --batch-size 16 --epochs 5 "
       "--max-answer-length 50 --no-answer off --keep least-loss --dev-every 2000 --boundaries none "
       "--calibrate off"}};
  return all;
}

}  // namespace legere::cli
