"""Models and results as files."""

from probjax._saving.files import load, save

__all__ = ["load", "save"]
