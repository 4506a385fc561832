// What one sender has for this endpoint, and how to copy it. Fixed when the two meet.
#pragma once

#include <optional>
#include <string>

#include "../copy/form.h"

namespace tensorferry {

using Range = std::pair<int64_t, int64_t>;  // [first, second)

// Positions of a request, with their block table from position 0.
struct TableSpan {
  std::vector<int64_t> blocks;
  int64_t start, end;
};

// As in src/tensorferry/handoff/messages.py.
struct Selection {
  std::string request;
  std::vector<TableSpan> spans;
  std::string digest;
};

// Some positions of one layer.
struct Part {
  size_t layer;
  Range positions;
};

class Route {
 public:
  // A source shard, and a destination shard that it overlaps.
  struct Pair {
    size_t form, layer, table, shard;
    int64_t source_region, source_offset, destination_region, destination_offset;
  };
  struct Shape {
    Form form;
    std::vector<Range> section;  // The common box, along all axes but the first.
  };
  struct Pool {
    int64_t block_size, blocks;
  };
  struct Plan {
    std::vector<Group> source, destination;
  };

  // `pools` has the sender's for each block table that it serves. No two pairs overlap.
  Route(std::vector<Shape> shapes, const std::vector<Pair>& pairs,
        std::vector<std::optional<Pool>> pools);

  size_t layers() const { return layers_.size(); }
  // What the sender has of one position. 0 if it has nothing in that layer.
  int64_t position_bytes(size_t layer) const { return layers_[layer].position_bytes; }
  // Whether the sender's cache has these blocks.
  bool fits(const Selection& selection) const;
  // Whether both senders have some element of a layer that both serve.
  bool overlaps(const Route& other, size_t layer) const;
  void extend(Plan& plan, const std::vector<Part>& parts, const Selection& source,
              const Selection& destination) const;

 private:
  struct Layer {
    std::vector<Pair> pairs;
    int64_t position_bytes = 0;
  };
  std::vector<Shape> shapes_;
  std::vector<Layer> layers_;
  std::vector<std::optional<Pool>> pools_;
};

}  // namespace tensorferry
