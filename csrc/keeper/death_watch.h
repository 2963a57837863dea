// Lets the keeper record when and how its rank died.
#pragma once

#include <future>

#include "record/storage.h"

namespace commlens::record {

/// Starts a thread that waits for the record's process to end, and notes in the header when and how
/// it did. It is a thread of its own, since the keeper's other one waits for the file system. The
/// future is ready once that is noted, and then the keeper is woken. Throws std::system_error.
[[nodiscard]] std::future<void> watchForDeath(const Storage& record);

}  // namespace commlens::record
