#include "hook/trace_args.h"

#include <array>
#include <bit>
#include <memory>

namespace commlens {
namespace {

// In the order of the record's enums.
constexpr auto kStatusNames = std::to_array<std::string_view>({"pending", "ok", "failed"});
constexpr auto kTimingNames =
    std::to_array<std::string_view>({"future", "observed", "device", "kernel", "launch"});

constexpr size_t kNumberBytes = 20;

std::string listText(std::span<const int64_t> values) {
  return "[" + c10::Join(", ", values) + "]";
}

std::string shapesText(const std::vector<record::Shape>& shapes) {
  std::vector<std::string> texts;
  texts.reserve(shapes.size());
  for (const record::Shape shape : shapes) {
    texts.push_back(listText(shape));
  }
  return "[" + c10::Join(", ", texts) + "]";
}

/// The length of the multi-byte character that `text` starts with, or 0 if it is malformed.
size_t characterBytes(std::string_view text) {
  const auto length = static_cast<size_t>(std::countl_one(static_cast<uint8_t>(text.front())));
  const auto continues = [](char byte) { return std::countl_one(static_cast<uint8_t>(byte)) == 1; };
  const bool whole = length >= 2 && length <= 4 && length <= text.size() &&
                     std::ranges::all_of(text.substr(1, length - 1), continues);
  return whole ? length : 0;
}

}  // namespace

std::string traceText(std::string_view text) {
  std::string safe;
  for (text = text.substr(0, record::kMaxTextBytes); !text.empty();) {
    const char byte = text.front();
    const size_t length = characterBytes(text);
    if (length > 0) {
      safe.append(text.substr(0, length));
    } else if (byte == '"') {
      safe.push_back('\'');
    } else if (byte == '\\') {
      safe.push_back('/');
    } else {
      safe.push_back(byte >= ' ' && byte <= '~' ? byte : ' ');
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return safe;
}

TraceArgs::TraceArgs(const Description& description) {
  const record::Launch& launch = description.launch;
  const record::Call& call = *launch.call;
  const record::Group& group = description.group->fields();

  // The profiler takes no null, so a null is left out.
  const auto number = [&](const char* name, std::optional<int64_t> value) {
    if (value) {
      values_.emplace(name, *value);
    }
  };
  const auto word = [&](const char* name, std::optional<std::string_view> value) {
    if (value) {
      values_.emplace(name, traceText(*value));
    }
  };
  const auto blank = [&](const char* name, std::string_view first = "",
                         size_t room = kNumberBytes) {
    std::string text(first);
    text.reserve(room);
    values_.emplace(name, std::move(text));
  };
  number("rank", group.rank);
  word("op", call.op);
  word("variant", call.variant);
  word("origin", "c10d");
  word("backend", call.backend);
  word("device", call.device);
  word("group_id", group.id);
  word("group", group.label);
  number("group_size", group.size);
  number("seq", launch.seq);
  values_.emplace("seq_aligned", group.seq_aligned);
  number("peer", call.peer);
  number("tag", call.tag);
  number("root", call.root);
  word("reduce_op", call.reduce_op);
  word("dtype", call.dtype);
  values_.emplace("input_shapes", shapesText(call.input_shapes));
  values_.emplace("output_shapes", shapesText(call.output_shapes));
  if (call.input_splits) {
    values_.emplace("input_splits", listText(*call.input_splits));
  }
  if (call.output_splits) {
    values_.emplace("output_splits", listText(*call.output_splits));
  }
  number("bytes", call.bytes);
  number("launch_ns", launch.launch_ns);
  launch.onHost() ? number("start_ns", launch.launch_ns) : blank("start_ns");
  number("stream", call.stream);
  values_.emplace("async_op", call.async_op);
  if (description.site != nullptr) {
    word("site", description.site->text);
  }
  if (description.region != nullptr) {
    word("region", description.region->text);
  }
  number("step", launch.step);

  blank("status", kStatusNames.front());
  blank("timing", kTimingNames.at(static_cast<size_t>(launch.timing)));
  blank("error", "", record::kMaxTextBytes);
  for (const char* name : {"end_ns", "blocked_start_ns", "blocked_end_ns"}) {
    blank(name);
  }
  if (!launch.onHost()) {
    blank("ready_ns");
  }
  if (description.any_source) {
    blank("peer");
    blank("seq");
  }
  if (launch.onHost() && !call.async_op) {
    fillOnce("blocked_start_ns", launch.launch_ns);
  }
}

const std::string& TraceArgs::text(const char* name) const {
  return values_.at(name).toStringRef();
}

void TraceArgs::fill(const char* name, std::string_view value) {
  // Within the room that was reserved, so that the text never moves.
  auto& shared = const_cast<std::string&>(text(name));  // NOLINT(*-const-cast)
  shared.assign(traceText(value), 0, shared.capacity());
}

void TraceArgs::fillOnce(const char* name, std::optional<int64_t> value) {
  if (value && text(name).empty()) {
    fill(name, std::to_string(*value));
  }
}

void TraceArgs::update(const record::Update& update) {
  if (update.status) {
    const std::string_view status = kStatusNames.at(static_cast<size_t>(*update.status));
    if (text("status") != "ok" && text("status") != status) {
      fill("status", status);
      fill("error", update.error);
      fill("end_ns", "");
    }
  }
  if (update.timing) {
    fill("timing", kTimingNames.at(static_cast<size_t>(*update.timing)));
  }
  fillOnce("ready_ns", update.ready_ns);
  fillOnce("start_ns", update.start_ns);
  fillOnce("end_ns", update.end_ns);
  fillOnce("blocked_start_ns", update.blocked_start_ns);
  fillOnce("blocked_end_ns", update.blocked_end_ns);
  fillOnce("peer", update.source);
  fillOnce("seq", update.seq);
}

}  // namespace commlens
