#include "keeper/record_copy.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "record/clock.h"
#include "record/pace.h"

namespace commlens::record {
namespace {

// ext2 to 4, XFS, Btrfs, tmpfs, ramfs, overlayfs, ZFS and F2FS. Shared ones are too many to list.
constexpr auto kLocalFileSystems = std::to_array<uint32_t>(
    {0xef53, 0x58465342, 0x9123683e, 0x01021994, 0x858458f6, 0x794c7630, 0x2fc12fc1, 0xf2f52010});

constexpr std::chrono::milliseconds kSharedPeriod{2000};  // thousands of ranks share the server
constexpr size_t kAheadBytes = size_t{1} << 20;           // 18,000 events
constexpr size_t kStepBytes = size_t{256} << 10;
/// Each takes microseconds. They run out only if the writer was stopped or killed in its turn.
constexpr int kMostPasses = 200;
/// A live file ends in this, beyond its cells. Any cut removes it, and nothing else that we write
/// puts it back. The size would not do: a write that is under way makes the file long again.
constexpr std::byte kLastByte{0xff};

bool isShared(int fd) {
  struct statfs system{};
  return fstatfs(fd, &system) == 0 &&
         std::ranges::count(kLocalFileSystems, static_cast<uint32_t>(system.f_type)) == 0;
}

struct stat statusOf(const Descriptor& file) {
  struct stat status{};
  checked(fstat(file.get(), &status));
  return status;
}

size_t bytesOfCells(uint64_t cells) {
  return kHeaderBytes + (cells * kCellBytes);
}

}  // namespace

RecordCopy::RecordCopy(const Storage& record, std::filesystem::path path, std::optional<bool> flush)
    : record_(record), handover_(record.handover()), path_(std::move(path)), began_ns_(nowNs()) {
  std::filesystem::create_directories(path_.parent_path());
  const auto hidden = path_.parent_path() / ("." + path_.filename().string());
  file_ = Descriptor(open(hidden.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  try {
    flush_ = flush.value_or(isShared(file_.get()));
    update(Keeping::kLive);
    std::filesystem::rename(hidden, path_);
  } catch (const std::system_error&) {
    unlink(hidden.c_str());
    throw;
  }
}

std::chrono::milliseconds RecordCopy::period() const {
  return flush_ ? kSharedPeriod : localCopyPeriod(nowNs() - began_ns_);
}

void RecordCopy::reserveAhead() {
  auto& live = *reinterpret_cast<Header*>(record_.data());
  const size_t wanted =
      std::min(bytesOfCells(std::atomic_ref(live.cursor)) + kAheadBytes, record_.limitBytes());
  while (file_bytes_ < wanted && handover_.refusal == 0) {
    handover_.refusal = growTo(std::min(file_bytes_ + kStepBytes, record_.limitBytes())).value();
  }
}

std::error_code RecordCopy::growTo(size_t bytes) {
  if (const auto error = allocate(file_.get(), file_bytes_, bytes)) {
    return error;
  }
  // The new last byte is set before the old one is looked at, so that no cut falls between them.
  write({&kLastByte, 1}, bytes - 1);
  was_cut_ = isTruncated();
  if (file_bytes_ > 0) {
    write(std::array{std::byte{0}}, file_bytes_ - 1);
  }
  file_bytes_ = bytes;
  handover_.granted_bytes = bytes - 1;
  return {};
}

Header RecordCopy::takeChanges() {
  const auto* cells = reinterpret_cast<const Cell*>(record_.data() + kHeaderBytes);
  Header header{};
  for (int pass = 0; pass < kMostPasses; ++pass) {
    const uint64_t turn = handover_.turn;
    std::memcpy(&header, record_.data(), sizeof(header));
    bool is_whole = turn % 2 == 0;
    for (size_t first = 0; first < header.cells; first += Handover::kBlockCells) {
      const auto& changed_in = handover_.changedIn()[first / Handover::kBlockCells];
      if (const uint64_t changed = changed_in.load(std::memory_order_relaxed);
          changed > 0 && changed >= taken_turn_) {
        const size_t end = std::min<size_t>(first + Handover::kBlockCells, header.cells);
        blocks_[first].assign(cells + first, cells + end);
      }
    }
    taken_turn_ = turn;
    std::atomic_thread_fence(std::memory_order_acquire);
    is_whole = is_whole && handover_.turn == turn;
    if (is_whole) {
      break;
    }
    sched_yield();
  }
  return header;
}

bool RecordCopy::isTruncated() const {
  std::byte last{};
  if (file_bytes_ > 0) {
    checked(pread(file_.get(), &last, 1, static_cast<off_t>(file_bytes_ - 1)));
  }
  return was_cut_ || (file_bytes_ > 0 && last != kLastByte);
}

void RecordCopy::update(Keeping keeping) {
  if (keeping == Keeping::kLive) {
    writeChanges(keeping);
    return;
  }
  do {  // no later update will notice
    writeChanges(keeping);
  } while (isTruncated());
  checked(ftruncate(file_.get(), static_cast<off_t>(bytesOfCells(header_.cells))));
}

void RecordCopy::writeChanges(Keeping keeping) {
  if (isTruncated()) {
    checked(ftruncate(file_.get(), 0));
    file_bytes_ = taken_turn_ = 0;
    was_cut_ = false;
  }
  const Header header = takeChanges();
  if (const size_t bytes = bytesOfCells(header.cells); bytes >= file_bytes_) {
    if (const auto error = growTo(bytes + 1)) {
      if (round_ > 0) {
        writeHeader(Keeping::kBehind);
      }
      throw std::system_error(error);
    }
  }
  if (!blocks_.empty()) {
    if (round_ > 0) {
      round_ |= 1;
      writeHeader(Keeping::kLive);
    }
    for (const auto& [first, cells] : blocks_) {
      write(std::as_bytes(std::span(cells)), bytesOfCells(first));
    }
    if (flush_) {
      checked(fdatasync(file_.get()));
    }
    blocks_.clear();
  }
  round_ += round_ == 0 ? 2 : round_ % 2;
  header_ = header;
  writeHeader(keeping);
}

void RecordCopy::write(std::span<const std::byte> bytes, size_t offset) const {
  while (!bytes.empty()) {
    const auto written = static_cast<size_t>(
        checked(pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset))));
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void RecordCopy::writeHeader(Keeping keeping) {
  if (header_.keeping == Keeping::kNone) {  // it is fresh from the record
    header_.kept_ns = nowNs();
    header_.inode = statusOf(file_).st_ino;
    header_.keeper_pid = getpid();
    header_.keep_period_ns = nanoseconds(period());
  }
  header_.keeping = keeping;
  header_.copy_round = round_;
  write(std::as_bytes(std::span(&header_, 1)), 0);
  if (flush_) {
    checked(fdatasync(file_.get()));
  }
}

}  // namespace commlens::record
