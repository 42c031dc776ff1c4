#include "legere/augment/news.hpp"

#include <zlib.h>

#include <filesystem>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

TEST_CASE("a folder is read in order, and all that is left out is counted") {
  const TemporaryFolder folder;
  std::filesystem::create_directories(folder / "sport");
  std::filesystem::create_directories(folder / ".git");
  write_file(folder / "sport/2.TXT", "\xEF\xBB\xBF\r\nTeam  wins \r\n\r\nOne.\r\nTwo.\r\n");
  write_file(folder / "sport/3.txt", "Team wins\nOne.\nTwo.");
  write_file(folder / "a", "Bank falls\nThree.");
  write_file(folder / "latin.txt",
             "Fee\nIt cost \xA3"
             "5.");
  write_file(folder / "title.txt", "Only a title\n");
  write_file(folder / "picture.png", "Not\nnews");
  write_file(folder / ".git/config", "Not\nnews");
  const News news = read_news({folder.path()});
  CHECK(news.articles ==
        std::vector<Article>{{"a", "Bank falls", "Three."}, {"sport/2.TXT", "Team wins", "One.\nTwo."}});
  CHECK(news.duplicates == 1);
  CHECK(news.incomplete == 1);
  CHECK(news.other_files == 2);
  REQUIRE(news.unreadable.size() == 1);
  CHECK_THAT(news.unreadable[0], ContainsSubstring("latin.txt:2: the text is not UTF-8"));
  CHECK_THROWS_WITH(read_news({folder / "latin.txt"}), news.unreadable[0]);
}

TEST_CASE("tables and JSON give the same articles, gzipped or not") {
  const std::string text = GENERATE(
      as<std::string>(),
      "\xEF\xBB\xBF"
      "Headline,Body\r\nBank falls,\"One.\r\nTwo.\"\r\n,Lost\r\n",
      "article\thighlights\n\"One.\nTwo.\"\t\"Bank falls\nShares too\"\nLost\t\n",
      R"({"title": "Bank falls", "text": "One.\nTwo."})"
      "\n"
      R"({"text": "Lost"})",
      R"([{"title": null, "summary": "Bank falls", "content": ["One.", "Two."]}, {"title": "Lost", "text": null}])");
  CAPTURE(text);
  const TemporaryFolder folder;
  write_file(folder / "news", text);
  gzFile zipped = gzopen((folder / "news.gz").c_str(), "wb");
  gzputs(zipped, text.c_str());
  gzclose(zipped);
  const News news = read_news({folder / GENERATE("news", "news.gz")});
  CHECK(news.articles == std::vector<Article>{{"0", "Bank falls", "One.\nTwo."}});
  CHECK(news.incomplete == 1);
}

TEST_CASE("fields can be named, and ids stay apart across sources") {
  const TemporaryFolder folder;
  write_file(folder / "a.csv", "id,Titel,text\n7,Eins,Zwei\n");
  write_file(folder / "b.csv", "id,Titel,text\n7,Drei,Vier\n8,Eins,Zwei\n");
  CHECK_THROWS_WITH(
      read_news({folder / "a.csv"}),
      ContainsSubstring("a.csv: no field or column for the title") && ContainsSubstring("Titel"));
  const News news = read_news({folder / "a.csv", folder / "b.csv"}, {.title = "titel"});
  CHECK(news.articles == std::vector<Article>{{"7", "Eins", "Zwei"}, {"7#2", "Drei", "Vier"}});
  CHECK(news.duplicates == 1);
}

TEST_CASE("a source without news is refused by name and cause") {
  const TemporaryFolder folder;
  CHECK_THROWS_WITH(read_news({folder.path()}), ContainsSubstring("holds no article"));
  CHECK_THROWS_WITH(read_news({folder / "absent.csv"}), ContainsSubstring("absent.csv: cannot open"));
  write_file(folder / "news.tar.gz", "");
  CHECK_THROWS_WITH(read_news({folder / "news.tar.gz"}), ContainsSubstring("unpack it"));
  write_file(folder / "news.jsonl", "// News\n{\"title\": \"A\", \"text\": \"B\"}\n");
  CHECK_THROWS_WITH(read_news({folder / "news.jsonl"}), ContainsSubstring("news.jsonl:1: not JSON"));
}

}  // namespace
}  // namespace legere::test
