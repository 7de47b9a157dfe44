"""A request's state, the scheduler, the block manager and the batches that they make. No tensors."""
