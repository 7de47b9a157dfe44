"""The back ends that run the decoder: torch (the reference), native CPU kernels, and Triton."""
