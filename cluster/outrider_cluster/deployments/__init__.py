"""The Ray Serve deployments. Every Serve process imports them all, so they import torch only inside functions."""
