// Joins a world of two processes on each backend that this build has.
#pragma once

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupMPI.hpp>
#ifdef USE_C10D_NCCL
#include <c10/cuda/CUDAFunctions.h>
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

namespace commlens {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

struct World {
  ProcessGroupPtr group;
  c10::Device device = c10::kCPU;
  std::function<void()> synchronize = [] {};
};

inline std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  TORCH_CHECK(value != nullptr, name, " is not set: start this program with two-ranks");
  return value;
}

inline ProcessGroupPtr groupAround(const c10::intrusive_ptr<c10d::Backend>& backend,
                                   c10d::ProcessGroup::BackendType type,
                                   c10::DeviceType device = c10::kCPU) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(c10::make_intrusive<c10d::HashStore>(),
                                                       backend->getRank(), backend->getSize());
  group->setDefaultBackend(type);
  group->setBackend(device, type, backend);
  group->setGroupName("0");
  group->setGroupDesc("default_pg");
  return group;
}

/// A new group each time.
inline World join(const std::string& backend) {
#ifdef USE_C10D_MPI
  if (backend == "mpi") {
    return {
        groupAround(c10d::ProcessGroupMPI::createProcessGroupMPI({0, 1}), c10d::ProcessGroup::MPI)};
  }
#endif
  static int joined = 0;
  [[maybe_unused]] const int rank = std::stoi(variable("RANK"));
  const auto store = c10::make_intrusive<c10d::FileStore>(
      variable("MEETING_PLACE") + "/" + std::to_string(++joined), 2);
#ifdef USE_C10D_NCCL
  if (backend == "nccl") {
    const auto ordinal =
        static_cast<c10::DeviceIndex>(rank % c10::cuda::device_count_ensure_non_zero());
    c10::cuda::set_device(ordinal);
    return {.group = groupAround(c10::make_intrusive<NcclBackend>(store, rank, 2),
                                 c10d::ProcessGroup::NCCL, c10::kCUDA),
            .device = {c10::kCUDA, ordinal},
            .synchronize = [] { c10::cuda::device_synchronize(); }};
  }
#endif
#ifdef USE_C10D_GLOO
  if (backend == "gloo") {
    auto options = c10d::ProcessGroupGloo::Options::create(std::chrono::seconds(60));
    options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")};
    return {groupAround(c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, 2, options),
                        c10d::ProcessGroup::GLOO)};
  }
#endif
  throw std::runtime_error("this build has no " + backend);
}

}  // namespace commlens
