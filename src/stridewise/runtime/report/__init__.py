"""The timed part of a trace: where the GPU's time goes, and what to do about it."""
