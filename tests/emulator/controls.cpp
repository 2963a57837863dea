// What a test can set and ask, through ctypes. tests/support/emulator.py calls these.
#include <array>

#include "communicator.h"
#include "device.h"

namespace emulator {

#pragma GCC visibility push(default)
extern "C" {

void emulatorSetKernels(int64_t duration_ns, bool held) {
  controls().duration_ns = duration_ns;
  controls().held = held;
}

void emulatorSetSlowness(double factor) {
  controls().slowness = factor;
}

void emulatorSetLink(int gpu, double bytes_per_ns) {
  setLink(gpu, bytes_per_ns);
}

void emulatorSetErrors(int fault, int driver_error) {
  controls().fault = fault;
  controls().driver_error = driver_error;
}

void emulatorSkipAChannel(bool skips) {
  Proxy::skipsAChannel() = skips;
}

void emulatorCounts(std::array<int64_t, 7>* counts) {
  const Controls& all = controls();
  *counts = {all.contexts,       all.driver_calls, all.driver_events,
             all.driver_streams, all.driver_waits, all.driver_queries_by_main_thread,
             all.broken_captures};
}

size_t emulatorAccountSize() {
  return accountSize();
}

/// Gives the stream, and when the entry was launched, reached, started and ended: 0 for a time that
/// has yet to be planned.
const char* emulatorAccountEntry(size_t index, std::array<int64_t, 5>* fields) {
  const Entry entry = accountEntry(index);
  const Times times = timesOf(entry.command);
  *fields = {reinterpret_cast<int64_t>(entry.stream), times.queued_ns,
             timesOf(entry.before).end_ns.value_or(0), times.start_ns.value_or(0),
             times.end_ns.value_or(0)};
  return entry.name;
}

void emulatorRelease(size_t index, int64_t at_ns) {
  release(accountEntry(index).command, at_ns);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emulator
