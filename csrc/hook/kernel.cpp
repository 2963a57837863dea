// The dispatcher kernels that see every op, and their registration.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "hook/arguments.h"
#include "hook/dispatch_key.h"
#include "hook/hook.h"
#include "hook/interception.h"
#include "hook/range_callback.h"
#include "hook/signatures.h"
#include "process/fault.h"
#include "process/recorder.h"

namespace commlens {
namespace {

/// Meta and fake tensors only pass through here while a graph is traced.
bool communicates(c10::DispatchKeySet keys) {
  return !keys.has_backend(c10::BackendComponent::MetaBit);
}

class BoxedKernel final : public c10::OperatorKernel {
 public:
  BoxedKernel(size_t op_index, const c10::FunctionSchema& schema)
      : op_index_(op_index),
        roles_(rolesOf(kOps.at(op_index), schema)),
        returns_work_(!kOps.at(op_index).isSymmetric() && !schema.returns().empty()),
        runs_in_dispatch_(kOps.at(op_index).op == "barrier" && !returns_work_) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    ProcessGroupPtr process_group;  // the dispatch empties the stack
    Interception interception;
    if (communicates(keys)) {
      contained([&] {
        Arguments arguments(op_index_);
        const c10::ArrayRef<c10::IValue> values = torch::jit::last(*stack, roles_.size());
        for (size_t index = 0; index < values.size(); ++index) {
          arguments.takeBoxed(roles_[index], values[index]);
        }
        process_group = ProcessGroupPtr::reclaim_copy(&arguments.processGroup());
        interception.launch(arguments);
      });
    }
    interception.dispatch(runs_in_dispatch_, [&] { op.redispatchBoxed(keys & kAfterHook, stack); });
    if (interception.needsFollowing()) {
      WorkPtr work = returns_work_ ? unbox<c10d::Work>(stack->back()) : nullptr;
      const c10d::Work* theirs = work.get();
      interception.follow(work);
      if (work.get() != theirs) {
        stack->back() = std::move(work);
      }
    }
  }

 private:
  size_t op_index_;
  Roles roles_;
  bool returns_work_;
  bool runs_in_dispatch_;
};

template <typename Signature>
class TypedKernel;

template <typename Result, typename... Values>
class TypedKernel<Result(Values...)> {
 public:
  /// Throws if the op has another type.
  TypedKernel(size_t op_index, const c10::OperatorHandle& op)
      : op_(op.typed<Result(Values...)>()),
        op_index_(op_index),
        roles_(rolesOf(kOps.at(op_index), op.schema())) {}

  [[gnu::hot]] Result operator()(c10::DispatchKeySet keys, Values... values) const {
    Interception interception;
    if (communicates(keys)) {
      contained([&] {
        Arguments arguments(op_index_);
        size_t index = 0;
        (arguments.take(roles_[index++], values), ...);
        interception.launch(arguments);
      });
    }
    Result result = interception.dispatch(/*runs_in_dispatch=*/false, [&] {
      return op_.redispatch(keys & kAfterHook, std::forward<Values>(values)...);
    });
    if (interception.needsFollowing()) {
      if constexpr (std::is_same_v<Result, WorkPtr>) {
        interception.follow(result);
      } else {
        interception.follow(std::get<WorkPtr>(result));
      }
    }
    return result;
  }

 private:
  c10::TypedOperatorHandle<Result(Values...)> op_;
  size_t op_index_;
  Roles roles_;
};

torch::CppFunction kernelFor(size_t op_index, const c10::OperatorHandle& op) {
  std::optional<torch::CppFunction> kernel;
  try {
    forEachSignature([&]<typename Signature>(std::string_view variant) {
      if (variant == kOps.at(op_index).variant) {
        kernel.emplace(TypedKernel<Signature>(op_index, op));
      }
    });
  } catch (const c10::Error&) {
    kernel.reset();
  }
  return kernel ? std::move(*kernel)
                : torch::CppFunction::makeFromBoxedFunctor(
                      std::make_unique<BoxedKernel>(op_index, op.schema()));
}

std::vector<std::string> registerKernels() {
  Recorder::get();
  contained([] { listenToRanges(); });
  // Never destroyed, which would take the kernels away.
  static auto* libraries = new std::map<std::string, torch::Library>;
  std::vector<std::string> hooked;
  for (size_t index = 0; index < kOps.size(); ++index) {
    const std::string variant(kOps.at(index).variant);
    const std::string space(kOps.at(index).space);
    const auto op = c10::Dispatcher::singleton().findSchema({(space + "::").append(variant), ""});
    if (!op) {
      continue;
    }
    contained([&] {
      TORCH_CHECK(!op->hasKernelForDispatchKey(kHookKey), "another library has hooked ", variant);
      libraries->try_emplace(space, torch::Library::IMPL, space, kHookKey, __FILE__, __LINE__)
          .first->second.impl(variant.c_str(), kernelFor(index, *op));
      hooked.push_back(variant);
    });
  }
  return hooked;
}

}  // namespace

const std::vector<std::string>& install() {
  static const std::vector<std::string> hooked = registerKernels();
  return hooked;
}

}  // namespace commlens
