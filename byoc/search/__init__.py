"""Choosing a placement by measurement."""
