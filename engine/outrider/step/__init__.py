"""What a step keeps on the device between its forward passes, and the operations on it. No torch."""
