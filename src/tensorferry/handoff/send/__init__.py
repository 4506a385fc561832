"""The sending side of a hand-off: sends, their holds, and the fetches that wait for an offer."""
