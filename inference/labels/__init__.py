"""Engines for marginals and modes, chiefly of finite families."""
