// Makes torch's CUDA ops compute. An op first runs as it is, which checks its arguments and
// allocates its results, but its kernels are only counted. If it had any, torch's CPU version of
// the op takes their place in the stream, on the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <iostream>

#include "device.h"

namespace emulator {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kKey);

class Muting {
 public:
  explicit Muting(int* count) : outer_(std::exchange(mutedLaunches(), count)) {}
  Muting(const Muting&) = delete;
  Muting& operator=(const Muting&) = delete;
  ~Muting() { mutedLaunches() = outer_; }

 private:
  int* outer_;
};

template <typename Change>
// NOLINTNEXTLINE(misc-no-recursion): lists nest two deep.
c10::IValue mapTensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::List<c10::IValue> changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    changed.push_back(mapTensors(item, change));
  }
  return changed;
}

/// Like a kernel's argument, it keeps no memory of the GPU's alive, and has a host value as of now.
at::Tensor onCpu(const at::Tensor& tensor) {
  return tensor.is_cuda() ? at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                          tensor.options().device(c10::kCPU))
                          : tensor.clone();
}

/// The numbers follow from the GPU's seed and from how many kernels have drawn from it.
at::Generator generatorFor(const c10::IValue& given, c10::Device gpu) {
  at::Generator theirs =
      given.isNone() ? at::globalContext().defaultGenerator(gpu) : given.toGenerator();
  // The CPU's generator uses only 32 bits of its seed, and DTensor advances the offset by a
  // tensor's size, often a large power of two. So all of the offset's bits must reach those 32.
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const uint64_t mixed_offset = (theirs.get_offset() * kGoldenRatio) >> 32;
  return at::detail::createCPUGenerator(theirs.current_seed() + mixed_offset);
}

Stack argumentsOnCpu(const c10::FunctionSchema& schema, Stack arguments, c10::Device gpu) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& value = arguments[index];
    if (schema.arguments()[index].name() == "generator") {
      value = generatorFor(value, gpu);
    } else {
      value = value.isDevice() ? c10::Device(c10::kCPU) : mapTensors(value, onCpu);
    }
  }
  return arguments;
}

std::vector<at::Tensor> tensorsIn(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (item.isTensor()) {
        tensors.push_back(item.toTensor());
      }
    }
  }
  return tensors;
}

c10::Device gpuOf(const std::vector<at::Tensor>& tensors) {
  return std::ranges::find_if(tensors, &at::Tensor::is_cuda)->device();
}

void* currentStream(c10::Device gpu) {
  const auto* guard = c10::impl::getDeviceGuardImpl(c10::kCUDA);
  return guard->getStreamNativeHandle(guard->getStream(gpu));
}

void compute(const c10::OperatorHandle& op, Stack stack, const std::vector<at::Tensor>& results) {
  try {
    const c10::AutoGradMode without_autograd(false);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.callBoxed(stack);
    const std::vector<at::Tensor> computed = tensorsIn(stack);
    for (size_t index = 0; index < results.size(); ++index) {
      const at::Tensor& ours = computed.at(index);
      if (results[index].defined() && ours.defined() && ours.numel() > 0 &&
          ours.data_ptr() != results[index].data_ptr()) {
        results[index].copy_(ours);
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "emulator: " << op.operator_name() << " failed: " << error.what() << '\n';
    controls().fault = kAssertion;
  }
}

/// The host needs such an op's values, so it waits for its stream as it would on a GPU.
void computeAtOnce(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const c10::Device gpu = gpuOf(tensorsIn(torch::jit::last(*stack, count)));
  const Muting not_muted(nullptr);
  const int error = synchronizeStream(currentStream(gpu));
  TORCH_CHECK(error == 0, "CUDA error ", error, " while waiting for ", op.operator_name());
  Stack own = argumentsOnCpu(op.schema(), torch::jit::pop(*stack, count), gpu);
  op.callBoxed(own);
  for (const c10::IValue& value : own) {
    stack->push_back(mapTensors(value, [&](const at::Tensor& tensor) { return tensor.to(gpu); }));
  }
}

bool hostNeedsValues(const c10::OperatorHandle& op) {
  // Indexing only needs them for a mask, and then calls nonzero.
  return (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) &&
         op.schema().name() != "aten::index";
}

void runOp(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if ((keys & kBelow).highestPriorityTypeId() != c10::DispatchKey::CUDA) {
    op.redispatchBoxed(keys & kBelow, stack);
    return;
  }
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  const std::vector<at::Tensor> tensors = tensorsIn(arguments);
  const c10::Device gpu = gpuOf(tensors);
  const bool crosses =
      schema.name() == "aten::copy_" && !(tensors[0].is_cuda() && tensors[1].is_cuda());
  if (mutedLaunches() != nullptr || crosses) {
    op.redispatchBoxed(keys & kBelow, stack);
    return;
  }
  int launches = 0;
  {
    const Muting muted(&launches);
    op.redispatchBoxed(keys & kBelow, stack);
  }
  if (launches > 0) {
    const c10::impl::ExcludeDispatchKeyGuard plain(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    std::vector<at::Tensor> results = tensorsIn(torch::jit::last(*stack, schema.returns().size()));
    for (at::Tensor& result : results) {
      result = result.defined() ? onCpu(result) : result;
    }
    const Action action{.effect = [op, own = argumentsOnCpu(schema, arguments, gpu), results] {
      compute(op, own, results);
    }};
    const int error = launch(currentStream(gpu), [action] { return Kernel{.action = action}; });
    TORCH_CHECK(error == 0, "CUDA error ", error, " at the launch of ", op.operator_name());
  }
}

/// torch has this op only for GPUs. `rstd` broadcasts over `input`, and has the type to compute in.
std::tuple<at::Tensor, at::Tensor> rmsNormBackward(const at::Tensor& grad_out,
                                                   const at::Tensor& input, at::IntArrayRef shape,
                                                   const at::Tensor& rstd,
                                                   const std::optional<at::Tensor>& weight,
                                                   std::array<bool, 2> /*output_mask*/) {
  const at::Tensor grad = grad_out.to(rstd.scalar_type());
  const at::Tensor normalized = input.mul(rstd);
  const at::Tensor scaled = weight && weight->defined() ? grad.mul(*weight) : grad;
  const at::Tensor mean =
      scaled.mul(normalized).sum_to_size(rstd.sizes()).div(c10::multiply_integers(shape));
  return {scaled.sub(normalized.mul(mean)).mul(rstd), grad.mul(normalized).sum_to_size(shape)};
}

/// Swallows torch's warning that a kernel has been overridden.
class IgnoreWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

// An op that is computed at once has no use for torch's CUDA kernel, and takes its place. That
// leaves BackendSelect free, as on a real GPU, for commlens to time the host's wait.
[[maybe_unused]] const torch::Library* const kRegistered = [] {
  constexpr c10::DispatchKey kCuda = c10::DispatchKey::CUDA;
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    const std::string text = c10::toString(name);
    if (!op || name.getNamespace() != "aten" ||
        !(op->hasKernelForDispatchKey(kCuda) || text == "aten::copy_")) {
      continue;
    }
    if (hostNeedsValues(*op)) {
      library->impl(
          text.c_str(),
          torch::dispatch(kCuda, torch::CppFunction::makeFromBoxedFunction<computeAtOnce>()));
    } else if (!op->hasKernelForDispatchKey(kKey)) {
      library->impl(text.c_str(),
                    torch::dispatch(kKey, torch::CppFunction::makeFromBoxedFunction<runOp>()));
    }
  }
  library->impl("_fused_rms_norm_backward",
                torch::dispatch(c10::DispatchKey::CPU, &rmsNormBackward));
  return library;
}();

}  // namespace
}  // namespace emulator
