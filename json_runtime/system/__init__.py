"""All that depends on Linux: files, processes, signals and raw memory."""
