"""The two ends of the link between a gateway and a target."""
