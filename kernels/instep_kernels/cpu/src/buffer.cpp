#include "buffer.h"

#include <new>

namespace instep {
namespace {
constexpr std::align_val_t kCacheLine{64};
}

void Buffer::Free::operator()(void* memory) const { ::operator delete(memory, kCacheLine); }

void* Buffer::reserve_bytes(size_t bytes) {
  if (bytes > capacity_) {
    const size_t capacity = bytes + bytes / 2;
    memory_.reset(::operator new(capacity, kCacheLine));
    capacity_ = capacity;
  }
  return memory_.get();
}

Buffer& task_scratch() {
  thread_local Buffer scratch;
  return scratch;
}

}  // namespace instep
