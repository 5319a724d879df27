"""Families: the law of one site."""
