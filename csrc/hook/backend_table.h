// What differs between torch.distributed's backends, as one row of traits for each. The hook asks
// for a trait, and never for a backend's name. python/commlens/backends.py is the analysis's table.
#pragma once

#include <c10/core/DeviceType.h>

#include <array>
#include <cstdint>
#include <string_view>

namespace commlens {

/// How we learn that an op has ended.
enum class Completion : uint8_t {
  kUnknown,  // we don't, so only its launch is recorded
  kHost,     // the host runs it, and its future or a wait on its Work tells
  kDevice,   // it is a kernel, and CUDA events tell
};

/// Which stream runs a send or recv that is not part of a batch.
enum class P2pStream : uint8_t {
  kShared,              // that of the group's collectives
  kPerPeer,             // one for each peer
  kPerPeerUnlessBound,  // likewise, unless the group was given its device when it was made
};

/// The traits of one backend on one type of device. The defaults assume the least.
struct BackendTraits {
  std::string_view name;  // as getBackendName() gives it; a final * stands for any ending
  c10::DeviceType device = c10::kCPU;
  Completion completion = Completion::kUnknown;
  P2pStream p2p_stream = P2pStream::kShared;
  /// Between startCoalescing() and endCoalescing() it holds back collectives, as all hold back
  /// sends and recvs.
  bool batches_collectives = false;
};

// The first row that matches counts.
// clang-format off
inline constexpr auto kBackends = std::to_array<BackendTraits>({
  {"gloo",      c10::kCPU,  Completion::kHost},
  {"mpi",       c10::kCPU,  Completion::kHost},
  {"nccl",      c10::kCUDA, Completion::kDevice, P2pStream::kPerPeerUnlessBound, /*batches_collectives=*/true},
  {"nccl-lazy", c10::kCUDA, Completion::kDevice, P2pStream::kPerPeer},
  {"nccl*",     c10::kCUDA, Completion::kDevice},  // such as nccl2
});
// clang-format on

/// Returns the backend's row, or the defaults if it has none.
constexpr BackendTraits traitsOf(std::string_view backend, c10::DeviceType device) {
  for (const BackendTraits& row : kBackends) {
    const bool matches = row.name.ends_with('*')
                             ? backend.starts_with(row.name.substr(0, row.name.size() - 1))
                             : backend == row.name;
    if (matches && row.device == device) {
      return row;
    }
  }
  return {};
}

}  // namespace commlens
