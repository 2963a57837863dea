#include "hook/range_callback.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <memory>

#include "hook/dispatch_key.h"
#include "hook/hook.h"
#include "hook/phases.h"
#include "hook/streams.h"
#include "process/caller.h"
#include "process/fault.h"
#include "process/ranges.h"
#include "process/recorder.h"

namespace commlens {
namespace {

struct RangeContext final : at::ObserverContext {
  using Role = OpenRange::Role;

  explicit RangeContext(std::string_view name) : range(name) {
    if (range.role() != Role::kOther && range.role() != Role::kLoader) {
      declareComputing();
    }
    switch (range.role()) {
      case Role::kLoader:
        phase.emplace(record::Phase::kData);
        break;
      case Role::kDdpForward:
        phase.emplace(record::Phase::kForward);
        break;
      case Role::kOptimizer:
        phase.emplace(record::Phase::kOptimizer);
        break;
      case Role::kFsdpForward:
        beginFsdpForward();
        break;
      case Role::kOther:
        break;
    }
  }

  void close(std::string_view name) const {
    if (phase) {
      phase->close();
    } else if (name == "FSDP::post_forward") {  // the root has no name
      endFsdpForward();
    }
    range.close(name, at::sequence_number::peek());
  }

  OpenRange range;
  std::optional<OpenPhase> phase;
};

std::unique_ptr<at::ObserverContext> onRangeStart(const at::RecordFunction& function) {
  std::unique_ptr<at::ObserverContext> context;
  contained([&] { context = std::make_unique<RangeContext>(function.name()); });
  return context;
}

void onRangeEnd(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context != nullptr) {
    contained([&] {
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): onRangeStart made it
      static_cast<RangeContext*>(context)->close(function.name());
    });
  }
}

/// Has the callback in place only while one range opens, which then keeps it until its end.
///
/// Were it there all the time, Gloo would open a range for each op, and copy its thread's state
/// several times: that triples what recording an op costs.
class ScopedRangeCallback {
 public:
  ScopedRangeCallback()
      : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(onRangeStart, onRangeEnd)
                                               .scopes({at::RecordScope::USER_SCOPE}))) {}
  ~ScopedRangeCallback() { at::removeCallback(handle_); }
  ScopedRangeCallback(const ScopedRangeCallback&) = delete;
  ScopedRangeCallback& operator=(const ScopedRangeCallback&) = delete;

 private:
  at::CallbackHandle handle_;
};

void openRange(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const ScopedRangeCallback callback;
  op.redispatchBoxed(keys & kAfterHook, stack);
}

}  // namespace

void listenToRanges() {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("profiler::_record_function_enter_new", "");
  TORCH_CHECK(!op.hasKernelForDispatchKey(kHookKey), "another library has hooked record_function");
  static auto* library =
      new torch::Library(torch::Library::IMPL, "profiler", kHookKey, __FILE__, __LINE__);
  library->impl("_record_function_enter_new",
                torch::CppFunction::makeFromBoxedFunction<openRange>());
}

void declareOptimizerStep(record::OptimizerStep step, int64_t updated_bytes) {
  const Recorder& recorder = Recorder::get();
  record::Writer* writer = recorder.writerIfMade();
  // An optimizer that wraps another steps once.
  if (writer != nullptr && recorder.enabled() && openOptimizerSteps() <= 1) {
    const Caller caller = findCaller();
    step.step = recorder.steps() > 0 ? recorder.steps() : optimizerRounds();
    writer->addUpdate(step, {.site = packedOf(caller.site), .stack = caller.stack});
  }
  declareComputing();
  summariseStep(step.optimizer, updated_bytes);
  noteOptimizerStep(step.optimizer, at::sequence_number::peek());
}

}  // namespace commlens
