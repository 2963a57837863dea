#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>

#include "hook/arguments.h"
#include "hook/trace_args.h"

namespace commlens {

/// An op's row in torch.profiler. Any thread may update or destroy it, also after its profiler
/// has stopped, provided closeSpans() ran first.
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
  void end();

  at::RecordFunction function_;
  /// The profiler's end callback finds its state here, whichever thread it runs on. Nothing else
  /// of the caller's thread-local state is kept: it holds Python objects, which need the GIL.
  std::shared_ptr<c10::ThreadLocalDebugInfo> profiler_;
  TraceArgs args_;
};

}  // namespace commlens
