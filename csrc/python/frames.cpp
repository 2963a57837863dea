// The only file that knows CPython's internals.
#include "python/frames.h"

#define COMMLENS_PYTHON (PY_MAJOR_VERSION * 100 + PY_MINOR_VERSION)
#if COMMLENS_PYTHON >= 310 && COMMLENS_PYTHON <= 314 && !defined(Py_GIL_DISABLED) && \
    !defined(PYPY_VERSION)

#define Py_BUILD_CORE
#if COMMLENS_PYTHON == 310
#include <frameobject.h>
#elif COMMLENS_PYTHON <= 313
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif

namespace commlens::python {
namespace {

struct Position {
  PyCodeObject* code = nullptr;  // null in a frame that runs no Python code, or has yet to
  int instruction = 0;
};

#if COMMLENS_PYTHON == 310
using Frame = PyFrameObject;
Frame* outerOf(Frame* frame) {
  return frame->f_back;
}
Position positionOf(Frame* frame) {
  return {frame->f_code, frame->f_lasti};
}
#else
using Frame = _PyInterpreterFrame;
Frame* outerOf(Frame* frame) {
  return frame->previous;
}
Position positionOf(Frame* frame) {
  if (_PyFrame_IsIncomplete(frame)) {
    return {};
  }
#if COMMLENS_PYTHON <= 312
  return {.code = frame->f_code, .instruction = _PyInterpreterFrame_LASTI(frame)};
#else
  return {.code = _PyFrame_GetCode(frame), .instruction = _PyInterpreterFrame_LASTI(frame)};
#endif
}
#endif

Frame* innermostOf(PyThreadState* thread) {
#if COMMLENS_PYTHON == 310
  return thread->frame;
#elif COMMLENS_PYTHON <= 312
  return thread->cframe->current_frame;
#else
  return thread->current_frame;
#endif
}

}  // namespace

[[gnu::hot]] bool Frames::next() {
  if (!started_) {
    started_ = true;
    // Once it is shutting down, the interpreter frees the frames of other threads.
    PyThreadState* thread = Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
    upcoming_ = thread != nullptr ? innermostOf(thread) : nullptr;
  }
  while (auto* frame = static_cast<Frame*>(upcoming_)) {
    upcoming_ = outerOf(frame);
    if (const Position position = positionOf(frame); position.code != nullptr) {
      code_ = position.code;
      offset_bytes_ = position.instruction * 2;
      return true;
    }
  }
  return false;
}

PyObject* Frames::lineTable() const {
  return code_->co_linetable;
}

}  // namespace commlens::python

#else

namespace commlens::python {

bool Frames::next() {
  return false;
}
PyObject* Frames::lineTable() const {
  return nullptr;
}

}  // namespace commlens::python

#endif
