// Hears of each optimizer's step, as python/commlens/capture/optimizers.py describes.
#pragma once

#include <Python.h>

namespace commlens::python {

/// Sets the global `stepped` to an object that dies when an optimizer is assigned in its place. It
/// then declares that optimizer's step, and makes way for another such object. `address_of_tensor`
/// is the descriptor Tensor._cdata. Both arguments must stay for good.
void watchSteppedOptimizer(PyObject* globals, PyObject* address_of_tensor);

}  // namespace commlens::python
