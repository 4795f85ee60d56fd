"""Pytrees, input checks and the kernel decorator."""
