"""Moves bytes between processes. It knows regions, plans and holds, and nothing of what they mean.

A source exposes regions and puts holds on them. The process that owns the destination reads a plan
through the fastest transport that works, and then checks that the holds still stand.
"""
