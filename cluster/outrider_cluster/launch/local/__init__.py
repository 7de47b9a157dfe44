"""Runs the server on one machine, on a private Ray that starts and stops with the command."""
