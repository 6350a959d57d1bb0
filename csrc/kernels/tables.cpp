#include "kernels/tables.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <tuple>

namespace ntp {
namespace {

void check_range(const Move& move) {
  constexpr int64_t kLimit = int64_t{1} << 56;  // far from where offset + length overflows
  for (const int64_t value : move) {
    if (value < 0 || value > kLimit) throw std::invalid_argument("a move is out of range");
  }
}

// Appends tiles that all move the same way, in an order that reads before it overwrites.
void append_tiles(const std::vector<Move>& ascending, bool rightwards, RepackTable& table) {
  const int64_t count = ascending.size(), base = table.tiles;
  const auto count_while = [&](auto predicate) -> int64_t {
    return std::partition_point(ascending.begin(), ascending.end(), predicate) - ascending.begin();
  };
  for (int64_t i = 0; i < count; ++i) {
    const Move& tile = ascending[rightwards ? count - 1 - i : i];
    const int64_t first = count_while([&](const Move& m) { return m[1] + m[2] <= tile[0]; });
    const int64_t end = count_while([&](const Move& m) { return m[1] < tile[0] + tile[2]; });
    table.words.insert(table.words.end(),
                       {tile[0], tile[1], tile[2], base + (rightwards ? count - end : first),
                        base + (rightwards ? count - first : end)});
  }
  table.tiles += count;
}

}  // namespace

CombineTable::CombineTable(const std::vector<Move>& moves) {
  std::vector<std::tuple<int64_t, bool, size_t>> edges;  // position, opens, move
  for (size_t index = 0; index < moves.size(); ++index) {
    check_range(moves[index]);
    const auto [dst, src, length] = moves[index];
    if (length == 0) continue;
    edges.emplace_back(dst, true, index);
    edges.emplace_back(dst + length, false, index);
    dst_extent = std::max(dst_extent, dst + length);
    src_extent = std::max(src_extent, src + length);
  }
  std::sort(edges.begin(), edges.end());

  std::vector<int64_t> sources;
  std::set<size_t> open;
  int64_t start = 0;
  for (const auto& [position, opens, index] : edges) {
    if (position > start && !open.empty()) {
      const int64_t length = position - start;
      words.insert(words.end(), {start, length, static_cast<int64_t>(sources.size()),
                                 static_cast<int64_t>(open.size()), tiles});
      for (const size_t move : open) sources.push_back(moves[move][1] + start - moves[move][0]);
      segments += 1;
      tiles += (length + kCombineTileElements - 1) / kCombineTileElements;
    }
    start = position;
    opens ? void(open.insert(index)) : void(open.erase(index));
  }
  words.insert(words.end(), sources.begin(), sources.end());
}

RepackTable::RepackTable(std::vector<Move> moves) {
  std::sort(moves.begin(), moves.end());
  // As moves keep their order, one that goes left never touches the source of one going right.
  std::vector<Move> left, right;
  int64_t dst_end = 0, src_end = 0;
  for (const Move& move : moves) {
    check_range(move);
    const auto [dst, src, length] = move;
    if (length == 0) continue;
    if (dst < dst_end || src < src_end) {
      throw std::invalid_argument("repacked ranges must be disjoint and keep their order");
    }
    dst_end = dst + length;
    src_end = src + length;
    for (int64_t done = 0; dst != src && done < length; done += kRepackTileBytes) {
      (dst < src ? left : right)
          .push_back({dst + done, src + done, std::min(kRepackTileBytes, length - done)});
    }
  }
  extent = std::max(dst_end, src_end);
  append_tiles(left, false, *this);
  append_tiles(right, true, *this);
}

}  // namespace ntp
