"""The `outrider` command."""

from outrider_cluster.cli.app import main

__all__ = ["main"]
