"""Deciding which target runs each node: by priority, or as a plan says."""
