#include "record/heartbeat.h"

#include "record/background.h"

namespace commlens::record {

Heartbeat::Heartbeat(Writer& writer)
    : thread_(repeatInBackground("commlens", kPeriod, [&writer] {
        writer.beat();
        writer.prepare();
      })) {}

}  // namespace commlens::record
