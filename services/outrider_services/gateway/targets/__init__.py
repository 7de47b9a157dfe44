"""A gateway's side of its connections to target replicas: load balancing and failover."""
