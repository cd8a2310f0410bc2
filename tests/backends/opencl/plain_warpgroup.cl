// Emulates the wgmma instructions of wgmma.cl in plain OpenCL, after the PTX manual's canonical layouts for the
// 128-byte swizzle, so that any device can test the indexing around them. An MMA happens at once.

#define RESERVE_OCCUPANCY(groups)
#define PUBLISH_TO_MMAS()
#define BEGIN_MMA_GROUP()
#define END_MMA_GROUP()
#define AWAIT_MMAS(pending)
#define PIN(value)

INLINE uint warpgroup_of(uint item) { return item / 128; }

typedef struct {
  const __local uchar* origin;
  int start, block_bytes, group_bytes, is_swizzled;
} Matrix;
#define SWIZZLED(block_bytes) block_bytes, 1024, true
#define UNSWIZZLED(block_bytes) block_bytes, 128, false

INLINE Matrix matrix_at(const __local float4* origin, const __local float4* start, const uint block_bytes,
                        const uint group_bytes, const bool is_swizzled) {
  const Matrix matrix = {(const __local uchar*)origin, (start - origin) * 16, block_bytes, group_bytes, is_swizzled};
  return matrix;
}
INLINE Matrix moved(Matrix matrix, uint vectors) {
  matrix.start += 16 * vectors;
  return matrix;
}

// The swizzle acts on an address: bits 7 to 9, which number a row, flip bits 4 to 6.
// Inlined, it gives wrong MN-major products on Intel's CPU runtime, unless that one's vectorizer is off.
__attribute__((noinline)) float element_of(Matrix m, int line, int k, const bool is_k_major) {
  const int row = is_k_major ? line : k, across = (is_k_major ? k : line) * ELEMENT_BYTES,
            width = m.is_swizzled ? 128 : 16;
  const int byte =
      m.start + row / 8 * m.group_bytes + row % 8 * width + across / width * m.block_bytes + across % width;
  const __local uchar* at = m.origin + (m.is_swizzled ? byte ^ (byte >> 7 & 7) << 4 : byte);
#if ELEMENT_BYTES == 4
  return as_float(*(const __local uint*)at & 0xffffe000);
#else
  return JOIN(unpack_, SOURCE_TYPE)(*(const __local ushort*)at);
#endif
}

INLINE void warpgroup_mma(Matrix a, Matrix b, float* c) {
  const int warp = get_local_id(0) / 32 % 4, lane = get_local_id(0) % 32;
  UNROLL for (int k = 0; k < MMA_K; ++k) {
    const float upper = element_of(a, 16 * warp + lane / 4, k, A_ALONG_DEPTH);
    const float lower = element_of(a, 16 * warp + lane / 4 + 8, k, A_ALONG_DEPTH);
    UNROLL for (int j = 0; j < MMA_N / 4; ++j) {
      const float value = element_of(b, j / 2 * 8 + lane % 4 * 2 + j % 2, k, B_ALONG_DEPTH);
      c[j / 2 * 4 + j % 2] += upper * value;
      c[j / 2 * 4 + j % 2 + 2] += lower * value;
    }
  }
}
