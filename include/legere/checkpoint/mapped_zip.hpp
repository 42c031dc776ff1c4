// The uncompressed entries of a zip archive in memory, as views of it rather than copies.
//
// libzip reads the directory and the headers, but has no call that tells where an entry's data start. So it
// reads the archive through a source of ours, and we watch where it fetches the entry's first byte from.
#pragma once

#include <zip.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "legere/checkpoint/bytes.hpp"
#include "legere/core/error.hpp"

namespace legere::detail::weight_files {

class MappedZip {
 public:
  explicit MappedZip(std::string_view bytes) : bytes_(bytes) {
    zip_error_init(&error_);
    zip_source_t* source = zip_source_function_create(serve, this, &error_);
    if (source != nullptr) archive_.reset(zip_open_from_source(source, ZIP_RDONLY, &error_));
    if (archive_) return;
    zip_source_free(source);
    const std::string cause = zip_error_strerror(&error_);
    zip_error_fini(&error_);
    fail("cut short or corrupt: cannot read the zip directory (", cause, ")");
  }
  MappedZip(const MappedZip&) = delete;
  MappedZip& operator=(const MappedZip&) = delete;
  ~MappedZip() = default;

  std::string first_name() const {
    const char* name = zip_get_name(archive_.get(), 0, ZIP_FL_ENC_GUESS);
    return name != nullptr ? name : "";
  }

  bool contains(const std::string& name) const {
    return zip_name_locate(archive_.get(), name.c_str(), 0) >= 0;
  }

  std::string_view entry(const std::string& name) {
    zip_stat_t status;
    require(zip_stat(archive_.get(), name.c_str(), 0, &status) == 0, "the zip archive lacks ",
            in_quotes(name));
    require(status.comp_method == ZIP_CM_STORE, "the zip entry ", in_quotes(name),
            " is compressed, which torch.save never does");
    if (status.size == 0) return {};
    const std::unique_ptr<zip_file_t, Close> file(zip_fopen_index(archive_.get(), status.index, 0));
    first_byte_position_ = bytes_.size();
    require(file && zip_fread(file.get(), &first_byte_, 1) == 1 &&
                status.size <= bytes_.size() - first_byte_position_,
            "cut short or corrupt: cannot read the zip entry ", in_quotes(name));
    return bytes_.substr(first_byte_position_, status.size);
  }

 private:
  struct Close {
    void operator()(zip_t* archive) const { zip_discard(archive); }
    void operator()(zip_file_t* file) const { zip_fclose(file); }
  };

  /// A seekable read-only source, as zip_source_function(3) describes.
  static zip_int64_t serve(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    MappedZip& self = *static_cast<MappedZip*>(state);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_OPEN:
        self.position_ = 0;
        return 0;
      case ZIP_SOURCE_READ: {
        if (data == &self.first_byte_) self.first_byte_position_ = self.position_;
        const std::size_t count = self.bytes_.copy(static_cast<char*>(data), length, self.position_);
        self.position_ += count;
        return static_cast<zip_int64_t>(count);
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target =
            zip_source_seek_compute_offset(self.position_, self.bytes_.size(), data, length, &self.error_);
        if (target < 0) return -1;
        self.position_ = static_cast<std::size_t>(target);
        return 0;
      }
      case ZIP_SOURCE_TELL:
        return static_cast<zip_int64_t>(self.position_);
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        zip_stat_init(status);
        status->size = self.bytes_.size();
        status->valid = ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      }
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&self.error_, data, length);
      default:  // Closing and freeing, which need nothing.
        return 0;
    }
  }

  std::string_view bytes_;
  std::size_t position_ = 0;
  char first_byte_ = 0;
  std::size_t first_byte_position_ = 0;
  zip_error_t error_{};
  std::unique_ptr<zip_t, Close> archive_;
};

}  // namespace legere::detail::weight_files
