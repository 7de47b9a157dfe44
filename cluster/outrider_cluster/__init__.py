"""Ray Serve deployments, their settings and the command line."""
