// What one NCCL communicator tells a profiler plugin, from the threads and in the order that NCCL
// 2.30 does (enqueue.cc, proxy.cc and transport/profiler.cc).
//
// Its proxy finds a kernel by counting. The GPU counts each piece of work that it runs, and the
// host should count the same ones. README.md lists where it doesn't.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "nccl/abi.h"
#include "timeline.h"

#pragma GCC visibility push(default)
namespace emulator {

using commlens::nccl::abi::Profiler;

/// The plugin that NCCL_PROFILER_PLUGIN names, or null.
const Profiler* openPlugin();

/// The plugin's view of a call to NCCL.
struct ApiCall {
  const char* function = nullptr;
  size_t count = 0;
  const char* datatype = "ncclFloat32";
  int peer = -1;  // of a send or recv
  int root = 0;
  bool captured = false;
  void* handle = nullptr;
};

class Proxy {
 public:
  static constexpr int kChannels = 4;
  static constexpr int kSteps = 4;
  static constexpr int kStepsOfAStuckRecv = 2;
  static constexpr size_t kStepBytes = 1000;

  /// The calls of one group, which become one kernel, with the host's count for each.
  struct Task {
    ApiCall call;
    bool shown = true;
    int channels = 0;
    size_t count = 0;
    void* handle = nullptr;
  };
  using Plan = std::vector<Task>;

  Proxy(const Profiler& plugin, uint64_t id, int rank, int size);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  /// These two are for the thread that calls NCCL: at a group's first call, and at each.
  [[nodiscard]] void* beginGroup() const;
  void announce(ApiCall& call, void* group) const;
  /// At the group's end.
  Plan prepare(const std::vector<ApiCall>& calls);
  /// At once for an eager plan, and from a host function at each replay of a captured one.
  void upload(Plan& plan);
  /// The GPU is to run the plan in this kernel.
  void count(const Plan& plan, const CommandPtr& kernel);

  /// Returns once the proxy has reported all that it can.
  void drain();
  /// Says nothing more of the ops in flight, and closes the plugin.
  void stop();

  /// From now on the last channel of each collective is never reported, or is again.
  static std::atomic<bool>& skipsAChannel();

 private:
  void* start(commlens::nccl::abi::Descriptor descriptor) const;
  void enter(void* handle, int state, uint64_t argument) const;
  void stop(void* handle) const;
  void* startTask(const Task& task) const;
  void* startLink(const Task& task, bool sends) const;
  void startLinks(const Task& task, std::vector<void*>& links, std::vector<void*>& steps) const;
  void finishStep(void* step, bool sends) const;
  template <typename Condition>
  bool await(const Condition& condition);
  void follow(const Plan& plan);

  const Profiler& plugin_;
  int rank_;
  int size_;
  void* context_ = nullptr;
  int mask_ = 0;
  std::mutex mutex_;
  size_t host_count_ = 0;
  std::vector<CommandPtr> works_;  // the kernel of each that the GPU counts
  bool last_group_was_captured_ = false;
  std::deque<Plan> uploaded_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace emulator
#pragma GCC visibility pop
