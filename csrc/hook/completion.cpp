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
  if (!route.followed) {
    return record::Timing::kLaunch;
  }
  return kOps.at(op_index).lane != Lane::kCollective || route.lacks_future.at(op_index)
             ? record::Timing::kObserved
             : record::Timing::kFuture;
}

void follow(const std::shared_ptr<Operation>& operation, Route& route, size_t op_index,
            c10::IValue* work) {
  if (!route.followed) {
    operation->succeed({});
    return;
  }
  auto backend_work = work != nullptr ? unbox<c10d::Work>(*work) : nullptr;
  if (!backend_work) {
    const int64_t now_ns = record::nowNs();
    operation->succeed({.timing = record::Timing::kFuture,
                        .end_ns = now_ns,
                        .blocked_start_ns = now_ns,
                        .blocked_end_ns = now_ns});
    return;
  }

  FuturePtr future;
  if (expectedTiming(route, op_index) == record::Timing::kFuture) {
    future = futureOf(*backend_work);
  }
  if (future) {
    // uses_future only sets up device streams, which a CPU future has none of.
    future->addCallback(
        [operation](c10::ivalue::Future& completed) { endFromFuture(*operation, completed); },
        /*uses_future=*/false);
  } else if (kOps.at(op_index).lane == Lane::kCollective) {
    route.lacks_future.at(op_index) = true;
    operation->update({.timing = record::Timing::kObserved});
  }
  if (!future || operation->asyncOp()) {
    *work = c10::intrusive_ptr<c10d::Work>(
        c10::make_intrusive<HostWork>(std::move(backend_work), operation));
  }
}

}  // namespace commlens
