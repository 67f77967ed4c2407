"""Inputs and results: checked against their hints, digested, stored and loaded."""
