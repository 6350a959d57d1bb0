#pragma once

#include "kernels/kernels.h"
#include "kernels/vector_access.cuh"

namespace ntp {

// A block reads a tile into registers, says so, waits until the tiles that it will overwrite have
// been read too, and writes. Tiles are handed out by ticket, so it only ever waits for blocks
// that are already running and reading: it cannot deadlock, however few blocks are resident.
static __global__ void __launch_bounds__(kThreads) repack_kernel(const RepackArgs args) {
  constexpr int N = 16;
  static_assert(kRepackTileBytes <= kThreads * kUnroll * N);
  static_assert(Body<char, N>::kMaxEdges <= kThreads);
  unsigned* const tickets = reinterpret_cast<unsigned*>(args.progress);
  unsigned* const was_read = tickets + 1;
  unsigned& ticket = block_shared<unsigned>();
  while (true) {
    if (threadIdx.x == 0) ticket = atomicAdd(tickets, 1u);
    __syncthreads();
    const int64_t index = ticket;
    if (index >= args.tiles) return;
    const RepackTile tile = reinterpret_cast<const RepackTile*>(args.table)[index];
    char* const dst = reinterpret_cast<char*>(args.buffer) + tile.dst;
    const char* const src = reinterpret_cast<const char*>(args.buffer) + tile.src;
    const Body<char, N> body(dst, tile.length);

    const bool has_edge = threadIdx.x < body.edges;
    const char edge = has_edge ? src[body.edge(threadIdx.x)] : 0;
    Window<char, N> windows[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int64_t pack = threadIdx.x + u * kThreads;
      if (pack < body.packs) windows[u].load(src + body.pack(pack));
    }
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(was_read + index, 1u);
    }

    for (int64_t other = tile.first_reader + threadIdx.x; other < tile.end_reader;
         other += kThreads) {
      while (atomicAdd(was_read + other, 0u) == 0) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();

    if (has_edge) dst[body.edge(threadIdx.x)] = edge;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int64_t pack = threadIdx.x + u * kThreads;
      if (pack < body.packs) windows[u].pack(src + body.pack(pack)).store(dst + body.pack(pack));
    }
  }
}

}  // namespace ntp
