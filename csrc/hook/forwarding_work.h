#pragma once

#include <torch/version.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>

#include "hook/operation.h"

namespace commlens {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

/// Stands in for the backend's Work, to see the caller wait. It makes no call on that Work that
/// the caller didn't, except to ask how a finished op ended. As thread-safe as that Work is.
///
/// It must override every virtual of c10d::Work: the base class would answer for an op that
/// never fails.
class ForwardingWork final : public c10d::Work {
 public:
  ForwardingWork(c10::intrusive_ptr<c10d::Work> work, std::shared_ptr<Operation> operation);

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  void synchronize() override;
  FuturePtr getFuture() override;

  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  void blockCurrentStream() override { work_->blockCurrentStream(); }
  void abort() override { work_->abort(); }
  FuturePtr getFutureResult() override { return work_->getFutureResult(); }
  float getDuration() const override { return work_->getDuration(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  std::chrono::milliseconds getTimeout() const override { return work_->getTimeout(); }
#endif

 private:
  void succeed(const record::Update& update);
  void unregister();

  c10::intrusive_ptr<c10d::Work> work_;
  std::shared_ptr<Operation> operation_;
};

/// Ends an op as its completed future says.
void endFromFuture(Operation& operation, const c10::ivalue::Future& future);

}  // namespace commlens
