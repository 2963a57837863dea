#include "proxy.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <string>
#include <string_view>

#include "record/clock.h"

namespace emulator {
namespace {

namespace api = commlens::nccl::abi;

/// The GPU's timer counts from an epoch of its own.
constexpr uint64_t kGpuEpochNs = 1'700'000'000'000'000'000;

bool isBroadcast(const ApiCall& call) {
  return call.function == std::string_view("Broadcast");
}

}  // namespace

const Profiler* openPlugin() {
  const char* name = std::getenv("NCCL_PROFILER_PLUGIN");  // NOLINT(concurrency-mt-unsafe)
  if (name == nullptr) {
    return nullptr;
  }
  void* library = dlopen(("libnccl-profiler-" + std::string(name) + ".so").c_str(), RTLD_NOW);
  return static_cast<Profiler*>(library != nullptr ? dlsym(library, "ncclProfiler_v5") : nullptr);
}

Proxy::Proxy(const Profiler& plugin, uint64_t id, int rank, int size)
    : plugin_(plugin), rank_(rank), size_(size) {
  plugin_.init(&context_, id, &mask_, nullptr, size, size, rank, nullptr);
  thread_ = std::thread([this] {
    Plan next;
    const auto has_work = [&] {
      next = uploaded_.empty() ? Plan{} : uploaded_.front();
      return !next.empty();
    };
    while (await(has_work)) {
      follow(next);
      const std::scoped_lock lock(mutex_);
      uploaded_.pop_front();
    }
  });
}

Proxy::~Proxy() {
  stop();
}

std::atomic<bool>& Proxy::skipsAChannel() {
  static std::atomic<bool> skips = false;
  return skips;
}

template <typename Condition>
bool Proxy::await(const Condition& condition) {
  for (; !stopping_; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    const std::scoped_lock lock(mutex_);
    if (condition()) {
      return true;
    }
  }
  return false;
}

void Proxy::drain() {
  await([&] { return uploaded_.empty() || uploaded_.front().back().count > works_.size(); });
}

void Proxy::stop() {
  if (!stopping_.exchange(true)) {
    thread_.join();
    plugin_.finalize(context_);
  }
}

void* Proxy::start(api::Descriptor descriptor) const {
  void* handle = nullptr;
  // A kind of event is also on when one below it is.
  if (descriptor.kind == api::kGroupApi ? mask_ != 0 : (descriptor.kind & mask_) != 0) {
    descriptor.rank = rank_;
    plugin_.start(context_, &handle, &descriptor);
  }
  return handle;
}

void Proxy::enter(void* handle, int state, uint64_t argument) const {
  api::StateArguments arguments{.stop_gpu_ns = argument};
  if (handle != nullptr) {
    plugin_.enter_state(handle, state, &arguments);
  }
}

void Proxy::stop(void* handle) const {
  if (handle != nullptr) {
    plugin_.stop(handle);
  }
}

void* Proxy::beginGroup() const {
  return start({.kind = api::kGroupApi});
}

void Proxy::announce(ApiCall& call, void* group) const {
  api::Descriptor descriptor{.kind = api::kCollApi, .parent = group};
  if (call.peer >= 0) {
    descriptor.kind = api::kP2pApi;
    descriptor.p2p_api = {.function = call.function,
                          .count = call.count,
                          .datatype = call.datatype,
                          .captured = call.captured};
  } else {
    descriptor.coll_api = {.function = call.function,
                           .count = call.count,
                           .datatype = call.datatype,
                           .root = call.root,
                           .captured = call.captured};
  }
  call.handle = start(descriptor);
  stop(call.handle);
}

Proxy::Plan Proxy::prepare(const std::vector<ApiCall>& calls) {
  std::set<int> roots;
  for (const ApiCall& call : calls) {
    if (isBroadcast(call)) {
      roots.insert(call.root);
    }
  }
  const std::scoped_lock lock(mutex_);
  last_group_was_captured_ = calls.front().captured;
  Plan plan;
  for (const ApiCall& call : calls) {
    // A broadcast's task is made without the profiler's mask, so the plugin never hears of it.
    Task& task = plan.emplace_back(Task{.call = call, .shown = !isBroadcast(call)});
    if (call.peer < 0) {
      task.channels = skipsAChannel() ? kChannels - 1 : kChannels;
    } else if (call.peer != rank_) {
      task.channels = 1;  // of those that it names, which is all that a small message needs
    }
    // Broadcasts from several roots, and a message to oneself, get no op that the host counts.
    const bool counted = task.shown ? task.channels > 0 && !call.captured : roots.size() == 1;
    task.count = counted ? ++host_count_ : 0;
  }
  return plan;
}

void* Proxy::startTask(const Task& task) const {
  const ApiCall& call = task.call;
  api::Descriptor descriptor{.kind = api::kColl, .parent = call.handle};
  if (call.peer >= 0) {
    descriptor.kind = api::kP2p;
    descriptor.p2p = {.function = call.function,
                      .datatype = call.datatype,
                      .count = call.count,
                      .peer = call.peer,
                      .channels = 1};
  } else {
    descriptor.coll = {.function = call.function,
                       .count = call.count,
                       .root = call.root,
                       .datatype = call.datatype,
                       .channels = kChannels,
                       .algorithm = "RING",
                       .protocol = "LL128"};
  }
  return start(descriptor);
}

void Proxy::upload(Plan& plan) {
  Plan watched;
  for (Task& task : plan) {
    if (task.shown) {
      task.handle = startTask(task);
      stop(task.handle);
    }
    const std::scoped_lock lock(mutex_);
    if (task.shown && task.channels > 0) {
      // A replay is only counted while the communicator's last group was a captured one.
      task.count = task.call.captured && last_group_was_captured_ ? ++host_count_ : task.count;
      watched.push_back(task);
    }
  }
  if (!watched.empty()) {
    const std::scoped_lock lock(mutex_);
    uploaded_.push_back(std::move(watched));
  }
}

void Proxy::count(const Plan& plan, const CommandPtr& kernel) {
  const std::scoped_lock lock(mutex_);
  works_.insert(works_.end(), plan.size(), kernel);
}

void* Proxy::startLink(const Task& task, bool sends) const {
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

void Proxy::finishStep(void* step, bool sends) const {
  enter(step, sends ? api::kSendWaitsForPeer : api::kRecvWaitsForFlush, kStepBytes);
  enter(step, sends ? api::kSendWaitsForNetwork : api::kRecvWaitsForGpu, kStepBytes);
  stop(step);
}

/// A task's last channel goes over the network, where its recv stalls until the kernel's end.
void Proxy::startLinks(const Task& task, std::vector<void*>& links,
                       std::vector<void*>& steps) const {
  for (const bool sends : {true, false}) {
    if (task.call.function == std::string_view(sends ? "Recv" : "Send")) {
      continue;
    }
    void* link = startLink(task, sends);
    for (int index = 0; index < kSteps; ++index) {
      api::Descriptor descriptor{.kind = api::kProxyStep, .parent = link};
      descriptor.proxy_step = {index};
      void* step = start(descriptor);
      enter(step, sends ? api::kSendWaitsForGpu : api::kRecvWaitsForPeer, 0);
      sends || index < kStepsOfAStuckRecv ? finishStep(step, sends) : steps.push_back(step);
    }
    sends ? stop(link) : links.push_back(link);
  }
}

void Proxy::follow(const Plan& plan) {
  // A count of 0 is that of the memory in which the GPU notes times, before it has noted any.
  const auto gpu_ns = [&](const Task& task, std::optional<int64_t> Times::* moment) {
    std::optional<int64_t> ns = 0;
    const bool came =
        task.count == 0 || await([&] {
          ns = task.count <= works_.size() ? timesOf(works_[task.count - 1]).*moment : std::nullopt;
          return ns.value_or(INT64_MAX) <= commlens::record::nowNs();
        });
    const uint64_t epoch_ns = task.count == 0 ? 0 : kGpuEpochNs;
    return came ? std::optional(epoch_ns + ns.value_or(0)) : std::nullopt;
  };
  std::vector<std::pair<const Task*, void*>> channels;
  std::vector<void*> stalled_steps;
  std::vector<void*> stalled_links;
  for (const Task& task : plan) {
    const auto start_ns = gpu_ns(task, &Times::start_ns);
    if (!start_ns) {
      return;
    }
    startLinks(task, stalled_links, stalled_steps);
    for (int channel = 0; channel < task.channels; ++channel) {
      api::Descriptor descriptor{.kind = api::kKernelChannel, .parent = task.handle};
      descriptor.kernel_channel = {.channel = static_cast<uint8_t>(channel),
                                   .start_gpu_ns = *start_ns};
      channels.emplace_back(&task, start(descriptor));
    }
  }
  for (const auto& [task, channel] : channels) {
    const auto end_ns = gpu_ns(*task, &Times::end_ns);
    if (!end_ns) {
      return;
    }
    enter(channel, api::kKernelChannelStopped, *end_ns);
    stop(channel);
  }
  for (void* step : stalled_steps) {
    finishStep(step, false);
  }
  for (void* link : stalled_links) {
    stop(link);
  }
}

}  // namespace emulator
