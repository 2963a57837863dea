#include "hook/phases.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <utility>

#include "hook/streams.h"
#include "hook/timers.h"
#include "process/activity.h"
#include "process/fault.h"
#include "process/ranges.h"
#include "process/recorder.h"
#include "process/step_edges.h"
#include "process/threads.h"
#include "record/clock.h"

namespace commlens {
namespace {

using record::Phase;

struct PhaseThread {
  std::optional<PhaseBoundary> last_end;
  std::optional<PhaseBoundary> fsdp_forward;
  bool forward_is_named = false;  // since the last backward pass
  int nested_backwards = 0;
  std::optional<record::SummaryBody> summary;
};

thread_local PhaseThread phase_thread;
std::atomic<uint32_t> optimizer_steps = 0;

PhaseBoundary boundaryHere() {
  PhaseBoundary boundary{.ns = record::nowNs(), .autograd_nodes = at::sequence_number::peek()};
  if (const std::optional<c10::Stream> stream = streamOfLatestGpu()) {
    boundary.on_gpu = true;
    boundary.timer = timerFor(stream->device_index());
    if (boundary.timer != nullptr) {
      boundary.event = tryRecordEvent(*boundary.timer, *stream, device::Precision::kPolled);
    }
  }
  return boundary;
}

/// Calls `write` with the record, at once or when the stream has come to the boundary.
template <typename Write>
void whenPassed(const PhaseBoundary& boundary, Write write) {
  const auto call = [write = std::move(write)] {
    if (record::Writer* writer = Recorder::get().writerIfMade()) {
      write(*writer);
    }
  };
  boundary.event ? boundary.timer->whenReached(boundary.event, call) : call();
}

void keepPhase(Phase phase, const PhaseBoundary& start, const PhaseBoundary& end, bool implied) {
  const record::PhaseBody on_host{.start_ns = start.ns,
                                  .end_ns = end.ns,
                                  .thread = thisThread().id,
                                  .step = optimizer_steps,
                                  .phase = phase,
                                  .implied = implied};
  const bool is_timed = start.event && end.event && start.timer == end.timer;
  whenPassed(is_timed ? end : PhaseBoundary{}, [on_host, from = is_timed ? start.event : nullptr,
                                                to = end.event](record::Writer& writer) {
    record::PhaseBody body = on_host;
    if (from && from->ns && to->ns) {
      body.device_start_ns = *from->ns;
      body.device_end_ns = std::max(to->nsAfter(from.get()), *from->ns);
    }
    writer.addPhase(body);
  });
}

/// The host's time says nothing of a GPU's step, so there an edge without an event is left out.
void keepStepEdge(uint64_t number, const PhaseBoundary& end, bool is_marked) {
  if (!Recorder::get().enabled() || (!end.event && (end.on_gpu || gpuOpsLaunched() > 0))) {
    return;
  }
  whenPassed(end, [=, thread = thisThread().id](record::Writer& writer) {
    if (!end.event || end.event->ns) {
      writer.addStepEdge({.number = number,
                          .host_ns = end.ns,
                          .device_ns = end.event ? end.event->ns : std::nullopt,
                          .thread = thread,
                          .is_marked = is_marked});
    }
  });
}

void keepSummary(record::SummaryBody summary, const PhaseBoundary& end) {
  if (const std::optional<uint64_t> edge = edgeAtOptimizerStep(summary.optimizer)) {
    keepStepEdge(*edge, end, /*is_marked=*/false);
  }
  const uint64_t step = optimizer_steps++;
  record::Writer* made = Recorder::get().writerIfMade();
  if (made == nullptr || !Recorder::get().enabled()) {
    return;
  }
  made->sumLaunches(summary);
  summary.end_ns = end.ns;
  const uint64_t round = optimizerRounds();
  const int32_t thread = thisThread().id;
  whenPassed(end, [=, event = end.event, on_gpu = end.on_gpu](record::Writer& writer) {
    record::SummaryBody body = summary;
    const std::optional<int64_t> device_ns = event ? event->ns : std::nullopt;
    body.end_ns = device_ns.value_or(body.end_ns);
    body.blocked_ns = on_gpu && !device_ns ? -1 : 0;
    writer.addSummary(step, body, round, thread);
  });
}

void markBackward(bool is_open) {
  if (record::Writer* writer = Recorder::get().writerIfMade()) {
    writer->markBackward(is_open);
  }
}

/// The forward pass of a job that names none is all since the last phase, if that built a graph.
void endUnnamedForward(Phase next, const PhaseBoundary& boundary) {
  PhaseThread& thread = phase_thread;
  if (const std::optional<PhaseBoundary> start = std::exchange(thread.fsdp_forward, std::nullopt)) {
    keepPhase(Phase::kForward, *start, boundary, /*implied=*/true);
  } else if (next == Phase::kBackward && !thread.forward_is_named && thread.last_end &&
             thread.last_end->autograd_nodes != boundary.autograd_nodes) {
    keepPhase(Phase::kForward, *thread.last_end, boundary, /*implied=*/true);
  }
}

}  // namespace

OpenPhase::OpenPhase(Phase phase) : phase_(phase) {
  // An optimizer that wraps another steps once.
  if ((phase == Phase::kOptimizer && openOptimizerSteps() > 1) || !mayKeepPhase()) {
    return;
  }
  start_ = boundaryHere();
  endUnnamedForward(phase, *start_);
}

void OpenPhase::close() const {
  PhaseThread& thread = phase_thread;
  const bool ends_step = phase_ == Phase::kOptimizer && openOptimizerSteps() <= 1;
  if (phase_ != Phase::kData) {
    thread.forward_is_named = phase_ == Phase::kForward;
  }
  if (start_ || ends_step) {
    thread.last_end = boundaryHere();
    if (start_) {
      keepPhase(phase_, *start_, *thread.last_end, /*implied=*/false);
    }
    if (ends_step) {
      const auto summary = std::exchange(thread.summary, std::nullopt);
      keepSummary(summary.value_or(record::SummaryBody{.updated_bytes = -1}), *thread.last_end);
    }
  } else if (phase_ != Phase::kOptimizer) {
    thread.last_end.reset();
  }
}

void beginFsdpForward() {
  if (mayKeepPhase()) {
    const PhaseBoundary boundary = boundaryHere();
    endUnnamedForward(Phase::kForward, boundary);
    phase_thread.fsdp_forward = boundary;
  }
  phase_thread.forward_is_named = true;
}

void endFsdpForward() {
  if (const std::optional<PhaseBoundary> start =
          std::exchange(phase_thread.fsdp_forward, std::nullopt)) {
    phase_thread.last_end = boundaryHere();
    keepPhase(Phase::kForward, *start, *phase_thread.last_end, /*implied=*/false);
  }
}

BackwardScope::BackwardScope(bool accumulates)
    : nested_(torch::autograd::get_current_graph_task_id() >= 0), accumulates_(accumulates) {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  phase_thread.nested_backwards += static_cast<int>(nested_);
  // torch.compile traces a backward pass by running it on fake tensors.
  if (!nested_ && !TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE)) {
    countBackward();
    contained([&] {
      phase_.emplace(Phase::kBackward);
      if (accumulates_) {
        markBackward(/*is_open=*/true);
      }
    });
  }
}

BackwardScope::~BackwardScope() {
  phase_thread.nested_backwards -= static_cast<int>(nested_);
  if (phase_) {
    contained([&] {
      if (accumulates_) {
        markBackward(/*is_open=*/false);
      }
      phase_->close();
    });
  }
}

bool isInNestedBackward() {
  return phase_thread.nested_backwards > 0;
}

void summariseStep(uint32_t optimizer, int64_t updated_bytes) {
  const record::SummaryBody summary{.updated_bytes = updated_bytes, .optimizer = optimizer};
  if (openOptimizerSteps() > 0) {
    phase_thread.summary = summary;
    return;
  }
  phase_thread.last_end = boundaryHere();
  keepSummary(summary, *phase_thread.last_end);
}

void markStep() {
  // The boundary comes first, so that it is in the sample of steps if this step is.
  contained([] {
    keepStepEdge(nextEdge(), Recorder::get().enabled() ? boundaryHere() : PhaseBoundary{},
                 /*is_marked=*/true);
  });
  Recorder::get().endStep();
}

}  // namespace commlens
