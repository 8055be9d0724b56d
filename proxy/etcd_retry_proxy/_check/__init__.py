"""Tries a proxy's settings against the real world, and changes nothing. `serve` does not import it."""
