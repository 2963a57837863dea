// Tracks whether a group's backend has failed, which decides what the end of its kernels means.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "device/gpu.h"

namespace commlens::device {

/// A group's backend, as far as timing goes. Any thread may call it.
///
/// NCCL deals with a timeout by aborting, which makes stuck kernels end as if they had succeeded.
/// So no end is believed until the communicator has been found healthy after it.
class Communicator {
 public:
  static constexpr const char* kAborted = "its group was aborted";

  using Probe = std::function<std::optional<std::string>()>;

  /// `probe` asks the backend for its error.
  explicit Communicator(Probe probe) : probe_(std::move(probe)) {}

  /// The first reason stands.
  void fail(std::string reason) {
    const std::scoped_lock lock(mutex_);
    if (!failed_) {
      reason_ = std::move(reason);
      failed_ = true;
    }
  }

  void probe() {
    const std::scoped_lock lock(probe_mutex_);
    if (auto reason = failed_ || !probe_ ? std::nullopt : probe_()) {
      fail(std::move(*reason));
    }
  }

  /// Once this returns the backend is asked no more, and the probe has been destroyed here. So
  /// whoever lets go of the group next is the one to destroy it.
  void retire() {
    const std::scoped_lock lock(probe_mutex_);
    probe_ = nullptr;
  }

  [[nodiscard]] bool failed() const { return failed_; }
  /// Only once it has failed.
  [[nodiscard]] const std::string& reason() const { return reason_; }

  /// Where its asynchronous collectives run. Without a `stream`, that is out of our reach.
  struct OwnStream {
    int gpu = 0;
    std::optional<Stream> stream;
  };
  /// Null until it has been looked for.
  [[nodiscard]] std::optional<OwnStream> ownStream() {
    const std::scoped_lock lock(mutex_);
    return own_stream_;
  }
  void setOwnStream(OwnStream found) {
    const std::scoped_lock lock(mutex_);
    own_stream_ = found;
  }

 private:
  std::mutex probe_mutex_;
  Probe probe_;
  std::mutex mutex_;
  std::atomic<bool> failed_ = false;
  std::string reason_;
  std::optional<OwnStream> own_stream_;
};

}  // namespace commlens::device
