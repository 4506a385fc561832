// Copies one walk to another, as native/copy/gather.cpp lays them out in a table of 64-bit words:
//
//   table:    the number of stretches, and the index of the first; then groups; then stretches
//   group:    run, loops, rows; (count, stride) of each loop, innermost first; the rows; the bases
//   stretch:  the words of `Stretch`. It lies within one group on each side.
//
// A warp moves one tile of a stretch, so the work is even however the pieces are cut. Addresses
// are worked out here, so the table's size does not depend on how small the pieces are.

typedef long long Word;

enum Stretch { kFirstTile, kAccesses, kWidth, kFrom, kFromStart, kTo, kToStart, kStretchWords };

constexpr int kWarp = 32;
constexpr int kInFlight = 4;  // Loads that a thread starts before it needs the first.
constexpr int kRounds = 4;
constexpr int kTileAccesses = kWarp * kInFlight * kRounds;

struct Piece {
  Word address;
  Word left;
};

// The rest of the piece that holds a position. Inlined, its divisions make the code ten times
// larger.
__device__ __noinline__ Piece locate(const Word* group, Word position) {
  const Word run = __ldg(group), rows = __ldg(group + 2);
  const Word* next = group + 3;
  Word number = position / run;
  Piece piece{position - number * run, (number + 1) * run - position};
#pragma unroll 1
  for (Word loops = __ldg(group + 1); loops; --loops, next += 2) {
    const Word count = __ldg(next), outer = number / count;
    piece.address += (number - outer * count) * __ldg(next + 1);
    number = outer;
  }
  const Word base = number / rows;
  piece.address += __ldg(next + (number - base * rows)) + __ldg(next + rows + base);
  return piece;
}

// One thread's place in a group. It divides only on entering another piece.
struct Cursor {
  const Word* group;
  Word position;
  Piece piece;

  template <typename Unit>
  __device__ Unit* take() {
    if (piece.left <= 0) piece = locate(group, position);
    Unit* unit = reinterpret_cast<Unit*>(piece.address);
    const Word step = kWarp * sizeof(Unit);
    position += step;
    piece = {piece.address + step, piece.left - step};
    return unit;
  }
};

// The bytes are used once, so the streaming loads and stores keep them from filling the cache.
template <typename Unit>
__device__ void move_tile(const Word* table, const Word* stretch, Word access) {
  const Word end = __ldg(stretch + kAccesses), offset = access * sizeof(Unit);
  Cursor from{table + __ldg(stretch + kFrom), __ldg(stretch + kFromStart) + offset, {}};
  Cursor to{table + __ldg(stretch + kTo), __ldg(stretch + kToStart) + offset, {}};
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round, access += kWarp * kInFlight) {
    // All the addresses come first, since a call between two loads would wait for the first.
    const Unit* sources[kInFlight] = {};
    Unit* destinations[kInFlight] = {};
    Unit units[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (access + i * kWarp >= end) continue;
      sources[i] = from.take<Unit>();
      destinations[i] = to.take<Unit>();
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (access + i * kWarp < end) units[i] = __ldcs(sources[i]);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (access + i * kWarp < end) __stcs(destinations[i], units[i]);
  }
}

__device__ void gather_tile(const Word* table, Word tile) {
  const Word* stretch = table + __ldg(table + 1);
#pragma unroll 1
  for (Word count = __ldg(table); count > 1; count -= count / 2) {
    const Word* middle = stretch + count / 2 * kStretchWords;
    if (__ldg(middle + kFirstTile) <= tile) stretch = middle;
  }
  const Word access = (tile - __ldg(stretch + kFirstTile)) * kTileAccesses + threadIdx.x % kWarp;
  switch (__ldg(stretch + kWidth)) {
    case 16:
      return move_tile<uint4>(table, stretch, access);
    case 8:
      return move_tile<unsigned long long>(table, stretch, access);
    case 4:
      return move_tile<unsigned int>(table, stretch, access);
    case 2:
      return move_tile<unsigned short>(table, stretch, access);
    default:
      return move_tile<unsigned char>(table, stretch, access);
  }
}

// A grid of any size moves all the tiles, so a small one can leave most of the GPU to the model.
extern "C" __global__ void gather(const Word* table, Word tiles) {
  const Word warps = static_cast<Word>(gridDim.x) * blockDim.x / kWarp;
  const Word first = (static_cast<Word>(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
#pragma unroll 1
  for (Word tile = first; tile < tiles; tile += warps) gather_tile(table, tile);
}
