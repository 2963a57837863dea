// How ranks reach each other: through files in EMULATOR_DIR, each of which one rank takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace emulator {

void post(const std::string& name, const std::string& content);
/// Null until the message is there. It can be taken once.
std::optional<std::string> take(const std::string& name);

// Every post rings a doorbell that all ranks share.
uint32_t doorbellRings();
void ringDoorbell();
/// Returns once the count is no longer `rings`, or after the time.
void awaitDoorbell(uint32_t rings, int64_t most_ns);

}  // namespace emulator
