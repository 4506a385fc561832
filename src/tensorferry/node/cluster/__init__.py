"""A node's part in a cluster. docs/guarantees.md has the guarantees.

`directory` and its script speak to Valkey. `member` is the one thread that uses them, so a node
applies its changes in the directory's own order. `inventory` keeps the node's contents and the
directory in step, and `reads`, `service` and `stats` answer clients. `quick_reads` starts a Get
with `lookups`, which need no thread. `fetcher` has a `pull` run on a `peer`, whose `link` carries
requests and small values, and whose `stripes` carry the rest. A write goes through `writes`, and
its copies through another node's `staging`. `repairs` makes up those that are lost.

A value's version is the directory's, on every node. It is odd for a cache value. So a record with
an even version is a plain value that this node keeps or, if it may be evicted, a copy of another's.
"""
