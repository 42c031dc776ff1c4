// A libFuzzer target for data sets, Doc2Dial's documents, predictions and treebanks. Each reader returns or
// throws Error. Its seeds are in fixtures/data.
#include <fstream>
#include <functional>

#include "legere/augment/conllu.hpp"
#include "legere/data/audit.hpp"
#include "legere/data/predictions.hpp"
#include "legere/data/read.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

void attempt(const std::function<void()>& read) {
  try {
    read();
  } catch (const Error&) {
    return;
  }
}

void read_in_every_role(const std::filesystem::path& file) {
  static const auto documents = fixture("data/doc2dial_documents.json");
  static const auto cloze = read_cloze(fixture("data/cloze.jsonl"));
  static const auto span = read_span(fixture("data/span.jsonl"));
  attempt([&] {
    ExampleReader reader(file, documents, [](const std::string&) {});
    while (std::optional<Examples> examples = reader.next(1)) {
      std::visit([](const auto& each) { audit(each); }, *examples);
      if (auto* spans = std::get_if<std::vector<SpanExample>>(&*examples)) repair_offsets(*spans);
    }
  });
  attempt([&] { read_examples(fixture("data/doc2dial_dialogues.json"), file); });
  attempt([&] { score_file(cloze, file); });
  attempt([&] { score_file(span, file); });
  attempt([&] { read_conllu(file); });
}

}  // namespace
}  // namespace legere::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const legere::test::TemporaryFolder folder;
  std::ofstream(folder / "input")
      .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  legere::test::read_in_every_role(folder / "input");
  return 0;
}
