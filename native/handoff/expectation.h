// Which bytes of one receive have been claimed, and which are in place. No I/O, and no lock.
#pragma once

#include <map>
#include <memory>

#include "route.h"

namespace tensorferry {

// The receiving endpoint's layers. All the shards of one have the same block table.
struct Layer {
  size_t table;
  int64_t position_bytes;  // 0 if this rank does not hold it.
  int64_t unit;            // Positions are copied in multiples of this: 1, or whole blocks.
};

// It grants only claims that overlap no earlier one, so a count of bytes tells what is complete.
class Expectation {
 public:
  struct Claim {
    int64_t sender;
    std::shared_ptr<const Route> route;
    Range positions;
  };

  Expectation(std::shared_ptr<const std::vector<Layer>> layers, Selection selection);

  // Claims all that is wanted of an announcement, and returns the parts to copy. Returns nothing,
  // and changes nothing, if the announcement is wrong, overlaps a claim or cuts a unit.
  std::optional<std::vector<Part>> claim(int64_t sender, const std::shared_ptr<const Route>& route,
                                         const Selection& announced, std::optional<size_t> layer);
  // Records that claimed parts are in place.
  void arrive(const Route& route, const std::vector<Part>& parts);
  // The bytes of one layer, or of all, that are not in place.
  int64_t lacking(std::optional<size_t> layer) const {
    return layer ? lacking_.at(*layer) : all_lacking_;
  }
  const std::vector<std::vector<Claim>>& claims() const { return claims_; }  // By layer.

  const Selection selection;

 private:
  Range widened(size_t layer, Range positions) const;

  const std::shared_ptr<const std::vector<Layer>> layers_;
  std::vector<std::vector<Claim>> claims_;
  std::vector<int64_t> lacking_;
  int64_t all_lacking_ = 0;
};

inline int64_t nbytes_of(const Route& route, const Part& part) {
  return route.position_bytes(part.layer) * (part.positions.second - part.positions.first);
}

}  // namespace tensorferry
