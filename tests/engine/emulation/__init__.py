"""Runs the builds of the C kernels that this CPU cannot: AVX-512 on SIMDe's intrinsics, and NEON under QEMU."""
