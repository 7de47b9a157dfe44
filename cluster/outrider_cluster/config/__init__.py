"""The server's settings: how they are read, checked, and resolved into what the deployments need."""
