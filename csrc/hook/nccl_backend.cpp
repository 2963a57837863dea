#include "hook/nccl_backend.h"

#include <dlfcn.h>

#include <string_view>
#include <typeinfo>

#include "hook/streams.h"
#include "process/fault.h"
#include "record/clock.h"

namespace commlens {
namespace {

constexpr const char* kTimedOut = "an op of this group timed out";
constexpr const char* kNcclFailed = "NCCL reported an error in this group";

thread_local std::optional<c10::Stream> sought_stream;

bool hasType(const c10d::Work& work, std::string_view ending) {
  return std::string_view(typeid(work).name()).ends_with(ending);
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

WorkKind kindOf(const c10d::Work& work) {
  if (hasType(work, "16ProcessGroupNCCL8WorkNCCLE")) {
    return WorkKind::kClassic;
  }
  return hasType(work, "4c10d5nccl28WorkNCCLE") ? WorkKind::kNccl2 : WorkKind::kForeign;
}

StreamFinder::StreamFinder(c10::Stream callers) {
  sought_stream = callers;
  const auto on_end = [](const at::RecordFunction& range, at::ObserverContext* /*context*/) {
    if (sought_stream && std::string_view(range.name()).starts_with("nccl:")) {
      contained([] { sought_stream = currentStream(sought_stream->device()); });
    }
  };
  handle_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback(nullptr, on_end).scopes({at::RecordScope::USER_SCOPE}));
}

StreamFinder::~StreamFinder() {
  at::removeCallback(handle_);
  sought_stream.reset();
}

std::optional<c10::Stream> StreamFinder::found() {
  return sought_stream;
}

bool watchResult(c10d::Work& work, const std::shared_ptr<device::TimedOp>& timed_op) {
  const auto result = kindOf(work) != WorkKind::kForeign ? work.getFutureResult() : nullptr;
  if (!result) {
    return false;
  }
  result->addCallback(
      [communicator = timed_op->communicator,
       weak = std::weak_ptr(timed_op)](c10::ivalue::Future& completed) {
        const c10::IValue code = completed.hasValue() ? completed.constValue() : c10::IValue();
        if (!code.isInt()) {
          return;
        }
        if (code.toInt() != static_cast<int64_t>(c10d::WorkResult::SUCCESS)) {
          const bool late = code.toInt() == static_cast<int64_t>(c10d::WorkResult::TIMEOUT);
          communicator->fail(late ? kTimedOut : kNcclFailed);
        } else if (const auto finished = weak.lock()) {
          finished->finished_by_ns = record::nowNs();
        }
      },
      /*uses_future=*/false);
  return true;
}

}  // namespace commlens
