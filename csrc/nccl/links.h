// Records the progress of NCCL's network transfers, which shows where a hung op stopped.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "nccl/abi.h"
#include "nccl/handles.h"
#include "nccl/run.h"
#include "record/writer.h"

namespace commlens::nccl {

/// What NCCL's proxy thread moves over the network, per channel, peer and direction. Each keeps
/// one cell, which its next op takes over: a cell per op would crowd the events out of the record.
/// Not thread-safe.
class Links {
 public:
  void add(uint64_t id, std::shared_ptr<const Run> run, const abi::ProxyOp& op);
  void begin(uint64_t id);
  void enterState(uint64_t id, uint8_t step, int state, size_t bytes);
  void finishStep(uint64_t id, uint8_t step);
  void finish(uint64_t id);
  void abandon(const Comm& comm);

 private:
  static constexpr size_t kStepsInFlight = 8;

  struct Step {
    record::WaitingFor waiting_for = record::WaitingFor::kNothing;
    size_t bytes = 0;
  };
  struct Link {
    std::shared_ptr<const Run> run;
    record::LinkBody body{};
    std::optional<record::Ticket> note;  // null while it waits its turn
    std::array<Step, kStepsInFlight> steps{};
  };
  using Key = std::tuple<const Comm*, int32_t, uint8_t, bool>;

  static Key keyOf(const Link& link);
  static void write(Link& link, record::Status status);

  HandleTable<Link, 262'144> links_;
  std::multimap<Key, record::Ticket> spare_notes_;
};

}  // namespace commlens::nccl
