#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "process/group.h"

namespace commlens {

/// Where the whole array is, whose size is an event's `bytes`.
enum class Whole : uint8_t { kInputs, kOutputs, kLargerSide, kInputsPerRank, kOutputsPerRank };

/// A dispatcher op: its public name, and the names of its tensor arguments. Every other argument
/// has the same name in all schemas. A row whose op this torch lacks is passed over.
struct OpSpec {
  std::string_view variant;
  std::string_view op;
  std::string_view inputs;  // empty for a barrier, whose tensor only selects the backend
  std::string_view outputs;
  Whole whole = Whole::kInputs;
  Lane lane = Lane::kCollective;
  std::string_view space = "c10d";
};

inline constexpr std::string_view kSymmetricMemory = "symm_mem";

/// One that runs as a kernel on the caller's stream, and does nothing but communicate.
constexpr OpSpec symmetric(std::string_view variant, std::string_view op, std::string_view inputs,
                           std::string_view outputs, Whole whole = Whole::kInputs) {
  return {variant, op, inputs, outputs, whole, Lane::kCollective, kSymmetricMemory};
}

// clang-format off
inline constexpr auto kOps = std::to_array<OpSpec>({
  {"allreduce_",                       "all_reduce",     "tensors",       "tensors"},
  {"allreduce_coalesced_",             "all_reduce",     "tensors",       "tensors"},
  {"broadcast_",                       "broadcast",      "tensors",       "tensors"},
  {"reduce_",                          "reduce",         "tensors",       "tensors"},
  {"allgather_",                       "all_gather",     "input_tensors", "output_tensors", Whole::kOutputs},
  {"_allgather_base_",                 "all_gather",     "input_tensor",  "output_tensor",  Whole::kOutputs},
  {"allgather_coalesced_",             "all_gather",     "input_list",    "output_lists",   Whole::kOutputs},
  {"allgather_into_tensor_coalesced_", "all_gather",     "inputs",        "outputs",        Whole::kOutputs},
  {"reduce_scatter_",                  "reduce_scatter", "input_tensors", "output_tensors"},
  {"_reduce_scatter_base_",            "reduce_scatter", "input_tensor",  "output_tensor"},
  {"reduce_scatter_tensor_coalesced_", "reduce_scatter", "inputs",        "outputs"},
  {"alltoall_",                        "all_to_all",     "input_tensors", "output_tensors", Whole::kLargerSide},
  {"alltoall_base_",                   "all_to_all",     "input",         "output",         Whole::kLargerSide},
  {"gather_",                          "gather",         "input_tensors", "output_tensors", Whole::kInputsPerRank},
  {"gather_into_tensor_",              "gather",         "input_tensor",  "output_tensor",  Whole::kInputsPerRank},
  {"scatter_",                         "scatter",        "input_tensors", "output_tensors", Whole::kOutputsPerRank},
  {"barrier",                          "barrier",        "",              ""},
  {"monitored_barrier_",               "barrier",        "",              ""},
  {"send",                             "send",           "tensors",       "tensors",        Whole::kInputs, Lane::kSend},
  {"recv_",                            "recv",           "tensors",       "tensors",        Whole::kInputs, Lane::kRecv},
  {"recv_any_source_",                 "recv",           "tensors",       "tensors",        Whole::kInputs, Lane::kRecv},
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
  symmetric("multimem_all_gather_out",          "all_gather",     "input",       "out", Whole::kOutputs),
  symmetric("reduce_scatter_out",               "reduce_scatter", "input",       "output"),
  symmetric("nccl_reduce_scatter_offset",       "reduce_scatter", "input",       "out"),
  symmetric("multi_root_tile_reduce",           "reduce_scatter", "in_tiles",    "out_tile"),
  symmetric("nvshmem_broadcast",                "broadcast",      "input",       "input"),
  symmetric("nvshmem_all_to_all",               "all_to_all",     "input",       "out", Whole::kLargerSide),
  symmetric("nccl_all_to_all_nd",               "all_to_all",     "input",       "out", Whole::kLargerSide),
  symmetric("all_to_all_vdev",                  "all_to_all",     "input",       "out", Whole::kLargerSide),
  symmetric("all_to_all_vdev_2d",               "all_to_all",     "input",       "out", Whole::kLargerSide),
  symmetric("all_to_all_vdev_2d_offset",        "all_to_all",     "input",       "out", Whole::kLargerSide),
});
// clang-format on

}  // namespace commlens
