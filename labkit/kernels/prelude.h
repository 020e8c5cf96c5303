// Included before the source of every kernel.
#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <unistd.h>
#include <vector>

// How many floats one vector register holds.
#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;  // ARM's NEON, and SSE
#endif

// GCC and Clang turn arithmetic on this type into the vector instructions of any processor.
typedef float vec __attribute__((vector_size(LANES * sizeof(float))));

inline vec load(const float* from) {
  vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline vec load(const int8_t* from) {
  int32_t __attribute__((vector_size(sizeof(vec)))) wide;
  for (int lane = 0; lane < LANES; lane++) wide[lane] = from[lane];
  return __builtin_convertvector(wide, vec);
}

inline void store(float* to, vec v) { std::memcpy(to, &v, sizeof v); }

inline float sum(vec v) {
  float __attribute__((vector_size(16))) quarters[LANES / 4], total;
  std::memcpy(quarters, &v, sizeof v);
  total = quarters[0];
  for (int q = 1; q < LANES / 4; q++) total += quarters[q];
  return (total[0] + total[2]) + (total[1] + total[3]);
}

namespace labkit {

// A letter for each type of parameter, as in Python's struct module. A capital letter is a pointer.
template <class T> constexpr char letter = '?';
template <> constexpr char letter<int> = 'i';
template <> constexpr char letter<long> = 'q';
template <> constexpr char letter<long long> = 'q';
template <> constexpr char letter<float> = 'f';
template <> constexpr char letter<double> = 'd';
template <> constexpr char letter<int8_t> = 'b';
template <class T> constexpr char letter<T*> = letter<std::remove_const_t<T>> - 'a' + 'A';

template <class... Parameters> const char* letters(void (*)(Parameters...)) {
  static const char text[] = {letter<Parameters>..., 0};
  return text;
}

static int crash_file;

static void write_address(int, siginfo_t* crash, void*) {
  if (write(crash_file, &crash->si_addr, sizeof crash->si_addr) < 0) _exit(1);
}

}  // namespace labkit

#define LABKIT_EXPORT(name) \
  extern "C" const char* labkit_letters_##name() { return labkit::letters(name); } \
  extern "C" void* labkit_address_##name() { return reinterpret_cast<void*>(name); }

// After this, a crash first writes the address that it could not reach into the file.
extern "C" void labkit_report_crashes(int file) {
  struct sigaction action = {};
  action.sa_sigaction = labkit::write_address;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  labkit::crash_file = file;
  sigaction(SIGSEGV, &action, nullptr);
  sigaction(SIGBUS, &action, nullptr);
}

#ifdef _OPENMP
#include <omp.h>
extern "C" void labkit_use_threads(int count) { omp_set_num_threads(count); }
#else
extern "C" void labkit_use_threads(int) {}
#endif
