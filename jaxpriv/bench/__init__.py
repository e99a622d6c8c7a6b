"""Times the losses and the train steps on the hardware at hand."""
