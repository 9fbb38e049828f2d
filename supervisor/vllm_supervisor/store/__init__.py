"""What outlives the supervisor: histories, incidents and the processes that it owns."""
