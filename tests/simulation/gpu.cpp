#include "gpu.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <list>
#include <mutex>
#include <set>
#include <utility>

#include "record/clock.h"

using commlens::record::nowNs;

struct simulation::Command {
  CommandPtr behind;
  CommandPtr after;
  int64_t queued_ns = nowNs();
  int64_t duration_ns = 0;
  std::optional<int64_t> released_ns = 0;
  std::optional<int64_t> start_ns;
  std::optional<int64_t> end_ns;
};

namespace simulation {
namespace {

constexpr int kInvalidContext = 201;
constexpr int kInvalidHandle = 400;
constexpr int kNotReady = 600;
constexpr int kIllegalAddress = 700;
constexpr int kRelaxed = 2;
constexpr unsigned kWithoutTiming = 2;

/// A stream or an event: both stand for the last command that they were given.
struct Slot {
  CommandPtr last;
  bool timed = false;
};

struct Machine {
  std::mutex mutex;
  std::deque<Slot> slots;
  std::list<CommandPtr> unscheduled;  // oldest first, so each after all that it depends on
  std::set<void*> capturing;
  CommandPtr last_kernel;
  bool one_queue = false;
  int query_error = 0;
  bool saturated = false;
  Counts counts{};
};

Machine& machine = *new Machine;
thread_local int contexts_pushed = 0;
thread_local int capture_mode = 0;

CommandPtr& lastOf(void* slot) {
  return static_cast<Slot*>(slot)->last;
}

/// Works out a command's times, which may lie in the future, and says whether it could.
bool schedule(const CommandPtr& command) {
  int64_t start_ns = command->queued_ns;
  for (const CommandPtr& earlier : {command->behind, command->after}) {
    if (earlier && !earlier->end_ns) {
      return false;
    }
    start_ns = std::max(start_ns, earlier ? earlier->end_ns.value_or(0) : 0);
  }
  command->start_ns = start_ns;
  if (!command->released_ns) {
    return false;
  }
  command->end_ns = std::max(start_ns, *command->released_ns) + command->duration_ns;
  command->behind = command->after = nullptr;
  return true;
}

CommandPtr append(void* stream, Command fields) {
  fields.behind = lastOf(stream);
  auto command = std::make_shared<Command>(std::move(fields));
  if (!schedule(command)) {
    machine.unscheduled.push_back(command);
  }
  return lastOf(stream) = command;
}

std::optional<int64_t> ifPast(std::optional<int64_t> ns) {
  return ns && *ns <= nowNs() ? ns : std::nullopt;
}

/// A call to the driver, which needs a context. `stream` is one that it adds a command to.
template <typename Action>
int driverCall(void* stream, const Action& action) {
  const std::scoped_lock lock(machine.mutex);
  machine.counts.violations += static_cast<int>(machine.capturing.contains(stream));
  return contexts_pushed > 0 ? action() : kInvalidContext;
}

int query(void* event) {
  machine.counts.violations +=
      static_cast<int>(!machine.capturing.empty() && capture_mode != kRelaxed);
  machine.counts.queries_by_main_thread += static_cast<int>(gettid() == getpid());
  if (machine.query_error != 0) {
    return machine.query_error;
  }
  return ifPast(lastOf(event)->end_ns) ? 0 : kNotReady;
}

}  // namespace

void* newStream() {
  const std::scoped_lock lock(machine.mutex);
  return &machine.slots.emplace_back();
}

void* newEvent() {
  return newStream();
}

void record(void* event, void* stream) {
  const std::scoped_lock lock(machine.mutex);
  lastOf(event) = append(stream, {});
}

void hold(void* stream, void* event) {
  const std::scoped_lock lock(machine.mutex);
  append(stream, {.after = lastOf(event)});
}

CommandPtr launch(void* stream, int64_t duration_ns, bool held, CommandPtr after) {
  const std::scoped_lock lock(machine.mutex);
  return machine.last_kernel =
             append(stream, {.after = std::move(after),
                             .duration_ns = duration_ns,
                             .released_ns = held ? std::nullopt : std::optional(0)});
}

void release(const CommandPtr& kernel, int64_t at_ns) {
  const std::scoped_lock lock(machine.mutex);
  kernel->released_ns = kernel->released_ns.value_or(at_ns != 0 ? at_ns : nowNs());
  machine.unscheduled.remove_if(schedule);
}

std::optional<int64_t> plannedStartNs(const CommandPtr& kernel) {
  const std::scoped_lock lock(machine.mutex);
  return kernel->start_ns;
}

std::optional<int64_t> startNs(const CommandPtr& kernel) {
  const std::scoped_lock lock(machine.mutex);
  return ifPast(kernel->start_ns);
}

std::optional<int64_t> endNs(const CommandPtr& kernel) {
  const std::scoped_lock lock(machine.mutex);
  return ifPast(kernel->end_ns);
}

void setCapturing(void* stream, bool capturing) {
  const std::scoped_lock lock(machine.mutex);
  machine.capturing.erase(stream);
  if (capturing) {
    machine.capturing.insert(stream);
  }
}

void setOneQueue(bool one_queue) {
  const std::scoped_lock lock(machine.mutex);
  machine.one_queue = one_queue;
}

void setQueryError(int64_t error) {
  const std::scoped_lock lock(machine.mutex);
  machine.query_error = static_cast<int>(error);
}

void setSaturated(bool saturated) {
  const std::scoped_lock lock(machine.mutex);
  machine.saturated = saturated;
}

Counts counts() {
  const std::scoped_lock lock(machine.mutex);
  return machine.counts;
}

// The driver's interface. It has no call that makes the host wait.
#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorName(int error, const char** name) {
  *name = error == kIllegalAddress ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* /*flags*/, int* active) {
  *active = static_cast<int>(device == 0);
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  const std::scoped_lock lock(machine.mutex);
  machine.counts.violations += static_cast<int>(device != 0);
  *context = &machine;
  return 0;
}

int cuCtxPushCurrent_v2(void* /*context*/) {
  ++contexts_pushed;
  return 0;
}

int cuCtxPopCurrent_v2(void** /*context*/) {
  --contexts_pushed;
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int cuStreamCreate(void** stream, unsigned /*flags*/) {
  return driverCall(nullptr, [&] {
    ++machine.counts.streams;
    *stream = &machine.slots.emplace_back();
    if (machine.saturated) {
      append(*stream, {.released_ns = std::nullopt});
    }
    return 0;
  });
}

int cuStreamIsCapturing(void* stream, int* status) {
  return driverCall(nullptr, [&] {
    *status = static_cast<int>(machine.capturing.contains(stream));
    return 0;
  });
}

int cuStreamWaitEvent(void* stream, void* event, unsigned /*flags*/) {
  return driverCall(stream, [&] {
    append(stream, {.after = lastOf(event)});
    return 0;
  });
}

int cuEventCreate(void** event, unsigned flags) {
  return driverCall(nullptr, [&] {
    ++machine.counts.events;
    *event = &machine.slots.emplace_back(Slot{.timed = (flags & kWithoutTiming) == 0});
    return 0;
  });
}

int cuEventRecord(void* event, void* stream) {
  return driverCall(stream, [&] {
    const bool drains = machine.one_queue && static_cast<Slot*>(event)->timed;
    lastOf(event) = append(stream, {.after = drains ? machine.last_kernel : nullptr});
    return 0;
  });
}

int cuEventQuery(void* event) {
  return driverCall(nullptr, [&] { return query(event); });
}

int cuEventElapsedTime(float* ms, void* from, void* to) {
  return driverCall(nullptr, [&] {
    if (!static_cast<Slot*>(from)->timed || !static_cast<Slot*>(to)->timed) {
      return kInvalidHandle;
    }
    const int64_t elapsed_ns = lastOf(to)->end_ns.value_or(0) - lastOf(from)->end_ns.value_or(0);
    *ms = static_cast<float>(static_cast<double>(elapsed_ns) / 1e6);
    return std::max(query(from), query(to));
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace simulation
