#include "hook/span.h"

#include <algorithm>
#include <atomic>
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

std::atomic<bool> rows_wanted = true;

// Not USER_SCOPE, which the profiler mirrors on the GPU's timeline, counting device time twice.
constexpr auto kSpanScope = at::RecordScope::FUNCTION;

std::string rowName(const Description& description) {
  const record::Call& call = *description.launch.call;
  // It ends in the group, or a script that sums the rows ending in "gloo:all_reduce" would count
  // it.
  std::string name = c10::str("commlens::", call.backend, ":", call.op, " [",
                              description.group->fields().label, "]");
  // The trace calls a row "unknown" if its name isn't ASCII.
  name = traceText(name);
  std::erase_if(name, [](unsigned char byte) { return byte >> 6 == 0b10; });
  std::ranges::replace_if(name, [](unsigned char byte) { return byte >= 0x80; }, '?');
  return name;
}

}  // namespace

std::optional<at::StepCallbacks> Span::profilers() {
  auto callbacks = at::getStepCallbacksUnlessEmpty(kSpanScope);
  if (callbacks && !rows_wanted) {
    callbacks.reset();
  }
  return callbacks;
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
      span->function_->_setAsync();
    }
    span->function_->before(rowName(description), &values, &span->args_.values());
  }
  return span;
}

Span::Span(const Description& description, at::StepCallbacks callbacks)
    : function_(std::make_unique<at::RecordFunction>(std::move(callbacks))), args_(description) {}

Span::~Span() {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  if (spanBoard().attached.erase(this) > 0) {
    detach();
  }
}

void Span::update(const record::Update& update) {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  if (isOpen()) {
    if (update.status) {
      end();
    }
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): an open span has its profiler
    profiler_->unlessStopping([&] { args_.update(update); });
  }
}

void Span::leave() {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  if (isOpen()) {
    end();
  }
}

bool Span::isOpen() {
  return spanBoard().attached.contains(this) && profiler_ && !profiler_->stopped();
}

void Span::end() {
  if (function_ && profiler_) {
    const c10::DebugInfoGuard guard(profiler_->debugInfo());
    function_.reset();
  }
}

void Span::detach() {
  if (profiler_ && profiler_->stopped()) {
    // Its destructor would end the row, in memory that the profiler has freed.
    std::ignore = function_.release();
  }
  end();
  profiler_.reset();
}

void setProfilerRows(bool on) {
  rows_wanted = on;
}

void closeSpans() {
  settleDevices();
  const std::scoped_lock lock(forkSafeMutex<Span>());
  ++spanBoard().closed;
  for (Span* span : std::exchange(spanBoard().attached, {})) {
    span->detach();
  }
}

void reopenSpans() {
  const std::scoped_lock lock(forkSafeMutex<Span>());
  --spanBoard().closed;
}

}  // namespace commlens
