"""The `torch.compile` backend. `backend.py` is the way in."""
