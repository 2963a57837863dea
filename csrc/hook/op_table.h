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
};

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
});
// clang-format on

}  // namespace commlens
