// Finds what we know of a process group and its backend, from the ProcessGroup that an op names.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "device/communicator.h"
#include "hook/backend_table.h"
#include "hook/op_table.h"
#include "process/group.h"

namespace commlens {

/// A group together with the backend that serves one device type.
struct Route {
  std::shared_ptr<Group> group;
  std::string backend;
  BackendTraits traits;
  /// Set for NCCL and symmetric memory, whose ops can be timed on the GPU.
  std::shared_ptr<device::Communicator> communicator;
  const void* backend_address = nullptr;
  /// Per row of kOps. getFuture() says no by throwing, which is too slow to ask twice.
  std::array<std::atomic<bool>, kOps.size()> lacks_future{};

  [[nodiscard]] bool completesOnHost() const { return traits.completion == Completion::kHost; }
};

/// Valid for as long as `process_group` is. Null for a Python subclass, which has no backend.
[[nodiscard]] Route* findRoute(c10d::ProcessGroup& process_group, c10::DeviceType device);
/// The same for the group's ops on symmetric memory. They need no backend, and are numbered apart,
/// so that the others keep the backend's own numbers. Null unless the device is a GPU.
[[nodiscard]] Route* findSymmetricRoute(c10d::ProcessGroup& process_group, c10::DeviceType device);

}  // namespace commlens
