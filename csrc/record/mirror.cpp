#include "record/mirror.h"

#include <fcntl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "record/background.h"

namespace commlens::record {
namespace {

// ext2 to 4, XFS, Btrfs, tmpfs, ramfs, overlayfs, ZFS and F2FS. Shared ones are too many to list.
constexpr auto kLocalFileSystems = std::to_array<uint32_t>(
    {0xef53, 0x58465342, 0x9123683e, 0x01021994, 0x858458f6, 0x794c7630, 0x2fc12fc1, 0xf2f52010});

template <typename Result>
Result checked(Result result) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return result;
}

}  // namespace

bool Mirror::isShared(const std::filesystem::path& path) {
  struct statfs system{};
  return statfs(path.c_str(), &system) == 0 &&
         std::ranges::count(kLocalFileSystems, static_cast<uint32_t>(system.f_type)) == 0;
}

Mirror::Mirror(Writer& writer, std::function<void(std::error_code)> on_error,
               std::chrono::milliseconds period)
    : writer_(writer),
      on_error_(std::move(on_error)),
      path_(writer.storage().path().string() + ".live"),
      hidden_path_(path_.parent_path() / ("." + path_.filename().string())) {
  writer.trackChanges();
  thread_ = repeatInBackground("commlens-mirror", period, [this] { refresh(); });
}

Mirror::~Mirror() {
  thread_ = {};
  remove();
  close(fd_);
}

void Mirror::remove() {
  removed_ = true;
  unlink(hidden_path_.c_str());
  unlink(path_.c_str());
}

void Mirror::refresh() {
  if (removed_) {
    return;
  }
  try {
    const bool first = fd_ < 0;
    if (first) {
      fd_ = checked(open(hidden_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    }
    writeChanges();
    if (first) {
      std::filesystem::rename(hidden_path_, path_);
    }
  } catch (const std::system_error& error) {
    if (!removed_) {
      on_error_(error.code());
    }
    remove();  // a copy that stands still would look like a dead rank
  }
}

void Mirror::writeChanges() {
  Changes changes = writer_.takeChanges();
  if (changes.header.cells != header_.cells) {
    checked(ftruncate(fd_, static_cast<off_t>(kHeaderBytes + (changes.header.cells * kCellBytes))));
  }
  if (!changes.blocks.empty()) {
    ++header_.mirror_round;
    writeHeader();
    for (const auto& [first, cells] : changes.blocks) {
      write(std::as_bytes(std::span(cells)), kHeaderBytes + (size_t{first} * kCellBytes));
    }
    checked(fdatasync(fd_));
    ++header_.mirror_round;
  }
  changes.header.mirror_round = header_.mirror_round;
  header_ = changes.header;
  writeHeader();
}

void Mirror::write(std::span<const std::byte> bytes, size_t offset) const {
  while (!bytes.empty()) {
    const auto written = static_cast<size_t>(
        checked(pwrite(fd_, bytes.data(), bytes.size(), static_cast<off_t>(offset))));
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void Mirror::writeHeader() const {
  write(std::as_bytes(std::span(&header_, 1)), 0);
  checked(fdatasync(fd_));
}

}  // namespace commlens::record
