// NCCL's unit of work, in our terms.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "nccl/abi.h"
#include "nccl/comm.h"
#include "process/group.h"
#include "record/definitions.h"

namespace commlens::nccl {

/// One collective, send or recv. A c10d op can be many. It views NCCL's constant strings.
struct Task {
  Task(const abi::Coll& coll, const Comm& comm);
  Task(const abi::P2p& p2p, const Comm& comm);

  record::Call call;  // without shapes, which NCCL doesn't know
  SequenceKey sequence_key;
  int channels = 0;  // that will report a start and a stop
  std::string_view algorithm;
  std::string_view protocol;
};

[[nodiscard]] int64_t bytesOf(size_t count, const char* datatype);
[[nodiscard]] std::string_view opOf(const char* function);

}  // namespace commlens::nccl
