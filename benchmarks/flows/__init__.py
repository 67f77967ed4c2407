"""The workflows that are timed."""
