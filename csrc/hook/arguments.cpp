#include "hook/arguments.h"

#include <ATen/SparseTensorImpl.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <array>
#include <string>

namespace commlens {
namespace {

// In the order of c10d::ReduceOp::RedOpType.
constexpr auto kReduceOps = std::to_array<std::string_view>(
    {"sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum"});

constexpr auto kRolesByName = std::to_array<std::pair<std::string_view, Role>>({
    {"process_group", Role::kGroup},
    {"group_name", Role::kGroupName},
    {"reduce_op", Role::kReduceOp},
    {"red_op", Role::kReduceOp},
    {"async_op", Role::kAsyncOp},
    {"root_rank", Role::kRoot},
    {"root", Role::kRoot},
    {"dst", Role::kPeer},
    {"src", Role::kPeer},
    {"tag", Role::kTag},
    {"input_split_sizes", Role::kInputSplits},
    {"output_split_sizes", Role::kOutputSplits},
});

[[gnu::noinline]] int64_t bytesOf(const Tensors& tensors) {
  size_t bytes = 0;
  for (const at::Tensor* tensor : tensors) {
    if (tensor->is_sparse()) {
      // Not through _values(), which would be a dispatcher op, and so a row in the profiler.
      const auto* sparse = dynamic_cast<const at::SparseTensorImpl*>(tensor->unsafeGetTensorImpl());
      bytes += sparse->values().nbytes() + sparse->indices().nbytes();
    } else {
      bytes += tensor->numel() * tensor->itemsize();
    }
  }
  return static_cast<int64_t>(bytes);
}

void readShapes(const Tensors& tensors, std::vector<record::Shape>& shapes) {
  shapes.clear();
  for (const at::Tensor* tensor : tensors) {
    shapes.emplace_back(tensor->sizes().data(), tensor->sizes().size());
  }
}

/// torch looks names up slowly, and these are few.
template <typename Key, typename Lookup>
std::string_view cachedName(Key key, const Lookup& lookup) {
  thread_local std::map<Key, std::string> names;
  auto found = names.find(key);
  if (found == names.end()) {
    found = names.emplace(key, lookup()).first;
  }
  return found->second;
}

std::optional<std::string_view> dtypeOf(const Tensors& tensors) {
  if (tensors.empty()) {
    return std::nullopt;
  }
  const c10::ScalarType type = tensors.front()->scalar_type();
  if (std::ranges::any_of(tensors, [&](auto* tensor) { return tensor->scalar_type() != type; })) {
    return "mixed";
  }
  return cachedName(type, [&] { return c10::getDtypeNames(type).first; });
}

void readSplits(record::Shape given, std::optional<std::vector<int64_t>>& splits) {
  if (given.empty()) {
    splits.reset();
  } else {
    splits.emplace(given.begin(), given.end());
  }
}

void addTensors(const Tensors& tensors, record::Fingerprint& fingerprint) {
  fingerprint.add(tensors.size());
  for (const at::Tensor* tensor : tensors) {
    fingerprint.add(static_cast<uint64_t>(tensor->scalar_type()));
    fingerprint.add(record::Shape(tensor->sizes().data(), tensor->sizes().size()));
    if (tensor->is_sparse()) {
      fingerprint.add(bytesOf({tensor}));
    }
  }
}

}  // namespace

Roles rolesOf(const OpSpec& spec, const c10::FunctionSchema& schema) {
  Roles roles(schema.arguments().size(), Role::kNone);
  const auto assign = [&](std::string_view name, Role role) {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    if (index) {
      roles[*index] = role;
    }
    return index.has_value();
  };
  for (const auto& [name, role] : kRolesByName) {
    assign(name, role);
  }
  bool known =
      std::ranges::count(roles, Role::kGroup) + std::ranges::count(roles, Role::kGroupName) == 1;
  if (spec.inputs.empty()) {
    roles.front() = Role::kDevice;
  } else if (spec.inputs == spec.outputs) {
    known &= assign(spec.inputs, Role::kInPlace);
  } else {
    known &= assign(spec.inputs, Role::kInputs) && assign(spec.outputs, Role::kOutputs);
  }
  TORCH_CHECK(known, "unknown schema ", schema);
  return roles;
}

// NOLINTNEXTLINE(misc-no-recursion): schemas nest lists two deep.
void Arguments::takeBoxed(Role role, const c10::IValue& value) {
  switch (role) {
    case Role::kNone:
      break;
    case Role::kGroup:
      take(role, unbox<c10d::ProcessGroup>(value));
      break;
    case Role::kGroupName:
      take(role, c10d::resolve_process_group(value.toStringRef()));
      break;
    case Role::kReduceOp:
      if (value.isString()) {
        reduce_op_ = std::ranges::find(kReduceOps, value.toStringView()) - kReduceOps.begin();
      } else {
        take(role, unbox<c10d::ReduceOp>(value));
      }
      break;
    case Role::kAsyncOp:
      take(role, value.toBool());
      break;
    case Role::kRoot:
    case Role::kPeer:
    case Role::kTag:
      take(role, value.toInt());
      break;
    case Role::kInputSplits:
    case Role::kOutputSplits:
      take(role, unboxed_splits_.at(role == Role::kInputSplits ? 0 : 1) = value.toIntVector());
      break;
    default:
      if (value.isTensor()) {
        take(role, value.toTensor());
      } else if (value.isList()) {
        for (const c10::IValue& item : value.toListRef()) {
          takeBoxed(role, item);
        }
      }
  }
}

void Arguments::take(Role role, const at::Tensor& tensor) {
  in_place_ |= role == Role::kInPlace;
  if (role == Role::kNone || !tensor.defined()) {
    return;
  }
  if (role == Role::kOutputs ? !device_ : inputs_.empty()) {
    device_ = tensor.device();
  }
  if (role != Role::kDevice) {
    (role == Role::kOutputs ? outputs_ : inputs_).push_back(&tensor);
  }
}

void Arguments::take(Role role, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    take(role, tensor);
  }
}

void Arguments::take(Role role, const std::vector<std::vector<at::Tensor>>& lists) {
  for (const at::TensorList tensors : lists) {
    take(role, tensors);
  }
}

void Arguments::take(Role role, const std::vector<int64_t>& values) {
  if (role == Role::kInputSplits) {
    input_splits_ = values;
  } else if (role == Role::kOutputSplits) {
    output_splits_ = values;
  }
}

void Arguments::take(Role role, int64_t value) {
  if (role == Role::kRoot) {
    root_ = value;
  } else if (role == Role::kPeer) {
    peer_ = value;
  } else if (role == Role::kTag) {
    tag_ = value;
  }
}

void Arguments::take(Role role, const c10::intrusive_ptr<c10d::ReduceOp>& reduce_op) {
  if (role == Role::kReduceOp && reduce_op) {
    reduce_op_ = reduce_op->op_;
  }
}

int64_t Arguments::messageBytes(int64_t group_size) const {
  switch (spec_.sized_by) {
    case SizedBy::kInputs:
      return bytesOf(inputs_);
    case SizedBy::kOutputs:
      return bytesOf(outputs());
    case SizedBy::kLargerSide:
      return std::max(bytesOf(inputs_), bytesOf(outputs()));
    case SizedBy::kInputsPerRank:
      return bytesOf(inputs_) * group_size;
    case SizedBy::kOutputsPerRank:
      return bytesOf(outputs()) * group_size;
  }
  return 0;
}

bool Arguments::tracksGrad() const {
  const auto is_parameter = [](const at::Tensor* tensor) {
    return tensor->requires_grad() && tensor->is_leaf();
  };
  return std::ranges::any_of(inputs_, is_parameter) && c10::GradMode::is_enabled();
}

void Arguments::describe(const Route& route, record::Call& call) const {
  const Group& group = *route.group;
  const c10::Device device = device_.value_or(c10::kCPU);
  call.op = spec_.op;
  call.variant = spec_.variant;
  call.backend = route.backend;
  call.device = cachedName(std::pair(device.type(), device.index()), [&] { return device.str(); });
  call.dtype = dtypeOf(inputs_.empty() ? outputs_ : inputs_);
  call.reduce_op.reset();
  if (reduce_op_) {
    call.reduce_op = *reduce_op_ < kReduceOps.size() ? kReduceOps.at(*reduce_op_) : "unknown";
  }
  call.peer = group.globalRank(peer_);
  call.tag = tag_;
  call.tracks_grad = tracksGrad();
  call.root = group.globalRank(root_);
  call.bytes = messageBytes(group.fields().size);
  readShapes(inputs_, call.input_shapes);
  readShapes(outputs(), call.output_shapes);
  readSplits(input_splits_, call.input_splits);
  readSplits(output_splits_, call.output_splits);
}

[[gnu::hot, gnu::flatten]] void Arguments::addTo(record::Fingerprint& fingerprint) const {
  const c10::Device device = device_.value_or(c10::kCPU);
  fingerprint.add(op_index_ | size_t{reduce_op_.value_or(0)} << 8 |
                  static_cast<size_t>(device.type()) << 16 |
                  static_cast<size_t>(tracksGrad()) << 24 |
                  size_t{static_cast<uint16_t>(device.index())} << 32);
  fingerprint.add(peer_.value_or(root_.value_or(0)));
  fingerprint.add(tag_.value_or(0));
  addTensors(inputs_, fingerprint);
  addTensors(outputs_, fingerprint);
  fingerprint.add(input_splits_);
  fingerprint.add(output_splits_);
}

}  // namespace commlens
