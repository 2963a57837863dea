// Where in torch's dispatcher our kernels stand.
#pragma once

#include <c10/core/DispatchKeySet.h>

namespace commlens {

// The last key before the backends' own: modes and tensor subclasses have had their turn by then,
// and unlike autograd's keys it is never switched off.
inline constexpr auto kHookKey = c10::DispatchKey::BackendSelect;
inline constexpr c10::DispatchKeySet kAfterHook(c10::DispatchKeySet::FULL_AFTER, kHookKey);

}  // namespace commlens
