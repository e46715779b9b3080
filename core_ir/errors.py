"""Every error that byoc raises on purpose. Each message names its culprit."""

__all__ = [
    "ArtifactError",
    "ByocError",
    "InputError",
    "ModelError",
    "OptionError",
    "PluginError",
    "RunError",
    "UnsupportedError",
]


class ByocError(Exception):
    """Something is wrong with a model, an option, an input, an artifact or a plugin."""


class ModelError(ByocError):
    """The model is malformed, or its IR breaks a rule."""


class UnsupportedError(ByocError):
    """The model is valid, but needs something that is not implemented or not enabled."""


class OptionError(ByocError):
    """An argument of a build or a load cannot be honoured."""


class PluginError(ByocError):
    """A plugin is missing, is broken, or broke its contract."""


class ArtifactError(ByocError):
    """An artifact is damaged, or cannot be written or run here."""


class InputError(ByocError):
    """The inputs of a run do not fit the model."""


class RunError(ByocError):
    """A computation failed on the values that it was given."""
