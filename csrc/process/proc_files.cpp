#include "process/proc_files.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <csignal>
#include <memory>
#include <string_view>

#include "record/system.h"

namespace commlens::proc {
namespace {

/// The tables of locks and of sockets grow with the host. This is over 25,000 rows of either.
constexpr size_t kMostFileBytes = size_t{4} << 20;
/// A loader's worker can have a descriptor for each tensor in flight. Its pipes are older ones.
constexpr size_t kMostEntries = 1024;

std::string pathOf(int32_t pid, const std::string& entry) {
  return "/proc/" + std::to_string(pid) + "/" + entry;
}

std::string contentsOf(const std::string& path) {
  std::string text;
  if (const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC); fd >= 0) {
    const record::Descriptor file(fd);
    std::array<char, 4096> buffer{};
    ssize_t length = 0;
    while (text.size() < kMostFileBytes && (length = read(fd, buffer.data(), buffer.size())) > 0) {
      text.append(buffer.data(), length);
    }
  }
  return text;
}

std::string targetOf(const std::string& link) {
  std::array<char, PATH_MAX> buffer{};
  const ssize_t length = readlink(link.c_str(), buffer.data(), buffer.size());
  return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(length, 0))};
}

/// The parts of a text that are not empty.
std::vector<std::string_view> partsOf(std::string_view text, std::string_view separators = " \n") {
  std::vector<std::string_view> parts;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != std::string_view::npos;) {
    parts.push_back(text.substr(at, text.find_first_of(separators, at) - at));
    at += parts.back().size();
  }
  return parts;
}

/// 0 if the text is no such number.
template <typename T = int32_t>
T numberIn(std::string_view text, int base = 10) {
  T number = 0;
  std::from_chars(text.begin(), text.end(), number, base);
  return number;
}

/// The entries of a directory that are numbers, such as threads or descriptors.
std::vector<std::string> numberedEntriesOf(const std::string& path) {
  std::vector<std::string> names;
  const auto close_it = [](DIR* opened) { closedir(opened); };
  const std::unique_ptr<DIR, decltype(close_it)> directory(opendir(path.c_str()));
  while (directory && names.size() < kMostEntries) {
    const dirent* entry = readdir(directory.get());  // NOLINT(concurrency-mt-unsafe): it is ours
    if (entry == nullptr) {
      break;
    }
    if (entry->d_name[0] != '.') {
      names.emplace_back(entry->d_name);
    }
  }
  return names;
}

/// Takes an end of a connection as /proc/net has it: 32-bit words in hex, a colon, and the port.
std::string addressText(std::string_view end) {
  constexpr size_t kWordDigits = 8;
  const size_t colon = end.find(':');
  std::array<uint32_t, 4> words{};
  for (size_t word = 0; word < std::min(colon / kWordDigits, words.size()); ++word) {
    words[word] = numberIn<uint32_t>(end.substr(word * kWordDigits, kWordDigits), 16);
  }
  std::array<char, INET6_ADDRSTRLEN> host{};
  inet_ntop(colon == kWordDigits ? AF_INET : AF_INET6, words.data(), host.data(), host.size());
  return std::string(host.data()) + ":" + std::to_string(numberIn(end.substr(colon + 1), 16));
}

}  // namespace

bool isOurs() {
  return targetOf("/proc/self") == std::to_string(getpid());
}

std::optional<Stat> statOf(int32_t pid) {
  constexpr uint32_t kForkedFlag = 0x40;  // the kernel's PF_FORKNOEXEC
  const std::string line = contentsOf(pathOf(pid, "stat"));
  const size_t opening = line.find('(');
  const size_t closing = line.rfind(')');
  if (opening == std::string::npos || closing == std::string::npos) {
    return std::nullopt;
  }
  const auto fields = partsOf(std::string_view(line).substr(closing + 1));
  // The manual numbers them from the pid, and the name is the second.
  const auto field = [&](size_t number) {
    return number - 3 < fields.size() ? fields[number - 3] : "?";
  };
  return Stat{.name = line.substr(opening + 1, closing - opening - 1),
              .state = field(3).front(),
              .parent = numberIn(field(4)),
              .threads = numberIn(field(20)),
              .exit_status = numberIn(field(52)),
              .forked = (numberIn<uint32_t>(field(9)) & kForkedFlag) != 0,
              .signals_its_end = numberIn(field(38)) == SIGCHLD};
}

std::vector<int32_t> childrenOf(int32_t pid) {
  std::vector<int32_t> children;
  for (const std::string& thread : numberedEntriesOf(pathOf(pid, "task"))) {
    const std::string text = contentsOf(pathOf(pid, "task/" + thread + "/children"));
    for (const std::string_view child : partsOf(text)) {
      children.push_back(numberIn(child));
    }
  }
  return children;
}

std::optional<SystemCall> systemCallOf(int32_t pid, int32_t thread) {
  const std::string text = contentsOf(pathOf(pid, "task/" + std::to_string(thread) + "/syscall"));
  const auto words = partsOf(text);
  SystemCall call{};
  // A thread that runs has one word, and one that is blocked outside a call has three.
  if (words.size() <= call.arguments.size()) {
    return std::nullopt;
  }
  call.number = numberIn(words[0]);
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    const std::string_view word = words[index + 1];
    call.arguments[index] = numberIn<uint64_t>(word.substr(word.find('x') + 1), 16);
  }
  return call;
}

std::string fileOf(int32_t pid, int fd) {
  return targetOf(pathOf(pid, "fd/" + std::to_string(fd)));
}

std::vector<std::string> pipesWrittenBy(int32_t pid) {
  std::vector<std::string> pipes;
  for (const std::string& fd : numberedEntriesOf(pathOf(pid, "fd"))) {
    const std::string link = pathOf(pid, "fd/" + fd);
    std::string file = targetOf(link);
    // The link's own permissions say how the descriptor was opened.
    struct stat status{};
    if (file.starts_with("pipe:") && lstat(link.c_str(), &status) == 0 &&
        (status.st_mode & S_IWUSR) != 0) {
      pipes.push_back(std::move(file));
    }
  }
  return pipes;
}

std::string peerOf(const std::string& socket) {
  constexpr size_t kPeerColumn = 2;
  constexpr size_t kInodeColumn = 9;
  for (const char* table : {"/proc/self/net/tcp6", "/proc/self/net/tcp"}) {
    const std::string text = contentsOf(table);
    for (const std::string_view line : partsOf(text, "\n")) {
      const auto row = partsOf(line);
      if (row.size() > kInodeColumn &&
          socket == std::string("socket:[").append(row[kInodeColumn]).append("]")) {
        // A socket that listens has no peer, and so its port is 0.
        return row[kPeerColumn].ends_with(":0000") ? "" : addressText(row[kPeerColumn]);
      }
    }
  }
  return "";
}

std::vector<int32_t> lockHoldersOf(int32_t pid, const std::string& path) {
  // As in "1: FLOCK ADVISORY WRITE 812 fe:01:5309 0 EOF". A waiter's row has "->" as well.
  constexpr size_t kColumns = 8;
  constexpr size_t kPidColumn = 4;
  constexpr size_t kFileColumn = 5;
  std::vector<int32_t> holders;
  // The file is never opened, since closing it would release this process's POSIX locks on it.
  struct stat status{};
  if (stat((path.starts_with('/') ? path : pathOf(pid, "cwd/" + path)).c_str(), &status) != 0) {
    return holders;
  }
  // Only the inode is compared. On overlayfs and Btrfs, stat() gives another device than the table.
  const std::string inode = std::string(":").append(std::to_string(status.st_ino));
  const std::string text = contentsOf("/proc/locks");
  for (const std::string_view line : partsOf(text, "\n")) {
    const auto row = partsOf(line);
    const bool holds = row.size() == kColumns && row[kFileColumn].ends_with(inode);
    // A lock that belongs to a descriptor, or to another host, has no positive pid.
    if (const int32_t holder = holds ? numberIn(row[kPidColumn]) : 0;
        holder > 0 && std::ranges::count(holders, holder) == 0) {
      holders.push_back(holder);
    }
  }
  return holders;
}

}  // namespace commlens::proc
