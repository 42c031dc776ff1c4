// One repository's part of the hub cache, laid out as Python's huggingface_hub has it:
//
//   models--<owner>--<name>/refs/<revision>               the commit
//                           blobs/<etag>                  a file's content
//                           snapshots/<commit>/<file>     a relative link to the blob
//                           .no_exist/<commit>/<file>     the hub said that the commit has no such file
//                           .not_served/<commit>/<file>   ours alone: the endpoint that did not serve it
//   .locks/models--<owner>--<name>/<etag>.lock            held while the blob downloads
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "legere/checkpoint/hub_settings.hpp"
#include "legere/core/error.hpp"
#include "legere/core/file.hpp"

namespace legere::detail::hub {

inline bool is_hex(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

inline bool is_commit(std::string_view text) { return text.size() == 40 && is_hex(text); }

struct ModelId {
  std::string repository{};  ///< "name" or "owner/name".
  std::string revision{};

  /// Nothing unless `text` is "repository" or "repository@revision" by the hub's rules, which also keep both
  /// parts from leading out of the cache.
  static std::optional<ModelId> parse(const std::string& text) {
    const std::size_t at = text.find('@');
    const ModelId id{text.substr(0, at), at == std::string::npos ? "main" : text.substr(at + 1)};
    const bool valid = is_name(id.repository, "") && std::ranges::count(id.repository, '/') <= 1 &&
                       !id.repository.contains("--") && is_name(id.revision, "+=,");
    return valid ? std::optional(id) : std::nullopt;
  }

 private:
  static bool is_name(const std::string& name, const std::string& more_characters) {
    const std::string allowed =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./" + more_characters;
    const std::string framed = "/" + name + "/";
    return name.size() <= 200 && name.find_first_not_of(allowed) == std::string::npos &&
           std::ranges::none_of(std::initializer_list<const char*>{"//", "..", "/.", "./", "/-", "-/"},
                                [&](const char* part) { return framed.contains(part); });
  }
};

/// Returns `file`, for which there is now a folder.
inline std::filesystem::path with_folder(std::filesystem::path file) {
  std::error_code error;
  std::filesystem::create_directories(file.parent_path(), error);
  require(!error, file.parent_path().string(), ": cannot create the folder: ", error.message());
  return file;
}

/// Follows links, so a snapshot whose blob was deleted does not have the file.
inline bool is_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

class Cache {
 public:
  Cache(const std::filesystem::path& root, const ModelId& id) : revision_(id.revision) {
    std::string name = "models--" + id.repository;
    if (const std::size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
    folder_ = root / name;
    locks_ = root / ".locks" / name;
  }

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  std::filesystem::path lock(const std::string& etag) const { return locks_ / (etag + ".lock"); }

  /// The commit that the revision named when it was last looked up; empty if it never was.
  std::string known_commit() const {
    if (is_commit(revision_)) return revision_;
    const std::string commit = read_note(folder_ / "refs" / revision_);
    return is_commit(commit) ? commit : "";
  }

  void note_commit(const std::string& commit) const {
    if (known_commit() != commit) write_note(folder_ / "refs" / revision_, commit);
  }

  bool is_known_absent(const std::string& commit, const std::string& file,
                       const std::string& endpoint) const {
    return is_file(folder_ / ".no_exist" / commit / file) ||
           read_note(folder_ / ".not_served" / commit / file) == endpoint;
  }

  void note_absent(const std::string& commit, const std::string& file) const {
    write_note(folder_ / ".no_exist" / commit / file, "");
  }

  /// A mirror's bare 403 or 404 says nothing of the repository, so no other client or endpoint may rely on
  /// it.
  void note_not_served(const std::string& commit, const std::string& file,
                       const std::string& endpoint) const {
    write_note(folder_ / ".not_served" / commit / file, endpoint);
  }

  void link(const std::string& commit, const std::string& file, const std::string& etag) const {
    const std::filesystem::path target = with_folder(snapshot(commit) / file);
    const std::filesystem::path temporary = temporary_sibling(blob(etag));
    std::error_code error;
    std::filesystem::create_symlink("../../blobs/" + etag, temporary, error);
    if (error) std::filesystem::copy_file(blob(etag), temporary, error);  // Some file systems have no links.
    if (!error) std::filesystem::rename(temporary, target, error);
    require(!error, target.string(), ": cannot write: ", error.message());
  }

 private:
  static std::string read_note(const std::filesystem::path& file) {
    return is_file(file) ? without_blanks(read_file(file, std::size_t{1} << 20)) : "";
  }

  /// Notes only save requests, and a read-only cache must still serve, so failing to write one is no error.
  static bool write_note(const std::filesystem::path& file, std::string_view text) {
    try {
      write_file(with_folder(file), text);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  std::string revision_;
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

/// The hub could not be reached or would not answer, so the cache may stand in for it.
class Unavailable : public Error {
 public:
  using Error::Error;
};

}  // namespace legere::detail::hub
