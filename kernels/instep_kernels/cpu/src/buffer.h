// Aligned memory that only grows.
#pragma once

#include <cstddef>
#include <memory>

namespace instep {

class Buffer {
 public:
  // At least `count` elements. Growing loses what the buffer held.
  template <class T>
  T* reserve(size_t count) {
    return static_cast<T*>(reserve_bytes(count * sizeof(T)));
  }
  void* data() const { return memory_.get(); }

 private:
  struct Free {
    void operator()(void* memory) const;
  };
  void* reserve_bytes(size_t bytes);

  std::unique_ptr<void, Free> memory_;
  size_t capacity_ = 0;
};

// The calling thread's own scratch memory, for the length of one task.
Buffer& task_scratch();

}  // namespace instep
