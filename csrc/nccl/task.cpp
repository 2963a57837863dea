#include "nccl/task.h"

#include <algorithm>
#include <array>

namespace commlens::nccl {
namespace {

struct Function {
  std::string_view name;
  std::string_view op;
  bool count_per_rank = false;
  bool rooted = false;
};

constexpr auto kFunctions = std::to_array<Function>({
    {.name = "AllReduce", .op = "all_reduce"},
    {.name = "AllGather", .op = "all_gather", .count_per_rank = true},
    {.name = "ReduceScatter", .op = "reduce_scatter", .count_per_rank = true},
    {.name = "Broadcast", .op = "broadcast", .rooted = true},
    {.name = "Reduce", .op = "reduce", .rooted = true},
    {.name = "Send", .op = "send"},
    {.name = "Recv", .op = "recv"},
});

struct Datatype {
  std::string_view name;
  std::optional<std::string_view> dtype;
  int64_t bytes;
};

// NCCL turns the type of all-gathers and broadcasts into int8, and has no name for uint8.
constexpr auto kDatatypes = std::to_array<Datatype>({
    {.name = "ncclInt8", .dtype = "int8", .bytes = 1},
    {.name = "ncclInt32", .dtype = "int32", .bytes = 4},
    {.name = "ncclUint32", .dtype = "uint32", .bytes = 4},
    {.name = "ncclInt64", .dtype = "int64", .bytes = 8},
    {.name = "ncclUint64", .dtype = "uint64", .bytes = 8},
    {.name = "ncclFloat16", .dtype = "float16", .bytes = 2},
    {.name = "ncclFloat32", .dtype = "float32", .bytes = 4},
    {.name = "ncclFloat64", .dtype = "float64", .bytes = 8},
    {.name = "ncclBfloat16", .dtype = "bfloat16", .bytes = 2},
    {.name = "ncclFloat8e4m3", .dtype = "float8_e4m3fn", .bytes = 1},
    {.name = "ncclFloat8e5m2", .dtype = "float8_e5m2", .bytes = 1},
});

std::string_view viewOf(const char* text) {
  return text != nullptr ? text : "";
}

Function functionOf(const char* name) {
  const auto* found = std::ranges::find(kFunctions, viewOf(name), &Function::name);
  return found != kFunctions.end() ? *found : Function{.name = viewOf(name), .op = viewOf(name)};
}

Datatype datatypeOf(const char* name) {
  const auto* found = std::ranges::find(kDatatypes, viewOf(name), &Datatype::name);
  return found != kDatatypes.end() ? *found : Datatype{.bytes = 1};
}

record::Call callOf(const char* function, size_t count, const char* datatype) {
  return {.op = opOf(function),
          .variant = viewOf(function),
          .backend = "nccl",
          .device = "cuda",
          .dtype = datatypeOf(datatype).dtype,
          .async_op = true,
          .bytes = bytesOf(count, datatype),
          .shapes_known = false};
}

int64_t divideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

/// NCCL cuts a message at multiples of 4 KiB, and says nothing of a channel that is left empty.
int channelsUsed(int64_t bytes, int channels) {
  constexpr int64_t kAlignment = 4096;
  if (bytes == 0 || channels == 0) {
    return channels;
  }
  return static_cast<int>(
      divideUp(bytes, divideUp(divideUp(bytes, channels), kAlignment) * kAlignment));
}

}  // namespace

int64_t bytesOf(size_t count, const char* datatype) {
  return static_cast<int64_t>(count) * datatypeOf(datatype).bytes;
}

std::string_view opOf(const char* function) {
  return functionOf(function).op;
}

Task::Task(const abi::Coll& coll, const Comm& comm)
    : call(callOf(coll.function, coll.count, coll.datatype)),
      channels(coll.channels),
      algorithm(viewOf(coll.algorithm)),
      protocol(viewOf(coll.protocol)) {
  const Function function = functionOf(coll.function);
  call.bytes *= function.count_per_rank ? comm.size() : 1;
  call.root = function.rooted ? comm.globalRank(coll.root) : std::nullopt;
}

Task::Task(const abi::P2p& p2p, const Comm& comm)
    : call(callOf(p2p.function, p2p.count, p2p.datatype)),
      sequence_key{.kind = call.op == "send" ? SequenceKind::kSend : SequenceKind::kRecv,
                   .peer = p2p.peer},
      // A rank's message to itself is a copy, which the proxy doesn't watch.
      channels(p2p.peer == comm.rank() ? 0 : channelsUsed(call.bytes, p2p.channels)) {
  call.peer = comm.globalRank(p2p.peer);
}

}  // namespace commlens::nccl
