"""Dtypes, and tensors in and out of each framework. Inside, a host tensor is a numpy array."""
