"""The .pomdp text format."""

from probjax.pomdp._files.header import Header
from probjax.pomdp._files.reader import read, read_header
from probjax.pomdp._files.writer import write

__all__ = ["Header", "read", "read_header", "write"]
