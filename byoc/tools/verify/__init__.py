"""Whether a build computes what its model means, and if not, which node is to blame."""

from byoc.tools.verify.result import Verification
from byoc.tools.verify.whole import verify

__all__ = ["Verification", "verify"]
