"""Moves bytes between processes. It knows shards, plans and holds, and nothing of what they mean.

A source exposes regions and puts holds on them. The process that owns the destination plans the
copy, reads it through the fastest transport that works, and then checks that the holds still stand.
"""
