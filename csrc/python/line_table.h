// CPython's maps from instructions to lines. Its own decoder needs the code object to stay alive.
#pragma once

#include <cstddef>
#include <string_view>

namespace commlens::python {

/// Both give the line of the instruction at `index`, less the code's first line. An instruction
/// without a line gets that of the one before it. Any bytes are safe to pass.
[[nodiscard]] int lineInTableOf310(std::string_view table, size_t index);
[[nodiscard]] int lineInLocationTable(std::string_view table, size_t index);

}  // namespace commlens::python
