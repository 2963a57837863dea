// Starts the keeper so that the job doesn't see it as a child.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace commlens::record {

/// Starts a program that the job never hears of, through wait() or SIGCHLD. It has every signal
/// blocked, and a session of its own, since launchers kill a rank's whole process group.
/// `descriptors` has one of ours for each number that the program is to get. Throws
/// std::system_error.
void spawnDetached(std::vector<std::string> command, const std::map<int, int>& descriptors);

}  // namespace commlens::record
