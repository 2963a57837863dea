#include "hook/interception.h"

#include <utility>

#include "hook/completion.h"
#include "hook/streams.h"
#include "process/activity.h"
#include "process/fault.h"
#include "process/recorder.h"
#include "record/clock.h"

namespace commlens {

[[gnu::hot]] void Interception::launch(const Arguments& arguments) {
  const auto device = arguments.device();
  if (device) {
    route_ = arguments.isSymmetric() ? findSymmetricRoute(arguments.processGroup(), device->type())
                                     : findRoute(arguments.processGroup(), device->type());
  }
  if (route_ == nullptr) {
    return;
  }
  countOp(/*on_gpu=*/device && device->is_cuda());
  op_index_ = arguments.opIndex();
  sequence_key_ = arguments.sequenceKey();
  if (!arguments.anySource()) {
    seq_ = route_->group->takeSeq(sequence_key_);
  }
  if (route_->communicator && dispatchesAreWatched()) {
    dispatch_.emplace(Dispatch{.group = route_->group});
  }
  const bool enabled = Recorder::get().enabled();
  if (enabled || arguments.anySource()) {
    operation_ = c10::make_intrusive<Operation>(*route_, arguments);
  }
  if (enabled && route_->communicator) {
    launchOnGpu(arguments);
  } else if (enabled) {
    operation_->begin(*route_, arguments, seq_, expectedTiming(*route_, op_index_));
  }
}

void Interception::launchOnGpu(const Arguments& arguments) {
  std::optional<int64_t> stream_id;
  contained([&] {
    const c10::Stream stream = currentStream(arguments.device().value_or(c10::kCUDA));
    stream_id = stream.id();
    on_device_ = DeviceLaunch::prepare(*route_, arguments, stream);
  });
  const auto timing = on_device_ ? record::Timing::kDevice : record::Timing::kLaunch;
  operation_->begin(*route_, arguments, seq_, timing, dispatch_ ? &*dispatch_ : nullptr, stream_id);
  if (on_device_) {
    on_device_->recordReady();
  }
}

[[gnu::hot]] void Interception::follow(WorkPtr& work) noexcept {
  contained([&] {
    if (on_device_) {
      std::move(*on_device_).follow(operation_, work);
    } else {
      followOnHost(std::move(operation_), *route_, op_index_, work);
    }
  });
}

/// To be called while the dispatch's exception is being handled.
void Interception::refuse(bool started) noexcept {
  record::Update update{.stage = record::Stage::kUnknown};
  // The other ranks won't have counted an op that the backend refused.
  contained([&] {
    update.withdraw_seq = !started && seq_ && route_->group->returnSeq(sequence_key_, *seq_);
  });
  if (!operation_) {
    return;
  }
  if (route_->completesOnHost()) {
    update.end_ns = record::nowNs();
    update.blocked_end_ns = operation_->asyncOp() ? std::nullopt : update.end_ns;
  }
  operation_->fail(update, std::current_exception());
}

}  // namespace commlens
