"""Scaled dot-product attention as flash attention: memory is linear in the sequence lengths."""
