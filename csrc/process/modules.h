// Which module FSDP2 is working for. It has the name in those of its ranges.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace commlens {

/// A module's own forward or backward pass, which lies between two of FSDP's ranges.
struct ModulePass {
  std::string name;  // as in "FSDP::forward (layers.3)"
  int64_t start_ns;
};

/// Both are told of each range on this thread, and keep its `module`. The first gives the pass that
/// has ended there.
[[nodiscard]] std::optional<ModulePass> noteRangeStart(std::string_view name);
void noteRangeEnd(std::string_view name, int64_t end_ns);

}  // namespace commlens
