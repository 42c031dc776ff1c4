// Reading a tokenizer's folder. A key of tokenizer_config.json overrides tokenizer.json; an absent key
// leaves the file's value, or transformers' default where there is only a bare vocabulary.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"
#include "legere/core/json.hpp"
#include "legere/text/components.hpp"
#include "legere/text/spec.hpp"
#include "legere/text/vocabulary_files.hpp"

namespace legere::tokenizing {

/// The control tokens that transformers' class for each algorithm assumes.
inline std::map<std::string, std::string> default_roles(Algorithm algorithm) {
  if (algorithm == Algorithm::bpe) {
    return {{"bos_token", "<s>"},   {"eos_token", "</s>"},  {"cls_token", "<s>"},    {"sep_token", "</s>"},
            {"pad_token", "<pad>"}, {"unk_token", "<unk>"}, {"mask_token", "<mask>"}};
  }
  std::map<std::string, std::string> roles{
      {"cls_token", "[CLS]"}, {"sep_token", "[SEP]"}, {"mask_token", "[MASK]"}};
  if (algorithm == Algorithm::wordpiece) {
    roles.insert({{"pad_token", "[PAD]"}, {"unk_token", "[UNK]"}});
  } else {
    roles.insert(
        {{"pad_token", "<pad>"}, {"unk_token", "<unk>"}, {"bos_token", "[CLS]"}, {"eos_token", "[SEP]"}});
  }
  return roles;
}

class SpecReader {
 public:
  explicit SpecReader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  TokenizerSpec read() && {
    const Json config = read_settings("tokenizer_config.json");
    if (has("tokenizer.json")) {
      spec_.source = path("tokenizer.json");
      const Json file = read_vocabulary_json(spec_.source, spec_.vocabulary, /*bare=*/false);
      defaults_ = blaming(spec_.source, [&] { return read_components(file, spec_); });
    } else {
      read_bare_vocabulary(config);
    }
    role_names_ = default_roles(spec_.algorithm);
    if (defaults_.unknown_token) role_names_["unk_token"] = *defaults_.unknown_token;
    blaming(path("tokenizer_config.json"), [&] {
      read_options(config);
      read_control_names(config);
      read_added_tokens_decoder(config);
    });
    if (!config.contains("added_tokens_decoder")) read_older_files();
    blaming(spec_.source, [&] { resolve_control_tokens(); });
    return std::move(spec_);
  }

 private:
  std::string path(const char* name) const { return (folder_ / name).string(); }

  /// A broken link counts, so that reading it reports the cause.
  bool has(const char* name) const {
    std::error_code ignored;
    return std::filesystem::exists(std::filesystem::symlink_status(folder_ / name, ignored));
  }

  /// An optional file. The vocabulary's parser reads it for the sake of its limits on size and depth.
  Json read_settings(const char* name) const {
    Vocabulary unused;
    return has(name) ? read_vocabulary_json(folder_ / name, unused, /*bare=*/false) : Json::object();
  }

  void read_bare_vocabulary(const Json& config) {
    if (has("vocab.txt")) {
      require_class(config, {"Bert", "DistilBert", "Electra"});
      spec_.source = path("vocab.txt");
      spec_.vocabulary = read_wordpiece_files(folder_);
      spec_.normalizer = {.clean = true, .isolate_han = true, .lowercase = true};
    } else if (has("vocab.json")) {
      require_class(config, {"Roberta"});
      spec_.algorithm = Algorithm::bpe;
      spec_.source = path("vocab.json") + " with merges.txt";
      spec_.vocabulary = read_bpe_files(folder_);
      spec_.trim_offsets = true;
    } else {
      require(!has("spiece.model"), path("spiece.model"),
              ": SentencePiece's own format is not supported; add the model's tokenizer.json beside it");
      fail(folder_.string(),
           ": no tokenizer: expected tokenizer.json, vocab.txt, or vocab.json with merges.txt");
    }
  }

  /// Other classes keep their vocabularies under the same names but split text by rules of their own.
  void require_class(const Json& config, const std::set<std::string>& families) const {
    blaming(path("tokenizer_config.json"), [&] {
      const auto name = value_or<std::string>(config, "tokenizer_class", "");
      require(name.empty() || families.contains(name.substr(0, name.find("Tokenizer"))), name,
              " is not supported without a tokenizer.json");
    });
  }

  void read_options(const Json& config) {
    NormalizerSpec& normalizer = spec_.normalizer;
    if (spec_.algorithm != Algorithm::bpe) {
      normalizer.lowercase = value_or(config, "do_lower_case", normalizer.lowercase);
    }
    if (spec_.algorithm != Algorithm::wordpiece) {
      spec_.add_prefix_space = value_or(config, "add_prefix_space", spec_.add_prefix_space);
    }
    switch (spec_.algorithm) {
      case Algorithm::wordpiece:
        // Null is a value here: accents go if case does.
        normalizer.strip_accents = config.contains("strip_accents")
                                       ? value_or(config, "strip_accents", normalizer.lowercase)
                                       : defaults_.strip_accents.value_or(normalizer.lowercase);
        normalizer.isolate_han = value_or(config, "tokenize_chinese_chars", normalizer.isolate_han);
        break;
      case Algorithm::bpe:
        spec_.trim_offsets = value_or(config, "trim_offsets", spec_.trim_offsets);
        break;
      case Algorithm::unigram:
        normalizer.strip_accents = !value_or(config, "keep_accents", !normalizer.strip_accents);
        break;
    }
    const double length = value_or(config, "model_max_length", 0.0);  // About 1e30 when unset.
    if (length >= 1 && length <= std::numeric_limits<std::uint32_t>::max()) {
      spec_.model_max_length = static_cast<std::uint32_t>(length);
    }
  }

  void read_control_names(const Json& settings) {
    const auto content = [](const Json& token) {
      return (token.is_object() ? token.at("content") : token).get<std::string>();
    };
    for (const char* role :
         {"bos_token", "eos_token", "cls_token", "sep_token", "pad_token", "unk_token", "mask_token"}) {
      const Json token = value_or(settings, role, Json());
      if (!token.is_null()) role_names_[role] = content(token);
    }
    for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
      for (const Json& token : value_or(settings, list, Json())) control_names_.push_back(content(token));
    }
  }

  void read_added_tokens_decoder(const Json& config) {
    const Json tokens = value_or(config, "added_tokens_decoder", Json::object());
    for (const auto& [id, token] : tokens.items()) {
      spec_.added_tokens.push_back(read_added_token(token, token_id(parse_json(id, "an added token's id"))));
    }
  }

  /// The files that `added_tokens_decoder` replaced. tokenizer.json knows its added tokens better.
  void read_older_files() {
    const Json names = read_settings("special_tokens_map.json");
    blaming(path("special_tokens_map.json"), [&] { read_control_names(names); });
    const Json ids = read_settings("added_tokens.json");
    std::vector<AddedToken> tokens;
    blaming(path("added_tokens.json"), [&] {
      for (const auto& [content, id] : ids.items()) {
        tokens.push_back({.content = content, .id = token_id(id), .normalized = true});
      }
    });
    spec_.added_tokens.insert(spec_.added_tokens.begin(), tokens.begin(), tokens.end());
  }

  /// The added tokens, one an id (the last listed), with every piece that is named as a control token or
  /// used by the file's template, all of those marked special.
  std::map<std::int32_t, AddedToken> mark_control_tokens() const {
    std::set<std::string_view> names(control_names_.begin(), control_names_.end());
    for (const auto& [role, name] : role_names_) names.insert(name);
    const PairTemplate pair = defaults_.pair_template.value_or(PairTemplate{});
    std::set<std::int32_t> ids;
    for (const auto* part : {&pair.prefix, &pair.middle, &pair.suffix})
      ids.insert(part->begin(), part->end());
    const auto is_control = [&](std::string_view name, std::int32_t id) {
      return names.contains(name) || ids.contains(id);
    };

    std::map<std::int32_t, AddedToken> tokens;
    for (const Piece& piece : spec_.vocabulary.pieces) {
      if (is_control(piece.text, piece.id)) tokens[piece.id] = {.content = piece.text, .id = piece.id};
    }
    for (const AddedToken& token : spec_.added_tokens) tokens[token.id] = token;
    for (auto& [id, token] : tokens) token.special = token.special || is_control(token.content, id);
    for (const std::int32_t id : ids) {
      require(tokens.contains(id), "the template's id ", id, " is not in the vocabulary");
    }
    return tokens;
  }

  void resolve_control_tokens() {
    const std::map<std::int32_t, AddedToken> tokens = mark_control_tokens();
    spec_.added_tokens.clear();
    for (const auto& [id, token] : tokens) {
      spec_.added_tokens.push_back(token);
      for (const auto& [role, name] : role_names_) {
        if (name == token.content) spec_.roles[role] = token;
      }
    }
    const auto id_of = [&](const std::string& role) {
      require(spec_.roles.contains(role), "the vocabulary lacks the ", role, " ", role_names_[role]);
      return spec_.roles[role].id;
    };
    const bool is_bpe = spec_.algorithm == Algorithm::bpe;
    if (!is_bpe) spec_.unknown_id = id_of("unk_token");
    if (defaults_.pair_template) {
      spec_.pair_template = *defaults_.pair_template;
    } else {
      const std::int32_t cls = id_of("cls_token");
      spec_.pair_template = standard_template(cls, id_of("sep_token"), is_bpe);
    }
  }

  std::filesystem::path folder_;
  TokenizerSpec spec_;
  FileDefaults defaults_;
  std::map<std::string, std::string> role_names_;
  std::vector<std::string> control_names_;  ///< Control tokens without a role.
};

}  // namespace legere::tokenizing
