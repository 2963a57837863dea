// Shows ops in torch.profiler's table and trace.
#pragma once

#include <ATen/record_function.h>

#include <memory>

#include "hook/arguments.h"
#include "hook/profiler_run.h"
#include "hook/trace_args.h"

namespace commlens {

/// An op's row in torch.profiler. Any thread may update or destroy it, also after its profiler
/// has stopped.
class Span {
 public:
  /// Null unless one is watching this thread.
  static std::optional<at::StepCallbacks> profilers();
  static std::unique_ptr<Span> begin(const Description& description, const Tensors& inputs,
                                     at::StepCallbacks profilers);

  Span(const Description& description, at::StepCallbacks callbacks);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

  /// Ends the row, whose `args` can still be updated.
  void leave();
  /// Ends the span when the update has a status.
  void update(const record::Update& update);

 private:
  friend void closeSpans();
  /// Whether the row may still be written to.
  bool isOpen();
  void end();
  void detach();

  std::unique_ptr<at::RecordFunction> function_;
  std::optional<ProfilerRun<>> profiler_{std::in_place};  // until it is detached
  TraceArgs args_;
};

}  // namespace commlens
