"""Textbook algorithms in plain NumPy and float64. They share no code with probjax."""
