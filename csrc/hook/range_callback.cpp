#include "hook/range_callback.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <memory>

#include "hook/dispatch_key.h"
#include "hook/hook.h"
#include "hook/streams.h"
#include "process/fault.h"
#include "process/ranges.h"

namespace commlens {
namespace {

struct RangeContext final : at::ObserverContext {
  explicit RangeContext(std::string_view name) : range(name) {
    if (range.computes()) {
      declareComputing();
    }
  }

  OpenRange range;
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
      static_cast<RangeContext*>(context)->range.close(function.name(),
                                                       at::sequence_number::peek());
    });
  }
}

/// Has the callback in place only while one range opens, which then keeps it until its end.
///
/// Were it there all the time, Gloo would open a range for each op, and copy its thread's state
/// several times: that triples what recording an op costs.
class Listening {
 public:
  Listening()
      : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(onRangeStart, onRangeEnd)
                                               .scopes({at::RecordScope::USER_SCOPE}))) {}
  ~Listening() { at::removeCallback(handle_); }
  Listening(const Listening&) = delete;
  Listening& operator=(const Listening&) = delete;

 private:
  at::CallbackHandle handle_;
};

void openRange(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Listening listening;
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

void declareOptimizerStep(uint32_t optimizer) {
  declareComputing();
  noteOptimizerStep(optimizer, at::sequence_number::peek());
}

}  // namespace commlens
