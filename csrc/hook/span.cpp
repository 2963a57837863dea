#include "hook/span.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "hook/hook.h"
#include "process/fork.h"

namespace commlens {
namespace {

/// Guarded by forkSafeMutex<Span>().
struct SpanBoard {
  std::unordered_set<Span*> attached;  // their profiler is still running
  int closed = 0;
};

SpanBoard& spanBoard() {
  static auto* board = new SpanBoard;
  return *board;
}

// Not USER_SCOPE, which the profiler mirrors on the GPU's timeline, counting device time twice.
constexpr auto kSpanScope = at::RecordScope::FUNCTION;

std::string rowName(const Description& description) {
  const record::Call& call = *description.launch.call;
  std::string name = c10::str("commlens::", call.backend, ":", call.op);
  if (description.group->named()) {
    name += " [" + description.group->fields().label + "]";
  }
  // The trace calls a row "unknown" if its name isn't ASCII.
  name = traceText(name);
  std::erase_if(name, [](unsigned char byte) { return byte >> 6 == 0b10; });
  std::ranges::replace_if(name, [](unsigned char byte) { return byte >= 0x80; }, '?');
  return name;
}

}  // namespace

std::optional<at::StepCallbacks> Span::profilers() {
  return at::getStepCallbacksUnlessEmpty(kSpanScope);
}

std::unique_ptr<Span> Span::begin(const Description& description, const Tensors& inputs,
                                  at::StepCallbacks profilers) {
  // One by one, since the profiler leaves out the shapes of a list longer than 30.
  std::vector<c10::IValue> values;
  values.reserve(inputs.size());
  for (const at::Tensor* tensor : inputs) {
    values.emplace_back(*tensor);
  }
  auto span = std::make_unique<Span>(description, std::move(profilers));

  const std::scoped_lock lock(forkSafeMutex<Span>());
  if (spanBoard().closed == 0) {
    spanBoard().attached.insert(span.get());
    // An async row has no self time and no children, so the stock rows keep theirs. A row that
    // ends with its dispatch is their parent, and so has their kernels in its device total.
    if (description.launch.onHost()) {
      span->function_._setAsync();
    }
    span->function_.before(rowName(description), &values, &span->args_.values());
  }
  return span;
}

Span::Span(const Description& description, at::StepCallbacks callbacks)
    : function_(std::move(callbacks)),
      profiler_(c10::ThreadLocalDebugInfo::current()),
      args_(description) {}

Span::~Span() {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  if (spanBoard().attached.erase(this) > 0) {
    end();
  }
}

void Span::update(const record::Update& update) {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  if (spanBoard().attached.contains(this)) {
    if (update.status) {
      end();
    }
    args_.update(update);
  }
}

void Span::leave() {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  if (spanBoard().attached.contains(this)) {
    end();
  }
}

void Span::end() {
  const c10::DebugInfoGuard guard(std::exchange(profiler_, nullptr));
  function_.end();  // does nothing the second time
}

void closeSpans() {
  settleDevices();
  const std::scoped_lock lock(forkSafeMutex<Span>());
  ++spanBoard().closed;
  for (Span* span : std::exchange(spanBoard().attached, {})) {
    span->end();
  }
}

void reopenSpans() {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  --spanBoard().closed;
}

}  // namespace commlens
