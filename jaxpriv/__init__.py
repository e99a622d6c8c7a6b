"""Share image features that keep a label and hide the rest, and measure whether they do."""
