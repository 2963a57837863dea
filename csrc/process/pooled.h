// Spares the objects that are made for every op a call to the allocator.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <new>

namespace commlens {

/// A base for a final class that is made for every op: its memory is reused. Any thread may make
/// or delete one. A thread that finds the pool in use turns to the heap, so none ever waits.
template <typename T>
class Pooled {
 public:
  static void* operator new(size_t bytes) {
    void* block = nullptr;
    if (!pool.busy.test_and_set(std::memory_order_acquire)) {
      block = pool.count > 0 ? pool.blocks.at(--pool.count) : nullptr;
      pool.busy.clear(std::memory_order_release);
    }
    return block != nullptr ? block : ::operator new(bytes);
  }

  static void operator delete(void* block) {
    bool kept = false;
    if (!pool.busy.test_and_set(std::memory_order_acquire)) {
      kept = pool.count < pool.blocks.size();
      if (kept) {
        pool.blocks[pool.count++] = block;
      }
      pool.busy.clear(std::memory_order_release);
    }
    if (!kept) {
      ::operator delete(block);
    }
  }

 private:
  friend T;
  Pooled() = default;

  struct Pool {
    std::atomic_flag busy;
    size_t count = 0;
    std::array<void*, 4096> blocks{};
  };
  static inline Pool pool;
};

/// The same for what a std::shared_ptr allocates, which is one object at a time.
template <typename T>
struct PoolAllocator {
  using value_type = T;

  PoolAllocator() = default;
  template <typename Other>
  explicit PoolAllocator(const PoolAllocator<Other>& /*other*/) {}

  T* allocate(size_t /*count*/) { return static_cast<T*>(Pooled<T>::operator new(sizeof(T))); }
  void deallocate(T* block, size_t /*count*/) { Pooled<T>::operator delete(block); }
  bool operator==(const PoolAllocator&) const = default;
};

}  // namespace commlens
