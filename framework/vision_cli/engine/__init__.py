"""Training and evaluation. The engine reports events and never records them itself."""
