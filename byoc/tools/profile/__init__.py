"""Where a model's time goes."""

from byoc.tools.profile.measure import profile
from byoc.tools.profile.result import Profile

__all__ = ["Profile", "profile"]
