// Gives a torch without CUDA a `cuda` device on the simulated GPU, and a backend for it that treats
// streams, Works and futures as ProcessGroupNCCL does, or as nccl2 does. Python drives it through
// torch.ops.simulation.
#include <c10/core/StreamGuard.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <unistd.h>

#include "nccl.h"

namespace simulation {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

const c10::Device kGpu(c10::kCUDA, 0);

void* const default_stream = newStream();
thread_local void* current_stream = default_stream;

c10::Stream streamAround(void* native) {
  const auto id = native == default_stream ? 0 : reinterpret_cast<c10::StreamId>(native);
  return c10::Stream(c10::Stream::UNSAFE, kGpu, id);
}

/// An event's or a stream's.
void* nativeOf(int64_t id) {
  return id == 0 ? default_stream : reinterpret_cast<void*>(id);  // NOLINT(*-int-to-ptr)
}

void* nativeOf(c10::Stream stream) {
  return nativeOf(stream.id());
}

/// What the tests set and read.
struct Scene {
  int64_t duration_ns = 1'000'000;
  bool held = false;
  bool capturing = false;
  std::vector<CommandPtr> kernels;
  std::vector<std::function<void()>> graph;
  std::atomic<int64_t> destroyed_elsewhere = 0;  // backends, by another thread than the main one
  std::atomic<int64_t> probes = 0;
  std::atomic<int64_t> probe_ms = 0;  // that getError() takes
  int64_t intrusions = 0;             // waits, and uses of torch's streams or allocator
} scene;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kGpu; }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, streamAround(current_stream).id());
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return streamAround(std::exchange(current_stream, nativeOf(stream)));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return nativeOf(stream); }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = newEvent();
    simulation::record(*event, nativeOf(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    hold(nativeOf(stream), event);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*high*/) const override {
    ++scene.intrusions;
    return streamAround(newStream());
  }
  void recordDataPtrOnStream(const c10::DataPtr& /*data*/,
                             const c10::Stream& /*stream*/) const override {
    ++scene.intrusions;
  }
};

/// As nccl2's, which makes its future on demand.
class EagerWork : public c10d::Work {
 public:
  EagerWork(void* stream, Tensors outputs) : stream_(stream), outputs_(std::move(outputs)) {
    record(end_, stream);
  }

  void synchronize() override {
    ++scene.intrusions;
    hold(current_stream, end_);
  }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }
  FuturePtr getFuture() override {
    ++scene.intrusions;
    return makeFuture();
  }

 protected:
  FuturePtr makeFuture() {
    if (!future_) {
      const c10::StreamGuard guard(streamAround(stream_));
      future_ =
          c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{kGpu});
      future_->markCompleted(outputs_);
    }
    return future_;
  }

 private:
  void* stream_;
  void* end_ = newEvent();
  Tensors outputs_;
  FuturePtr future_;
};

class ProcessGroupNCCL final : public c10d::Backend {
 public:
  class WorkNCCL final : public EagerWork {
   public:
    WorkNCCL(void* stream, const Tensors& outputs, Comm& comm)
        : EagerWork(stream, outputs), comm_(comm) {
      makeFuture();
    }

    /// With a timeout, it always times out.
    bool wait(std::chrono::milliseconds timeout) override {
      synchronize();
      if (timeout != kNoTimeout) {
        result_->markCompleted(static_cast<int64_t>(c10d::WorkResult::TIMEOUT));
        comm_.abort();
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        TORCH_CHECK(false, "Work timed out in blocking wait");
      }
      return true;
    }
    FuturePtr getFuture() override { return makeFuture(); }
    FuturePtr getFutureResult() override { return result_; }

   private:
    Comm& comm_;
    FuturePtr result_ = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  };

  ProcessGroupNCCL(int rank, int size, std::string name)
      : c10d::Backend(rank, size), comm(openPlugin(), rank, size), name_(std::move(name)) {}

  ProcessGroupNCCL(const ProcessGroupNCCL&) = delete;
  ProcessGroupNCCL& operator=(const ProcessGroupNCCL&) = delete;
  ~ProcessGroupNCCL() override { scene.destroyed_elsewhere += gettid() == getpid() ? 0 : 1; }

  // NOLINTNEXTLINE(readability-const-return-type): as the base class has it
  const std::string getBackendName() const override { return name_; }
  bool supportsCoalescing() const override { return true; }
  c10d::ErrorType getError() override {
    ++scene.probes;
    std::this_thread::sleep_for(std::chrono::milliseconds(scene.probe_ms));
    return error;
  }
  void abort() override { comm.abort(); }
  void shutdown() override { comm.drain(); }

  void startCoalescing() override { batching_ = true; }
  WorkPtr endCoalescing() override {
    batching_ = false;
    for (const Comm::Call& call : std::exchange(deferred_, {})) {
      comm.call(plan_, call, scene.capturing);
    }
    return issue({}, {}, batch_async_);
  }

  WorkPtr allreduce(Tensors& all, const c10d::AllreduceOptions& options) override {
    return collective("AllReduce", all, options.asyncOp);
  }
  WorkPtr allreduce_coalesced(Tensors& all,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return collective("AllReduce", all, options.asyncOp);
  }
  WorkPtr broadcast(Tensors& all, const c10d::BroadcastOptions& options) override {
    return collective("Broadcast", all, options.asyncOp);
  }
  WorkPtr allgather(std::vector<Tensors>& /*outputs*/, Tensors& all,
                    const c10d::AllgatherOptions& options) override {
    return collective("AllGather", all, options.asyncOp);
  }
  // NOLINTNEXTLINE(readability-identifier-naming)
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(output.numel() == input.numel() * getSize(), "the output has the wrong size");
    return collective("AllGather", {input}, options.asyncOp);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    Comm::Plan calls;
    for (int peer = 0; peer < getSize(); ++peer) {
      calls.push_back(callOf("Send", inputs.at(peer), peer));
      calls.push_back(callOf("Recv", outputs.at(peer), peer));
    }
    return issue(calls, outputs, options.asyncOp);
  }
  WorkPtr send(Tensors& all, int peer, int /*tag*/) override { return message("Send", all, peer); }
  WorkPtr recv(Tensors& all, int peer, int /*tag*/) override { return message("Recv", all, peer); }

  Comm comm;
  std::atomic<c10d::ErrorType> error = c10d::ErrorType::SUCCESS;

 private:
  static Comm::Call callOf(const char* function, const at::Tensor& tensor, int peer = -1) {
    return {.function = function, .floats = tensor.nbytes() / sizeof(float), .peer = peer};
  }

  WorkPtr collective(const char* function, const Tensors& all, bool async) {
    Comm::Plan calls;
    for (const at::Tensor& tensor : all) {
      calls.push_back(callOf(function, tensor));
    }
    return issue(calls, all, async);
  }

  WorkPtr message(const char* function, const Tensors& all, int peer) {
    Comm::Plan calls = {callOf(function, all.at(0), peer)};
    if (batching_ && name_ == "nccl2") {
      deferred_.push_back(std::exchange(calls, {}).front());
    }
    const WorkPtr work = issue(calls, all, true);
    return batching_ ? nullptr : work;
  }

  WorkPtr issue(const Comm::Plan& calls, const Tensors& outputs, bool async) {
    for (const Comm::Call& call : calls) {
      comm.call(plan_, call, scene.capturing);
    }
    void* stream = async ? stream_ : current_stream;
    if (async) {
      void* ready = newEvent();
      record(ready, current_stream);
      hold(stream, ready);
    }
    batch_async_ = async;
    if (!batching_) {
      const auto launch = [this, plan = std::exchange(plan_, {}), stream] {
        scene.kernels.push_back(comm.launch(plan, stream, scene.duration_ns, scene.held));
      };
      if (scene.capturing) {
        scene.graph.emplace_back(launch);
      } else {
        launch();
      }
    }
    if (name_ == "nccl2") {
      return c10::make_intrusive<EagerWork>(stream, outputs);
    }
    return async ? c10::make_intrusive<WorkNCCL>(stream, outputs, comm) : nullptr;
  }

  std::string name_;
  void* stream_ = newStream();
  Comm::Plan plan_;
  Comm::Plan deferred_;
  bool batching_ = false;
  bool batch_async_ = false;
};

ProcessGroupNCCL& backendOf(const std::string& group) {
  return dynamic_cast<ProcessGroupNCCL&>(
      *c10d::resolve_process_group(group)->getBackend(c10::kCUDA));
}

void attach(const std::string& group_name, const std::string& backend_name) {
  static const c10::impl::DeviceGuardImplRegistrar registrar(c10::kCUDA, new Guard);
  const auto group = c10d::resolve_process_group(group_name);
  const auto backend =
      c10::make_intrusive<ProcessGroupNCCL>(group->getRank(), group->getSize(), backend_name);
  backend->setGroupUid(group_name);
  backend->setGroupDesc(group->getGroupDesc());
  group->setBackend(c10::kCUDA, c10d::ProcessGroup::NCCL, backend);
}

/// A tensor with the shape and type of `like`, and no memory.
at::Tensor onGpu(const at::Tensor& like, int64_t ordinal) {
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(ordinal));
  c10::Storage storage(c10::Storage::use_byte_size_t{}, like.nbytes(),
                       c10::DataPtr(nullptr, device));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(like.sizes());
  return tensor;
}

}  // namespace

TORCH_LIBRARY(simulation, library) {
  library.def("attach", attach);
  library.def("on_gpu", onGpu);
  library.def("next_kernels", [](int64_t duration_ns, bool held) {
    scene.duration_ns = duration_ns;
    scene.held = held;
  });
  library.def("compute", [] {
    scene.kernels.push_back(launch(current_stream, scene.duration_ns, scene.held));
  });
  library.def("kernel_count", [] { return static_cast<int64_t>(scene.kernels.size()); });
  library.def("release",
              [](int64_t kernel, int64_t at_ns) { release(scene.kernels.at(kernel), at_ns); });
  library.def("planned_start_ns",
              [](int64_t kernel) { return plannedStartNs(scene.kernels.at(kernel)); });
  library.def("new_slot", [] { return reinterpret_cast<int64_t>(newStream()); });
  library.def("swap_stream", [](int64_t stream) {
    return streamAround(std::exchange(current_stream, nativeOf(stream))).id();
  });
  library.def("record",
              [](int64_t event, int64_t stream) { record(nativeOf(event), nativeOf(stream)); });
  library.def("hold",
              [](int64_t stream, int64_t event) { hold(nativeOf(stream), nativeOf(event)); });
  library.def("hide_broadcasts",
              [](const std::string& group) { backendOf(group).comm.hides_broadcasts = true; });
  library.def("skip_a_channel", [](const std::string& group, bool skip) {
    backendOf(group).comm.skips_a_channel = skip;
  });
  library.def("set_one_queue", setOneQueue);
  library.def("slow_probes", [](int64_t probe_ms) { scene.probe_ms = probe_ms; });
  library.def("probes", [] { return scene.probes.load(); });
  library.def("start_ns", [](int64_t kernel) { return startNs(scene.kernels.at(kernel)); });
  library.def("end_ns", [](int64_t kernel) { return endNs(scene.kernels.at(kernel)); });
  library.def("drain", [](const std::string& group) { backendOf(group).comm.drain(); });
  library.def("capture", [](bool capturing) {
    scene.capturing = capturing;
    setCapturing(current_stream, capturing);
  });
  library.def("replay", [] {
    std::thread([] { std::ranges::for_each(scene.graph, [](auto& launch) { launch(); }); }).join();
  });
  library.def("call_nccl", [](const std::string& group, int64_t floats) {
    Comm& comm = backendOf(group).comm;
    Comm::Plan plan;
    comm.call(plan, {.function = "AllGather", .floats = static_cast<size_t>(floats)});
    scene.kernels.push_back(comm.launch(plan, current_stream, scene.duration_ns, scene.held));
  });
  library.def("time_out", [](const std::string& group) {  // as the watchdog does
    backendOf(group).error = c10d::ErrorType::TIMEOUT;
    backendOf(group).comm.abort();
  });
  library.def("set_query_error", setQueryError);
  library.def("set_saturated", setSaturated);
  library.def("counts", [] {
    const Counts all = counts();
    return std::vector{all.violations,   all.events,
                       all.streams,      all.queries_by_main_thread,
                       scene.intrusions, scene.destroyed_elsewhere.load()};
  });
}

}  // namespace simulation
