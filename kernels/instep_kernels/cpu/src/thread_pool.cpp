#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "float_mode.h"

namespace instep {
namespace {

// Longer than the gap between two ops. After it a thread sleeps, so that the router, or a
// thread that the router displaced, gets the core.
constexpr std::chrono::microseconds kSpin{60};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(const Ready& ready) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex);
  ++sleepers;
  changed.wait(lock, ready);
  --sleepers;
}

void ThreadPool::Signal::notify() {
  if (sleepers == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it waits.
  {
    std::lock_guard lock(mutex);
  }
  changed.notify_all();
}

ThreadPool::ThreadPool(int threads) : threads_(std::max(threads, 1)) {
  try {
    for (int i = 1; i < threads_; ++i) {
      helpers_.emplace_back([this] {
        const DefaultFloatMode mode;
        while (!closing_) {
          take_tasks();
          work_.wait([this] { return untaken_ > 0 || closing_; });
        }
      });
    }
  } catch (...) {
    // Destroying a thread that still runs would end the process.
    close();
    throw;
  }
}

ThreadPool::~ThreadPool() { close(); }

void ThreadPool::close() {
  closing_ = true;
  work_.notify();
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::run(int tasks, const void* body, Call call) {
  if (tasks <= 0) return;
  if (threads_ == 1 || tasks == 1) return call(body, 0, tasks);
  body_ = body;
  call_ = call;
  tasks_ = tasks;
  unfinished_ = tasks;
  untaken_ = tasks;
  work_.notify();
  take_tasks();
  done_.wait([this] { return unfinished_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks() {
  int left = untaken_;
  while (left > 0) {
    // Long ranges first keep memory reads sequential; short ones last even out the finish.
    const int count = std::max(1, left / (2 * threads_));
    if (!untaken_.compare_exchange_weak(left, left - count)) continue;
    // The job cannot end while these tasks are unfinished, so its fields are safe to read.
    const int begin = tasks_ - left;
    try {
      call_(body_, begin, begin + count);
    } catch (...) {
      std::lock_guard lock(done_.mutex);
      failure_ = std::current_exception();
    }
    if (unfinished_.fetch_sub(count) == count) done_.notify();
    left = untaken_;
  }
}

}  // namespace instep
