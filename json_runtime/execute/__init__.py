"""A loaded model, and the executors that run its Program."""
