// Training on a GPU (Wang et al. 2021, section 4.2, on the masked LM of section 5.1).
//
//     L = -ln q(gold)
//
// The backend is one more policy, and all else stays. Without a GPU, or in a build without legere::cuda, this
// lesson says so and trains on the CPU.
#include "lesson.hpp"

namespace lesson {

template <Backend B>
double accuracy_on() {
  const ToyCheckpoint toy;
  auto model = Pipeline<Electra<>, MaskedLm, B>::load(toy);
  std::cerr << "Training on " << model.device().name << " in " << model.device().precision() << ".\n";
  model.fit(stories(2000, "x..", 1), {.epochs = 1, .learning_rate = 2e-3, .batch_size = 8});
  return model.evaluate(stories(200, "x..", 2)).accuracy;
}

inline double accuracy_on_best_device() {
#ifdef LEGERE_WITH_CUDA
  const std::optional<std::string> problem = gpu::survey().problem(Bf16);
  if (!problem) return accuracy_on<Cuda<>>();
  std::cerr << *problem << ".\n";
#else
  std::cerr << "This build has no CUDA backend.\n";
#endif
  return accuracy_on<Cpu<>>();
}

}  // namespace lesson

int main() {
  const double accuracy = lesson::accuracy_on_best_device();
  std::cout << lesson::decimals(accuracy, 1) << " % right\n";
  lesson::conclude(accuracy > 95, "the same pipeline learns the stories on the device at hand.");
}
