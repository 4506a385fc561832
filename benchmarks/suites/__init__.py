"""A suite is a function from a number of rounds to measurements."""

# Each one's function, as "module:name" in this package, and its rounds.
SUITES = {
    "kv": ("kv:usual", 25),
    "kv-latency": ("kv:latency", 15),
    "kv-pieces": ("kv:pieces", 9),
    "kv-10x": ("kv:tenfold", 3),
    "kv-hybrid": ("hybrid:usual", 25),
    "resharding": ("kv:resharding", 21),
    "sglang": ("sglang:tables", 9),
    "busy": ("busy:usual", 9),
    "flows": ("flows:capped", 5),
    "prefix": ("prefix:copies", 15),
    "rdma": ("rdma:planning", 11),
    "store": ("store:usual", 11),
    "store-10x": ("store:tenfold", 3),
    "scale": ("scale:scale", 9),
    "cluster": ("cluster:usual", 15),
    "cluster-10x": ("cluster:tenfold", 3),
    "copies": ("copies:usual", 3),
    "directory": ("cluster:directory", 3),
    "queue": ("queue:usual", 12),
    "queue-10x": ("queue:tenfold", 3),
    "queue-backend": ("queue:backend", 7),
    "weights": ("weights:usual", 7),
    "weights-fleet": ("weights:fleet", 2),
    "weights-planning": ("weights:planning", 7),
    "files": ("files:usual", 7),
    "files-10x": ("files:tenfold", 3),
    "vllm": ("prefix:first_token", 9),
}
BY_DEFAULT = [name for name in SUITES if name != "vllm"]
