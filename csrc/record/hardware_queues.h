// How many hardware queues a GPU gives this process's streams.
#pragma once

#include <cstddef>
#include <cstdlib>

namespace commlens::record {

constexpr size_t kDefaultQueues = 8;  // CUDA's

/// Megatron asks for one.
[[nodiscard]] inline size_t hardwareQueues() {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");  // NOLINT(concurrency-mt-unsafe)
  return queues != nullptr ? std::strtoul(queues, nullptr, 10) : kDefaultQueues;
}

}  // namespace commlens::record
