"""The HTTP routes and the load generator."""
