// What the machine allows. Prints the bytes that its threads can read from memory in a second, and the operations
// that they can do on float32, bfloat16, int8 and int4 weights, with the processor's best instruction for each.
// steps.py compiles and runs it.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

typedef float Floats __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));  // the widest registers

constexpr size_t kBytes = 1 << 30, kRounds = 20'000'000, kChains = 12;
volatile float sink, factor = 0.5f;

template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int trial = 0; trial < 7; trial++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int i = 0; i < threads; i++) running.emplace_back(work, i);
    for (std::thread& thread : running) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// Processors differ in how many streams keep their memory busiest.
void read_streams(const Floats* data, size_t count, size_t streams) {
  Floats sums[4] = {};
  for (size_t i = 0; i + 4 <= count / streams; i += 4)
    for (size_t stream = 0; stream < streams; stream++)
      for (int j = 0; j < 4; j++) sums[j] += data[stream * (count / streams / 4 * 4) + i + j];
  sink = (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

// Operations a second, if `step` adds so many products to each lane of a sum.
template <class Step>
double operations_per_s(int threads, int products, Step step) {
  const auto work = [=](int) {
    Floats chains[kChains] = {};
    const Floats by = Floats{} + factor;
    _Pragma("GCC unroll 12") for (size_t i = 0; i < kChains; i++) chains[i] = by + float(i);
    for (size_t round = 0; round < kRounds; round++)
      _Pragma("GCC unroll 12") for (size_t i = 0; i < kChains; i++) step(chains[i], by);
    _Pragma("GCC unroll 12") for (const Floats& chain : chains) sink = chain[0];
  };
  return 2.0 * threads * products * kRounds * kChains * (sizeof(Floats) / sizeof(float)) / best_seconds(threads, work);
}

#define DOT(instruction) [](Floats& sum, Floats by) { asm volatile(instruction " %1, %1, %0" : "+v"(sum) : "v"(by)); }

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  Floats* data = static_cast<Floats*>(std::aligned_alloc(2 << 20, kBytes));
#ifdef MADV_HUGEPAGE
  madvise(data, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(data, 0x3c, kBytes);
  const size_t share = kBytes / sizeof(Floats) / threads;
  double read_s = 1e9;
  for (size_t streams : {1, 2, 4, 8})
    read_s = std::min(read_s, best_seconds(threads, [&](int i) { read_streams(data + i * share, share, streams); }));

  const double floats = operations_per_s(threads, 1, [](Floats& sum, Floats by) { sum = sum * by + by; });
  double bfloat16 = floats, int8 = NAN, int4 = NAN;  // measured only on x86
#if defined(__AVX512BF16__)
  bfloat16 = operations_per_s(threads, 2, DOT("vdpbf16ps"));
#endif
#if defined(__AVX512VNNI__)
  int8 = int4 = operations_per_s(threads, 4, DOT("vpdpbusd"));
#elif defined(__AVXVNNI__)
  int8 = int4 = operations_per_s(threads, 4, DOT("%{vex%} vpdpbusd"));
#elif defined(__AVX2__)
  int8 = operations_per_s(threads, 2, DOT("vpmaddwd"));  // the multipliers alone: these two don't add to a sum
  int4 = operations_per_s(threads, 4, DOT("vpmaddubsw"));
#endif
  std::printf("%g %g %g %g %g\n", kBytes / read_s, floats, bfloat16, int8, int4);
}
