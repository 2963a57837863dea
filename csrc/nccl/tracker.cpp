#include "nccl/tracker.h"

#include <unistd.h>

#include <random>

namespace commlens::nccl {

namespace {

template <typename Api>
std::optional<int> broadcastRoot(const Api& api) {
  if constexpr (requires { api.root; }) {
    if (opOf(api.function) == "broadcast") {
      return api.root;
    }
  }
  return std::nullopt;
}

}  // namespace

using Type = Handle::Type;

// At random, since a proxy is also shown other processes' handles, and pids repeat in containers.
Tracker::Tracker() : last_id_(uint64_t{std::random_device{}()} << 20) {}

Handle Tracker::open(uint64_t id, const char* name, int size, int rank) {
  comms_.emplace(++last_id_, std::make_shared<Comm>(id, name, size, rank));
  return {.id = last_id_, .type = Type::kComm};
}

void Tracker::close(Handle comm) {
  const auto entry = comms_.extract(comm.id);
  if (!entry) {
    return;
  }
  const Comm* closed = entry.mapped().get();
  const auto on_it = [&](const Call& call) { return &call.request->comm() == closed; };
  calls_.eraseIf(on_it);
  captured_calls_.eraseIf(on_it);
  links_.abandon(*closed);
  task_order_.erase(closed);
  // NCCL lets its proxy finish first, unless it is aborting.
  tasks_.eraseIf([&](const Queued& task) {
    if (&task.run->comm() != closed) {
      return false;
    }
    task.run->abandon();
    return true;
  });
}

template <typename Api>
Handle Tracker::startCall(Handle comm, Handle group, const Api& api) {
  const auto found = comms_.find(comm.id);
  if (found == comms_.end()) {
    return {};
  }
  const Call call{.request = Request::current(found->second, opOf(api.function),
                                              bytesOf(api.count, api.datatype), api.captured),
                  .captured = api.captured};
  api.captured ? captured_calls_.add(++last_id_, call) : calls_.add(++last_id_, call);
  found->second->noteCall(group.id, broadcastRoot(api), api.captured);
  return {.id = last_id_, .type = Type::kCall};
}

template <typename Fields>
Handle Tracker::startTask(Handle parent, const Fields& fields) {
  Call* call = calls_.find(parent.id);
  call = call != nullptr ? call : captured_calls_.find(parent.id);
  if (call == nullptr) {
    return {};
  }
  Comm& comm = call->request->comm();
  const Task task(fields, comm);
  comm.noteTask(call->captured, /*watched=*/task.channels > 0);
  const auto run = task.channels > 0 ? call->request->runFor(task, ++call->runs) : nullptr;
  calls_.erase(parent.id);
  if (!run) {
    return {};
  }
  run->add(task);
  tasks_.add(++last_id_, {.run = run, .unstarted = task.channels, .unstopped = task.channels});
  std::deque<uint64_t>& order = task_order_[&comm];
  if (order.size() == kMostTasks) {
    order.pop_front();
  }
  order.push_back(last_id_);
  return {.id = last_id_, .type = Type::kTask};
}

Handle Tracker::startChannel(Handle parent, const abi::KernelChannel& channel) {
  Queued* task = tasks_.find(parent.id);
  if (task == nullptr || task->unstarted == 0) {
    return {};
  }
  --task->unstarted;
  task->run->startChannel(channel.channel, channel.start_gpu_ns);
  return {.id = parent.id, .type = Type::kChannel, .part = channel.channel};
}

Handle Tracker::startLink(Handle parent, const abi::ProxyOp& op) {
  static const pid_t pid = getpid();
  const Queued* task = op.pid == pid ? tasks_.find(parent.id) : nullptr;
  if (task == nullptr) {
    return {};
  }
  links_.add(++last_id_, task->run, op);
  return {.id = last_id_, .type = Type::kLink};
}

Handle Tracker::start(Handle comm, const abi::Descriptor& descriptor) {
  const Handle parent = Handle::from(descriptor.parent);
  switch (descriptor.kind) {
    case abi::kGroupApi:
      return {.id = ++last_id_, .type = Type::kGroup};
    case abi::kCollApi:
      return startCall(comm, parent, descriptor.coll_api);
    case abi::kP2pApi:
      return startCall(comm, parent, descriptor.p2p_api);
    case abi::kColl:
      return startTask(parent, descriptor.coll);
    case abi::kP2p:
      return startTask(parent, descriptor.p2p);
    case abi::kKernelChannel:
      return startChannel(parent, descriptor.kernel_channel);
    case abi::kProxyOp:
      return startLink(parent, descriptor.proxy_op);
    case abi::kProxyStep:
      return {.id = parent.id,
              .type = Type::kStep,
              .part = static_cast<uint8_t>(descriptor.proxy_step.step)};
    default:
      return {};
  }
}

void Tracker::enterState(Handle handle, int state, const abi::StateArguments& arguments) {
  if (handle.type == Type::kStep) {
    links_.enterState(handle.id, handle.part, state, arguments.step_bytes);
  } else if (handle.type == Type::kLink && state == abi::kProxyOpInProgress) {
    links_.begin(handle.id);
  } else if (handle.type == Type::kChannel && state == abi::kKernelChannelStopped) {
    if (Queued* task = tasks_.find(handle.id)) {
      task->run->stopChannel(handle.part, arguments.stop_gpu_ns);
      if (--task->unstopped == 0) {
        finishTask(handle.id, task->run->comm());
      }
    }
  }
}

/// A communicator's kernels run in order, so the earlier ones have ended too.
void Tracker::finishTask(uint64_t id, const Comm& comm) {
  const std::shared_ptr<Run> finished = tasks_.find(id)->run;
  tasks_.erase(id);
  for (std::deque<uint64_t>& order = task_order_[&comm]; !order.empty() && order.front() <= id;
       order.pop_front()) {
    if (const Queued* earlier = tasks_.find(order.front());
        earlier != nullptr && earlier->run != finished) {
      earlier->run->passOver();
    }
  }
}

/// A call's or a task's stop only means that it has been queued.
void Tracker::stop(Handle handle) {
  if (handle.type == Type::kStep) {
    links_.finishStep(handle.id, handle.part);
  } else if (handle.type == Type::kLink) {
    links_.finish(handle.id);
  }
}

}  // namespace commlens::nccl
