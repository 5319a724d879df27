"""How an iteration ended."""

import enum


class Status(enum.StrEnum):
    """How an iteration ended."""

    CONVERGED = "converged"
    STOPPED = "stopped before converging"
