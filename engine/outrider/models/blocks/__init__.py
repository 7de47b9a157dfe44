"""The parts of a decoder layer. Each loads its own weights, and runs on any back end's kernels."""
