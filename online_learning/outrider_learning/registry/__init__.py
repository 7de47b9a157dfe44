"""What all replicas must agree on: the drafts, the jobs, and who trains."""
