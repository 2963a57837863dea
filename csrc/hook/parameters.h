// Measures how many bytes of parameters an optimizer's step updates.
#pragma once

#include <cstdint>

namespace commlens {

/// Adds up the parameters that have a gradient, which are those that an optimizer updates. While it
/// lives, this thread calls no tensor subclass's __torch_function__.
class UpdatedBytes {
 public:
  UpdatedBytes();
  UpdatedBytes(const UpdatedBytes&) = delete;
  UpdatedBytes& operator=(const UpdatedBytes&) = delete;
  ~UpdatedBytes();

  /// Takes a c10::TensorImpl. A DTensor counts whole, and not by its local shard.
  void add(const void* parameter);
  [[nodiscard]] int64_t sum() const { return sum_; }

 private:
  int outer_state_;
  int64_t sum_ = 0;
};

}  // namespace commlens
