// What /proc says of processes: their state, their children, and the call that they are blocked in.
// It only reads files, so no process is stopped or signalled, and a seccomp filter has nothing to
// object to. Whatever the system refuses, or a process takes with it as it ends, is left empty.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace commlens::proc {

/// False if /proc is absent, or is that of another pid namespace, whose pids mean other processes.
[[nodiscard]] bool isOurs();

/// Some fields of proc_pid_stat(5).
struct Stat {
  std::string name;
  char state;
  int32_t parent;
  int32_t threads;
  int32_t exit_status;   // as wait() would give it
  bool forked;           // and has run no other program since
  bool signals_its_end;  // as every child does that the job itself has started
};
[[nodiscard]] std::optional<Stat> statOf(int32_t pid);

[[nodiscard]] std::vector<int32_t> childrenOf(int32_t pid);

/// The system call that a thread is blocked in.
struct SystemCall {
  int64_t number;
  std::array<uint64_t, 4> arguments;
};
[[nodiscard]] std::optional<SystemCall> systemCallOf(int32_t pid, int32_t thread);

/// What a descriptor is open on: a path, or a text such as "pipe:[1234]".
[[nodiscard]] std::string fileOf(int32_t pid, int fd);
/// The pipes of which the process has the end that is written to, named as by fileOf().
[[nodiscard]] std::vector<std::string> pipesWrittenBy(int32_t pid);
/// The address and port at the other end of one of our own sockets, if that is a TCP connection.
[[nodiscard]] std::string peerOf(const std::string& socket);
/// The processes of this host that hold a lock on the file that `pid` knows by that path.
[[nodiscard]] std::vector<int32_t> lockHoldersOf(int32_t pid, const std::string& path);

}  // namespace commlens::proc
