"""Where a model's time goes."""

from byoc.tools.profile import Profile, profile

__all__ = ["Profile", "profile"]
