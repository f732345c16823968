"""Checks each compiled kernel before it is trusted."""
