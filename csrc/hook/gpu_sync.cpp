// Records the time that a host thread spends waiting for its own GPU inside an ATen op, such as
// `.item()` or a blocking copy. The kernels here pass each call on unchanged, and ask nothing of
// the GPU. They only read the host's clock.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/copy_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/nonzero_ops.h>
#include <torch/library.h>

#include <utility>

#include "hook/dispatch_key.h"
#include "hook/hook.h"
#include "process/fault.h"
#include "process/ranges.h"
#include "record/clock.h"

namespace commlens {
namespace {

thread_local bool in_gpu_sync = false;

/// Times its own lifetime. A copy that has to convert its tensor makes further copies, so only the
/// outermost scope of a thread counts.
class GpuSyncScope {
 public:
  GpuSyncScope() : nested_(std::exchange(in_gpu_sync, true)), start_ns_(record::nowNs()) {}
  GpuSyncScope(const GpuSyncScope&) = delete;
  GpuSyncScope& operator=(const GpuSyncScope&) = delete;
  ~GpuSyncScope() {
    in_gpu_sync = nested_;
    if (!nested_) {
      contained([&] { noteGpuSync(start_ns_, record::nowNs()); });
    }
  }

 private:
  bool nested_;
  int64_t start_ns_;
};

/// The kernel of an op that reads its tensor's values on the host. Its CUDA kernel can't be wrapped
/// without torch's warning of an override, so this one stands just above all backends.
template <typename Op>
auto readOnHost(c10::DispatchKeySet keys, const at::Tensor& tensor) {
  // A fake tensor comes here with Meta as its highest backend, whatever device it claims.
  if (keys.highestBackendKey() != c10::BackendComponent::CUDABit) {
    return Op::redispatch(keys & kAfterHook, tensor);
  }
  const GpuSyncScope scope;
  return Op::redispatch(keys & kAfterHook, tensor);
}

/// torch has one kernel of copy_ for all backends and none for CUDA. So this one can take CUDA's
/// place without overriding anything, and copies on the host never come here.
at::Tensor& copyWithGpu(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  // A copy into pageable memory waits for the stream even if it is asked not to.
  const bool may_wait = target.is_cpu() || (source.is_cpu() && !non_blocking);
  if (!may_wait) {
    return at::compositeexplicitautograd::copy_(target, source, non_blocking);
  }
  const GpuSyncScope scope;
  return at::compositeexplicitautograd::copy_(target, source, non_blocking);
}

/// Leaves the op alone if torch or another library has a kernel there. The kernels are plain
/// functions without state, so another thread may be calling the op meanwhile.
template <typename Op, auto kKernel>
void addKernel(c10::DispatchKey key) {
  // Never destroyed, which would take the kernel away.
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, "");
  if (!op.hasKernelForDispatchKey(key)) {
    library->impl(Op::name, TORCH_FN(kKernel));
  }
}

template <typename Op>
void watchReadsOnHost() {
  addKernel<Op, &readOnHost<Op>>(kHookKey);
}

}  // namespace

void watchGpuSyncs() {
  contained([] {
    addKernel<at::_ops::copy_, &copyWithGpu>(c10::DispatchKey::CUDA);
    watchReadsOnHost<at::_ops::_local_scalar_dense>();  // item(), bool() and equal()
    watchReadsOnHost<at::_ops::nonzero>();              // also indexing with a mask
  });
}

}  // namespace commlens
