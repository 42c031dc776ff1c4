#include "legere/augment/augment.hpp"

#include <array>
#include <set>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

const std::string& answer_of(const ClozeExample& example) {
  return example.options.at(example.label.value());
}

std::string filled_in(ClozeExample example) {
  return example.question.replace(example.question.find(placeholder), placeholder.size(), answer_of(example));
}

TEST_CASE("the answer is the title's content word with the highest TF-IDF") {
  // In the first article: bank 4 ln(3/3) = 0, river 3 ln(3/2) = 1.22, flood 2 ln(3/1) = 2.20, of 5 ln(3/1).
  // In the second, storm would win with 3 ln(3/1), but stands twice in the title.
  const std::vector<Article> articles{
      {"a", "bank of river flood", "bank bank bank river river flood of of of of"},
      {"b", "storm after storm at river", "the bank in a storm"},
      {"c", "the bank", "some money"}};
  const Augmented made = augment(articles, {}, {.options = 2});
  REQUIRE(made.examples.size() == 3);
  CHECK(made.examples[0].question == "bank of river @placeholder");
  CHECK(made.examples[1].question == "storm after storm at @placeholder");
  for (std::size_t i = 0; i < articles.size(); ++i) {
    CHECK(filled_in(made.examples[i]) == articles[i].title);
    CHECK(made.examples[i].context == articles[i].text.view());
    CHECK(made.examples[i].id == articles[i].id);
  }
}

TEST_CASE("distractors match the answer in part of speech and capitals, and labels are uniform") {
  // Each title has one content word: a noun, an adverb, a noun that opens it, a noun in capitals, or a name.
  const std::array<std::string, 5> endings{"ness", "ly", "ness", "NESS", "ton"};
  std::vector<Article> articles;
  for (std::size_t i = 0; i < 500; ++i) {
    const std::string stem{'z', static_cast<char>('a' + i / 26), static_cast<char>('a' + i % 26)};
    const std::size_t kind = i % 5;
    const std::string word = augmenting::with_capitals(stem + endings[kind], std::array{0, 0, 1, 9, 1}[kind]);
    articles.push_back(
        {concat(i), word + " is on", "of " + (kind == 4 ? word : augmenting::lower_case(word))});
  }
  const Augmented made = augment(articles);
  REQUIRE(made.examples.size() == articles.size());
  std::array<int, 5> labels{};
  for (std::size_t i = 0; i < articles.size(); ++i) {
    const ClozeExample& example = made.examples[i];
    CAPTURE(example.options);
    REQUIRE(filled_in(example) == articles[i].title);
    REQUIRE(std::set(example.options.begin(), example.options.end()).size() == 5);
    for (const std::string& option : example.options) {
      REQUIRE(option.ends_with(endings[i % 5]));
      REQUIRE(option.front() == answer_of(example).front());
    }
    ++labels.at(*example.label);
  }
  for (const int count : labels) CHECK_THAT(count, WithinAbs(100, 36));  // Four standard deviations.

  CHECK(augment(articles).examples == made.examples);
  CHECK(augment(articles, {}, {.seed = 1}).examples != made.examples);
}

TEST_CASE("a small collection draws on the other articles' texts, and never on an article's own") {
  const std::vector<Article> articles{{"a", "the flood", "a river, a bank, a boat, a dam"},
                                      {"b", "the storm", "a cloud, a wind, a flood"}};
  const Augmented made = augment(articles, {}, {.options = 4});
  const auto options = [&](std::size_t i) {
    return std::set(made.examples.at(i).options.begin(), made.examples.at(i).options.end());
  };
  CHECK(options(0) == std::set<std::string>{"flood", "storm", "cloud", "wind"});
  CHECK(!options(1).contains("cloud"));
  CHECK(augment(articles).without_distractors == 1);
}

TEST_CASE("articles that give no question are counted") {
  const std::vector<Article> articles{{"a", "It is on", "text"},
                                      {"b", "the @placeholder storm", "text"},
                                      {"c", "storm", "text"},
                                      {"d", "the flood", "text"}};
  const Augmented made = augment(articles);
  CHECK(made.examples.empty());
  CHECK(made.without_answer == 3);
  CHECK(made.without_distractors == 1);
  CHECK(augment({}).examples.empty());
  CHECK_THROWS_WITH(augment(articles, {}, {.options = 1}), ContainsSubstring("at least 2 options"));
  CHECK_THROWS_WITH(augment(std::vector<Article>{{"e", "a fee", "\xA3"}}),
                    ContainsSubstring("article e: the text is not UTF-8"));
}

TEST_CASE("nearly every CNN/DailyMail article gives a question", "[data]") {
  if (public_data().empty()) SKIP("LEGERE_DATA is not set");
  const News news = read_news({public_data() / "news/cnn_dailymail.csv.gz"});
  CHECK(news.articles.size() == 1000);
  const Augmented made = augment(news.articles);
  CHECK(made.examples.size() >= 990);
  CHECK(made.examples.size() + made.without_answer + made.without_distractors == 1000);
  CHECK(filled_in(made.examples.at(0)) == news.articles.at(0).title);
}

}  // namespace
}  // namespace legere::test
