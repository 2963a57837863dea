#include "hook/operation.h"

#include <torch/csrc/autograd/graph_task.h>

#include <string>

#include "process/caller.h"
#include "process/fault.h"
#include "process/ranges.h"
#include "process/recorder.h"
#include "process/threads.h"
#include "record/clock.h"

namespace commlens {
namespace {

std::shared_ptr<const Label> regionFor(const ThisThread& thread, const Arguments& arguments,
                                       int64_t backward) {
  // On a device, autograd runs the backward pass on threads of its own.
  const bool for_another_thread =
      backward != kNoBackward && !thread.region && arguments.device() != c10::Device(c10::kCPU);
  return for_another_thread ? latestRegion() : thread.region;
}

/// The group and the device settle the route.
uint64_t fingerprintOf(const record::Launch& launch, const Arguments& arguments, bool async_op,
                       std::optional<int64_t> stream, const record::Exception* exception) {
  record::Fingerprint fingerprint;
  fingerprint.add(launch.context());
  fingerprint.add(static_cast<uint64_t>(async_op) | static_cast<uint64_t>(stream.value_or(0)) << 1);
  arguments.addTo(fingerprint);
  if (exception != nullptr) {
    fingerprint.add(std::hash<std::string>{}(exception->type));
    fingerprint.add(std::hash<std::optional<std::string>>{}(exception->site));
    fingerprint.add(std::hash<std::optional<std::string>>{}(exception->function));
  }
  return fingerprint.value();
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
    : unnumbered_in_(arguments.anySource() ? route.group : nullptr),
      tag_(arguments.sequenceKey().tag),
      async_op_(arguments.asyncOp()) {}

Operation::~Operation() {
  if (!succeeded_) {
    update({.let_go = true});
  }
}

[[gnu::hot]] void Operation::begin(const Route& route, const Arguments& arguments,
                                   std::optional<uint64_t> seq, record::Timing timing,
                                   Dispatch* dispatch, std::optional<int64_t> stream) {
  Recorder& recorder = Recorder::get();
  record::Writer& writer = recorder.writer();
  const int64_t backward = torch::autograd::get_current_graph_task_id();
  const Caller caller = findCaller(backward);
  ThisThread& thread = thisThread();
  const std::shared_ptr<const Label> region = regionFor(thread, arguments, backward);
  if (arguments.sequenceKey().kind != SequenceKind::kCollective) {
    async_op_ = !caller.blocking_p2p;
  }
  record::Launch launch{.group = &route.group->packed(),
                        .site = packedOf(caller.site),
                        .stack = caller.stack,
                        .thread = &thread.name().packed,
                        .module = thread.module ? &thread.module->packed : nullptr,
                        .region = packedOf(region.get()),
                        .launch_ns = record::nowNs(),
                        .seq = seq,
                        .step = recorder.steps(),
                        .forward_passes = forwardPasses(),
                        .timing = timing,
                        .in_background = backward == kNoBackward && !thread.runs_steps};
  // On the host, a synchronous op is blocked from its launch, in the dispatch or just after it.
  launch.stage =
      launch.onHost() && !async_op_ ? record::Stage::kWaited : record::Stage::kDispatching;
  launch.fingerprint = fingerprintOf(launch, arguments, async_op_, stream, caller.exception);

  auto profilers = Span::profilers();
  if (!profilers && (dispatch == nullptr || !pluginIsOpen()) && writer.repeat(launch, ticket_)) {
    writer_ = &writer;
    return;
  }
  thread_local record::Call call;
  arguments.describe(route, call);
  call.async_op = async_op_;
  call.stream = stream;
  call.exception = caller.exception;
  launch.call = &call;
  ticket_ = writer.begin(launch);
  writer_ = &writer;
  if (dispatch != nullptr) {
    dispatch->event = ticket_;
    dispatch->launch = launch;
    dispatch->region = region;
  }
  if (profilers) {
    const Description description{.launch = launch,
                                  .group = route.group.get(),
                                  .site = caller.site,
                                  .region = region.get(),
                                  .any_source = anySource()};
    span_ = Span::begin(description, arguments.inputs(), std::move(*profilers));
  }
}

void Operation::endSpan() {
  if (span_) {
    span_->leave();
  }
}

[[gnu::hot]] void Operation::update(const record::Update& update) noexcept {
  contained([&] {
    if (writer_ != nullptr) {
      if (update.ready_ns) {
        writer_->noteReady(ticket_.number, *update.ready_ns);
      }
      writer_->update(ticket_, update);
    }
    if (span_) {
      span_->update(update);
    }
  });
}

[[gnu::hot]] void Operation::succeed(record::Update update,
                                     std::optional<int64_t> source) noexcept {
  update.status = record::Status::kOk;
  if (source && !numbered_.test_and_set()) {
    update.source = unnumbered_in_->globalRank(source);
    contained([&] {
      update.seq =
          unnumbered_in_->takeSeq({.kind = SequenceKind::kRecv, .peer = *source, .tag = tag_});
    });
  }
  this->update(update);
  noteSuccess(update.end_ns.value_or(0));
}

void Operation::noteSuccess(int64_t end_ns) {
  if (endNs() == 0) {  // as in the record, the first end stands
    end_ns_.store(end_ns, std::memory_order_relaxed);
  }
  // Only now, so that whoever sees this also finds the event finished.
  succeeded_.store(true, std::memory_order_release);
}

[[gnu::hot]] void Operation::succeedNow() noexcept {
  const int64_t now_ns = record::nowNs();
  if (writer_ == nullptr || span_) {
    succeed({.end_ns = now_ns, .blocked_end_ns = async_op_ ? std::nullopt : std::optional(now_ns)});
    return;
  }
  contained([&] { writer_->succeed(ticket_, now_ns, /*was_blocking=*/!async_op_); });
  noteSuccess(now_ns);
}

void Operation::fail(record::Update update, const std::exception_ptr& error) noexcept {
  contained([&] {
    const std::string text = errorText(error);
    update.status = record::Status::kFailed;
    update.error = text;
    this->update(update);
  });
}

}  // namespace commlens
