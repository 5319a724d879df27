"""Graphs: who neighbours whom."""
