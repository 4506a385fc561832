"""The client of named queues of rows. Fields lie in the store, and ledgers in `node/queues`.

`client`, `loader` and `batch` have the public classes, and `calls` writes each call as steps.
`packs`, `unpacking` and `repacking` convert between columns and stored values.
"""
