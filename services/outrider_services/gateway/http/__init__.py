"""HTTP plumbing that every API shares: reading bodies, sending responses, and middleware."""
