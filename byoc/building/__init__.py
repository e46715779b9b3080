"""The stages of a build: reading, placing, generating code and linking."""
