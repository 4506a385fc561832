"""Named queues of rows, whose fields lie in the store and whose ledgers lie on the node.

The client is `client`, `loader`, `batch`, `link`, `calls`, `packs` and `unpacking`. The node's side
is `service`, `hosted` and `journal`, around the state machines `dealer`, `ledger` and `index`.
`protocol` joins them.
"""
