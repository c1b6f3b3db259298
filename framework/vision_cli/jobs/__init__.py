"""A run's life in the queue: submit, wake, claim, lease and end."""
