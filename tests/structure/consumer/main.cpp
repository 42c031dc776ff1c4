// The main job, as another project would write it: load, fine-tune, save, load again and answer.
// Arguments: a checkpoint, span data, and a folder to save to.
#ifdef IN_PARTS
#include <legere/legere.hpp>
#else
#include <legere.hpp>
#endif

#include <iostream>

int main(int /*count*/, char** arguments) {
  using Reader = legere::Pipeline<legere::Bert<>, legere::Span>;
  const auto examples = legere::read_span(arguments[2]);
  auto model = Reader::load(arguments[1]);
  model.fit(examples, {.epochs = 40, .learning_rate = 5e-3, .dropout = 0});
  model.save(arguments[3]);
  std::cout << Reader::load(arguments[3]).predict(examples.front()).text << '\n';
#ifdef __OPTIMIZE__
  std::cout << "optimised\n";
#endif
}
