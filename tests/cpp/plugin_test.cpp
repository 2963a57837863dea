// The plugin under the sanitizers, called from many threads at once. What it records of each op is
// tested from Python, on the library that users get.
#include "nccl/plugin.h"

#include <gtest/gtest.h>

#include <thread>

#include "../emulator/communicator.h"
#include "../emulator/device.h"
#include "process/fault.h"
#include "process/recorder.h"
#include "record_view.h"

// NOLINTNEXTLINE(readability-redundant-declaration)
extern "C" const commlens::nccl::abi::Profiler ncclProfiler_v5;

namespace commlens::nccl {
namespace {

std::vector<record::Cell> recorded(record::Kind kind) {
  return record::RecordView(Recorder::get().writer()).all(kind);
}

TEST(PluginTest, CommunicatorsOnManyThreads) {
  constexpr size_t kThreads = 3;
  constexpr size_t kOps = 200;
  offer(/*proxy_detail=*/true);
  emulator::controls().duration_ns = 5000;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (size_t index = 0; index < kThreads; ++index) {
      threads.emplace_back([] {
        const auto comm = std::make_shared<emulator::Communicator>("world", 0, 2, 0, /*alone=*/true,
                                                                   &ncclProfiler_v5);
        void* stream = emulator::newStream();
        for (size_t count = 0; count < kOps; ++count) {
          emulator::Call call{.api = {.function = "AllReduce", .count = count + 1},
                              .combine = [](const auto& inputs) { return inputs.front(); }};
          comm->proxy()->announce(call.api, comm->proxy()->beginGroup());
          comm->launch({call}, stream);
        }
        comm->finish();
      });
    }
  }

  const auto kernels = recorded(record::Kind::kKernel);
  EXPECT_EQ(kernels.size(), kThreads * kOps);
  for (const record::Cell& cell : kernels) {
    EXPECT_EQ(statusOf(cell), record::Status::kOk);
    EXPECT_EQ(cell.kernel.end_ns - cell.kernel.start_ns, 5000);
  }
  EXPECT_EQ(recorded(record::Kind::kLink).size(), kThreads * 2);
}

TEST(FaultTest, EachFaultIsWarnedOfOnce) {
  testing::internal::CaptureStderr();
  for (const char* why : {"one", "two", "one", "two\nwith details"}) {
    warnOnce("a fault", why);
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "commlens: warning: a fault: one\ncommlens: warning: a fault: two\n");
}

TEST(PluginTest, HandlesOfAnotherProcessOrOfAClosedCommunicatorAreIgnored) {
  const size_t events = recorded(record::Kind::kEvent).size();
  offer(/*proxy_detail=*/true);
  void* context = nullptr;
  int mask = 0;
  ncclProfiler_v5.init(&context, 1, &mask, nullptr, 1, 2, 0, nullptr);
  abi::Descriptor call{.kind = abi::kCollApi, .coll_api = {.function = "AllReduce"}};
  void* stale = nullptr;
  ncclProfiler_v5.start(context, &stale, &call);
  ncclProfiler_v5.finalize(context);

  int foreign = 0;
  for (void* parent : {stale, static_cast<void*>(&foreign), static_cast<void*>(nullptr)}) {
    for (const uint64_t kind : {abi::kColl, abi::kP2p, abi::kKernelChannel, abi::kProxyOp}) {
      abi::Descriptor child{.kind = kind, .parent = parent, .coll = {.channels = 1}};
      void* handle = &foreign;
      EXPECT_EQ(ncclProfiler_v5.start(&foreign, &handle, &child), 0);
      EXPECT_EQ(handle, nullptr);
    }
    EXPECT_EQ(ncclProfiler_v5.enter_state(parent, abi::kKernelChannelStopped, nullptr), 0);
    EXPECT_EQ(ncclProfiler_v5.stop(parent), 0);
  }
  EXPECT_EQ(recorded(record::Kind::kEvent).size(), events);
}

}  // namespace
}  // namespace commlens::nccl
