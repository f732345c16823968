"""Devices, compilation, planning and launching. Nothing here knows an operator family."""
