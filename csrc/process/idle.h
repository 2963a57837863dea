// The times at which the job says that it is waiting for work.
#pragma once

namespace commlens {

/// These two nest, and any thread may call them. The process is idle while any call is open.
void beginIdle();
void endIdle();

}  // namespace commlens
