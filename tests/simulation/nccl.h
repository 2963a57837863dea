// An NCCL communicator on the simulated GPU. It moves no data, but calls a profiler plugin from the
// threads and in the order that NCCL 2.30 does.
//
// Its proxy finds a kernel by counting, as NCCL's does. A message to oneself and a replay after an
// eager op leave that count one short, and a broadcast that is not shown leaves it one ahead.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "gpu.h"
#include "nccl/abi.h"

namespace simulation {

using commlens::nccl::abi::Profiler;

/// The plugin that NCCL_PROFILER_PLUGIN names, or null.
const Profiler* openPlugin();

class Comm {
 public:
  static constexpr int kChannels = 4;
  static constexpr int kSteps = 4;
  static constexpr int kStepsOfAStuckRecv = 2;
  static constexpr size_t kStepBytes = 1000;

  struct Call {
    const char* function;
    size_t floats;
    int peer = -1;  // of a send or recv
    void* handle = nullptr;
    bool captured = false;
  };
  using Plan = std::vector<Call>;

  Comm(const Profiler* plugin, int rank, int size);
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm();

  /// As ncclAllReduce() and the like: it only adds to `plan`.
  void call(Plan& plan, Call call, bool captured = false);
  /// As ncclGroupEnd(), or a graph's replay: one kernel, behind the communicator's last.
  CommandPtr launch(const Plan& plan, void* stream, int64_t duration_ns, bool held);
  /// Returns once the proxy has seen every kernel end.
  void drain();
  /// Stuck kernels end, and the proxy says nothing of it.
  void abort();

  bool hides_broadcasts = false;  // as from NCCL 2.29
  bool skips_a_channel = false;   // whose start, and so whose stop, is never reported

 private:
  struct Task {
    Call call;
    void* handle;
    int channels;
  };
  struct Launched {
    CommandPtr kernel;
    size_t watched = 0;  // the place in `kernels_` of the one that the proxy takes for it
    std::vector<Task> tasks;
  };

  void* start(commlens::nccl::abi::Descriptor descriptor) const;
  void enter(void* handle, int state, uint64_t argument) const;
  void stop(void* handle) const;
  Task queue(const Call& call) const;
  void* startLink(const Task& task, bool sends) const;
  void startLinks(const Task& task, std::vector<void*>& stalled_links,
                  std::vector<void*>& stalled_steps) const;
  void* postStep(void* link, bool sends, int index) const;
  void finishStep(void* step, bool sends) const;
  template <typename Condition>
  bool await(const Condition& condition) const;
  void follow(const Launched& launched);

  const Profiler* plugin_;
  int rank_;
  int size_;
  void* context_ = nullptr;
  int mask_ = 0;
  std::mutex mutex_;
  CommandPtr last_;
  std::vector<CommandPtr> kernels_;
  int64_t miscount_ = 0;
  bool ran_eagerly_ = false;
  std::deque<Launched> launched_;
  std::atomic<bool> stopping_ = false;
  std::thread proxy_;
};

}  // namespace simulation
