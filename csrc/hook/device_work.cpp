#include "hook/device_work.h"

#include <utility>

#include "hook/nccl_backend.h"
#include "hook/operation.h"
#include "hook/streams.h"
#include "process/fault.h"

namespace commlens {

DeviceWork::DeviceWork(WorkPtr work, device::Timer& timer, c10::Device device,
                       std::shared_ptr<device::TimedOp> timed_op, bool ends_with_future)
    : ForwardingWork(std::move(work)),
      timer_(timer),
      device_(device),
      timed_op_(std::move(timed_op)),
      ends_with_future_(ends_with_future) {}

DeviceWork::~DeviceWork() {
  if (!timed_op_->ended()) {
    contained([&] { timer_.drop(timed_op_); });
  }
}

device::Wait DeviceWork::beginWait() {
  const c10::Stream stream = currentStream(device_);
  device::Wait marks{.exposed = isComputeStream(stream)};
  if (!marks.exposed) {
    putOnSideStream(stream, timed_op_);
  }
  if (waited_.test_and_set()) {
    awaitOps(stream, {.by_stream = {{stream.id(), timed_op_}}});
    return marks;
  }
  watchForTimeout(backendWork(), timed_op_->communicator);
  if (marks.exposed) {
    timed_op_->awaited.test_and_set();
    timed_op_->report({.future_taken = !timer_.timed()});  // a short wait then goes unseen
  }
  if (timer_.canMark(nativeHandle(stream))) {
    marks.before = timer_.mark(nativeHandle(stream));
  }
  return marks;
}

template <typename Block>
void DeviceWork::observe(const Block& block) {
  device::Wait marks;
  if (!timed_op_->ended()) {
    contained([&] { marks = beginWait(); });
  }
  try {
    block();
  } catch (const std::exception&) {
    contained([&] { timed_op_->communicator->fail(errorText(std::current_exception())); });
    throw;
  }
  if (marks.before) {
    contained([&] {
      marks.after = timer_.mark(marks.before->stream);
      if (marks.after) {
        timer_.addWait(timed_op_, std::move(marks));
      }
    });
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

FuturePtr DeviceWork::getFuture() {
  timed_op_->report({.future_taken = true});
  FuturePtr future = ForwardingWork::getFuture();
  if (future && ends_with_future_.exchange(false)) {
    contained([&] {
      const bool capturing = !timer_.canMark(nativeHandle(currentStream(device_)));
      if (const device::Event event = capturing ? nullptr : eventBehind(*future, device_)) {
        timer_.addEnd(timed_op_, timer_.markBehind(event, *timed_op_->communicator));
      }
    });
  }
  return future;
}

void DeviceWork::abort() {
  contained([&] {
    timer_.settle();
    timed_op_->communicator->fail(device::Communicator::kAborted);
  });
  ForwardingWork::abort();
}

}  // namespace commlens
