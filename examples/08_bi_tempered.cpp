// The bi-tempered loss under label noise (Wang et al. 2021, section 3.2, after Amid et al. 2019), in place of
// equation 3.
//
//     L = -y ln σ(x) - (1 - y) ln(1 - σ(x)),   with ln tempered by t1 and exp by t2
//
// Cross-entropy pulls hardest on the samples that it finds most wrong, and those are often mislabelled. The
// tempered loss lets go of them. Here each loss places a threshold on a line, where the truth is 0.
#include "lesson.hpp"

namespace lesson {

/// The loss of the logit x, and its slope. A binary decision comes to a loss as the logits (0, x).
template <Loss L>
std::pair<double, double> judged(const L& loss, double x, bool label) {
  std::array<double, 2> gradient{};
  const double value = loss.evaluate(std::array{0.0, x}, label ? 1 : 0, gradient);
  return {value, gradient[1]};
}

/// Gradient descent on b in  logit = 3 (x - b),  for x from -4 to 4. All labels beyond 3 are wrong.
template <Loss L>
double fitted_threshold(const L& loss, Chart& chart) {
  double threshold = 0;
  for (int step = 0; step < 200; ++step) {
    for (int tenths = -40; tenths <= 40; ++tenths)
      threshold += 0.003 * judged(loss, 3 * (tenths / 10.0 - threshold), tenths > 0 && tenths <= 30).second;
  }
  Chart::Line& line = chart.lines.emplace_back(Chart::Line{std::string(L::name)});
  for (int x = -20; x <= 10; ++x) line.points.push_back({1.0 * x, -judged(loss, x, true).second});
  std::cout << L::name << " puts the threshold at " << decimals(threshold, 2) << '\n';
  return threshold;
}

}  // namespace lesson

int main() {
  using namespace lesson;
  Chart chart{"How hard a sample with the label 1 pulls", "its logit", "-dL/dx"};
  const double plain = fitted_threshold(Bce{}, chart);
  const double tempered = fitted_threshold(BiTempered{.t1 = 0.9, .t2 = 1.5}, chart);
  draw("bi-tempered.svg", chart);
  conclude(std::abs(tempered) < plain / 2,
           "wrong labels far from the threshold drag cross-entropy's much further.");
}
