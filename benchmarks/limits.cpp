// What the machine allows. Prints the bytes that its threads can read from memory in a second, and the float32
// operations that they can do. steps.py compiles and runs it.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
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

void multiply(int) {
  Floats chains[kChains];
  const Floats by = Floats{} + factor;
  for (size_t i = 0; i < kChains; i++) chains[i] = by + float(i);
  for (size_t round = 0; round < kRounds; round++)
    _Pragma("GCC unroll 12") for (Floats& chain : chains) chain = chain * by + by;
  for (const Floats& chain : chains) sink = chain[0];
}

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
  const double operations = 2.0 * threads * kRounds * kChains * (sizeof(Floats) / sizeof(float));
  std::printf("%g %g\n", kBytes / read_s, operations / best_seconds(threads, multiply));
}
