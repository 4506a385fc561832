#include "reader.h"

#include "move.h"

namespace tensorferry {

Group Reader::words_of(const std::vector<int64_t>& holds, int64_t region) {
  Group words{{region}, {{0}, {}, {}, 8}};
  for (int64_t hold : holds) words.pieces.rows.push_back(uint64_t(hold) % kMaxHolds * 8);
  return words;
}

bool MemoryReader::read(const std::vector<Group>& source, const Walk& destination, Gate& gate,
                        const std::vector<int64_t>& holds) {
  auto move = [&](const Walk& from, const Walk& to) {
    require_same_size(from, to);
    pid_ ? read_process(pid_, from, to, gate) : copy(from, to, gate, false);
  };
  move(Walk(source, regions_), destination);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::vector<int64_t> seen(holds.size());
  move(Walk({words_of(holds, regions_.size() - 1)}, regions_), Walk(seen.data(), 8 * seen.size()));
  return !gate.closed() && seen == holds;
}

}  // namespace tensorferry
