// Version 5 of NCCL's profiler interface, which NCCL 2.28 introduced and later ones still accept.
// Only the members that we read are named.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

namespace commlens::nccl::abi {

// The kinds of event, each a bit in the activation mask.
inline constexpr int kColl = 1 << 1;
inline constexpr int kP2p = 1 << 2;
inline constexpr int kProxyOp = 1 << 3;
inline constexpr int kProxyStep = 1 << 4;
inline constexpr int kKernelChannel = 1 << 6;
inline constexpr int kGroupApi = 1 << 8;
inline constexpr int kCollApi = 1 << 9;
inline constexpr int kP2pApi = 1 << 10;

// The states that an event can enter.
inline constexpr int kSendWaitsForGpu = 8;
inline constexpr int kSendWaitsForNetwork = 9;
inline constexpr int kRecvWaitsForPeer = 10;
inline constexpr int kRecvWaitsForFlush = 11;
inline constexpr int kRecvWaitsForGpu = 12;
inline constexpr int kProxyOpInProgress = 19;
inline constexpr int kSendWaitsForPeer = 20;
inline constexpr int kKernelChannelStopped = 22;

struct CollApi {
  const char* function;
  size_t count;
  const char* datatype;
  int root;
  void* stream;
  bool captured;
};

struct P2pApi {
  const char* function;
  size_t count;
  const char* datatype;
  void* stream;
  bool captured;
};

struct Coll {
  uint64_t sequence;
  const char* function;
  const void* input;
  void* output;
  size_t count;
  int root;
  const char* datatype;
  uint8_t channels;
  uint8_t warps;
  const char* algorithm;
  const char* protocol;
  void* group;
};

struct P2p {
  const char* function;
  void* buffer;
  const char* datatype;
  size_t count;
  int peer;
  uint8_t channels;
  void* group;
};

struct ProxyOp {
  pid_t pid;  // of the op's rank, which can use another process's proxy
  uint8_t channel;
  int peer;
  int steps;
  int chunk_bytes;
  int sends;
};

struct ProxyStep {
  int step;
};

struct KernelChannel {
  uint8_t channel;
  uint64_t start_gpu_ns;
};

struct Descriptor {
  uint64_t kind;
  void* parent;
  int rank;
  union {
    CollApi coll_api;
    P2pApi p2p_api;
    Coll coll;
    P2p p2p;
    ProxyOp proxy_op;
    ProxyStep proxy_step;
    KernelChannel kernel_channel;
  };
};

union StateArguments {
  size_t step_bytes;
  uint64_t stop_gpu_ns;
};

/// Each function returns an ncclResult_t.
struct Profiler {
  const char* name;
  int (*init)(void** context, uint64_t id, int* mask, const char* name, int nodes, int ranks,
              int rank, void* logger);
  int (*start)(void* context, void** handle, Descriptor* descriptor);
  int (*stop)(void* handle);
  int (*enter_state)(void* handle, int state, StateArguments* arguments);
  int (*finalize)(void* context);
};

}  // namespace commlens::nccl::abi
