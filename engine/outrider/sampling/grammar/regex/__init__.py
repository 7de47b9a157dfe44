"""Turns the patterns of JavaScript and Python into ones that llguidance, which has no look-around, can enforce."""
