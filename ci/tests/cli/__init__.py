"""Tests of tuned tables, `narrowgemm tune` and `narrowgemm bench`."""
