"""Why a model is split as it is."""

from byoc.tools.explain import Explanation, explain

__all__ = ["Explanation", "explain"]
