"""From a region to a graph of tensors, and from that to fusion groups."""
