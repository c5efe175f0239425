"""Timing, the peers and reports."""
