// The extension module. Only commlens.capture calls it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings/optimizers.h"
#include "hook/device_completion.h"
#include "hook/hook.h"
#include "hook/phases.h"
#include "hook/streams.h"
#include "nccl/plugin.h"
#include "process/activity.h"
#include "process/caller.h"
#include "process/fault.h"
#include "process/idle.h"
#include "process/ranges.h"
#include "process/recorder.h"
#include "process/threads.h"
#include "python/call_site.h"
#include "python/frames.h"
#include "python/libraries.h"
#include "python/sampler.h"
#include "record/clock.h"

namespace py = pybind11;

// As torch's own bindings declare it.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)  // NOLINT

namespace commlens {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

std::vector<std::string> installForPython(std::vector<std::string> plumbing,
                                          std::string standard_library, std::string c10d_file) {
  python::setLibraries({.plumbing = std::move(plumbing),
                        .standard_library = std::move(standard_library),
                        .c10d_file = std::move(c10d_file)});
  python::attachToInterpreter();
  setCallerFinder(python::findPythonCaller);
  return install();
}

/// The live record, whose memory stays mapped for good. None before it is made.
std::optional<py::memoryview> recordMemory() {
  {
    const py::gil_scoped_release released;
    settleDevices();
  }
  record::Writer* writer = Recorder::get().writerIfMade();
  if (writer == nullptr) {
    return std::nullopt;
  }
  writer->beat();
  const record::Storage& storage = writer->storage();
  return py::memoryview::from_memory(static_cast<const void*>(storage.data()),
                                     static_cast<py::ssize_t>(storage.limitBytes()));
}

/// How many of the `last` steps were measured, and then their nanoseconds in each record::Part.
py::tuple sumRecentSteps(uint64_t last) {
  const record::Writer* writer = Recorder::get().writerIfMade();
  const auto sums = writer != nullptr ? writer->recentSteps().sumOfLast(last) : record::StepSums{};
  return py::make_tuple(sums.steps, sums.parts_ns);
}

/// For gc.callbacks.
void onCollection(py::handle phase, py::handle /*details*/) {
  static int64_t start_ns = 0;  // collections don't overlap
  if (PyUnicode_CompareWithASCIIString(phase.ptr(), "start") == 0) {
    start_ns = record::nowNs();
  } else if (start_ns != 0) {
    contained([] { noteCollection(std::exchange(start_ns, 0), record::nowNs()); });
  }
}

/// Called where a thread is started, it gives what the new thread must call with its name.
py::cpp_function threadStarter() {
  const record::Stack* stack = findCaller().stack;
  auto starter = stack != nullptr ? std::make_shared<const record::Stack>(*stack) : nullptr;
  return {[starter](std::string name) { declareThisThread(std::move(name), starter); }};
}

/// Gives what is to be called when the call has ended, with its error if it failed.
py::cpp_function beginSetUp(std::string op, std::optional<std::string> address, int64_t size,
                            std::optional<std::vector<int64_t>> members, uint64_t place) {
  const Caller caller = findCaller();
  record::Writer& writer = Recorder::get().writer();
  const record::Ticket ticket = writer.beginSetUp({.op = std::move(op),
                                                   .address = std::move(address),
                                                   .size = size,
                                                   .members = std::move(members),
                                                   .place = place},
                                                  {.site = packedOf(caller.site),
                                                   .stack = caller.stack,
                                                   .thread = &thisThread().name().packed,
                                                   .launch_ns = record::nowNs()});
  return {[&writer, ticket](const std::optional<std::string>& error) {
    writer.endSetUp(ticket, record::nowNs(), error);
  }};
}

/// Gives a callable to take the place of the engine's run_backward(). It adds no frame to a stack.
py::object watchedBackward(py::handle run_backward) {
  const PyCFunctionWithKeywords call = [](PyObject* original, PyObject* args, PyObject* kwargs) {
    const BackwardScope scope(kwargs == nullptr ||
                              PyDict_GetItemString(kwargs, "accumulate_grad") != Py_False);
    return PyObject_Call(original, args, kwargs);
  };
  static PyMethodDef definition{
      .ml_name = "run_backward",
      .ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
      .ml_flags = METH_VARARGS | METH_KEYWORDS};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, run_backward.ptr()));
}

/// Gives a method that calls `on_error` with what the original raises, and with its traceback. It
/// adds no frame to a stack.
py::object watchedMethod(py::handle original, py::handle on_error) {
  const PyCFunctionWithKeywords call = [](PyObject* both, PyObject* args, PyObject* kwargs) {
    PyObject* result = PyObject_Call(PyTuple_GetItem(both, 0), args, kwargs);
    if (result == nullptr) {
      py::error_already_set error;
      Py_XDECREF(PyObject_CallFunctionObjArgs(PyTuple_GetItem(both, 1), error.value().ptr(),
                                              error.trace().ptr(), nullptr));
      error.restore();
    }
    return result;
  };
  static PyMethodDef definition{
      .ml_name = "run",
      .ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
      .ml_flags = METH_VARARGS | METH_KEYWORDS};
  const auto function = py::reinterpret_steal<py::object>(
      PyCFunction_New(&definition, py::make_tuple(original, on_error).ptr()));
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

void noteFatalException(std::string type, std::string site, std::string function) {
  if (record::Writer* writer = Recorder::get().writerIfMade()) {
    const record::Exception exception{
        .type = std::move(type), .site = std::move(site), .function = std::move(function)};
    contained([&] { writer->markException(exception, /*is_fatal=*/true); });
  }
}

/// As setattr(), which a type that is written in C refuses.
void setTypeAttribute(const py::type& type, const char* name, py::handle value) {
  auto* changed = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::handle(changed->tp_dict)[name] = value;
  PyType_Modified(changed);
}

c10::Stream cudaStream(c10::StreamId id, c10::DeviceIndex gpu) {
  return c10::Stream::unpack3(id, gpu, c10::kCUDA);
}

/// For an event that is being recorded on this stream. It gives what to call with a stream that is
/// about to wait for the event, or None if no op is ahead of the event.
py::object awaiterFor(c10::StreamId id, int gpu) {
  OpsAhead ops = opsAheadOf(cudaStream(id, static_cast<c10::DeviceIndex>(gpu)));
  if (ops.by_stream.empty()) {
    return py::none();
  }
  return py::cpp_function([ops = std::move(ops)](c10::StreamId waiting, int on_gpu) {
    contained([&] { awaitOps(cudaStream(waiting, static_cast<c10::DeviceIndex>(on_gpu)), ops); });
  });
}

}  // namespace

// Without the declaration, a free-threaded Python would turn its GIL back on for the whole job.
PYBIND11_MODULE(_commlens, module, py::mod_gil_not_used()) {
  module.def("install", &installForPython);
  module.def("configure", [](const std::string& directory, size_t limit_bytes,
                             const std::string& keeper, std::optional<bool> flush, bool sampler) {
    Recorder::get().configure(
        {.directory = directory,
         .limit_bytes = limit_bytes,
         .keeper = keeper,
         .flush = flush,
         .start_sampler = sampler ? python::startSampler : python::declineSampler});
  });
  module.def("set_enabled", [](bool enabled) { Recorder::get().setEnabled(enabled); });
  module.def("set_region", &setRegion);
  module.def("name_thread", &nameThread);
  module.def("thread_starter", &threadStarter);
  module.def("on_collection", &onCollection);
  module.def("end_step", &markStep);
  module.def("sum_recent_steps", &sumRecentSteps);
  module.def("begin_idle", &beginIdle);
  module.def("end_idle", &endIdle);
  module.def("watch_stepped_optimizer", [](const py::dict& globals, py::handle address_of_tensor) {
    python::watchSteppedOptimizer(globals.inc_ref().ptr(), address_of_tensor.inc_ref().ptr());
  });
  module.def("watched_backward", &watchedBackward);
  module.def("watched_method", &watchedMethod);
  module.def("note_fatal_exception", &noteFatalException);
  module.def("note_unseen", [](uint32_t bits) { Recorder::get().noteUnseen(bits); });
  module.def("thread_activity", &threadActivity);
  module.def("gpu_ops_launched", &gpuOpsLaunched);
  module.def("mark_exit", [](int32_t exit_code) { Recorder::get().markExit(exit_code); });

  module.def("declare_world",
             [](int64_t rank, int64_t size, std::string rendezvous, int64_t restart,
                bool late_import, std::string address, std::string job_id, std::string run_ids,
                std::string scheduler_job, std::string name, bool is_ray_worker, bool joined) {
               const record::World world{.rank = rank,
                                         .size = size,
                                         .rendezvous = std::move(rendezvous),
                                         .restart = restart,
                                         .late_import = late_import,
                                         .address = std::move(address),
                                         .job_id = std::move(job_id),
                                         .run_ids = std::move(run_ids),
                                         .scheduler_job = std::move(scheduler_job),
                                         .name = std::move(name),
                                         .is_ray_worker = is_ray_worker};
               joined ? declareWorld(world) : Recorder::get().setWorld(world);
             });
  module.def("begin_set_up", &beginSetUp);
  module.def("declare_group", &declareGroup);
  module.def("declare_joined_world", &declareJoinedWorld);
  module.def("close_spans", &closeSpans, WithoutGil());
  module.def("reopen_spans", &reopenSpans, WithoutGil());

  module.def("set_device_timing",
             [](uint8_t level) { setDeviceTiming(static_cast<device::Level>(level)); });
  module.def("watch_gpu_syncs", &watchGpuSyncs);
  module.def("set_type_attribute", &setTypeAttribute);
  module.def("stop_device_timing", &stopDeviceTiming, WithoutGil());
  module.def("check_bindings", [](const c10d::ProcessGroup& /*group*/) {});
  module.def("begin_batch", &beginBatch);
  module.def(
      "end_batch",
      [](c10d::Work* work, const std::optional<std::string>& error) {
        return endBatch(WorkPtr::reclaim_copy(work), error);
      },
      WithoutGil());
  module.def(
      "declare_abort", [](const c10d::ProcessGroup& group) { declareAbort(&group); }, WithoutGil());
  module.def(
      "declare_abort", [](const c10d::Backend& backend) { declareAbort(&backend); }, WithoutGil());
  module.def(
      "declare_shutdown", [](const c10d::ProcessGroup& group) { declareShutdown(&group); },
      WithoutGil());
  module.def("awaiter_for", &awaiterFor);
  module.def("set_profiler_rows", &setProfilerRows);
  module.def("offer_nccl_plugin", &nccl::offer);

  module.def("record_memory", &recordMemory);
  module.def("make_record", [] {
    Recorder& recorder = Recorder::get();
    const py::bytes name(recorder.fileName());
    return py::make_tuple(name, py::bytes(recorder.updateFile().string()));
  });
}

}  // namespace commlens
