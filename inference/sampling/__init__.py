"""Engines that draw fields."""
