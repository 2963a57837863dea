#include "record/identity.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

#include "record/clock.h"
#include "record/hardware_queues.h"
#include "record/packer.h"

namespace commlens::record {
namespace {

constexpr size_t kMaxWorldTextBytes = 720;  // three of them fit in the header
constexpr size_t kMaxWorldNameBytes = 100;  // beside two of these
constexpr size_t kMaxRunIdsBytes = 64;      // and these in the name of a file
constexpr size_t kMaxNodeBytes = 120;       // what the header has left

std::string firstLine(const char* path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Zero outside a time namespace, and on kernels that have none.
int64_t timeNamespaceOffsetNs() {
  std::string clock;
  int64_t seconds = 0;
  int64_t nanoseconds = 0;
  std::istringstream(firstLine("/proc/self/timens_offsets")) >> clock >> seconds >> nanoseconds;
  return (seconds * kNsPerSecond) + nanoseconds;
}

int64_t processAgeNs() {
  // The start is field 22 of proc_pid_stat(5). Field 2, the name, may hold spaces and brackets.
  const std::string stat = firstLine("/proc/self/stat");
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 22; ++field) {
    fields >> skipped;
  }
  int64_t start_ticks = 0;
  fields >> start_ticks;
  return readClockNs(CLOCK_BOOTTIME) - (start_ticks * (kNsPerSecond / sysconf(_SC_CLK_TCK)));
}

/// A pid means something only to readers in the same namespace.
int64_t pidNamespace() {
  struct stat link{};
  return stat("/proc/self/ns/pid", &link) == 0 ? static_cast<int64_t>(link.st_ino) : 0;
}

/// A container has a host name of its own, so the machine under it is added, as in "pod@node".
std::string withNode(const std::string& host) {
  const char* node = std::getenv("COMMLENS_NODE");  // NOLINT(concurrency-mt-unsafe)
  const bool differs = node != nullptr && *node != 0 && node != host;
  return differs ? host + "@" + std::string(node).substr(0, kMaxNodeBytes) : host;
}

std::string randomId() {
  std::random_device random;
  std::string id(12, '0');
  std::ranges::generate(id, [&] { return "0123456789abcdef"[random() % 16]; });
  return id;
}

}  // namespace

Identity identifyThisProcess(const World& world) {
  utsname system{};
  uname(&system);
  std::string host = static_cast<const char*>(system.nodename);
  const std::string id = randomId();
  const std::string run_ids = world.run_ids.substr(0, kMaxRunIdsBytes);
  const int64_t created_unix_ns = unixNowNs();

  Identity identity;
  Packer(identity.packed)
      .tuple(id, world.rank, world.size, withNode(host), getpid(), getppid(),
             firstLine("/proc/sys/kernel/random/boot_id"), timeNamespaceOffsetNs(),
             created_unix_ns - processAgeNs(), nowNs(), created_unix_ns,
             world.rendezvous.substr(0, kMaxWorldTextBytes), world.restart, world.late_import,
             pidNamespace(), world.address.substr(0, kMaxWorldTextBytes),
             world.job_id.substr(0, kMaxWorldTextBytes), run_ids,
             static_cast<int32_t>(hardwareQueues()),
             world.scheduler_job.substr(0, kMaxWorldNameBytes),
             world.name.substr(0, kMaxWorldNameBytes), world.is_ray_worker);

  std::ranges::replace_if(host, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  // So that a `commlens run` knows its own records without opening any.
  const std::string unique = run_ids.empty() ? id : run_ids + "-" + id;
  identity.file_name =
      "rank-" + std::to_string(world.rank) + "." + host + "." + unique + ".commlens";
  return identity;
}

}  // namespace commlens::record
