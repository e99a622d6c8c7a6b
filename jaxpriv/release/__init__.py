"""The finite code that a certified run releases: its fit, its certificate and its export."""
