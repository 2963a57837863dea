#include "record/stack.h"

#include <algorithm>
#include <utility>

#include "record/fingerprint.h"
#include "record/packer.h"

namespace commlens::record {
namespace {

Shared packFile(std::string_view path, std::optional<size_t> library_at) {
  std::string out;
  Packer(out).tuple(path.substr(0, kMaxTextBytes), library_at);
  return Shared(std::move(out));
}

}  // namespace

Function::Function(std::string_view path, std::optional<size_t> library_at, std::string_view name)
    : file(packFile(path, library_at)),
      name(packText(name)),
      hash(Fingerprint::of({file.hash, this->name.hash})),
      path(path.substr(library_at.value_or(0))),
      qualified_name(name),
      in_library(library_at.has_value()) {}

void Stack::push(std::shared_ptr<const Function> function, int line) {
  size_t own_cells = 1;
  const auto has = [&](auto same) { return std::ranges::any_of(frames_, same); };
  if (!has([&](const Frame& frame) { return frame.function->file.hash == function->file.hash; })) {
    own_cells += Ring::cellsFor(function->file.payload.size());
  }
  if (!has([&](const Frame& frame) { return frame.function->hash == function->hash; })) {
    own_cells += Ring::cellsFor(function->name.payload.size());
  }
  const uint64_t whole = Fingerprint::of({hash(), function->hash, static_cast<uint64_t>(line)});
  frames_.push_back(
      {.function = std::move(function), .line = line, .hash = whole, .cells = cells() + own_cells});
}

Shared packLine(int line) {
  std::string out;
  Packer(out).tuple(std::max(line, 0));
  return Shared(std::move(out));
}

}  // namespace commlens::record
