"""Engines that estimate parameters."""
