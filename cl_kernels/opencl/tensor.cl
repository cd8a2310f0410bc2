// The prelude of every program: tensor arguments, loads and stores of each storage type, and fast integer division.
//
// A kernel takes its inputs, then its outputs, then records of 4-byte scalars. A tensor is a buffer and a 64-bit offset
// in elements, so it can start anywhere without a sub-buffer. Indices within one tensor are 32-bit.
//
// The host defines INLINE_PTX for NVIDIA's compiler from compute capability 8.0.

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

// A long launch may come in parts, each with a global offset. So no kernel may ask for the size of the grid.
// GPUs that take inline PTX have no watchdog, so there the host says which programs come IN_PARTS.
#if !defined(INLINE_PTX) || defined(IN_PARTS)
#define get_group_id(axis) (get_group_id(axis) + (uint)get_global_offset(axis) / (uint)get_local_size(axis))
#endif

#define INPUT(type, name) const __global type* restrict name##_buffer, const ulong name##_offset
#define OUTPUT(type, name) __global type* restrict name##_buffer, const ulong name##_offset
#define START(name) (name##_buffer + name##_offset)

// VECTOR is 2, 4 or 8 only where the host has seen that every address is aligned for it, and 1 otherwise.
#ifndef VECTOR
#define VECTOR 1
#endif
// The storage types of a kernel's main input and of its output, for those that take more than one.
#ifndef SOURCE_TYPE
#define SOURCE_TYPE float
#endif
#ifndef RESULT_TYPE
#define RESULT_TYPE float
#endif
#define PASTED(a, b) a##b
#define JOIN(a, b) PASTED(a, b)
#if VECTOR == 1
#define VECTOR_OF(type) type
#else
#define VECTOR_OF(type) JOIN(type, VECTOR)
#endif

typedef VECTOR_OF(float) floats;
typedef VECTOR_OF(int) ints;

// Whatever type a tensor is stored in, its elements are floats in a kernel. So 16-bit types need no extension.
// A storage type has a load and a store for 1, 2, 4 and 8 elements, under its `StorageType.opencl` name.
#define ACCESSORS(type)                                                                                     \
  INLINE float load_##type(const __global type* at) { return convert_float(*at); }                          \
  INLINE float2 load_##type##2(const __global type* at) { return convert_float2(*(__global type##2 *)at); } \
  INLINE float4 load_##type##4(const __global type* at) { return convert_float4(*(__global type##4 *)at); } \
  INLINE float8 load_##type##8(const __global type* at) {                                                   \
    return (float8)(load_##type##4(at), load_##type##4(at + 4));                                            \
  }                                                                                                         \
  INLINE void store_##type(__global type* at, float value) { *at = convert_##type(value); }                 \
  INLINE void store_##type##2(__global type * at, float2 value) {                                           \
    *(__global type##2 *)at = convert_##type##2(value);                                                     \
  }                                                                                                         \
  INLINE void store_##type##4(__global type * at, float4 value) {                                           \
    *(__global type##4 *)at = convert_##type##4(value);                                                     \
  }                                                                                                         \
  INLINE void store_##type##8(__global type * at, float8 value) {                                           \
    store_##type##4(at, value.lo), store_##type##4(at + 4, value.hi);                                       \
  }
ACCESSORS(float)
ACCESSORS(long)
ACCESSORS(uchar)

// 16-bit types, of which a word has two. bf16 is the upper half of a float. Packing rounds to nearest, ties to even.
typedef ushort bfloat;
INLINE float2 unpack_bfloat2(uint word) { return as_float2((uint2)(word << 16, word & 0xffff0000)); }
#ifdef INLINE_PTX
#define PACK_PAIR(type, name)                                                             \
  INLINE uint pack_##type##2(float2 pair) {                                               \
    uint word;                                                                            \
    __asm__("cvt.rn." name "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x)); \
    return word;                                                                          \
  }
PACK_PAIR(bfloat, "bf16")
PACK_PAIR(half, "f16")
INLINE float2 unpack_half2(uint word) {
  float x, y;
  __asm__("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
          : "=f"(x), "=f"(y)
          : "r"(word));
  return (float2)(x, y);
}
#else
// A NaN is made quiet instead, since rounding could turn it into an infinity or a zero.
INLINE uint to_bfloat(float value) {
  const uint bits = as_uint(value);
  return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE uint pack_bfloat2(float2 pair) { return to_bfloat(pair.x) | to_bfloat(pair.y) << 16; }
INLINE uint pack_half2(float2 pair) {
  ushort2 bits;
  vstore_half2(pair, 0, (half*)&bits);
  return as_uint(bits);
}
INLINE float2 unpack_half2(uint word) {
  const ushort2 bits = as_ushort2(word);
  return vload_half2(0, (const half*)&bits);
}
#endif

// Their vectors move as words, so that each is one access with every compiler.
#define PACKED_ACCESSORS(type)                                                                                      \
  INLINE float unpack_##type(ushort bits) { return unpack_##type##2(bits).x; }                                      \
  INLINE ushort pack_##type(float value) { return pack_##type##2((float2)(value, 0.0f)); }                          \
  INLINE float load_##type(const __global type* at) { return unpack_##type(*(const __global ushort*)at); }          \
  INLINE void store_##type(__global type* at, float value) { *(__global ushort*)at = pack_##type(value); }          \
  INLINE float4 unpack_##type##4(uint2 words) {                                                                     \
    return (float4)(unpack_##type##2(words.x), unpack_##type##2(words.y));                                          \
  }                                                                                                                 \
  INLINE float8 unpack_##type##8(uint4 words) {                                                                     \
    return (float8)(unpack_##type##4(words.lo), unpack_##type##4(words.hi));                                        \
  }                                                                                                                 \
  INLINE uint2 pack_##type##4(float4 value) { return (uint2)(pack_##type##2(value.lo), pack_##type##2(value.hi)); } \
  INLINE uint4 pack_##type##8(float8 value) { return (uint4)(pack_##type##4(value.lo), pack_##type##4(value.hi)); } \
  INLINE float2 load_##type##2(const __global type* at) { return unpack_##type##2(*(const __global uint*)at); }     \
  INLINE void store_##type##2(__global type * at, float2 value) { *(__global uint*)at = pack_##type##2(value); }    \
  INLINE float4 load_##type##4(const __global type* at) { return unpack_##type##4(*(const __global uint2*)at); }    \
  INLINE float8 load_##type##8(const __global type* at) { return unpack_##type##8(*(const __global uint4*)at); }    \
  INLINE void store_##type##4(__global type * at, float4 value) { *(__global uint2*)at = pack_##type##4(value); }   \
  INLINE void store_##type##8(__global type * at, float8 value) { *(__global uint4*)at = pack_##type##8(value); }
PACKED_ACCESSORS(half)
PACKED_ACCESSORS(bfloat)

#define ROUNDED_TO_BFLOAT(value) VECTOR_OF(unpack_bfloat)(VECTOR_OF(pack_bfloat)(value))

#define LOAD(type, pointer) JOIN(load_, VECTOR_OF(type))(pointer)
#define SPLAT(type, pointer) ((floats)(JOIN(load_, type)(pointer)))
#define STORE(type, pointer, value) JOIN(store_, VECTOR_OF(type))(pointer, value)

// Fast divmod. Sizes are arguments, and GPUs have no integer divider, so the host sends each with its magic number.
typedef struct {
  int value;
  uint multiplier, shift;
} Divisor;

// Returns `*index % divisor`, and leaves the quotient in `*index`, which must not be negative.
INLINE int peel(int* index, Divisor divisor) {
  const uint whole = *index;
  *index = (mul_hi(whole, divisor.multiplier) + whole) >> divisor.shift;
  return whole - *index * divisor.value;
}
