"""Images, labels and features as users have them, made into arrays."""
