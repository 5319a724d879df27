"""Exact answers on a few sites, in float64: the oracle for the other engines."""
