"""The leak, its interval and splits by person, in NumPy and SciPy only."""
