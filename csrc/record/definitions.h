// What repeats from event to event, and how it is packed. Each payload is a MessagePack array, so
// a field can be appended to it without a new format version.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace commlens::record {

using Shape = std::span<const int64_t>;

/// Who issued an op: c10d's dispatcher, a CUDA graph's replay, or a direct call to NCCL.
enum class Origin : uint8_t { kDispatcher, kGraph, kNccl };

/// An exception that a thread is handling. Its message may hold the user's data, and is never read.
struct Exception {
  std::string type;
  std::optional<std::string> site;  // the line that raised it, and that line's function
  std::optional<std::string> function;

  bool operator==(const Exception&) const = default;
};

/// The arguments of an op. It only views text and shapes, so it must not outlive the call.
struct Call {
  std::string_view op;
  std::string_view variant;  // the dispatcher's name for it
  std::string_view backend;
  std::string_view device;
  std::optional<std::string_view> dtype;
  std::optional<std::string_view> reduce_op;
  bool async_op = false;
  std::optional<int64_t> peer;
  std::optional<int64_t> tag;
  std::optional<int64_t> root;
  int64_t bytes = 0;
  Origin origin = Origin::kDispatcher;
  bool shapes_known = true;
  std::vector<Shape> input_shapes;
  std::vector<Shape> output_shapes;
  std::optional<std::vector<int64_t>> input_splits;
  std::optional<std::vector<int64_t>> output_splits;
  std::optional<int64_t> stream;         // torch's id of the GPU stream that was current
  const Exception* exception = nullptr;  // that the calling thread was handling
  bool tracks_grad = false;              // it is given a parameter, outside torch.no_grad()
};

/// A process group, as the record describes it.
struct Group {
  std::string id;
  std::string label;
  int64_t rank = 0;  // this process's global rank
  int64_t size = 0;
  std::optional<std::vector<int64_t>> members;  // global ranks, in the group's order
  int64_t generation = 0;
  bool seq_aligned = true;           // every op of the group was counted
  std::optional<std::string> world;  // its name, if it is a world of its own, with its own ranks

  [[nodiscard]] std::optional<int64_t> globalRank(std::optional<int64_t> group_rank) const {
    const bool known =
        group_rank && members && *group_rank >= 0 && *group_rank < std::ssize(*members);
    return known ? std::optional((*members)[*group_rank]) : std::nullopt;
  }
};

/// The arguments of init_process_group, new_group or destroy_process_group.
struct SetUp {
  std::string op;
  std::optional<std::string> address;
  int64_t size = 0;
  std::optional<std::vector<int64_t>> members;  // unless they are the whole world
  uint64_t place = 0;                           // as in SetUpBody
};

/// A packed group, site, region or error, with a hash that stands for it in look-ups.
struct Shared {
  explicit Shared(std::string packed);

  std::string payload;
  uint64_t hash;
};

inline uint64_t hashOf(const Shared* shared) {
  return shared != nullptr ? shared->hash : 0;
}

/// Whether a call is packed with its shapes and splits.
enum class Detail : uint8_t { kFull, kWithoutLists };

/// Appends to `out`.
void packCall(const Call& call, Detail detail, std::string& out);
[[nodiscard]] Shared packGroup(const Group& group);
[[nodiscard]] Shared packSetUp(const SetUp& set_up);
[[nodiscard]] Shared packException(const Exception& exception);
/// Keeps the first kMaxTextBytes.
[[nodiscard]] Shared packText(std::string_view text);

inline constexpr size_t kMaxTextBytes = 2000;

}  // namespace commlens::record
