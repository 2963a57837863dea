// The base of the Work objects that we return in place of the backend's.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <atomic>

namespace commlens {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Stands in for the backend's Work, so that a subclass can see the caller wait. As thread-safe as
/// that Work is.
///
/// It must override every virtual of c10d::Work: the base class would answer for an op that
/// never fails.
class ForwardingWork : public c10d::Work {
 public:
  explicit ForwardingWork(WorkPtr work)
      : c10d::Work(-1, work->retrieveOpType()), work_(std::move(work)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool completed = work_->wait(timeout);
    unregister();
    return completed;
  }
  void synchronize() override {
    work_->synchronize();
    unregister();
  }
  void blockCurrentStream() override { work_->blockCurrentStream(); }
  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  void abort() override { work_->abort(); }
  FuturePtr getFuture() override { return work_->getFuture(); }
  FuturePtr getFutureResult() override { return work_->getFutureResult(); }
  float getDuration() const override { return work_->getDuration(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
#ifdef COMMLENS_HAS_WORK_TIMEOUT
  std::chrono::milliseconds getTimeout() const override { return work_->getTimeout(); }
#endif
#ifdef COMMLENS_HAS_FUTURE_RESULT
  bool hasFutureResult() const override { return work_->hasFutureResult(); }
#endif

 protected:
  [[nodiscard]] c10d::Work& backendWork() const { return *work_; }
  /// The caller has waited for the op, has seen it finished, or has taken its future.
  void markHeeded() { is_heeded_.store(true, std::memory_order_relaxed); }
  [[nodiscard]] bool isHeeded() const { return is_heeded_.load(std::memory_order_relaxed); }

 private:
  /// The backend's Work has just tried to unregister itself, but torch knows it by our address.
  void unregister() {
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(WorkPtr::unsafe_reclaim_from_nonowning(this));
    }
  }

  WorkPtr work_;
  std::atomic<bool> is_heeded_ = false;
};

}  // namespace commlens
