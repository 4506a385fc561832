"""What the `rdma` transport stands on: finding NICs, and registering memory with them."""
