"""Every deliberate refusal. A message names the cause and the remedy."""


class SpcoreError(Exception):
    """spcore cannot do what was asked, exactly."""


class UnsupportedModelError(SpcoreError, ValueError):
    """No plugin knows the model, or part of it cannot be split exactly."""


class RankMismatchError(SpcoreError):
    """The ranks of a group were given different batches, options or weights."""


class PluginError(SpcoreError):
    """A plugin is broken, or conflicts with another."""
