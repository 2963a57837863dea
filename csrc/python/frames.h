#pragma once

#include <Python.h>

namespace commlens::python {

/// Walks the calling thread's own Python frames, innermost first, without the GIL: taking it can
/// cost milliseconds. That is safe because only this thread changes its frames, and each frame
/// keeps its immutable code object alive. On an interpreter whose layout we don't know, and on a
/// thread that never ran Python, there are none.
class Frames {
 public:
  /// Moves to the next frame that runs Python code. False when there is none.
  bool next();

  [[nodiscard]] PyCodeObject* code() const { return code_; }
  /// The current instruction, as PyCode_Addr2Line() takes it.
  [[nodiscard]] int offsetBytes() const { return offset_bytes_; }
  /// The bytes object that maps the code's offsets to lines.
  [[nodiscard]] PyObject* lineTable() const;

 private:
  bool started_ = false;
  void* upcoming_ = nullptr;
  PyCodeObject* code_ = nullptr;
  int offset_bytes_ = 0;
};

}  // namespace commlens::python
