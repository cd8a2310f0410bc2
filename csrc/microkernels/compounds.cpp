// Superinstructions: common element-wise expressions, each fused into one loop. All but SiLU give the bits that their
// instructions give.
#include "microkernels/sweep.h"
#include "simd/math.h"

namespace anyconv::ANYCONV_ISA {
namespace {

struct Numbers {
  Vec p, q, r, s;
};

template <auto function, int... Positions>
__attribute__((flatten)) void run(const BlockRows* values, const int* operands, const float* numbers,
                                  const BlockRows& out, Sweep block) {
  const Numbers n{broadcast(numbers[0]), broadcast(numbers[1]), broadcast(numbers[2]), broadcast(numbers[3])};
  sweep(block, out, [&](auto... vectors) { return function(n, vectors...); }, values[operands[Positions]]...);
}

ANYCONV_INLINE Vec same(const Numbers&, Vec a) { return a; }
ANYCONV_INLINE Vec sum(const Numbers&, Vec a, Vec b) { return a + b; }
ANYCONV_INLINE Vec affine(const Numbers&, Vec a, Vec b, Vec c) { return a * b + c; }
ANYCONV_INLINE Vec centred_affine(const Numbers&, Vec a, Vec b, Vec c, Vec d) { return (a - b) * c + d; }

template <auto function, class... Values>
ANYCONV_INLINE Vec floored(const Numbers& n, Values... values) {
  return at_least(function(n, values...), n.p);
}

template <auto function, class... Values>
ANYCONV_INLINE Vec clamped(const Numbers& n, Values... values) {
  return clamp(function(n, values...), n.p, n.q);
}

// 1 + exp(-a), given a `fit` of 2^x near 0. At the lower bound it is infinite, so that its reciprocal is exactly 0.
template <int Count>
ANYCONV_INLINE Vec one_plus_exp_minus(Vec a, const float (&fit)[Count]) {
  const Vec x = clamp(a, broadcast(-89), broadcast(80)), scale = broadcast(-1.44269504f);
  const Vec rounded = multiply_add(x, scale, broadcast(rounder)), rest = multiply_add(x, scale, rounder - rounded);
  return multiply_add(polynomial(rest, fit), power_of_two(rounded), broadcast(1));
}

// Within 4e-7 + 2e-8 |a|.
ANYCONV_INLINE Vec silu(const Numbers&, Vec a) {
  constexpr float fit[] = {1.326471298e-03f, 9.671526435e-03f, 5.550733902e-02f, 2.402224188e-01f, 6.931469775e-01f, 1};
  return a / one_plus_exp_minus(a, fit);
}

#ifdef ANYCONV_BF16
// Within 2e-4, which is a twentieth of bfloat16's own rounding.
ANYCONV_INLINE Vec rough_silu(const Numbers&, Vec a) {
  constexpr float fit[] = {5.500893267e-02f, 2.422110304e-01f, 6.932829328e-01f, 1};
  return a * rough_reciprocal(one_plus_exp_minus(a, fit));
}

void run_silu(const BlockRows* values, const int* operands, const float* numbers, const BlockRows& out, Sweep block) {
  (out.is_bf16 ? run<rough_silu, 0> : run<silu, 0>)(values, operands, numbers, out, block);
}
#else
constexpr auto run_silu = run<silu, 0>;
#endif

ANYCONV_INLINE Vec gelu(const Numbers& n, Vec a) { return a * (erf(a * n.p) * n.q + n.r); }
ANYCONV_INLINE Vec hard_swish(const Numbers& n, Vec a) { return a * clamp(a * n.p + n.q, n.r, n.s); }
ANYCONV_INLINE Vec leaky(const Numbers& n, Vec a, Vec b) { return n.p < a ? a : a * b; }
ANYCONV_INLINE Vec descent(const Numbers&, Vec a, Vec b, Vec c) { return a - b * c; }
ANYCONV_INLINE Vec times_centred(const Numbers&, Vec a, Vec b, Vec c) { return a * (b - c); }
ANYCONV_INLINE Vec norm_grad(const Numbers&, Vec a, Vec b, Vec c, Vec d, Vec e, Vec f) {
  return (a - b - (c - d) * e) * f;
}
ANYCONV_INLINE Vec floor_grad(const Numbers& n, Vec a, Vec b) { return a <= n.p ? n.q : b; }
ANYCONV_INLINE Vec clamp_grad(const Numbers& n, Vec a, Vec b) { return n.r <= a ? n.s : floor_grad(n, a, b); }

}  // namespace

// The first that matches is taken, so a longer one comes before its parts.
extern constexpr Compound compounds[] = {
    {"min max add mul sub a b c d p q", run<clamped<centred_affine, Vec, Vec, Vec, Vec>, 0, 1, 2, 3>},
    {"max add mul sub a b c d p", run<floored<centred_affine, Vec, Vec, Vec, Vec>, 0, 1, 2, 3>},
    {"add mul sub a b c d", run<centred_affine, 0, 1, 2, 3>},
    {"min max add mul a b c p q", run<clamped<affine, Vec, Vec, Vec>, 0, 1, 2>},
    {"max add mul a b c p", run<floored<affine, Vec, Vec, Vec>, 0, 1, 2>},
    {"add mul a b c", run<affine, 0, 1, 2>},
    {"add c mul a b", run<affine, 0, 1, 2>},
    {"max add a b p", run<floored<sum, Vec, Vec>, 0, 1>},
    {"min max a p q", run<clamped<same, Vec>, 0>},
    {"max a p", run<floored<same, Vec>, 0>},
    {"mul a sigmoid a", run_silu},
    {"mul a add mul erf mul a p q r", run<gelu, 0>},
    {"mul a min max add mul a p q r s", run<hard_swish, 0>},
    {"where less p a a mul a b", run<leaky, 0, 1>},
    {"mul sub sub a b mul sub c d e f", run<norm_grad, 0, 1, 2, 3, 4, 5>},
    {"mul a sub b c", run<times_centred, 0, 1, 2>},
    {"sub a mul b c", run<descent, 0, 1, 2>},
    {"where less_equal r a s where less_equal a p q b", run<clamp_grad, 0, 1>},
    {"where less_equal a p q b", run<floor_grad, 0, 1>},
    {nullptr, nullptr},
};

}  // namespace anyconv::ANYCONV_ISA
