"""/admin/warm: runs an uploaded file of prompts as the requests of a tenant, and then queues a job on them."""
