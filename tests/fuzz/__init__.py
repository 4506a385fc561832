"""Harnesses for our own parsers. Each has `seeds()`, and `check(data)`, which raises on a fault."""

HARNESSES = ["greeting", "endpoint", "node", "changes", "codec", "safetensors", "tickets"]
