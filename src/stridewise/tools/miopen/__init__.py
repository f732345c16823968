"""Reads MIOpenDriver's command lines, and the logs that MIOpen writes of them."""
