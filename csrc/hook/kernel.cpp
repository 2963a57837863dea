// The dispatcher kernel that sees every op, and its registration.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <memory>
#include <string>
#include <vector>

#include "hook/arguments.h"
#include "hook/completion.h"
#include "hook/device_completion.h"
#include "hook/hook.h"
#include "hook/operation.h"
#include "process/fault.h"
#include "process/recorder.h"
#include "record/clock.h"

namespace commlens {
namespace {

// The last key before the backends' own: modes and tensor subclasses have had their turn by then,
// and unlike autograd's keys it is never switched off.
constexpr auto kHookKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kAfterHook(c10::DispatchKeySet::FULL_AFTER, kHookKey);

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(size_t op_index, const c10::FunctionSchema& schema)
      : op_index_(op_index), roles_(kOps.at(op_index), schema) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    Launched launched;
    // Meta and fake tensors only pass through here while a graph is traced.
    if (!keys.has_backend(c10::BackendComponent::MetaBit)) {
      contained([&] { launch(*stack, launched); });
    }
    try {
      std::optional<DispatchScope> scope;
      if (launched.dispatch) {
        scope.emplace(*launched.dispatch);
      }
      op.redispatchBoxed(keys & kAfterHook, stack);
    } catch (const std::exception&) {
      if (launched.operation) {
        refuse(*launched.operation, *launched.route);
      }
      throw;
    }
    if (launched.operation && launched.operation->needsFollowing()) {
      contained([&] {
        c10::IValue* work = roles_.returns_work ? &stack->back() : nullptr;
        if (launched.on_device) {
          std::move(*launched.on_device).follow(launched.operation, work);
        } else {
          follow(launched.operation, *launched.route, op_index_, work);
        }
      });
    }
  }

 private:
  struct Launched {
    c10::intrusive_ptr<c10d::ProcessGroup> process_group;  // keeps the route valid
    Route* route = nullptr;
    std::shared_ptr<Operation> operation;
    std::optional<Dispatch> dispatch;  // these two for NCCL alone
    std::optional<DeviceLaunch> on_device;
  };

  void launch(const torch::jit::Stack& stack, Launched& launched) const {
    const Arguments arguments(kOps.at(op_index_), roles_, stack);
    const auto device = arguments.device();
    launched.process_group = arguments.processGroup();
    launched.route = device ? findRoute(launched.process_group, device->type()) : nullptr;
    if (launched.route == nullptr) {
      return;
    }
    const Route& route = *launched.route;
    launched.operation = std::make_shared<Operation>(route, arguments);
    if (route.communicator) {
      launchOnNccl(arguments, launched);
    } else if (Recorder::get().enabled()) {
      launched.operation->begin(route, arguments, expectedTiming(route, op_index_), nullptr);
    }
  }

  static void launchOnNccl(const Arguments& arguments, Launched& launched) {
    const Route& route = *launched.route;
    Dispatch& dispatch = launched.dispatch.emplace(Dispatch{.group = route.group});
    if (!Recorder::get().enabled()) {
      return;
    }
    contained([&] { launched.on_device = DeviceLaunch::prepare(route, arguments); });
    const auto timing = launched.on_device ? record::Timing::kDevice : record::Timing::kLaunch;
    launched.operation->begin(route, arguments, timing, &dispatch);
    if (launched.on_device) {
      launched.on_device->markReady();
    }
  }

  /// To be called while the dispatch's exception is being handled.
  void refuse(Operation& operation, const Route& route) const {
    record::Update update;
    if (route.followed) {
      update.end_ns = record::nowNs();
      update.blocked_end_ns = operation.asyncOp() ? std::nullopt : update.end_ns;
    }
    operation.fail(update, std::current_exception());
    // An op without a Work runs inside the dispatch, so it did start.
    if (roles_.returns_work) {
      operation.returnSeq();
    }
  }

  size_t op_index_;
  Roles roles_;
};

std::vector<std::string> registerKernels() {
  Recorder::get();
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", kHookKey, __FILE__, __LINE__);
  std::vector<std::string> hooked;
  for (size_t index = 0; index < kOps.size(); ++index) {
    const std::string variant(kOps.at(index).variant);
    const auto op = c10::Dispatcher::singleton().findSchema({"c10d::" + variant, ""});
    if (!op) {
      continue;
    }
    contained([&] {
      TORCH_CHECK(!op->hasKernelForDispatchKey(kHookKey), "another library has hooked ", variant);
      library->impl(variant.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                         std::make_unique<Kernel>(index, op->schema())));
      hooked.push_back(variant);
    });
  }
  return hooked;  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): the library stays for good
}

}  // namespace

const std::vector<std::string>& install() {
  static const std::vector<std::string> hooked = registerKernels();
  return hooked;
}

}  // namespace commlens
