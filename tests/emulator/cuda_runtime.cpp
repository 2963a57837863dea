// The part of the CUDA runtime's and cuBLAS's interfaces that torch uses. Device memory is host
// memory. Of torch's own kernels only torch.cuda._sleep is run here, at a cycle a nanosecond.
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "device.h"

namespace emulator {
namespace {

constexpr size_t kMemoryBytes = size_t{80} << 30;
constexpr std::align_val_t kAlignment{512};

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  void* stream = nullptr;
};

const void* sleep_kernel = nullptr;
thread_local Configuration configuration;
thread_local int current_gpu = 0;
thread_local int last_error = 0;

/// Ends a call that the runtime passes on to the driver, in the context of the thread's GPU.
cudaError_t result(int error) {
  ++controls().driver_calls;
  if (((controls().contexts >> current_gpu) & 1U) != 0) {
    currentContext() = primaryContext(current_gpu);
  }
  last_error = error != 0 ? error : last_error;
  return static_cast<cudaError_t>(error);
}

/// The host memory that is pinned, which a copy reads and writes when its turn comes.
class PinnedMemory {
 public:
  void add(const void* start, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    starts_by_end_[static_cast<const char*>(start) + bytes] = start;
  }
  void remove(const void* start) {
    const std::scoped_lock lock(mutex_);
    starts_by_end_.erase(starts_by_end_.upper_bound(start));
  }
  bool has(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto found = starts_by_end_.upper_bound(address);
    return found != starts_by_end_.end() && found->second <= address;
  }

 private:
  std::mutex mutex_;
  std::map<const void*, const void*> starts_by_end_;
};

PinnedMemory& pinned() {
  static auto* only = new PinnedMemory;
  return *only;
}

bool isMuted() {
  if (mutedLaunches() != nullptr) {
    ++*mutedLaunches();
  }
  return mutedLaunches() != nullptr;
}

cudaError_t enqueue(void* stream, const Action& action) {
  return result(isMuted() ? 0 : launch(stream, [action] { return Kernel{.action = action}; }));
}

cudaError_t launchKernel(const void* kernel, void** arguments, void* stream) {
  if (kernel != sleep_kernel) {
    return result(isMuted() ? 0 : kNotSupported);
  }
  return result(launch(stream, [cycles = *static_cast<int64_t*>(arguments[0])] {
    const int64_t given_ns = controls().duration_ns;
    const auto own_ns = static_cast<int64_t>(static_cast<double>(cycles) * controls().slowness);
    return Kernel{.action = {.duration_ns = given_ns >= 0 ? given_ns : own_ns}, .name = "sleep"};
  }));
}

/// Counting the GPUs is the first thing that torch does before it uses one.
void loadKernels() {
  Dl_info own{};
  dladdr(static_cast<const void*>(&sleep_kernel), &own);
  const auto library = std::filesystem::path(own.dli_fname).replace_filename("libkernels.so");
  if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr &&
      dlopen(library.c_str(), RTLD_NOW) == nullptr) {
    throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
  }
}

int notSupported() {
  return kNotSupported;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

// These define a function by its symbol alone, whatever its arguments are.
#define EMULATOR_RETURNS(name, value) \
  int name##Stub() __asm__(#name);    \
  int name##Stub() {                  \
    return value;                     \
  }
#define EMULATOR_SUCCEEDS(name) EMULATOR_RETURNS(name, 0)
#define EMULATOR_COMPUTES(name) EMULATOR_RETURNS(name, isMuted() ? 0 : kNotSupported)

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

// What nvcc's generated code calls.

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFunction(void** /*binary*/, const char* host_function, char* /*function*/,
                            const char* name) {
  if (std::string_view(name).find("spin_kernel") != std::string_view::npos) {
    sleep_kernel = host_function;
  }
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configuration = {.grid = grid, .block = block, .shared_bytes = shared_bytes, .stream = stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  std::tie(*grid, *block, *shared_bytes, *stream) = std::tie(
      configuration.grid, configuration.block, configuration.shared_bytes, configuration.stream);
  return 0;
}

int __cudaGetKernel(const void** kernel, const void* host_function) {
  *kernel = host_function;
  return 0;
}

int __cudaLaunchKernel(const void* kernel, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                       size_t /*shared_bytes*/, void* stream) {
  return launchKernel(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  return launchKernel(kernel, arguments, stream);
}

EMULATOR_SUCCEEDS(__cudaRegisterFatBinaryEnd)
EMULATOR_SUCCEEDS(__cudaRegisterVar)
EMULATOR_SUCCEEDS(__cudaUnregisterFatBinary)
EMULATOR_SUCCEEDS(cudaFuncSetAttribute)
EMULATOR_COMPUTES(cudaLaunchKernelExC)

// Devices.

cudaError_t cudaGetLastError() {
  return static_cast<cudaError_t>(std::exchange(last_error, 0));
}

cudaError_t cudaPeekAtLastError() {
  return static_cast<cudaError_t>(last_error);
}

cudaError_t cudaGetDeviceCount(int* count) {
  loadKernels();
  *count = kGpus;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = current_gpu;
  return result(0);
}

cudaError_t cudaSetDevice(int gpu) {
  current_gpu = gpu;
  controls().contexts |= 1U << gpu;
  return result(0);
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return cudaRuntimeGetVersion(version);
}

int cuDriverGetVersion(int* version) {
  return cudaRuntimeGetVersion(version);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* found) {
  void* ours = dlsym(RTLD_DEFAULT, name);
  *function = ours != nullptr ? ours : reinterpret_cast<void*>(notSupported);
  if (found != nullptr) {
    *found = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

/// An H100's limits, by which torch chooses its launches.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {.name = "Emulated GPU",
                 .totalGlobalMem = kMemoryBytes,
                 .sharedMemPerBlock = 48 << 10,
                 .regsPerBlock = 64 << 10,
                 .warpSize = 32,
                 .maxThreadsPerBlock = 1024,
                 .maxThreadsDim = {1024, 1024, 64},
                 .maxGridSize = {INT32_MAX, 65535, 65535},
                 .major = 9};
  properties->multiProcessorCount = 132;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->regsPerMultiprocessor = 64 << 10;
  properties->sharedMemPerMultiprocessor = 228 << 10;
  properties->sharedMemPerBlockOptin = 227 << 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*gpu*/) {
  *value = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int bytes, int gpu) {
  std::snprintf(text, bytes, "0000:%02x:00.0", gpu);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*gpu*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* /*kernel*/,
                                                                   int /*threads*/,
                                                                   size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/) {
  *blocks = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  return result(synchronizeDevice());
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (const int error = unsafeCall()) {
    return result(error);
  }
  *memory = operator new(bytes, kAlignment);
  return cudaSetDevice(current_gpu);
}

cudaError_t cudaFree(void* memory) {
  const int error = synchronizeDevice();
  operator delete(memory, kAlignment);
  return result(error);
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  pinned().add(memory, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  pinned().remove(memory);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  const cudaError_t error = cudaMalloc(memory, bytes);
  return error != cudaSuccess ? error : cudaHostRegister(*memory, bytes, flags);
}

cudaError_t cudaFreeHost(void* memory) {
  cudaHostUnregister(memory);
  return cudaFree(memory);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {.type = pinned().has(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

/// Pageable memory is read before the call returns, and a copy to it makes the host wait.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice && !pinned().has(from)) {
    const std::string staged(static_cast<const char*>(from), bytes);
    return enqueue(stream, {.effect = [=] { staged.copy(static_cast<char*>(to), bytes); }});
  }
  const cudaError_t error = enqueue(stream, {.effect = [=] { std::memmove(to, from, bytes); }});
  const bool waits = kind == cudaMemcpyDeviceToHost && !pinned().has(to);
  return error == cudaSuccess && waits ? cudaStreamSynchronize(stream) : error;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, {.effect = [=] { std::memset(to, value, bytes); }});
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

// Streams. They have no priorities, and none synchronises with the default one.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = static_cast<cudaStream_t>(newStream());
  return cudaSetDevice(current_gpu);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t /*stream*/, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

EMULATOR_SUCCEEDS(cudaStreamDestroy)

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return result(queryStream(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return result(synchronizeStream(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return result(hold(stream, event));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return enqueue(stream, {.effect = [=] { function(data); }, .punctual = true});
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = static_cast<cudaEvent_t>(newEvent((flags & cudaEventDisableTiming) == 0));
  return result(0);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  deleteEvent(event);
  return result(0);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return result(record(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return result(queryEvent(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return result(synchronizeEvent(event));
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  return result(elapsedMs(ms, from, to));
}

// Graphs. One is its own executable, and is never freed.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return result(exchangeCaptureMode(reinterpret_cast<int*>(mode)));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return result(beginCapture(stream, static_cast<CaptureMode>(mode)));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return result(endCapture(stream, reinterpret_cast<void**>(graph)));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = static_cast<cudaStreamCaptureStatus>(captureStatus(stream));
  return result(0);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  *status = static_cast<cudaStreamCaptureStatus>(
      captureStatus(stream, reinterpret_cast<uint64_t*>(id), reinterpret_cast<void**>(graph)));
  return result(0);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = nodesOf(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return result(launchGraph(executable, stream));
}

EMULATOR_SUCCEEDS(cudaGraphDestroy)
EMULATOR_SUCCEEDS(cudaGraphExecDestroy)
EMULATOR_SUCCEEDS(cudaUserObjectCreate)
EMULATOR_SUCCEEDS(cudaUserObjectRelease)
EMULATOR_SUCCEEDS(cudaGraphRetainUserObject)

// cuBLAS.

int cublasCreate_v2(void** handle) {
  *handle = &controls();
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*operation*/, void* /*a*/, void* /*b*/,
                                   void* /*c*/, void* /*d*/, void* /*preference*/, int /*wanted*/,
                                   void* /*results*/, int* count) {
  *count = 1;
  return 0;
}

EMULATOR_SUCCEEDS(cublasDestroy_v2)
EMULATOR_SUCCEEDS(cublasGetMathMode)
EMULATOR_SUCCEEDS(cublasGetPointerMode_v2)
EMULATOR_SUCCEEDS(cublasSetMathMode)
EMULATOR_SUCCEEDS(cublasSetPointerMode_v2)
EMULATOR_SUCCEEDS(cublasSetStream_v2)
EMULATOR_SUCCEEDS(cublasSetWorkspace_v2)
EMULATOR_COMPUTES(cublasGemmEx)
EMULATOR_COMPUTES(cublasGemmStridedBatchedEx)
EMULATOR_COMPUTES(cublasLtMatmul)
EMULATOR_COMPUTES(cublasSdot_v2)
EMULATOR_COMPUTES(cublasSgemmEx)
EMULATOR_COMPUTES(cublasSgemmStridedBatched)
EMULATOR_COMPUTES(cublasSgemm_v2)
EMULATOR_COMPUTES(cublasSgemv_v2)

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
