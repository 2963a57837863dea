// A fast hash for an op's hot path.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

namespace commlens::record {

/// A 64-bit hash of a call, by which one that repeats is known without being packed again.
class Fingerprint {
 public:
  static uint64_t of(std::initializer_list<uint64_t> words) {
    Fingerprint fingerprint;
    for (const uint64_t word : words) {
      fingerprint.add(word);
    }
    return fingerprint.value();
  }

  void add(uint64_t word) {
    const __uint128_t product = static_cast<__uint128_t>(state_ ^ word) * 0x9e3779b97f4a7c15U;
    state_ = (static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64)) + kSeed;
  }
  void add(std::span<const int64_t> values) {
    add(values.size());
    for (const int64_t value : values) {
      add(value);
    }
  }

  [[nodiscard]] uint64_t value() const { return state_; }

 private:
  static constexpr uint64_t kSeed = 0x243f6a8885a308d3U;

  uint64_t state_ = kSeed;
};

}  // namespace commlens::record
