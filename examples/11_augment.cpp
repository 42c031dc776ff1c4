// Questions from news (Wang et al. 2021, section 3.4).
//
//     answer = the title's word with the highest  tf · idf
//
// The title becomes the question, and words of the same part of speech from other articles the distractors.
#include "lesson.hpp"

int main() {
  using namespace lesson;
  const std::vector<Article> news{
      {"a", "The storm closes the harbour",
       "A storm came at night. The storm tore nets, and the town shut its harbour."},
      {"b", "The town opens a library",
       "The library has a garden. The town hopes that the library stays full."},
      {"c", "A strike halts the ferry",
       "The strike began at the harbour. No ferry sails while the strike lasts."},
      {"d", "The town wins a prize",
       "The prize is for the harbour. The town will spend the prize on a ferry."}};
  const std::vector<ClozeExample> questions = augment(news, Tagger(), {.options = 3}).examples;
  for (const ClozeExample& question : questions) {
    std::cout << question.question << "\n ";
    for (std::size_t i = 0; i < question.options.size(); ++i)
      std::cout << " " << question.options[i] << (i == question.label ? " (right)" : "");
    std::cout << '\n';
  }
  conclude(questions.size() == 4 && questions[1].options[*questions[1].label] == "library",
           "the blank falls on the word that sets an article apart, not on \"town\", which most have.");
}
