"""The client side of `outrider drafts`, `outrider train` and `outrider purge`."""
