#include "bindings/optimizers.h"

#include <memory>
#include <vector>

#include "hook/hook.h"
#include "hook/parameters.h"
#include "process/fault.h"

namespace commlens::python {
namespace {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

PyObject* tensor_descriptor = nullptr;

/// Takes a new reference, or the null of a call that failed.
Object own(PyObject* result) {
  if (result == nullptr) {
    PyErr_Clear();
  }
  return Object(result);
}

/// Null unless `dict` is one, and has the key. The reference is our own, since without a GIL
/// another thread can replace the item meanwhile.
Object itemOf(PyObject* dict, const char* key) {
  const bool is_dict = dict != nullptr && PyDict_CheckExact(dict) != 0;
  return is_dict ? own(PyMapping_GetItemString(dict, key)) : nullptr;
}

/// Calls `visit` with each item of the list under `key`, if that is one, and with its index.
template <typename Visit>
void forEachIn(PyObject* dict, const char* key, const Visit& visit) {
  const Object list = itemOf(dict, key);
  const Object copy =
      list && PyList_Check(list.get()) != 0 ? own(PyList_AsTuple(list.get())) : nullptr;
  for (Py_ssize_t index = 0; copy && index < PyTuple_Size(copy.get()); ++index) {
    visit(PyTuple_GetItem(copy.get(), index), index);
  }
}

/// This runs none of the job's code.
void declareStepOf(PyObject* optimizer) {
  const Object fields = own(PyObject_GenericGetDict(optimizer, nullptr));
  auto identity = reinterpret_cast<uintptr_t>(optimizer);
  UpdatedBytes updated;
  forEachIn(fields.get(), "param_groups", [&](PyObject* group, Py_ssize_t /*index*/) {
    forEachIn(group, "params", [&](PyObject* parameter, Py_ssize_t index) {
      // ZeRO steps one optimizer several times, with other parameters in it each time. Each of
      // those counts as an optimizer of its own.
      if (index == 0) {
        identity = (31 * identity) + reinterpret_cast<uintptr_t>(parameter);
      }
      const descrgetfunc get = Py_TYPE(tensor_descriptor)->tp_descr_get;
      if (const Object address = own(get(tensor_descriptor, parameter, nullptr))) {
        updated.add(PyLong_AsVoidPtr(address.get()));
      }
    });
  });
  // Objects are 16 bytes apart at least.
  declareOptimizerStep(static_cast<uint32_t>(identity >> 4), updated.sum());
}

void onReplaced(PyObject* capsule) {
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  auto* globals = static_cast<PyObject*>(PyCapsule_GetPointer(capsule, nullptr));
  // Otherwise Python is shutting down, or another thread has stepped at the same instant.
  if (const Object optimizer = itemOf(globals, "stepped");
      optimizer && optimizer.get() != Py_None && PyCapsule_CheckExact(optimizer.get()) == 0) {
    watchSteppedOptimizer(globals, tensor_descriptor);
    contained([&] { declareStepOf(optimizer.get()); });
  }
  PyErr_Restore(type, error, traceback);
}

}  // namespace

void watchSteppedOptimizer(PyObject* globals, PyObject* address_of_tensor) {
  tensor_descriptor = address_of_tensor;
  const Object capsule = own(PyCapsule_New(globals, nullptr, onReplaced));
  if (capsule && PyDict_SetItemString(globals, "stepped", capsule.get()) != 0) {
    PyErr_Clear();
  }
}

}  // namespace commlens::python
