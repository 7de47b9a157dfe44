"""The native CPU back end: C kernels in csrc/, called through ctypes. They do not link against torch."""
