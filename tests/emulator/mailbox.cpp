#include "mailbox.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "record/clock.h"

namespace emulator {
namespace {

const char* directory() {
  return std::getenv("EMULATOR_DIR");  // NOLINT(concurrency-mt-unsafe)
}

std::string pathOf(const std::string& name) {
  if (directory() == nullptr) {
    throw std::runtime_error("ranks need EMULATOR_DIR to meet: start them with with-emulator");
  }
  return std::string(directory()) + "/" + name;
}

std::atomic<uint32_t>& doorbell() {
  static auto* const bell = [] {
    if (directory() == nullptr) {
      return new std::atomic<uint32_t>;
    }
    const int file = open(pathOf("doorbell").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    posix_fallocate(file, 0, sizeof(uint32_t));
    void* shared = mmap(nullptr, sizeof(uint32_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return static_cast<std::atomic<uint32_t>*>(shared);
  }();
  return *bell;
}

}  // namespace

void post(const std::string& name, const std::string& content) {
  const std::string path = pathOf(name);
  std::ofstream(path + "~", std::ios::binary) << content;
  std::filesystem::rename(path + "~", path);
  ringDoorbell();
}

std::optional<std::string> take(const std::string& name) {
  const std::string path = pathOf(name);
  std::error_code missing;
  const uintmax_t bytes = std::filesystem::file_size(path, missing);
  if (missing) {
    return std::nullopt;
  }
  std::string content(bytes, 0);
  std::ifstream(path, std::ios::binary).read(content.data(), std::ssize(content));
  std::filesystem::remove(path);
  return content;
}

uint32_t doorbellRings() {
  return doorbell();
}

void ringDoorbell() {
  ++doorbell();
  syscall(SYS_futex, &doorbell(), FUTEX_WAKE, INT_MAX);
}

void awaitDoorbell(uint32_t rings, int64_t most_ns) {
  using commlens::record::kNsPerSecond;
  const timespec limit{.tv_sec = most_ns / kNsPerSecond, .tv_nsec = most_ns % kNsPerSecond};
  syscall(SYS_futex, &doorbell(), FUTEX_WAIT, rings, &limit);
}

}  // namespace emulator
