#include "python/sampler.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "process/fault.h"
#include "process/recorder.h"
#include "process/thread_times.h"
#include "process/threads.h"
#include "python/sampler_pace.h"
#include "python/stack_reader.h"
#include "python/wait_probe.h"
#include "record/background.h"
#include "record/clock.h"

namespace commlens::python {
namespace {

constexpr int kLooksPerListing = 10;  // for the threads that C++ starts, which declare nothing
constexpr int kNamings = 3;

std::atomic<int> sampling_process = 0;

class Sampler {
 public:
  explicit Sampler(record::Writer& writer) : writer_(writer) {}

  void run(int64_t began_ns) {
    // A fixed period could fall in step with the job, and always find it at the same line.
    std::minstd_rand random(gettid());
    std::uniform_real_distribution spread(0.5, 1.5);
    int64_t cpu_ns = record::readClockNs(CLOCK_THREAD_CPUTIME_ID);
    SamplerPace pace;
    bool enabled = false;
    uint64_t declared = 0;
    for (int64_t looks = 0; !writer_.hasExited(); ++looks) {
      const double period_ns = pace.periodNs(looked_ns_ - began_ns);
      if (const uint64_t before = std::exchange(declared, threadsDeclared());
          declared != before || looks % kLooksPerListing == 0) {
        list();
        noteException();
      }
      const bool was_enabled = std::exchange(enabled, Recorder::get().enabled());
      look(enabled, static_cast<int64_t>(period_ns));
      const int64_t before_ns = std::exchange(cpu_ns, record::readClockNs(CLOCK_THREAD_CPUTIME_ID));
      if (enabled && was_enabled) {
        pace.noteLook(cpu_ns - before_ns, waitedNs());
      }
      if (enabled && areWaitsDue()) {
        writer_.setWaits(probe_.look(), looked_ns_);
        const int64_t from_ns = std::exchange(cpu_ns, record::readClockNs(CLOCK_THREAD_CPUTIME_ID));
        wait_pace_.noteCost(looked_ns_, cpu_ns - from_ns);
      }
      std::this_thread::sleep_for(
          std::chrono::duration<double, std::nano>(period_ns * spread(random)));
    }
  }

 private:
  struct Watched {
    explicit Watched(int32_t id) : times(id) {}

    ThreadTimes times;
    const void* state = nullptr;  // null once it is no longer a Python thread
    std::string name;
    int namings = 0;
    SeenStack seen;
    std::optional<int64_t> cpu_ns;  // these two when its stack was last read
    std::optional<int64_t> wait_ns;
  };

  void list() {
    for (auto& [id, watched] : watched_) {
      watched.state = nullptr;
    }
    // A state that Python has made for a thread yet to start has its starter's id, and comes later.
    for (const Thread thread : reader_.threads()) {
      Watched& watched = watched_.try_emplace(thread.id, thread.id).first->second;
      watched.state = watched.state != nullptr ? watched.state : thread.state;
    }
  }

  /// One that is handled in passing is left out: it must be found twice in a row.
  void noteException() {
    const auto main = watched_.find(getpid());
    const bool is_known = main != watched_.end() && main->second.state != nullptr;
    const auto found = is_known && Recorder::get().enabled() ? reader_.exception(main->second.state)
                                                             : std::nullopt;
    const auto lasting = std::exchange(found_exception_, found) == found ? found : std::nullopt;
    if (std::exchange(noted_exception_, lasting) != lasting) {
      writer_.markException(lasting, /*is_fatal=*/false);
    }
  }

  void look(bool enabled, int64_t period_ns) {
    const int64_t now_ns = record::nowNs();
    samples_.clear();
    for (auto& [id, watched] : watched_) {
      record::Sample sample{.thread = id};
      const auto cpu_ns =
          enabled && watched.state != nullptr ? watched.times.cpuNs() : std::nullopt;
      if (!cpu_ns) {
        watched.seen = {};
        watched.cpu_ns = watched.wait_ns = std::nullopt;
      } else if (cpu_ns != watched.cpu_ns) {  // or it hasn't run, and is where it was
        read(watched, *cpu_ns, sample);
      }
      sample.name = watched.name;
      sample.stack = watched.seen.stack.hash() != 0 ? &watched.seen.stack : nullptr;
      samples_.push_back(sample);
    }
    writer_.addSamples(samples_, std::exchange(looked_ns_, now_ns), now_ns, period_ns);
    std::erase_if(watched_, [](const auto& each) { return each.second.state == nullptr; });
  }

  [[nodiscard]] bool areWaitsDue() {
    const auto main = std::ranges::find(samples_, pid_, &record::Sample::thread);
    return main != samples_.end() && main->stack != nullptr &&
           wait_pace_.isDue({.now_ns = looked_ns_,
                             .events = writer_.events(),
                             .stack = main->stack->hash(),
                             .awake_ns = main->cpu_ns + main->wait_ns});
  }

  /// For a CPU, by all threads between the last two looks.
  [[nodiscard]] int64_t waitedNs() const {
    int64_t wait_ns = 0;
    for (const record::Sample& sample : samples_) {
      wait_ns += sample.wait_ns;
    }
    return wait_ns;
  }

  void read(Watched& watched, int64_t cpu_ns, record::Sample& sample) {
    if (!reader_.peekAgain({.state = watched.state, .id = sample.thread}, watched.seen)) {
      return;
    }
    // A thread gets its name a moment after it starts.
    if (watched.seen.stack.hash() != 0 && watched.namings < kNamings) {
      watched.name = threadName(sample.thread);
      ++watched.namings;
    }
    const std::optional<int64_t> wait_ns = watched.times.waitNs();
    // A new thread has had all its time since the last look, in about half of that interval.
    sample.cpu_ns =
        watched.cpu_ns ? cpu_ns - *watched.cpu_ns : std::min(2 * cpu_ns, SamplerPace::kPeriodNs);
    sample.wait_ns = wait_ns && watched.wait_ns ? *wait_ns - *watched.wait_ns : 0;
    watched.cpu_ns = cpu_ns;
    watched.wait_ns = wait_ns;
  }

  record::Writer& writer_;
  StackReader reader_{Memory::Access::kPeek};
  WaitProbe probe_{reader_};
  WaitPace wait_pace_;
  const int32_t pid_ = getpid();
  std::map<int32_t, Watched> watched_;
  std::vector<record::Sample> samples_;
  std::optional<record::Exception> found_exception_;
  std::optional<record::Exception> noted_exception_;
  int64_t looked_ns_ = record::nowNs();
};

/// A fault, such as a moment without memory, costs a second of samples and no more.
void sampleUntilExit(record::Writer& writer) {
  const int64_t began_ns = record::nowNs();
  while (!writer.hasExited()) {
    try {
      Sampler(writer).run(began_ns);
    } catch (const std::exception& error) {
      warnOnce("some stacks were not sampled", error.what());
      std::this_thread::sleep_for(std::chrono::seconds(1));
    }
  }
}

}  // namespace

void startSampler(record::Writer& writer) {
  using record::Sampling;
  if (!isKnownInterpreter() || !Memory::allowPeeking()) {
    writer.markSampling(isKnownInterpreter() ? Sampling::kForbidden : Sampling::kUnknownPython);
    return;
  }
  try {
    std::thread([&writer] {
      record::becomeBackgroundThread("commlens-sample");
      sampleUntilExit(writer);
    }).detach();
  } catch (const std::system_error& error) {
    warnOnce("stacks are not sampled", error.what());
    return;
  }
  writer.markSampling(ThreadTimes(gettid()).waitNs() ? Sampling::kOn : Sampling::kWithoutWaits);
  sampling_process = getpid();
}

void declineSampler(record::Writer& writer) {
  writer.markSampling(record::Sampling::kOff);
}

bool isSampling() {
  return sampling_process == getpid();
}

}  // namespace commlens::python
