#include "record/definitions.h"

#include <functional>
#include <utility>

#include "record/packer.h"

namespace commlens::record {
namespace {

void packShapes(Packer& packer, const std::vector<Shape>& shapes) {
  packer.array(shapes.size());
  for (const Shape shape : shapes) {
    packer.put(shape);
  }
}

/// First, stride and count for each arithmetic run: a mesh's group of any size is one run.
std::vector<int64_t> runsOf(const std::vector<int64_t>& ranks) {
  std::vector<int64_t> runs;
  for (size_t first = 0; first < ranks.size();) {
    size_t end = first + 1;
    const int64_t stride = end < ranks.size() ? ranks[end] - ranks[first] : 1;
    while (end < ranks.size() && ranks[end] - ranks[end - 1] == stride) {
      ++end;
    }
    runs.insert(runs.end(), {ranks[first], stride, static_cast<int64_t>(end - first)});
    first = end;
  }
  return runs;
}

}  // namespace

Shared::Shared(std::string packed)
    : payload(std::move(packed)), hash(std::hash<std::string>{}(payload)) {}

[[gnu::flatten]] void packCall(const Call& call, Detail detail, std::string& out) {
  Packer packer(out);
  const bool with_lists = detail == Detail::kFull && call.shapes_known;
  const bool with_exception = call.exception != nullptr || call.tracks_grad;
  const bool with_stream = call.stream || with_exception;
  packer.array(12 + (with_lists || with_stream ? 4 : 0) + (with_stream ? 1 : 0) +
               (with_exception ? 4 : 0));
  constexpr std::optional<int64_t> kNil;
  packer.each(call.op, call.variant, call.backend, call.device, call.dtype, call.reduce_op,
              call.async_op, call.peer, call.tag, call.root, call.bytes,
              static_cast<uint8_t>(call.origin));
  if (with_lists) {
    packShapes(packer, call.input_shapes);
    packShapes(packer, call.output_shapes);
    packer.each(call.input_splits, call.output_splits);
  } else if (with_stream) {
    packer.each(kNil, kNil, kNil, kNil);
  }
  if (with_stream) {
    packer.each(call.stream);
  }
  if (const Exception* exception = call.exception) {
    packer.each(exception->type, exception->site, call.tracks_grad, exception->function);
  } else if (with_exception) {
    packer.each(kNil, kNil, call.tracks_grad, kNil);
  }
}

Shared packGroup(const Group& group) {
  std::string out;
  Packer(out).tuple(group.id, std::string_view(group.label).substr(0, kMaxTextBytes), group.rank,
                    group.size, group.generation, group.seq_aligned,
                    group.members ? std::optional(runsOf(*group.members)) : std::nullopt,
                    group.world);
  return Shared(std::move(out));
}

Shared packSetUp(const SetUp& set_up) {
  std::string out;
  Packer(out).tuple(set_up.op, set_up.address, set_up.size,
                    set_up.members ? std::optional(runsOf(*set_up.members)) : std::nullopt);
  return Shared(std::move(out));
}

Shared packException(const Exception& exception) {
  std::string out;
  Packer(out).tuple(exception.type, exception.site, exception.function);
  return Shared(std::move(out));
}

[[gnu::noinline]] Shared packText(std::string_view text) {
  std::string out;
  Packer(out).put(text.substr(0, kMaxTextBytes));
  return Shared(std::move(out));
}

}  // namespace commlens::record
