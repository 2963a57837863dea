#include "process/step_edges.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <span>
#include <utility>

#include "process/ranges.h"
#include "process/recorder.h"
#include "process/threads.h"

namespace commlens {
namespace {

// More than take turns in any job. It ends the steps of one that makes a new optimizer for each.
constexpr size_t kMostTurns = 8;

struct EdgeThread {
  std::optional<uint64_t> round;
  std::array<uint32_t, kMostTurns> stepped{};  // the optimizers, since the last edge
  size_t turns = 0;
};

thread_local EdgeThread edge_thread;
std::atomic<uint64_t> step_edges = 0;

}  // namespace

std::optional<uint64_t> edgeAtOptimizerStep(uint32_t optimizer) {
  EdgeThread& thread = edge_thread;
  const uint64_t round = optimizerRounds();
  if (Recorder::get().steps() > 0 || std::exchange(thread.round, round) == round) {
    return std::nullopt;
  }
  const std::span stepped = std::span(thread.stepped).first(thread.turns);
  const bool is_edge =
      thread.turns % kMostTurns == 0 || std::ranges::find(stepped, optimizer) != stepped.end();
  if (is_edge) {
    thread.turns = 0;
  }
  thread.stepped[thread.turns++] = optimizer;
  return is_edge ? std::optional(nextEdge()) : std::nullopt;
}

uint64_t nextEdge() {
  thisThread().runs_steps = true;
  return step_edges++;
}

}  // namespace commlens
