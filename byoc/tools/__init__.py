"""Tools that inspect a build: `explain`, `verify` and `profile`."""
