#include "python/line_table.h"

#include <cstdint>

namespace commlens::python {
namespace {

/// Six bits a byte, the lowest first, with the sign in the very lowest.
int64_t signedVarint(std::string_view bytes) {
  int64_t value = 0;
  int shift = 0;
  for (const char byte : bytes.substr(0, 5)) {
    value |= int64_t{byte & 63} << shift;
    shift += 6;
    if ((byte & 64) == 0) {
      break;
    }
  }
  return (value & 1) != 0 ? -(value >> 1) : value >> 1;
}

}  // namespace

/// Pairs of a length in bytes and a change of line.
int lineInTableOf310(std::string_view table, size_t index) {
  int line = 0;
  size_t end_bytes = 0;
  for (size_t at = 0; at + 1 < table.size() && end_bytes <= 2 * index; at += 2) {
    end_bytes += static_cast<uint8_t>(table[at]);
    const auto change = static_cast<int8_t>(table[at + 1]);
    line += change == INT8_MIN ? 0 : change;
  }
  return line;
}

/// From 3.11. Only an entry's first byte has the top bit set, and it holds a form and a length.
int lineInLocationTable(std::string_view table, size_t index) {
  constexpr int kSameLine = 10;  // the next two forms are one and two lines further
  constexpr int kWithoutColumns = 13;
  constexpr int kLong = 14;
  int64_t line = 0;
  size_t end = 0;
  for (size_t at = 0; at < table.size() && end <= index; ++at) {
    const auto byte = static_cast<uint8_t>(table[at]);
    if (byte < 128) {
      continue;
    }
    end += (byte & 7) + 1;
    const int form = (byte >> 3) & 15;
    if (form == kWithoutColumns || form == kLong) {
      line += signedVarint(table.substr(at + 1));
    } else if (form >= kSameLine && form < kWithoutColumns) {
      line += form - kSameLine;
    }
  }
  return static_cast<int>(line);
}

}  // namespace commlens::python
