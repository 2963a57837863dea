// Drives real process groups through the hook and the profiler, with no Python in the process.
#include "hook/hook.h"

#include <gtest/gtest.h>
#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <functional>
#include <future>
#include <map>
#include <thread>

#include "hook/recorder.h"
#include "record_view.h"

namespace commlens {
namespace {

namespace profiler = torch::autograd::profiler;
namespace profiler_impl = torch::profiler::impl;
using namespace std::chrono_literals;
using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using Shapes = std::vector<std::vector<int64_t>>;
using Counts = std::map<std::pair<std::string, Shapes>, int>;

struct Row {
  std::string name;
  Shapes shapes;
  std::unordered_map<std::string, c10::IValue> args;
  std::chrono::nanoseconds duration;

  [[nodiscard]] const std::string& text(const char* key) const {
    return args.at(key).toStringRef();
  }
};

/// Our rows in a profile of `job`.
std::vector<Row> profile(const std::function<void()>& job) {
  const profiler_impl::ProfilerConfig config(profiler_impl::ProfilerState::KINETO,
                                             /*report_input_shapes=*/true);
  const std::set activities = {profiler_impl::ActivityType::CPU};
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  job();
  closeSpans();
  const auto result = profiler::disableProfiler();
  reopenSpans();

  std::vector<Row> rows;
  for (const auto& event : result->events()) {
    if (event.name().starts_with("commlens::")) {
      rows.push_back({.name = event.name(),
                      .shapes = event.shapes().vec(),
                      .args = event.kwinputs(),
                      .duration = std::chrono::nanoseconds(event.durationNs())});
    }
  }
  return rows;
}

Counts countsOf(const std::vector<Row>& rows) {
  Counts counts;
  for (const Row& row : rows) {
    ++counts[{row.name, row.shapes}];
  }
  return counts;
}

ProcessGroupPtr groupAround(const c10::intrusive_ptr<c10d::Backend>& backend,
                            c10d::ProcessGroup::BackendType type) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(c10::make_intrusive<c10d::HashStore>(),
                                                       backend->getRank(), backend->getSize());
  group->setDefaultBackend(type);
  group->setBackend(c10::kCPU, type, backend);
  group->setGroupName("0");
  group->setGroupDesc("default_pg");
  return group;
}

c10::intrusive_ptr<c10d::Work> allReduce(c10d::ProcessGroup& group, const at::Tensor& tensor) {
  std::vector tensors = {tensor};
  return group.allreduce(tensors);
}

/// Two ranks on loopback. The test's own thread is rank 0, and only it is profiled.
class GlooTest : public testing::Test {
 protected:
  void SetUp() override {
    install();
    const auto store = c10::make_intrusive<c10d::HashStore>();
    const auto connect = [&](int rank) {
      auto options = c10d::ProcessGroupGloo::Options::create(60s);
      options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")};
      return groupAround(c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, 2, options),
                         c10d::ProcessGroup::GLOO);
    };
    auto peer = std::async(std::launch::async, connect, 1);
    group_ = connect(0);
    peer_ = peer.get();
  }

  std::vector<Row> profileBoth(const std::function<void(c10d::ProcessGroup&)>& job) {
    const std::jthread peer([&] { job(*peer_); });
    return profile([&] { job(*group_); });
  }

  ProcessGroupPtr group_;
  ProcessGroupPtr peer_;
};

TEST_F(GlooTest, SeveralOpsOfOneKind) {
  const auto rows = profileBoth([](c10d::ProcessGroup& group) {
    for (const auto& shape : Shapes{{2, 3}, {2, 3}, {7}, {2, 3}}) {
      const at::Tensor tensor = at::ones(shape);
      allReduce(group, tensor)->wait();
      EXPECT_TRUE(tensor.equal(at::full(shape, 2.0F)));
    }
  });

  EXPECT_EQ(countsOf(rows), (Counts{{{"commlens::gloo:all_reduce", {{2, 3}}}, 3},
                                    {{"commlens::gloo:all_reduce", {{7}}}, 1}}));
  for (size_t index = 0; index < rows.size(); ++index) {
    EXPECT_EQ(rows[index].args.at("seq").toInt(), static_cast<int64_t>(index) + 1);
    EXPECT_EQ(rows[index].text("status"), "ok");
  }
}

TEST_F(GlooTest, OpsOfDifferentKinds) {
  const auto rows = profileBoth([](c10d::ProcessGroup& group) {
    std::vector small = {at::ones({3})};
    std::vector large = {at::ones({6})};
    std::vector<std::vector<at::Tensor>> gathered = {{at::ones({3}), at::ones({3})}};
    std::vector<at::Tensor> outputs = {at::ones({4}), at::ones({4})};
    std::vector<at::Tensor> inputs = {at::ones({4}), at::ones({4})};
    group.broadcast(large)->wait();
    group.allgather(gathered, small)->wait();
    group.reduce_scatter(small, gathered)->wait();
    group.alltoall(outputs, inputs)->wait();
    group.allreduce_coalesced(inputs)->wait();
    for (const int sender : {0, 0, 1}) {
      const int peer = 1 - group.getRank();
      (group.getRank() == sender ? group.send(small, peer, 0) : group.recv(small, peer, 0))->wait();
    }
    group.barrier()->wait();
  });

  EXPECT_EQ(countsOf(rows), (Counts{{{"commlens::gloo:broadcast", {{6}}}, 1},
                                    {{"commlens::gloo:all_gather", {{3}}}, 1},
                                    {{"commlens::gloo:reduce_scatter", {{3}, {3}}}, 1},
                                    {{"commlens::gloo:all_to_all", {{4}, {4}}}, 1},
                                    {{"commlens::gloo:all_reduce", {{4}, {4}}}, 1},
                                    {{"commlens::gloo:send", {{3}}}, 2},
                                    {{"commlens::gloo:recv", {{3}}}, 1},
                                    {{"commlens::gloo:barrier", {}}, 1}}));
}

TEST_F(GlooTest, ANamedGroupIsInTheRowsName) {
  group_->setGroupDesc("mesh_dp");
  const auto rows = profileBoth([](c10d::ProcessGroup& group) { group.barrier()->wait(); });
  EXPECT_EQ(countsOf(rows), (Counts{{{"commlens::gloo:barrier [mesh_dp]", {}}, 1}}));
}

TEST_F(GlooTest, ARowLastsUntilTheOpCompletes) {
  const auto rows = profile([&] {
    const auto work = allReduce(*group_, at::ones({4}));
    std::this_thread::sleep_for(100ms);
    std::jthread([&] { allReduce(*peer_, at::ones({4}))->wait(); }).join();
    work->wait();
  });
  ASSERT_EQ(rows.size(), 1U);
  EXPECT_GE(rows[0].duration, 99ms);
}

TEST_F(GlooTest, ARowEndsWhenTheOpFails) {
  const auto rows = profile([&] {
    std::vector tensors = {at::ones({4})};
    c10d::AllreduceOptions options;
    options.timeout = 50ms;
    EXPECT_THROW(group_->allreduce(tensors, options)->wait(), std::exception);
  });
  ASSERT_EQ(rows.size(), 1U);
  EXPECT_EQ(rows[0].text("status"), "failed");
  EXPECT_NE(rows[0].text("error").find("Timed out"), std::string::npos);
}

/// Stands in for NCCL, which returns no Work for a synchronous op.
class WorklessBackend : public c10d::Backend {
 public:
  WorklessBackend() : c10d::Backend(0, 1) {}
  // NOLINTNEXTLINE(readability-const-return-type): as the base class has it
  const std::string getBackendName() const override { return "workless"; }
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& /*tensors*/,
                                           const c10d::AllreduceOptions& /*options*/) override {
    return {};
  }
};

TEST(OtherBackendTest, ItsOpsAreLaunchesAndItsWorkIsLeftAlone) {
  install();
  const auto group =
      groupAround(c10::make_intrusive<WorklessBackend>(), c10d::ProcessGroup::CUSTOM);
  const auto rows = profile([&] { EXPECT_FALSE(allReduce(*group, at::ones({4}))); });

  EXPECT_EQ(countsOf(rows), (Counts{{{"commlens::workless:all_reduce", {{4}}}, 1}}));
  const auto event = record::RecordView(Recorder::get().writer()).all(record::Kind::kEvent).back();
  EXPECT_EQ(record::kTimingBits.get<record::Timing>(event.stamp), record::Timing::kLaunch);
  EXPECT_EQ(statusOf(event), record::Status::kOk);
  EXPECT_FALSE(has(event, record::Moment::kStart) || has(event, record::Moment::kEnd));
}

}  // namespace
}  // namespace commlens
