"""Describes, saves and loads models."""
