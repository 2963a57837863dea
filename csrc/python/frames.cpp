// The only file that knows CPython's internals.
#include <Python.h>

#include "python/frames.h"

#define COMMLENS_PYTHON (PY_MAJOR_VERSION * 100 + PY_MINOR_VERSION)
#if COMMLENS_PYTHON >= 310 && COMMLENS_PYTHON <= 314 && !defined(Py_GIL_DISABLED) && \
    !defined(PYPY_VERSION)

#define Py_BUILD_CORE
#if COMMLENS_PYTHON == 310
#include <frameobject.h>
#elif COMMLENS_PYTHON <= 313
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_frame.h>
#include <internal/pycore_interpframe.h>
#endif

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "python/line_table.h"
#include "record/definitions.h"
#include "record/fingerprint.h"

namespace commlens::python {
namespace {

constexpr size_t kMostThreads = 512;
constexpr size_t kMostTableBytes = size_t{4} << 20;
constexpr size_t kMostVariables = 128;  // more than any library function has that we ask about
constexpr size_t kMostItems = 4;        // of a list, which can have a store's key for each rank

// Other threads' states are inserted before the main one's.
std::atomic<const PyThreadState*> main_thread = nullptr;
const PyInterpreterState* interpreter = nullptr;

destructor free_code = nullptr;
std::atomic<uint64_t> codes_freed = 0;
std::array<std::atomic<uint32_t>, 1024> generations{};

std::atomic<uint32_t>& generationOf(const void* code) {
  return generations[(reinterpret_cast<uintptr_t>(code) >> 4) % generations.size()];
}

void countThenFree(PyObject* code) {
  ++codes_freed;
  ++generationOf(code);
  free_code(code);
}

#if COMMLENS_PYTHON == 310
using Frame = PyFrameObject;
const Frame* outerOf(const Frame& frame) {
  return frame.f_back;
}
bool hasLostCaller(const Frame& frame) {
  return frame.f_back == nullptr && frame.f_state != FRAME_EXECUTING;
}
/// Without code in a frame that only marks a call from C.
Position positionOf(const Frame& frame) {
  return {.code = frame.f_code, .instruction = static_cast<uintptr_t>(std::max(frame.f_lasti, 0))};
}
#else
using Frame = _PyInterpreterFrame;
const Frame* outerOf(const Frame& frame) {
  return frame.previous;
}
bool hasLostCaller(const Frame& frame) {
  return frame.previous == nullptr && frame.owner == FRAME_OWNED_BY_GENERATOR;
}
Position positionOf(const Frame& frame) {
  if (frame.owner > FRAME_OWNED_BY_FRAME_OBJECT) {
    return {};
  }
#if COMMLENS_PYTHON <= 312
  return {.code = frame.f_code, .instruction = reinterpret_cast<uintptr_t>(frame.prev_instr)};
#elif COMMLENS_PYTHON == 313
  return {.code = frame.f_executable, .instruction = reinterpret_cast<uintptr_t>(frame.instr_ptr)};
#else
  return {.code = BITS_TO_PTR_MASKED(frame.f_executable),
          .instruction = reinterpret_cast<uintptr_t>(frame.instr_ptr)};
#endif
}
#endif

template <typename T>
bool load(Memory& memory, const void* address, T& out, size_t bytes = sizeof(T)) {
  return memory.read(address, static_cast<void*>(&out), bytes);
}

/// `follow` gives what a pointer points to, or null.
template <typename Follow>
std::optional<const Frame*> innermostOf(const PyThreadState& thread,
                                        [[maybe_unused]] const Follow& follow) {
#if COMMLENS_PYTHON == 310
  return thread.frame;
#elif COMMLENS_PYTHON <= 312
  const auto* call = follow(thread.cframe);
  return call != nullptr ? std::optional<const Frame*>(call->current_frame) : std::nullopt;
#else
  return thread.current_frame;
#endif
}

template <typename Follow, typename Visit>
bool walk(const PyThreadState& thread, const Follow& follow, const Visit& visit) {
  const std::optional<const Frame*> innermost = innermostOf(thread, follow);
  const Frame* address = innermost.value_or(nullptr);
  // Each frame can have another beside it for a call from C. More of those are a loop in nonsense.
  for (size_t found = 0, steps = 0; address != nullptr && found < kMostFrames; ++steps) {
    const Frame* frame = follow(address);
    if (frame == nullptr || steps > 3 * kMostFrames) {
      return false;
    }
    if (Position position = positionOf(*frame); position.code != nullptr) {
      position.generation = generationOf(position.code).load(std::memory_order_relaxed);
      visit(position);
      ++found;
    }
    address = outerOf(*frame);
  }
  return innermost.has_value();
}

const PyThreadState* ownThread() {
  // Once it is shutting down, the interpreter frees the frames of other threads.
  return Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
}

template <typename Visit>
void walkOwn(const Visit& visit) {
  if (const PyThreadState* thread = ownThread()) {
    walk(*thread, [](const auto* address) { return address; }, visit);
  }
}

/// Each running generator has an item of its own.
const PyBaseExceptionObject* handledException() {
  const PyThreadState* thread = ownThread();
  for (const auto* item = thread != nullptr ? thread->exc_info : nullptr; item != nullptr;
       item = item->previous_item) {
    if (item->exc_value != nullptr && item->exc_value != Py_None) {
      return reinterpret_cast<const PyBaseExceptionObject*>(item->exc_value);
    }
  }
  return nullptr;
}

constexpr size_t kMostNameBytes = 200;  // as in Python's own messages

const void* peekHandledException(Memory& memory, const void* state) {
  PyThreadState thread;
  _PyErr_StackItem item;
  const void* address = load(memory, state, thread) ? thread.exc_info : nullptr;
  for (size_t steps = 0; address != nullptr && steps < kMostFrames && load(memory, address, item);
       ++steps, address = item.previous_item) {
    if (item.exc_value != nullptr && item.exc_value != Py_None) {
      return item.exc_value;
    }
  }
  return nullptr;
}

/// Where a traceback's frame was when the exception passed through it.
std::optional<Position> positionIn(Memory& memory, const PyTracebackObject& entry) {
  alignas(Frame) std::array<std::byte, sizeof(Frame)> copy{};
#if COMMLENS_PYTHON == 310
  const void* address = entry.tb_frame;
#else
  const void* address = nullptr;
  if (!load(memory, static_cast<const void*>(&entry.tb_frame->f_frame), address)) {
    return std::nullopt;
  }
#endif
  if (!load(memory, address, copy, sizeof(Frame) - sizeof(void*))) {
    return std::nullopt;
  }
  Position position = positionOf(*reinterpret_cast<const Frame*>(copy.data()));
  position.instruction = std::max(entry.tb_lasti, 0);  // in bytes
#if COMMLENS_PYTHON == 310
  position.instruction /= 2;
#else
  position.instruction +=
      reinterpret_cast<uintptr_t>(position.code) + offsetof(PyCodeObject, co_code_adaptive);
#endif
  position.generation = generationOf(position.code).load(std::memory_order_relaxed);
  return position;
}

#if COMMLENS_PYTHON == 310
/// Only the C library has it, at a place in a thread's descriptor that we find in our own.
int32_t idOf(Memory& memory, const PyThreadState& thread) {
  // NOLINTBEGIN(performance-no-int-to-ptr): a pthread_t is the descriptor's address
  static const ptrdiff_t place = [] {
    std::array<int32_t, 256> words{};
    const bool read = load(*std::make_unique<Memory>(Memory::Access::kPeek),
                           reinterpret_cast<const void*>(pthread_self()), words);
    return read ? std::ranges::find(words, gettid()) - words.begin() : 0;
  }();
  int32_t id = 0;
  return load(memory, reinterpret_cast<const int32_t*>(thread.thread_id) + place, id) ? id : 0;
  // NOLINTEND(performance-no-int-to-ptr)
}
#else
int32_t idOf(Memory& /*memory*/, const PyThreadState& thread) {
  return static_cast<int32_t>(thread.native_thread_id);
}
#endif

void appendUtf8(std::string& text, uint32_t point) {
  if (point < 0x80 || (point >= 0xdc80 && point <= 0xdcff)) {
    text.push_back(static_cast<char>(point));  // ASCII, or a file name's undecodable byte
    return;
  }
  const int trailing = 1 + static_cast<int>(point >= 0x800) + static_cast<int>(point >= 0x10000);
  text.push_back(static_cast<char>((0xff80 >> trailing) | (point >> (6 * trailing))));
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
    text.push_back(static_cast<char>(0x80 | ((point >> shift) & 0x3f)));
  }
}

/// CPython's own conversion allocates, and so needs the GIL.
bool readText(Memory& memory, const PyObject* address, std::string& text) {
  PyASCIIObject head;
  if (!load(memory, address, head) || head.length < 0) {
    return false;
  }
  const bool compact = head.state.compact != 0;  // as all are but a subclass's
  const size_t width = head.state.kind;
  if ((compact && head.ob_base.ob_type != &PyUnicode_Type) || width == 0 || width > 4) {
    return false;
  }
  const auto* start = reinterpret_cast<const std::byte*>(address);
  const void* data =
      start + (head.state.ascii != 0 ? sizeof(head) : sizeof(PyCompactUnicodeObject));
  if (!compact && !load(memory, start + offsetof(PyUnicodeObject, data), data)) {
    return false;
  }
  std::string units(std::min<size_t>(head.length, record::kMaxTextBytes) * width, 0);
  if (!memory.read(data, units.data(), units.size())) {
    return false;
  }
  for (size_t at = 0; at < units.size(); at += width) {
    uint32_t point = 0;
    std::memcpy(&point, &units[at], width);
    appendUtf8(text, point);
  }
  return true;
}

bool readBytes(Memory& memory, const PyObject* address, std::string& bytes) {
  PyVarObject head;
  if (!load(memory, address, head) || head.ob_base.ob_type != &PyBytes_Type || head.ob_size < 0) {
    return false;
  }
  bytes.resize(std::min<size_t>(head.ob_size, kMostTableBytes));
  return memory.read(reinterpret_cast<const char*>(address) + offsetof(PyBytesObject, ob_sval),
                     bytes.data(), bytes.size());
}

/// `visit` takes each frame's position and address.
template <typename Visit>
bool peekFrames(Memory& memory, Thread thread, const Visit& visit) {
  memory.refresh();
  PyThreadState state;
  if (!load(memory, thread.state, state) || state.interp != interpreter ||
      idOf(memory, state) != thread.id) {
    return true;  // it has left Python
  }
  alignas(Frame) std::array<std::byte, sizeof(Frame)> copy{};
  const Frame* frame = nullptr;
  const auto follow = [&]<typename T>(const T* address) {
    static_assert(sizeof(T) <= sizeof(copy));
    // A frame's last word is its first variable, which it may not have.
    const size_t bytes = sizeof(T) - (std::is_same_v<T, Frame> ? sizeof(void*) : 0);
    const auto* object = reinterpret_cast<const T*>(copy.data());
    bool usable = load(memory, address, copy, bytes);
    if constexpr (std::is_same_v<T, Frame>) {
      usable = usable && !hasLostCaller(*object);  // as a generator that has yielded meanwhile
      frame = address;
    }
    return usable ? object : nullptr;
  };
  return walk(state, follow, [&](const Position& position) { visit(position, frame); });
}

/// The first items of a tuple or a list, and none of anything else.
std::vector<const PyObject*> peekItems(Memory& memory, const PyObject* address, size_t most) {
  PyVarObject head;
  if (address == nullptr || !load(memory, address, head) || head.ob_size < 0) {
    return {};
  }
  const auto* start = reinterpret_cast<const std::byte*>(address);
  const void* data = start + offsetof(PyTupleObject, ob_item);
  const bool found = head.ob_base.ob_type == &PyTuple_Type ||
                     (head.ob_base.ob_type == &PyList_Type &&
                      load(memory, start + offsetof(PyListObject, ob_item), data));
  std::vector<const PyObject*> items(found ? std::min<size_t>(head.ob_size, most) : 0);
  if (!memory.read(data, static_cast<void*>(items.data()), items.size() * sizeof(void*))) {
    items.clear();
  }
  return items;
}

/// Null if the object is anything but a plain str.
std::optional<std::string> peekText(Memory& memory, const PyObject* address) {
  PyObject head;
  std::string text;
  const bool found = load(memory, address, head) && head.ob_type == &PyUnicode_Type &&
                     readText(memory, address, text);
  return found ? std::optional(text) : std::nullopt;
}

/// Null if the frame has no such variable, or has yet to assign it.
const PyObject* peekLocal(Memory& memory, const Position& position, const Frame* frame,
                          std::string_view name) {
  PyCodeObject code;
  if (!load(memory, position.code, code)) {
    return nullptr;
  }
#if COMMLENS_PYTHON == 310
  const auto names = peekItems(memory, code.co_varnames, kMostVariables);
  constexpr size_t kFirstAt = offsetof(Frame, f_localsplus);
#else
  const auto names = peekItems(memory, code.co_localsplusnames, kMostVariables);
  constexpr size_t kFirstAt = offsetof(Frame, localsplus);
#endif
  const auto found = std::ranges::find_if(
      names, [&](const PyObject* each) { return peekText(memory, each) == name; });
  const auto* slots = reinterpret_cast<const std::byte*>(frame) + kFirstAt;
  uintptr_t value = 0;
  if (found == names.end() ||
      !load(memory, slots + ((found - names.begin()) * sizeof(value)), value)) {
    return nullptr;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): from 3.14 its lowest bits are flags
  return reinterpret_cast<const PyObject*>(value & ~uintptr_t{alignof(PyObject) - 1});
}

}  // namespace

bool isKnownInterpreter() {
  return true;
}

void attachToInterpreter() {
  PyInterpreterState* own = PyInterpreterState_Get();
  interpreter = own;
  for (auto* thread = PyInterpreterState_ThreadHead(own); thread != nullptr;
       thread = PyThreadState_Next(thread)) {
    main_thread = thread;
  }
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyGILState_GetThisThreadState(); });
  free_code = PyCode_Type.tp_dealloc;
  PyCode_Type.tp_dealloc = countThenFree;
}

[[gnu::hot, gnu::flatten]] uint64_t hashOwnPositions() {
  record::Fingerprint fingerprint;
  walkOwn([&](const Position& position) {
    // From 3.11 the instruction's address alone tells the code.
    const auto code = COMMLENS_PYTHON == 310 ? reinterpret_cast<uintptr_t>(position.code) : 0;
    if (code != 0) {
      fingerprint.add(code);
    }
    fingerprint.add(position.instruction + (position.generation * 0x9e3779b97f4a7c15U));
  });
  return fingerprint.value();
}

Positions ownPositions() {
  Positions positions;
  walkOwn([&](const Position& position) { positions.push_back(position); });
  return positions;
}

[[gnu::hot]] bool handlesException() {
  return handledException() != nullptr;
}

std::optional<HandledException> peekException(Memory& memory, const void* state) {
  memory.refresh();
  const void* object = state != nullptr ? peekHandledException(memory, state) : handledException();
  PyBaseExceptionObject exception;
  PyTypeObject type;
  if (object == nullptr || !load(memory, object, exception) ||
      !load(memory, exception.ob_base.ob_type, type) ||
      (type.tp_flags & Py_TPFLAGS_BASE_EXC_SUBCLASS) == 0) {
    return std::nullopt;
  }
  HandledException raised;
  for (char next = 0; raised.type.size() < kMostNameBytes &&
                      load(memory, type.tp_name + raised.type.size(), next) && next != 0;) {
    raised.type.push_back(next);
  }
  PyTracebackObject entry;
  // A traceback runs from the outermost frame inwards, and a recursion error's is long.
  size_t steps = 0;
  for (const void* address = exception.traceback;
       address != nullptr && ++steps < 16 * kMostFrames && load(memory, address, entry) &&
       entry.ob_base.ob_type == &PyTraceBack_Type;
       address = entry.tb_next) {
    if (const std::optional<Position> position = positionIn(memory, entry)) {
      raised.positions.push_back(*position);
    }
  }
  std::ranges::reverse(raised.positions);
  raised.positions.resize(std::min(raised.positions.size(), kMostFrames));
  return raised;
}

std::vector<Thread> peekThreads(Memory& memory) {
  std::vector<Thread> threads;
  PyThreadState thread;
  memory.refresh();
  // A fork has set its own copy of this variable.
  const PyThreadState* first = nullptr;
  load(memory, &main_thread, first, sizeof(main_thread));
  for (const PyThreadState* address = first; address != nullptr; address = thread.prev) {
    if (threads.size() == kMostThreads || !load(memory, address, thread) ||
        thread.interp != interpreter) {
      break;
    }
    threads.push_back({.state = address, .id = idOf(memory, thread)});
  }
  return threads;
}

bool peekPositions(Memory& memory, Thread thread, Positions& positions) {
  positions.clear();
  return peekFrames(memory, thread, [&](const Position& position, const Frame* /*frame*/) {
    positions.push_back(position);
  });
}

std::optional<std::string> peekVariable(Memory& memory, Thread thread, size_t place,
                                        std::string_view name) {
  const PyObject* value = nullptr;
  size_t passed = 0;
  peekFrames(memory, thread, [&](const Position& position, const Frame* frame) {
    if (passed++ == place) {
      value = peekLocal(memory, position, frame, name);
    }
  });
  std::optional<std::string> text = peekText(memory, value);
  const std::vector<const PyObject*> items = peekItems(memory, value, kMostItems + 1);
  for (size_t index = 0; index < items.size(); ++index) {
    text = (text ? *text + ", " : "") +
           (index < kMostItems ? peekText(memory, items[index]).value_or("...") : "...");
  }
  return text;
}

std::optional<Code> readCode(Memory& memory, const void* address) {
  PyCodeObject object;
  Code code;
  if (!load(memory, address, object) ||
      reinterpret_cast<const PyObject&>(object).ob_type != &PyCode_Type ||
      !readText(memory, object.co_filename, code.file) ||
      !readText(memory, object.co_name, code.name) ||
      !readBytes(memory, object.co_linetable, code.line_table)) {
    return std::nullopt;
  }
  code.first_line = object.co_firstlineno;
#if COMMLENS_PYTHON == 310
  code.instructions = INT32_MAX;
  code.qualified_name = code.name;
#else
  // Code that was renamed, as torch.compile does, keeps its old qualified name.
  if (!readText(memory, object.co_qualname, code.qualified_name) ||
      !code.qualified_name.ends_with("." + code.name)) {
    code.qualified_name = code.name;
  }
  code.first_instruction =
      reinterpret_cast<uintptr_t>(address) + offsetof(PyCodeObject, co_code_adaptive);
  code.instructions = object.ob_base.ob_size;
  code.set_up_instructions = object._co_firsttraceable;
#endif
  return code;
}

uint64_t codesFreed() {
  return codes_freed;
}

std::optional<size_t> Code::indexOf(const Position& position) const {
  constexpr size_t kUnit = COMMLENS_PYTHON == 310 ? 1 : 2;
  // A frame that has yet to start is just before its code.
  const size_t following = (position.instruction + kUnit - first_instruction) / kUnit;
  return following <= instructions ? std::optional(std::max<size_t>(following, 1) - 1)
                                   : std::nullopt;
}

int Code::lineOf(size_t index) const {
  const auto decode = COMMLENS_PYTHON == 310 ? lineInTableOf310 : lineInLocationTable;
  return static_cast<int>(int64_t{first_line} + decode(line_table, index));
}

}  // namespace commlens::python

#else

namespace commlens::python {

bool isKnownInterpreter() {
  return false;
}
void attachToInterpreter() {}
uint64_t hashOwnPositions() {
  return 0;
}
Positions ownPositions() {
  return {};
}
bool handlesException() {
  return false;
}
std::optional<HandledException> peekException(Memory& /*memory*/, const void* /*state*/) {
  return std::nullopt;
}
std::vector<Thread> peekThreads(Memory& /*memory*/) {
  return {};
}
bool peekPositions(Memory& /*memory*/, Thread /*thread*/, Positions& /*positions*/) {
  return false;
}
std::optional<std::string> peekVariable(Memory& /*memory*/, Thread /*thread*/, size_t /*place*/,
                                        std::string_view /*name*/) {
  return std::nullopt;
}
std::optional<Code> readCode(Memory& /*memory*/, const void* /*address*/) {
  return std::nullopt;
}
uint64_t codesFreed() {
  return 0;
}
std::optional<size_t> Code::indexOf(const Position& /*position*/) const {
  return std::nullopt;
}
int Code::lineOf(size_t /*index*/) const {
  return 0;
}

}  // namespace commlens::python

#endif
