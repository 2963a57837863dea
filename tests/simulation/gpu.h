// A GPU for machines that have none. It is built as libcuda.so.1, so the code under test reaches it
// the way it reaches a real one. Only GPU 0 has a context.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#pragma GCC visibility push(default)
namespace simulation {

/// A command in a stream. Times are on the host's clock, and null until the command gets there.
struct Command;
using CommandPtr = std::shared_ptr<Command>;

void* newStream();
void* newEvent();
void record(void* event, void* stream);
void hold(void* stream, void* event);

/// A kernel that starts once its stream and `after` are done. If `held`, it is stuck from then on
/// until release(). Either way it then takes `duration_ns`.
CommandPtr launch(void* stream, int64_t duration_ns, bool held = false, CommandPtr after = {});
/// Now, or as of `at_ns`, which may be past: a host that is late then leaves no gap on the GPU.
void release(const CommandPtr& kernel, int64_t at_ns = 0);
/// It may lie ahead. Null while the kernel is behind one that is stuck.
std::optional<int64_t> plannedStartNs(const CommandPtr& kernel);
std::optional<int64_t> startNs(const CommandPtr& kernel);
std::optional<int64_t> endNs(const CommandPtr& kernel);

void setCapturing(void* stream, bool capturing);
/// As under CUDA_DEVICE_MAX_CONNECTIONS=1: a timing event waits for the last kernel of any stream.
void setOneQueue(bool one_queue);
/// From now on a query fails with this CUresult, unless it is 0.
void setQueryError(int64_t error);
/// From now on new streams never get their turn.
void setSaturated(bool saturated);

struct Counts {
  int64_t violations;  // calls that would have broken a capture, or made a context
  int64_t events;      // that the driver's client made
  int64_t streams;
  int64_t queries_by_main_thread;
};
Counts counts();

}  // namespace simulation
#pragma GCC visibility pop
