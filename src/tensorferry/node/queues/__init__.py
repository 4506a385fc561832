"""The queues' side on the node: their ledgers, and the service around them."""
