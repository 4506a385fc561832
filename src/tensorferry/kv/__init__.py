"""Handing paged KV caches from prefill workers to decode workers."""
