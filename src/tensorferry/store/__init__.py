"""A store of tensors and plain values, in a node's shared memory, with an optional disk tier.

The client, from the top down:
    `client` has the public classes. `calls`, `creation` and `alike` write each call as steps, which
    `steps` runs. `values`, `filling` and `gpu` move a value's bytes. A `connection` keeps a
    `session` alive, and an `embedded` node; a session has a `line` for each call under way, and
    either an `attachment` to the node's memory or `streams`.
The node:
    `gateway` takes in clients, and `service` answers them. `owners` and `pins` record what each
    holds. `contents` decides what lies in the `arena`, and what `tier` moves to the `disk`.
`protocol` joins the two, and `cluster` joins nodes.
"""
