"""Closed-loop comparisons of controllers. An *arm* is one controller of a comparison, and a *peer* is an SB3 arm."""
