// The process's GPU: its streams, events, hardware queues and graphs. Any thread may call it.
// Functions that return an int give 0 or an error, whose number is the same in the driver and in
// the runtime.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

#include "timeline.h"

#pragma GCC visibility push(default)
namespace emulator {

inline constexpr int kInvalidContext = 201;
inline constexpr int kInvalidHandle = 400;
inline constexpr int kNotReady = 600;
inline constexpr int kAssertion = 710;
inline constexpr int kNotSupported = 801;
inline constexpr int kCaptureUnsupported = 900;
inline constexpr int kCaptureInvalidated = 901;
inline constexpr int kCaptureUnjoined = 904;
inline constexpr int kCaptureIsolation = 905;
inline constexpr int kCapturedEvent = 907;

inline constexpr int kGpus = 8;  // that a process sees; they are all this one
enum CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };
enum CaptureStatus : int { kNotCapturing, kCapturing, kInvalidated };

struct Kernel {
  Action action;
  /// The account has the kernels that are named, as "sleep" or "AllReduce".
  const char* name = nullptr;
  /// Kernels that share this run one after the other, as a communicator's do.
  std::shared_ptr<CommandPtr> order;
  std::function<void(const CommandPtr&)> on_launch;
};
/// It is called at the launch, or at each replay of the graph that captures it.
using KernelMaker = std::function<Kernel()>;

void* newStream();
void* newEvent(bool timed);
void deleteEvent(void* event);

/// It blocks while the stream's launch queue is full.
int launch(void* stream, const KernelMaker& make);
int record(void* event, void* stream);
int hold(void* stream, void* event);

int queryEvent(void* event);
int queryStream(void* stream);
int synchronizeEvent(void* event);
int synchronizeStream(void* stream);
int synchronizeDevice();
int elapsedMs(float* ms, void* from, void* to);

int beginCapture(void* stream, CaptureMode mode);
int endCapture(void* stream, void** graph);
CaptureStatus captureStatus(void* stream, uint64_t* id = nullptr, void** graph = nullptr);
size_t nodesOf(void* graph);
int launchGraph(void* graph, void* stream);
int exchangeCaptureMode(int* mode);
/// For a call that CUDA forbids during a capture, such as an allocation. It breaks that capture.
int unsafeCall();

/// What a test sets and counts.
struct Controls {
  std::atomic<int> fault = 0;         // every query and wait returns it
  std::atomic<int> driver_error = 0;  // only the driver's queries, which torch doesn't use
  std::atomic<double> slowness = 1;   // by which a sleep kernel is stretched
  // Named kernels take this time from now on, unless it is negative, and are held if so told.
  std::atomic<int64_t> duration_ns = -1;
  std::atomic<bool> held = false;

  std::atomic<unsigned> contexts = 0;     // a bit for each GPU that has one
  std::atomic<int64_t> driver_calls = 0;  // also those that come through the runtime
  std::atomic<int64_t> driver_events = 0;
  std::atomic<int64_t> driver_streams = 0;
  std::atomic<int64_t> driver_waits = 0;
  std::atomic<int64_t> driver_queries_by_main_thread = 0;
  std::atomic<int64_t> broken_captures = 0;
};
Controls& controls();

/// The calling thread's current context, or null.
void*& currentContext();
/// What tells the GPUs apart.
void* primaryContext(int gpu);

/// A named kernel or, as "wait", a stream's wait for an event.
struct Entry {
  const char* name = nullptr;
  void* stream = nullptr;
  CommandPtr before;  // the stream had come to it when this ended
  CommandPtr command;
};
/// All of them so far, as they were launched.
size_t accountSize();
Entry accountEntry(size_t index);

/// While this is set, the thread's kernels and copies are only counted in it. kernels.cpp does
/// their work instead.
int*& mutedLaunches();

}  // namespace emulator
#pragma GCC visibility pop
