"""The sources of draft tokens. Any module here that lists `DRAFTERS` is registered automatically: see spec.py."""
