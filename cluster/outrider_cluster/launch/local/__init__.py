"""Runs the server on one machine.

The launcher is the process that the user starts; it never imports Ray. Its child, the driver, leads a new
session that holds every Ray process. Whichever of the two outlives the other kills that session.
"""
