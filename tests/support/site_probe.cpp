// The stack reader and the sampler as a library that any Python can load with ctypes.
#include "process/recorder.h"
#include "process/threads.h"
#include "python/call_site.h"
#include "python/frames.h"
#include "python/libraries.h"
#include "python/sampler.h"

#ifndef KEEPER
#define KEEPER "commlens-keeper"
#endif

using commlens::Recorder;

/// Needs the GIL.
extern "C" void probe_setup(const char* directory, const char* plumbing, const char* stdlib) {
  commlens::python::setLibraries({.plumbing = {plumbing}, .standard_library = stdlib});
  commlens::python::attachToInterpreter();
  Recorder::get().configure(
      {.directory = directory, .keeper = KEEPER, .start_sampler = commlens::python::startSampler});
}

/// Records an op from this thread's stack.
extern "C" void probe_op() {
  const commlens::Caller caller = commlens::python::findPythonCaller(commlens::kNoBackward);
  commlens::record::Call call{.op = "barrier"};
  call.exception = caller.exception;
  Recorder::get().writer().begin({.call = &call,
                                  .site = packedOf(caller.site),
                                  .stack = caller.stack,
                                  .thread = &commlens::thisThread().name().packed});
}
