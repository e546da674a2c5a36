"""Training on the keyed suite: the stream of samples, what a protocol pins, the model, and the loop."""
