#include "hook/parameters.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>

namespace commlens {

using at::impl::PythonTorchFunctionTLS;

namespace {

/// Whether a weak pointer has ever had a target. Its type differs between versions of torch.
template <typename Weak>
bool wasSet(const Weak& pointer) {
  if constexpr (requires { pointer._unsafe_get_target(); }) {
    return pointer._unsafe_get_target() != nullptr;
  } else {
    return Weak().owner_before(pointer) || pointer.owner_before(Weak());
  }
}

}  // namespace

UpdatedParameters::UpdatedParameters()
    : outer_state_(PythonTorchFunctionTLS::get_disabled_state()) {
  PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
}

UpdatedParameters::~UpdatedParameters() {
  PythonTorchFunctionTLS::set_disabled_state(
      static_cast<at::impl::TorchFunctionDisabledState>(outer_state_));
}

void UpdatedParameters::add(void* parameter, const std::function<bool()>& is_local) {
  auto* impl = static_cast<c10::TensorImpl*>(parameter);
  if (!impl->grad().defined() || impl->has_symbolic_sizes_strides()) {
    return;
  }
  const c10::IntArrayRef sizes = impl->sizes_default();
  const int64_t elements = c10::multiply_integers(sizes);
  bytes_ += elements * static_cast<int64_t>(impl->itemsize());

  // Autograd makes this node for each leaf that a forward pass uses, and a reducer hooks it.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): the only kind that there is
  auto& meta = *static_cast<torch::autograd::AutogradMeta*>(impl->autograd_meta());
  std::unique_lock lock(meta.mutex_);
  const auto accumulator = meta.grad_accumulator_.lock();
  const bool is_hooked = accumulator && !accumulator->post_hooks().empty();
  const bool was_used = wasSet(meta.grad_accumulator_);
  lock.unlock();
  if (is_hooked) {
    elements_.hooked += elements;
    if (elements_.plain == 0) {
      elements_.shapes.emplace_back(sizes.data(), sizes.size());
    }
  } else if (impl->is_python_dispatch() || !was_used) {
    elements_.assigned += elements;
  } else if (elements > 0 && !is_local()) {
    if (elements_.plain == 0) {
      elements_.shapes.clear();
    }
    elements_.plain += elements;
    elements_.shapes.emplace_back(sizes.data(), sizes.size());
  }
}

}  // namespace commlens
