"""What `python -m probjax` runs."""
