#include "process/modules.h"

#include <array>
#include <map>

#include "process/threads.h"

namespace commlens {
namespace {

struct PassKind {
  std::string_view name;
  std::string_view after;
  std::string_view before;
};

// python/commlens/tables/ranges.py has the passes' names too.
constexpr std::array<PassKind, 2> kPasses = {{
    {"FSDP::forward (", "FSDP::pre_forward (", "FSDP::post_forward ("},
    {"FSDP::backward (", "FSDP::pre_backward (", "FSDP::post_backward_accumulate ("},
}};
constexpr size_t kMostOpenPasses = 1024;

thread_local std::map<std::string, int64_t> open_passes;

bool launchesOps(std::string_view name) {
  return name.starts_with("FSDP::all_gather (") || name.starts_with("FSDP::post_backward_reduce (");
}

std::string moduleOf(std::string_view name) {
  const size_t first = name.find('(') + 1;
  return std::string(name.substr(first, name.rfind(')') - first));
}

std::string passName(const PassKind& kind, std::string_view range) {
  return std::string(kind.name) + moduleOf(range) + ")";
}

}  // namespace

std::optional<ModulePass> noteRangeStart(std::string_view name) {
  if (launchesOps(name)) {
    thisThread().module.emplace(moduleOf(name));
  }
  for (const PassKind& kind : kPasses) {
    if (name.starts_with(kind.before)) {
      if (auto pass = open_passes.extract(passName(kind, name))) {
        return ModulePass{.name = std::move(pass.key()), .start_ns = pass.mapped()};
      }
    }
  }
  return std::nullopt;
}

void noteRangeEnd(std::string_view name, int64_t end_ns) {
  if (launchesOps(name)) {
    thisThread().module.reset();
  }
  for (const PassKind& kind : kPasses) {
    if (name.starts_with(kind.after)) {
      if (open_passes.size() >= kMostOpenPasses) {
        open_passes.clear();
      }
      open_passes[passName(kind, name)] = end_ns;
    }
  }
}

}  // namespace commlens
