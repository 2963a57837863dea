#include "bindings/optimizers.h"

#include <pybind11/pytypes.h>

#include <utility>

#include "hook/hook.h"
#include "hook/parameters.h"
#include "process/fault.h"
#include "process/recorder.h"

namespace commlens::python {
namespace {

namespace py = pybind11;

PyObject* tensor_descriptor = nullptr;

/// Takes a new reference, or the null of a call that failed.
py::object own(PyObject* result) {
  if (result == nullptr) {
    PyErr_Clear();
  }
  return py::reinterpret_steal<py::object>(result);
}

/// Null unless `dict` is one, and has the key. The reference is our own, since without a GIL
/// another thread can replace the item meanwhile.
py::object itemOf(PyObject* dict, const char* key) {
  const bool is_dict = dict != nullptr && PyDict_CheckExact(dict) != 0;
  return is_dict ? own(PyMapping_GetItemString(dict, key)) : py::object();
}

/// Calls `visit` with each item of the list under `key`, if that is one, and with its index.
template <typename Visit>
void forEachIn(PyObject* dict, const char* key, const Visit& visit) {
  const py::object list = itemOf(dict, key);
  const py::object copy =
      list && PyList_Check(list.ptr()) != 0 ? own(PyList_AsTuple(list.ptr())) : py::object();
  for (Py_ssize_t index = 0; copy && index < PyTuple_Size(copy.ptr()); ++index) {
    visit(PyTuple_GetItem(copy.ptr(), index), index);
  }
}

/// DDP marks the parameters that the job has told it to leave alone.
bool isIgnoredByDdp(PyObject* parameter) {
  const py::object fields = own(PyObject_GenericGetDict(parameter, nullptr));
  return fields && PyDict_Size(fields.ptr()) > 0 &&
         itemOf(fields.ptr(), "_ddp_ignored").ptr() == Py_True;
}

/// This runs none of the job's code.
void declareStepOf(PyObject* optimizer) {
  if (!Recorder::get().enabled()) {  // the step still counts, but nothing is kept of it
    declareOptimizerStep({}, /*updated_bytes=*/-1);
    return;
  }
  const py::object fields = own(PyObject_GenericGetDict(optimizer, nullptr));
  auto identity = reinterpret_cast<uintptr_t>(optimizer);
  UpdatedParameters updated;
  forEachIn(fields.ptr(), "param_groups", [&](PyObject* group, Py_ssize_t /*index*/) {
    forEachIn(group, "params", [&](PyObject* parameter, Py_ssize_t index) {
      // ZeRO steps one optimizer several times, with other parameters in it each time. Each of
      // those counts as an optimizer of its own.
      if (index == 0) {
        identity = (31 * identity) + reinterpret_cast<uintptr_t>(parameter);
      }
      const descrgetfunc get = Py_TYPE(tensor_descriptor)->tp_descr_get;
      if (const py::object address = own(get(tensor_descriptor, parameter, nullptr))) {
        updated.add(PyLong_AsVoidPtr(address.ptr()), [&] { return isIgnoredByDdp(parameter); });
      }
    });
  });
  // Objects are 16 bytes apart at least.
  declareOptimizerStep({.optimizer = static_cast<uint32_t>(identity >> 4),
                        .parameters = std::move(updated.elements())},
                       updated.bytes());
}

void onReplaced(PyObject* capsule) {
  const py::error_scope keeps_the_current_exception;
  auto* globals = static_cast<PyObject*>(PyCapsule_GetPointer(capsule, nullptr));
  // Otherwise Python is shutting down, or another thread has stepped at the same instant.
  if (const py::object optimizer = itemOf(globals, "stepped");
      optimizer && optimizer.ptr() != Py_None && PyCapsule_CheckExact(optimizer.ptr()) == 0) {
    watchSteppedOptimizer(globals, tensor_descriptor);
    contained([&] { declareStepOf(optimizer.ptr()); });
  }
}

}  // namespace

void watchSteppedOptimizer(PyObject* globals, PyObject* address_of_tensor) {
  tensor_descriptor = address_of_tensor;
  const py::object capsule = own(PyCapsule_New(globals, nullptr, onReplaced));
  if (capsule && PyDict_SetItemString(globals, "stepped", capsule.ptr()) != 0) {
    PyErr_Clear();
  }
}

}  // namespace commlens::python
