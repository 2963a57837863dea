// Tells the user's files from those of installed packages and the standard library.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace commlens::python {

/// The paths by which files are told apart. Only Python knows them.
struct Libraries {
  /// How the paths begin of the files that stand between a site and its op.
  std::vector<std::string> plumbing;
  std::string standard_library;  // its directory, with the slash
  std::string c10d_file;         // where dist.send and dist.recv are
};

/// To be called once, before the rest.
void setLibraries(Libraries libraries);

[[nodiscard]] bool isPlumbing(std::string_view file);
[[nodiscard]] bool isC10d(std::string_view file);
/// Where in the path the package's name begins. Null for a file of the user's.
[[nodiscard]] std::optional<size_t> libraryAt(std::string_view file);

}  // namespace commlens::python
