"""Polynomial and spline bases, learned from a stream of values in bounded memory."""
