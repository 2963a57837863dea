#include "nccl/run.h"

#include <algorithm>
#include <utility>

#include "process/recorder.h"
#include "record/clock.h"

namespace commlens::nccl {

using record::Status;

Run::Run(std::shared_ptr<Comm> comm, record::Ticket event, bool owns_event)
    : comm_(std::move(comm)), event_(event), owns_event_(owns_event), queued_ns_(record::nowNs()) {}

void Run::add(const Task& task) {
  unstopped_ += task.channels;
  body_.channels = std::max(body_.channels, static_cast<uint16_t>(task.channels));
  if (task.call.bytes > largest_bytes_) {
    largest_bytes_ = task.call.bytes;
    body_.algorithm = {};
    body_.protocol = {};
    task.algorithm.copy(body_.algorithm.data(), body_.algorithm.size());
    task.protocol.copy(body_.protocol.data(), body_.protocol.size());
  }
  write(Status::kPending);
}

void Run::startChannel(uint8_t channel, uint64_t gpu_ns) {
  comm_->observe(gpu_ns, queued_ns_);
  first_gpu_ns_ = std::min(first_gpu_ns_, gpu_ns);
  ++running_.at(channel % kMaxChannels);
  body_.running_channels |= uint64_t{1} << (channel % kMaxChannels);
  body_.start_ns = comm_->hostNs(first_gpu_ns_);
  write(Status::kPending);
}

void Run::stopChannel(uint8_t channel, uint64_t gpu_ns) {
  comm_->observe(gpu_ns, queued_ns_);
  last_gpu_ns_ = std::max({last_gpu_ns_, first_gpu_ns_, gpu_ns});
  if (--running_.at(channel % kMaxChannels) == 0) {
    body_.running_channels &= ~(uint64_t{1} << (channel % kMaxChannels));
  }
  if (--unstopped_ > 0) {
    write(Status::kPending);
    return;
  }
  // Both with one offset, so that the duration is the GPU's own.
  body_.start_ns = std::max(comm_->hostNs(first_gpu_ns_), queued_ns_);
  body_.end_ns = body_.start_ns + static_cast<int64_t>(last_gpu_ns_ - first_gpu_ns_);
  if (comm_->isOutOfStep()) {
    body_.start_ns = body_.end_ns = 0;
  }
  write(Status::kOk);
}

void Run::passOver() {
  if (unstopped_ > 0 && body_.running_channels == 0) {
    write(Status::kOk, /*doubtful=*/true);
  }
}

void Run::abandon() {
  write(Status::kFailed);
}

void Run::write(Status status, bool doubtful) {
  record::Writer& writer = Recorder::get().writer();
  writer.annotate(note_, event_.number, status, body_, doubtful || comm_->mayBeOutOfStep());
  if (owns_event_ && (status != Status::kPending || comm_->mayBeOutOfStep())) {
    // Readers take the outcome from the note. This lets the event go at the wrap, and makes it a
    // plain launch should it outlive the note.
    writer.update(event_, {.status = Status::kOk});
  }
}

}  // namespace commlens::nccl
