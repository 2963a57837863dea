#include "communicator.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <utility>

#include "device.h"
#include "mailbox.h"
#include "record/clock.h"

namespace emulator {
namespace {

constexpr int64_t kLatencyNs = 50'000;
/// So slow that small tensors, which cost the CPU little, take milliseconds.
constexpr double kBytesPerNs = 0.02;
constexpr int64_t kPatienceNs = 100'000'000;

struct Link {
  std::atomic<double> bytes_per_ns = kBytesPerNs;
};
std::array<Link, kGpus> links;

/// What comes before the data in a message between kernels.
struct Envelope {
  int64_t start_ns;
  double bytes_per_ns;  // of the sender's link in this op
};

bool sends(const Call& call) {
  return call.api.function == std::string_view("Send");
}

std::string pairOf(const Call& call, int rank) {
  const auto [from, to] =
      sends(call) ? std::pair(rank, call.api.peer) : std::pair(call.api.peer, rank);
  return std::to_string(from) + "to" + std::to_string(to);
}

}  // namespace

void setLink(int gpu, double bytes_per_ns) {
  for (int index = 0; index < kGpus; ++index) {
    if (gpu < 0 || gpu == index) {
      links.at(index).bytes_per_ns = bytes_per_ns;
    }
  }
}

/// One run of a kernel. Ranks that differ in a collective or its size never meet.
class Communicator::Transfer {
 public:
  Transfer(std::shared_ptr<Communicator> owner, const std::vector<Call>& calls)
      : owner_(std::move(owner)), given_ns_(controls().duration_ns) {
    const std::scoped_lock lock(owner_->mutex_);
    const int rank = owner_->rank_;
    for (const Call& call : calls) {
      Part& part = parts_.emplace_back(Part{.call = call});
      if (call.api.peer >= 0) {
        const std::string pair = pairOf(call, rank);
        part.key = pair + "." + std::to_string(owner_->counts_[call.api.function + pair]++);
        part.peers = {call.api.peer};
      } else {
        part.key = std::to_string(owner_->counts_["collective"]++) + call.api.function +
                   std::to_string(call.wire_bytes);
        for (int peer = 0; peer < owner_->size_; ++peer) {
          part.peers.push_back(peer);
        }
      }
    }
  }

  std::optional<int64_t> meet(int64_t start_ns) {
    if (owner_->aborted_) {
      return std::max(start_ns, commlens::record::nowNs());
    }
    if (!std::exchange(offered_, true)) {
      std::ranges::for_each(parts_, [&](Part& part) { offer(part, start_ns); });
    }
    int64_t end_ns = start_ns;
    for (Part& part : parts_) {
      const std::optional<int64_t> own_ns = collect(part, start_ns);
      if (!own_ns) {
        return std::nullopt;
      }
      end_ns = std::max(end_ns, *own_ns);
    }
    for (Part& part : parts_) {
      if (part.call.combine) {
        std::ranges::for_each(part.received, [](auto& each) { each.erase(0, sizeof(Envelope)); });
        const std::string result = part.call.combine(part.received);
        result.copy(static_cast<char*>(part.call.output), result.size());
      }
    }
    return end_ns;
  }

 private:
  struct Part {
    Call call;
    std::string key;
    std::vector<int> peers;
    std::vector<std::string> received;  // from the first of those
    double bytes_per_ns = 0;
  };

  /// The two ends of a message have a key each, since a rank can send to itself.
  static std::string keyOf(const Part& part, bool own) {
    return part.key + (part.call.api.peer >= 0 && sends(part.call) == own ? "s" : "");
  }

  void offer(Part& part, int64_t start_ns) const {
    const Call& call = part.call;
    const int next = call.api.peer >= 0 ? call.api.peer : (owner_->rank_ + 1) % owner_->size_;
    const bool uses_link = (call.api.peer < 0 || sends(call)) && next != owner_->rank_;
    const Envelope envelope{
        .start_ns = start_ns,
        .bytes_per_ns = uses_link ? links.at(owner_->gpus_.at(next)).bytes_per_ns.load() : 1e9};
    part.bytes_per_ns = envelope.bytes_per_ns;
    std::string message(reinterpret_cast<const char*>(&envelope), sizeof(envelope));
    message.append(static_cast<const char*>(call.input), call.input_bytes);
    for (const int peer : part.peers) {
      if (owner_->alone_) {
        part.received.push_back(message);
      } else {
        post(owner_->address(keyOf(part, true), owner_->rank_, peer), message);
      }
    }
  }

  /// A collective is a ring, and goes at the pace of its slowest link.
  std::optional<int64_t> collect(Part& part, int64_t start_ns) const {
    while (part.received.size() < part.peers.size()) {
      const int peer = part.peers[part.received.size()];
      auto message = take(owner_->address(keyOf(part, false), peer, owner_->rank_));
      if (!message) {
        return std::nullopt;
      }
      part.received.push_back(std::move(*message));
    }
    for (const std::string& message : part.received) {
      Envelope envelope{};
      std::memcpy(&envelope, message.data(), sizeof(envelope));
      start_ns = std::max(start_ns, envelope.start_ns);
      part.bytes_per_ns = std::min(part.bytes_per_ns, envelope.bytes_per_ns);
    }
    if (part.bytes_per_ns == 0) {
      return std::nullopt;
    }
    const auto wire_ns =
        static_cast<int64_t>(static_cast<double>(part.call.wire_bytes) / part.bytes_per_ns);
    return start_ns + (given_ns_ >= 0 ? given_ns_ : kLatencyNs + wire_ns);
  }

  std::shared_ptr<Communicator> owner_;
  int64_t given_ns_;
  std::vector<Part> parts_;
  bool offered_ = false;
};

Communicator::Communicator(std::string name, int rank, int size, int gpu, bool alone,
                           const Profiler* plugin)
    : name_(std::move(name)), rank_(rank), size_(size), alone_(alone) {
  for (const std::string& each : exchange(std::to_string(gpu))) {
    gpus_.push_back(std::stoi(each));
  }
  if (plugin != nullptr) {
    proxy_ = std::make_unique<Proxy>(*plugin, std::hash<std::string>{}(name_), rank, size);
  }
}

std::string Communicator::address(const std::string& key, int from, int to) const {
  return name_ + "-" + key + "-" + std::to_string(from) + "-" + std::to_string(to);
}

std::optional<std::string> Communicator::await(const std::string& address) {
  while (!aborted_) {
    const uint32_t rings = doorbellRings();
    if (auto message = take(address)) {
      return message;
    }
    awaitDoorbell(rings, kPatienceNs);
  }
  return std::nullopt;
}

std::vector<std::string> Communicator::exchange(const std::string& own) {
  std::vector<std::string> all(size_, own);
  if (!alone_) {
    std::unique_lock lock(mutex_);
    const std::string key = "host" + std::to_string(counts_["host"]++);
    lock.unlock();
    for (int peer = 0; peer < size_; ++peer) {
      post(address(key, rank_, peer), own);
    }
    for (int peer = 0; peer < size_; ++peer) {
      all[peer] = await(address(key, peer, rank_)).value_or(own);
    }
  }
  return all;
}

std::vector<std::string> Communicator::dial(const std::vector<Call>& calls) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> answers;
  for (const Call& call : calls) {
    const std::string key = "dial" + pairOf(call, rank_);
    if (!alone_ && call.api.peer >= 0 && call.api.peer != rank_ && counts_[key]++ == 0) {
      post(address(key, rank_, call.api.peer), "");
      answers.push_back(address(key, call.api.peer, rank_));
    }
  }
  return answers;
}

bool Communicator::connect(const std::vector<std::string>& answers) {
  return std::ranges::all_of(answers, [&](const auto& each) { return await(each).has_value(); });
}

int Communicator::launch(const std::vector<Call>& calls, void* stream) {
  const auto self = shared_from_this();
  std::shared_ptr<Proxy::Plan> plan;
  if (proxy_ && size_ > 1) {
    std::vector<ApiCall> seen;
    std::ranges::transform(calls, std::back_inserter(seen), &Call::api);
    plan = std::make_shared<Proxy::Plan>(proxy_->prepare(seen));
    const Action upload{.effect = [self, plan] { self->proxy_->upload(*plan); }, .punctual = true};
    if (calls.front().api.captured) {
      emulator::launch(stream, [upload] { return Kernel{.action = upload}; });
    } else {
      upload.effect();
    }
  }
  const auto on_launch = [self, plan](const CommandPtr& kernel) {
    if (plan) {
      self->proxy_->count(*plan, kernel);
    }
    const std::scoped_lock lock(self->mutex_);
    auto& unfinished = self->unfinished_;
    unfinished.erase(unfinished.begin(), std::ranges::find_if_not(unfinished, hasEnded));
    unfinished.push_back(kernel);
  };
  return emulator::launch(stream, [self, calls, on_launch] {
    const auto transfer = std::make_shared<Transfer>(self, calls);
    return Kernel{.action = {.meet = [transfer](int64_t ns) { return transfer->meet(ns); }},
                  .name = calls.front().api.function,
                  .order = self->order_,
                  .on_launch = on_launch};
  });
}

void Communicator::finish() {
  std::unique_lock lock(mutex_);
  const CommandPtr last = unfinished_.empty() ? nullptr : unfinished_.back();
  lock.unlock();
  awaitEnd(last);
  if (proxy_) {
    proxy_->drain();
  }
}

void Communicator::abort() {
  if (proxy_) {
    proxy_->stop();
  }
  aborted_ = true;
  const std::scoped_lock lock(mutex_);
  for (const CommandPtr& kernel : unfinished_) {
    release(kernel);
  }
  ringDoorbell();
}

}  // namespace emulator
