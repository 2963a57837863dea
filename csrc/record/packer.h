// A small MessagePack encoder.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace commlens::record {

/// Appends MessagePack values to a string, which has them all once the packer is gone. Text is
/// packed as binary, since paths and error messages need not be UTF-8.
class Packer {
 public:
  explicit Packer(std::string& out) : out_(out), size_(out.size()) {}
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;
  ~Packer() { out_.erase(size_); }

  void nil() { byte(0xc0); }

  void array(size_t size) {
    if (size < 16) {
      byte(0x90 | size);
    } else {
      tagged(0xdd, size, 4);
    }
  }

  template <std::integral T>
  void put(T value) {
    const auto bits = static_cast<uint64_t>(value);
    if constexpr (std::same_as<T, bool>) {
      byte(value ? 0xc3 : 0xc2);
    } else if (bits < 0x80) {
      byte(bits);
    } else if (bits <= UINT16_MAX) {
      tagged(0xcd, bits, 2);
    } else if (bits <= UINT32_MAX) {
      tagged(0xce, bits, 4);
    } else {
      tagged(std::signed_integral<T> ? 0xd3 : 0xcf, bits, 8);
    }
  }

  void put(std::string_view text) {
    if (text.size() <= UINT8_MAX) {
      tagged(0xc4, text.size(), 1);
    } else {
      tagged(0xc6, text.size(), 4);
    }
    text.copy(extend(text.size()), text.size());
  }

  void put(std::span<const int64_t> values) {
    array(values.size());
    for (const int64_t value : values) {
      put(value);
    }
  }

  template <typename T>
  void put(const std::optional<T>& value) {
    if (value) {
      put(*value);
    } else {
      nil();
    }
  }

  /// Packs an array of the values.
  template <typename... T>
  void tuple(const T&... values) {
    array(sizeof...(values));
    each(values...);
  }

  /// Packs several values, one after the other.
  template <typename... T>
  void each(const T&... values) {
    (put(values), ...);
  }

 private:
  /// This runs for every op, where appending to the string byte by byte would show.
  char* extend(size_t bytes) {
    if (size_ + bytes > out_.size()) [[unlikely]] {
      out_.resize(size_ + bytes + 128);
    }
    return &out_[std::exchange(size_, size_ + bytes)];
  }

  void byte(uint64_t value) { *extend(1) = static_cast<char>(value); }

  void tagged(uint8_t tag, uint64_t value, int bytes) {
    byte(tag);
    for (int shift = (bytes - 1) * 8; shift >= 0; shift -= 8) {
      byte(value >> shift);
    }
  }

  std::string& out_;
  size_t size_;
};

}  // namespace commlens::record
