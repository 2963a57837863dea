// The opaque handles that the profiler plugin gives NCCL, and the tables behind them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

namespace commlens::nccl {

/// What NCCL keeps for one of its events. It is a number and not an address, because NCCL never
/// says when it is done with one: a graph's replays use theirs for good. Zero is none.
struct Handle {
  enum class Type : uint8_t { kNone, kComm, kCall, kTask, kChannel, kLink, kStep, kGroup };

  uint64_t id = 0;
  Type type = Type::kNone;
  uint8_t part = 0;  // a channel, or a step

  static Handle from(const void* opaque) {
    const auto bits = reinterpret_cast<uintptr_t>(opaque);
    return {.id = bits >> 11,
            .type = static_cast<Type>(bits & 7),
            .part = static_cast<uint8_t>(bits >> 3)};
  }
  [[nodiscard]] void* opaque() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(id << 11 | uint64_t{part} << 3 | static_cast<uint64_t>(type));
  }
};

/// What handles stand for. Past its limit it forgets the oldest. Not thread-safe.
template <typename Value, size_t kLimit>
class HandleTable {
 public:
  void add(uint64_t id, Value value) {
    if (values_.size() >= kLimit) {
      values_.erase(values_.begin());
    }
    values_.emplace_hint(values_.end(), id, std::move(value));
  }

  Value* find(uint64_t id) {
    const auto found = values_.find(id);
    return found != values_.end() ? &found->second : nullptr;
  }

  void erase(uint64_t id) { values_.erase(id); }

  template <typename Predicate>
  void eraseIf(const Predicate& predicate) {
    std::erase_if(values_, [&](const auto& item) { return predicate(item.second); });
  }

 private:
  std::map<uint64_t, Value> values_;
};

}  // namespace commlens::nccl
