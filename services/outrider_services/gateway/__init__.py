"""The HTTP server: it checks and admits requests, sends them to target replicas, and streams the replies."""
