"""Small networks on the target's hidden states. Their passes run on the same kernels as a whole model's."""
