"""Static memory planning: from the liveness of buffers to their offsets in arenas."""
