"""The two ends of the link between a target and a draft replica."""
