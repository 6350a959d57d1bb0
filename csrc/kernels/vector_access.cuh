// 16-byte loads and stores for ranges that start and end anywhere.
//
// The device headers also compile on a host, where the tests run them under sanitizers.
#pragma once

#include <cstdint>
#include <cstring>

namespace ntp {

constexpr int kThreads = 256;
constexpr int kUnroll = 4;  // loads in flight per thread: few blocks must still fill the bus

#ifdef __CUDACC__
template <class T>
__device__ T& block_shared() {
  __shared__ T storage;
  return storage;
}
#endif

// `N` elements that fill whole 16-byte vectors.
template <class T, int N>
struct alignas(16) Pack {
  static constexpr int kVectors = sizeof(T) * N / 16;
  T at[N];

  // Through the intrinsic, as the compiler splits a plain assignment back into elements.
  __device__ __forceinline__ void store(void* aligned) const {
    uint4 vectors[kVectors];
    memcpy(vectors, at, sizeof at);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) __stwb(static_cast<uint4*>(aligned) + i, vectors[i]);
  }
};

// The aligned vectors around a pack. Loading and shifting are separate steps, so that a thread
// can start all its loads before it waits for the first.
template <class T, int N>
struct Window {
  static constexpr int kVectors = Pack<T, N>::kVectors;
  uint4 vectors[kVectors + 1];

  // Reads up to 15 bytes on either side of the pack: see `Body`.
  __device__ __forceinline__ void load(const T* address) {
    const unsigned shift = reinterpret_cast<uintptr_t>(address) % 16;
    const auto* aligned =
        reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(address) - shift);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = aligned[i];
    vectors[kVectors] = uint4{};
    if (shift) vectors[kVectors] = aligned[kVectors];
  }

  // Indexes only by constants, which keeps the words in registers.
  __device__ __forceinline__ Pack<T, N> pack(const T* address) const {
    const unsigned shift = reinterpret_cast<uintptr_t>(address) % 16;
    constexpr int kWords = 4 * kVectors;
    uint32_t words[kWords + 4];
    memcpy(words, vectors, sizeof words);
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < kWords + 1; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = __funnelshift_r(words[i], words[i + 1], shift % 4 * 8);
    }
    Pack<T, N> result;
    memcpy(result.at, words, sizeof result.at);
    return result;
  }
};

// The middle of a range, which moves in packs of `N`. It starts on a cache line of the
// destination, and leaves `N` elements (16 bytes or more) at both ends so that no window reaches
// outside the range. The ends, the edges, move one element at a time.
template <class T, int N>
struct Body {
  static constexpr int kLineBytes = 128;
  static constexpr int kMaxEdges = 3 * N + kLineBytes / sizeof(T);
  int64_t start, packs, edges;

  __device__ __forceinline__ Body(const T* dst, int64_t length) {
    const uintptr_t margin_end = reinterpret_cast<uintptr_t>(dst) + N * sizeof(T);
    start = N + (0 - margin_end) % kLineBytes / sizeof(T);
    packs = length > start + N ? (length - start - N) / N : 0;
    edges = length - packs * N;
  }

  __device__ __forceinline__ int64_t pack(int64_t index) const { return start + index * N; }

  __device__ __forceinline__ int64_t edge(int64_t index) const {
    return index < start ? index : index + packs * N;
  }
};

}  // namespace ntp
