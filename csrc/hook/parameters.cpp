#include "hook/parameters.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

namespace commlens {

using at::impl::PythonTorchFunctionTLS;

UpdatedBytes::UpdatedBytes() : outer_state_(PythonTorchFunctionTLS::get_disabled_state()) {
  PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
}

UpdatedBytes::~UpdatedBytes() {
  PythonTorchFunctionTLS::set_disabled_state(
      static_cast<at::impl::TorchFunctionDisabledState>(outer_state_));
}

void UpdatedBytes::add(const void* parameter) {
  const auto& tensor = *static_cast<const c10::TensorImpl*>(parameter);
  if (tensor.grad().defined() && !tensor.has_symbolic_sizes_strides()) {
    sum_ +=
        c10::multiply_integers(tensor.sizes_default()) * static_cast<int64_t>(tensor.itemsize());
  }
}

}  // namespace commlens
