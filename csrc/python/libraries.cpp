#include "python/libraries.h"

#include <algorithm>
#include <array>
#include <utility>

namespace commlens::python {
namespace {

const Libraries* known_libraries = nullptr;

bool isGenerated(std::string_view file) {
  // Unless somebody typed it. The last is what cloudpickle calls any file.
  constexpr std::array kTyped = {"<string>",      "<stdin",   "<console",
                                 "<python-input", "<ipython", "<dynamic-code>"};
  return file.starts_with('<') &&
         std::ranges::none_of(kTyped, [&](const char* name) { return file.starts_with(name); });
}

const std::string* plumbingOf(std::string_view file) {
  const std::vector<std::string>& prefixes = known_libraries->plumbing;
  const auto found =
      std::ranges::find_if(prefixes, [&](const auto& prefix) { return file.starts_with(prefix); });
  return found != prefixes.end() ? &*found : nullptr;
}

}  // namespace

void setLibraries(Libraries libraries) {
  known_libraries = new Libraries(std::move(libraries));
}

bool isPlumbing(std::string_view file) {
  return isGenerated(file) || plumbingOf(file) != nullptr;
}

bool isC10d(std::string_view file) {
  return file == known_libraries->c10d_file;
}

std::optional<size_t> libraryAt(std::string_view file) {
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    if (const size_t at = file.rfind(folder); at != std::string_view::npos) {
      return at + folder.size();
    }
  }
  if (file.starts_with(known_libraries->standard_library)) {
    return known_libraries->standard_library.size();
  }
  if (const std::string* prefix = plumbingOf(file)) {
    return prefix->rfind('/', prefix->size() - 2) + 1;  // its last part is the package
  }
  return isGenerated(file) ? std::optional<size_t>(0) : std::nullopt;
}

}  // namespace commlens::python
