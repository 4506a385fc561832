#include "gather.h"

#include <algorithm>

namespace tensorferry {
namespace {

constexpr int64_t kTileAccesses = 512;
constexpr int64_t kWidest = 16;

// Follows one walk from group to group, and appends each group to the table as it gets there.
class Side {
 public:
  Side(const Walk& walk, std::vector<int64_t>& words) : walk_(walk), words_(words) {}

  // Moves to the group that holds this position, and returns where that group ends.
  int64_t reach(int64_t position) {
    if (!entered_ || position == walk_.end_of(entered_ - 1)) enter(walk_.group(entered_++));
    return walk_.end_of(entered_ - 1);
  }

  int64_t word() const { return word_; }
  int64_t within(int64_t position) const { return position - walk_.start_of(entered_ - 1); }

  // A power of two that divides this divides the address of every access from the position on.
  int64_t bits(int64_t position) const {
    return lone_ ? bits_ + within(position) : bits_ | within(position);
  }

 private:
  void enter(const Pieces& group) {
    word_ = words_.size();
    words_.push_back(group.run);
    words_.push_back(group.loops.size());
    words_.push_back(group.rows.size());
    bits_ = group.run;
    for (auto loop = group.loops.rbegin(); loop != group.loops.rend(); ++loop) {
      words_.insert(words_.end(), {loop->first, loop->second});
      bits_ |= loop->second;
    }
    for (const auto* numbers : {&group.rows, &group.bases}) {
      words_.insert(words_.end(), numbers->begin(), numbers->end());
      for (int64_t number : *numbers) bits_ |= number;
    }
    lone_ = group.loops.empty() && group.rows.size() == 1 && group.bases.size() == 1;
    if (lone_) bits_ = group.bases[0] + group.rows[0];
  }

  const Walk& walk_;
  std::vector<int64_t>& words_;
  size_t entered_ = 0;
  int64_t word_ = 0, bits_ = 0;
  bool lone_ = false;  // The group is one piece, so its length does not limit the width.
};

}  // namespace

GatherTable::GatherTable(const Walk& source, const Walk& destination) : words(2) {
  Side from(source, words), to(destination, words);
  std::vector<int64_t> stretches;
  for (int64_t position = 0; position < source.nbytes(); ++words[0]) {
    int64_t from_end = from.reach(position), to_end = to.reach(position);
    int64_t nbytes = std::min(from_end, to_end) - position;
    int64_t bits = from.bits(position) | to.bits(position) | kWidest;
    int64_t width = bits & -bits;
    if (nbytes < width) width = 1;  // The ragged end of the stretch before.
    int64_t accesses = nbytes / width;
    stretches.insert(stretches.end(), {tiles, accesses, width, from.word(), from.within(position),
                                       to.word(), to.within(position)});
    tiles += (accesses + kTileAccesses - 1) / kTileAccesses;
    position += accesses * width;
  }
  words[1] = words.size();
  words.insert(words.end(), stretches.begin(), stretches.end());
}

}  // namespace tensorferry
