"""Finding, starting and supporting the runtimes and devices that plugins provide."""
