#include "nccl/request.h"

#include <deque>
#include <utility>

#include "process/dispatch.h"
#include "process/recorder.h"
#include "process/threads.h"
#include "record/clock.h"

namespace commlens::nccl {
namespace {

/// A send or recv that made no call while it was dispatched: nccl2 saves a batch's for its end.
struct Deferred {
  std::shared_ptr<const Group> group;
  record::Ticket event;
  std::string_view op;
  int64_t bytes;
  std::optional<int64_t> peer;
};

struct CallingThread {
  static constexpr size_t kMaxDeferred = 65'536;

  const Dispatch* dispatch = nullptr;
  std::shared_ptr<Request> request;  // the dispatch's
  std::deque<Deferred> deferred;
};

thread_local CallingThread calling;

void enterDispatch(const Dispatch& dispatch) {
  calling.dispatch = &dispatch;
  calling.request.reset();
}

void leaveDispatch() {
  const Dispatch* dispatch = std::exchange(calling.dispatch, nullptr);
  const bool called = std::exchange(calling.request, nullptr) != nullptr;
  if (called || !pluginIsOpen() || calling.deferred.size() == CallingThread::kMaxDeferred) {
    calling.deferred.clear();
  } else if (dispatch != nullptr && dispatch->event && dispatch->launch.call->tag) {
    const record::Call& call = *dispatch->launch.call;
    calling.deferred.push_back({.group = dispatch->group,
                                .event = *dispatch->event,
                                .op = call.op,
                                .bytes = call.bytes,
                                .peer = call.peer});
  }
}

template <typename T>
std::optional<T> copyOf(const T* value) {
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

}  // namespace

void Request::watch() {
  static constexpr DispatchWatcher kWatcher{.enter = enterDispatch, .leave = leaveDispatch};
  watchDispatches(kWatcher);
}

std::shared_ptr<Request> Request::current(const std::shared_ptr<Comm>& comm, std::string_view op,
                                          int64_t bytes, bool captured) {
  if (calling.request) {
    return calling.request;
  }
  auto request = std::make_shared<Request>();
  request->comm_ = comm;
  request->captured_ = captured;

  if (const Dispatch* dispatch = calling.dispatch) {
    request->from_c10d_ = true;
    request->event_ = dispatch->event;
    comm->adopt(*dispatch->group, dispatch->event ? dispatch->launch.call->peer : std::nullopt);
    if (captured && dispatch->event) {
      request->call_ = std::make_unique<record::KeptCall>(*dispatch->launch.call);
      request->keepContext(dispatch->launch);
    }
    return calling.request = request;
  }

  std::deque<Deferred>& deferred = calling.deferred;
  if (!deferred.empty() && deferred.front().op == op && deferred.front().bytes == bytes) {
    request->from_c10d_ = true;
    request->event_ = deferred.front().event;
    comm->adopt(*deferred.front().group, deferred.front().peer);
    deferred.pop_front();
  } else {
    deferred.clear();
  }
  if (captured || !request->from_c10d_) {
    const Caller caller = findCaller();
    request->keepContext({.site = packedOf(caller.site),
                          .stack = caller.stack,
                          .thread = &thisThread().name().packed,
                          .region = packedOf(thisThread().region.get())});
  }
  return request;
}

void Request::keepContext(const record::Launch& launch) {
  site_ = copyOf(launch.site);
  stack_ = copyOf(launch.stack);
  thread_ = copyOf(launch.thread);
  module_ = copyOf(launch.module);
  region_ = copyOf(launch.region);
}

std::shared_ptr<Run> Request::runFor(const Task& task, uint64_t nth) {
  if (nth > runs_) {
    runs_ = nth;
    if (captured_ || !from_c10d_) {
      run_ = beginEvent(task);
    } else if (event_) {
      run_ = std::make_shared<Run>(comm_, *event_, /*owns_event=*/false);
    }
  }
  return run_;
}

std::shared_ptr<Run> Request::beginEvent(const Task& task) {
  record::Call call = call_ ? call_->call() : task.call;
  call.origin = captured_ ? record::Origin::kGraph : record::Origin::kNccl;
  // An all-to-all is sends and recvs to NCCL.
  const bool message = call.op == "send" || call.op == "recv";
  const std::optional<uint64_t> seq = comm_->takeSeq(message ? task.sequence_key : SequenceKey{});

  Recorder& recorder = Recorder::get();
  if (!recorder.enabled()) {
    return nullptr;
  }
  const record::Ticket event = recorder.writer().begin({.call = &call,
                                                        .group = &comm_->packed(),
                                                        .site = site_ ? &*site_ : nullptr,
                                                        .stack = stack_ ? &*stack_ : nullptr,
                                                        .thread = thread_ ? &*thread_ : nullptr,
                                                        .module = module_ ? &*module_ : nullptr,
                                                        .region = region_ ? &*region_ : nullptr,
                                                        .launch_ns = record::nowNs(),
                                                        .seq = seq,
                                                        .step = recorder.steps()});
  return std::make_shared<Run>(comm_, event, /*owns_event=*/true);
}

}  // namespace commlens::nccl
