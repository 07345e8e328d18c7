"""Routing and combining for a mixture of experts."""
