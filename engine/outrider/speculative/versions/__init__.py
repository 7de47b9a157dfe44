"""The versions of the drafters' weights: loading and swapping them, and routing requests to a domain's."""
