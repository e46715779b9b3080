"""Helpers that know nothing of compiling: arguments, files, messages, processes."""
