"""Moves a request's part of a set of paged shards from one worker's ranks to another's.

A sender puts a hold on its blocks and announces them. The receiver copies what it still lacks,
checks that the hold stands, and says that it is done. The two sides find each other in one of two
ways: the sender announces to ranks that it has connected to, under the request's id; or a receiver
that has a ticket asks for the announcement.
"""
