#include "hook/arguments.h"

#include <ATen/SparseTensorImpl.h>

#include <algorithm>
#include <array>
#include <string>

namespace commlens {
namespace {

// In the order of c10d::ReduceOp::RedOpType.
constexpr auto kReduceOps = std::to_array<std::string_view>(
    {"sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum"});

// NOLINTNEXTLINE(misc-no-recursion): schemas nest lists two deep.
void flatten(const c10::IValue& value, Tensors& tensors) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      flatten(item, tensors);
    }
  } else if (value.isTensor() && value.toTensor().defined()) {
    tensors.push_back(&value.toTensor());
  }
}

int64_t bytesOf(const Tensors& tensors) {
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

}  // namespace

Roles::Roles(const OpSpec& spec, const c10::FunctionSchema& schema)
    : count(schema.arguments().size()),
      returns_work(!schema.returns().empty()),
      group(schema.argumentIndexWithName("process_group")),
      inputs(schema.argumentIndexWithName(spec.inputs)),
      outputs(schema.argumentIndexWithName(spec.outputs)),
      reduce_op(schema.argumentIndexWithName("reduce_op")),
      async_op(schema.argumentIndexWithName("async_op")),
      root(schema.argumentIndexWithName("root_rank")),
      peer(schema.argumentIndexWithName(spec.lane == Lane::kSend ? "dst" : "src")),
      tag(schema.argumentIndexWithName("tag")),
      input_splits(schema.argumentIndexWithName("input_split_sizes")),
      output_splits(schema.argumentIndexWithName("output_split_sizes")) {
  TORCH_CHECK(group && (spec.inputs.empty() || (inputs && outputs)), "unknown schema ", schema);
}

Arguments::Arguments(const OpSpec& spec, const Roles& roles, const torch::jit::Stack& stack)
    : spec_(spec), roles_(roles), values_(torch::jit::last(stack, roles.count)) {
  if (!roles.inputs || !roles.outputs) {
    device_ = values_.front().toTensor().device();
    return;
  }
  flatten(values_[*roles.inputs], inputs_);
  flatten(values_[*roles.outputs], outputs_);
  if (const Tensors& any = inputs_.empty() ? outputs_ : inputs_; !any.empty()) {
    device_ = any.front()->device();
  }
}

c10::intrusive_ptr<c10d::ProcessGroup> Arguments::processGroup() const {
  return unbox<c10d::ProcessGroup>(values_[roles_.group.value_or(0)]);
}

bool Arguments::asyncOp() const {
  return roles_.async_op && values_[*roles_.async_op].toBool();
}

Counter Arguments::counter() const {
  return {.lane = spec_.lane,
          .peer = integer(roles_.peer).value_or(0),
          .tag = integer(roles_.tag).value_or(0)};
}

std::optional<int64_t> Arguments::integer(Roles::Index index) const {
  return index ? std::optional(values_[*index].toInt()) : std::nullopt;
}

int64_t Arguments::wholeBytes(int64_t group_size) const {
  switch (spec_.whole) {
    case Whole::kInputs:
      return bytesOf(inputs_);
    case Whole::kOutputs:
      return bytesOf(outputs_);
    case Whole::kLargerSide:
      return std::max(bytesOf(inputs_), bytesOf(outputs_));
    case Whole::kInputsPerRank:
      return bytesOf(inputs_) * group_size;
    case Whole::kOutputsPerRank:
      return bytesOf(outputs_) * group_size;
  }
  return 0;
}

void Arguments::readSplits(Roles::Index index, std::optional<std::vector<int64_t>>& splits) const {
  if (index && !values_[*index].toListRef().empty()) {
    splits = values_[*index].toIntVector();
  } else {
    splits.reset();
  }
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
  if (roles_.reduce_op) {
    const size_t type = unbox<c10d::ReduceOp>(values_[*roles_.reduce_op])->op_;
    call.reduce_op = type < kReduceOps.size() ? kReduceOps[type] : "unknown";
  }
  call.peer = group.globalRank(integer(roles_.peer));
  call.tag = integer(roles_.tag);
  call.root = group.globalRank(integer(roles_.root));
  call.bytes = wholeBytes(group.fields().size);
  readShapes(inputs_, call.input_shapes);
  readShapes(outputs_, call.output_shapes);
  readSplits(roles_.input_splits, call.input_splits);
  readSplits(roles_.output_splits, call.output_splits);
}

}  // namespace commlens
