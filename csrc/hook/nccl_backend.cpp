#include "hook/nccl_backend.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <string_view>
#include <typeinfo>

namespace commlens {
namespace {

constexpr const char* kTimedOut = "an op of this group timed out";
constexpr const char* kNcclFailed = "NCCL reported an error in this group";

// A future's events are private. The public way to them, a callback, blocks a stream from the pool
// that the job draws on too, and makes the allocator keep the op's tensors for longer. An explicit
// instantiation may name a private member.
using Events = std::vector<c10::Event>;
const Events& eventsOf(const c10::ivalue::Future& future);

template <Events c10::ivalue::Future::* kMember>
struct EventsAccess {
  friend const Events& eventsOf(const c10::ivalue::Future& future) { return future.*kMember; }
};
template struct EventsAccess<&c10::ivalue::Future::events_>;

/// Only this class hands out its futures as they are. nccl2's getFuture() waits for the op.
bool isClassicWork(const c10d::Work& work) {
  return std::string_view(typeid(work).name()).ends_with("16ProcessGroupNCCL8WorkNCCLE");
}

}  // namespace

std::shared_ptr<device::Communicator> communicatorOf(
    const c10::intrusive_ptr<c10d::ProcessGroup>& process_group) {
  const c10::weak_intrusive_ptr<c10d::ProcessGroup> weak(process_group);
  return std::make_shared<device::Communicator>([weak]() -> std::optional<std::string> {
    try {
      const auto group = weak.lock();
      switch (group ? group->getBackend(c10::kCUDA)->getError() : c10d::ErrorType::SUCCESS) {
        case c10d::ErrorType::TIMEOUT:
          return kTimedOut;
        case c10d::ErrorType::COMM_ERROR:
          return kNcclFailed;
        default:  // another rank's error stops nothing here
          return std::nullopt;
      }
    } catch (const c10::Error&) {
      return std::nullopt;  // a backend that doesn't say
    }
  });
}

device::Stream currentStream(c10::Device device) {
  const c10::impl::DeviceGuardImplInterface* cuda = c10::impl::getDeviceGuardImpl(device.type());
  return cuda->getStreamNativeHandle(cuda->getStream(device));
}

uint64_t openNcclGroups() {
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  constexpr const char* kCounter = "_ZN4c10d16ProcessGroupNCCL23ncclActiveGroupCounter_E";
  thread_local const auto* const counter =
      static_cast<const uint64_t*>(library != nullptr ? dlsym(library, kCounter) : nullptr);
  return counter != nullptr ? *counter : 0;
}

device::Event eventBehind(c10d::Work& work, c10::Device device) {
  const auto future = isClassicWork(work) ? work.getFuture() : nullptr;
  if (!future || !future->completed() || eventsOf(*future).size() != 1) {
    return nullptr;
  }
  const c10::Event& event = eventsOf(*future).front();
  return event.device() == device ? event.eventId() : nullptr;
}

void watchForTimeout(c10d::Work& work, const std::shared_ptr<device::Communicator>& communicator) {
  if (const auto result = isClassicWork(work) ? work.getFutureResult() : nullptr) {
    result->addCallback(
        [communicator](c10::ivalue::Future& completed) {
          const c10::IValue code = completed.hasValue() ? completed.constValue() : c10::IValue();
          if (code.isInt() && code.toInt() != static_cast<int64_t>(c10d::WorkResult::SUCCESS)) {
            const bool late = code.toInt() == static_cast<int64_t>(c10d::WorkResult::TIMEOUT);
            communicator->fail(late ? kTimedOut : kNcclFailed);
          }
        },
        /*uses_future=*/false);
  }
}

}  // namespace commlens
