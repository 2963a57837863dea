// The part of NCCL's interface that torch uses, as nccl.h declares it. An ncclResult_t and the
// other enums are ints here, so that this builds without that header.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <sstream>
#include <utility>

#include "communicator.h"
#include "device.h"

extern "C" int cudaGetDevice(int* gpu);

namespace emulator {
namespace {

using Inputs = std::vector<std::string>;
/// What an ncclComm_t points to. It is never freed.
using Handle = std::shared_ptr<Communicator>;

constexpr int kUnhandledCudaError = 1;
constexpr int kInvalidArgument = 4;
constexpr int kInvalidUsage = 5;
enum Reduction : int { kSum, kProduct, kMax, kMin, kAverage };

struct UniqueId {
  std::array<char, 128> text;
};

struct Bfloat16 {
  Bfloat16() = default;
  explicit Bfloat16(float value) : bits((std::bit_cast<uint32_t>(value) + 0x8000) >> 16) {}
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits = 0;
};

template <typename Stored, typename Value = Stored>
std::string reduce(const Inputs& inputs, int reduction) {
  std::string result = inputs.front();
  for (size_t at = 0; at < result.size(); at += sizeof(Stored)) {
    const auto load = [at](const std::string& input) {
      return static_cast<Value>(*reinterpret_cast<const Stored*>(&input[at]));
    };
    Value total = load(inputs.front());
    for (size_t rank = 1; rank < inputs.size(); ++rank) {
      const Value value = load(inputs[rank]);
      const std::array<Value, 5> results = {Value(total + value), Value(total * value),
                                            std::max(total, value), std::min(total, value),
                                            Value(total + value)};
      total = results.at(reduction);
    }
    *reinterpret_cast<Stored*>(&result[at]) =
        static_cast<Stored>(reduction == kAverage ? total / Value(inputs.size()) : total);
  }
  return result;
}

struct Datatype {
  const char* name;
  size_t bytes;
  std::string (*reduce)(const Inputs&, int);
};

constexpr auto kDatatypes = std::to_array<Datatype>({
    {"ncclInt8", 1, reduce<int8_t>},
    {"Unknown", 1, reduce<uint8_t>},
    {"ncclInt32", 4, reduce<int32_t>},
    {"ncclUint32", 4, reduce<uint32_t>},
    {"ncclInt64", 8, reduce<int64_t>},
    {"ncclUint64", 8, reduce<uint64_t>},
    {"ncclFloat16", 2, reduce<_Float16, float>},
    {"ncclFloat32", 4, reduce<float>},
    {"ncclFloat64", 8, reduce<double>},
    {"ncclBfloat16", 2, reduce<Bfloat16, float>},
});

/// The calls that a thread has made since its outermost ncclGroupStart().
struct Group {
  struct Member {
    Handle communicator;
    void* stream;
    std::vector<Call> calls;
  };
  int depth = 0;
  void* profiled = nullptr;
  std::vector<Member> members;
};
thread_local Group group;

int endGroup() {
  if (--group.depth > 0) {
    return 0;
  }
  const std::vector<Group::Member> members = std::exchange(group, {}).members;
  std::vector<std::vector<std::string>> answers;
  answers.reserve(members.size());
  for (const Group::Member& member : members) {
    answers.push_back(member.communicator->dial(member.calls));
  }
  for (size_t index = 0; index < members.size(); ++index) {
    const auto& [communicator, stream, calls] = members[index];
    if (!communicator->connect(answers[index])) {
      return kInvalidUsage;
    }
    if (communicator->launch(calls, stream) != 0) {
      return kUnhandledCudaError;
    }
  }
  return 0;
}

int add(const Handle& communicator, void* stream, Call call) {
  ++group.depth;
  call.api.captured = captureStatus(stream) != kNotCapturing;
  if (const Proxy* proxy = communicator->size() > 1 ? communicator->proxy() : nullptr) {
    group.profiled = group.members.empty() ? proxy->beginGroup() : group.profiled;
    proxy->announce(call.api, group.profiled);
  }
  auto member = std::ranges::find(group.members, communicator, &Group::Member::communicator);
  if (member == group.members.end()) {
    member = group.members.insert(member, {.communicator = communicator, .stream = stream});
  }
  member->calls.push_back(std::move(call));
  return endGroup();
}

/// The share of an array that passes over each link of a ring in one round.
size_t ringBytes(const Handle& communicator, size_t bytes) {
  return bytes / communicator->size() * (communicator->size() - 1);
}

/// `pick` takes this rank's part of the result.
template <typename Pick>
int addReduction(ApiCall api, const void* input, size_t elements, void* output, int type,
                 int reduction, const Handle& communicator, void* stream, const Pick& pick) {
  if (std::cmp_greater_equal(type, kDatatypes.size()) || reduction > kAverage) {
    return kInvalidArgument;
  }
  const Datatype& datatype = kDatatypes.at(type);
  api.datatype = datatype.name;
  const size_t bytes = elements * datatype.bytes;
  const int rounds = api.function == std::string_view("AllReduce") ? 2 : 1;
  return add(communicator, stream,
             {.api = api,
              .input = input,
              .input_bytes = bytes,
              .output = output,
              .wire_bytes = rounds * ringBytes(communicator, bytes),
              .combine = [=](const Inputs& all) { return pick(datatype.reduce(all, reduction)); }});
}

size_t bytesOf(size_t count, int type) {
  return count * (std::cmp_less(type, kDatatypes.size()) ? kDatatypes.at(type).bytes : 1);
}

int open(Handle** handle, const std::string& name, int rank, int size) {
  int gpu = 0;
  cudaGetDevice(&gpu);
  const bool alone = std::getenv("EMULATOR_ALONE") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  *handle = new Handle(std::make_shared<Communicator>(name, rank, size, gpu, alone, openPlugin()));
  return 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->text.data(), id->text.size(), "%08x%08x", random(), random());
  return 0;
}

int ncclCommInitRank(Handle** handle, int size, UniqueId id, int rank) {
  return open(handle, id.text.data(), rank, size);
}

/// It blocks even if the configuration asks it not to.
int ncclCommInitRankConfig(Handle** handle, int size, UniqueId id, int rank, void* /*config*/) {
  return ncclCommInitRank(handle, size, id, rank);
}

int ncclCommSplit(Handle* parent, int color, int key, Handle** handle, void* /*config*/) {
  UniqueId id{};
  ncclGetUniqueId(&id);
  const Inputs all =
      (*parent)->exchange(std::to_string(color) + " " + std::to_string(key) + " " + id.text.data());
  int rank = 0;
  int size = 0;
  std::string name;
  for (int peer = 0; peer < std::ssize(all); ++peer) {
    int their_color = 0;
    int their_key = 0;
    std::string their_id;
    std::istringstream(all[peer]) >> their_color >> their_key >> their_id;
    if (their_color == color) {
      ++size;
      rank += static_cast<int>(std::pair(their_key, peer) < std::pair(key, (*parent)->rank()));
      name = their_id;
    }
  }
  *handle = nullptr;
  return color < 0 ? 0 : open(handle, name, rank, size);
}

int ncclCommFinalize(Handle* handle) {
  (*handle)->finish();
  return 0;
}

// NCCL accepts a null one, which torch's watchdog passes when it aborts a second time.
int ncclCommAbort(Handle* handle) {
  if (handle != nullptr) {
    (*handle)->abort();
  }
  return 0;
}

int ncclCommDestroy(Handle* handle) {
  ncclCommFinalize(handle);
  return ncclCommAbort(handle);
}

int ncclCommGetAsyncError(Handle* /*handle*/, int* error) {
  *error = 0;
  return 0;
}

int ncclCommCount(Handle* handle, int* size) {
  *size = (*handle)->size();
  return 0;
}

int ncclCommUserRank(Handle* handle, int* rank) {
  *rank = (*handle)->rank();
  return 0;
}

int ncclCommRegister(Handle* /*handle*/, void* memory, size_t /*bytes*/, void** registration) {
  *registration = memory;
  return 0;
}

int ncclCommDeregister(Handle* /*handle*/, void* /*registration*/) {
  return 0;
}

int ncclGroupStart() {
  ++group.depth;
  return 0;
}

int ncclGroupEnd() {
  return group.depth > 0 ? endGroup() : kInvalidUsage;
}

int ncclAllReduce(const void* input, void* output, size_t count, int type, int reduction,
                  Handle* handle, void* stream) {
  return addReduction({.function = "AllReduce", .count = count}, input, count, output, type,
                      reduction, *handle, stream, [](std::string all) { return all; });
}

int ncclReduce(const void* input, void* output, size_t count, int type, int reduction, int root,
               Handle* handle, void* stream) {
  const bool is_root = (*handle)->rank() == root;
  return addReduction({.function = "Reduce", .count = count, .root = root}, input, count, output,
                      type, reduction, *handle, stream,
                      [=](const std::string& all) { return is_root ? all : ""; });
}

int ncclReduceScatter(const void* input, void* output, size_t count, int type, int reduction,
                      Handle* handle, void* stream) {
  const size_t bytes = bytesOf(count, type);
  const size_t at = bytes * (*handle)->rank();
  return addReduction({.function = "ReduceScatter", .count = count}, input,
                      count * (*handle)->size(), output, type, reduction, *handle, stream,
                      [=](const std::string& all) { return all.substr(at, bytes); });
}

// NCCL counts the next two in bytes, whatever their type.

int ncclBroadcast(const void* input, void* output, size_t count, int type, int root, Handle* handle,
                  void* stream) {
  const size_t bytes = bytesOf(count, type);
  return add(
      *handle, stream,
      {.api = {.function = "Broadcast", .count = bytes, .datatype = "ncclInt8", .root = root},
       .input = input,
       .input_bytes = (*handle)->rank() == root ? bytes : 0,
       .output = output,
       .wire_bytes = bytes,
       .combine = [=](const Inputs& all) { return all.at(root); }});
}

int ncclAllGather(const void* input, void* output, size_t count, int type, Handle* handle,
                  void* stream) {
  const size_t bytes = bytesOf(count, type);
  return add(*handle, stream,
             {.api = {.function = "AllGather", .count = bytes, .datatype = "ncclInt8"},
              .input = input,
              .input_bytes = bytes,
              .output = output,
              .wire_bytes = ringBytes(*handle, bytes * (*handle)->size()),
              .combine = [](const Inputs& all) {
                return std::accumulate(all.begin(), all.end(), std::string());
              }});
}

int ncclBcast(void* data, size_t count, int type, int root, Handle* handle, void* stream) {
  return ncclBroadcast(data, data, count, type, root, handle, stream);
}

int ncclSend(const void* input, size_t count, int type, int peer, Handle* handle, void* stream) {
  const size_t bytes = bytesOf(count, type);
  return add(*handle, stream,
             {.api = {.function = "Send", .count = bytes, .datatype = "ncclInt8", .peer = peer},
              .input = input,
              .input_bytes = bytes,
              .wire_bytes = bytes});
}

int ncclRecv(void* output, size_t count, int type, int peer, Handle* handle, void* stream) {
  const size_t bytes = bytesOf(count, type);
  return add(*handle, stream,
             {.api = {.function = "Recv", .count = bytes, .datatype = "ncclInt8", .peer = peer},
              .output = output,
              .wire_bytes = bytes,
              .combine = [=](const Inputs& sent) { return sent.front().substr(0, bytes); }});
}

// NCCL makes sends and recvs of the next two.

int ncclAlltoAll(const char* input, char* output, size_t count, int type, Handle* handle,
                 void* stream) {
  ncclGroupStart();
  for (int peer = 0; peer < (*handle)->size(); ++peer) {
    ncclSend(input + (peer * bytesOf(count, type)), count, type, peer, handle, stream);
    ncclRecv(output + (peer * bytesOf(count, type)), count, type, peer, handle, stream);
  }
  return ncclGroupEnd();
}

int ncclGather(const void* input, char* output, size_t count, int type, int root, Handle* handle,
               void* stream) {
  ncclGroupStart();
  ncclSend(input, count, type, root, handle, stream);
  for (int peer = 0; (*handle)->rank() == root && peer < (*handle)->size(); ++peer) {
    ncclRecv(output + (peer * bytesOf(count, type)), count, type, peer, handle, stream);
  }
  return ncclGroupEnd();
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emulator
