// Threads that each work through a share of the tasks in order, and then help with the others'.
// Neighbouring tasks read neighbouring weights, so what one fetches ahead serves the next.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace instep {

// Serves one caller at a time. The caller works too, and waits only for tasks that another
// thread has taken: a helper that is asleep or descheduled delays nothing.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return threads_; }

  // Calls `body(begin, end)` on ranges that cover [0, tasks), and rethrows what it throws.
  template <class Body>
  void for_ranges(int tasks, const Body& body) {
    run(tasks, &body, [](const void* erased, int begin, int end) {
      (*static_cast<const Body*>(erased))(begin, end);
    });
  }

  // Calls `body(i)` for each i in [0, items), each of which touches about `cost` numbers.
  // Small jobs stay on the calling thread, where their input is already in the cache.
  template <class Body>
  void for_each(int items, long cost, const Body& body) {
    const auto range = [&](int begin, int end) {
      for (int i = begin; i < end; ++i) body(i);
    };
    if (items * cost < kSharedWork) return range(0, items);
    for_ranges(items, range);
  }

 private:
  using Call = void (*)(const void*, int, int);
  static constexpr long kSharedWork = 8192;

  // A condition that a thread first spins on, then sleeps on.
  struct Signal {
    template <class Ready>
    void wait(const Ready& ready);
    void notify();

    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable changed;
  };

  struct alignas(8) Range {
    int32_t begin, end;
  };
  // The tasks that nobody has taken yet. Its owner takes from the front, and others from the back.
  struct alignas(64) Share {
    Range take(bool as_owner);

    std::atomic<Range> left{Range{0, 0}};
  };

  void run(int tasks, const void* body, Call call);
  void take_tasks(int thread);
  void close();

  const int threads_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::vector<Share> shares_;
  alignas(64) std::atomic<unsigned> jobs_{0};
  std::atomic<int> unfinished_{0};
  std::atomic<bool> closing_{false};
  alignas(64) Signal work_;
  Signal done_;
  std::exception_ptr failure_;
  std::vector<std::thread> helpers_;
};

}  // namespace instep
