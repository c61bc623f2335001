// Usage: thread_pool THREADS. Runs jobs of many sizes, some of which throw, and prints the counts.
#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

int main(int, char** arguments) {
  instep::ThreadPool pool(std::stoi(arguments[1]));
  int miscounted = 0, rethrown = 0, misreported = 0;
  for (int job = 0; job < 3000; ++job) {
    const int tasks = 1 + job % 101;
    const int failing = job % 3 == 0 ? job * 7 % tasks : -1;
    const std::string cause = std::to_string(job);
    std::vector<std::atomic<int>> runs(tasks);
    try {
      pool.for_ranges(tasks, [&](int begin, int end) {
        // Or the caller would finish most jobs before a helper sees them.
        std::this_thread::yield();
        for (int i = begin; i < end; ++i) ++runs[i];
        if (begin <= failing && failing < end) throw std::runtime_error(cause);
      });
    } catch (const std::runtime_error& error) {
      ++(error.what() == cause ? rethrown : misreported);
    }
    for (const auto& count : runs) miscounted += count != 1;
    // Long enough for the helpers to fall asleep.
    if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::printf("miscounted %d, rethrown %d, misreported %d\n", miscounted, rethrown, misreported);
}
