#include "python/stack_reader.h"

#include <algorithm>
#include <utility>

#include "python/libraries.h"

namespace commlens::python {
namespace {

constexpr size_t kCodeBudgetBytes = size_t{4} << 20;
constexpr size_t kLineBytes = 48;
constexpr int kTries = 3;

/// The path and the name are each kept three times: as read, packed, and as the function's text.
size_t bytesOf(const Code& code, const record::Function& function) {
  size_t bytes = sizeof(KnownCode) + sizeof(function);
  for (const std::string* text :
       {&code.file, &code.name, &code.qualified_name, &code.line_table, &function.file.payload,
        &function.name.payload, &function.path, &function.qualified_name}) {
    bytes += text->capacity();
  }
  return bytes;
}

}  // namespace

Lines StackReader::own() {
  const uint64_t freed = codesFreed();
  return linesOf(ownPositions(), freed).value_or(Lines{});
}

std::optional<Lines> StackReader::peek(Thread thread) {
  for (int tries = 0; tries < kTries; ++tries) {
    const uint64_t freed = codesFreed();
    if (peekPositions(memory_, thread, positions_)) {
      if (std::optional<Lines> lines = linesOf(positions_, freed)) {
        return lines;
      }
    }
  }
  return std::nullopt;
}

std::optional<record::Exception> StackReader::exception(const void* state) {
  const uint64_t freed = codesFreed();
  std::optional<HandledException> raised = peekException(memory_, state);
  if (!raised) {
    return std::nullopt;
  }
  const Lines lines = linesOf(raised->positions, freed).value_or(Lines{});
  auto line =
      std::ranges::find_if(lines, [](const Line& each) { return !isPlumbing(each.in->code.file); });
  line = line != lines.end() ? line : lines.begin();
  record::Exception exception{.type = std::move(raised->type)};
  if (line != lines.end()) {
    exception.site = line->in->code.file + ":" + std::to_string(line->number);
    exception.function = line->in->code.name;
  }
  return exception;
}

bool StackReader::peekAgain(Thread thread, SeenStack& seen) {
  for (int tries = 0; tries < kTries; ++tries) {
    const uint64_t freed = codesFreed();
    if (!peekPositions(memory_, thread, positions_)) {
      continue;
    }
    size_t same = 0;
    while (same < std::min(seen.outer.size(), positions_.size()) &&
           seen.outer[same].first == positions_[positions_.size() - 1 - same]) {
      ++same;
    }
    const std::span changed = std::span(positions_).first(positions_.size() - same);
    std::optional<Lines> lines = linesOf(changed, freed);
    if (!lines) {
      continue;
    }
    seen.outer.resize(same);
    seen.stack.cut(same > 0 ? seen.outer.back().second : 0);
    for (size_t place = changed.size(); place-- > 0;) {
      if (!lines->empty() && lines->back().position == place) {
        seen.stack.push(lines->back().in->function, lines->back().number);
        lines->pop_back();
      }
      seen.outer.emplace_back(changed[place], seen.stack.frames().size());
    }
    return true;
  }
  return false;
}

std::optional<Lines> StackReader::linesOf(std::span<const Position> positions,
                                          uint64_t freed_before) {
  Lines lines;
  lines.reserve(positions.size());
  for (const Position& position : positions) {
    std::shared_ptr<KnownCode> known = codeOf(position, freed_before);
    const std::optional<size_t> index = known ? known->code.indexOf(position) : std::nullopt;
    if (!index) {
      return std::nullopt;
    }
    if (*index < known->code.set_up_instructions) {
      continue;
    }
    const auto [line, is_new] = known->lines.try_emplace(*index);
    if (is_new) {
      line->second = known->code.lineOf(*index);
      bytes_ += kLineBytes;
    }
    lines.push_back({.in = std::move(known),
                     .number = line->second,
                     .position = static_cast<size_t>(&position - positions.data())});
  }
  return lines;
}

std::shared_ptr<KnownCode> StackReader::codeOf(const Position& position, uint64_t freed_before) {
  const auto found = codes_.find(position.code);
  if (found != codes_.end() && found->second->generation == position.generation) {
    return found->second;
  }
  std::optional<Code> code = readCode(memory_, position.code);
  // If some code has been freed since the frames were read, this may be whatever took its place.
  if (!code || (memory_.peeks() && codesFreed() != freed_before)) {
    return nullptr;
  }
  if (bytes_ > kCodeBudgetBytes) {
    codes_.clear();
    bytes_ = 0;
  }
  auto function =
      std::make_shared<record::Function>(code->file, libraryAt(code->file), code->qualified_name);
  bytes_ += bytesOf(*code, *function);
  return codes_[position.code] = std::make_shared<KnownCode>(KnownCode{
             .code = std::move(*code), .generation = position.generation, .function = function});
}

void pushLines(record::Stack& stack, const Lines& lines) {
  for (size_t index = lines.size(); index-- > 0;) {
    stack.push(lines[index].in->function, lines[index].number);
  }
}

}  // namespace commlens::python
