"""The .pomdp text format."""

from probjax.pomdp._files.header import Header
from probjax.pomdp._files.reader import read, read_header

__all__ = ["Header", "read", "read_header"]
