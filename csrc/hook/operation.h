// Connects an op in flight to its event in the record and its row in the profiler.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>

#include "hook/arguments.h"
#include "hook/group_registry.h"
#include "hook/span.h"
#include "process/dispatch.h"
#include "process/pooled.h"
#include "record/writer.h"

namespace commlens {

/// Takes null for an op that was aborted.
[[nodiscard]] std::string errorText(const std::exception_ptr& error);

/// One op from its launch to its end: its event and its span. It holds no tensor and
/// no Work. After the dispatch, any thread may call it.
class Operation final : public c10::intrusive_ptr_target, public Pooled<Operation> {
 public:
  /// While recording is disabled only an any-source recv has one, to be numbered when it ends.
  Operation(const Route& route, const Arguments& arguments);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() override;

  /// Writes the event and begins the span, and tells `dispatch` of the event if there is one.
  void begin(const Route& route, const Arguments& arguments, std::optional<uint64_t> seq,
             record::Timing timing, Dispatch* dispatch = nullptr,
             std::optional<int64_t> stream = {});
  /// For an op that goes on without the host.
  void endSpan();

  /// Whether anything depends on seeing it end.
  [[nodiscard]] bool needsFollowing() const { return writer_ != nullptr || anySource(); }
  [[nodiscard]] bool asyncOp() const { return async_op_; }
  [[nodiscard]] bool anySource() const { return unnumbered_in_ != nullptr; }
  [[nodiscard]] bool succeeded() const { return succeeded_; }
  /// Only once it has succeeded on the host.
  [[nodiscard]] int64_t endNs() const { return end_ns_.load(std::memory_order_relaxed); }
  /// The stage of an op whose dispatch has returned, if no wait for it can be seen.
  [[nodiscard]] record::Stage unwatchedStage() const {
    return async_op_ ? record::Stage::kUnknown : record::Stage::kWaited;
  }

  void update(const record::Update& update) noexcept;
  /// `source` is the sender's rank in the group, for an any-source recv.
  void succeed(record::Update update, std::optional<int64_t> source = {}) noexcept;
  /// The same for an op on the host whose future has just completed.
  void succeedNow() noexcept;
  void fail(record::Update update, const std::exception_ptr& error) noexcept;

 private:
  void noteSuccess(int64_t end_ns);

  std::shared_ptr<Group> unnumbered_in_;  // for an any-source recv
  int64_t tag_;
  bool async_op_;
  record::Writer* writer_ = nullptr;
  record::Ticket ticket_;
  std::unique_ptr<Span> span_;
  std::atomic_flag numbered_;  // an any-source recv, whose end two threads may see
  std::atomic<bool> succeeded_ = false;
  std::atomic<int64_t> end_ns_ = 0;
};

using OperationPtr = c10::intrusive_ptr<Operation>;

}  // namespace commlens
