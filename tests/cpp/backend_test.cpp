// Drives real process groups through the hook and the profiler, with no Python in the process.
#include "hook/hook.h"

#include <gtest/gtest.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <filesystem>
#include <functional>
#include <map>
#include <thread>

#include "backends.h"
#include "hook/forwarding_work.h"
#include "hook/nccl_backend.h"
#include "process/recorder.h"
#include "record_view.h"

namespace commlens {
namespace {

namespace profiler = torch::autograd::profiler;
namespace profiler_impl = torch::profiler::impl;
using namespace std::chrono_literals;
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

c10::intrusive_ptr<c10d::Work> allReduce(c10d::ProcessGroup& group, const at::Tensor& tensor,
                                         const c10d::AllreduceOptions& options = {}) {
  std::vector tensors = {tensor};
  return group.allreduce(tensors, options);
}

/// Each of two processes runs every test, as one rank.
class BackendTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    install();
    setDeviceTiming(device::Level::kGroups);
    world_ = join(GetParam());
  }
  void TearDown() override {
    allReduce(group(), ones({1}))->wait();
    world_.synchronize();
    group().shutdown();
  }

  [[nodiscard]] c10d::ProcessGroup& group() const { return *world_.group; }
  [[nodiscard]] int rank() const { return group().getRank(); }
  [[nodiscard]] at::Tensor ones(at::IntArrayRef shape) const {
    return at::ones(shape, world_.device);
  }
  [[nodiscard]] std::string row(const std::string& op, const std::string& label = "default") const {
    return "commlens::" + group().getDefaultBackend()->getBackendName() + ":" + op + " [" + label +
           "]";
  }
  [[nodiscard]] static std::string_view collectiveTiming() {
    return GetParam() == "nccl" ? "device" : "future";
  }
  /// A name for rank 0 to make and rank 1 to wait for.
  [[nodiscard]] static std::filesystem::path signal() {
    return variable("MEETING_PLACE") + "/launched";
  }

  void synchronize() const { world_.synchronize(); }

  std::vector<Row> profileToEnd(const std::function<void()>& job) const {
    return profile([&] {
      job();
      world_.synchronize();
    });
  }

 private:
  World world_;
};

TEST(OtherBackendTest, ABackendThatAbortsItselfFailsItsCommunicator) {
  struct {
    void registerAbortHook(int64_t /*id*/, std::function<void()> added) { hook = std::move(added); }
    std::function<void()> hook;
  } backend;
  const auto communicator = std::make_shared<device::Communicator>([] { return std::nullopt; });
  listenForAborts(backend, communicator);
  EXPECT_FALSE(communicator->failed());
  backend.hook();
  EXPECT_TRUE(communicator->failed());
}

TEST_P(BackendTest, SeveralOpsOfOneKind) {
  const auto rows = profileToEnd([&] {
    for (const auto& shape : Shapes{{2, 3}, {2, 3}, {7}, {2, 3}}) {
      const at::Tensor tensor = ones(shape);
      allReduce(group(), tensor)->wait();
      EXPECT_TRUE(tensor.cpu().equal(at::full(shape, 2.0F)));
    }
  });

  EXPECT_EQ(countsOf(rows),
            (Counts{{{row("all_reduce"), {{2, 3}}}, 3}, {{row("all_reduce"), {{7}}}, 1}}));
  for (size_t index = 0; index < rows.size(); ++index) {
    EXPECT_EQ(rows[index].args.at("seq").toInt(), static_cast<int64_t>(index) + 1);
    EXPECT_EQ(rows[index].text("status"), "ok");
    EXPECT_EQ(rows[index].text("timing"), collectiveTiming());
  }
}

TEST_P(BackendTest, OpsOfDifferentKinds) {
  const auto rows = profileToEnd([&] {
    std::vector small = {ones({3})};
    std::vector large = {ones({6})};
    std::vector<std::vector<at::Tensor>> gathered = {{ones({3}), ones({3})}};
    at::Tensor output = ones({4});
    at::Tensor input = ones({4});
    std::vector<int64_t> even;
    group().broadcast(large)->wait();
    group().allgather(gathered, small)->wait();
    group().reduce_scatter(small, gathered)->wait();
    group().alltoall_base(output, input, even, even)->wait();
    group().reduce(large)->wait();
    for (const int sender : {0, 0, 1}) {
      const int peer = 1 - rank();
      (rank() == sender ? group().send(small, peer, 0) : group().recv(small, peer, 0))->wait();
    }
    group().barrier()->wait();
  });

  EXPECT_EQ(countsOf(rows), (Counts{{{row("broadcast"), {{6}}}, 1},
                                    {{row("all_gather"), {{3}}}, 1},
                                    {{row("reduce_scatter"), {{3}, {3}}}, 1},
                                    {{row("all_to_all"), {{4}}}, 1},
                                    {{row("reduce"), {{6}}}, 1},
                                    {{row("send"), {{3}}}, 2 - rank()},
                                    {{row("recv"), {{3}}}, 1 + rank()},
                                    {{row("barrier"), {}}, 1}}));
  for (const Row& each : rows) {
    EXPECT_EQ(each.text("status"), "ok") << each.name;
  }
}

TEST_P(BackendTest, ANamedGroupIsInTheRowsName) {
  group().setGroupDesc("mesh_dp");
  const auto rows = profileToEnd([&] { allReduce(group(), ones({4}))->wait(); });
  EXPECT_EQ(countsOf(rows), (Counts{{{row("all_reduce", "mesh_dp"), {{4}}}, 1}}));
}

TEST_P(BackendTest, AnOpLastsUntilItsLatePeerHasCome) {
  allReduce(group(), ones({4}))->wait();  // NCCL connects at its first op
  const auto rows = profileToEnd([&] {
    while (rank() == 1 && !std::filesystem::exists(signal())) {
      std::this_thread::sleep_for(1ms);
    }
    std::this_thread::sleep_for(rank() * 200ms);
    const auto work = allReduce(group(), ones({4}));
    std::filesystem::create_directory(signal());
    work->wait();
  });

  ASSERT_EQ(rows.size(), 1U);
  const auto event = record::RecordView(Recorder::get().writer()).all(record::Kind::kEvent).back();
  const auto lasted =
      std::chrono::nanoseconds(event.event.moment_low[1] - event.event.moment_low[0]);
  if (rank() == 0) {
    EXPECT_GE(lasted, 150ms);
    EXPECT_TRUE(GetParam() == "nccl" || rows[0].duration >= 150ms);
  }
}

TEST_P(BackendTest, AnyoneCanBeTheSource) {
  if (GetParam() == "nccl") {
    GTEST_SKIP() << "NCCL has no any-source recv";
  }
  const auto rows = profileToEnd([&] {
    std::vector tensors = {ones({4})};
    (rank() == 0 ? group().recvAnysource(tensors, 5) : group().send(tensors, 0, 5))->wait();
  });
  ASSERT_EQ(rows.size(), 1U);
  EXPECT_EQ(rows[0].text("timing"), "observed");
  EXPECT_EQ(rows[0].args.at("peer"), rank() == 0 ? c10::IValue("1") : c10::IValue(0));
}

TEST_P(BackendTest, ARowEndsWhenTheOpTimesOut) {
  if (GetParam() != "gloo") {
    GTEST_SKIP() << "only Gloo gives an op a timeout of its own";
  }
  const World doomed = join(GetParam());
  if (rank() == 0) {
    const auto rows = profile([&] {
      c10d::AllreduceOptions options;
      options.timeout = 50ms;
      EXPECT_THROW(allReduce(*doomed.group, ones({4}), options)->wait(), std::exception);
    });
    ASSERT_EQ(rows.size(), 1U);
    EXPECT_EQ(rows[0].text("status"), "failed");
    EXPECT_NE(rows[0].text("error").find("Timed out"), std::string::npos);
  }
  group().barrier()->wait();
}

/// As torchcomms' wrapper, it calls itself nccl, and its future is complete at the launch.
class WrapperBackend : public c10d::Backend {
 public:
  explicit WrapperBackend(c10::intrusive_ptr<c10d::Backend> inner)
      : c10d::Backend(inner->getRank(), inner->getSize()), inner_(std::move(inner)) {}
  // NOLINTNEXTLINE(readability-const-return-type): as the base class has it
  const std::string getBackendName() const override { return "nccl"; }
  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override {
    struct Work : ForwardingWork {
      using ForwardingWork::ForwardingWork;
      FuturePtr getFuture() override {
        const c10::Device gpu = result().front().device();
        auto future = c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::create(c10::TensorType::get()), std::vector{gpu});
        future->markCompleted(result());
        return future;
      }
    };
    return c10::make_intrusive<Work>(inner_->allreduce(tensors, options));
  }

 private:
  c10::intrusive_ptr<c10d::Backend> inner_;
};

TEST_P(BackendTest, AnotherLibrarysFutureIsNotTakenForTheEnd) {
  if (GetParam() != "nccl") {
    GTEST_SKIP() << "only NCCL's futures complete before their ops";
  }
  const auto wrapped = groupAround(c10::make_intrusive<WrapperBackend>(group().getDefaultBackend()),
                                   c10d::ProcessGroup::CUSTOM, c10::kCUDA);
  const auto last_status = [] {
    settleDevices();
    return statusOf(record::RecordView(Recorder::get().writer()).all(record::Kind::kEvent).back());
  };
  const std::filesystem::path looked = signal().concat("-and-looked");
  allReduce(group(), ones({4}))->wait();  // NCCL connects at its first op
  while (rank() == 1 && !std::filesystem::exists(looked)) {
    std::this_thread::sleep_for(1ms);
  }
  const auto work = allReduce(*wrapped, ones({4}));
  EXPECT_TRUE(work->getFuture()->completed());
  if (rank() == 0) {
    std::this_thread::sleep_for(100ms);
    EXPECT_EQ(last_status(), record::Status::kPending);
    std::filesystem::create_directory(looked);
  }
  work->wait();
  synchronize();
  EXPECT_EQ(last_status(), record::Status::kOk);
}

INSTANTIATE_TEST_SUITE_P(Real, BackendTest, testing::Values("gloo", "mpi", "nccl"),
                         [](const auto& info) { return info.param; });

/// A backend that we know nothing of, and that returns no Work.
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

  EXPECT_EQ(countsOf(rows), (Counts{{{"commlens::workless:all_reduce [default]", {{4}}}, 1}}));
  const auto event = record::RecordView(Recorder::get().writer()).all(record::Kind::kEvent).back();
  EXPECT_EQ(record::kTimingBits.get<record::Timing>(event.stamp), record::Timing::kLaunch);
  EXPECT_EQ(statusOf(event), record::Status::kOk);
  EXPECT_FALSE(has(event, record::Moment::kStart) || has(event, record::Moment::kEnd));
}

TEST(OtherBackendTest, AGroupThatIsDroppedWhileItIsAskedIsNotDestroyedByTheAsker) {
  struct Backend : WorklessBackend {
    c10d::ErrorType getError() override {
      group.reset();
      return c10d::ErrorType::SUCCESS;
    }
    ProcessGroupPtr group;
  };
  auto backend = c10::make_intrusive<Backend>();
  backend->group = groupAround(backend, c10d::ProcessGroup::CUSTOM, c10::kCUDA);
  const c10::weak_intrusive_ptr<c10d::ProcessGroup> group(backend->group);
  const auto communicator = communicatorOf(backend->group);
  communicator->probe();
  EXPECT_FALSE(backend->group || group.expired());
  communicator->retire();
  EXPECT_TRUE(group.expired());
}

}  // namespace
}  // namespace commlens
