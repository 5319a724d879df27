"""Exact answers on a few sites, in float64: the oracle that other engines are held to."""
