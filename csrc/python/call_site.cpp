#include "python/frames.h"  // first, as Python.h must be

#include "python/call_site.h"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>

namespace commlens::python {
namespace {

const Plumbing* known_plumbing = nullptr;

/// CPython's own conversion allocates, and so needs the GIL.
[[gnu::noinline]] std::string_view encode(PyObject* string) {
  thread_local std::string buffer;
  const auto length = static_cast<size_t>(PyUnicode_GET_LENGTH(string));
  buffer.clear();
  for (size_t index = 0; index < length; ++index) {
    const Py_UCS4 point = PyUnicode_READ_CHAR(string, static_cast<Py_ssize_t>(index));
    if (point < 0x80 || (point >= 0xdc80 && point <= 0xdcff)) {
      buffer.push_back(static_cast<char>(point));  // ASCII, or a file name's undecodable byte
      continue;
    }
    const int trailing = 1 + static_cast<int>(point >= 0x800) + static_cast<int>(point >= 0x10000);
    buffer.push_back(static_cast<char>((0xff80 >> trailing) | (point >> (6 * trailing))));
    for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
      buffer.push_back(static_cast<char>(0x80 | ((point >> shift) & 0x3f)));
    }
  }
  return buffer;
}

/// As UTF-8, valid until the next call.
std::string_view textOf(PyObject* string) {
  if (!PyUnicode_IS_ASCII(string)) {
    return encode(string);
  }
  return {static_cast<const char*>(PyUnicode_DATA(string)),
          static_cast<size_t>(PyUnicode_GET_LENGTH(string))};
}

bool isPlumbing(std::string_view file) {
  const auto starts = [&](std::string_view prefix) { return file.starts_with(prefix); };
  if (file.starts_with('<')) {
    // Generated code, unless somebody typed it. The last is what cloudpickle calls any file.
    constexpr std::array kTyped = {"<string>",      "<stdin",   "<console",
                                   "<python-input", "<ipython", "<dynamic-code>"};
    return std::ranges::none_of(kTyped, starts);
  }
  return std::ranges::any_of(known_plumbing->prefixes, starts);
}

/// Finding a line means decoding a table from its start, so each thread remembers its sites.
class SiteCache {
 public:
  const Label* find(const Frames& frames, std::string_view file) {
    PyObject* table = frames.lineTable();
    const std::string_view lines(PyBytes_AS_STRING(table), PyBytes_GET_SIZE(table));
    const Key key(frames.code(), frames.offsetBytes());
    const int first_line = frames.code()->co_firstlineno;

    // We can't keep a code object alive, and another may take its address. So an entry is checked
    // against everything that it was computed from.
    const auto found = entries_.find(key);
    if (found != entries_.end() && found->second.first_line == first_line &&
        found->second.file == file && found->second.lines == lines) {
      return &found->second.site;
    }
    return add(frames, file, lines);
  }

 private:
  [[gnu::noinline]] const Label* add(const Frames& frames, std::string_view file,
                                     std::string_view lines) {
    const int line = PyCode_Addr2Line(frames.code(), frames.offsetBytes());
    if (line < 0) {
      return nullptr;
    }
    if (bytes_ > kBudgetBytes) {
      entries_.clear();
      bytes_ = 0;
    }
    bytes_ += sizeof(Entry) + lines.size() + (3 * file.size());
    Entry entry{.file = std::string(file),
                .lines = std::string(lines),
                .first_line = frames.code()->co_firstlineno,
                .site = Label(std::string(file) + ":" + std::to_string(line))};
    const Key key(frames.code(), frames.offsetBytes());
    return &entries_.insert_or_assign(key, std::move(entry)).first->second.site;
  }

  static constexpr size_t kBudgetBytes = size_t{1} << 20;

  using Key = std::pair<const PyCodeObject*, int>;
  struct Entry {
    std::string file;
    std::string lines;
    int first_line;
    Label site;
  };

  std::map<Key, Entry> entries_;
  size_t bytes_ = 0;
};

}  // namespace

void setPlumbing(Plumbing plumbing) {
  known_plumbing = new Plumbing(std::move(plumbing));
}

[[gnu::hot, gnu::flatten]] Caller findPythonCaller() {
  thread_local SiteCache sites;
  Caller caller;
  for (Frames frames; frames.next();) {
    const std::string_view file = textOf(frames.code()->co_filename);
    if (file == known_plumbing->c10d_file) {
      const std::string_view function = textOf(frames.code()->co_name);
      caller.blocking_p2p |= function == "send" || function == "recv";
    } else if (!isPlumbing(file)) {
      caller.site = sites.find(frames, file);
      break;
    }
  }
  return caller;
}

}  // namespace commlens::python
