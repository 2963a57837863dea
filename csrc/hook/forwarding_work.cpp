#include "hook/forwarding_work.h"

#include <utility>

#include "hook/fault.h"
#include "record/clock.h"

namespace commlens {
namespace {

record::Update endOfWait() {
  const int64_t now_ns = record::nowNs();
  return {.end_ns = now_ns, .blocked_end_ns = now_ns};
}

}  // namespace

void endFromFuture(Operation& operation, const c10::ivalue::Future& future) {
  record::Update update{.end_ns = record::nowNs()};
  if (!operation.asyncOp()) {
    update.blocked_end_ns = update.end_ns;
  }
  if (const std::exception_ptr error = future.exception_ptr()) {
    operation.fail(update, error);
  } else {
    operation.succeed(update);
  }
}

ForwardingWork::ForwardingWork(c10::intrusive_ptr<c10d::Work> work,
                               std::shared_ptr<Operation> operation)
    : c10d::Work(-1, work->retrieveOpType()),
      work_(std::move(work)),
      operation_(std::move(operation)) {}

bool ForwardingWork::wait(std::chrono::milliseconds timeout) {
  // A wait for an op that is over blocks nobody.
  const bool blocks = !operation_->succeeded();
  if (blocks) {
    operation_->update({.blocked_start_ns = record::nowNs()});
  }
  bool completed = false;
  try {
    completed = work_->wait(timeout);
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
  unregister();
  return completed;
}

bool ForwardingWork::isCompleted() {
  const bool completed = work_->isCompleted();
  if (completed && !operation_->succeeded()) {
    contained([&] {
      const record::Update update{.end_ns = record::nowNs()};
      if (work_->isSuccess()) {
        succeed(update);
      } else {
        operation_->fail(update, work_->exception());
      }
    });
  }
  return completed;
}

void ForwardingWork::succeed(const record::Update& update) {
  contained([&] {
    operation_->succeed(
        update, operation_->anySource() ? std::optional(work_->sourceRank()) : std::nullopt);
  });
}

void ForwardingWork::synchronize() {
  work_->synchronize();
  unregister();
}

/// The backend's Work has just tried to unregister itself, but torch knows it by our address.
void ForwardingWork::unregister() {
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
  }
}

FuturePtr ForwardingWork::getFuture() {
  FuturePtr future = work_->getFuture();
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
