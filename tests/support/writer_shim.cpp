// A C interface to the record writer, for Python's ctypes. -1 stands for null.
#include <fcntl.h>

#include <filesystem>

#include "record/writer.h"

namespace {

using commlens::record::Ticket;
using commlens::record::Writer;

std::optional<int64_t> given(int64_t value) {
  return value == -1 ? std::nullopt : std::optional(value);
}

}  // namespace

extern "C" {

Writer* shim_open(const char* path, size_t limit_bytes, const char* identity, size_t length) {
  // Straight into the file, since thousands of simulated ranks can't each have a keeper.
  namespace record = commlens::record;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path());
  record::Descriptor file(open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  return new Writer(
      std::make_unique<record::Storage>(limit_bytes, std::move(file), record::Descriptor()),
      {identity, length}, [](std::error_code) {});
}

void shim_close(Writer* writer, int32_t exit_code) {
  if (exit_code >= 0) {
    writer->markExit(exit_code);
  }
  delete writer;
}

struct ShimLaunch {
  const char* op;
  const char* group;
  const char* site;
  const int64_t* shape;
  int64_t dimensions;
  const int64_t* members;
  int64_t size;
  int64_t rank;
  int64_t bytes;
  int64_t launch_ns;
  int64_t seq;
  int64_t step;
  int64_t timing;
  int64_t async_op;
  int64_t seq_aligned;
  int64_t peer = -1;
  int64_t root = -1;
  const char* dtype = nullptr;
  const char* reduce_op = nullptr;
  const char* device = nullptr;
  int64_t end_ns = -1;  // from here on, for shim_run_table()
  int64_t future_taken = 0;
  const char* thread = nullptr;  // with one, the op has a stack, of one frame at its site
};

void shim_begin(Writer* writer, const ShimLaunch* given_launch, Ticket* ticket) {
  namespace record = commlens::record;
  const ShimLaunch& in = *given_launch;
  const record::Shape shape(in.shape, in.dimensions);
  const record::Call call{.op = in.op,
                          .variant = in.op,
                          .backend = "gloo",
                          .device = in.device != nullptr ? in.device : "cpu",
                          .dtype = in.dtype != nullptr ? in.dtype : "float32",
                          .reduce_op = in.reduce_op != nullptr
                                           ? std::optional<std::string_view>(in.reduce_op)
                                           : std::nullopt,
                          .async_op = in.async_op != 0,
                          .peer = given(in.peer),
                          .root = given(in.root),
                          .bytes = in.bytes,
                          .input_shapes = {shape},
                          .output_shapes = {shape}};
  const std::vector<int64_t> members(in.members, in.members + in.size);
  const record::Shared group =
      record::packGroup({.id = std::string(in.group) + ":" + std::to_string(members.front()),
                         .label = in.group,
                         .rank = in.rank,
                         .size = in.size,
                         .members = members,
                         .seq_aligned = in.seq_aligned != 0});
  const record::Shared site = record::packText(in.site);
  const record::Shared thread = record::packText(in.thread != nullptr ? in.thread : "");
  record::Stack stack;
  if (const std::string_view line = in.site; in.thread != nullptr) {
    stack.push(
        std::make_shared<record::Function>(line.substr(0, line.find(':')), std::nullopt, "main"),
        std::stoi(std::string(line.substr(line.find(':') + 1))));
  }
  *ticket = writer->begin({.call = &call,
                           .group = &group,
                           .site = &site,
                           .stack = in.thread != nullptr ? &stack : nullptr,
                           .thread = in.thread != nullptr ? &thread : nullptr,
                           .launch_ns = in.launch_ns,
                           .seq = given(in.seq),
                           .step = static_cast<uint64_t>(in.step),
                           .timing = static_cast<record::Timing>(in.timing)});
  if (in.future_taken != 0) {
    writer->update(*ticket, {.future_taken = true});
  }
}

/// The caller was blocked from `blocked_ns` to the end.
void shim_end(Writer* writer, const Ticket* ticket, int64_t end_ns, const char* error,
              int64_t blocked_ns) {
  using commlens::record::Status;
  writer->update(*ticket, {.status = error != nullptr ? Status::kFailed : Status::kOk,
                           .error = error != nullptr ? error : "",
                           .end_ns = given(end_ns),
                           .blocked_start_ns = given(blocked_ns),
                           .blocked_end_ns = given(blocked_ns == -1 ? -1 : end_ns)});
}

void shim_run_table(Writer* writer, const ShimLaunch* launches, size_t count) {
  for (const ShimLaunch& launch : std::span(launches, count)) {
    Ticket ticket;
    shim_begin(writer, &launch, &ticket);
    shim_end(writer, &ticket, launch.end_ns, nullptr, launch.async_op != 0 ? -1 : launch.launch_ns);
  }
}

/// Writes events whose every field follows from their number, faster than Python could.
void shim_flood(Writer* writer, int64_t first, int64_t count) {
  const int64_t rank = 0;
  for (int64_t index = first; index < first + count; ++index) {
    const ShimLaunch launch{.op = "all_reduce",
                            .group = "default",
                            .site = "train.py:1",
                            .members = &rank,
                            .size = 1,
                            .bytes = index,
                            .launch_ns = index,
                            .seq = index};
    Ticket ticket;
    shim_begin(writer, &launch, &ticket);
    shim_end(writer, &ticket, 2 * index, index % 3 == 0 ? std::to_string(index).c_str() : nullptr,
             -1);
  }
}

void shim_beat(Writer* writer) {
  writer->beat();
}

void shim_step(Writer* writer, uint64_t steps, int64_t end_ns) {
  writer->markSteps(steps, end_ns);
}

void shim_range(Writer* writer, const char* name, int64_t start_ns, int64_t end_ns, uint64_t round,
                uint32_t optimizer) {
  writer->addRange(
      name, {.start_ns = start_ns, .end_ns = end_ns, .round = round, .optimizer = optimizer});
}

void shim_set_up(Writer* writer, const char* op, int64_t size, const int64_t* members, size_t count,
                 uint64_t place, int64_t start_ns, Ticket* ticket) {
  const std::optional listed = std::vector<int64_t>(members, members + count);
  *ticket = writer->beginSetUp(
      {.op = op, .size = size, .members = count > 0 ? listed : std::nullopt, .place = place},
      {.launch_ns = start_ns});
}

void shim_end_set_up(Writer* writer, const Ticket* ticket, int64_t end_ns, const char* error) {
  writer->endSetUp(*ticket, end_ns,
                   error != nullptr ? std::optional<std::string_view>(error) : std::nullopt);
}

/// `frames` has a line number for each, the outermost first, which also names its function.
void shim_sample(Writer* writer, int32_t thread, const int32_t* frames, size_t depth,
                 int64_t last_ns, int64_t now_ns, int64_t cpu_ns, int64_t wait_ns) {
  namespace record = commlens::record;
  record::Stack stack;
  for (const int32_t line : std::span(frames, depth)) {
    const std::string name = "function_" + std::to_string(line);
    stack.push(std::make_shared<record::Function>("/job/" + name + ".py", std::nullopt, name),
               line);
  }
  const std::string name = "thread " + std::to_string(thread);
  const record::Sample sample{.thread = thread,
                              .name = name,
                              .stack = depth > 0 ? &stack : nullptr,
                              .cpu_ns = cpu_ns,
                              .wait_ns = wait_ns};
  writer->addSamples({&sample, 1}, last_ns, now_ns, now_ns - last_ns);
}

}  // extern "C"
