"""Partially observable MDPs: beliefs, and policies over them with true bounds on their value."""

from probjax.pomdp._model import POMDP

__all__ = ["POMDP"]
