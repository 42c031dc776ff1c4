// The flags that choose a loss and an optimizer, and that set the policies' own settings for training.
#pragma once

#include <string>

#include "flags.hpp"

namespace legere::cli {

struct PolicyFlags {
  std::string loss;
  std::string optimizer{DefaultOptimizer::name};
  double weight_decay = 0;
  MaskedLm masked_lm;
  BiTempered bi_tempered;
  RecAdam rec_adam;
  O2u o2u;

  void add_to(CLI::App& command) {
    std::string group = "Training";
    const auto add = [&](auto&&... arguments) {
      return command.add_option(arguments...)->group(group)->capture_default_str();
    };
    add("--loss", loss, "Default: the head's own")->check(CLI::IsMember(Losses::names()));
    add("--optimizer", optimizer)->check(CLI::IsMember(Optimizers::names()));
    add("--weight-decay", weight_decay, "Decoupled, and not on biases or gains")
        ->check(CLI::NonNegativeNumber.description(""));

    group = "Settings that act only with their policy";
    add_choice(command, "--objective", masked_lm.objective, MaskedLm::objective_names,
               "masked-lm: the options that its loss sees")
        ->group(group);
    add("--t1", bi_tempered.t1, "bi-tempered: below 1, it bounds the loss");
    add("--t2", bi_tempered.t2, "bi-tempered: above 1, it gives the softmax heavier tails");
    add("--label-smoothing", bi_tempered.label_smoothing,
        "bi-tempered: the share of the label that wrong classes get");
    add("--recadam-gamma", rec_adam.gamma, "The strength of the pull towards the pretrained weights");
    add_choice(command, "--recadam-annealing", rec_adam.annealing, RecAdam::annealing_names,
               "How the pull fades")
        ->group(group);
    add("--recadam-t0", rec_adam.t0,
        "The step at which the fade is half done, or if linear, done (default: a fifth of the run)");
    add("--recadam-k", rec_adam.k, "The sigmoid's steepness (default: 5 / t0)");
    add("--o2u-max-rate", o2u.max_rate, "auto-denoise: where a cycle's learning rate falls from");
    add("--o2u-min-rate", o2u.min_rate, "And where it ends");
    add("--o2u-cycle-epochs", o2u.cycle_epochs, "Epochs in a cycle");
    add("--o2u-cycles", o2u.cycles, "Cycles");
    add("--o2u-batch-size", o2u.batch_size,
        "Samples in an update of the cycles (default: half the batch size)");
    add("--o2u-drop", o2u.drop, "The share of the candidates to drop");
    add_choice(command, "--o2u-candidates", o2u.candidates, O2u::candidates_names,
               "Gold fragments of long passages, or any sample")
        ->group(group);
  }

  void check() const {
    bi_tempered.check();
    o2u.check();
  }

  // A catalogue calls these on the policy that it finds.
  void operator()(auto& /*without settings*/) const {}
  void operator()(MaskedLm& policy) const { policy = masked_lm; }
  void operator()(BiTempered& policy) const { policy = bi_tempered; }
  void operator()(AutoDenoise& policy) const { policy.o2u = o2u; }
  void operator()(Adam& policy) const { policy.weight_decay = weight_decay; }
  void operator()(RecAdam& policy) const {
    policy = rec_adam;
    policy.weight_decay = weight_decay;
  }
};

}  // namespace legere::cli
