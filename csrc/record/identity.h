// What a record's header says of its process, its rank and its job.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>

namespace commlens::record {

/// What the job tells us about this process's place in it.
struct World {
  int64_t rank = 0;
  int64_t size = 1;
  std::string rendezvous;    // where the ranks met: the same on all ranks of an attempt
  int64_t restart = 0;       // how often the launcher has restarted its workers
  bool late_import = false;  // a world existed before the hook did
  // These tell apart jobs that look alike. Each may be empty.
  std::string address;        // of the rendezvous, as this process has it
  std::string job_id;         // the scheduler's and the launcher's
  std::string run_ids;        // of each `commlens run` that the process is under, joined by dashes
  std::string scheduler_job;  // the same for all worlds of a job, which `job_id` need not be
  std::string name;           // of what the process is, such as an actor's class or a script
  bool is_ray_worker = false;

  /// Not by the address, which a store may spell otherwise than the job did.
  bool operator==(const World& other) const {
    return std::tie(rank, size, rendezvous, restart, late_import) ==
           std::tie(other.rank, other.size, other.rendezvous, other.restart, other.late_import);
  }
};

/// Who wrote a record, and on which clock.
struct Identity {
  std::string file_name;  // unique to this record
  std::string packed;
};

[[nodiscard]] Identity identifyThisProcess(const World& world);

}  // namespace commlens::record
