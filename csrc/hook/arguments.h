#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <optional>

#include "hook/group_registry.h"
#include "hook/op_table.h"
#include "process/group.h"
#include "record/definitions.h"

namespace commlens {

using Tensors = c10::SmallVector<const at::Tensor*, 4>;

/// IValue::toCustomClass() without its slow check of the type, which the schema has settled.
template <typename T>
c10::intrusive_ptr<T> unbox(const c10::IValue& value) {
  return c10::static_intrusive_pointer_cast<T>(value.toObjectRef().getSlot(0).toCapsule());
}

/// Where an op's schema keeps each argument that we read. Looked up by name, once.
struct Roles {
  /// Throws if the schema lacks an argument that the table names.
  Roles(const OpSpec& spec, const c10::FunctionSchema& schema);

  using Index = std::optional<int>;
  size_t count;
  bool returns_work;
  Index group, inputs, outputs, reduce_op, async_op, root, peer, tag, input_splits, output_splits;
};

/// A view of one call's arguments. It ends with the dispatch, which consumes them.
class Arguments {
 public:
  Arguments(const OpSpec& spec, const Roles& roles, const torch::jit::Stack& stack);

  [[nodiscard]] c10::intrusive_ptr<c10d::ProcessGroup> processGroup() const;
  [[nodiscard]] const Tensors& inputs() const { return inputs_; }
  /// Null if the op was given no tensor at all.
  [[nodiscard]] std::optional<c10::Device> device() const { return device_; }
  /// False for a send or recv too: whether those block is up to the caller.
  [[nodiscard]] bool asyncOp() const;
  [[nodiscard]] bool anySource() const { return spec_.lane == Lane::kRecv && !roles_.peer; }
  [[nodiscard]] Counter counter() const;

  /// Overwrites all of `call` but `async_op`, reusing its memory.
  void describe(const Route& route, record::Call& call) const;

 private:
  [[nodiscard]] std::optional<int64_t> integer(Roles::Index index) const;
  [[nodiscard]] int64_t wholeBytes(int64_t group_size) const;
  void readSplits(Roles::Index index, std::optional<std::vector<int64_t>>& splits) const;

  const OpSpec& spec_;
  const Roles& roles_;
  c10::ArrayRef<c10::IValue> values_;
  Tensors inputs_;
  Tensors outputs_;
  std::optional<c10::Device> device_;
};

}  // namespace commlens
