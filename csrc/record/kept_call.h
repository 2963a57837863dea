// Keeps an op's arguments for the replays of a CUDA graph.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "record/definitions.h"

namespace commlens::record {

/// A Call with its own copy of all that it views, for ops that repeat it later.
class KeptCall {
 public:
  explicit KeptCall(Call call) : call_(std::move(call)) {
    call_.exception = nullptr;
    for (std::string_view* text : {&call_.op, &call_.variant, &call_.backend, &call_.device}) {
      *text = texts_.emplace_back(*text);
    }
    for (std::optional<std::string_view>* text : {&call_.dtype, &call_.reduce_op}) {
      if (*text) {
        *text = texts_.emplace_back(**text);
      }
    }
    for (std::vector<Shape>* shapes : {&call_.input_shapes, &call_.output_shapes}) {
      for (Shape& shape : *shapes) {
        shape = shapes_.emplace_back(shape.begin(), shape.end());
      }
    }
  }
  KeptCall(const KeptCall&) = delete;
  KeptCall& operator=(const KeptCall&) = delete;

  [[nodiscard]] const Call& call() const { return call_; }

 private:
  Call call_;
  std::deque<std::string> texts_;
  std::deque<std::vector<int64_t>> shapes_;
};

}  // namespace commlens::record
