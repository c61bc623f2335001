// Measures what no server on this machine can beat. Usage: limits THREADS
// Prints bytes read from memory a second, then 8-bit operations a second.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

namespace {

// `dot` adds the products of two vectors of bytes to 32-bit sums, in the machine's fastest way.
#if defined(__AVX512VNNI__)
using Vector = __m512i;
Vector dot(Vector sums, Vector a, Vector b) { return _mm512_dpbusd_epi32(sums, a, b); }
#elif defined(__AVXVNNI__)
using Vector = __m256i;
Vector dot(Vector sums, Vector a, Vector b) { return _mm256_dpbusd_avx_epi32(sums, a, b); }
#elif defined(__AVX2__)
using Vector = __m256i;
Vector dot(Vector sums, Vector a, Vector b) {
  const Vector pairs = _mm256_maddubs_epi16(a, b);
  return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#elif defined(__ARM_FEATURE_DOTPROD)
using Vector = int32x4_t;
Vector dot(Vector sums, Vector a, Vector b) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b));
}
#elif defined(__aarch64__)
using Vector = int32x4_t;
Vector dot(Vector sums, Vector a, Vector b) {
  const int8x16_t x = vreinterpretq_s8_s32(a), y = vreinterpretq_s8_s32(b);
  return vpadalq_s16(sums, vmlal_high_s8(vmull_s8(vget_low_s8(x), vget_low_s8(y)), x, y));
}
#else
#error "Needs AVX2 or 64-bit Arm."
#endif

constexpr int kTries = 8;
constexpr int kChains = 12;
constexpr int kStreams = 4;
constexpr size_t kLine = 64, kPage = 4096, kPages = 8;
constexpr size_t kDots = 10'000'000;
constexpr size_t kBufferBytes = size_t{1} << 30;

// The compiler must compute the value, and may assume nothing about it afterwards.
void hide(Vector& value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+v"(value));
#endif
}

void multiply() {
  Vector sums[kChains] = {}, a = {}, b = {};
  for (size_t turn = 0; turn < kDots; ++turn) {
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain) {
      hide(a);
      hide(b);
      Vector sum = dot(sums[chain], a, b);
      hide(sum);
      sums[chain] = sum;
    }
  }
}

// Several streams at once keep more reads in flight than one does.
void read_streams(const Vector* start, size_t count) {
  const size_t stride = count / kStreams;
  Vector seen = {};
  for (size_t index = 0; index < stride; ++index) {
    for (int stream = 0; stream < kStreams; ++stream) seen |= start[stream * stride + index];
  }
  hide(seen);
}

// One stream, which prefetches from its next few pages in turn. Some processors are faster so.
void read_prefetching(const Vector* start, size_t count) {
  constexpr size_t kPerRun = kPages * kPage / sizeof(Vector), kPerLine = kLine / sizeof(Vector);
  Vector seen = {};
  for (size_t run = 0; run + kPerRun <= count; run += kPerRun) {
    const char* next = reinterpret_cast<const char*>(start + run + kPerRun);
    for (size_t line = 0; line < kPerRun / kPerLine; ++line) {
      __builtin_prefetch(next + line % kPages * kPage + line / kPages * kLine);
      for (size_t part = 0; part < kPerLine; ++part) seen |= start[run + line * kPerLine + part];
    }
  }
  hide(seen);
}

template <typename Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    for (std::thread& thread : running) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) return 2;
  // Written first, or every page would be the system's one page of zeros.
  const size_t share = kBufferBytes / sizeof(Vector) / threads;
  Vector* buffer = static_cast<Vector*>(std::aligned_alloc(4096, kBufferBytes));
  if (!buffer) return 1;
  std::fill_n(buffer, share * threads, Vector{} + 1);
  const auto time_reading = [&](auto way) {
    return best_seconds(threads, [&](int at) { way(buffer + at * share, share); });
  };
  const double reading = std::min(time_reading(read_streams), time_reading(read_prefetching));
  const double multiplying = best_seconds(threads, [](int) { multiply(); });
  std::free(buffer);
  // A product and its addition count as two operations.
  const double operations = 2.0 * sizeof(Vector) * kChains * kDots * threads;
  std::printf("%.0f %.0f\n", kBufferBytes / reading, operations / multiplying);
}
