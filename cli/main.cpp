// The legere program. Results go to standard output and all else to standard error.
// Exit codes: 0 done, 1 failed, 2 wrong usage.
#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>
#include <new>
#include <tuple>

#include "ablate.hpp"
#include "ask.hpp"
#include "augment.hpp"
#include "calibrate.hpp"
#include "check.hpp"
#include "choose.hpp"
#include "ensemble.hpp"
#include "eval.hpp"
#include "info.hpp"
#include "predict.hpp"
#include "report.hpp"
#include "tokenize.hpp"
#include "train.hpp"

namespace legere::cli {
namespace {

template <class Command>
void add_command(CLI::App& app, Command& command) {
  CLI::App* parser = app.add_subcommand(Command::name, Command::summary);
  command.add_to(*parser);
  parser->callback([&command] {
    ProgressBar bar;
    command.run(bar);
  });
}

int complain(int exit_code, const std::string& message) {
  const std::string rank = ranks.count() > 1 ? concat("rank ", ranks.index(), ": ") : "";
  std::cerr << concat("legere: ", rank, one_line(message), "\n");
  return exit_code;
}

int run(int argc, char** argv) {
  CLI::App app("Fine-tunes and runs ELECTRA, RoBERTa, ALBERT, BERT and DistilBERT for reading comprehension.",
               "legere");
  app.set_version_flag("--version", LEGERE_VERSION);
  app.require_subcommand(0, 1);
  std::tuple<Ask, Choose, Predict, Eval, Combine, Check, Train, Calibrate, Ablate, WriteReport, Augment,
             Tokenize, Info>
      commands;
  std::apply([&](auto&... command) { (add_command(app, command), ...); }, commands);
  try {
    join_cluster();
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      std::cerr << app.help();
      return 2;
    }
    return ranks.index() > 0 || std::cout.flush() ? 0 : complain(1, "cannot write to standard output");
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return complain(2, concat(error.what(), " (see --help)"));
  } catch (const UsageError& error) {
    return complain(2, error.what());
  } catch (const std::bad_alloc&) {
    return complain(1, "out of memory");
  } catch (const std::exception& error) {
    return complain(1, error.what());
  }
}

}  // namespace
}  // namespace legere::cli

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  std::signal(SIGXFSZ, SIG_IGN);  // A file that grows past its limit is then an error like a full disk.
  const int exit_code = legere::cli::run(argc, argv);
  if (exit_code == 0) legere::cli::leave_cluster();
  return exit_code;
}
