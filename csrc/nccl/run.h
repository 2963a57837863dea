// Turns NCCL's per-channel kernel times into one start and one end for an op.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "nccl/comm.h"
#include "nccl/task.h"
#include "record/writer.h"

namespace commlens::nccl {

/// The kernels behind one event, from the first channel's start to the last one's stop. Not
/// thread-safe.
class Run {
 public:
  /// With `owns_event`, nobody else will end the event.
  Run(std::shared_ptr<Comm> comm, record::Ticket event, bool owns_event);

  [[nodiscard]] Comm& comm() const { return *comm_; }
  [[nodiscard]] uint64_t number() const { return event_.number; }

  /// Another can come when all before it have finished: NCCL spreads a large op over kernels.
  void add(const Task& task);
  void startChannel(uint8_t channel, uint64_t gpu_ns);
  void stopChannel(uint8_t channel, uint64_t gpu_ns);
  /// A later op has ended. If no channel of this one is running, NCCL has left some unreported.
  void passOver();
  /// Its communicator is gone.
  void abandon();

 private:
  static constexpr size_t kMaxChannels = 64;

  void write(record::Status status, bool doubtful = false);

  std::shared_ptr<Comm> comm_;
  record::Ticket event_;
  bool owns_event_;
  int64_t queued_ns_;
  record::Ticket note_;
  record::KernelBody body_{};
  int64_t largest_bytes_ = -1;
  int unstopped_ = 0;
  std::array<uint16_t, kMaxChannels> running_{};
  uint64_t first_gpu_ns_ = UINT64_MAX;
  uint64_t last_gpu_ns_ = 0;
};

}  // namespace commlens::nccl
