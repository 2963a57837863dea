// The call-site code as a library that any Python can load with ctypes, which lets go of the GIL.
#include <cstdio>

#include "python/call_site.h"

extern "C" void probe_setup(const char* plumbing) {
  commlens::python::setPlumbing({.prefixes = {plumbing}, .c10d_file = {}});
}

extern "C" const char* probe_site() {
  const commlens::Caller caller = commlens::python::findPythonCaller();
  return caller.site != nullptr ? caller.site->text.c_str() : nullptr;
}
