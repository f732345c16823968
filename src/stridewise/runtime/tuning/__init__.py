"""Times candidates, and stores the winners."""
