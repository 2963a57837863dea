#include "hook/device_work.h"

#include <optional>
#include <utility>

#include "hook/ddp_wait.h"
#include "hook/nccl_backend.h"
#include "hook/operation.h"
#include "hook/streams.h"
#include "process/fault.h"

namespace commlens {

DeviceWork::DeviceWork(WorkPtr work, AwaitablePtr op, bool needs_watchdog)
    : ForwardingWork(std::move(work)), op_(std::move(op)), watches_result_(needs_watchdog) {
  op_->timed_op->has_watchdog = needs_watchdog && watchResult(backendWork(), op_->timed_op);
}

DeviceWork::~DeviceWork() {
  if (!isHeeded()) {
    op_->timed_op->report({.abandoned = true});
  }
}

template <typename Block>
void DeviceWork::observe(const Block& block) {
  markHeeded();
  std::optional<StreamWait> wait;
  contained([&] {
    wait.emplace(std::span(&op_, 1));
    // ProcessGroupNCCL aborts a group whose wait() times out before that call throws.
    if (kindOf(backendWork()) == WorkKind::kClassic && !watches_result_.exchange(true)) {
      watchResult(backendWork(), op_->timed_op);
    }
  });
  try {
    block();
  } catch (const std::exception&) {
    contained([&] { op_->timed_op->communicator->fail(errorText(std::current_exception())); });
    throw;
  }
  if (wait) {
    contained([&] { wait->end(); });
  }
}

bool DeviceWork::wait(std::chrono::milliseconds timeout) {
  bool completed = false;
  observe([&] { completed = ForwardingWork::wait(timeout); });
  return completed;
}

void DeviceWork::synchronize() {
  observe([&] { ForwardingWork::synchronize(); });
}

void DeviceWork::blockCurrentStream() {
  observe([&] { ForwardingWork::blockCurrentStream(); });
}

bool DeviceWork::isCompleted() {
  const bool completed = ForwardingWork::isCompleted();
  if (completed) {
    markHeeded();
    op_->timed_op->report({.stage = record::Stage::kWaited});
  }
  return completed;
}

FuturePtr DeviceWork::getFuture() {
  markHeeded();
  op_->timed_op->report({.future_taken = true});
  contained([&] { noteFutureTaken(op_); });
  if (kindOf(backendWork()) == WorkKind::kClassic) {
    return ForwardingWork::getFuture();
  }
  // In torch 2.14, nccl2 makes the caller's stream wait here. Later it doesn't.
  device::Wait wait{.is_certain = false};
  const auto record_into = [&](device::CudaEventPtr& event) {
    contained([&] {
      const c10::Stream stream = currentStream(op_->device);
      wait.exposed = isComputeStream(stream);
      event = tryRecordEvent(op_->timer, stream);
    });
  };
  record_into(wait.before);
  FuturePtr future = ForwardingWork::getFuture();
  record_into(wait.after);
  if (wait.before && wait.after) {
    contained([&] { op_->timer.addWait(op_->timed_op, std::move(wait)); });
  }
  return future;
}

void DeviceWork::abort() {
  contained([&] {
    op_->timer.settle();
    op_->timed_op->communicator->fail(device::Communicator::kAborted);
  });
  ForwardingWork::abort();
}

}  // namespace commlens
