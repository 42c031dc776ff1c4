// Answering in ten lines (Bachina et al. 2021, section 5). It downloads 260 MB once.
//
//     answer = the span from s to e with the highest  start_s + end_e
#include <iostream>
#include <legere.hpp>

int main() {
  using namespace legere;
  const auto reader = Pipeline<DistilBert<>, Span>::load("distilbert/distilbert-base-cased-distilled-squad");
  const char* lease = "The tenant replaces broken bulbs, while the landlord pays for repairs to the roof.";
  for (const char* question : {"Who pays if the roof leaks?", "What must the tenant replace?"}) {
    const Answer answer = reader.predict({.question = question, .context = lease});
    std::cout << question << "  " << answer.text << " (characters " << answer.start << " to " << answer.end
              << ")\n";
  }
}
