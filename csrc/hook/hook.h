// What the hook offers to the Python bindings and to C++ programs. It needs no torch header.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "device/policy.h"
#include "record/identity.h"
#include "record/update_log.h"

namespace commlens {

/// Registers a kernel for each op that communicates, on the first call, and returns the ops'
/// names. The kernels stay for good: removing one while another thread issues ops throws into the
/// job.
const std::vector<std::string>& install();

/// Starts a new generation of groups: the default group was made, or made again.
void declareWorld(const record::World& world);

/// Gives the members of the group that torch has registered under `name`. For a group older than
/// the hook, `prior_ops` is the backend's count of its ops, and `seq_aligned` says whether our
/// numbering can be trusted all the same.
void declareGroup(const std::string& name, std::optional<std::vector<int64_t>> members,
                  uint64_t prior_ops, bool seq_aligned);

/// The group that torch has registered under `name` is a world of its own, whose ranks met at
/// `rendezvous`. It was made by hand, as those are that send a trainer's weights to other
/// processes.
void declareJoinedWorld(const std::string& name, const std::string& rendezvous);

/// An optimizer has stepped on this thread. The step's number is filled in.
void declareOptimizerStep(record::OptimizerStep step, int64_t updated_bytes);

/// Keeps the host's waits for its GPU as ranges from now on. Only a CUDA build needs it.
void watchGpuSyncs();

/// How ops are timed on the GPU from now on. It is off at first.
void setDeviceTiming(device::Level level);
/// Returns once the record has the ops that the GPUs have finished, or after a second for each. It
/// doesn't wait for any op.
void settleDevices();
/// The same, and then for good. To be called before the job's groups are torn down at exit.
void stopDeviceTiming();

/// Must come before a ProcessGroup or its Backend is aborted, which ends its kernels early.
void declareAbort(const void* group_or_backend);
/// Should come between a ProcessGroup's shutdown() and the release of the last reference to it.
void declareShutdown(const void* group);

/// Whether ops have rows in torch.profiler. On at first.
void setProfilerRows(bool on);

/// Must enclose the call that stops a profiler, which frees what an open span would later write
/// to. The first ends every open span and begins no more until the second.
void closeSpans();
void reopenSpans();

}  // namespace commlens
