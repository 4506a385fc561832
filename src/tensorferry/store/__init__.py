"""The client of a store of tensors and plain values, and the messages that it shares with the node.

`client` has the public classes. `calls`, `chains` and `placement` write each call as steps, which
`steps` runs. A `session` has the connections to a node, and either an `arena_map` of its memory or
`streams` for the payloads. `values` and `destinations` turn stored bytes into tensors.
"""
