#include "hook/ddp_wait.h"

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "hook/phases.h"
#include "process/fault.h"
#include "process/ranges.h"
#include "record/clock.h"

namespace commlens {
namespace {

void afterBackward(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [callback = std::move(callback)] { contained(callback); });
}

/// The buckets that one thread launches in one backward pass.
struct Buckets {
  void beginWait() {
    began_ns = record::nowNs();
    std::erase_if(on_host, [&](const OperationPtr& bucket) {
      const bool is_over = bucket->succeeded();
      bucket->update({.stage = record::Stage::kWaited,
                      .blocked_start_ns = is_over ? std::nullopt : std::optional(began_ns)});
      return is_over;
    });
    if (!on_gpu.empty()) {
      stream_wait.emplace(on_gpu);
    }
  }

  /// A bucket blocks until its own end. What the reducer does after that is work.
  void endWait() {
    for (const OperationPtr& bucket : on_host) {
      const int64_t end_ns = bucket->succeeded() ? bucket->endNs() : record::nowNs();
      bucket->update({.blocked_end_ns = std::max(began_ns, end_ns)});
    }
    if (stream_wait) {
      stream_wait->end();
    }
  }

  std::vector<OperationPtr> on_host;
  std::vector<AwaitablePtr> on_gpu;
  int64_t backward = torch::autograd::get_current_graph_task_id();
  bool ends_nested = false;
  int64_t began_ns = 0;
  std::optional<StreamWait> stream_wait;
};

/// Null unless DDP is launching a bucket. The callbacks own the result, so it goes with its pass.
std::shared_ptr<Buckets> openBuckets() {
  thread_local std::weak_ptr<Buckets> open;
  // Without a node this is a final callback, in which a static graph launches its first buckets.
  if (!usesDdp() || !torch::autograd::get_current_node()) {
    return nullptr;
  }
  std::shared_ptr<Buckets> buckets = open.lock();
  if (isInNestedBackward()) {
    // As under reentrant checkpointing. If the last bucket is such a one, the reducer waits at the
    // end of that inner pass, unseen.
    if (buckets) {
      buckets->ends_nested = true;
    }
    return buckets;
  }
  if (!buckets || buckets->backward != torch::autograd::get_current_graph_task_id()) {
    open = buckets = std::make_shared<Buckets>();
    afterBackward([buckets] {
      if (!buckets->ends_nested) {
        buckets->beginWait();
        afterBackward([buckets] {
          buckets->endWait();
          *buckets = {};
        });
      }
    });
  }
  buckets->ends_nested = false;
  return buckets;
}

}  // namespace

void noteFutureTaken(const OperationPtr& on_host) {
  if (const auto buckets = openBuckets()) {
    buckets->on_host.push_back(on_host);
  }
}

void noteFutureTaken(const AwaitablePtr& on_gpu) {
  if (const auto buckets = openBuckets()) {
    buckets->on_gpu.push_back(on_gpu);
  }
}

}  // namespace commlens
