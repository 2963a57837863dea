// Measures the parameters that an optimizer's step updates.
#pragma once

#include <cstdint>
#include <functional>

#include "record/update_log.h"

namespace commlens {

/// Adds up the parameters that have a gradient, which are those that an optimizer updates. While it
/// lives, this thread calls no tensor subclass's __torch_function__.
class UpdatedParameters {
 public:
  UpdatedParameters();
  UpdatedParameters(const UpdatedParameters&) = delete;
  UpdatedParameters& operator=(const UpdatedParameters&) = delete;
  ~UpdatedParameters();

  /// Takes a c10::TensorImpl, which must outlive this. A DTensor counts whole, and not by its local
  /// shard. `is_local` says whether it is meant to differ between ranks, and is asked only if no
  /// reducer has it.
  void add(void* parameter, const std::function<bool()>& is_local);
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] record::Parameters& elements() { return elements_; }

 private:
  int outer_state_;
  int64_t bytes_ = 0;
  record::Parameters elements_;
};

}  // namespace commlens
