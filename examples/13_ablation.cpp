// The ablation table as a list of types (Wang et al. 2021, section 5, Table 1: equations 2 to 5 in turn).
//
// Each row is the baseline with some policies replaced, and a row that makes no sense does not compile. The
// stories are two windows long, so the rows that truncate miss half of the evidence.
#include "lesson.hpp"

namespace lesson {

using Disc = Pipeline<Electra<>, Discriminator, Truncate, Exact>;

template <class Row, class... Settings>
double table_row(const char* name, const ToyCheckpoint& pretrained, const Settings&... settings) {
  auto model = Row::load(pretrained, exact, settings...);
  model.fit(stories(160, "x...", 3), {.epochs = 2, .learning_rate = 1e-3, .batch_size = 16});
  const ClozeMetrics metrics = model.evaluate(stories(200, "x...", 2));
  std::cout << std::left << std::setw(26) << name << decimals(metrics.accuracy, 1) << "  ("
            << decimals(metrics.accuracy_interval.low, 1) << " to "
            << decimals(metrics.accuracy_interval.high, 1) << ")\n";
  return metrics.accuracy;
}

}  // namespace lesson

int main() {
  using namespace lesson;
  const ToyCheckpoint toy;  // Pretrained here as a discriminator, as ELECTRA is.
  auto pretrained = Disc::load(toy, exact, Truncate{.max_length = 15});
  pretrained.fit(stories(2000, "x.", 1), {.epochs = 1, .learning_rate = 2e-3});
  pretrained.save(toy, {.overwrite = true});

  const RecAdam pull{.gamma = 50};
  const AutoDenoise denoise{.o2u = {.max_rate = 1e-3, .cycle_epochs = 2, .drop = 0.5}};
  const double truncating = std::max(
      {table_row<Disc::with<MaskedLm>>("PET", toy), table_row<Disc::with<Ranker>>("Rank", toy),
       table_row<Disc>("Discriminator", toy), table_row<Disc::with<RecAdam>>("+RecAdam", toy, pull)});
  const double whole = std::min(
      {table_row<Disc::with<UpperAttention>>("+Upper", toy),
       table_row<Disc::with<UpperAttention, RecAdam>>("+Upper+RecAdam", toy, pull),
       table_row<Disc::with<AutoDenoise, BiTempered, RecAdam>>("+AutoDenoise+RecAdam", toy, denoise, pull)});
  conclude(whole > truncating,
           "on these stories, every row that reads the whole passage beats every row that does not.");
}
