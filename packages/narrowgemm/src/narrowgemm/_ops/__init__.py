"""The public calls. Each validates its arguments and describes its problems."""
