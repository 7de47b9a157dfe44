"""Batch-invariant kernels: every sum runs in an order that the model's shape and the token's position fix."""
