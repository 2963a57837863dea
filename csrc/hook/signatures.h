// The C++ types of the ops that jobs issue at every step. A kernel of the right type spares the op
// being boxed and unboxed, which allocates. Any other op, and one whose type differs in some torch,
// gets the boxed kernel.
#pragma once

#include <tuple>
#include <vector>

#include "hook/arguments.h"
#include "hook/forwarding_work.h"

namespace commlens {

/// Calls `visit.operator()<Signature>(variant)` for each.
template <typename Visit>
void forEachSignature(const Visit& visit) {
  using at::Tensor;
  using at::TensorList;
  using Integers = std::vector<int64_t>;
  using Lists = std::vector<std::vector<Tensor>>;
  using Pg = const ProcessGroupPtr&;
  using Reduce = const c10::intrusive_ptr<c10d::ReduceOp>&;
  using WithTensor = std::tuple<Tensor, WorkPtr>;
  using WithList = std::tuple<std::vector<Tensor>, WorkPtr>;

  // clang-format off
  visit.template operator()<WithList(TensorList, Pg, Reduce, const std::optional<Tensor>&, bool, int64_t)>("allreduce_");
  visit.template operator()<WorkPtr(TensorList, Pg, Reduce, bool, int64_t)>("allreduce_coalesced_");
  visit.template operator()<WithList(TensorList, Pg, int64_t, int64_t, bool, int64_t)>("broadcast_");
  visit.template operator()<std::tuple<Lists, WorkPtr>(const Lists&, TensorList, Pg, bool, int64_t)>("allgather_");
  visit.template operator()<WithTensor(Tensor&, Tensor&, Pg, bool, int64_t)>("_allgather_base_");
  visit.template operator()<WorkPtr(TensorList, TensorList, Pg, bool)>("allgather_into_tensor_coalesced_");
  visit.template operator()<WithTensor(Tensor&, Tensor&, Pg, Reduce, bool, int64_t)>("_reduce_scatter_base_");
  visit.template operator()<WorkPtr(TensorList, TensorList, Pg, Reduce, bool, int64_t)>("reduce_scatter_tensor_coalesced_");
  visit.template operator()<WorkPtr(Tensor&, Tensor&, Pg, Integers, Integers, bool, int64_t)>("alltoall_base_");
  visit.template operator()<WorkPtr(Tensor, Pg, const Integers&, bool, int64_t)>("barrier");
  visit.template operator()<WorkPtr(TensorList, Pg, int64_t, int64_t)>("send");
  visit.template operator()<WorkPtr(TensorList, Pg, int64_t, int64_t)>("recv_");
  // clang-format on
}

}  // namespace commlens
