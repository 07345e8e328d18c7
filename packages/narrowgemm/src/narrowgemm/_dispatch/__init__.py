"""From a call to its launches: settings, kernel selection, tuned tables and the launch cache."""
