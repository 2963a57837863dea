#include "hook/host_work.h"

#include <utility>

#include "hook/ddp_wait.h"
#include "process/fault.h"
#include "record/clock.h"

namespace commlens {
namespace {

record::Update endOfWait() {
  const int64_t now_ns = record::nowNs();
  return {.end_ns = now_ns, .blocked_end_ns = now_ns};
}

}  // namespace

[[gnu::hot]] void endFromFuture(Operation& operation, const c10::ivalue::Future& future) {
  if (const std::exception_ptr error = future.exception_ptr()) {
    operation.fail(operation.asyncOp() ? record::Update{.end_ns = record::nowNs()} : endOfWait(),
                   error);
  } else {
    operation.succeedNow();
  }
}

HostWork::HostWork(WorkPtr work, OperationPtr operation)
    : ForwardingWork(std::move(work)), operation_(std::move(operation)) {}

HostWork::~HostWork() {
  if (!isHeeded()) {
    operation_->update({.abandoned = true});
  }
}

[[gnu::hot]] bool HostWork::wait(std::chrono::milliseconds timeout) {
  markHeeded();
  // A wait for an op that is over blocks nobody.
  const bool blocks = !operation_->succeeded();
  operation_->update({.stage = record::Stage::kWaited,
                      .blocked_start_ns = blocks ? std::optional(record::nowNs()) : std::nullopt});
  bool completed = false;
  try {
    completed = ForwardingWork::wait(timeout);
  } catch (const std::exception&) {
    if (blocks) {
      operation_->fail(endOfWait(), std::current_exception());
    }
    throw;
  }
  if (blocks && completed) {
    succeed(endOfWait());
  } else if (blocks) {
    operation_->fail(endOfWait(), nullptr);
  }
  return completed;
}

bool HostWork::isCompleted() {
  const bool completed = ForwardingWork::isCompleted();
  if (completed) {
    markHeeded();
    operation_->update({.stage = record::Stage::kWaited});
  }
  if (completed && !operation_->succeeded()) {
    contained([&] {
      const record::Update update{.end_ns = record::nowNs()};
      if (isSuccess()) {
        succeed(update);
      } else {
        operation_->fail(update, exception());
      }
    });
  }
  return completed;
}

void HostWork::succeed(const record::Update& update) {
  contained([&] {
    operation_->succeed(update,
                        operation_->anySource() ? std::optional(sourceRank()) : std::nullopt);
  });
}

FuturePtr HostWork::getFuture() {
  markHeeded();
  FuturePtr future = ForwardingWork::getFuture();
  operation_->update({.future_taken = true});
  contained([&] { noteFutureTaken(operation_); });
  if (operation_->succeeded()) {
    return future;
  }
  // A future wakes its waiters before it runs its callbacks, so they would find the event still
  // pending. They get one that completes just after.
  FuturePtr after = future->createInstance(future->elementType());
  future->addCallback(
      [after, operation = operation_](c10::ivalue::Future& completed) {
        endFromFuture(*operation, completed);
        if (const std::exception_ptr error = completed.exception_ptr()) {
          after->setError(error);
        } else {
          after->markCompleted(completed.constValue());
        }
      },
      /*uses_future=*/false);
  return after;
}

}  // namespace commlens
