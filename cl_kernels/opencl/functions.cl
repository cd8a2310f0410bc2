// The second part of the prelude: the element-wise functions that OpenCL C lacks, on `floats`.

// Unlike fmax and fmin, these keep a NaN.
#ifdef INLINE_PTX
#define KEEPING_NAN(name, instruction)                                         \
  INLINE floats name(floats a, floats b) {                                     \
    float *results = (float*)&a, *others = (float*)&b;                         \
    UNROLL for (int i = 0; i < VECTOR; ++i) {                                  \
      __asm__(instruction " %0, %0, %1;" : "+f"(results[i]) : "f"(others[i])); \
    }                                                                          \
    return a;                                                                  \
  }
KEEPING_NAN(larger, "max.NaN.f32")
KEEPING_NAN(smaller, "min.NaN.f32")
#else
INLINE floats larger(floats a, floats b) { return !(a <= b) & (b == b) ? a : b; }
INLINE floats smaller(floats a, floats b) { return !(a >= b) & (b == b) ? a : b; }
#endif
#define TRUTH(condition) ((condition) ? (floats)(1.0f) : (floats)(0.0f))

// Beside 16-bit tensors these would take longer than the memory does, so kernels use forms that are good to about 1e-5.
// The accuracy of native functions is known only for NVIDIA's.
#ifdef INLINE_PTX
#define quick_exp native_exp
#define quick_divide native_divide
#else
#define quick_exp exp
#define quick_divide(a, b) ((a) / (b))
#endif
INLINE floats quick_sigmoid(floats x) { return quick_divide((floats)(1.0f), 1.0f + quick_exp(-x)); }
// A minimax rational function, with a relative error of 4e-6.
INLINE floats quick_erf(floats x) {
  const floats s = x * x, p = 1.12837521f + s * (0.155983084f + s * (0.0428533536f + s * 0.000728683209f));
  const floats q = 1.0f + s * (0.471551982f + s * (0.095134299f + s * 0.00912787427f));
  return s > 3.4f * 3.4f ? copysign((floats)(1.0f), x) : quick_divide(x * p, q);
}
