"""The sources of draft tokens. A module that lists `DRAFTERS` is found by itself: see spec.py."""
