"""The receiving side of a hand-off: receives, the writes that wait for them, and the copies."""
