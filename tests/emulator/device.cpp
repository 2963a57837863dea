#include "device.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace emulator {
namespace {

size_t setting(const char* name, size_t otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? std::strtoul(value, nullptr, 10) : otherwise;
}

/// The GPU takes a queue's commands up in order, so one that must wait holds back those of other
/// streams behind it. Kernels that have been taken up run side by side.
struct HardwareQueue {
  CommandPtr taken_up;
  CommandPtr drained;
  std::deque<CommandPtr> kernels;  // the latest, as many as fit into the launch queue
};

struct Graph {
  struct Node {
    KernelMaker make;
    std::set<size_t> after;
  };
  std::vector<Node> nodes;
};

struct Capture {
  uint64_t id;
  CaptureMode mode;
  void* origin;
  std::thread::id thread = std::this_thread::get_id();
  Graph* graph = nullptr;
  bool invalidated = false;
};

/// Where a stream or an event stands: behind a command or, in a capture, behind some nodes.
struct Place {
  CommandPtr last;
  std::shared_ptr<Capture> capture;
  std::set<size_t> nodes;
};

struct Stream : Place {
  HardwareQueue* queue = nullptr;  // from its first use
};

struct Event : Place {
  bool timed = false;
};

struct Device {
  std::mutex mutex;
  std::deque<Stream> streams{1};  // the default one first
  std::map<void*, std::unique_ptr<Event>> events;
  std::vector<HardwareQueue> queues{setting("CUDA_DEVICE_MAX_CONNECTIONS", 8)};
  size_t launch_queue = setting("EMULATOR_LAUNCH_QUEUE", 1024);
  size_t streams_used = 0;
  std::list<std::shared_ptr<Capture>> captures;
  std::deque<Graph> graphs;
  std::vector<Entry> account;
};

Device& device() {
  static auto* only = new Device;
  return *only;
}

thread_local int capture_mode = kGlobal;

/// The handles 0, 1 and 2 are all the default stream.
Stream& streamOf(void* handle) {
  return reinterpret_cast<uintptr_t>(handle) <= 2 ? device().streams.front()
                                                  : *static_cast<Stream*>(handle);
}

Event& eventOf(void* handle) {
  return *static_cast<Event*>(handle);
}

HardwareQueue& queueOf(Stream& stream) {
  if (stream.queue == nullptr) {
    stream.queue = &device().queues[device().streams_used++ % device().queues.size()];
  }
  return *stream.queue;
}

/// The point at which the GPU takes the stream's next command up.
CommandPtr takeUp(Stream& stream, const CommandPtr& also_after) {
  HardwareQueue& queue = queueOf(stream);
  return queue.taken_up = plan({stream.last, queue.taken_up, also_after});
}

int breakCapture(Capture& capture, int error) {
  controls().broken_captures += static_cast<int>(!std::exchange(capture.invalidated, true));
  return error;
}

bool isActive(const std::shared_ptr<Capture>& capture) {
  return std::ranges::count(device().captures, capture) > 0;
}

int checkUnsafeCall() {
  for (const auto& capture : device().captures) {
    const bool own = capture->thread == std::this_thread::get_id() && capture->mode != kRelaxed;
    const bool others = capture->mode == kGlobal && capture_mode == kGlobal;
    if (capture_mode != kRelaxed && (own || others)) {
      return breakCapture(*capture, kCaptureUnsupported);
    }
  }
  return controls().fault;
}

/// Gives what the host has to wait for, or the error that forbids asking.
int lastOf(const Place& place, int error_if_captured, CommandPtr& last) {
  const std::scoped_lock lock(device().mutex);
  if (place.capture) {
    return isActive(place.capture) ? breakCapture(*place.capture, error_if_captured)
                                   : error_if_captured;
  }
  last = place.last;
  return checkUnsafeCall();
}

int query(const Place& place, int error_if_captured) {
  CommandPtr last;
  const int error = lastOf(place, error_if_captured, last);
  catchUp(last);
  return error != 0 || hasEnded(last) ? error : kNotReady;
}

int synchronize(const Place& place, int error_if_captured) {
  CommandPtr last;
  const int error = lastOf(place, error_if_captured, last);
  if (error != 0) {
    return error;
  }
  awaitEnd(last);
  return controls().fault;
}

CommandPtr planKernel(Kernel& kernel, void* stream, const CommandPtr& before,
                      const CommandPtr& taken_up) {
  if (kernel.name != nullptr) {
    kernel.action.held = controls().held;
  }
  CommandPtr command = plan({taken_up, kernel.order ? *kernel.order : nullptr}, kernel.action);
  if (kernel.order) {
    *kernel.order = command;
  }
  if (kernel.name != nullptr) {
    device().account.push_back({kernel.name, stream, before, command});
  }
  if (kernel.on_launch) {
    kernel.on_launch(command);
  }
  return command;
}

/// Returns the command that has to end before the host may go on.
CommandPtr enqueue(Stream& stream, const CommandPtr& command) {
  HardwareQueue& queue = queueOf(stream);
  stream.last = command;
  queue.drained = plan({queue.drained, command});
  queue.kernels.push_back(command);
  if (queue.kernels.size() <= device().launch_queue) {
    return nullptr;
  }
  CommandPtr oldest = std::move(queue.kernels.front());
  queue.kernels.pop_front();
  return oldest;
}

}  // namespace

void* newStream() {
  const std::scoped_lock lock(device().mutex);
  return &device().streams.emplace_back();
}

void* newEvent(bool timed) {
  const std::scoped_lock lock(device().mutex);
  auto event = std::make_unique<Event>(Event{{}, timed});
  return device().events.emplace(event.get(), std::move(event)).first->first;
}

void deleteEvent(void* event) {
  const std::scoped_lock lock(device().mutex);
  device().events.erase(event);
}

int launch(void* stream, const KernelMaker& make) {
  std::unique_lock lock(device().mutex);
  Stream& on = streamOf(stream);
  if (on.capture) {
    std::vector<Graph::Node>& nodes = on.capture->graph->nodes;
    nodes.push_back({.make = make, .after = std::exchange(on.nodes, {nodes.size()})});
    return on.capture->invalidated ? kCaptureInvalidated : 0;
  }
  Kernel kernel = make();
  const CommandPtr before = plan({on.last});
  const CommandPtr oldest = enqueue(on, planKernel(kernel, stream, before, takeUp(on, nullptr)));
  lock.unlock();
  awaitEnd(oldest);
  return 0;
}

int record(void* event, void* stream) {
  const std::scoped_lock lock(device().mutex);
  Stream& on = streamOf(stream);
  if (!on.capture) {
    // The GPU lets a queue's kernels finish before it notes a time (pytorch/pytorch#143890).
    on.last = eventOf(event).timed ? takeUp(on, queueOf(on).drained) : plan({on.last});
  }
  static_cast<Place&>(eventOf(event)) = static_cast<const Place&>(on);
  return 0;
}

int hold(void* stream, void* event) {
  const std::scoped_lock lock(device().mutex);
  Stream& on = streamOf(stream);
  const Event& until = eventOf(event);
  if (until.capture && isActive(until.capture)) {
    on.capture = until.capture;
    on.nodes.insert(until.nodes.begin(), until.nodes.end());
  } else if (on.capture) {
    return until.last ? breakCapture(*on.capture, kCaptureIsolation) : 0;
  } else if (!hasEnded(until.last)) {
    const CommandPtr before = plan({on.last});
    on.last = takeUp(on, until.last);
    device().account.push_back({"wait", stream, before, on.last});
  }
  return 0;
}

int queryEvent(void* event) {
  return query(eventOf(event), kCapturedEvent);
}

int queryStream(void* stream) {
  return query(streamOf(stream), kCaptureUnsupported);
}

int synchronizeEvent(void* event) {
  return synchronize(eventOf(event), kCapturedEvent);
}

int synchronizeStream(void* stream) {
  return synchronize(streamOf(stream), kCaptureUnsupported);
}

int synchronizeDevice() {
  std::vector<CommandPtr> all;
  {
    const std::scoped_lock lock(device().mutex);
    for (const Stream& stream : device().streams) {
      if (stream.capture) {
        return breakCapture(*stream.capture, kCaptureUnsupported);
      }
      all.push_back(stream.last);
    }
  }
  awaitEnd(plan(all));
  return controls().fault;
}

int elapsedMs(float* ms, void* from, void* to) {
  const std::scoped_lock lock(device().mutex);
  const Event& first = eventOf(from);
  const Event& second = eventOf(to);
  if (!first.timed || !second.timed || !first.last || !second.last) {
    return kInvalidHandle;
  }
  if (!hasEnded(first.last) || !hasEnded(second.last)) {
    return kNotReady;
  }
  const int64_t elapsed_ns =
      timesOf(second.last).end_ns.value_or(0) - timesOf(first.last).end_ns.value_or(0);
  *ms = static_cast<float>(static_cast<double>(elapsed_ns) / 1e6);
  return controls().fault;
}

int beginCapture(void* stream, CaptureMode mode) {
  const std::scoped_lock lock(device().mutex);
  Stream& on = streamOf(stream);
  if (on.capture || &on == &device().streams.front()) {
    return kCaptureUnsupported;
  }
  on.capture = device().captures.emplace_back(
      std::make_shared<Capture>(Capture{.id = device().graphs.size() + 1,
                                        .mode = mode,
                                        .origin = stream,
                                        .graph = &device().graphs.emplace_back()}));
  return 0;
}

int endCapture(void* stream, void** graph) {
  const std::scoped_lock lock(device().mutex);
  const std::shared_ptr<Capture> capture = streamOf(stream).capture;
  if (!capture || capture->origin != stream) {
    return kCaptureUnsupported;
  }
  const std::vector<Graph::Node>& nodes = capture->graph->nodes;
  std::set<size_t> joined = streamOf(stream).nodes;
  for (size_t node = nodes.size(); node-- > 0;) {
    if (joined.contains(node)) {
      joined.insert(nodes[node].after.begin(), nodes[node].after.end());
    }
  }
  for (Stream& each : device().streams) {
    if (each.capture == capture) {
      each.capture = nullptr;
      each.nodes.clear();
    }
  }
  device().captures.remove(capture);
  *graph = nullptr;
  if (capture->invalidated) {
    return kCaptureInvalidated;
  }
  if (joined.size() < nodes.size()) {
    return breakCapture(*capture, kCaptureUnjoined);
  }
  *graph = capture->graph;
  return 0;
}

CaptureStatus captureStatus(void* stream, uint64_t* id, void** graph) {
  const std::scoped_lock lock(device().mutex);
  const std::shared_ptr<Capture>& capture = streamOf(stream).capture;
  if (!capture) {
    return kNotCapturing;
  }
  if (id != nullptr) {
    *id = capture->id;
  }
  if (graph != nullptr) {
    *graph = capture->graph;
  }
  return capture->invalidated ? kInvalidated : kCapturing;
}

size_t nodesOf(void* graph) {
  return static_cast<Graph*>(graph)->nodes.size();
}

int launchGraph(void* graph, void* stream) {
  std::unique_lock lock(device().mutex);
  Stream& on = streamOf(stream);
  std::vector<CommandPtr> commands = {takeUp(on, nullptr)};
  for (const Graph::Node& node : static_cast<Graph*>(graph)->nodes) {
    std::vector<CommandPtr> after = {commands.front()};
    for (const size_t earlier : node.after) {
      after.push_back(commands[earlier + 1]);
    }
    Kernel kernel = node.make();
    const CommandPtr before = plan(after);
    commands.push_back(planKernel(kernel, stream, before, before));
  }
  const CommandPtr oldest = enqueue(on, plan(commands));
  lock.unlock();
  awaitEnd(oldest);
  return 0;
}

int exchangeCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int unsafeCall() {
  const std::scoped_lock lock(device().mutex);
  return checkUnsafeCall();
}

void*& currentContext() {
  thread_local void* context = nullptr;
  return context;
}

void* primaryContext(int gpu) {
  static std::array<char, kGpus> contexts{};
  return &contexts.at(gpu);
}

Controls& controls() {
  static Controls only;
  return only;
}

size_t accountSize() {
  const std::scoped_lock lock(device().mutex);
  return device().account.size();
}

Entry accountEntry(size_t index) {
  const std::scoped_lock lock(device().mutex);
  return device().account.at(index);
}

int*& mutedLaunches() {
  thread_local int* count = nullptr;
  return count;
}

}  // namespace emulator
