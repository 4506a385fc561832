"""The parts of the `rdma` transport: NIC selection, memory registration and the two ends."""
