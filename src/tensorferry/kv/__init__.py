"""Paged KV caches as shards, and the public classes that hand them over and store them."""
