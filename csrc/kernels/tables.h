// Segment tables: a list of moves, arranged so that one kernel launch performs them all.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace ntp {

using Move = std::array<int64_t, 3>;  // destination offset, source offset, length

constexpr int64_t kCombineTileElements = 16384;
constexpr int64_t kRepackTileBytes = 16384;

// A range of the destination, and the equally long source ranges that add up to it.
struct Segment {
  int64_t dst, length, first_source, sources, first_tile;
};

// Moves whose destinations overlap are added, in the order given.
struct CombineTable {
  explicit CombineTable(const std::vector<Move>& moves);

  std::vector<int64_t> words;  // `segments` Segments, then the source offsets that they index
  int64_t segments = 0, tiles = 0, dst_extent = 0, src_extent = 0;
};

// Bytes to move, after the tiles [first_reader, end_reader) have read what these overwrite.
struct RepackTile {
  int64_t dst, src, length, first_reader, end_reader;
};

// Moves within one buffer, in bytes. They may overlap each other's sources, but must keep their
// order. No tile then overwrites the source of a later one.
struct RepackTable {
  explicit RepackTable(std::vector<Move> moves);

  std::vector<int64_t> words;  // `tiles` RepackTiles
  int64_t tiles = 0, extent = 0;
};

}  // namespace ntp
