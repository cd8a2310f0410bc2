// What every program starts with: how tensors are passed, vectors, and division by a size.
//
// A kernel takes its inputs, then its outputs, then records of 4-byte scalars. A tensor is a buffer and a 64-bit offset
// in elements, so it can start anywhere without a sub-buffer. Indices within one tensor are 32-bit.

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

#define INPUT(type, name) const __global type* restrict name##_buffer, const ulong name##_offset
#define OUTPUT(type, name) __global type* restrict name##_buffer, const ulong name##_offset
#define START(name) (name##_buffer + name##_offset)

// VECTOR is 4 only where the host has seen that every address is aligned for it, and 1 otherwise.
#ifndef VECTOR
#define VECTOR 1
#endif
#if VECTOR == 4
#define VECTOR_OF(type) type##4
#else
#define VECTOR_OF(type) type
#endif

typedef VECTOR_OF(float) floats;
typedef VECTOR_OF(int) ints;

#define LOAD(type, pointer) VECTOR_OF(convert_float)(*(const __global VECTOR_OF(type)*)(pointer))
#define SPLAT(type, pointer) ((floats)(convert_float(*(pointer))))
#define STORE(type, pointer, value) (*(__global VECTOR_OF(type)*)(pointer) = VECTOR_OF(convert_##type)(value))

// Unlike fmax and fmin, these keep a NaN.
INLINE floats larger(floats a, floats b) { return !(a <= b) & (b == b) ? a : b; }
INLINE floats smaller(floats a, floats b) { return !(a >= b) & (b == b) ? a : b; }
#define TRUTH(condition) ((condition) ? (floats)(1.0f) : (floats)(0.0f))

// Sizes are arguments, and GPUs have no integer divider. So the host sends each with its reciprocal.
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
