"""A node's folder on disk. docs/formats.md is the spec.

A value that is written is *uncommitted* at first. A *commit* makes those values, the deletions and
the queues of one moment count together, so a kill leaves a state that the node really had.

- `catalogue` is the SQLite database, `files` has the large values, and `folder` joins the two.
  `readers` reads several files at once.
- At start, `migration` converts an older folder, and `recovery` deals with a kill or with damage.
- `locations` knows which keys are on disk, `writer` writes and evicts values, `committer` commits.
"""

from tensorferry.node.disk.folder import Disk

__all__ = ["Disk"]
