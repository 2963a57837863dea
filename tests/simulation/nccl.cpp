#include "nccl.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <string_view>

namespace simulation {
namespace {

namespace api = commlens::nccl::abi;

/// The GPU's timer counts from an epoch of its own.
constexpr uint64_t kGpuEpochNs = 1'700'000'000'000'000'000;
constexpr const char* kFloat = "ncclFloat32";

}  // namespace

const Profiler* openPlugin() {
  const char* name = std::getenv("NCCL_PROFILER_PLUGIN");  // NOLINT(concurrency-mt-unsafe)
  if (name == nullptr) {
    return nullptr;
  }
  void* library = dlopen(("libnccl-profiler-" + std::string(name) + ".so").c_str(), RTLD_NOW);
  return static_cast<Profiler*>(library != nullptr ? dlsym(library, "ncclProfiler_v5") : nullptr);
}

Comm::Comm(const Profiler* plugin, int rank, int size) : plugin_(plugin), rank_(rank), size_(size) {
  static std::atomic<uint64_t> made = 0;
  if (plugin_ != nullptr) {
    plugin_->init(&context_, 0xc0ffee00 + made++, &mask_, nullptr, 2, size, rank, nullptr);
  }
  proxy_ = std::thread([this] {
    const auto has_work = [&] {
      const std::scoped_lock lock(mutex_);
      return !launched_.empty();
    };
    while (await(has_work)) {
      std::unique_lock lock(mutex_);
      const Launched& next = launched_.front();
      lock.unlock();
      follow(next);
      lock.lock();
      if (!stopping_) {
        launched_.pop_front();
      }
    }
  });
}

Comm::~Comm() {
  abort();
}

template <typename Condition>
bool Comm::await(const Condition& condition) const {
  while (!stopping_ && !condition()) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return !stopping_;
}

void Comm::drain() {
  await([&] {
    const std::scoped_lock lock(mutex_);
    return launched_.empty() || launched_.front().watched >= kernels_.size();
  });
}

void Comm::abort() {
  if (stopping_.exchange(true)) {
    return;
  }
  proxy_.join();
  for (const Launched& launched : launched_) {
    release(launched.kernel);
  }
  if (plugin_ != nullptr) {
    plugin_->finalize(context_);
  }
}

void* Comm::start(api::Descriptor descriptor) const {
  void* handle = nullptr;
  if ((descriptor.kind & mask_) != 0) {
    descriptor.rank = rank_;
    plugin_->start(context_, &handle, &descriptor);
  }
  return handle;
}

void Comm::enter(void* handle, int state, uint64_t argument) const {
  api::StateArguments arguments{.stop_gpu_ns = argument};
  if (handle != nullptr) {
    plugin_->enter_state(handle, state, &arguments);
  }
}

void Comm::stop(void* handle) const {
  if (handle != nullptr) {
    plugin_->stop(handle);
  }
}

void Comm::call(Plan& plan, Call call, bool captured) {
  api::Descriptor descriptor{.kind = api::kP2pApi};
  if (call.peer >= 0) {
    descriptor.p2p_api = {
        .function = call.function, .count = call.floats, .datatype = kFloat, .captured = captured};
  } else {
    descriptor.kind = api::kCollApi;
    descriptor.coll_api = {
        .function = call.function, .count = call.floats, .datatype = kFloat, .captured = captured};
  }
  call.handle = start(descriptor);
  call.captured = captured;
  stop(call.handle);
  plan.push_back(call);
}

Comm::Task Comm::queue(const Call& call) const {
  api::Descriptor descriptor{.kind = api::kP2p, .parent = call.handle};
  int channels = skips_a_channel ? kChannels - 1 : kChannels;
  if (call.peer >= 0) {
    descriptor.p2p = {.function = call.function,
                      .datatype = kFloat,
                      .count = call.floats,
                      .peer = call.peer,
                      .channels = kChannels};
    // Of the channels that it names, it only uses one for a small message, and none for a copy.
    channels = call.peer == rank_ ? 0 : 1;
  } else {
    descriptor.kind = api::kColl;
    descriptor.coll = {.function = call.function,
                       .count = call.floats,
                       .datatype = kFloat,
                       .channels = kChannels,
                       .algorithm = "RING",
                       .protocol = "LL128"};
  }
  return {.call = call, .handle = start(descriptor), .channels = channels};
}

CommandPtr Comm::launch(const Plan& plan, void* stream, int64_t duration_ns, bool held) {
  Launched launched;
  int64_t miscount = 0;
  bool replayed = false;
  for (const Call& call : plan) {
    replayed |= call.captured;
    if (hides_broadcasts && call.function == std::string_view("Broadcast")) {
      miscount = 1;
    } else {
      miscount = call.peer == rank_ ? -1 : miscount;
      stop(launched.tasks.emplace_back(queue(call)).handle);
    }
  }
  const std::scoped_lock lock(mutex_);
  launched.kernel = last_ = simulation::launch(stream, duration_ns, held, last_);
  launched.watched = std::max<int64_t>(std::ssize(kernels_) + miscount_, 0);
  miscount_ += replayed && ran_eagerly_ ? -1 : miscount;
  ran_eagerly_ = !replayed;
  kernels_.push_back(last_);
  launched_.push_back(std::move(launched));
  return last_;
}

void* Comm::startLink(const Task& task, bool sends) const {
  const int neighbour = (rank_ + (sends ? 1 : size_ - 1)) % size_;
  api::Descriptor descriptor{.kind = api::kProxyOp, .parent = task.handle};
  descriptor.proxy_op = {.pid = getpid(),
                         .channel = static_cast<uint8_t>(task.channels - 1),
                         .peer = task.call.peer >= 0 ? task.call.peer : neighbour,
                         .steps = kSteps,
                         .sends = static_cast<int>(sends)};
  void* link = start(descriptor);
  enter(link, api::kProxyOpInProgress, 0);
  return link;
}

void* Comm::postStep(void* link, bool sends, int index) const {
  api::Descriptor descriptor{.kind = api::kProxyStep, .parent = link};
  descriptor.proxy_step = {index};
  void* step = start(descriptor);
  enter(step, sends ? api::kSendWaitsForGpu : api::kRecvWaitsForPeer, 0);
  return step;
}

void Comm::finishStep(void* step, bool sends) const {
  enter(step, sends ? api::kSendWaitsForPeer : api::kRecvWaitsForFlush, kStepBytes);
  enter(step, sends ? api::kSendWaitsForNetwork : api::kRecvWaitsForGpu, kStepBytes);
  stop(step);
}

/// A task's last channel goes over the network, where its recv stalls until the kernel's end.
void Comm::startLinks(const Task& task, std::vector<void*>& stalled_links,
                      std::vector<void*>& stalled_steps) const {
  for (const bool sends : {true, false}) {
    if (task.channels == 0 || task.call.function == std::string_view(sends ? "Recv" : "Send")) {
      continue;
    }
    void* link = startLink(task, sends);
    for (int index = 0; index < kSteps; ++index) {
      void* step = postStep(link, sends, index);
      sends || index < kStepsOfAStuckRecv ? finishStep(step, sends) : stalled_steps.push_back(step);
    }
    sends ? stop(link) : stalled_links.push_back(link);
  }
}

void Comm::follow(const Launched& launched) {
  CommandPtr kernel;
  const auto has_started = [&] {
    const std::scoped_lock lock(mutex_);
    kernel = launched.watched < kernels_.size() ? kernels_[launched.watched] : nullptr;
    return kernel && startNs(kernel);
  };
  if (!await(has_started)) {
    return;
  }
  std::vector<void*> channels;
  std::vector<void*> stalled_steps;
  std::vector<void*> stalled_links;
  for (const Task& task : launched.tasks) {
    startLinks(task, stalled_links, stalled_steps);
    for (int channel = 0; channel < task.channels; ++channel) {
      api::Descriptor descriptor{.kind = api::kKernelChannel, .parent = task.handle};
      descriptor.kernel_channel = {.channel = static_cast<uint8_t>(channel),
                                   .start_gpu_ns = kGpuEpochNs + startNs(kernel).value_or(0)};
      channels.push_back(start(descriptor));
    }
  }

  if (!await([&] { return endNs(kernel).has_value(); })) {
    return;
  }
  for (void* channel : channels) {
    enter(channel, api::kKernelChannelStopped, kGpuEpochNs + endNs(kernel).value_or(0));
    stop(channel);
  }
  for (void* step : stalled_steps) {
    finishStep(step, false);
  }
  for (void* link : stalled_links) {
    stop(link);
  }
}

}  // namespace simulation
