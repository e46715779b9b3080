"""Whether a build computes what its model means, and if not, which node is to blame."""

from byoc.tools.verify import Verification, verify

__all__ = ["Verification", "verify"]
