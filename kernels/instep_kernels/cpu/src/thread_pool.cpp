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

ThreadPool::ThreadPool(int threads) : threads_(std::max(threads, 1)), shares_(threads_) {
  try {
    for (int i = 1; i < threads_; ++i) {
      helpers_.emplace_back([this, i] {
        const DefaultFloatMode mode;
        while (!closing_) {
          const unsigned seen = jobs_;
          take_tasks(i);
          work_.wait([&] { return jobs_ != seen || closing_; });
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
  unfinished_ = tasks;
  const auto start = [&](int thread) { return int32_t(int64_t(tasks) * thread / threads_); };
  for (int i = 0; i < threads_; ++i) shares_[i].left = Range{start(i), start(i + 1)};
  ++jobs_;
  work_.notify();
  take_tasks(0);
  done_.wait([this] { return unfinished_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

ThreadPool::Range ThreadPool::Share::take(bool as_owner) {
  Range all = left;
  while (all.begin < all.end) {
    // Little at a time, since others must wait for it if this thread loses its core. A visitor
    // takes more, because each of its ranges starts with nothing fetched.
    const int count = std::max(1, (all.end - all.begin) / (as_owner ? 8 : 3));
    const int cut = as_owner ? all.begin + count : all.end - count;
    const Range front{all.begin, cut}, back{cut, all.end};
    if (left.compare_exchange_weak(all, as_owner ? back : front)) return as_owner ? front : back;
  }
  return all;
}

void ThreadPool::take_tasks(int thread) {
  int finished = 0;
  for (int offset = 0; offset < threads_; ++offset) {
    Share& share = shares_[(thread + offset) % threads_];
    for (Range range; range = share.take(offset == 0), range.begin < range.end;) {
      // The job cannot end before these tasks are counted, so its fields are safe to read.
      try {
        call_(body_, range.begin, range.end);
      } catch (...) {
        std::lock_guard lock(done_.mutex);
        failure_ = std::current_exception();
      }
      finished += range.end - range.begin;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) done_.notify();
}

}  // namespace instep
