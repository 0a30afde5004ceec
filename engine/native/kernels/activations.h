// The gates of an MLP, and the cap on logits. layer_specs.py has the formulas.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

INLINE Floats gated(Activation activation, Floats gate, Floats up) {
  constexpr float kLimit = 7, kAlpha = 1.702f;
  Floats logit = gate;
  if (activation == Activation::gelu_tanh) {
    logit = 1.5957691f * (gate + 0.044715f * gate * gate * gate);
  } else if (activation == Activation::swigluoai) {
    gate = gate > kLimit ? splat(kLimit) : gate;
    up = (up > kLimit ? splat(kLimit) : up < -kLimit ? splat(-kLimit) : up) + 1.f;
    logit = kAlpha * gate;
  } else if (activation == Activation::sigmoid) {
    gate = splat(1);
  }
  return gate / (1.f + exponential(-logit)) * up;
}

void gate(Activation activation, const float* gates, const float* in, int stride, float* out) {
  for (int at = 0; at < stride; at += kLanes) store(out + at, gated(activation, load(gates + at), load(in + at)));
}

void soft_cap(float* values, int stride, float cap) {
  for (int at = 0; at < stride; at += kLanes) {
    const Words bits = load<Words>(values + at), sign = bits & 0x80000000u;
    const Floats decay = exponential(Floats(bits ^ sign) * (-2 / cap));
    store(values + at, Words(cap * (1.f - decay) / (1.f + decay)) | sign);
  }
}

}  // namespace
}  // namespace foredraft
