// The folder of a training run. All that is not the finished model lies in one folder within it:
//
//     legere-run/run.json        what the run is, and its last whole save
//     legere-run/*.safetensors   the tensors of that save
//     legere-run/log.jsonl       a line for each step and dev score; also the lock
//
// A save writes its tensors under new names, and then replaces run.json. That rename is the moment at which
// it counts, so a kill or a full disk at any point leaves the save before it whole. Among several ranks the
// first does all the writing. Each must construct the folder and call `commit`.
#pragma once

#include <sys/file.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "legere/checkpoint/config.hpp"
#include "legere/train/options.hpp"

namespace legere {

class RunFolder {
 public:
  static constexpr int format = 1;

  static std::filesystem::path own_part(const std::filesystem::path& folder) { return folder / "legere-run"; }
  static std::filesystem::path log_of(const std::filesystem::path& folder) {
    return own_part(folder) / log_name;
  }

  /// Refuses, without writing, a folder that no run could have with these options.
  static void require_usable(const RunFolderOptions& options) {
    namespace fs = std::filesystem;
    fs::path existing = fs::absolute(options.path);
    while (!fs::exists(existing)) existing = existing.parent_path();
    require(fs::is_directory(existing), existing.string(), ": is not a folder");
    if (access(existing.c_str(), W_OK | X_OK) != 0) fail_with_errno(existing, "cannot write");
    const Config found = read(options.path);
    if (found.values().empty() || (found.get("finished", false) && !options.reuse)) require_vacant(options);
  }

  /// The identity of the run that these options would go on with; empty if there is none.
  static Json begun(const RunFolderOptions& options) {
    const Config found = options.path.empty() ? Config() : read(options.path);
    const bool goes_on = found.find<Json>("state") && (options.reuse || !found.get("finished", false));
    return goes_on ? found.get("identity", Json::object()) : Json::object();
  }

  /// `identity` holds, by name, all that decides the result, and under "job" what kind of run this is. A text
  /// that starts with # is a fingerprint.
  RunFolder(RunFolderOptions options, Json identity, Ranks ranks)
      : options_(std::move(options)), identity_(std::move(identity)), ranks_(std::move(ranks)) {
    record_ = ranks_.ask_first([&] { return guarded([&] { return claim(); }); });
  }

  const std::filesystem::path& path() const { return options_.path; }
  std::filesystem::path file(const std::string& name) const { return own_part(path()) / name; }
  bool finished() const { return record_.at("finished"); }
  /// What the last save was given; null if there has been none.
  const Json& saved() const { return record_.at("state"); }

  /// The tensor files that `state` needs are written already. All others are deleted.
  void commit(Json state, const std::vector<std::string>& files, bool finished = false) {
    record_.update({{"state", std::move(state)}, {"files", files}, {"finished", finished}});
    ranks_.on_first([&] {
      if (fsync(fileno(log_.get())) != 0) fail_with_errno(file(log_name), "cannot write");
      record_["log_bytes"] = std::filesystem::file_size(file(log_name));
      write_json(file(record_name), record_);
      prune();
    });
  }

  /// Deletes the tensor files that the last save does not need, but for `spared`. Only on the first rank.
  void prune(const std::string& spared = "") const {
    for (const std::filesystem::path& found : entries(own_part(path()))) {
      const std::string name = found.filename().string();
      if (found.extension() == ".safetensors" && name != spared &&
          !std::ranges::contains(record_.at("files"), Json(name)))
        std::filesystem::remove(found);
    }
  }

  /// Writes a file of the result. It is made in the run's own part, where the next start clears up after a
  /// kill. Only on the first rank.
  void publish(const std::string& name, std::string_view bytes) const {
    write_file(file(name), bytes);
    if (std::rename(file(name).c_str(), (path() / name).c_str()) != 0)
      fail_with_errno(path() / name, "cannot write");
    sync_folder(path());
  }

  void log(const Json& line) const {
    if (!log_) return;
    const std::string text = line.dump() + '\n';
    if (std::fputs(text.c_str(), log_.get()) < 0 || std::fflush(log_.get()) != 0)
      fail_with_errno(file(log_name), "cannot write");
  }

 private:
  static constexpr const char* record_name = "run.json";
  static constexpr const char* log_name = "log.jsonl";

  static std::vector<std::filesystem::path> entries(const std::filesystem::path& folder) {
    if (!std::filesystem::exists(folder)) return {};
    return {std::filesystem::directory_iterator(folder), {}};
  }

  static Config read(const std::filesystem::path& folder) {
    const std::filesystem::path file = own_part(folder) / record_name;
    const Config found = std::filesystem::exists(file) ? Config(file, 1 << 30) : Config();
    found.require_format(format);
    return found;
  }

  static void require_vacant(const RunFolderOptions& options) {
    const auto is_ours = [&](const std::filesystem::path& entry) { return entry == own_part(options.path); };
    require(options.overwrite || std::ranges::all_of(entries(options.path), is_ours), options.path.string(),
            ": is not empty; choose another folder, or allow overwriting (--overwrite)");
  }

  template <class Work>
  Json guarded(const Work& work) const {
    try {
      return reading_json(file(record_name).string(), work);
    } catch (const std::filesystem::filesystem_error& error) {
      fail(error.path1().string(), ": ", error.code().message());
    }
  }

  /// A later legere may know more settings than the one that saved the run, so only the shared names count.
  std::vector<std::string> changes_since(Json before) const {
    std::vector<std::string> changes;
    if (before.empty()) return changes;
    if (before.value("job", Json()) != identity_.at("job"))
      return {concat("it is that of ", before.value("job", "another job"))};
    before.emplace("boundaries", "none");  // A run that names none has none.
    for (const auto& [name, now] : identity_.items()) {
      if (!before.contains(name) || before[name] == now) continue;
      const auto spelled = [](const Json& value) { return value.is_null() ? "unset" : value.dump(); };
      changes.push_back(now.dump().starts_with("\"#")
                            ? name + " has changed"
                            : concat(name, " was ", spelled(before[name]), " and is now ", spelled(now)));
    }
    return changes;
  }

  /// The kernel releases the lock however the process ends.
  void lock() {
    std::filesystem::create_directories(own_part(path()));
    sync_folder(path());
    log_.reset(std::fopen(file(log_name).c_str(), "ae"));
    if (!log_) fail_with_errno(file(log_name), "cannot write");
    if (flock(fileno(log_.get()), LOCK_EX | LOCK_NB) == 0) return;
    require(errno != EWOULDBLOCK, path().string(), ": another run is using this folder");
    fail_with_errno(file(log_name), "cannot lock");
  }

  Json claim() {
    require_usable(options_);
    lock();
    record_ = read(path()).values();
    const std::vector<std::string> changes = changes_since(record_.value("identity", Json::object()));
    if (record_.empty() || !changes.empty() || (finished() && !options_.reuse)) {
      require(options_.overwrite || changes.empty() || saved().is_null(), path().string(),
              ": holds a run with other data or settings (", comma_separated(changes),
              "); give those again to go on, choose another folder, or allow overwriting (--overwrite)");
      remove_partial_files();
      require_vacant(options_);
      record_ = {{"format", format}, {"identity", identity_},  {"finished", false},
                 {"state", nullptr}, {"files", Json::array()}, {"log_bytes", 0}};
      write_json(file(record_name), record_);
    }
    remove_partial_files();
    prune();
    // The steps since the last save will be taken, and logged, again.
    std::filesystem::resize_file(file(log_name), std::min(record_.at("log_bytes").get<std::uintmax_t>(),
                                                          std::filesystem::file_size(file(log_name))));
    return record_;
  }

  /// What a kill left of a save, or of the model on its way into the folder.
  void remove_partial_files() const {
    for (const std::filesystem::path& found : entries(own_part(path()))) {
      if (found.extension() == ".partial") std::filesystem::remove(found);
    }
    for (const std::filesystem::path& found : entries(path())) {
      if (found.filename().string().starts_with(".model.") && found.extension() == ".partial")
        std::filesystem::remove_all(found);
    }
  }

  RunFolderOptions options_;
  Json identity_;
  Ranks ranks_;
  detail::FileHandle log_;
  Json record_;
};

}  // namespace legere
