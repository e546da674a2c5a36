"""Training on the keyed suite."""
