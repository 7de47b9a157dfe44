"""A step's operations in NumPy. The native and the torch back ends use them, and Triton's are tested against them."""
