// The arguments that an op's row has in the profiler's trace.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <string_view>
#include <unordered_map>

#include "process/caller.h"
#include "process/group.h"
#include "record/writer.h"

namespace commlens {

/// An op at its launch, with the texts that the record only has packed.
struct Description {
  record::Launch launch;
  const Group* group = nullptr;
  const Label* site = nullptr;
  const Label* region = nullptr;
  bool any_source = false;
};

/// An event's fields as the `args` of its row in a Chrome trace. Not thread-safe.
///
/// The profiler copies these values at the launch and formats them when it stops. A copy of a
/// string shares its text with ours, so what is learnt in between can be filled in, but only as
/// a string.
class TraceArgs {
 public:
  explicit TraceArgs(const Description& description);

  [[nodiscard]] const std::unordered_map<std::string, c10::IValue>& values() const {
    return values_;
  }

  /// Only under ProfilerRun::unlessStopping(). It follows the rules of Writer::update().
  void update(const record::Update& update);

 private:
  [[nodiscard]] const std::string& text(const char* name) const;
  void fill(const char* name, std::string_view value);
  void fillOnce(const char* name, std::optional<int64_t> value);

  std::unordered_map<std::string, c10::IValue> values_;
};

/// The profiler pastes text into JSON unescaped, so this replaces what would break the file.
[[nodiscard]] std::string traceText(std::string_view text);

}  // namespace commlens
