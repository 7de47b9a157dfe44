"""The step's operations in Triton.

The threads of one program share values through memory only across a `tl.debug_barrier`. That includes reading a value
and then overwriting it, since several threads may each read their own copy. The interpreter cannot show a missing one.
Nor can it combine a scalar condition with a vector by `&` or `|`, so `tl.where` does that.
"""
