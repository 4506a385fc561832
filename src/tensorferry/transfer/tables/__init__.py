"""Serves an engine whose interface pushes: its sender lists addresses in the receiver's memory.

Only the owner writes memory here too. The sender folds its table of copies into a plan. The
receiver checks that against its own regions and the requests that it expects, and then reads.
"""
