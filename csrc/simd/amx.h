// AMX's tile instructions, or a portable emulation of them for tests. All eight tiles are 16 rows of 64 bytes.
#pragma once

#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {

constexpr int tile_height = 16, tile_row_bytes = 64;

#ifndef ANYCONV_EMULATED

struct alignas(64) TileConfig {
  std::uint8_t palette, reserved[15];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};

// In assembly, because GCC 12's intrinsics do not tell the compiler which memory they read.
inline void configure_tiles() {
  static constexpr TileConfig config{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" ::"m"(config));
}

// The system then need not save 8 KB of tiles at each context switch.
inline void release_tiles() { asm volatile("tilerelease"); }

// A tile that `Streams` is not kept in L1.
template <int Tile, bool Streams = false>
ANYCONV_INLINE void load_tile(const void* from, Index stride_bytes) {
  if constexpr (Streams) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride_bytes), "n"(Tile) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride_bytes), "n"(Tile) : "memory");
  }
}

template <int Tile>
ANYCONV_INLINE void store_tile(void* to, Index stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride_bytes), "n"(Tile) : "memory");
}

template <int Tile>
ANYCONV_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
}

template <int C, int A, int B>
ANYCONV_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(C), "n"(A), "n"(B));
}

// A has unsigned bytes, and B signed ones.
template <int C, int A, int B>
ANYCONV_INLINE void multiply_byte_tiles() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(C), "n"(A), "n"(B));
}

#else

struct alignas(64) EmulatedTiles {
  unsigned char rows[8][tile_height][tile_row_bytes];
  bool are_configured;
};

inline thread_local EmulatedTiles emulated_tiles;

// As on a processor, a tile instruction traps unless the tiles are configured.
inline auto& rows_of(int tile) {
  if (!emulated_tiles.are_configured) __builtin_trap();
  return emulated_tiles.rows[tile];
}

inline void configure_tiles() { emulated_tiles = {{}, true}; }
inline void release_tiles() { emulated_tiles.are_configured = false; }

template <int Tile, bool Streams = false>
inline void load_tile(const void* from, Index stride_bytes) {
  auto& rows = rows_of(Tile);
  for (int i = 0; i < tile_height; ++i)
    __builtin_memcpy(rows[i], static_cast<const char*>(from) + i * stride_bytes, tile_row_bytes);
}

template <int Tile>
inline void store_tile(void* to, Index stride_bytes) {
  const auto& rows = rows_of(Tile);
  for (int i = 0; i < tile_height; ++i)
    __builtin_memcpy(static_cast<char*>(to) + i * stride_bytes, rows[i], tile_row_bytes);
}

template <int Tile>
inline void zero_tile() {
  __builtin_memset(rows_of(Tile), 0, tile_height * tile_row_bytes);
}

#ifdef ANYCONV_BF16

__attribute__((noinline)) inline void emulate_multiply(int c, int a, int b) {
  const auto &left = rows_of(a), &right = rows_of(b);
  auto& sums = rows_of(c);
  for (int offset = 0; offset < tile_row_bytes; offset += sizeof(Vec)) {
    Vec columns[tile_height];
    for (int m = 0; m < tile_height; ++m) columns[m] = load(reinterpret_cast<const float*>(sums[m] + offset));
    for (int k = 0; k < tile_height; ++k) {
      const IntVec pairs = load_pairs(reinterpret_cast<const Bf16*>(right[k] + offset));
      ANYCONV_UNROLL
      for (int m = 0; m < tile_height; ++m)
        columns[m] =
            add_pair_products(columns[m], broadcast_pair(reinterpret_cast<const Bf16*>(left[m]) + 2 * k), pairs);
    }
    for (int m = 0; m < tile_height; ++m) store(reinterpret_cast<float*>(sums[m] + offset), columns[m]);
  }
}

template <int C, int A, int B>
inline void multiply_tiles() {
  emulate_multiply(C, A, B);
}

#endif

__attribute__((noinline)) inline void emulate_byte_multiply(int c, int a, int b) {
  const auto &left = rows_of(a), &right = rows_of(b);
  for (int m = 0; m < tile_height; ++m) {
    unsigned sums[tile_row_bytes / 4];
    __builtin_memcpy(sums, rows_of(c)[m], sizeof sums);
    for (int k = 0; k < tile_row_bytes; ++k) {
      for (int n = 0; n < tile_row_bytes / 4; ++n)
        sums[n] += left[m][k] * static_cast<signed char>(right[k / 4][4 * n + k % 4]);
    }
    __builtin_memcpy(rows_of(c)[m], sums, sizeof sums);
  }
}

template <int C, int A, int B>
inline void multiply_byte_tiles() {
  emulate_byte_multiply(C, A, B);
}

#endif

}  // namespace anyconv::ANYCONV_ISA
