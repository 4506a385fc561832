"""A store of tensors and plain values, in a node's shared memory, with an optional disk tier.

The client is `client`, `calls`, `values`, `session`, `line` and `attachment`. The node's side is
`gateway`, `service`, `owners`, `arena`, `pins`, `tier` and `disk`. `protocol` joins them.
"""
