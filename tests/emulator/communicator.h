// An NCCL communicator. Its ranks pass real data through the mailbox, with the times at which
// their kernels start, so each can work out the same end.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "proxy.h"

#pragma GCC visibility push(default)
namespace emulator {

/// A collective, send or recv.
struct Call {
  ApiCall api;
  const void* input = nullptr;
  size_t input_bytes = 0;
  void* output = nullptr;
  size_t wire_bytes = 0;  // that pass over each link
  /// Gives the output from each rank's input, or from the sender's alone.
  std::function<std::string(const std::vector<std::string>&)> combine;
};

/// The bandwidth from this process to the rank that has GPU `gpu`, or to all for -1. At 0 the link
/// is dead.
void setLink(int gpu, double bytes_per_ns);

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// Blocks until all ranks have come, unless it is `alone`. Then its peers are never late, and
  /// always send what it does.
  Communicator(std::string name, int rank, int size, int gpu, bool alone, const Profiler* plugin);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool alone() const { return alone_; }
  /// Null without a plugin.
  [[nodiscard]] Proxy* proxy() const { return proxy_.get(); }

  /// An all-gather between the hosts.
  std::vector<std::string> exchange(const std::string& own);
  /// The first message each way between two ranks blocks the host until the peer has come to it.
  /// A group dials all its peers before it waits for any. False if it was aborted meanwhile.
  std::vector<std::string> dial(const std::vector<Call>& calls);
  bool connect(const std::vector<std::string>& answers);
  /// A group's calls run as one kernel, behind the communicator's last.
  int launch(const std::vector<Call>& calls, void* stream);

  /// Waits for its kernels and its proxy.
  void finish();
  /// Stuck kernels end as if they had succeeded.
  void abort();

 private:
  class Transfer;

  [[nodiscard]] std::string address(const std::string& key, int from, int to) const;
  std::optional<std::string> await(const std::string& address);

  std::string name_;
  int rank_;
  int size_;
  bool alone_;
  std::vector<int> gpus_;
  std::unique_ptr<Proxy> proxy_;
  std::atomic<bool> aborted_ = false;
  std::shared_ptr<CommandPtr> order_ = std::make_shared<CommandPtr>();
  std::mutex mutex_;
  std::map<std::string, int> counts_;
  std::vector<CommandPtr> unfinished_;
};

}  // namespace emulator
#pragma GCC visibility pop
