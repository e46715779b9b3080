"""The artifact: its container, its constants, and the Program with its sizes."""
