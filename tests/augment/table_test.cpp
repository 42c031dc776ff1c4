#include "legere/data/table.hpp"

#include <string>
#include <vector>

#include "legere/core/random.hpp"
#include "support/catch.hpp"

namespace legere::test {
namespace {

Json table_records(const std::string& text) {
  Json records = Json::array();
  detail::each_table_record("t.csv", text,
                            [&](const std::string&, const Json& record) { records.push_back(record); });
  return records;
}

TEST_CASE("a table gives the same records however it was saved") {
  const std::string text =
      GENERATE(as<std::string>(), "a,b\n1,\"x,\"\"y\"\"\nz\"\n2,\n", "a,b\r\n1,\"x,\"\"y\"\"\nz\"\r\n2,",
               "a,b\r1,\"x,\"\"y\"\"\nz\"\r2,\r", "\"a\";\"b\"\n1;\"x,\"\"y\"\"\nz\"\n2;\"\"\n",
               "sep=|\r\na|b\n1|\"x,\"\"y\"\"\nz\"\n2|\n",
               "\n,a, b\n0,1, \"x,\"\"y\"\"\nz\" ,,\n,,\n\n1,2,\n", "a\tb\n1\t\"x,\"\"y\"\"\nz\"\n2\t\n");
  CAPTURE(text);
  CHECK(table_records(text) == Json::parse(R"([{"a": "1", "b": "x,\"y\"\nz"}, {"a": "2", "b": ""}])"));
}

TEST_CASE("a cell of plain TSV may open with a quotation") {
  CHECK(table_records("a\tb\n\"No\", he said\t\"Why; so\n") ==
        Json::parse(R"([{"a": "\"No\", he said", "b": "\"Why; so"}])"));
}

TEST_CASE("any quoted cells are read back") {
  const std::string alphabet = "a,;\t\"\n\r ";
  std::string text = "id,a,b\n";
  Json expected = Json::array();
  for (std::size_t row = 0; row < 300; ++row) {
    Json record{{"id", "x"}};
    text += 'x';
    for (const char* name : {"a", "b"}) {
      const RandomKey key = RandomKey{row}[static_cast<unsigned char>(name[0])];
      std::string cell;
      text += ",\"";
      for (std::size_t i = 0; i < key.bits % 7; ++i) {
        cell += alphabet[key[i].bits % alphabet.size()];
        text.append(cell.back() == '"' ? 2 : 1, cell.back());
      }
      text += '"';
      record[name] = cell;
    }
    text += "\r\n";
    expected.push_back(record);
  }
  CHECK(table_records(text) == expected);
}

TEST_CASE("a broken table is refused by line and cause") {
  CHECK_THROWS_WITH(table_records("a,b\r\n\"1\r\n\",2\r\n3,4,5\r\n"), ContainsSubstring("t.csv:4: 3 cells"));
  CHECK_THROWS_WITH(table_records("a,b\n1\n"), ContainsSubstring("t.csv:2: 1 cells"));
  CHECK_THROWS_WITH(table_records("a,b\n1,\"2\n3,4\n"),
                    ContainsSubstring("t.csv:2:") && ContainsSubstring("never closed"));
  CHECK_THROWS_WITH(table_records("a,b\n1,\"say \"no\" now\"\n"), ContainsSubstring("not doubled"));
  CHECK_THROWS_WITH(table_records("a,a\n1,2\n"), ContainsSubstring("two columns are named \"a\""));
}

}  // namespace
}  // namespace legere::test
