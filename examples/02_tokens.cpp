// Tokens and offsets (Wang et al. 2021, section 3.1, equation 1: what F is given).
//
//     H = F([CLS] question [SEP] passage [SEP])
//
// The encoder sees pieces of words, in small letters and without accents. Each piece remembers where it stood
// in the untouched text, which is how an answer comes back as the user wrote it.
#include <iomanip>

#include "lesson.hpp"

int main() {
  using namespace lesson;
  const Tokenizer tokenizer = Tokenizer::load(ToyCheckpoint());
  const std::string text = "The CAFÉS  laughed, joyful.";
  const Encoding encoding = tokenizer.encode(text);
  const std::vector<TextRange> characters = to_code_points(text, encoding.offsets);

  std::cout << text << "\n\n  id  bytes   characters  text\n";
  for (std::size_t i = 0; i < encoding.ids.size(); ++i) {
    const TextRange bytes = encoding.offsets[i];
    std::cout << std::left << "  " << std::setw(4) << encoding.ids[i] << std::setw(8)
              << concat(bytes.begin, "-", bytes.end) << std::setw(12)
              << concat(characters[i].begin, "-", characters[i].end) << text.substr(bytes.begin, bytes.size())
              << '\n';
  }
  conclude(encoding.ids[1] == tokenizer.encode("cafe").ids[0] &&
               encoding.offsets[1].size() == characters[1].size() + 1,
           "CAFÉ is the token of \"cafe\", and its É is one character in two bytes.");
}
