// Element types and their rounding, shared so that CPU and CUDA kernels give the same bits.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define NTP_INLINE __host__ __device__ __forceinline__
#else
#define NTP_INLINE inline
#endif

namespace ntp {

enum class DType { kFloat32, kBFloat16 };

struct BFloat16 {
  uint16_t bits;
};

NTP_INLINE float widen(float value) { return value; }

NTP_INLINE float widen(BFloat16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

template <class T>
NTP_INLINE T narrow(float value);

template <>
NTP_INLINE float narrow<float>(float value) {
  return value;
}

// To nearest, ties to even. A NaN needs its own case, or the carry could turn it into infinity.
template <>
NTP_INLINE BFloat16 narrow<BFloat16>(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : rounded)};
}

// Calls `body(Dst{}, Src{})` with the element types that `dst` and `src` name.
template <class Body>
void with_types(DType dst, DType src, Body body) {
  const auto with_dst = [&](auto element) {
    src == DType::kFloat32 ? body(element, float{}) : body(element, BFloat16{});
  };
  dst == DType::kFloat32 ? with_dst(float{}) : with_dst(BFloat16{});
}

}  // namespace ntp
