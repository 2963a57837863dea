#include "hook/stream_wait.h"

#include <algorithm>
#include <utility>

#include "hook/streams.h"
#include "process/fault.h"

namespace commlens {

Awaitable::Awaitable(device::Timer& timer, c10::Device device,
                     std::shared_ptr<device::TimedOp> timed_op)
    : timer(timer),
      device(device),
      timed_op(std::move(timed_op)),
      end_is_timed(this->timed_op->end && this->timed_op->end->timed()) {}

Awaitable::~Awaitable() {
  if (!timed_op->ended()) {
    contained([&] { timer.drop(timed_op); });
  }
}

StreamWait::StreamWait(std::span<const AwaitablePtr> ops) {
  device::Timer& timer = ops.back()->timer;
  const c10::Stream stream = currentStream(ops.back()->device);
  wait_.exposed = isComputeStream(stream);
  for (const AwaitablePtr& op : ops) {
    op->timed_op->report({.stage = record::Stage::kWaited});
    if (op->timed_op->ended() || &op->timer != &timer) {
      continue;
    }
    if (!wait_.exposed) {
      putOnSideStream(stream, op->timed_op);
    }
    if (op->waited.test_and_set()) {
      awaitOps(stream, {.by_stream = {{stream.id(), op->timed_op}}});
    } else if (wait_.exposed || !op->end_is_timed) {
      ops_.push_back(op);
    }
  }
  if (!ops_.empty()) {
    wait_.before = tryRecordEvent(timer, stream);
  }
  for (const AwaitablePtr& op : ops_) {
    op->timed_op->awaited = op->timed_op->awaited || wait_.exposed;
  }
  if (wait_.before && std::ranges::all_of(ops_, &Awaitable::end_is_timed)) {
    post();
  }
}

void StreamWait::end() {
  if (wait_.before && !ops_.empty()) {
    const auto role = wait_.exposed ? device::StreamRole::kCompute : device::StreamRole::kSide;
    wait_.after = ops_.back()->timer.recordEvent(wait_.before->stream, role);
    if (wait_.after) {
      post();
    }
  }
}

void StreamWait::post() {
  for (const AwaitablePtr& op : ops_) {
    wait_.for_this_op = op == ops_.back();
    op->timer.addWait(op->timed_op, wait_);
  }
  ops_.clear();
}

}  // namespace commlens
