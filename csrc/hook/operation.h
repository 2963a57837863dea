#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>

#include "hook/arguments.h"
#include "hook/group_registry.h"
#include "hook/span.h"
#include "process/dispatch.h"
#include "record/writer.h"

namespace commlens {

/// Takes null for an op that was aborted.
[[nodiscard]] std::string errorText(const std::exception_ptr& error);

/// One op from its launch to its end: its number, its event and its span. It holds no tensor and
/// no Work. After the dispatch, any thread may call it.
class Operation {
 public:
  /// Numbers the op. That is all that happens to it while recording is disabled.
  Operation(const Route& route, const Arguments& arguments);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  /// Writes the event and begins the span, and tells `dispatch` of the event if there is one.
  void begin(const Route& route, const Arguments& arguments, record::Timing timing,
             Dispatch* dispatch);
  /// For an op that goes on without the host.
  void endSpan();

  /// Whether anything depends on seeing it end.
  [[nodiscard]] bool needsFollowing() const { return writer_ != nullptr || any_source_; }
  [[nodiscard]] bool asyncOp() const { return async_op_; }
  [[nodiscard]] bool anySource() const { return any_source_; }
  [[nodiscard]] bool succeeded() const { return succeeded_; }

  void update(const record::Update& update) noexcept;
  /// `source` is the sender's rank in the group, for an any-source recv.
  void succeed(record::Update update, std::optional<int64_t> source = {}) noexcept;
  void fail(record::Update update, const std::exception_ptr& error) noexcept;
  /// The backend refused the op, so the other ranks won't have counted it.
  void returnSeq() noexcept;

 private:
  std::shared_ptr<Group> group_;
  Counter counter_;
  bool any_source_;
  bool async_op_;
  std::optional<uint64_t> seq_;
  record::Writer* writer_ = nullptr;
  record::Ticket ticket_;
  std::unique_ptr<Span> span_;
  std::atomic_flag numbered_;  // an any-source recv, whose end two threads may see
  std::atomic<bool> succeeded_ = false;
};

}  // namespace commlens
