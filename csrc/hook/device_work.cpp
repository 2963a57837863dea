#include "hook/device_work.h"

#include <utility>

#include "hook/nccl_backend.h"
#include "hook/operation.h"
#include "process/fault.h"

namespace commlens {

DeviceWork::DeviceWork(WorkPtr work, device::Timer& timer, c10::Device device,
                       std::shared_ptr<device::TimedOp> timed_op)
    : ForwardingWork(std::move(work)),
      timer_(timer),
      device_(device),
      timed_op_(std::move(timed_op)) {}

DeviceWork::~DeviceWork() {
  if (!timed_op_->ended()) {
    contained([&] { timer_.drop(timed_op_); });
  }
}

template <typename Block>
void DeviceWork::observe(const Block& block) {
  device::Wait marks;
  if (!timed_op_->ended() && !waited_.test_and_set()) {
    contained([&] {
      watchForTimeout(backendWork(), timed_op_->communicator);
      if (const device::Stream stream = currentStream(device_); timer_.canMark(stream)) {
        marks.before = timer_.mark(stream);
      }
    });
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
  return ForwardingWork::getFuture();
}

void DeviceWork::abort() {
  contained([&] {
    timer_.settle();
    timed_op_->communicator->fail(device::Communicator::kAborted);
  });
  ForwardingWork::abort();
}

}  // namespace commlens
