"""The types and the helpers that every layer shares."""
