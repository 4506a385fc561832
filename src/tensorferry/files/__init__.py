"""Tensors from files and buffers, at the cost of only the pages that are touched."""
