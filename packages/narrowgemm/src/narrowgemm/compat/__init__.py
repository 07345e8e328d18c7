"""Other libraries' calls, served by narrowgemm. See docs/migrating.md."""
