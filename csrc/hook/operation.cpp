#include "hook/operation.h"

#include <torch/csrc/autograd/graph_task.h>

#include <string>

#include "process/caller.h"
#include "process/fault.h"
#include "process/recorder.h"
#include "record/clock.h"

namespace commlens {
namespace {

std::shared_ptr<const Label> regionFor(const Arguments& arguments) {
  // On a device, autograd runs the backward pass on threads of its own.
  const bool for_another_thread = !threadRegion() && arguments.device() != c10::Device(c10::kCPU) &&
                                  torch::autograd::get_current_graph_task_id() != -1;
  return for_another_thread ? latestRegion() : threadRegion();
}

}  // namespace

std::string errorText(const std::exception_ptr& error) {
  try {
    if (error) {
      std::rethrow_exception(error);
    }
    return "aborted";
  } catch (const c10::Error& torch_error) {
    return torch_error.what_without_backtrace();  // what() would symbolise a stack first
  } catch (const std::exception& other) {
    return other.what();
  } catch (...) {
    return "unknown error";
  }
}

Operation::Operation(const Route& route, const Arguments& arguments)
    : group_(route.group),
      counter_(arguments.counter()),
      any_source_(arguments.anySource()),
      async_op_(arguments.asyncOp()),
      seq_(any_source_ ? std::nullopt : group_->takeSeq(counter_)) {}

Operation::~Operation() {
  if (!succeeded_) {
    update({.let_go = true});
  }
}

void Operation::begin(const Route& route, const Arguments& arguments, record::Timing timing,
                      Dispatch* dispatch) {
  Recorder& recorder = Recorder::get();
  record::Writer& writer = recorder.writer();
  const Caller caller = findCaller();
  const std::shared_ptr<const Label> region = regionFor(arguments);
  if (counter_.lane != Lane::kCollective) {
    async_op_ = !caller.blocking_p2p;
  }

  thread_local record::Call call;
  arguments.describe(route, call);
  call.async_op = async_op_;
  const Description description{
      .launch = {.call = &call,
                 .group = &group_->packed(),
                 .site = caller.site != nullptr ? &caller.site->packed : nullptr,
                 .region = region ? &region->packed : nullptr,
                 .launch_ns = record::nowNs(),
                 .seq = seq_,
                 .step = recorder.steps(),
                 .timing = timing},
      .group = group_.get(),
      .site = caller.site,
      .region = region.get(),
      .any_source = any_source_};
  ticket_ = writer.begin(description.launch);
  writer_ = &writer;
  if (dispatch != nullptr) {
    dispatch->event = ticket_;
    dispatch->launch = description.launch;
    dispatch->region = region;
  }
  span_ = Span::begin(description, arguments.inputs());
}

void Operation::endSpan() {
  if (span_) {
    span_->leave();
  }
}

void Operation::update(const record::Update& update) noexcept {
  contained([&] {
    if (writer_ != nullptr) {
      writer_->update(ticket_, update);
    }
    if (span_) {
      span_->update(update);
    }
  });
}

void Operation::succeed(record::Update update, std::optional<int64_t> source) noexcept {
  update.status = record::Status::kOk;
  if (source && !numbered_.test_and_set()) {
    update.source = group_->globalRank(source);
    contained([&] {
      update.seq = group_->takeSeq({.lane = Lane::kRecv, .peer = *source, .tag = counter_.tag});
    });
  }
  this->update(update);
  // Only now, so that whoever sees this also finds the event finished.
  succeeded_ = true;
}

void Operation::fail(record::Update update, const std::exception_ptr& error) noexcept {
  contained([&] {
    const std::string text = errorText(error);
    update.status = record::Status::kFailed;
    update.error = text;
    this->update(update);
  });
}

void Operation::returnSeq() noexcept {
  contained([&] {
    if (seq_ && group_->returnSeq(counter_, *seq_)) {
      update({.withdraw_seq = true});
    }
  });
}

}  // namespace commlens
