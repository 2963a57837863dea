#include "hook/device_completion.h"

#include <utility>

#include "hook/device_work.h"
#include "hook/streams.h"
#include "hook/timers.h"
#include "process/fault.h"
#include "record/clock.h"

namespace commlens {
namespace {

/// The ops of a batch all wait for its outermost end, and then run as one kernel.
struct Batch {
  uint64_t depth = 0;
  const c10d::ProcessGroup* process_group = nullptr;
  std::optional<DeviceLaunch> launch;
};

thread_local Batch open_batch;

/// Passes what the timer finds on to the events of its ops.
class TimedOperations final : public device::TimedOp {
 public:
  explicit TimedOperations(Operations operations) : operations_(std::move(operations)) {
    report = [this](const record::Update& update) {
      for (const auto& operation : operations_) {
        operation->update(update);
      }
    };
  }

 private:
  Operations operations_;
};

/// Whether we will know when the op is put on a stream.
bool launchIsVisible(const Route& route, const Arguments& arguments) {
  if (open_batch.depth == 0 || openNcclGroups() > open_batch.depth) {
    return openNcclGroups() == 0;
  }
  return open_batch.depth == 1 && open_batch.process_group == &arguments.processGroup() &&
         (route.traits.batches_collectives ||
          arguments.sequenceKey().kind != SequenceKind::kCollective);
}

/// Whether sends and recvs run apart from the stream of the group's collectives.
bool messagesHaveOwnStreams(const Route& route, const Arguments& arguments) {
  const P2pStream stream = route.traits.p2p_stream;
  return stream == P2pStream::kPerPeerUnlessBound ? !arguments.processGroup().getBoundDeviceId()
                                                  : stream == P2pStream::kPerPeer;
}

}  // namespace

std::optional<DeviceLaunch> DeviceLaunch::prepare(const Route& route, const Arguments& arguments,
                                                  c10::Stream stream) {
  const bool healthy = route.communicator && !route.communicator->failed();
  device::Timer* timer = healthy ? timerFor(stream.device_index()) : nullptr;
  if (timer == nullptr || !launchIsVisible(route, arguments) ||
      !timer->canRecordOn(nativeHandle(stream))) {
    return std::nullopt;
  }
  return DeviceLaunch(route, arguments, *timer, stream);
}

DeviceLaunch::DeviceLaunch(const Route& route, const Arguments& arguments, device::Timer& timer,
                           c10::Stream stream)
    : timer_(&timer),
      stream_(stream),
      communicator_(route.communicator),
      sequence_key_(arguments.sequenceKey().peer),
      has_messages_(arguments.sequenceKey().kind != SequenceKind::kCollective),
      seeks_stream_(arguments.asyncOp() && !has_messages_ && open_batch.depth == 0 &&
                    !communicator_->ownStream()) {
  if (!has_messages_ || open_batch.depth > 0 || !messagesHaveOwnStreams(route, arguments)) {
    sequence_key_ = device::TimedOp::kCollectives;
  }
}

void DeviceLaunch::recordReady() {
  ready_ = timer_->recordEvent(nativeHandle(stream_), roleOf(stream_));
  if (seeks_stream_) {
    finder_ = std::make_unique<StreamFinder>(stream_);
  }
}

void DeviceLaunch::follow(const OperationPtr& operation, WorkPtr& work) && {
  if (finder_) {
    const c10::Stream found = StreamFinder::found().value_or(stream_);
    finder_.reset();
    const bool trusted = work && kindOf(*work) == WorkKind::kClassic && found != stream_;
    communicator_->setOwnStream(
        {.gpu = found.device_index(),
         .stream = trusted ? std::optional(nativeHandle(found)) : std::nullopt});
  }
  operation->endSpan();
  operations_.push_back(operation);
  synchronous_ = !operation->asyncOp() && (!has_messages_ || open_batch.depth == 0);
  if (open_batch.depth > 0) {
    if (open_batch.launch) {
      absorb(std::move(*open_batch.launch));
    }
    open_batch.launch = std::move(*this);
  } else {
    work = submit(work);
  }
}

void DeviceLaunch::absorb(DeviceLaunch earlier) {
  has_messages_ |= earlier.has_messages_;
  synchronous_ &= earlier.synchronous_;
  earlier.operations_.push_back(std::move(operations_.front()));
  operations_ = std::move(earlier.operations_);
}

/// Null for a send or recv. One of those can wait for what this rank has yet to compute, and a
/// timed event behind it could hold up that very work.
device::CudaEventPtr DeviceLaunch::recordEnd(const WorkPtr& work) {
  if (has_messages_) {
    return nullptr;
  }
  if (synchronous_) {
    return timer_->recordEvent(nativeHandle(stream_), roleOf(stream_));
  }
  const auto own = work ? communicator_->ownStream() : std::nullopt;
  return own && own->stream && own->gpu == stream_.device_index()
             ? timer_->recordEvent(*own->stream, device::StreamRole::kGroup)
             : nullptr;
}

WorkPtr DeviceLaunch::submit(WorkPtr work) {
  bool submitted = false;
  contained([&] {
    const std::shared_ptr<device::TimedOp> timed_op =
        std::allocate_shared<TimedOperations>(PoolAllocator<TimedOperations>(), operations_);
    timed_op->ready = std::move(ready_);
    timed_op->end = timed_op->ready ? recordEnd(work) : nullptr;
    if (!timed_op->ready || (!timed_op->end && !work)) {
      return;
    }
    timed_op->communicator = communicator_;
    timed_op->sequence_key = sequence_key_;
    timed_op->timer = timer_;
    timed_op->launch_ns = record::nowNs();
    timed_op->blocking = synchronous_ && isComputeStream(stream_);
    timed_op->report({.stage = synchronous_ ? record::Stage::kWaited : record::Stage::kUnwaited});
    if (work) {
      work = c10::make_intrusive<DeviceWork>(
          work,
          std::allocate_shared<Awaitable>(PoolAllocator<Awaitable>(), *timer_, stream_.device(),
                                          timed_op),
          /*needs_watchdog=*/!timed_op->end && !has_messages_);
    }
    timer_->follow(timed_op);
    submitted = true;
    if (synchronous_ && !isComputeStream(stream_)) {
      putOnSideStream(stream_, timed_op);
    }
  });
  if (!submitted) {
    for (const auto& operation : operations_) {
      operation->succeed({.timing = record::Timing::kLaunch, .stage = operation->unwatchedStage()});
    }
  }
  return work;
}

void beginBatch(const c10d::ProcessGroup& process_group) {
  if (open_batch.depth++ == 0) {
    open_batch.process_group = &process_group;
  }
}

WorkPtr endBatch(WorkPtr work, const std::optional<std::string>& error) {
  open_batch.depth -= open_batch.depth > 0 ? 1 : 0;
  if (open_batch.depth > 0) {
    return work;
  }
  std::optional<DeviceLaunch> launch = std::exchange(open_batch.launch, std::nullopt);
  if (launch && error) {
    for (const auto& operation : launch->operations_) {
      operation->update(
          {.status = record::Status::kFailed, .error = *error, .stage = record::Stage::kUnknown});
    }
  }
  return launch && !error ? launch->submit(std::move(work)) : work;
}

}  // namespace commlens
