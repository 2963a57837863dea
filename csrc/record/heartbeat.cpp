#include "record/heartbeat.h"

#include <utility>

#include "record/background.h"

namespace commlens::record {

Heartbeat::Heartbeat(Writer& writer, std::function<void()> also)
    : thread_(repeatInBackground("commlens", kPeriod, [&writer, also = std::move(also)] {
        writer.beat();
        writer.prepare();
        also();
      })) {}

}  // namespace commlens::record
