"""The daemon: the arena and its index, the disk tier, the queues, and its part in a cluster."""
