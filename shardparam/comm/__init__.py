"""Collectives, written once above a small transport interface."""
