// Prints this machine's float32 FMA peak in GFLOP/s and its read bandwidth in GB/s, on as many threads as it is told.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int lanes = 16, chains = 24;
#elif defined(__AVX__)
constexpr int lanes = 8, chains = 12;
#elif defined(__aarch64__)
constexpr int lanes = 4, chains = 24;
#else
constexpr int lanes = 4, chains = 12;
#endif
using Vec = float __attribute__((vector_size(lanes * sizeof(float))));

// The best of several tries, each of which runs work(index) on every thread.
template <class Work>
double seconds(int threads, Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int index = 0; index < threads; ++index) team.emplace_back(work, index);
    for (std::thread& thread : team) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

template <int Count>
void keep(const Vec (&values)[Count]) {
  Vec total{};
  for (const Vec& value : values) total += value;
  volatile Vec sink = total;
  static_cast<void>(sink);
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);

  constexpr long rounds = 20'000'000;
  const double arithmetic = seconds(threads, [](int) {
    volatile float unknown = 0.5f;
    const Vec factor = Vec{} + unknown;
    Vec sums[chains];
    for (Vec& sum : sums) sum = Vec{} + unknown;
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
      for (Vec& sum : sums) sum = sum * factor + factor;
    }
    keep(sums);
  });

  constexpr int streams = 4;  // one does not keep enough reads in flight
  const std::vector<Vec> memory((1 << 30) / sizeof(Vec), Vec{} + 1);
  const std::size_t length = memory.size() / threads / streams - 1040;  // the streams fall in different cache sets
  const double reading = seconds(threads, [&](int index) {
    Vec sums[streams] = {};
    for (std::size_t i = 0; i < length; ++i) {
      for (int stream = 0; stream < streams; ++stream) sums[stream] += memory[(index * streams + stream) * length + i];
    }
    keep(sums);
  });

  std::printf("%f %f\n", 2e-9 * threads * rounds * chains * lanes / arithmetic,
              1e-9 * threads * streams * length * sizeof(Vec) / reading);
}
