// Runs that are killed, run out of disk, or are spread over ranks.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <map>
#include <ranges>

#include "legere/checkpoint/weights.hpp"
#include "legere/core/random.hpp"
#include "shell.hpp"

namespace legere::test {
namespace {

/// Folds, a warm-up, O2U's three stages, RecAdam's anchor, dropout and a best model, saved after every step.
const std::string long_job =
    "train --model models/bert --data models/cloze.jsonl --dev models/cloze.jsonl --warm-up-data "
    "models/cloze.jsonl "
    "--recipe disc-denoise-recadam --folds 2 --max-length 40 --batch-size 4 --learning-rate 3e-4 --threads 1 "
    "--dev-every 2 --save-every 1 --out ";

void check_same_files(const std::filesystem::path& one, const std::filesystem::path& other) {
  const auto files = [](const std::filesystem::path& folder) {
    std::map<std::string, std::string> contents;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      const bool has_times = entry.path().filename() == "log.jsonl" || entry.path().filename() == "run.json";
      contents[entry.path().lexically_relative(folder).string()] =
          entry.is_directory() || has_times ? "" : read_file(entry.path());
    }
    return contents;
  };
  std::vector<std::pair<std::string, std::string>> differing;
  std::ranges::set_symmetric_difference(files(one), files(other), std::back_inserter(differing));
  const auto names = differing | std::views::keys | std::ranges::to<std::vector>();
  CAPTURE(names);
  CHECK(names.empty());
}

bool is_finished(const std::filesystem::path& run) {
  return std::filesystem::exists(run / "legere-run/run.json") &&
         read_json(run / "legere-run/run.json")["finished"] == true;
}

double seconds_for(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

TEST_CASE("fifty kills at random moments lose nothing") {
  const Shell legere;
  // The times only spread the kills over a run on this machine.
  const double start = seconds_for([&] { legere("--version"); });
  const double whole = seconds_for([&] { REQUIRE(legere(long_job + "whole").code == 0); });
  int kills = 0;
  for (std::uint64_t attempt = 0; kills < 50 || std::filesystem::exists(legere / "broken"); ++attempt) {
    const double delay = start + RandomKey{attempt}[0].uniform() * whole / 4;
    // Without --foreground it kills itself too, and returns while the program may still hold its lock.
    const std::string killer = concat("timeout --foreground --preserve-status --signal KILL ", delay);
    const Outcome outcome = legere(long_job + "broken", kills < 50 ? killer : "");
    CAPTURE(outcome.error);
    REQUIRE((outcome.code == 0 || outcome.code == 137));
    kills += outcome.code == 137 ? 1 : 0;
    if (!is_finished(legere / "broken")) continue;
    check_same_files(legere / "broken", legere / "whole");
    std::filesystem::remove_all(legere / "broken");
  }
}

TEST_CASE("SIGTERM and Ctrl-C save and exit, and a save that cannot be written loses nothing") {
  const Shell legere;
  const std::string train =
      "train --model models/bert --data models/span.jsonl --epochs 400 --threads 1 --out ";
  REQUIRE(legere(train + "whole").code == 0);
  // The signal goes to the shell's own process, which has become the program, once the log has grown.
  const auto signalled = [&](const std::string& signal) {
    return legere(
        train + "broken",
        concat(
            R"sh(sh -c 'size() { cat broken/legere-run/log.jsonl 2>/dev/null | wc -c; }; before=$(size);)sh",
            R"sh( (while kill -0 $$ && [ $(size) -le $before ]; do :; done; kill -)sh", signal,
            R"sh( $$) & exec "$0" "$@"')sh"));
  };
  for (const char* signal : {"TERM", "INT"}) {
    const Outcome outcome = signalled(signal);
    CHECK(outcome.code == 1);
    CHECK_THAT(outcome.error, ContainsSubstring("interrupted, and saved after step"));
  }
  const std::string saved = read_file(legere / "broken/legere-run/run.json");
  const Outcome full = legere(train + "broken --save-every 1", "ulimit -f 120 &&");  // Less than the tensors.
  CHECK(full.code == 1);
  CHECK_THAT(full.error, ContainsSubstring(".safetensors: cannot write"));
  CHECK(read_file(legere / "broken/legere-run/run.json") == saved);
  CHECK_THAT(legere(train + "broken").error, ContainsSubstring("resuming after"));
  check_same_files(legere / "broken", legere / "whole");
}

#ifdef LEGERE_MPIRUN
namespace {

#ifdef __SANITIZE_ADDRESS__
// Open MPI never frees some of its memory, and patches functions that the sanitizer has replaced.
const std::string for_sanitizer = "LSAN_OPTIONS=detect_leaks=0 OMPI_MCA_memory=^patcher ";
#else
const std::string for_sanitizer;
#endif

/// Open MPI's settings: CI may be root, and may have fewer cores than ranks.
std::string on_ranks(int count) {
  return concat(for_sanitizer,
                "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 timeout 120 '" LEGERE_MPIRUN
                "' --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 -n ",
                count);
}

/// Adam scales a gradient that is 0 but for rounding up to a whole step. Clipped to the size of its epsilon,
/// it does not, and so every weight can be compared.
const std::string steady = " --clip-norm 1e-7";

/// Before clipping, which would hide a wrong scale.
double first_gradient_norm(const std::filesystem::path& run) {
  const std::string log = read_file(run / "legere-run/log.jsonl");
  return Json::parse(log.substr(0, log.find('\n'))).at("gradient_norm");
}

double largest_gap(const std::filesystem::path& one, const std::filesystem::path& other) {
  const Weights a = Weights::open(one);
  const Weights b = Weights::open(other);
  double largest = 0;
  for (const std::string& name : a.names()) {
    std::vector<float> x(a.find(name)->size());
    std::vector<float> y(x.size());
    a.find(name)->read(0, x);
    b.find(name)->read(0, y);
    for (std::size_t i = 0; i < x.size(); ++i) largest = std::max<double>(largest, std::abs(x[i] - y[i]));
  }
  return largest;
}

}  // namespace

TEST_CASE("one rank and two give the same updates and the same predictions") {
  const Shell legere;
  for (const std::string task : {"cloze", "span"}) {
    const std::string data = " --precision fp32 --threads 1 --data models/" + task + ".jsonl";
    // The last batch of an epoch is short, and leaves a rank without a sample.
    const std::string train =
        "train --model models/bert --batch-size 5 --learning-rate 1e-2 --overwrite --dev models/" + task +
        ".jsonl --keep least-loss" + data + steady;
    const Outcome alone = legere(train + " --out m");
    std::filesystem::rename(legere / "m", legere / task);
    const Outcome together = legere(train + " --out m", on_ranks(2));
    CAPTURE(task, together.error);
    CHECK(together.out == alone.out);
    CHECK(largest_gap(legere / "m", legere / task) < 2e-6);
    CHECK_THAT(first_gradient_norm(legere / "m"), WithinAbs(first_gradient_norm(legere / task), 1e-5));
    std::filesystem::remove_all(legere / "m");

    const std::vector<Json> one = legere("predict --model models/bert" + data).lines();
    const std::vector<Json> three = legere("predict --model models/bert" + data, on_ranks(3)).lines();
    REQUIRE(three.size() == one.size());
    for (std::size_t i = 0; i < one.size(); ++i) {
      const auto number = [&](const Json& line) {
        return (task == "span" ? line["score"] : line["logits"][0]).get<double>();
      };
      CHECK(three[i]["id"] == one[i]["id"]);
      CHECK_THAT(number(three[i]), WithinAbs(number(one[i]), 1e-5));
    }
  }
}

TEST_CASE("a lost rank ends the job with its last save intact, and one rank can finish it") {
  const Shell legere;
  const std::string train =
      "train --model models/bert --data models/cloze.jsonl --epochs 300 --learning-rate 1e-4 --precision "
      "fp32 --threads 1 --save-every 5" +
      steady + " --out ";
  REQUIRE(legere(train + "whole").code == 0);
  write_file(legere / "lose", R"sh(
    [ "$OMPI_COMM_WORLD_RANK" = 1 ] && (until grep -qs state- broken/legere-run/run.json; do kill -0 $$ || exit; done; kill -KILL $$) &
    exec "$@")sh");
  const Outcome lost = legere(train + "broken", on_ranks(2) + " sh lose");
  CHECK((lost.code != 0 && lost.code != 124));
  CHECK_THAT(legere(train + "broken").error, ContainsSubstring("resuming after"));
  CHECK(largest_gap(legere / "broken", legere / "whole") < 2e-5);
}
#endif

TEST_CASE("a build without MPI works alone, and refuses to run as several ranks") {
  const Shell legere;
  std::filesystem::copy(LEGERE_PROGRAM, legere / "bare");  // Without its plugin.
  const std::string bare = R"sh(sh -c 'exec ./bare "$@"')sh";
  CHECK(legere("info", bare).code == 0);
  check_refusal(legere("info", "OMPI_COMM_WORLD_SIZE=2 " + bare), 1, "this build has no MPI");
}

}  // namespace legere::test
