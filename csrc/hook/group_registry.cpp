#include "hook/group_registry.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <map>
#include <numeric>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "hook/arguments.h"
#include "hook/hook.h"
#include "hook/nccl_backend.h"
#include "process/fork.h"
#include "process/recorder.h"
#include "record/fingerprint.h"

namespace commlens {
namespace {

using Members = std::optional<std::vector<int64_t>>;

/// Only after a sweep can another group have the address of one that the registry knew.
std::atomic<uint64_t> registry_sweeps = 0;

/// FNV-1a, spelt out because every rank must get the same value, whatever it was built with.
uint32_t hashMembers(const Members& members) {
  uint32_t hash = 2166136261U;
  for (const int64_t rank : members.value_or(std::vector<int64_t>{})) {
    hash = (hash ^ static_cast<uint32_t>(rank)) * 16777619U;
  }
  return hash;
}

/// The description that somebody chose. torch describes the other groups by itself.
std::string labelOf(const c10d::ProcessGroup& process_group) {
  const std::string& description = process_group.getGroupDesc();
  if (description == "default_pg") {
    return "default";
  }
  if (description.empty() || description == "undefined" ||
      description.find(":split:") != std::string::npos ||
      description.find(":shrunk") != std::string::npos) {
    return "group_" + process_group.getGroupName().substr(0, 8);
  }
  return description;
}

/// For a group that Python never declared. Some backends have no options, or wrong ones.
Members membersFromBackend(c10d::ProcessGroup& process_group,
                           const std::optional<record::World>& world) {
  std::vector<int64_t> members(process_group.getSize());
  std::iota(members.begin(), members.end(), 0);
  try {
    const auto options = process_group.getDefaultBackend()->getBackendOptions();
    if (options && options->global_ranks_in_group.size() == members.size()) {
      members.assign(options->global_ranks_in_group.begin(), options->global_ranks_in_group.end());
    } else if (world) {
      return std::nullopt;
    }
  } catch (const c10::Error&) {
    if (world) {
      return std::nullopt;
    }
  }
  if (world && members.at(process_group.getRank()) != world->rank) {
    return std::nullopt;
  }
  return members;
}

/// Every live process group. Any thread may call it.
class GroupRegistry {
 public:
  static GroupRegistry& get() {
    static auto* registry = new GroupRegistry;
    return *registry;
  }

  void declareWorld(const record::World& world) {
    const std::scoped_lock lock(forkSafeMutex<GroupRegistry>());
    generation_ += world_ ? 1 : 0;
    world_ = world;
  }

  void declareGroup(const ProcessGroupPtr& process_group, Members members, uint64_t prior_ops,
                    bool seq_aligned) {
    const std::scoped_lock lock(forkSafeMutex<GroupRegistry>());
    if (!entries_.contains(process_group.get())) {
      add(process_group, std::move(members), prior_ops, seq_aligned);
    }
  }

  void declareJoinedWorld(const ProcessGroupPtr& process_group, const std::string& name,
                          const std::string& rendezvous) {
    const std::scoped_lock lock(forkSafeMutex<GroupRegistry>());
    if (entries_.contains(process_group.get())) {
      return;
    }
    std::vector<int64_t> members(process_group->getSize());
    std::iota(members.begin(), members.end(), 0);
    record::Group& fields = add(process_group, std::move(members), 0, true).fields;
    // Its processes are in different worlds of their own, so they share no generation.
    fields.id = uniqueId(name + ":" + rendezvous);
    fields.rank = process_group->getRank();
    fields.world = name;
  }

  Route* findRoute(const ProcessGroupPtr& process_group, c10::DeviceType device) {
    const std::scoped_lock lock(forkSafeMutex<GroupRegistry>());
    Entry& entry = entryOf(process_group);
    Route& route = entry.routes[device];
    if (!route.group) {
      identifyBackend(*process_group, device, route);
      route.traits = traitsOf(route.backend, device);
      if (route.traits.completion == Completion::kDevice && route.backend_address != nullptr) {
        route.communicator = communicatorOf(process_group);
      }
      route.group = entry.group;
    }
    return &route;
  }

  Route* findSymmetricRoute(const ProcessGroupPtr& process_group) {
    const std::scoped_lock lock(forkSafeMutex<GroupRegistry>());
    Entry& entry = entryOf(process_group);
    Route& route = entry.routes[kSymmetricRoute];
    if (!route.group) {
      record::Group fields = entry.group->fields();
      route.backend = kSymmetricMemory;
      fields.id += ":" + route.backend;
      fields.seq_aligned = !(world_ && world_->late_import);
      route.communicator = std::make_shared<device::Communicator>(nullptr);
      route.group = std::make_shared<Group>(std::move(fields), 0);
    }
    return &route;
  }

  std::vector<std::shared_ptr<device::Communicator>> communicatorsOf(const void* target) {
    const std::scoped_lock lock(forkSafeMutex<GroupRegistry>());
    std::vector<std::shared_ptr<device::Communicator>> found;
    for (const auto& [process_group, entry] : entries_) {
      for (const auto& [device, route] : entry.routes) {
        if (route.communicator && (process_group == target || route.backend_address == target)) {
          found.push_back(route.communicator);
        }
      }
    }
    return found;
  }

 private:
  struct Entry {
    // Keeps the address from being reused, without keeping the group alive.
    c10::weak_intrusive_ptr<c10d::ProcessGroup> process_group;
    record::Group fields;
    uint64_t prior_ops = 0;
    std::shared_ptr<Group> group;
    std::map<c10::DeviceType, Route> routes;
  };

  /// No op that communicates is on this device.
  static constexpr c10::DeviceType kSymmetricRoute = c10::kMeta;

  Entry& entryOf(const ProcessGroupPtr& process_group) {
    const auto found = entries_.find(process_group.get());
    Entry& entry = found != entries_.end()
                       ? found->second
                       : add(process_group, membersFromBackend(*process_group, world_), 0,
                             !(world_ && world_->late_import));
    if (!entry.group) {
      // Only now, since a description can be set after the group is made.
      entry.fields.label = entry.fields.world.value_or(labelOf(*process_group));
      entry.group = std::make_shared<Group>(std::move(entry.fields), entry.prior_ops);
    }
    return entry;
  }

  static void identifyBackend(c10d::ProcessGroup& process_group, c10::DeviceType device,
                              Route& route) {
    try {
      const auto backend = process_group.getBackend(device);
      route.backend = backend->getBackendName();
      route.backend_address = backend.get();
    } catch (const c10::Error&) {
      route.backend = process_group.getBackendName();  // the op is about to fail, and will say why
    }
  }

  /// The last weak reference runs a group's destructor, so the timer's must go before ours.
  static bool retireIfExpired(const Entry& entry) {
    if (!entry.process_group.expired()) {
      return false;
    }
    for (const auto& [device, route] : entry.routes) {
      if (route.communicator) {
        route.communicator->retire();
      }
    }
    return true;
  }

  /// A name comes back when a world is joined again, or a group of the same members is made again.
  std::string uniqueId(const std::string& name) {
    const int earlier = incarnations_[std::hash<std::string>{}(name)]++;
    return earlier > 0 ? name + ":" + std::to_string(earlier) : name;
  }

  Entry& add(const ProcessGroupPtr& process_group, Members members, uint64_t prior_ops,
             bool seq_aligned) {
    if (entries_.size() >= sweep_at_) {
      ++registry_sweeps;
      std::erase_if(entries_, [](const auto& item) { return retireIfExpired(item.second); });
      sweep_at_ = (2 * entries_.size()) + 1;
    }
    std::ostringstream id;
    id << generation_ << ':' << process_group->getGroupName() << ':' << std::hex
       << hashMembers(members);
    int64_t rank = process_group->getRank();
    if (world_) {
      rank = world_->rank;
    } else if (members) {
      rank = members->at(rank);
    }
    Entry entry{.process_group = c10::weak_intrusive_ptr<c10d::ProcessGroup>(process_group),
                .fields = {.id = uniqueId(id.str()),
                           .label = {},
                           .rank = rank,
                           .size = process_group->getSize(),
                           .members = std::move(members),
                           .generation = generation_,
                           .seq_aligned = seq_aligned,
                           .world = {}},
                .prior_ops = prior_ops,
                .group = {},
                .routes = {}};
    return entries_.emplace(process_group.get(), std::move(entry)).first->second;
  }

  std::optional<record::World> world_;
  int64_t generation_ = 0;
  std::unordered_map<const c10d::ProcessGroup*, Entry> entries_;
  size_t sweep_at_ = 0;
  std::unordered_map<size_t, int> incarnations_;
};

}  // namespace

[[gnu::hot]] Route* findRoute(c10d::ProcessGroup& process_group, c10::DeviceType device) {
  struct Found {
    const c10d::ProcessGroup* process_group;
    uint64_t sweeps;
    Route* route;
    c10::DeviceType device;
  };
  thread_local std::array<Found, 16> recent{};

  record::Fingerprint address;
  address.add(reinterpret_cast<uintptr_t>(&process_group));
  Found& found = recent.at(address.value() % recent.size());
  const uint64_t sweeps = registry_sweeps;
  if (found.process_group != &process_group || found.device != device || found.sweeps != sweeps) {
    if (!process_group.hasBackends()) {
      return nullptr;
    }
    Route* route =
        GroupRegistry::get().findRoute(ProcessGroupPtr::reclaim_copy(&process_group), device);
    found = {.process_group = &process_group, .sweeps = sweeps, .route = route, .device = device};
  }
  return found.route;
}

Route* findSymmetricRoute(c10d::ProcessGroup& process_group, c10::DeviceType device) {
  return device == c10::kCUDA && process_group.hasBackends()
             ? GroupRegistry::get().findSymmetricRoute(
                   ProcessGroupPtr::reclaim_copy(&process_group))
             : nullptr;
}

void declareWorld(const record::World& world) {
  GroupRegistry::get().declareWorld(world);
  Recorder::get().setWorld(world);
}

void declareAbort(const void* group_or_backend) {
  settleDevices();
  for (const auto& communicator : GroupRegistry::get().communicatorsOf(group_or_backend)) {
    communicator->fail(device::Communicator::kAborted);
    communicator->retire();
  }
}

void declareShutdown(const void* group) {
  for (const auto& communicator : GroupRegistry::get().communicatorsOf(group)) {
    communicator->probe();
    communicator->retire();
  }
}

void declareJoinedWorld(const std::string& name, const std::string& rendezvous) {
  const ProcessGroupPtr process_group = c10d::resolve_process_group(name);
  if (!process_group->hasBackends()) {
    return;
  }
  record::JoinedWorld world{.rank = static_cast<uint32_t>(process_group->getRank()),
                            .size = static_cast<uint32_t>(process_group->getSize())};
  const size_t length = name.copy(world.name.data(), world.name.size());
  rendezvous.copy(world.rendezvous.data(), world.rendezvous.size());
  if (Recorder::get().join(world)) {
    GroupRegistry::get().declareJoinedWorld(process_group, name.substr(0, length), rendezvous);
  }
}

void declareGroup(const std::string& name, Members members, uint64_t prior_ops, bool seq_aligned) {
  const ProcessGroupPtr process_group = c10d::resolve_process_group(name);
  if (process_group->hasBackends()) {
    GroupRegistry::get().declareGroup(process_group, std::move(members), prior_ops, seq_aligned);
  }
}

}  // namespace commlens
