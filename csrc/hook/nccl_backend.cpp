#include "hook/nccl_backend.h"

#include <dlfcn.h>

#include <string_view>
#include <typeinfo>

#include "process/fault.h"

namespace commlens {
namespace {

constexpr const char* kTimedOut = "an op of this group timed out";
constexpr const char* kNcclFailed = "NCCL reported an error in this group";

// A future's events are private. The public way to them, a callback, blocks a stream from the pool
// that the job draws on too, and makes the allocator keep the op's tensors for longer. An explicit
// instantiation may name a private member.
using Events = std::vector<c10::Event>;
#ifdef COMMLENS_HAS_FUTURE_EVENTS
const Events& eventsOf(const c10::ivalue::Future& future);

template <Events c10::ivalue::Future::* kMember>
struct EventsAccess {
  friend const Events& eventsOf(const c10::ivalue::Future& future) { return future.*kMember; }
};
template struct EventsAccess<&c10::ivalue::Future::events_>;
#else
const Events& eventsOf(const c10::ivalue::Future& /*future*/) {
  warnOnce("an asynchronous NCCL op is only timed if its Work is waited for, so DDP's are not",
           "this torch keeps a future's events where commlens doesn't know");
  static const Events none;
  return none;
}
#endif

bool isClassicWork(const c10d::Work& work) {
  return std::string_view(typeid(work).name()).ends_with("16ProcessGroupNCCL8WorkNCCLE");
}

std::optional<std::string> errorOf(c10d::ProcessGroup& group) {
  try {
    switch (group.getBackend(c10::kCUDA)->getError()) {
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
}

/// Asks a group for its error from a thread that must not be the one to destroy it.
///
/// torch shuts a group down or aborts it before it lets go, and that retires the probe. One that a
/// program just drops while it is being asked stays here for good.
struct GroupProbe {
  std::optional<std::string> operator()() {
    auto group = weak.lock();
    auto error = group ? errorOf(*group) : std::nullopt;
    if (group.use_count() == 1) {
      orphan = std::move(group);
    }
    return error;
  }

  c10::weak_intrusive_ptr<c10d::ProcessGroup> weak;
  c10::intrusive_ptr<c10d::ProcessGroup> orphan;
};

}  // namespace

std::shared_ptr<device::Communicator> communicatorOf(
    const c10::intrusive_ptr<c10d::ProcessGroup>& process_group) {
  const auto communicator = std::make_shared<device::Communicator>(
      GroupProbe{.weak = c10::weak_intrusive_ptr<c10d::ProcessGroup>(process_group)});
  listenForAborts(*process_group->getBackend(c10::kCUDA), communicator);
  return communicator;
}

uint64_t openNcclGroups() {
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  constexpr const char* kCounter = "_ZN4c10d16ProcessGroupNCCL23ncclActiveGroupCounter_E";
  thread_local const auto* const counter =
      static_cast<const uint64_t*>(library != nullptr ? dlsym(library, kCounter) : nullptr);
  return counter != nullptr ? *counter : 0;
}

bool futureIsFree(const c10d::Work& work) {
  return isClassicWork(work);
}

device::Event eventBehind(c10::ivalue::Future& future, c10::Device device) {
  if (!future.completed() || eventsOf(future).size() != 1) {
    return nullptr;
  }
  const c10::Event& event = eventsOf(future).front();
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
