#include "hook/completion.h"

#include <utility>

#include "hook/host_work.h"
#include "record/clock.h"

namespace commlens {
namespace {

FuturePtr futureOf(c10d::Work& work) {
  try {
    return work.getFuture();
  } catch (const c10::Error&) {
    return {};
  }
}

}  // namespace

record::Timing expectedTiming(const Route& route, size_t op_index) {
  if (!route.completesOnHost()) {
    return record::Timing::kLaunch;
  }
  return kOps.at(op_index).sequence_kind != SequenceKind::kCollective ||
                 route.lacks_future.at(op_index)
             ? record::Timing::kObserved
             : record::Timing::kFuture;
}

[[gnu::hot]] void followOnHost(OperationPtr operation, Route& route, size_t op_index,
                               WorkPtr& work) {
  if (!route.completesOnHost()) {
    operation->succeed({.stage = operation->unwatchedStage()});
    return;
  }
  if (!work) {
    const int64_t now_ns = record::nowNs();
    operation->succeed({.timing = record::Timing::kFuture,
                        .stage = record::Stage::kWaited,
                        .end_ns = now_ns,
                        .blocked_start_ns = now_ns,
                        .blocked_end_ns = now_ns});
    return;
  }

  FuturePtr future;
  if (expectedTiming(route, op_index) == record::Timing::kFuture) {
    future = futureOf(*work);
  }
  if (!future && kOps.at(op_index).sequence_kind == SequenceKind::kCollective) {
    route.lacks_future.at(op_index) = true;
    operation->update({.timing = record::Timing::kObserved});
  }
  if (operation->asyncOp()) {
    operation->update({.stage = record::Stage::kUnwaited});
  }
  if (!future || operation->asyncOp()) {
    work = c10::make_intrusive<HostWork>(work, operation);
  }
  if (future) {
    // With a plain pointer the callback fits into its std::function. A backend completes every
    // future, if only as it shuts down. uses_future sets up device streams, and here are none.
    future->addCallback(
        [owned = operation.release()](c10::ivalue::Future& completed) {
          endFromFuture(*OperationPtr::reclaim(owned), completed);
        },
        /*uses_future=*/false);
  }
}

}  // namespace commlens
