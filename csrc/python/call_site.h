#pragma once

#include <string>
#include <vector>

#include "process/caller.h"

namespace commlens::python {

/// Which files are not the user's.
struct Plumbing {
  std::vector<std::string> prefixes;
  std::string c10d_file;  // where dist.send and dist.recv are
};

/// To be called once, before findPythonCaller().
void setPlumbing(Plumbing plumbing);

/// The innermost line of the user's code on this thread. Needs no GIL.
[[nodiscard]] Caller findPythonCaller();

}  // namespace commlens::python
