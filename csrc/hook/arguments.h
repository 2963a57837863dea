// Reads an op's group, tensors and options from the dispatcher's arguments.
#pragma once

#include <ATen/core/function_schema.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <optional>
#include <vector>

#include "hook/group_registry.h"
#include "hook/op_table.h"
#include "process/group.h"
#include "record/definitions.h"
#include "record/fingerprint.h"

namespace commlens {

using Tensors = c10::SmallVector<const at::Tensor*, 16>;
using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

/// IValue::toCustomClass() without its slow check of the type, which the schema has settled.
template <typename T>
c10::intrusive_ptr<T> unbox(const c10::IValue& value) {
  return c10::static_intrusive_pointer_cast<T>(value.toObjectRef().getSlot(0).toCapsule());
}

/// What an argument is to us.
enum class Role : uint8_t {
  kNone,
  kGroup,
  kGroupName,
  kInputs,
  kOutputs,
  kInPlace,
  kDevice,
  kReduceOp,
  kAsyncOp,
  kRoot,
  kPeer,
  kTag,
  kInputSplits,
  kOutputSplits,
};
using Roles = c10::SmallVector<Role, 16>;

/// One for each argument, by its name. Throws if the schema lacks one that the table names.
[[nodiscard]] Roles rolesOf(const OpSpec& spec, const c10::FunctionSchema& schema);

/// A view of one call's arguments. It ends with the dispatch, which may consume them.
class Arguments {
 public:
  explicit Arguments(size_t op_index) : op_index_(op_index), spec_(kOps.at(op_index)) {}

  // Each argument is handed over as the kernel got it: boxed, or as its C++ type.
  void takeBoxed(Role role, const c10::IValue& value);
  void take(Role role, const at::Tensor& tensor);
  void take(Role role, at::TensorList tensors);
  void take(Role role, const std::vector<std::vector<at::Tensor>>& lists);
  void take(Role role, const std::vector<int64_t>& values);
  void take(Role role, int64_t value);
  void take(Role role, bool value) { async_op_ |= role == Role::kAsyncOp && value; }
  void take(Role /*role*/, const ProcessGroupPtr& group) { process_group_ = group.get(); }
  void take(Role role, const c10::intrusive_ptr<c10d::ReduceOp>& reduce_op);
  void take(Role /*role*/, const std::optional<at::Tensor>& /*sparse_indices*/) {}

  [[nodiscard]] size_t opIndex() const { return op_index_; }
  [[nodiscard]] bool isSymmetric() const { return spec_.isSymmetric(); }
  [[nodiscard]] c10d::ProcessGroup& processGroup() const { return *process_group_; }
  [[nodiscard]] const Tensors& inputs() const { return inputs_; }
  /// Null if the op was given no tensor at all.
  [[nodiscard]] std::optional<c10::Device> device() const { return device_; }
  /// False for a send or recv too: whether those block is up to the caller.
  [[nodiscard]] bool asyncOp() const { return async_op_; }
  [[nodiscard]] bool anySource() const {
    return spec_.sequence_kind == SequenceKind::kRecv && !peer_;
  }
  [[nodiscard]] SequenceKey sequenceKey() const {
    return {.kind = spec_.sequence_kind, .peer = peer_.value_or(0), .tag = tag_.value_or(0)};
  }

  /// Overwrites all of `call` but `async_op`, reusing its memory.
  void describe(const Route& route, record::Call& call) const;
  /// Adds all that describe() depends on, the route aside.
  void addTo(record::Fingerprint& fingerprint) const;

 private:
  [[nodiscard]] const Tensors& outputs() const { return in_place_ ? inputs_ : outputs_; }
  [[nodiscard]] bool tracksGrad() const;
  [[nodiscard]] int64_t messageBytes(int64_t group_size) const;

  size_t op_index_;
  const OpSpec& spec_;
  c10d::ProcessGroup* process_group_ = nullptr;
  std::optional<c10::Device> device_;
  bool in_place_ = false;
  bool async_op_ = false;
  std::optional<uint8_t> reduce_op_;
  std::optional<int64_t> root_, peer_, tag_;
  record::Shape input_splits_, output_splits_;
  std::array<std::vector<int64_t>, 2> unboxed_splits_;
  Tensors inputs_, outputs_;
};

}  // namespace commlens
