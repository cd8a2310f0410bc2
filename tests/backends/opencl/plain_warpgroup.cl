// Emulates the wgmma instructions of wgmma.cl in plain OpenCL, after the PTX manual's canonical layouts for the
// 128-byte swizzle, so that any device can test the indexing around them. An MMA happens at once.

#define RESERVE_OCCUPANCY(groups)
#define PUBLISH_TO_MMAS()
#define BEGIN_MMA_GROUP()
#define END_MMA_GROUP()
#define AWAIT_MMAS(pending)
#define PIN(value)

// The swizzle acts on an address: bits 7 to 9, which number a row, flip bits 4 to 6.
INLINE float element_of(const __local float4* start, int line, int k, const bool is_k_major) {
  const int lead = (size_t)start % 128;
  const int byte = lead + (is_k_major ? line * 128 + k * 2 : line / 64 * 8192 + k * 128 + line % 64 * 2);
  const ushort bits = *(const __local ushort*)((const __local uchar*)start - lead + (byte ^ (byte >> 7 & 7) << 4));
  return JOIN(unpack_, SOURCE_TYPE)(bits);
}

INLINE void warpgroup_mma(const __local float4* a, const __local float4* b, float* c) {
  const int warp = get_local_id(0) / 32 % 4, lane = get_local_id(0) % 32;
  UNROLL for (int i = 0; i < MMA_N / 2; ++i) {
    const int row = 16 * warp + lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    UNROLL for (int k = 0; k < MMA_K; ++k) {
      c[i] += element_of(a, row, k, A_ALONG_DEPTH) * element_of(b, column, k, B_ALONG_DEPTH);
    }
  }
}
