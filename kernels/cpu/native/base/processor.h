// Which instructions this processor and its system can run, and how it treats subnormal numbers.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The same bits as `Feature` in builds.py.
constexpr int kAvx2 = 1, kAvxVnni = 2, kAvx512 = 4, kAvx512Vnni = 8, kAvx512Bf16 = 16;
constexpr int kNeon = 32, kDot = 64, kI8mm = 128;

#if defined(__x86_64__)
inline int64_t features() {
  // The compiler's checks also ask whether the system saves the registers. Older compilers lack the later names.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all of these have F16C too
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned more_leaves = 0, ecx = 0, later_eax = 0, unused;
  __get_cpuid_count(7, 0, &more_leaves, &unused, &ecx, &unused);
  if (more_leaves) __get_cpuid_count(7, 1, &later_eax, &unused, &unused, &unused);
  return kAvx2 * avx2 | kAvx512 * avx512 | kAvx512Vnni * (ecx >> 11 & 1) | kAvxVnni * (later_eax >> 4 & 1) |
         kAvx512Bf16 * (later_eax >> 5 & 1);
}
#elif defined(__aarch64__) && defined(__linux__)
inline int64_t features() {
  return kNeon | kDot * (getauxval(AT_HWCAP) >> 20 & 1) | kI8mm * (getauxval(AT_HWCAP2) >> 13 & 1);
}
#elif defined(__aarch64__)
inline int64_t features() { return kNeon; }
#else
inline int64_t features() { return 0; }
#endif

// While it exists, this thread takes subnormal numbers for zero. Some processors need a hundred cycles for each.
class WithoutSubnormals {
 public:
  WithoutSubnormals() { set_mode(before_ | kFlush); }
  ~WithoutSubnormals() { set_mode(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // for results and for operands
  static uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(uint32_t bits) { asm volatile("ldmxcsr %0" : : "m"(bits) : "memory"); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t mode() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif

  const uint64_t before_ = mode();
};
