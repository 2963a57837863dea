#include "record/writer.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>
#include <utility>

#include "keeper/record_copy.h"
#include "record/heartbeat.h"
#include "record/pace.h"
#include "record_view.h"

namespace commlens::record {
namespace {

constexpr size_t kSmall = Ring::kMinBytes;
constexpr size_t kSmallCells = (kSmall - kHeaderBytes) / kCellBytes;
constexpr auto kEnd = static_cast<size_t>(Moment::kEnd);

/// The arguments of an all-reduce of `elements` elements, in `dimensions` dimensions.
struct AllReduce {
  explicit AllReduce(int64_t elements, size_t dimensions = 1) : shape(dimensions, elements) {
    call.op = "all_reduce";
    call.input_shapes = {shape};
  }

  [[nodiscard]] std::string packed() const {
    std::string out;
    packCall(call, Detail::kFull, out);
    return out;
  }

  std::vector<int64_t> shape;
  Call call;
};

class WriterTest : public testing::Test {
 protected:
  void open(std::unique_ptr<Storage> storage) {
    writer_ = std::make_unique<Writer>(std::move(storage), "identity",
                                       [this](std::error_code error) { full_.push_back(error); });
  }
  void SetUp() override { open(Storage::inMemory(kSmall)); }

  /// The step holds the size, so that each event can be checked against its definition.
  Ticket begin(int64_t elements, size_t dimensions = 1, const Shared* site = nullptr) {
    const AllReduce op(elements, dimensions);
    return writer_->begin({.call = &op.call,
                           .group = &group_,
                           .site = site,
                           .launch_ns = 1000,
                           .step = static_cast<uint64_t>(elements),
                           .timing = Timing::kFuture});
  }
  void finish(Ticket ticket, int64_t end_ns = 2000) {
    writer_->update(ticket, {.status = Status::kOk, .end_ns = end_ns});
  }
  void fail(Ticket ticket, std::string_view error) {
    writer_->update(ticket, {.status = Status::kFailed, .error = error, .end_ns = 1500});
  }
  void run(size_t count, int64_t elements) {
    for (size_t index = 0; index < count; ++index) {
      finish(begin(elements));
    }
  }

  [[nodiscard]] RecordView view() const { return RecordView(*writer_); }
  [[nodiscard]] std::vector<Cell> events() const { return view().all(Kind::kEvent); }

  [[nodiscard]] std::vector<Cell> markers(MarkerKind kind) const {
    std::vector<Cell> cells = view().all(Kind::kMarker);
    std::erase_if(cells, [&](const Cell& cell) { return !cell.holds(kind); });
    return cells;
  }

  /// Less the totals' keys.
  [[nodiscard]] size_t definitions() const {
    return view().all(Kind::kDefinition).size() - view().all(Kind::kClaimed).size();
  }

  void expectEveryEventWhole() const {
    for (const Cell& cell : events()) {
      ASSERT_EQ(view().payload(cell.event.call), AllReduce(cell.event.step).packed());
      const uint32_t group = view().cells()[cell.event.call].definition.uses[0];
      ASSERT_EQ(view().payload(group), group_.payload);
    }
  }

  Shared group_ = packGroup({.id = "0:0", .label = "default", .size = 2});
  std::vector<std::error_code> full_;
  std::unique_ptr<Writer> writer_;
};

TEST_F(WriterTest, NotesOfWaitsReplaceEachOtherAndPushNoEventOut) {
  open(Storage::inMemory(4 * kSmall));
  const AllReduce op(1);
  finish(writer_->begin({.call = &op.call, .group = &group_}));
  const auto count = [&] {
    return std::ranges::count_if(view().cells(),
                                 [](const Cell& cell) { return cell.holds(MarkerKind::kWait); });
  };
  std::vector<WaitNote> notes(100);
  for (int32_t look = 1; look <= 300; ++look) {
    for (int32_t pid = look; WaitNote& note : notes) {
      note = {.pid = pid, .thread = pid, .target = std::to_string(look)};
      note.stack.push(std::make_shared<Function>("/job/data.py", std::nullopt, "decode"), ++pid);
    }
    writer_->setWaits(notes, look);
    ASSERT_GT(count(), 10);
    ASSERT_LT(count(), std::ssize(notes));
  }
  EXPECT_EQ(view().all(Kind::kEvent).size(), 1);
  EXPECT_LT(view().header().claims, view().header().cells / 8);

  // The definitions go one call after their notes, so that a reader can finish copying them.
  writer_->setWaits({}, 301);
  writer_->setWaits({}, 302);
  EXPECT_EQ(count(), 0);
  EXPECT_LT(view().all(Kind::kDefinition).size(), 5);
}

TEST_F(WriterTest, StacksSamplesAndSetUpCallsShareAWrappingRing) {
  open(Storage::inMemory(4 * kSmall));
  const auto stack_of = [](int64_t seed) {
    Stack stack;
    for (int64_t depth = 0; depth < 6; ++depth) {
      const std::string name = std::to_string(seed % (1 + (depth * depth * 7)));
      stack.push(std::make_shared<Function>("/job/" + name + ".py", std::nullopt, name), 1);
    }
    return stack;
  };
  std::jthread sampler([&] {
    for (int64_t look = 0; look < 3000; ++look) {
      const Stack stack = stack_of(look);
      const Sample sample{.thread = static_cast<int32_t>(look % 3), .stack = &stack};
      writer_->addSamples({&sample, 1}, look * 10'000'000, (look + 1) * 10'000'000, 10'000'000);
    }
  });
  for (int64_t index = 0; index < 3000; ++index) {
    const AllReduce op(index);
    const Stack stack = stack_of(index);
    const Launch launch{
        .call = &op.call, .group = &group_, .stack = &stack, .step = static_cast<uint64_t>(index)};
    finish(writer_->begin(launch));
    writer_->endSetUp(writer_->beginSetUp({.op = "new_group"}, launch), 1, std::to_string(index));
  }
  sampler.join();
  expectEveryEventWhole();
  size_t runs = 0;
  for (const Cell& cell : view().all(Kind::kMarker)) {
    for (size_t run = 0; cell.holds(MarkerKind::kSamples) && run < kCountBits.get(cell.stamp);
         ++run) {
      ASSERT_EQ(view().payload(cell.samples.stacks.at(run)), packLine(1).payload);
      ++runs;
    }
  }
  EXPECT_GT(runs, 20);
}

TEST_F(WriterTest, AnEventIsPendingUntilItIsFinished) {
  const Ticket ticket = begin(4);
  EXPECT_EQ(statusOf(events().at(0)), Status::kPending);
  EXPECT_FALSE(has(events().at(0), Moment::kEnd));

  finish(ticket, 1234);
  EXPECT_EQ(statusOf(events().at(0)), Status::kOk);
  EXPECT_EQ(events().at(0).event.moment_low[kEnd], 234U);
}

TEST_F(WriterTest, WhatRepeatsIsStoredOnceAndTheOldestEventsGo) {
  run(10 * kSmallCells, 4);

  const auto kept = events();
  EXPECT_EQ(definitions(), 2U);
  EXPECT_EQ(view().header().events, 10 * kSmallCells);
  EXPECT_LE(kSmall / kept.size(), 64U);
  EXPECT_EQ(kept.back().number(), (10 * kSmallCells) - 1);
  EXPECT_EQ(kept.back().number() - kept.front().number() + 1, kept.size());
}

TEST_F(WriterTest, ACallIsRepeatedByItsFingerprintWhileTheRecordHasIt) {
  const AllReduce op(4);
  Launch launch{.call = &op.call, .group = &group_, .step = 4, .fingerprint = 7};
  Ticket ticket;
  EXPECT_FALSE(writer_->repeat(launch, ticket));
  finish(writer_->begin(launch));

  launch.call = nullptr;
  for (size_t index = 0; index < 3 * kSmallCells; ++index) {
    ASSERT_TRUE(writer_->repeat(launch, ticket));
    finish(ticket);
  }
  expectEveryEventWhole();
  run(2 * kSmallCells, 5);
  EXPECT_FALSE(writer_->repeat(launch, ticket));
}

TEST_F(WriterTest, TotalsOutliveTheEventsAndNeverCrowdThemOut) {
  constexpr uint64_t kGroups = 5000;
  AllReduce op(4);
  op.call.bytes = 16;
  for (uint64_t index = 0; index < kGroups; ++index) {
    const Shared group = packGroup({.id = std::to_string(index)});
    const Ticket ticket = writer_->begin(
        {.call = &op.call, .group = &group, .launch_ns = 1000, .timing = Timing::kFuture});
    fail(ticket, "timed out");
    if (index % 2 == 0) {
      finish(ticket);
      finish(ticket, 9000);
    }
  }

  std::array<uint64_t, 5> sums{};
  for (const Cell& cell : view().all(Kind::kClaimed)) {
    const TotalBody& total = cell.total;
    const std::array counts{total.events, total.bytes, total.failed, total.timed,
                            total.duration_ns};
    std::ranges::transform(sums, counts, sums.begin(), std::plus());
  }
  EXPECT_EQ(sums, (std::array{kGroups, 16 * kGroups, kGroups / 2, kGroups / 2, 500 * kGroups}));
  EXPECT_LT(view().all(Kind::kClaimed).size(), kSmallCells / 32);
}

TEST_F(WriterTest, ANewShapeEachTimeFillsTheRoomAndNoMore) {
  for (int64_t elements = 0; elements < 50'000; ++elements) {
    finish(begin(elements));
  }
  expectEveryEventWhole();
  EXPECT_EQ(events().back().number(), 49'999U);
  EXPECT_EQ(definitions(), events().size() + 1);
  EXPECT_LT(view().all(Kind::kEmpty).size(), 8U);

  run(2 * kSmallCells, 4);
  EXPECT_EQ(definitions(), 2U) << "the shapes' room comes back";
}

TEST_F(WriterTest, APendingEventSurvivesTheWrapWithItsDefinition) {
  const Ticket stuck = begin(777);
  run(5 * kSmallCells, 4);
  EXPECT_EQ(events().front().number(), 0U);
  expectEveryEventWhole();

  finish(stuck);
  EXPECT_EQ(statusOf(events().front()), Status::kOk);
  run(kSmallCells, 4);
  EXPECT_GT(events().front().number(), 0U);
}

TEST_F(WriterTest, ALateUpdateLeavesAReusedCellAlone) {
  const Ticket old = begin(777);
  writer_->update(old, {.let_go = true});
  run(kSmallCells, 4);
  const Cell before = view().cells()[old.cell];
  ASSERT_NE(before.number(), old.number);

  fail(old, "late");
  writer_->update(old, {.blocked_end_ns = 5000});
  EXPECT_EQ(view().cells()[old.cell].stamp, before.stamp);
  EXPECT_EQ(definitions(), 2U) << "nor is the error's text kept";
}

TEST_F(WriterTest, MorePendingEventsThanCellsStillRecordsTheNewest) {
  for (int64_t elements = 0; elements < 20'000; ++elements) {
    begin(elements);
  }
  EXPECT_EQ(events().back().number(), 19'999U);
  expectEveryEventWhole();
}

TEST_F(WriterTest, AFailureGivesWayToSuccessButNotTheReverse) {
  const Ticket ticket = begin(4);
  fail(ticket, "timed out");
  fail(ticket, "again");
  EXPECT_EQ(view().payload(events().at(0).event.outcome), packText("timed out").payload);

  finish(ticket, 9000);
  fail(ticket, "too late");
  EXPECT_EQ(statusOf(events().at(0)), Status::kOk);
  EXPECT_EQ(events().at(0).event.moment_low[kEnd], 8000U);
  EXPECT_EQ(definitions(), 2U);
}

TEST_F(WriterTest, ShapesTooLargeForTheRecordAreLeftOut) {
  begin(1 << 20, 100'000);
  std::string expected;
  packCall(AllReduce(0).call, Detail::kWithoutLists, expected);
  EXPECT_EQ(view().payload(events().at(0).event.call), expected);
}

TEST_F(WriterTest, AHundredThousandMembersAreStoredOnce) {
  open(Storage::inMemory(size_t{16} << 20));
  std::vector<int64_t> members(100'000);
  std::iota(members.begin(), members.end(), 0);
  EXPECT_LT(packGroup({.members = members}).payload.size(), 32U);

  std::shuffle(members.begin(), members.end(), std::mt19937(1));
  group_ = packGroup({.members = members});
  for (int64_t elements = 0; elements < 30'000; ++elements) {
    finish(begin(elements));
  }
  const auto definitions = view().all(Kind::kDefinition);
  EXPECT_EQ(std::ranges::count(definitions, group_.payload.size(),
                               [](const Cell& cell) { return cell.definition.length; }),
            1);
}

TEST_F(WriterTest, StepsShareCells) {
  for (int64_t steps = 1; steps <= 8; ++steps) {
    writer_->markSteps(steps, steps * 100);
  }
  const auto cells = markers(MarkerKind::kSteps);
  ASSERT_EQ(cells.size(), 2U);
  EXPECT_EQ(cells[1].number(), 6U);
  EXPECT_EQ(kCountBits.get(cells[1].stamp), 2U);
  EXPECT_EQ(cells[1].steps.end_ns[1], 800);
}

TEST_F(WriterTest, TheHistoryKeepsToItsShareOfTheSmallestRing) {
  constexpr int64_t kSteps = 5000;
  constexpr int64_t kStepNs = 10'000'000;
  int64_t now_ns = 0;
  for (int64_t step = 0; step < kSteps; ++step) {
    // Every hundredth step is long, each at a line of its own, and the earliest is the longest.
    const bool is_long = step % 100 == 50;
    const int64_t last_ns =
        std::exchange(now_ns, now_ns + ((is_long ? kSteps - step : 1) * kStepNs));
    Stack stack;
    stack.push(
        std::make_shared<Function>(std::string(300, 'p'), std::nullopt, std::string(300, 'f')),
        is_long ? static_cast<int>(step) : 1);
    const Sample sample{.thread = gettid(), .stack = &stack};
    writer_->addSamples({&sample, 1}, last_ns, now_ns, kStepNs);
    finish(begin(step));
    writer_->markSteps(step + 1, now_ns);
  }
  expectEveryEventWhole();
  const std::vector<Cell> incidents = markers(MarkerKind::kIncident);
  size_t cells = markers(MarkerKind::kMilestone).size();
  for (const Cell& cell : incidents) {
    EXPECT_LT(cell.number(), 100 * incidents.size());
    EXPECT_EQ(cell.incident.lost_ns, (kSteps - static_cast<int64_t>(cell.number()) - 1) * kStepNs);
    cells += 1 + Ring::cellsFor(view().payload(cell.incident.cause).size());
  }
  EXPECT_EQ(incidents.size(), 4U);
  EXPECT_LE(cells, kSmallCells / 16);
}

TEST_F(WriterTest, ThreadsBeginAndFinishEachOthersEvents) {
  constexpr int kThreads = 4;
  constexpr int kEach = 5000;
  {
    const Heartbeat heartbeat(*writer_);
    std::mutex mutex;
    std::vector<Ticket> open_tickets;
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back([&, thread] {
        std::mt19937 random(thread);
        const Shared site = packText("train.py:" + std::to_string(thread));
        for (int index = 0; index < kEach; ++index) {
          Ticket ticket = begin(static_cast<int64_t>(random() % 500), 1, &site);
          {
            const std::scoped_lock lock(mutex);
            open_tickets.push_back(ticket);
            if (open_tickets.size() < 20) {
              continue;
            }
            std::swap(open_tickets[random() % open_tickets.size()], open_tickets.back());
            ticket = open_tickets.back();
            open_tickets.pop_back();
          }
          if (random() % 10 == 0) {
            fail(ticket, "error " + std::to_string(random() % 50));
          } else {
            finish(ticket);
          }
          writer_->beat();
        }
      });
    }
  }
  EXPECT_EQ(view().header().events, uint64_t{kThreads} * kEach);
  EXPECT_EQ(std::ranges::count(events(), Status::kPending, statusOf), 19);
  expectEveryEventWhole();
}

TEST_F(WriterTest, TheHeartbeatGoesOnByItself) {
  const int64_t first_ns = view().header().heartbeat_ns;
  const Heartbeat heartbeat(*writer_);
  auto& header = *reinterpret_cast<Header*>(writer_->storage().data());
  const std::atomic_ref beat_ns(header.heartbeat_ns);
  for (int tries = 0; tries < 200 && beat_ns.load() == first_ns; ++tries) {
    std::this_thread::sleep_for(5 * beatPeriod(0));
  }
  EXPECT_GT(beat_ns.load(), first_ns);
}

class FileTest : public WriterTest {
 protected:
  void SetUp() override {
    std::filesystem::create_directories(directory_);
    getrlimit(RLIMIT_FSIZE, &limit_);
  }
  void TearDown() override {
    setrlimit(RLIMIT_FSIZE, &limit_);
    std::filesystem::remove_all(directory_);
  }
  void limitFilesTo(rlim_t bytes) const {
    const rlimit limit{.rlim_cur = bytes, .rlim_max = limit_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }

  /// As a keeper has it: mapped a second time.
  void share(size_t limit_bytes) {
    open(Storage::shared(limit_bytes));
    const Storage& own = writer_->storage();
    shared_ = std::make_unique<Storage>(limit_bytes, Descriptor(dup(own.recordFd())),
                                        Descriptor(dup(own.handoverFd())));
    copy_ = std::make_unique<RecordCopy>(*shared_, path_, false);
  }
  [[nodiscard]] std::pair<Header, std::vector<Cell>> copied() const {
    std::ifstream file(path_, std::ios::binary);
    Header header{};
    file.read(reinterpret_cast<char*>(&header), sizeof(header));
    std::vector<Cell> cells;
    for (Cell cell{}; file.read(reinterpret_cast<char*>(&cell), sizeof(cell));) {
      if (cell.kind() == Kind::kEvent) {
        cells.push_back(cell);
      }
    }
    std::ranges::sort(cells, {}, &Cell::number);
    return {header, cells};
  }
  [[nodiscard]] bool isUpToDate() const {
    return std::ranges::equal(copied().second, events(), [](const Cell& one, const Cell& other) {
      return one.stamp == other.stamp && one.event.moment_low == other.event.moment_low;
    });
  }

  std::unique_ptr<Storage> shared_;
  std::unique_ptr<RecordCopy> copy_;
  std::filesystem::path directory_ = testing::TempDir() + "commlens-" + std::to_string(getpid());
  std::filesystem::path path_ = directory_ / "record";
  rlimit limit_{};
};

TEST_F(FileTest, TheFileGrowsWithUseUpToItsLimit) {
  constexpr size_t kLimit = size_t{1} << 20;
  share(kLimit);
  EXPECT_LE(std::filesystem::file_size(path_), kSmall);
  run(50'000, 4);
  copy_->update(Keeping::kFinal);
  EXPECT_GT(std::filesystem::file_size(path_), kLimit - kCellBytes);
  EXPECT_LE(std::filesystem::file_size(path_), kLimit);
  EXPECT_TRUE(full_.empty());
}

TEST_F(FileTest, TheStacksOfSamplesReachTheFileAlsoInCellsThatAreReused) {
  share(16 * kSmall);
  for (int64_t look = 0; look < 60; ++look) {
    Stack stack;
    for (int64_t depth = 0; depth < 200; ++depth) {
      const std::string name = std::to_string((1000 * look) + depth);
      stack.push(std::make_shared<Function>("/job.py", std::nullopt, name), 1);
    }
    const Sample sample{.thread = 1, .stack = &stack};
    writer_->addSamples({&sample, 1}, look * kNsPerSecond, (look + 1) * kNsPerSecond, kNsPerSecond);
    copy_->update(Keeping::kLive);

    std::ifstream file(path_, std::ios::binary);
    file.seekg(kHeaderBytes);
    for (const Cell& cell : view().cells()) {
      Cell kept{};
      file.read(reinterpret_cast<char*>(&kept), sizeof(kept));
      if (cell.kind() == Kind::kDefinition) {
        ASSERT_EQ(kept.definition.payload, cell.definition.payload) << look;
        ASSERT_EQ(kept.definition.uses, cell.definition.uses) << look;
      }
    }
  }
  EXPECT_GT(view().all(Kind::kDefinition).size(), 1000);
}

TEST_F(FileTest, SpaceThatWasSetAsideIsGivenBackAtTheEnd) {
  share(size_t{16} << 20);
  copy_->reserveAhead();
  EXPECT_GT(std::filesystem::file_size(path_), 8 * kSmall);
  copy_->update(Keeping::kFinal);
  EXPECT_LE(std::filesystem::file_size(path_), kSmall);
}

TEST_F(FileTest, ARecordWhoseFileCannotGrowWrapsAtTheSizeItHas) {
  share(size_t{64} << 20);
  limitFilesTo(2 * kSmall);
  copy_->reserveAhead();
  limitFilesTo(limit_.rlim_cur);
  run(10 * kSmallCells, 4);
  copy_->update(Keeping::kLive);
  EXPECT_EQ(full_.size(), 1U);
  EXPECT_EQ(view().header().cells, kSmallCells);
  EXPECT_EQ(copied().second.back().number(), (10 * kSmallCells) - 1);
}

TEST_F(FileTest, AFileThatTheRecordHasOutgrownStaysWholeAndCatchesUpLater) {
  share(size_t{64} << 20);
  run(5, 4);
  copy_->update(Keeping::kLive);
  run(2 * kSmallCells, 4);
  limitFilesTo(2 * kSmall);
  EXPECT_THROW(copy_->update(Keeping::kLive), std::system_error);
  EXPECT_EQ(copied().first.keeping, Keeping::kBehind);
  EXPECT_EQ(copied().second.size(), 5U);
  limitFilesTo(limit_.rlim_cur);
  copy_->update(Keeping::kLive);
  EXPECT_TRUE(isUpToDate());
}

TEST_F(FileTest, TheFileFollowsGrowthWrapsLateEndsAndATruncation) {
  share(8 * kSmall);
  const Ticket late = begin(7);
  {
    const std::jthread keeper([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        copy_->update(Keeping::kLive);
      }
    });
    run(20 * kSmallCells, 4);
  }
  copy_->update(Keeping::kLive);
  EXPECT_TRUE(isUpToDate());
  finish(late, 9000);
  copy_->update(Keeping::kLive);
  EXPECT_TRUE(isUpToDate());
  std::filesystem::resize_file(path_, 0);
  copy_->update(Keeping::kLive);
  EXPECT_TRUE(isUpToDate());
}

TEST_F(FileTest, CutsToAnyLengthInTheMidstOfWritesLoseNothing) {
  share(16 * kSmall);
  {
    const std::jthread keeper([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        copy_->reserveAhead();
        copy_->update(Keeping::kLive);
      }
    });
    std::mt19937 random(1);
    for (int cut = 0; cut < 100; ++cut) {
      run(kSmallCells / 10, 4);
      const auto bytes = std::filesystem::file_size(path_);
      // What a write that is under way makes of a cut: the same size, with a hole.
      std::filesystem::resize_file(path_, 1 + (random() % kSmall / 2));
      std::filesystem::resize_file(path_, bytes);
    }
  }
  copy_->update(Keeping::kFinal);
  EXPECT_TRUE(isUpToDate());
}

TEST_F(FileTest, AFileThatCannotBeMadeLeavesNothingBehind) {
  open(Storage::inMemory(kSmall));
  limitFilesTo(100);
  EXPECT_THROW(RecordCopy(writer_->storage(), path_, false), std::system_error);
  EXPECT_TRUE(std::filesystem::is_empty(directory_));
}

}  // namespace
}  // namespace commlens::record
