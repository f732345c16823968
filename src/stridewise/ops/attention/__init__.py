"""Attention: the vendors' libraries."""
