// The dispatcher's ops that communicate, as one row for each.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "process/group.h"

namespace commlens {

/// The dispatcher's namespace of the ops on symmetric memory, and the backend that they are given.
inline constexpr std::string_view kSymmetricMemory = "symm_mem";

/// Which of an op's tensors make up its message, whose size is the event's `bytes`.
enum class SizedBy : uint8_t { kInputs, kOutputs, kLargerSide, kInputsPerRank, kOutputsPerRank };

/// A dispatcher op: its public name, and the names of its tensor arguments. Every other argument
/// has the same name in all schemas. A row whose op this torch lacks is passed over.
struct OpSpec {
  std::string_view variant;
  std::string_view op;
  std::string_view inputs;  // empty for a barrier, whose tensor only selects the backend
  std::string_view outputs;
  SizedBy sized_by = SizedBy::kInputs;
  SequenceKind sequence_kind = SequenceKind::kCollective;
  std::string_view space = "c10d";

  [[nodiscard]] constexpr bool isSymmetric() const { return space == kSymmetricMemory; }
};

/// One that runs as a kernel on the caller's stream, and does nothing but communicate.
constexpr OpSpec symmetric(std::string_view variant, std::string_view op, std::string_view inputs,
                           std::string_view outputs, SizedBy sized_by = SizedBy::kInputs) {
  return {variant, op, inputs, outputs, sized_by, SequenceKind::kCollective, kSymmetricMemory};
}

// clang-format off
inline constexpr auto kOps = std::to_array<OpSpec>({
  {"allreduce_",                       "all_reduce",     "tensors",       "tensors"},
  {"allreduce_coalesced_",             "all_reduce",     "tensors",       "tensors"},
  {"broadcast_",                       "broadcast",      "tensors",       "tensors"},
  {"reduce_",                          "reduce",         "tensors",       "tensors"},
  {"allgather_",                       "all_gather",     "input_tensors", "output_tensors", SizedBy::kOutputs},
  {"_allgather_base_",                 "all_gather",     "input_tensor",  "output_tensor",  SizedBy::kOutputs},
  {"allgather_coalesced_",             "all_gather",     "input_list",    "output_lists",   SizedBy::kOutputs},
  {"allgather_into_tensor_coalesced_", "all_gather",     "inputs",        "outputs",        SizedBy::kOutputs},
  {"reduce_scatter_",                  "reduce_scatter", "input_tensors", "output_tensors"},
  {"_reduce_scatter_base_",            "reduce_scatter", "input_tensor",  "output_tensor"},
  {"reduce_scatter_tensor_coalesced_", "reduce_scatter", "inputs",        "outputs"},
  {"alltoall_",                        "all_to_all",     "input_tensors", "output_tensors", SizedBy::kLargerSide},
  {"alltoall_base_",                   "all_to_all",     "input",         "output",         SizedBy::kLargerSide},
  {"gather_",                          "gather",         "input_tensors", "output_tensors", SizedBy::kInputsPerRank},
  {"gather_into_tensor_",              "gather",         "input_tensor",  "output_tensor",  SizedBy::kInputsPerRank},
  {"scatter_",                         "scatter",        "input_tensors", "output_tensors", SizedBy::kOutputsPerRank},
  {"barrier",                          "barrier",        "",              ""},
  {"monitored_barrier_",               "barrier",        "",              ""},
  {"send",                             "send",           "tensors",       "tensors",        SizedBy::kInputs, SequenceKind::kSend},
  {"recv_",                            "recv",           "tensors",       "tensors",        SizedBy::kInputs, SequenceKind::kRecv},
  {"recv_any_source_",                 "recv",           "tensors",       "tensors",        SizedBy::kInputs, SequenceKind::kRecv},
  symmetric("one_shot_all_reduce",              "all_reduce",     "input",       "input"),
  symmetric("one_shot_all_reduce_out",          "all_reduce",     "input",       "out"),
  symmetric("one_shot_all_reduce_copy",         "all_reduce",     "local_input", "local_input"),
  symmetric("one_shot_all_reduce_copy_out",     "all_reduce",     "local_input", "out"),
  symmetric("two_shot_all_reduce_",             "all_reduce",     "input",       "input"),
  symmetric("two_shot_all_reduce_out",          "all_reduce",     "input",       "output"),
  symmetric("multimem_all_reduce_",             "all_reduce",     "input",       "input"),
  symmetric("multimem_one_shot_all_reduce",     "all_reduce",     "input",       "input"),
  symmetric("multimem_one_shot_all_reduce_out", "all_reduce",     "input",       "out"),
  symmetric("multimem_one_shot_reduce_out",     "reduce",         "input",       "out"),
  symmetric("tile_reduce",                      "reduce",         "in_tile",     "out_tile"),
  symmetric("multimem_all_gather_out",          "all_gather",     "input",       "out", SizedBy::kOutputs),
  symmetric("reduce_scatter_out",               "reduce_scatter", "input",       "output"),
  symmetric("nccl_reduce_scatter_offset",       "reduce_scatter", "input",       "out"),
  symmetric("multi_root_tile_reduce",           "reduce_scatter", "in_tiles",    "out_tile"),
  symmetric("nvshmem_broadcast",                "broadcast",      "input",       "input"),
  symmetric("nvshmem_all_to_all",               "all_to_all",     "input",       "out", SizedBy::kLargerSide),
  symmetric("nccl_all_to_all_nd",               "all_to_all",     "input",       "out", SizedBy::kLargerSide),
  symmetric("all_to_all_vdev",                  "all_to_all",     "input",       "out", SizedBy::kLargerSide),
  symmetric("all_to_all_vdev_2d",               "all_to_all",     "input",       "out", SizedBy::kLargerSide),
  symmetric("all_to_all_vdev_2d_offset",        "all_to_all",     "input",       "out", SizedBy::kLargerSide),
});
// clang-format on

}  // namespace commlens
