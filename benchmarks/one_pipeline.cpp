// A program with one pipeline, for building.py to compile and to time. Arguments: a checkpoint and span data.
#include <iostream>
#include <legere.hpp>

int main(int /*count*/, char** arguments) {
  using namespace legere;
  const auto reader = Pipeline<DistilBert<>, Span>::load(arguments[1]);
  for (const Answer& answer : reader.predict(read_span(arguments[2]))) std::cout << answer.score << '\n';
}
